"""Behavior that all wire formats share."""

import itertools
import json
import re
import socket
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.language.limits import MIB
from engine.language.nodes import ModelSpec
from engine.models.retries import RetryPolicy
from engine.runtime.model import Attachment, Done, Error, Message, ToolCall
from support.model_requests import TOOL, get_notices, get_result, run_exchange, send_request
from support.model_server import (
    RESET,
    STALL,
    ModelServer,
    StubResponse,
    make_error_response,
    make_stream,
    make_text_response,
    make_tool_call_response,
)
from support.wire_formats import (
    encode_sse,
    make_function_call_item,
    make_message_item,
    make_messages_stream,
    make_responses_stream,
    make_text_block,
    make_tool_use_block,
)

REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "encrypted"}
THINKING_BLOCK = {"type": "thinking", "thinking": "hm", "signature": "encrypted"}


class WireFormatCase(NamedTuple):
    model: dict
    text_response: StubResponse
    tool_response: StubResponse
    trailing_part_count: int  # the parts of `text_response` after the one that completes the message


FORMATS = {
    "chat": WireFormatCase({"name": "groq:a"}, make_text_response("ok"), make_tool_call_response(("f", {})), 2),
    "responses": WireFormatCase(
        {"name": "openai:b", "settings": {"api": "responses"}},
        make_responses_stream(make_message_item("ok")),
        make_responses_stream(REASONING_ITEM, make_function_call_item("f", "{}")),
        0,
    ),
    "messages": WireFormatCase(
        {"name": "anthropic:c"},
        make_messages_stream(make_text_block("ok")),
        make_messages_stream(THINKING_BLOCK, make_tool_use_block("f", "{}")),
        1,
    ),
}
CHAT, RESPONSES, MESSAGES = FORMATS.values()
parametrize_formats = pytest.mark.parametrize("wire_format", FORMATS.values(), ids=FORMATS)


def make_spec(wire_format, url):
    return ModelSpec(wire_format.model["name"], base_url=url, **wire_format.model.get("settings", {}))


@parametrize_formats
def test_stream_truncated_before_finish_is_retried(wire_format):
    for part_count in range(len(wire_format.text_response.parts) - wire_format.trailing_part_count):
        events, bodies = run_exchange(
            make_stream(*wire_format.text_response.parts[:part_count]), wire_format.text_response, **wire_format.model
        )
        assert (events[-1].message.text, get_notices(events)[0].restart, len(bodies)) == ("ok", True, 2)


@parametrize_formats
def test_resets_stalls_and_rate_limits_are_retried(wire_format):
    error_responses = [
        make_stream(wire_format.text_response.parts[0], RESET),
        make_stream(wire_format.text_response.parts[0], STALL),
        make_error_response(429, "slow down"),
    ]
    events, bodies = run_exchange(
        *error_responses,
        wire_format.text_response,
        retry_policy=RetryPolicy(initial_delay=0, idle_timeout=0.5),
        **wire_format.model,
    )
    assert (events[-1].message.text, len(bodies)) == ("ok", 4)


@parametrize_formats
@pytest.mark.parametrize("final_part", [STALL, RESET], ids=["left open", "reset"])
def test_connection_state_after_complete_response_is_ignored(wire_format, final_part):
    assert (
        get_result(make_stream(*wire_format.text_response.parts, 0.02, final_part), **wire_format.model).message.text
        == "ok"
    )


@parametrize_formats
@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (make_error_response(404, "model: x"), "Check the model name"),
        (make_error_response(401, "no"), "api_key_env"),
        (StubResponse([b"Half", RESET], 403), "HTTP 403"),
        (make_stream(b"<html>Welcome</html>"), "Check the base URL"),
        (make_stream(b'{"error": {"message": "no credit", "code": 402}}'), "no credit"),
        (make_stream(b'data: {"ty\n\n'), "malformed event"),
        (StubResponse([], 307, [("Location", "/elsewhere")]), "not followed"),
        (StubResponse(itertools.repeat(b"x" * MIB), 403), "HTTP 403"),
        (StubResponse([b"plain"], headers=[("Content-Encoding", "gzip")]), "lost its connection"),
    ],
)
def test_invalid_response_is_one_error_with_hint(wire_format, response, expected_message):
    assert expected_message in get_result(response, **wire_format.model).message


@parametrize_formats
def test_connection_error_names_host(wire_format):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        result = send_request(make_spec(wire_format, f"http://{host}"))[-1]
    assert re.search(f"is unreachable at {host}.*the server is running", result.message)


@pytest.mark.parametrize(
    ("wire_format", "event"),
    [
        (RESPONSES, {"type": "response.output_text.delta", "delta": "x" * MIB}),
        (RESPONSES, {"type": "response.output_item.done", "item": {"encrypted_content": "x" * MIB}}),
        (MESSAGES, {"type": "content_block_delta", "delta": {"partial_json": "x" * MIB}}),
    ],
    ids=["text", "items", "arguments"],
)
def test_unbounded_response_is_rejected(wire_format, event):
    parts = itertools.chain(wire_format.tool_response.parts[:2], itertools.cycle(encode_sse(event)))
    assert "limit of 16 MiB" in get_result(StubResponse(parts), **wire_format.model).message


def iter_json_slots(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from iter_json_slots(inner)


@pytest.mark.parametrize("wire_format", [RESPONSES, MESSAGES], ids=["responses", "messages"])
@settings(max_examples=40)
@given(st.data())
def test_mutated_stream_results_in_error_or_resendable_turn(wire_format, data):
    events = [json.loads(part.partition(b"data:")[2]) for part in wire_format.tool_response.parts]
    container, key = data.draw(st.sampled_from(list(iter_json_slots(events))))
    container[key] = data.draw(st.sampled_from([None, "", "x", -1, 10**30, [], [{}], {}, True]))
    result = get_result(
        make_stream(*[f"data: {json.dumps(event)}\n\n".encode() for event in events]), **wire_format.model
    )
    assert isinstance(result, Error) or isinstance(
        get_result(wire_format.text_response, messages=[result.message], tools=[TOOL], **wire_format.model), Done
    )


def make_agent_history(source_format):
    turn = get_result(source_format.tool_response, **source_format.model).message
    return [Message("user", "Hi"), turn, Message("tool", "four", call_id=turn.tool_calls[0].id)]


@parametrize_formats
@pytest.mark.parametrize("source_format", FORMATS.values(), ids=FORMATS)
def test_history_is_sent_to_other_provider_without_reasoning(wire_format, source_format):
    history = make_agent_history(source_format)
    bodies_json = json.dumps(
        run_exchange(wire_format.text_response, messages=history, tools=[TOOL], **wire_format.model)[1]
    )
    assert bodies_json.count(history[2].call_id) == 2
    assert ('"encrypted"' in bodies_json) == (wire_format is source_format is not CHAT)


@parametrize_formats
def test_foreign_invalid_or_duplicate_call_ids_are_replaced_consistently(wire_format):
    history = [Message("user", "Hi")]
    for name in ("functions.f:0", "same", "same", "x" * 41):
        history += [Message("assistant", tool_calls=(ToolCall(name, "f", {}),)), Message("tool", "4", call_id=name)]
    ids = re.findall(
        r'id": "(.*?)"',
        json.dumps(run_exchange(wire_format.text_response, messages=history, tools=[TOOL], **wire_format.model)[1]),
    )
    assert (ids[::2], len(set(ids))) == (ids[1::2], 4)
    assert all(re.fullmatch(r"\w{1,40}", name) for name in ids)


def test_messages_api_renders_undeclared_tool_calls_as_text():
    history = [*make_agent_history(MESSAGES), Message("user", "Answer now.")]
    (body,) = run_exchange(MESSAGES.text_response, messages=history, **MESSAGES.model)[1]
    texts = [[block["text"] for block in turn["content"]] for turn in body["messages"]]
    assert texts == [["Hi"], ["[I called f with {}]"], ["[f returned]\nfour", "Answer now."]]


@pytest.mark.parametrize("wire_format", [CHAT, RESPONSES], ids=["chat", "responses"])
def test_openai_apis_render_tool_calls_as_text_after_rejection(wire_format):
    rejection = make_error_response(
        400, "The toolConfig field must be defined when using toolUse and toolResult content blocks."
    )
    _, bodies = run_exchange(
        rejection, wire_format.text_response, messages=make_agent_history(wire_format), **wire_format.model
    )
    assert [("call_id" in str(body), "f returned" in str(body)) for body in bodies] == [(True, False), (False, True)]


def test_fallback_may_use_another_wire_format():
    with ModelServer(make_error_response(529, "Overloaded")) as first, ModelServer(RESPONSES.text_response) as second:
        model = replace(make_spec(MESSAGES, first.url), fallback=(make_spec(RESPONSES, second.url),))
        result = send_request(model, messages=make_agent_history(MESSAGES), tools=[TOOL])[-1]
    assert (result.message.origin, second.requests[0].body["input"][-1]["output"]) == ("openai:b", "four")


PNG, PDF = "data:image/png;base64,AA==", "data:application/pdf;base64,BB=="
MESSAGES_WITH_ATTACHMENTS = [
    Message(
        "user",
        "Look",
        attachments=(Attachment("a.png", "image/png", "AA=="), Attachment("b.pdf", "application/pdf", "BB==")),
    )
]
EXPECTED_PARTS = {
    "chat": [
        {"type": "image_url", "image_url": {"url": PNG}},
        {"type": "file", "file": {"filename": "b.pdf", "file_data": PDF}},
        {"type": "text", "text": "Look"},
    ],
    "responses": [
        {"type": "input_image", "image_url": PNG, "detail": "auto"},
        {"type": "input_file", "filename": "b.pdf", "file_data": PDF},
        {"type": "input_text", "text": "Look"},
    ],
    "messages": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "BB=="},
            "title": "b.pdf",
        },
        {"type": "text", "text": "Look"},
    ],
}


@pytest.mark.parametrize("name", FORMATS)
def test_attachments_precede_text(name):
    (body,) = run_exchange(FORMATS[name].text_response, messages=MESSAGES_WITH_ATTACHMENTS, **FORMATS[name].model)[1]
    assert body.get("messages", body.get("input")) == [{"role": "user", "content": EXPECTED_PARTS[name]}]


def test_attachments_are_preserved_when_system_prompt_is_merged():
    _, bodies = run_exchange(
        make_error_response(400, "no system role"), "ok", messages=MESSAGES_WITH_ATTACHMENTS, system="S"
    )
    assert bodies[1]["messages"][0]["content"] == [*EXPECTED_PARTS["chat"][:2], {"type": "text", "text": "S\n\nLook"}]


def test_image_size_does_not_trigger_ollama_truncation_check():
    large_message = Message("user", "Look", attachments=(Attachment("a.png", "image/png", "A" * MIB),))
    assert not get_notices(run_exchange("ok", name="ollama:x", messages=[large_message])[0])


def test_embedded_model_rejects_attachments():
    assert (
        "supports only text, but the request has the attachment a.png"
        in send_request(ModelSpec("local"), messages=MESSAGES_WITH_ATTACHMENTS)[-1].message
    )
