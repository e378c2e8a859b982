"""Times `engine check` as a whole process, on machines of several sizes and shapes."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.language.values import Json

STEP_COUNTS = (4, 200, 2_000)
REPEAT_COUNT = 5


def build_chain(step_count: int, prompt_suffix: str = "") -> list[Json]:
    """Return alternating `ask` and `match` steps, each of which reads the output of the previous one."""
    steps: list[Json] = []
    for index in range(step_count // 4):
        previous_output = f"{{{{ steps.act{index - 1}.content | default('') }}}}" if index else ""
        prompt = f"{{{{ input.question }}}} {previous_output} {prompt_suffix}"
        returns = {"action": {"enum": ["read", "stop"]}, "path": "string"}
        arms = {
            "read": {"call": "std/read_file", "with": {"path": f"{{{{ steps.ask{index}.path }}}}"}},
            "stop": {"compute": {"content": f"{{{{ steps.ask{index}.path | upper }}}}"}},
        }
        steps.append({"id": f"ask{index}", "ask": prompt, "returns": returns})
        steps.append({"id": f"act{index}", "match": f"steps.ask{index}.action", "when": arms})
    return steps


def build_loop_machine(step_count: int) -> Json:
    update = {"compute": {"seen": "{{ loop.seen + [steps.ask0] }}", "last": "{{ steps.ask0.path }}"}}
    body = [*build_chain(step_count, "{{ loop.seen }}"), update]
    return {"steps": [{"while": "loop.seen | length < 3", "accumulate": {"seen": [], "last": None}, "do": body}]}


def build_state_machine(step_count: int) -> Json:
    def build_state(index: int) -> Json:
        ask = {"id": f"ask{index}", "ask": "{{ loop.text }}", "returns": {"text": "string", "ok": "boolean"}}
        return {"do": ask, "next": [{"if": f"steps.ask{index}.ok", "to": f"s{index + 1}"}, {"to": "s0"}]}

    states = {f"s{index}": build_state(index) for index in range(step_count)} | {f"s{step_count}": {}}
    return {"steps": [{"accumulate": {"text": ""}, "states": states}]}


def build_flow_machine(step_count: int) -> Json:
    flow_names = [f"f{index}" for index in range(step_count // 4)]
    loops = [{"while": "loop.n < 2", "accumulate": {"n": 0}, "do": {"run": name}} for name in flow_names]
    body = [{"ask": "{{ loop.n }}"}, {"compute": {"n": "{{ loop.n + 1 }}"}}]
    return {"steps": loops, "flows": dict.fromkeys(flow_names, body)}


SHAPES: dict[str, Callable[[int], Json]] = {
    "in a row": lambda step_count: {"steps": build_chain(step_count)},
    "in one loop": build_loop_machine,
    "states": build_state_machine,
    "loops and flows": build_flow_machine,
}


def time_check(path: Path) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "engine", "check", path], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main() -> None:
    print(f"{'steps':16}", *(f"{step_count:7,}" for step_count in STEP_COUNTS))
    with TemporaryDirectory() as directory:
        path = Path(directory, "large.yaml")
        for name, build_machine in SHAPES.items():
            durations = []
            for step_count in STEP_COUNTS:
                machine = {"machine": "large", "inputs": {"question": "string"}} | build_machine(step_count)
                path.write_text(json.dumps(machine, indent=1), encoding="utf-8")
                durations.append(min(time_check(path) for _ in range(REPEAT_COUNT)))
            print(f"{name:16}", *(f"{duration:6.2f}s" for duration in durations))


if __name__ == "__main__":
    main()
