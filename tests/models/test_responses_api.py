import json
from functools import partial
from unittest.mock import ANY

import pytest
from msgspec.structs import replace

from engine.language.nodes import ModelSpec
from engine.models.endpoints import resolve_endpoint
from engine.runtime.events import ReasoningDelta, TextDelta
from engine.runtime.model import Done, Error, Message, ToolCall, Usage
from support import model_requests
from support.model_requests import (
    SCHEMA,
    TOOL,
    get_notices,
    make_object_schema,
    make_request,
    round_trip_message,
    send_requests,
)
from support.model_server import ModelServer, make_error_response, make_stream
from support.wire_formats import encode_sse, make_function_call_item, make_message_item, make_responses_stream

run_exchange = partial(model_requests.run_exchange, settings={"api": "responses"})
get_result = partial(model_requests.get_result, settings={"api": "responses"})
OK_RESPONSE = make_responses_stream(make_message_item("ok"))
SUMMARY = [{"type": "summary_text", "text": "hm"}]
REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "encrypted"}
CALL_ITEM = {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": "{}"}


@pytest.mark.parametrize(
    ("spec", "api"),
    [
        (ModelSpec("openai:x"), "responses"),
        (ModelSpec("openai:x", base_url="https://eu.api.openai.com/v1"), "responses"),
        (ModelSpec("openai:x", base_url="https://api.openai.com.example/v1"), "chat"),
        (ModelSpec("openai:x", api="chat"), "chat"),
        (ModelSpec("groq:x", api="responses"), "responses"),
        (ModelSpec("groq:x"), "chat"),
    ],
)
def test_responses_api_is_used_for_official_host_or_when_configured(spec, api):
    assert resolve_endpoint(spec).api == api


def test_base_url_from_environment_selects_chat_api(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:8000/v1")
    assert resolve_endpoint(ModelSpec("openai:x")).api == "chat"


def test_text_request_disables_storage():
    with ModelServer(OK_RESPONSE) as server:
        *deltas, done = model_requests.send_request(
            server.make_spec(api="responses", max_tokens=99), system="Be brief."
        )
    assert deltas == [TextDelta("o"), TextDelta("k")]
    assert done == Done(Message("assistant", "ok", origin="openai:test"), Usage(10, 5), ANY)
    assert server.requests[0].path == "/v1/responses"
    assert server.requests[0].body == {
        "model": "test",
        "input": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 99,
        "stream": True,
    }


def test_tools_are_declared_non_strict_and_calls_are_parsed():
    events, (body,) = run_exchange(
        make_responses_stream(make_function_call_item("f", '{"a":1}'), make_function_call_item("f", "{oops", "call_2")),
        tools=[TOOL],
    )
    assert events[-1].message.tool_calls == (ToolCall("call_1", "f", {"a": 1}), ToolCall("call_2", "f", {}, "{oops"))
    declaration = {"name": "f", "description": "Does it.", "parameters": make_object_schema()}
    assert body["tools"] == [{"type": "function", **declaration, "strict": False}]


def test_format_preserves_extra_text_settings_and_falls_back():
    rejection = make_error_response(400, "Invalid parameter: 'text.format' is not supported with this model.")
    settings = {"api": "responses", "extra": {"text": {"verbosity": "low"}}}
    first, second, third = (
        body["text"] for body in run_exchange(rejection, rejection, OK_RESPONSE, schema=SCHEMA, settings=settings)[1]
    )
    assert (first["verbosity"], first["format"]["strict"]) == ("low", True)
    assert first["format"]["schema"]["required"] == ["city", "size"]
    assert (second["format"], third) == ({"type": "json_object"}, {"verbosity": "low"})


def get_resent_inputs(turn, *responses, **options):
    history = [turn, Message("tool", "4", call_id="call_1")]
    return [
        body["input"] for body in run_exchange(*responses, OK_RESPONSE, messages=history, tools=[TOOL], **options)[1]
    ]


def test_turn_is_resent_in_order_with_reasoning_and_phase():
    turn = round_trip_message(
        get_result(
            make_responses_stream(
                REASONING_ITEM, make_message_item("Looking.", phase="commentary"), make_function_call_item("f", "{oops")
            )
        ).message
    )
    assert (turn.text, turn.reasoning) == ("", "hmLooking.")
    ((reasoning, commentary, call, result),) = get_resent_inputs(turn)
    assert (reasoning, commentary["phase"], commentary["content"][0]["text"]) == (
        REASONING_ITEM,
        "commentary",
        "Looking.",
    )
    assert (call, result) == (
        CALL_ITEM | {"id": "fc_1"},
        {"type": "function_call_output", "call_id": "call_1", "output": "4"},
    )


def test_reasoning_is_omitted_if_foreign_unencrypted_or_edited():
    turn = get_result(make_responses_stream(REASONING_ITEM, make_function_call_item("f", "{}"))).message
    unencrypted_turn = get_result(
        make_responses_stream(REASONING_ITEM | {"encrypted_content": None}, make_function_call_item("f", "{}"))
    ).message
    assert (
        get_resent_inputs(turn, name="openai:other")[0][:-1]
        == get_resent_inputs(unencrypted_turn)[0][:-1]
        == [CALL_ITEM]
    )
    assert get_resent_inputs(replace(turn, text="New"))[0][:-1] == [{"role": "assistant", "content": "New"}, CALL_ITEM]


def test_undecryptable_reasoning_is_omitted():
    turn = get_result(make_responses_stream(REASONING_ITEM, make_function_call_item("f", "{}"))).message
    rejection = make_error_response(
        400, "The encrypted content could not be verified.", code="invalid_encrypted_content"
    )
    assert [items[0] for items in get_resent_inputs(turn, rejection)] == [REASONING_ITEM, CALL_ITEM]


def test_rejected_include_causes_no_warning():
    with ModelServer(
        make_error_response(400, "Encrypted content is not supported with this model.", param="include"), OK_RESPONSE
    ) as server:
        first, _ = send_requests(*[make_request(server.make_spec(api="responses"))] * 2)
    assert (["include" in recorded.body for recorded in server.requests], get_notices(first)) == (
        [True, False, False],
        [],
    )


def test_commentary_is_emitted_as_reasoning():
    events, _ = run_exchange(
        make_responses_stream(
            make_message_item("So", phase="commentary"), make_message_item("42", phase="final_answer")
        )
    )
    assert events[:-1] == [ReasoningDelta("S"), ReasoningDelta("o"), TextDelta("4"), TextDelta("2")]


@pytest.mark.parametrize(
    "response",
    [
        make_stream(
            json.dumps(
                {"object": "response", "status": "completed", "output": [REASONING_ITEM, make_message_item("ok")]}
            ).encode()
        ),
        make_stream(make_responses_stream(REASONING_ITEM, make_message_item("ok")).parts[-1]),
        make_responses_stream(REASONING_ITEM, make_message_item("ok"), output=[]),
    ],
    ids=["not streamed", "only the terminal event", "terminal event without output"],
)
def test_unusual_complete_response_is_accepted(response):
    message = get_result(response).message
    assert (message.reasoning, message.text) == ("hm", "ok")


def make_incomplete_stream(reason):
    return make_responses_stream(
        make_message_item("Half"),
        make_function_call_item("f", "{}"),
        status="incomplete",
        incomplete_details={"reason": reason},
    )


def make_failed_stream(code):
    return make_responses_stream(make_message_item("Half"), status="failed", error={"code": code, "message": "Sorry"})


INVALID_RESPONSES = {
    "token limit": (make_incomplete_stream("max_output_tokens"), "max_tokens", 1),
    "filter": (make_incomplete_stream("content_filter"), "content filter", 1),
    "unknown reason": (make_incomplete_stream("max_messages"), "max_messages", 1),
    "refusal": (
        make_responses_stream(make_message_item("", content=[{"type": "refusal", "refusal": "No."}])),
        "refused to answer: No.",
        1,
    ),
    "incomplete item": (
        make_responses_stream(make_function_call_item("f", "{}") | {"status": "incomplete"}),
        "stopped before the end",
        1,
    ),
    "server error": (make_failed_stream("server_error"), "Sorry", 3),
    "invalid prompt": (make_failed_stream("invalid_prompt"), "Sorry", 1),
    "error event": (
        make_stream(*encode_sse({"type": "error", "code": "rate_limit_exceeded", "message": "Slow"})),
        "Slow",
        3,
    ),
    "item never done": (
        make_stream(*OK_RESPONSE.parts[:-2], make_responses_stream().parts[-1]),
        "incomplete response",
        3,
    ),
    "only commentary": (
        make_responses_stream(make_message_item("I will look.", phase="commentary")),
        "incomplete response",
        3,
    ),
    "no output": (make_responses_stream(), "empty response", 3),
}


@pytest.mark.parametrize(
    ("response", "expected_message", "attempt_count"), INVALID_RESPONSES.values(), ids=INVALID_RESPONSES
)
def test_invalid_response_is_an_error_without_tool_calls(response, expected_message, attempt_count):
    events, bodies = run_exchange(response)
    assert isinstance(events[-1], Error)
    assert (expected_message in events[-1].message, len(bodies)) == (True, attempt_count)
    assert not (events[-1].partial and events[-1].partial.tool_calls)


def test_reaching_max_tokens_is_truncation_despite_completed_status():
    assert "token limit" in get_result(OK_RESPONSE, settings={"api": "responses", "max_tokens": 5}).message


def test_context_overflow_is_too_long():
    assert get_result(make_failed_stream("context_length_exceeded")).too_long
