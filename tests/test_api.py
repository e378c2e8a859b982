"""The Python API."""

import asyncio
import os
import signal
import threading
from contextlib import aclosing
from contextvars import ContextVar

import pytest

import engine
from engine import events
from support.machines import FakeModel, load_test_machine, write_test_file
from support.model_server import ModelServer

GREET = """
inputs: {name: string}
steps: [{id: greet, system: Be kind., ask: 'Greet {{ input.name }}', returns: {words: string}}]
"""
ADA = {"name": "Ada"}
HELLO = {"words": "Hello"}


class StallingModel:
    """A client that starts a response and never finishes it."""

    def __init__(self, on_first_delta=lambda: None):
        self.on_first_delta = on_first_delta
        self.cancelled = False

    async def stream(self, request):
        yield engine.TextDelta("Hel")
        self.on_first_delta()
        try:
            await asyncio.sleep(20)
        except asyncio.CancelledError:
            self.cancelled = True
            raise


def test_run_with_a_custom_model_client():
    model = FakeModel(HELLO, usage=engine.Usage(input_tokens=3, output_tokens=4))
    result = load_test_machine(GREET).run(ADA, model=model, run_id="mine")
    assert (result.output, result.usage.tokens, result.usage.model_calls, result.run_id) == (HELLO, 7, 1, "mine")
    assert model.requests[0].system.startswith("Be kind.")
    assert model.requests[0].messages[0].text.startswith("Greet Ada")


def test_one_machine_runs_concurrently(monkeypatch):
    machine = load_test_machine(GREET)
    names = ["Ada", "Bo", "Cy"]

    async def main():
        return await asyncio.gather(*(machine.arun({"name": name}, model="openai:test") for name in names))

    with ModelServer(lambda request: {"words": request.body["messages"][-1]["content"]}) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        results = asyncio.run(main())
    assert [result.output["words"].split()[1] for result in results] == names
    assert len({result.run_id for result in results}) == 3


def test_failed_run_raises_engine_error():
    with pytest.raises(engine.EngineError) as raised:
        load_test_machine(GREET).run(ADA, model=FakeModel(engine.Error("overloaded")), run_id="mine")
    error = raised.value
    assert (error.kind, error.message, error.step, error.run_id) == ("model", "overloaded", "greet", "mine")


def test_load_raises_the_diagnostics_that_check_returns():
    path = write_test_file("steps: [{compute: '{{ a }}'}, {compute: '{{ b }}'}]")
    with pytest.raises(engine.InvalidMachine) as raised:
        engine.load(path)
    assert raised.value.diagnostics == engine.check(path)
    assert len(raised.value.diagnostics) == 2


@pytest.mark.parametrize(
    ("inputs", "options", "error", "cause"),
    [
        ({"name": 1}, {}, engine.UsageError, "`name`"),
        ({"name": object()}, {}, engine.UsageError, "`name`|JSON"),
        (ADA, {"modle": "x"}, TypeError, "`model`"),
        (ADA, {"model": 3}, TypeError, "stream"),
        (ADA, {"on_event": asyncio.sleep}, TypeError, "never awaited"),
        (ADA, {"budget": {"tokens": -1}}, engine.UsageError, "tokens"),
    ],
)
def test_invalid_usage_is_rejected_before_any_event(inputs, options, error, cause):
    seen = []
    with pytest.raises(error, match=cause):
        load_test_machine(GREET).run(inputs, **{"model": FakeModel(), "on_event": seen.append} | options)
    assert seen == []


def test_listener_exception_is_logged_and_the_run_continues(caplog):
    assert load_test_machine(GREET).run(ADA, model=FakeModel(HELLO), on_event=lambda _: 1 / 0).output == HELLO
    assert "ZeroDivisionError" in caplog.text


def test_stream_yields_typed_events():
    listener_events = []

    async def main():
        return [
            event
            async for event in load_test_machine(GREET).stream(
                ADA, model=FakeModel(HELLO), on_event=listener_events.append
            )
        ]

    seen = asyncio.run(main())
    assert (type(seen[0]), type(seen[-1]), seen[-1].output) == (events.RunStarted, events.RunFinished, HELLO)
    assert [event.step for event in seen if isinstance(event, engine.TextDelta)] == ["greet"]
    assert listener_events == seen


def test_failed_stream_raises_after_its_last_event():
    seen = []

    async def main():
        async for event in load_test_machine("steps: [{fail: no stock}]").stream():
            seen.append(event)

    with pytest.raises(engine.EngineError, match="no stock"):
        asyncio.run(main())
    assert seen[-1].status == "failed"


def test_closing_a_stream_cancels_the_model():
    model = StallingModel()

    async def main():
        async with aclosing(load_test_machine(GREET).stream(ADA, model=model)) as stream:
            await anext(event async for event in stream if isinstance(event, engine.TextDelta))
        return model.cancelled

    assert asyncio.run(main())


def test_cancellation_bypasses_on_error_and_reaches_the_model():
    machine = load_test_machine("steps: [{ask: Hi, on_error: continue}]")
    seen = []

    async def main():
        model = StallingModel(lambda: task.cancel())
        task = asyncio.create_task(machine.arun(model=model, on_event=seen.append))
        await asyncio.wait([task])
        return task.cancelled(), model.cancelled

    assert asyncio.run(main()) == (True, True)
    assert seen[-1].status == "interrupted"


def test_run_works_inside_a_running_loop_and_keeps_its_context():
    user = ContextVar("user", default=None)
    seen = set()

    async def main():
        user.set("ada")
        return load_test_machine(GREET).run(ADA, model=FakeModel(HELLO), on_event=lambda _: seen.add(user.get()))

    assert (asyncio.run(main()).output, seen) == (HELLO, {"ada"})


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_interrupting_a_notebook_cell_cancels_its_run():
    model = StallingModel(threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start)

    async def run_cell():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # as a notebook's kernel does
        with pytest.raises(KeyboardInterrupt):
            load_test_machine(GREET).run(ADA, model=model)

    asyncio.run(run_cell())
    assert model.cancelled
