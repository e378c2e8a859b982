"""A sampling profiler: `profiler.py SCRIPT ...` or `profiler.py -m MODULE ...` writes CPU shares to `profile.json`.

CPU time is attributed to the innermost frame outside the standard library, so a package's share includes the standard
library and C code that it calls. For example, the engine's share includes SQLite.
"""

import gc
import json
import runpy
import signal
import sys
import time
from collections import Counter
from pathlib import Path

ENGINE = "engine"
SDK = "SDK and its HTTP client"
LIBRARIES = "other libraries"
PYTHON = "Python and its event loop"
GARBAGE_COLLECTION = "garbage collection"
COMPONENTS = (ENGINE, SDK, LIBRARIES, PYTHON, GARBAGE_COLLECTION)
SDK_PREFIXES = (
    "openai",
    "pydantic",
    "annotated",
    "typing_",
    "http",
    "h11",
    "aio",
    "anyio",
    "attr",
    "yarl",
    "multidict",
)

cpu_seconds = Counter(dict.fromkeys(COMPONENTS, 0) | {PYTHON: time.process_time()})
collection_start = None


def find_component(frame):
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == "asyncio.base_events" and frame.f_code.co_name == "_run_once":
            break
        if (package := module.partition(".")[0]) not in sys.stdlib_module_names and package not in ("__main__", ""):
            return ENGINE if package == "engine" else SDK if package.startswith(SDK_PREFIXES) else LIBRARIES
        frame = frame.f_back
    return PYTHON


def record_sample(_, frame):
    if frame.f_code is not record_collection.__code__:
        cpu_seconds[find_component(frame)] += time.process_time() - cpu_seconds.total()


def record_collection(phase, _):
    global collection_start
    if phase == "start":
        collection_start = time.process_time()
    else:
        cpu_seconds[GARBAGE_COLLECTION] += time.process_time() - collection_start


if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    run_target = runpy.run_module if is_module else runpy.run_path
    del sys.argv[: 2 if is_module else 1]
    gc.callbacks.append(record_collection)
    signal.signal(signal.SIGPROF, record_sample)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        run_target(sys.argv[0], run_name="__main__")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        shares = {component: cpu_seconds[component] / cpu_seconds.total() for component in COMPONENTS}
        Path("profile.json").write_text(json.dumps(shares))
