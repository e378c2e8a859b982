"""Under any mix of retries, timeouts, failures and kills, only a user's approval repeats a non-idempotent call."""

import asyncio
import itertools
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

import engine
from engine.execution.stored_run import StoredRun
from support.generated import load_generated_machine
from support.kills import kill_before_write
from support.unreliable import UnreliableService, generate_unreliable_machines

MAX_SEGMENTS = 12

run_ids = (f"run{number}" for number in itertools.count())


def format_ledger(run_id):
    records = StoredRun(run_id).history.records
    return "\n".join(f"{record.kind} {record.outcome} {record.address} {record.data[:200]}" for record in records)


@settings(max_examples=40)
@given(generate_unreliable_machines(), st.integers(0, 10**6))
def test_stored_run_repeats_no_call(machine, seed):
    service = UnreliableService(seed)
    loaded_machine = load_generated_machine(machine)
    run_id = next(run_ids)

    def resume_run():
        requests = pending_requests[: service.random.randint(1, 2)]
        return engine.resume(run_id, *map(service.choose_reply, requests), model=service)

    execute_segment = lambda: loaded_machine.run(model=service, run_id=run_id)  # noqa: E731
    for _ in range(MAX_SEGMENTS):
        kill_before_write(service.random.randrange(30), execute_segment)
        execute_segment = resume_run
        assert service.repeated_names == [], f"{machine}\n{format_ledger(run_id)}"
        run = StoredRun(run_id)
        replayed = asyncio.run(run.replay())
        if run.summary.status == "done":
            assert (replayed.output, replayed.mismatches) == (run.history.end_record.output, ())
            break
        pending_requests = asyncio.run(run.get_pending_requests()) if run.summary.status == "paused" else ()


@settings(max_examples=25)
@given(generate_unreliable_machines(), st.integers(0, 10**6))
def test_run_without_a_store_repeats_no_call(machine, seed):
    service = UnreliableService(seed)
    with suppress(engine.EngineError):
        load_generated_machine(machine).run(model=service, store=None)
    assert service.repeated_names == []
