"""The spans that a collector receives from successful, failed, cancelled and resumed runs."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from textwrap import dedent

import pytest
from hypothesis import given, settings
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import engine
from engine.language import walk
from engine.runtime.events import ModelCalled, StepStarted, ToolCalled
from support import generated
from support.machines import FakeModel, load_test_machine, run_test_machine, write_test_file

CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
LONG_SLEEP = "call: std/sleep, with: {seconds: 600}"


@pytest.fixture(autouse=True)
def tracer(collector, monkeypatch):
    """Install a global provider that exports each span as it ends, as a host application would."""
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{collector.url}/v1/traces")))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # the public setter works only once per process
    yield provider.get_tracer("application")
    assert not trace.get_current_span().get_span_context().is_valid
    provider.shutdown()


def strip_indentation(text):
    return dedent(text).strip()


def run_failing_agent():
    call = engine.ToolCall("c1", "calculate", {"expression": "4200 + 42"})
    first = engine.Message("assistant", tool_calls=(call,), reasoning="PRIVATE thought", origin="gemini:spare")
    model = FakeModel(first, "PRIVATE prose", {"sum": "PRIVATE answer"}, usage=engine.Usage(10, 5, 2, 0.25))
    machine = """
        model: {temperature: 0, max_tokens: 99}
        steps:
          - {id: add, system: PRIVATE rules, ask: PRIVATE task, tools: [std/calculate], returns: {sum: string}}
          - {fail: PRIVATE failure, on_error: {fail: "PRIVATE {{ error.message }}"}}
    """
    with pytest.raises(engine.EngineError):
        run_test_machine(machine, model=model, session="talk", run_id="first")


def test_agent_spans_follow_the_conventions_and_omit_content(collector):
    run_failing_agent()
    assert collector.format_span_tree() == strip_indentation("""
        invoke_workflow case (failed)
          invoke_agent add
            chat FakeModel
            execute_tool calculate
            chat FakeModel
            chat FakeModel
          fail (failed)
            fail (failed)
    """)
    chat = collector.find_spans("chat FakeModel")[0]
    assert chat.attributes.pop("gen_ai.response.time_to_first_chunk") >= 0
    assert chat.proto.kind == chat.proto.SPAN_KIND_CLIENT
    assert chat.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.request.model": "FakeModel",
        "gen_ai.request.temperature": 0,
        "gen_ai.request.max_tokens": 99,
        "gen_ai.response.model": "spare",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 2,
        "gen_ai.conversation.id": "talk",
        "gen_ai.output.type": "json",
        "engine.cost": 0.25,
        "engine.run.id": "first",
        "engine.address": "add#0",
        "engine.step.id": "add",
    }
    assert collector.find_spans("execute_tool calculate")[0].attributes["gen_ai.tool.call.id"] == "c1"
    assert [event.name for event in collector.find_spans("invoke_agent add")[0].proto.events] == ["engine.notice"]
    exported_bytes = b"".join(span.proto.SerializeToString() for span in collector.spans)
    assert [word for word in (b"PRIVATE", b"4200 +", b":4242", b": 4242") if word in exported_bytes] == []


@pytest.mark.parametrize("value", ["true", "SPAN_ONLY", "span_and_event"])
def test_content_is_exported_if_capture_is_enabled(collector, monkeypatch, value):
    monkeypatch.setenv(CAPTURE_CONTENT_VARIABLE, value)
    run_failing_agent()
    chat = collector.find_spans("chat FakeModel")[1].attributes
    tool = collector.find_spans("execute_tool calculate")[0].attributes
    call = {"type": "tool_call", "id": "c1", "name": "calculate", "arguments": {"expression": "4200 + 42"}}
    assert json.loads(chat["gen_ai.system_instructions"]) == [{"type": "text", "content": "PRIVATE rules"}]
    assert json.loads(chat["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "PRIVATE task"}]},
        {"role": "assistant", "parts": [{"type": "reasoning", "content": "PRIVATE thought"}, call]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "4242"}]},
    ]
    assert json.loads(chat["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "PRIVATE prose"}], "finish_reason": "stop"}
    ]
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == call["arguments"]
    assert json.loads(tool["gen_ai.tool.call.result"]) == {"result": 4242}
    assert collector.find_spans("invoke_workflow case")[0].proto.status.message == "PRIVATE PRIVATE failure"


@pytest.mark.parametrize("value", ["false", "NO_CONTENT", "EVENT_ONLY", "yes please"])
def test_other_capture_values_export_no_content(collector, monkeypatch, value):
    monkeypatch.setenv(CAPTURE_CONTENT_VARIABLE, value)
    run_failing_agent()
    assert b"PRIVATE" not in b"".join(span.proto.SerializeToString() for span in collector.spans)


def test_secrets_are_redacted_in_captured_content(collector, monkeypatch):
    monkeypatch.setenv(CAPTURE_CONTENT_VARIABLE, "true")
    monkeypatch.setenv("TOKEN", "hunter2hunter2")
    machine = """
        secrets: [TOKEN]
        steps:
          - {call: std/read_file, with: {path: "{{ secrets.TOKEN }}"}, on_error: continue}
          - {ask: hi, on_error: continue}
    """
    run_test_machine(machine, model=FakeModel(engine.Error("bad key hunter2hunter2")))
    assert (
        "[secret TOKEN]" in collector.find_spans("execute_tool read_file")[0].attributes["gen_ai.tool.call.arguments"]
    )
    assert collector.find_spans("chat FakeModel")[0].proto.status.message == "bad key [secret TOKEN]"
    assert b"hunter2" not in b"".join(span.proto.SerializeToString() for span in collector.spans)


def test_retry_attempts_and_the_handler_are_sibling_spans(collector):
    model = FakeModel(engine.Error("busy", usage=engine.Usage(7)), engine.Error("busy"))
    run_test_machine("steps: [{id: a, ask: hi, retry: 2, on_error: {id: instead, compute: 1}}]", model=model)
    assert collector.format_span_tree() == strip_indentation("""
        invoke_workflow case
          ask a
            chat FakeModel (model)
            chat FakeModel (model)
            compute instead
    """)
    assert collector.spans[0].attributes["gen_ai.usage.input_tokens"] == 7


def test_spans_cancelled_by_a_timeout_or_a_sibling_end_within_their_parent(collector):
    write_test_file(f"steps: [{{id: nap, {LONG_SLEEP}}}]", "slow.yaml")
    run_test_machine(f"""
        steps:
          - {{id: a, call: ./slow.yaml, timeout: 10ms, retry: 2, on_error: {{id: instead, compute: 1}}}}
          - {{id: both, parallel: [{{id: b, {LONG_SLEEP}}}, {{id: c, fail: no}}], on_error: continue}}
    """)
    assert collector.format_span_tree() == strip_indentation("""
        invoke_workflow case
          call a
            execute_tool slow (cancelled)
              call a.nap (cancelled)
                execute_tool sleep (cancelled)
            execute_tool slow (cancelled)
              call a.nap (cancelled)
                execute_tool sleep (cancelled)
            compute instead
          parallel both
            call b (cancelled)
              execute_tool sleep (cancelled)
            fail c (failed)
    """)


def test_cancelled_run_ends_its_spans(collector):
    async def close_stream_early():
        async for event in (events := load_test_machine(f"steps: [{{id: a, {LONG_SLEEP}}}]").stream()):
            if isinstance(event, ToolCalled):
                await events.aclose()

    asyncio.run(close_stream_early())
    assert (
        collector.format_span_tree() == "invoke_workflow case\n  call a (cancelled)\n    execute_tool sleep (cancelled)"
    )
    assert collector.spans[-1].attributes["engine.run.status"] == "interrupted"


def test_resumed_run_omits_replayed_calls(collector):
    write_test_file("steps: [{id: sum, call: std/calculate, with: {expression: '1'}}]", "other.yaml")
    paused = load_test_machine("""
        steps:
          - {id: before, ask: hi, timeout: 1h}
          - {id: called, call: ./other.yaml}
          - {id: each, for_each: "[1, 2]", concurrency: 2, do: {id: sure, call: std/clock, approve: true}}
          - {id: after, compute: 1}
    """).run(model=FakeModel("hello"))
    assert collector.format_span_tree().endswith(
        "for_each each (paused)" + "\n    call sure (paused)\n      execute_tool clock (paused)" * 2
    )
    assert collector.spans[-1].attributes["engine.run.status"] == "paused"
    assert not any(span.proto.status.code for span in collector.spans)
    collector.spans.clear()
    engine.resume(paused.run_id, *[request.approve() for request in paused.requests], model=FakeModel())
    assert collector.format_span_tree() == strip_indentation("""
        invoke_workflow case
          for_each each
            call sure
              execute_tool clock
            call sure
              execute_tool clock
          compute after
    """)
    root = collector.spans[-1].attributes
    assert (root["engine.run.id"], root["engine.run.resumed"]) == (paused.run_id, True)


def test_reply_is_traced_in_the_resumed_run(collector):
    paused = load_test_machine("steps: [{id: a, ask_person: Name?}, {id: b, call: std/clock, approve: true}]").run()
    collector.spans.clear()
    paused = engine.resume(paused.run_id, paused.requests[0].answer({"text": "x"}))
    with pytest.raises(engine.EngineError):
        engine.resume(paused.run_id, paused.requests[0].deny())
    assert collector.format_span_tree() == strip_indentation("""
        invoke_workflow case
          ask_person a
          call b (paused)
            execute_tool clock (paused)
        invoke_workflow case (permission)
          call b (permission)
            execute_tool clock (permission)
    """)


def test_failed_call_is_traced_again_on_resume(collector):
    with pytest.raises(engine.EngineError):
        run_test_machine(
            "steps: [{id: a, ask: hi}, {id: b, ask: hi}]", model=FakeModel("ok", engine.Error("down")), run_id="r"
        )
    collector.spans.clear()
    engine.resume("r", model=FakeModel("ok", usage=engine.Usage(3)))
    assert collector.format_span_tree() == "invoke_workflow case\n  ask b\n    chat FakeModel"
    assert collector.spans[0].attributes["gen_ai.usage.input_tokens"] == 3


def test_span_context_propagates_from_caller_through_run_to_tool(collector, tracer, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-01")
    write_test_file("steps: [{compute: 1}]", "other.yaml")
    write_test_file(
        """
        import engine
        from opentelemetry import trace

        async def run_query() -> int:
            await engine.load("other.yaml").arun()
            with trace.get_tracer("tool").start_as_current_span("query"):
                return 1
        """,
        "traced_tool.py",
    )

    async def handle_request():
        with tracer.start_as_current_span("request"):
            await load_test_machine("steps: [{call: './traced_tool.py:run_query'}]").arun()
            tracer.start_span("reply").end()

    asyncio.run(handle_request())
    assert collector.format_span_tree() == strip_indentation("""
        request
          invoke_workflow case
            call
              execute_tool run_query
                invoke_workflow other
                  compute
                query
          reply
    """)


def test_sampler_exception_does_not_fail_the_run(monkeypatch, caplog):
    monkeypatch.setattr(trace.get_tracer_provider().sampler, "should_sample", lambda *_, **__: 1 / 0)
    assert run_test_machine("steps: [{ask: hi, retry: 2}]", model=FakeModel(engine.Error("busy"), "ok")) == {
        "text": "ok"
    }
    assert "the tracer provider failed" in caplog.text


def test_concurrent_runs_have_separate_traces(collector):
    machine = load_test_machine("steps: [{call: std/sleep, with: {seconds: 0.01}}]")

    async def run_concurrently():
        await asyncio.gather(*[machine.arun(store=None) for _ in range(3)])

    asyncio.run(run_concurrently())
    assert collector.format_span_tree() == "\n".join(["invoke_workflow case\n  call\n    execute_tool sleep"] * 3)
    assert len({span.trace_id for span in collector.spans}) == 3


@settings(max_examples=25)
@given(data=generated.generate_machines(races=True))
def test_every_start_event_has_one_span_under_its_enclosing_step(collector, data):
    collector.spans.clear()
    machine = generated.load_generated_machine(data)
    events = []
    with suppress(engine.EngineError):
        machine.run(generated.INPUTS, model=generated.FakeBackend(), on_event=events.append, store=None)
    started = [event.address for event in events if isinstance(event, StepStarted | ModelCalled | ToolCalled)]
    *spans, root = collector.spans
    assert sorted(span.attributes["engine.address"] for span in spans) == sorted(started)
    assert collector.format_span_tree().count("\n  ") == len(spans)
    keys_by_span_id = {span.span_id: span.attributes["engine.address"].rpartition("/")[2] for span in spans} | {
        root.span_id: None
    }
    parent_keys = map_parent_keys(machine.linked_program.program.machine)
    for span in spans:
        step_key = keys_by_span_id[span.span_id].partition("#")[0]
        assert keys_by_span_id[span.parent_id] in (
            parent_keys[step_key] if "engine.step.verb" in span.attributes else {step_key}
        )


def map_parent_keys(machine):
    parent_keys = defaultdict(set, {step.key: {None} for step in machine.steps})
    for step in walk.iter_machine_steps(machine):
        flow = [machine.flows[step.flow.value].value] if step.verb == "run" else []
        for child in chain(*walk.get_child_bodies(step), *flow):
            parent_keys[child.key].add(step.key)
    return parent_keys
