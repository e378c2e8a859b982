"""Time budgets whose timer cannot fire because the event loop is blocked, and time that spans a resume."""

import json
import time
from pathlib import Path

import pytest

import engine
from engine.ledger import records
from support.commands import run_cli
from support.machines import FakeModel, load_test_machine, write_test_file

TOOL_SOURCE = """
import time

async def block(seconds: float) -> int:
    time.advance_clock(seconds)
    with open("calls.log", "a") as log:
        log.write(".")
    return 1
"""
BLOCK = "{call: ./tool.py:block, with: {seconds: 40}}"
SLEEP = "{call: std/sleep, with: {seconds: 1}}"
ON_ERROR = "on_error: {compute: '{{ error.kind }}'}"


@pytest.fixture(autouse=True)
def blocking_tool(advance_clock, monkeypatch):
    """Write a tool that takes `seconds` by every clock, without yielding to the event loop."""
    offset = time.time() - time.monotonic()
    monkeypatch.setattr(
        records.create_record, "__defaults__", replace_clock(records.create_record.__defaults__, offset)
    )
    monkeypatch.setattr(time, "advance_clock", advance_clock, raising=False)
    write_test_file(TOOL_SOURCE, "tool.py")


def replace_clock(defaults, offset):
    return tuple((lambda: time.monotonic() + offset) if value is time.time else value for value in defaults)


def count_calls():
    return len(Path("calls.log").read_text())


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "not stored"])
@pytest.mark.parametrize("last_step", [BLOCK, "{ask: hi}", "{for_each: range(2), do: {compute: 1}}"])
def test_nothing_starts_after_time_budget(last_step, stored):
    machine = load_test_machine(f"budget: {{time: 1m}}\nsteps: [{BLOCK}, {BLOCK}, {last_step}]")
    model = FakeModel("ok")
    with pytest.raises(engine.EngineError, match="time=60s"):
        machine.run(model=model, **{} if stored else {"store": None})
    assert (count_calls(), model.requests) == (2, [])


def test_expired_run_resumes_with_no_call_in_doubt():
    write_test_file(f"budget: {{time: 1m}}\nsteps: [{{for_each: range(4), do: [{BLOCK}, {BLOCK}, {BLOCK}]}}]", "m.yaml")
    assert run_cli("run", "m.yaml", "--run-id", "r").code == 1
    assert (run_cli("resume", "r").code, count_calls()) == (1, 2)
    assert (run_cli("resume", "r", "--budget", "time=1h").code, count_calls()) == (0, 12)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (f"{{do: STEPS, budget: {{time: 100}}, {ON_ERROR}}}", "budget"),
        (f"{{call: ./inner.yaml, {ON_ERROR}}}", "budget"),
        (
            f"{{do: [{BLOCK}, {{ask_person: Go}}, {BLOCK}, {BLOCK}, {SLEEP}], timeout: 100, {ON_ERROR}}}",
            "timeout",
        ),
    ],
    ids=["step", "called machine", "timeout"],
)
def test_time_is_summed_over_resumes_and_replays(step, expected, advance_clock):
    steps = f"[{BLOCK}, {{ask_person: Go}}, {BLOCK}, {BLOCK}, {BLOCK}]"
    write_test_file(f"budget: {{time: 100}}\nsteps: {steps}", "inner.yaml")
    write_test_file(f"steps: [{BLOCK}, {step.replace('STEPS', steps)}]", "m.yaml")
    run_cli("run", "m.yaml", "--run-id", "r")
    advance_clock(3600)
    result = run_cli("resume", "r", "--answer", "yes")
    assert (result.code, json.loads(result.out), count_calls()) == (0, expected, 4)
    assert (run_cli("replay", "r").code, count_calls()) == (0, 4)
