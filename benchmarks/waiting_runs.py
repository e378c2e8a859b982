"""Measures `engine serve` on a store of waiting runs: memory, idle CPU time and wake latency. Linux only.

python benchmarks/waiting_runs.py [RUN_COUNT]
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from serving import ServerClient, measure_usage, read_cpu_seconds, read_peak_memory_mib, start_server

import engine
from engine.ledger.store import RunStore

MACHINE = """
machine: order
inputs: {due: number}
steps:
  - wait: {until: "{{ input.due }}"}
  - {id: shipped, wait: {signal: shipped}, timeout: 30d}
"""
DEADLINE_MACHINE = """
machine: reminder
steps:
  - {id: reply, wait: {signal: reply}, timeout: 2s, on_error: continue}
"""
DAY = 86_400
MAX_EXECUTED_RUNS = 1_000
COPY_STATEMENTS = (
    """INSERT INTO runs SELECT number + :offset, id || '-' || :offset, machine, status, started, updated, seconds,
    usage, session, owner, head FROM runs WHERE number <= :count""",
    """INSERT INTO records SELECT id + (:offset << 32), at, kind, outcome, address, request, data, spend, seconds, chain
    FROM records WHERE id < (:count + 1) << 32""",
    "INSERT INTO pinned SELECT run + :offset, hash FROM pinned WHERE run <= :count",
    "INSERT INTO deadlines SELECT run + :offset, due, machine FROM deadlines WHERE run <= :count",
)


async def create_waiting_runs(run_count: int) -> list[str]:
    """Store runs, half of them paused on a timer and half on a signal, and return the ids of the latter.

    Up to `MAX_EXECUTED_RUNS` are executed, and the others are copies of their rows.
    """
    machine = engine.load("order.yaml")
    executed_count = min(run_count, MAX_EXECUTED_RUNS)
    for index in range(executed_count):
        result = await machine.arun({"due": time.time() + DAY if index % 2 else 0})
        assert result.status == "paused"
    with RunStore.open_cached(Path(".engine").resolve()).begin_transaction() as connection:
        for offset in range(executed_count, run_count, executed_count):
            for statement in COPY_STATEMENTS:
                connection.execute(statement, {"offset": offset, "count": min(executed_count, run_count - offset)})
        return [run_id for (run_id,) in connection.execute("SELECT id FROM runs WHERE number % 2 ORDER BY random()")]


async def measure_wake_latencies(client: ServerClient, run_count: int, interval: float) -> list[float]:
    """Return the seconds from each run's deadline to the end of the segment that its expiry starts."""
    deadlines = {}
    for _ in range(run_count):
        run = await client.request_json("/machines/reminder/runs?wait=true", {})
        if run["requests"]:
            deadlines[run["run_id"]] = run["requests"][0]["deadline"]
        await asyncio.sleep(interval)
    store = RunStore.open_cached(Path(".engine").resolve())
    for run_id in deadlines:
        while store.find_run(run_id).status != "done":
            await asyncio.sleep(0.1)
    return [store.find_run(run_id).updated - deadline for run_id, deadline in deadlines.items()]


async def measure_server(run_count: int) -> None:
    sample_count = min(100, run_count // 2)
    run_ids = await create_waiting_runs(run_count)
    print(f"{run_count:,} waiting runs in {Path('.engine/runs.db').stat().st_size / 2**20:.0f} MiB on disk", flush=True)
    async with start_server() as client:
        await client.request_json("/health")
        idle_seconds = min(20, run_count / 100)
        cpu_start = read_cpu_seconds(client.process)
        await asyncio.sleep(idle_seconds)
        cpu_share = (read_cpu_seconds(client.process) - cpu_start) / idle_seconds
        print(f"idle for {idle_seconds:g} s: {cpu_share:.2%} CPU, {read_peak_memory_mib(client.process):.0f} MiB peak")
        latencies = await measure_wake_latencies(client, sample_count, interval=0.03)
        print(f"wake latency: median {statistics.median(latencies):.2f} s, maximum {max(latencies):.2f} s")
        with measure_usage(client.process, "a signal, until its run is done", sample_count):
            for run_id in run_ids[:sample_count]:
                run = await client.request_json(f"/runs/{run_id}/signals/shipped?wait=true", {"tracking": "1Z"})
                assert run["status"] == "done", run


if __name__ == "__main__":
    os.environ.update(ENGINE_TOKEN="token", ENGINE_HOME=".engine")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("order.yaml").write_text(MACHINE)
        Path("reminder.yaml").write_text(DEADLINE_MACHINE)
        asyncio.run(measure_server(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000))
