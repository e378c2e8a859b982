"""A run that is killed at any point and resumed has the same result as an uninterrupted run."""

import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

import engine
from engine.execution.stored_run import StoredRun
from engine.inspection.collector import collect_run_tree
from engine.inspection.run_tree import iter_effects
from support import generated, world
from support.generated import INPUTS, FakeBackend, generate_machines
from support.kills import get_output_or_error, kill_before_write

run_ids = (f"run{number}" for number in itertools.count())


def count_recorded_requests(run_id):
    """Count the requests for which the ledger has a result or an error."""
    root = asyncio.run(collect_run_tree(StoredRun(run_id)))
    return Counter(
        effect.new_messages[0].text if effect.model_request else effect.arguments["request"]
        for effect in iter_effects(root.children)
        if effect.record.is_final and effect.record.kind not in ("wait", "clock")
    )


# ruff: noqa: B023 (each closure is called in its own iteration)
@settings(max_examples=12)
@given(generate_machines(depth=2), st.integers(0, 99))
def test_resume_after_a_kill_at_each_write_matches_an_uninterrupted_run(machine, timing_seed):
    loaded_machine = generated.load_generated_machine(machine)
    reference_backend = FakeBackend(timing_seed)
    expected = get_output_or_error(lambda: loaded_machine.run(INPUTS, model=reference_backend))
    for write_index in itertools.count():
        run_id = next(run_ids)
        killed_backend = FakeBackend(timing_seed)
        if not kill_before_write(write_index, lambda: loaded_machine.run(INPUTS, model=killed_backend, run_id=run_id)):
            break
        # Unrecorded requests are rolled back, so each must be sent exactly as often as in the reference run.
        resumed_backend = FakeBackend(timing_seed + 1)
        resumed_backend.request_counts = count_recorded_requests(run_id)
        assert resumed_backend.request_counts <= killed_backend.request_counts

        def resume_with_approvals():
            result = engine.resume(run_id, model=resumed_backend)
            while result.requests:
                assert {request.kind for request in result.requests} == {"doubt"}
                result = engine.resume(
                    run_id, *(request.approve() for request in result.requests), model=resumed_backend
                )
            return result

        assert get_output_or_error(resume_with_approvals) == expected
        assert resumed_backend.request_counts == reference_backend.request_counts


@settings(max_examples=40)
@given(generate_machines(races=True), st.integers(0, 99))
def test_replay_reproduces_recorded_race_outcomes(machine, timing_seed):
    run_id = next(run_ids)
    backend = FakeBackend(timing_seed)
    expected = get_output_or_error(
        lambda: generated.load_generated_machine(machine).run(INPUTS, model=backend, run_id=run_id)
    )
    request_counts = backend.request_counts.copy()
    stored = StoredRun(run_id)
    replayed = asyncio.run(stored.replay())
    assert (replayed.error.to_json() if replayed.error else replayed.output) == expected
    assert replayed.used_addresses == set(stored.history.current_records)
    assert backend.request_counts == request_counts


FORK_SERVER_SCRIPT = """
import json, os, sys, engine
from pathlib import Path
from engine.ledger.store import RunStore
machine = engine.load("case.yaml")

def complete_run(run_id):
    exists = RunStore.open_cached(Path(".engine").resolve()).get_run(run_id)
    result = engine.resume(run_id) if exists else machine.run({"name": run_id}, run_id=run_id)
    while result.requests:
        executed = Path("trace").read_text().split()
        replies = []
        for request in result.requests:
            name = request.arguments["name"]
            replies.append(request.answer({"name": name}) if name in executed else request.approve())
        result = engine.resume(run_id, *replies)
    Path(run_id + ".json").write_text(json.dumps(result.output))

for line in sys.stdin:  # a new process for each line, without the cost of starting Python
    if not os.fork():
        print(os.getpid(), flush=True)
        for number in range(int(line), 10**6):
            complete_run(f"r{number}")
            if os.path.exists("stop"):
                os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_sigkill_at_random_times_repeats_no_non_idempotent_call():
    world.load_traced_machine("""
        inputs: {name: string}
        steps:
          - id: all
            for_each: range(10)
            concurrency: 3
            do:
              - {call: @act, with: {name: "{{ input.name }}a{{ item }}"}}
              - {call: @act, with: {name: "{{ input.name }}b{{ item }}"}}
          - compute: "{{ steps.all | map(attribute='name') | list }}"
    """)
    Path("trace").touch()
    rng = random.Random(9)
    environment = os.environ | {"PYTHONPATH": str(Path(world.__file__).parents[1])}
    command = [sys.executable, "-c", FORK_SERVER_SCRIPT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, bufsize=1, env=environment) as fork_server:

        def start_worker():
            print(max(len(list(Path().glob("r*.json"))) - 1, 0), file=fork_server.stdin)
            return int(fork_server.stdout.readline())

        for kill_index in range(100):
            trace_size = Path("trace").stat().st_size
            worker_pid = start_worker()
            deadline = time.monotonic() + 30
            # Three kills in four wait for a new call. The others hit while the worker opens the store or replays.
            while kill_index % 4 and Path("trace").stat().st_size == trace_size and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.02))
            os.kill(worker_pid, signal.SIGKILL)
            assert int(fork_server.stdout.readline()) == -signal.SIGKILL
        completed_ids = [f"r{number}" for number in range(len(list(Path().glob("r*.json"))))]
        Path("stop").touch()
        start_worker()
        assert int(fork_server.stdout.readline()) == 0
    assert max(Counter(world.read_trace()).values()) == 1
    assert len(completed_ids) > 1
    for run_id in completed_ids:
        assert json.loads(Path(f"{run_id}.json").read_text()) == [f"{run_id}b{item}" for item in range(10)]
        assert {f"{run_id}{step}{item}" for step in "ab" for item in range(10)} <= set(world.read_trace())
    assert sum(len(StoredRun(run_id).history.configs) - 1 for run_id in completed_ids) > 50
