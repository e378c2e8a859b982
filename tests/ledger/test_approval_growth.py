"""Answering requests one at a time stores and replays only what is new."""

import pytest

import engine
from engine.execution.stored_run import StoredRun
from engine.ledger.store import RunStore
from support.world import load_traced_machine, read_trace

APPROVALS = """
    inputs: {count: integer}
    steps:
      - for_each: range(input.count)
        concurrency: 4
        do:
          - {id: first, call: @act, with: {name: "a{{ item }}"}, approve: true}
          - {call: @act, with: {name: "b{{ item }}"}, approve: true}
"""


def approve_one_at_a_time(count):
    """Return the size of the ledger, and the number of times that the step `first` started."""
    events = []
    result = load_traced_machine(APPROVALS).run({"count": count})
    while result.requests:
        assert result.requests == list(StoredRun(result.run_id).history.end_record.requests)
        request = result.requests[len(result.requests) // 2]
        result = engine.resume(result.run_id, request.approve(), on_event=events.append)
    assert result.output == [{"name": f"b{index}"} for index in range(count)]
    start_count = sum(isinstance(event, engine.events.StepStarted) and event.step == "first" for event in events)
    return sum(len(record.data) for record in StoredRun(result.run_id).history.records), start_count


def test_ledger_size_and_replayed_steps_are_linear():
    small_size, small_start_count = approve_one_at_a_time(5)
    large_size, large_start_count = approve_one_at_a_time(25)
    assert large_size < 6 * small_size
    assert large_start_count < 6 * small_start_count


def test_resume_in_the_same_process_reads_only_new_records(monkeypatch):
    result = load_traced_machine(APPROVALS).run({"count": 3})
    result = engine.resume(result.run_id, result.requests[0].approve())
    monkeypatch.delattr(RunStore, "read_history")
    while result.requests:
        result = engine.resume(result.run_id, result.requests[0].approve())
    assert read_trace() == ["a0", "b0", "a1", "b1", "a2", "b2"]


def test_denial_fails_the_loop_while_other_branches_are_skipped():
    result = load_traced_machine(APPROVALS).run({"count": 3})
    with pytest.raises(engine.EngineError, match="denied"):
        engine.resume(result.run_id, result.requests[1].deny())
    assert len(engine.resume(result.run_id).requests) == 3
