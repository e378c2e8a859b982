"""The response attributes of `chat` spans, and the metrics."""

import json

import pytest

from support.machines import run_cli_subprocess, write_test_file
from support.model_requests import get_result
from support.model_server import DONE, ModelServer, make_chunk, make_stream
from support.wire_formats import make_message_item, make_messages_stream, make_responses_stream, make_text_block

USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 20,
    "prompt_tokens_details": {"cached_tokens": 40, "cache_write_tokens": 30},
    "completion_tokens_details": {"reasoning_tokens": 7},
}


@pytest.mark.parametrize(("finish_reason", "expected_error_type"), [("stop", None), ("length", "model")])
def test_span_and_metrics_describe_response(collector, finish_reason, expected_error_type):
    chunk = make_chunk(finish_reason, content="Hi") | {"id": "response-1", "model": "test-2027", "usage": USAGE}
    with ModelServer(make_stream(chunk, DONE)) as server:
        model = {"name": "xai:test", "base_url": server.url, "price": {"input": 1, "output": 1}}
        run_cli_subprocess("run", write_test_file(f"model: {json.dumps(model)}\nsteps: [ask: Hi]"))
    attributes = collector.find_spans("chat test")[0].attributes
    dimensions = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "x_ai",
        "gen_ai.request.model": "test",
        "gen_ai.response.model": "test-2027",
        "server.address": "127.0.0.1",
        "server.port": server.server_port,
    } | ({"error.type": expected_error_type} if expected_error_type else {})
    expected_attributes = dimensions | {
        "gen_ai.response.id": "response-1",
        "gen_ai.usage.cache_read.input_tokens": 40,
        "gen_ai.usage.cache_creation.input_tokens": 30,
        "gen_ai.usage.reasoning.output_tokens": 7,
    }
    assert {name: attributes.get(name) for name in expected_attributes} == expected_attributes
    assert [value.string_value for value in attributes["gen_ai.response.finish_reasons"].values] == [finish_reason]
    for token_type, token_count in (("input", 100), ("output", 20)):
        token_dimensions = dimensions | {"gen_ai.token.type": token_type}
        assert ("gen_ai.client.token.usage", token_dimensions, 1, token_count) in collector.metrics
    points = [point[:3] for point in collector.metrics]
    assert ("gen_ai.client.operation.duration", dimensions, 1) in points
    assert ("gen_ai.client.operation.time_to_first_chunk", dimensions, 1) in points


def test_metrics_are_exported_without_spans(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
    run_cli_subprocess("run", write_test_file("{machine: m, steps: [call: std/clock]}"))
    assert collector.spans == []
    assert {point[0] for point in collector.metrics} == {
        "gen_ai.execute_tool.duration",
        "gen_ai.invoke_workflow.duration",
    }


def test_responses_api_reports_metadata():
    usage = {"input_tokens": 1, "output_tokens": 9, "output_tokens_details": {"reasoning_tokens": 7}}
    response = make_responses_stream(make_message_item("Hi"), id="resp_1", model="test-2027", usage=usage)
    metadata = get_result(response, settings={"api": "responses"}).metadata
    assert (metadata.response_id, metadata.model, metadata.reasoning_tokens) == ("resp_1", "test-2027", 7)


def test_messages_api_reports_metadata():
    usage = {"input_tokens": 1, "output_tokens": 9, "output_tokens_details": {"thinking_tokens": 7}}
    metadata = get_result(make_messages_stream(make_text_block("Hi"), usage=usage), name="anthropic:test").metadata
    assert (metadata.finish_reason, metadata.reasoning_tokens) == ("end_turn", 7)
