import asyncio
import time
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.execution.stored_run import StoredRun
from engine.ledger.store import RunStore
from engine.ledger.waits import insert_signal, list_due_run_ids
from engine.runtime.clock import SystemClock
from support.clocks import ManualClock
from support.commands import run_cli
from support.machines import load_test_machine, run_test_machine, write_test_file

HOUR = 3600
SHIPPING = """
steps:
  - id: shipped
    wait: {signal: shipped}
    returns: {tracking: string}
    timeout: 1h
    on_error: {compute: "{{ error.kind }}"}
"""
QUESTION_THEN_SIGNALS = """
steps:
  - ask_person: Ready?
  - for_each: range(2)
    do: {wait: {signal: item}, returns: {n: integer}}
"""


@pytest.fixture
def clock(monkeypatch):
    return ManualClock(monkeypatch)


def start_run(text, run_id="run", inputs=None):
    return load_test_machine(text).run(inputs, run_id=run_id)


def get_status(run_id="run"):
    return StoredRun(run_id).summary.status


def test_long_timer_pauses_and_waits_only_for_the_remainder(clock):
    (request,) = start_run("steps: [{wait: 1h}, {compute: done}]").requests
    assert (request.kind, request.deadline) == ("timer", clock.now + HOUR)
    clock.advance(HOUR / 2)
    assert engine.resume("run").requests == [request]
    clock.advance(HOUR / 2 - 10)
    assert engine.resume("run").output == "done"
    assert clock.sleeps == [10]
    assert StoredRun("run").history.seconds < 5
    assert "waited until" in run_cli("show", "run").out


@pytest.mark.parametrize(
    "step",
    [
        "{wait: 50s}",
        "{call: std/sleep, with: {seconds: 50}}",
        "{compute: 1, ensure: [{that: 'false'}], retry: {attempts: 2, delay: 50s}, on_error: continue}",
    ],
)
def test_interrupted_blocking_timer_waits_only_for_the_remainder(clock, step):
    clock.interrupt_after = 30
    with pytest.raises(KeyboardInterrupt):
        start_run(f"steps: [{step}]")
    assert engine.resume("run").status == "done"
    assert clock.sleeps == [20]


def test_run_that_is_interrupted_in_a_short_wait_becomes_due(clock):
    clock.interrupt_after = 30
    with pytest.raises(KeyboardInterrupt):
        start_run("steps: [{wait: 50s}]")
    assert run_cli("resume", "--due").out == ""
    clock.advance(20)
    assert run_cli("resume", "--due").out == "run done\n"


def test_resume_due_continues_only_due_runs_even_if_one_fails(clock):
    start_run("steps: [{wait: 1h}, {fail: broken}]", "failing")
    start_run("steps: [{wait: 2h}]", "due")
    start_run("steps: [{wait: 4h}]", "later")
    start_run("steps: [{ask_person: When}]", "question")
    clock.advance(3 * HOUR)
    assert run_cli("resume", "--due")[:2] == (1, "failing failed\ndue done\n")
    assert run_cli("resume", "--due")[:2] == (0, "")


def test_clock_jumps_lose_no_timer_and_delay_no_signal(clock):
    start_run("steps: [{wait: 1h}]", "timer")
    start_run(SHIPPING)
    clock.advance(-24 * HOUR)
    assert engine.resume("timer").status == "paused"
    assert engine.send_signal("run", "shipped", "1Z").output == {"tracking": "1Z"}
    clock.advance(1000 * HOUR)
    assert run_cli("resume", "--due").out == "timer done\n"


def test_blocking_timer_notices_a_forward_jump(monkeypatch):
    monkeypatch.setattr("engine.runtime.clock._CLOCK_POLL_SECONDS", 0)
    times = iter([0, 0, 0, HOUR])
    monkeypatch.setattr(SystemClock, "get_time", lambda _: next(times))
    asyncio.run(SystemClock().sleep_until(HOUR))
    assert list(times) == []


def test_until_takes_a_template_and_timeout_cuts_it_short(clock):
    machine = "inputs: {at: string}\nsteps: [{wait: {until: '{{ input.at }}'}, timeout: 1h}]"
    assert start_run(machine, "past", {"at": "2020-01-01T00:00:00Z"}).status == "done"
    assert start_run(machine, "run", {"at": "2999-01-01T09:00:00+01:00"}).requests[0].deadline == clock.now + HOUR
    clock.advance(HOUR)
    with pytest.raises(engine.EngineError, match="timeout of 1h"):
        engine.resume("run")
    with pytest.raises(engine.EngineError, match='`until` cannot be "2999-01-01"; write an ISO 8601'):
        start_run(machine, "naive", {"at": "2999-01-01"})


@pytest.mark.parametrize(
    ("step", "reply"),
    [
        ("ask_person: Go?, timeout: 1h", ["--answer", "yes"]),
        ("call: std/clock, approve: {timeout: 1h}", ["--approve"]),
    ],
)
def test_reply_is_accepted_only_before_the_deadline(clock, step, reply):
    machine = f"steps: [{{{step}, on_error: {{compute: '{{{{ error.kind }}}}'}}}}]"
    start_run(machine, "early")
    start_run(machine, "late")
    clock.advance(HOUR - 1)
    assert run_cli("resume", "early", *reply).json != "timeout"
    clock.advance(1)
    result = run_cli("resume", "late", *reply)
    assert (result.code, "expired at its deadline" in result.err) == (2, True)
    assert run_cli("resume", "late").json == run_cli("replay", "late").json == "timeout"


def test_interactive_prompt_is_cancelled_at_the_deadline():
    class SilentPrompter:
        async def answer(self, prompt, returns):
            await asyncio.Event().wait()

    with pytest.raises(engine.EngineError, match="not answered before its deadline"):
        run_test_machine("steps: [{ask_person: Go?, timeout: 10ms}]", person=SilentPrompter())


def test_resuming_a_run_that_failed_on_its_deadline_starts_a_new_one(clock):
    start_run("steps: [{wait: {signal: go}, timeout: 1h}]")
    clock.advance(HOUR)
    assert run_cli("resume", "--due").out == "run failed\n"
    assert engine.resume("run").requests[0].deadline == clock.now + HOUR


def test_early_signals_are_delivered_once_and_oldest_first():
    start_run(QUESTION_THEN_SIGNALS)
    for number, signal_id in [(1, "a"), (1, "a"), (2, "b"), (3, "c")]:
        assert engine.send_signal("run", "item", {"n": number}, id=signal_id) is None
    assert run_cli("resume", "run", "--answer", "yes").json == [{"n": 1}, {"n": 2}]
    assert run_cli("signal", "run", "item", "1", "--id", "a").code == 0
    assert "is done" in run_cli("signal", "run", "item", "1", "--id", "new").err
    assert "signal item received at" in run_cli("show", "run").out


def test_concurrent_waits_receive_different_signals():
    start_run("steps: [{for_each: 'range(2)', concurrency: 2, do: {wait: {signal: item}}}]")
    assert run_cli("signal", "run", "item", "1.10").code == 3
    assert run_cli("signal", "run", "item", "2").json == ["1.10", 2]


def test_signal_that_arrives_just_before_the_pause_is_not_missed():
    def send_when_other_branch_finishes(event):
        if isinstance(event, engine.events.StepFinished) and event.step == "work":
            insert_signal(RunStore(Path(".engine")), "run", "go", "sent", None)

    machine = "steps: [{parallel: [{id: go, wait: {signal: go}}, {id: work, compute: 1}]}]"
    assert run_test_machine(machine, run_id="run", on_event=send_when_other_branch_finishes)["go"] == "sent"


def test_edit_returns_a_discarded_signal_to_the_buffer():
    machine = """
    steps:
      - {call: std/calculate, with: {expression: '%s'}}
      - {id: go, wait: {signal: go}}
      - ask_person: "{{ steps.go }}"
    """
    start_run(machine % "1")
    engine.send_signal("run", "go", "once")
    assert engine.resume("run", edited=write_test_file(machine % "2")).requests[0].prompt == "once"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shipped", '{"tracking": 7}'], "`tracking` must be string"),
        (["shipped"], "`tracking` is required"),
        (["shipped", '{"tracking": "1Z", "carrier": "UPS"}'], 'the field "carrier" is unknown'),
        (["ship ped"], "invalid signal name"),
        (["shipped", "1Z", "--id", ""], "the signal id has 0 characters"),
    ],
)
def test_invalid_signal_is_rejected_and_the_run_keeps_waiting(arguments, message):
    start_run(SHIPPING)
    result = run_cli("signal", "run", *arguments)
    assert result.code == 2
    assert message in result.err
    assert run_cli("signal", "run", "shipped", "1234").json == {"tracking": "1234"}


def test_invalid_early_signal_is_rejected():
    start_run(QUESTION_THEN_SIGNALS)
    with pytest.raises(engine.UsageError, match="`n` must be integer"):
        engine.send_signal("run", "item", {"n": "many"})
    assert "did you mean `item`" in run_cli("signal", "run", "itme").err


def test_unknown_fields_are_dropped_at_any_depth_when_the_machine_opts_in():
    machine = """
    unknown_fields: ignore
    inputs: {order: {fields: {id: string}}}
    steps:
      - {id: shipped, wait: {signal: shipped}, returns: {parcels: [{fields: {code: string}}], raw: object}}
      - compute: ["{{ input }}", "{{ steps.shipped }}"]
    """
    start_run(machine, inputs={"order": {"id": "a", "note": 1}, "event": "created"})
    payload = {"parcels": [{"code": "1Z", "weight": 2}], "raw": {"kept": True}, "event": "shipped"}
    expected = [{"order": {"id": "a"}}, {"parcels": [{"code": "1Z"}], "raw": {"kept": True}}]
    assert engine.send_signal("run", "shipped", payload).output == expected


def test_secret_in_a_payload_is_not_stored(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    start_run("secrets: [TOKEN]\nsteps: [{wait: {signal: go}}]")
    assert engine.send_signal("run", "go", "key hunter2-hunter2").output == "key [secret TOKEN]"
    assert not any(b"hunter2" in path.read_bytes() for path in Path(".engine").glob("runs.db*"))


def test_run_and_index_are_available_in_expressions():
    machine = "steps: [{for_each: [a, b], index_as: i, do: {compute: '{{ run.id }} {{ run.session }} {{ i }}'}}]"
    assert run_test_machine(machine, run_id="r", session="s") == ["r s 0", "r s 1"]


def test_signal_that_races_its_deadline_has_one_outcome_and_replays_it(clock):
    machine = load_test_machine(SHIPPING)
    run_numbers = count()
    actions = st.sampled_from(["resume", "send", "buffer", -HOUR, -1, 1, HOUR - 1, HOUR])

    @given(st.lists(actions, max_size=8))
    def check_interleaving(sequence):
        run_id = f"run-{next(run_numbers)}"
        deadline = machine.run(run_id=run_id).requests[0].deadline
        store = StoredRun(run_id).store
        arrival_time = None
        for action in [*sequence, 20 * HOUR, "resume"]:
            if isinstance(action, int):
                clock.advance(action)
            elif get_status(run_id) == "done":
                continue
            elif action == "resume":
                engine.resume(run_id)
            else:  # "buffer" is a sender that is killed before it continues the run
                arrival_time = arrival_time or time.time()
                insert_signal(store, run_id, "shipped", "1Z", "only-id")
                if action == "send":
                    engine.send_signal(run_id, "shipped", "1Z", id="only-id")
        expected = {"tracking": "1Z"} if arrival_time and arrival_time < deadline else "timeout"
        assert engine.resume(run_id).output == expected
        clock.now = deadline - HOUR
        assert run_cli("replay", run_id).json == expected
        assert list_due_run_ids(store) == []

    check_interleaving()
