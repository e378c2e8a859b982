"""Starts two workers and times runs on them: python benchmarks/cluster_runs.py ADDRESS [--batch-only]"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import temporal_floor

from support.cluster import ClusterHarness
from support.commands import run_cli
from support.model_server import ModelServer, make_tool_call_response
from support.polling import wait_until

ROW_COUNT = 200
CONCURRENCY = 32
TOOLS = """
import os, pathlib, time

def read_page(number: int) -> str:
    return f"{number} " + "word " * 2400

def hang_once() -> int:
    if not (pid_file := pathlib.Path("worker.pid")).exists():
        pid_file.write_text(str(os.getpid()))
        time.sleep(600)
    return 1
"""
MACHINES = {
    "clock": "inputs: {n: integer}\nsteps: [{for_each: range(input.n), do: {call: std/clock}}]",
    "agent": "steps: [{ask: Read., max_turns: 201, tools: [./tools.py:read_page]}]",
    "hang": "steps: [{call: ./tools.py:hang_once, idempotent: true}]",
}


def request_next_page(request):
    page_count = sum(message["role"] == "tool" for message in request.body.pop("messages"))
    return make_tool_call_response(("read_page", {"number": page_count})) if page_count < 200 else "Done."


def time_command(label, run_command):
    start_time = time.monotonic()
    result = run_command()
    assert result.code == 0, result.err
    print(f"{label}: {time.monotonic() - start_time:.1f} s", flush=True)


def read_cpu_seconds(pids):
    """Return the CPU time of this process and of `pids`, on Linux."""
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return time.process_time() + sum(int(row[11]) + int(row[12]) for row in fields) / os.sysconf("SC_CLK_TCK")


def time_rows(label, pids, execute_rows):
    start_time = time.monotonic()
    start_cpu_seconds = read_cpu_seconds(pids)
    execute_rows()
    rate = ROW_COUNT / (time.monotonic() - start_time)
    cpu_ms = 1000 * (read_cpu_seconds(pids) - start_cpu_seconds) / ROW_COUNT
    print(f"{label}: {rate:.1f} rows/s, and {cpu_ms:.1f} ms of CPU per row in the client and workers", flush=True)


def compare_batch_with_floor(cluster):
    """Alternate between the two, so that a change of load affects both."""

    def run_batch():
        rows_file = Path(f"{uuid.uuid4().hex}.csv")  # a new name makes a new batch
        rows_file.write_text("n\n" + "1\n" * ROW_COUNT)
        arguments = ["clock.yaml", rows_file, "--out", rows_file.with_suffix(".jsonl"), f"--concurrency={CONCURRENCY}"]
        result = run_cli("batch", *arguments, "--temporal", cluster.address)
        assert result.code == 0, result.err

    def run_floor(row_count=ROW_COUNT):
        asyncio.run(temporal_floor.execute_rows(cluster.address, row_count, CONCURRENCY))

    floor_workers = [subprocess.Popen([sys.executable, temporal_floor.__file__, cluster.address]) for _ in range(2)]
    for worker in floor_workers:
        cluster.callback(worker.kill)
    run_floor(10)  # warm-up
    for _ in range(3):
        time_rows(f"a batch of {ROW_COUNT} rows", cluster.workers, run_batch)
        time_rows("the same histories without engine", [worker.pid for worker in floor_workers], run_floor)


def run_workloads(cluster):
    def run_machine(*arguments):
        cluster.run_id = uuid.uuid4().hex
        return cluster.run_machine(*arguments, "--quiet")

    cluster.start_worker()
    cluster.start_worker()
    run_machine("clock.yaml", "-i", "n=5")  # warm-up
    compare_batch_with_floor(cluster)
    if "--batch-only" in sys.argv:
        return
    time_command("1 tool call", lambda: run_machine("clock.yaml", "-i", "n=1"))
    time_command("100 tool calls", lambda: run_machine("clock.yaml", "-i", "n=100"))
    time_command("an agent of 200 turns", lambda: run_machine("agent.yaml"))
    print(f"its history: {sum(event.ByteSize() for event in cluster.fetch_events()) / 2**20:.1f} MiB")
    cluster.run_id = uuid.uuid4().hex
    future = cluster.run_in_background("hang.yaml", "--quiet")
    pid_file = Path("worker.pid")
    cluster.kill_worker(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
    time_command("from kill -9 to the result", future.result)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ModelServer(request_next_page) as model_server:
        os.chdir(directory)
        os.environ.update(OPENAI_BASE_URL=model_server.url, OPENAI_API_KEY="none", ENGINE_MODEL="openai:m")
        os.environ.update(ENGINE_QUEUE=uuid.uuid4().hex, ENGINE_HOME=f"{directory}/store")
        Path("tools.py").write_text(TOOLS)
        for name, text in MACHINES.items():
            Path(f"{name}.yaml").write_text(f"machine: {name}\n{text}")
        with ClusterHarness(sys.argv[1]) as harness:
            run_workloads(harness)
