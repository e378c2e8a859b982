"""Streaming resume, and the run store from Python."""

import asyncio
from importlib.metadata import version

import pytest

import engine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_HOME", str(tmp_path / "store"))
    (tmp_path / "m.yaml").write_text("""
machine: m
inputs: {n: {default: 1}}
steps:
  - {id: question, ask_person: Continue?}
  - {if: steps.question.text == 'no', fail: declined}
  - return: {n: "{{ input.n }}"}
""")
    return engine.load(tmp_path / "m.yaml")


def collect_events(stream):
    async def collect():
        return [event async for event in stream]

    return asyncio.run(collect())


def test_stream_resume_ends_with_run_finished_even_if_the_run_was_done(machine):
    paused = machine.run()
    events = collect_events(engine.stream_resume(paused.run_id, paused.requests[0].answer("yes")))
    assert isinstance(events[0], engine.events.RunStarted)
    assert events[-1].output == {"n": 1}
    assert [event.output for event in collect_events(engine.stream_resume(paused.run_id))] == [{"n": 1}]


def test_stream_resume_raises_if_the_run_fails(machine):
    paused = machine.run()
    with pytest.raises(engine.EngineError, match="declined"):
        collect_events(engine.stream_resume(paused.run_id, paused.requests[0].answer("no")))
    assert engine.get_run(paused.run_id).error["message"] == "declined"


def test_get_run_has_requests_that_can_be_answered(machine):
    machine.run({"n": 5}, run_id="r", session="ann")
    run = engine.get_run("r")
    assert (run.status, run.machine, run.session, run.inputs, run.output) == ("paused", "m", "ann", {"n": 5}, None)
    engine.resume("r", run.requests[0].answer("yes"))
    run = engine.get_run("r")
    assert (run.status, run.output, run.requests) == ("done", {"n": 5}, [])


@pytest.mark.parametrize(
    "function", [engine.get_run, engine.resume, engine.cancel_run, lambda run_id: engine.send_signal(run_id, "go")]
)
def test_a_partial_id_selects_no_run(machine, function):
    machine.run(run_id="order-12")
    with pytest.raises(engine.UsageError, match="there is no run `order-1`"):
        function("order-1")


def test_list_runs_filters(machine, tmp_path):
    assert engine.list_runs() == []
    assert not (tmp_path / "store").exists()
    for run_id, session in (("a", "ann"), ("b", "bob"), ("c", "ann")):
        machine.run(run_id=run_id, session=session)
    asyncio.run(engine.acancel_run("a"))

    def list_ids(**filters):
        return "".join(run.run_id for run in engine.list_runs(**filters))

    assert [list_ids(), list_ids(session="ann"), list_ids(status="cancelled")] == ["cba", "ca", "a"]
    assert [list_ids(limit=1, offset=1), list_ids(limit=0), list_ids(machine="other")] == ["b", "", ""]
    with pytest.raises(engine.UsageError, match="did you mean `paused`"):
        engine.list_runs(status="pause")
    with pytest.raises(engine.UsageError, match="`limit` must be 0 or more, not -1"):
        engine.list_runs(limit=-1)


def test_version():
    assert engine.__version__ == version("engine")
