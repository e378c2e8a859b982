import json
import sys
from functools import partial
from unittest.mock import ANY

import pytest

from engine.language.errors import UsageError
from engine.language.nodes import ModelSpec
from engine.models import ProviderRouter
from engine.runtime.events import TextDelta
from engine.runtime.model import Done, Error, Message, ToolCall, Usage
from support import model_requests
from support.model_requests import (
    SCHEMA,
    TOOL,
    get_notices,
    make_object_schema,
    make_request,
    round_trip_message,
    send_request,
    send_requests,
)
from support.model_server import ModelServer, make_error_response, make_stream
from support.wire_formats import encode_sse, make_messages_stream, make_text_block, make_tool_use_block

run_exchange = partial(model_requests.run_exchange, name="anthropic:test")
get_result = partial(model_requests.get_result, name="anthropic:test")
OK_RESPONSE = make_messages_stream(make_text_block("ok"))
CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
THINKING_BLOCK = {"type": "thinking", "thinking": "hm", "signature": "signed"}
REDACTED_BLOCK = {"type": "redacted_thinking", "data": "encrypted"}


def test_text_request_and_response(monkeypatch):
    with ModelServer(OK_RESPONSE) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1"))
        monkeypatch.setenv("ANTHROPIC_API_KEY", "private")
        *deltas, done = send_request(ModelSpec("anthropic:test"), system="Be brief.")
    assert deltas == [TextDelta("o"), TextDelta("k")]
    assert done == Done(Message("assistant", "ok", origin="anthropic:test"), Usage(10, 5), ANY)
    ((path, headers, body, _),) = server.requests
    assert (path, headers["authorization"], "anthropic-version" in headers) == ("/v1/messages", "Bearer private", True)
    assert body == {
        "model": "test",
        "max_tokens": 32000,
        "system": [make_text_block("Be brief.") | CACHE_BREAKPOINT],
        "messages": [{"role": "user", "content": [make_text_block("Hi")]}],
        "stream": True,
    }


def test_anthropic_credentials_are_not_sent_to_other_host(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway: private")
    with ModelServer(OK_RESPONSE) as server:
        assert isinstance(send_request(server.make_spec("anthropic:test"))[-1], Done)
    headers = server.requests[0].headers
    assert ("private" in str(headers), "authorization" in headers, "anthropic-version" in headers) == (
        False,
        False,
        True,
    )


def test_missing_extra_error_has_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(UsageError, match=r"pip install .*\[anthropic\]"):
        ProviderRouter().validate_model(ModelSpec("anthropic:x"))


def test_cached_tokens_count_as_input():
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    assert get_result(make_messages_stream(make_text_block("ok"), usage=usage)).usage == Usage(321, 5, 20)


def test_tool_calls_are_assembled_from_deltas():
    blocks = [
        make_tool_use_block("f", '{"a":1}', "a"),
        make_tool_use_block("f", "", "b"),
        make_tool_use_block("f", "{oops", "c"),
    ]
    events, (body,) = run_exchange(make_messages_stream(*blocks, stop="tool_use"), tools=[TOOL])
    assert events[-1].message.tool_calls == (
        ToolCall("a", "f", {"a": 1}),
        ToolCall("b", "f", {}),
        ToolCall("c", "f", {}, "{oops"),
    )
    assert body["tools"] == [{"name": "f", "description": "Does it.", "input_schema": make_object_schema()}]


def make_history_with_thinking():
    turn = get_result(
        make_messages_stream(
            THINKING_BLOCK,
            make_text_block("So"),
            REDACTED_BLOCK,
            make_tool_use_block("f", "{}", "a"),
            make_tool_use_block("f", "{}", "b"),
        )
    ).message
    results = [Message("tool", "", call_id="a"), Message("tool", "no such file", call_id="b", failed=True)]
    return [Message("user", "Hi"), round_trip_message(turn), *results]


def test_thinking_is_resent_in_order_and_results_share_one_cached_turn():
    history = make_history_with_thinking()
    assert (history[1].reasoning, history[1].text) == ("hm", "So")
    _, turn, results = run_exchange(OK_RESPONSE, messages=history, tools=[TOOL])[1][0]["messages"]
    assert turn["content"] == [
        THINKING_BLOCK,
        make_text_block("So"),
        REDACTED_BLOCK,
        make_tool_use_block("f", {}, "a"),
        make_tool_use_block("f", {}, "b"),
    ]
    assert results["content"] == [
        {"type": "tool_result", "tool_use_id": "a", "is_error": False, "content": "(empty)"},
        {"type": "tool_result", "tool_use_id": "b", "is_error": True, "content": "no such file"} | CACHE_BREAKPOINT,
    ]


def test_rejected_signature_does_not_affect_other_histories():
    rejection = make_error_response(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    history = make_history_with_thinking()
    with ModelServer(rejection, OK_RESPONSE) as server:
        send_requests(*[make_request(server.make_spec("anthropic:test"), messages=history, tools=[TOOL])] * 2)
    assert ["signed" in str(recorded.body) for recorded in server.requests] == [True, False, True]


def test_thinking_is_disabled_to_continue_another_models_turn():
    rejection = make_error_response(
        400, "messages.1.content.0.type: Expected `thinking` or `redacted_thinking`, but found `text`."
    )
    settings = {"extra": {"thinking": {"type": "enabled", "budget_tokens": 1024}}}
    _, bodies = run_exchange(
        rejection,
        OK_RESPONSE,
        name="anthropic:other",
        settings=settings,
        messages=make_history_with_thinking(),
        tools=[TOOL],
    )
    assert [("thinking" in body, "signed" in str(body)) for body in bodies] == [(True, False), (False, False)]


def test_blank_blocks_are_not_sent():
    history = [Message("user", " "), Message("assistant", "\n"), Message("user", "Well?")]
    (turn,) = run_exchange(OK_RESPONSE, messages=history)[1][0]["messages"]
    assert turn["content"] == [make_text_block("(empty)"), make_text_block("Well?")]


def test_explicit_cache_control_replaces_default_breakpoints():
    (body,) = run_exchange(OK_RESPONSE, system="S", tools=[TOOL], settings={"extra": CACHE_BREAKPOINT})[1]
    assert str(body).count("cache_control") == 1


def test_output_format_has_only_supported_constraints():
    schema = make_object_schema(["n"], n={"type": "integer", "minimum": 1})
    (body,) = run_exchange(OK_RESPONSE, schema=schema, settings={"extra": {"output_config": {"effort": "low"}}})[1]
    output_format = body["output_config"]["format"]
    assert (body["output_config"]["effort"], output_format["type"]) == ("low", "json_schema")
    assert (
        output_format["schema"]["additionalProperties"],
        "minimum" in output_format["schema"]["properties"]["n"],
    ) == (False, False)
    assert "minimum" in body["system"][0]["text"]


def test_free_form_object_is_requested_only_in_prompt():
    assert (
        "output_config" not in run_exchange(OK_RESPONSE, schema=make_object_schema(["x"], x={"type": "object"}))[1][0]
    )


@pytest.mark.parametrize(
    ("server_message", "field", "expected_value"),
    [
        ("max_tokens: 32000 > 8192, which is the maximum allowed", "max_tokens", 4096),
        ("temperature: Extra inputs are not permitted", "temperature", None),
        ("'test' does not support output format.", "output_config", None),
    ],
)
def test_rejected_parameter_is_adapted(server_message, field, expected_value):
    events, (first, second) = run_exchange(
        make_error_response(400, server_message), OK_RESPONSE, schema=SCHEMA, settings={"temperature": 1}
    )
    assert first[field] != second.get(field) == expected_value
    assert (len(get_notices(events)), events[-1].message.text) == (1, "ok")


def test_non_streamed_response_is_parsed():
    payload = {
        "type": "message",
        "content": [make_text_block("ok"), make_tool_use_block("f", {"a": 1})],
        "stop_reason": "tool_use",
    }
    turn = get_result(make_stream(json.dumps(payload).encode())).message
    assert (turn.text, turn.tool_calls) == ("ok", (ToolCall("toolu_1", "f", {"a": 1}),))


def make_stopped_stream(reason, **fields):
    return make_messages_stream(make_text_block("Half"), make_tool_use_block("f", "{}"), stop=reason, **fields)


def make_failed_stream(error_type):
    return make_stream(
        *OK_RESPONSE.parts[:4], *encode_sse({"type": "error", "error": {"type": error_type, "message": "Sorry"}})
    )


INVALID_RESPONSES = {
    "token limit": (make_stopped_stream("max_tokens"), "max_tokens", 1),
    "refusal": (make_stopped_stream("refusal", stop_details={"explanation": "No."}), "refused to answer: No.", 1),
    "refusal without details": (make_messages_stream(stop="refusal"), "refused to answer", 1),
    "unknown stop reason": (make_stopped_stream("new_reason"), "new_reason", 1),
    "no stop reason": (make_stopped_stream(None), "incomplete response", 3),
    "overloaded": (make_failed_stream("overloaded_error"), "Sorry", 3),
    "HTTP 529": (make_error_response(529, "Overloaded"), "Overloaded", 3),
    "billing error": (make_failed_stream("billing_error"), "Sorry", 1),
    "duplicate message_start": (make_stream(*OK_RESPONSE.parts[:4], *OK_RESPONSE.parts), "incomplete response", 3),
    "delta without block": (make_stream(OK_RESPONSE.parts[0], *OK_RESPONSE.parts[2:]), "incomplete response", 3),
}


@pytest.mark.parametrize(
    ("response", "expected_message", "attempt_count"), INVALID_RESPONSES.values(), ids=INVALID_RESPONSES
)
def test_invalid_response_is_an_error_without_tool_calls(response, expected_message, attempt_count):
    events, bodies = run_exchange(response)
    assert isinstance(events[-1], Error)
    assert (expected_message in events[-1].message, len(bodies)) == (True, attempt_count)
    assert not (events[-1].partial and events[-1].partial.tool_calls)


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        make_error_response(400, "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"),
        make_stopped_stream("model_context_window_exceeded"),
    ],
)
def test_context_overflow_is_too_long(response):
    assert get_result(response).too_long
