"""Takes one verified measurement and prints it as JSON: `sample.py FRAMEWORK WORKLOAD SIZE`.

The adapter module `on_FRAMEWORK` provides `create_agent(model)` and `create_loop(iterations, store_directory)`.
Each returns a function that performs one run.
"""

import asyncio
import json
import sqlite3
import sys
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

import workload

WARM_UP_ITERATIONS = 10


def time_loop(adapter, iterations, is_durable, **options):
    """Return the CPU and wall time per iteration, and the store's size in bytes if `is_durable`."""
    store_directory = Path(f"store{iterations}") if is_durable else None
    if store_directory:
        store_directory.mkdir()
    run_loop = adapter.create_loop(iterations, store_directory, **options)
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    history = run_loop()
    metrics = {
        "cpu": (time.process_time() - cpu_start) / iterations,
        "wall": (time.perf_counter() - wall_start) / iterations,
    }
    assert list(history) == [workload.format_history_entry(total) for total in range(1, iterations + 1)]
    return metrics | {"disk": get_database_size(store_directory / "runs.db")} if store_directory else metrics


def get_database_size(path):
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return connection.execute(query).fetchone()[0]


def measure_loop_workload(adapter, workload_name, size):
    is_durable = workload_name != "loop"
    options = {"idempotent": False} if workload_name == "synced" else {}
    time_loop(adapter, WARM_UP_ITERATIONS, is_durable, **options)
    return time_loop(adapter, size, is_durable, **options)


async def time_agents(adapter, agent_count, call_count, delay_ms=0):
    """Return the CPU time of `agent_count` concurrent agents that each make `call_count` tool calls."""
    run_agent = adapter.create_agent(f"adds-{call_count}-{delay_ms}")
    workload.recorded_sums.clear()
    cpu_start = time.process_time()
    outputs = await asyncio.gather(*(run_agent() for _ in range(agent_count)))
    cpu_seconds = time.process_time() - cpu_start
    assert set(outputs) == {"done"}, set(outputs)
    assert sorted(workload.recorded_sums) == sorted([*range(1, call_count + 1)] * agent_count)
    return cpu_seconds


async def measure_agent_workload(adapter, workload_name, size):
    await time_agents(adapter, 1, 1)  # the entire `process` workload, and a warm-up for the others
    if workload_name == "turn":
        return {"cpu": await time_agents(adapter, 1, size) / (size + 1)}
    return {"cpu": await time_agents(adapter, size, 10, delay_ms=50)} if workload_name == "crowd" else {}


def main(framework, workload_name, size):
    adapter = import_module(f"on_{framework}")
    if workload_name in ("loop", "durable", "synced"):
        print(json.dumps(measure_loop_workload(adapter, workload_name, int(size))))
    else:
        print(json.dumps(asyncio.run(measure_agent_workload(adapter, workload_name, int(size)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
