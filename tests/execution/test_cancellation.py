import asyncio
from pathlib import Path

import pytest

import engine
from engine.execution.stored_run import StoredRun
from engine.ledger.status import request_cancellation
from engine.runtime.clock import SystemClock
from support.clocks import ManualClock
from support.commands import run_cli
from support.machines import load_test_machine, write_test_file

WRITE_STEP = "{call: std/write_file, with: {path: out.txt, content: x}}"


def test_cancellation_holds_until_the_run_is_resumed(monkeypatch):
    clock = ManualClock(monkeypatch)
    load_test_machine("steps: [{wait: 1h}, {compute: done}]").run(run_id="run")
    assert run_cli("cancel", "run").code == run_cli("cancel", "run").code == 0
    clock.advance(7200)
    assert run_cli("resume", "--due").out == ""
    assert "is cancelled" in run_cli("signal", "run", "go").err
    assert [run["run_id"] for run in run_cli("runs", "--status", "cancelled", "--format", "json").json] == ["run"]
    assert run_cli("resume", "run").json == "done"
    assert "is done" in run_cli("cancel", "run").err


def test_repeated_batch_does_not_resume_a_cancelled_row():
    write_test_file(f"inputs: {{name: string}}\npermissions: {{write: ask}}\nsteps: [{WRITE_STEP}]")
    write_test_file("name\na\n", "rows.csv")
    assert run_cli("batch", "case.yaml", "rows.csv", "--out", "out.jsonl").code == 3
    (run,) = run_cli("runs", "--status", "paused", "--format", "json").json
    engine.cancel_run(run["run_id"])
    run_cli("batch", "case.yaml", "rows.csv", "--out", "out.jsonl", "--allow", "write")
    assert "the run was cancelled" in Path("out.jsonl").read_text()
    assert not Path("out.txt").exists()
    assert run_cli("resume", run["run_id"], "--allow", "write").code == 0
    assert Path("out.txt").exists()


def test_cancelled_command_reports_how_to_continue(monkeypatch):
    async def cancel_during_sleep(clock, deadline):
        request_cancellation(StoredRun("run").store, "run")

    monkeypatch.setattr(SystemClock, "sleep_until", cancel_during_sleep)
    write_test_file("steps: [{call: std/sleep, with: {seconds: 1}}, {wait: 1h}]")
    result = run_cli("run", "case.yaml", "--run-id", "run")
    assert result.code == 1
    assert "cancelled after" in result.err
    assert "to continue it: engine resume run" in result.err


def test_running_run_is_interrupted(monkeypatch):
    monkeypatch.setattr("engine.execution.cancellation._POLL_SECONDS", 0.01)
    machine = load_test_machine("steps: [{call: std/sleep, with: {seconds: 3600}, on_error: continue}]")
    events = []

    async def run_and_cancel():
        async with asyncio.TaskGroup() as tasks:
            with pytest.raises(engine.EngineError, match="the run was cancelled"):
                async for event in machine.stream(run_id="run"):
                    events.append(event)
                    if isinstance(event, engine.events.ToolCalled):
                        tasks.create_task(asyncio.to_thread(engine.cancel_run, "run"))

    asyncio.run(run_and_cancel())
    assert events[-1].status == StoredRun("run").summary.status == "cancelled"


@pytest.mark.parametrize("step", ["{call: std/shell, with: {command: touch out.txt}}", "{ask_person: Go?}"])
def test_requested_cancellation_precedes_the_next_call_or_pause(step):
    def cancel_on_first_step(event):
        if isinstance(event, engine.events.StepStarted):
            request_cancellation(StoredRun("run").store, "run")

    with pytest.raises(engine.EngineError, match="the run was cancelled"):
        load_test_machine(f"steps: [{step}]").run(run_id="run", allow=["shell"], on_event=cancel_on_first_step)
    assert StoredRun("run").summary.status == "cancelled"
    assert not Path("out.txt").exists()
