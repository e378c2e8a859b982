import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.models.schemas import format_schema_instruction, to_strict_schema
from engine.models.tool_names import sanitize_tool_name
from engine.runtime.model import Done, Error, Message, ToolCall, ToolSpec
from support.model_requests import (
    SCHEMA,
    TOOL,
    get_notices,
    get_result,
    make_object_schema,
    make_request,
    round_trip_message,
    run_exchange,
    send_requests,
)
from support.model_server import (
    DONE,
    ModelServer,
    make_chunk,
    make_error_response,
    make_stream,
    make_tool_call_response,
)


def test_only_configured_parameters_are_sent():
    assert run_exchange("ok")[1] == [
        {
            "model": "test",
            "messages": [{"role": "user", "content": "Hi"}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]
    (body,) = run_exchange("ok", settings={"temperature": 0, "max_tokens": 9, "extra": {"seed": 1}})[1]
    assert (body["temperature"], body["max_tokens"], body["seed"]) == (0, 9, 1)


@pytest.mark.parametrize("parameter", ["temperature", "max_tokens", "stop", "stream_options"])
def test_rejected_parameter_is_adapted_once_and_remembered(parameter):
    with ModelServer(make_error_response(400, "Unsupported.", param=parameter), "ok") as server:
        request = make_request(server.make_spec(temperature=1, max_tokens=9, extra={"stop": ["x"]}))
        first, second = send_requests(request, request)
    assert [parameter in recorded.body for recorded in server.requests] == [True, False, False]
    assert server.requests[-1].body.get("max_completion_tokens") == (9 if parameter == "max_tokens" else None)
    assert parameter in get_notices(first)[0].message
    assert (get_notices(second), first[-1].message.text) == ([], "ok")


def test_rejected_system_prompt_is_merged_into_first_message():
    _, bodies = run_exchange(
        make_error_response(400, "'messages[0].role' does not support 'system'"), "ok", system="Be brief."
    )
    assert bodies[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert bodies[1]["messages"] == [{"role": "user", "content": "Be brief.\n\nHi"}]


def test_rejection_that_persists_after_adaptation_is_an_error():
    events, bodies = run_exchange(make_error_response(400, "bad temperature"), settings={"temperature": 1})
    assert (type(events[-1]), len(bodies)) == (Error, 2)


def test_format_falls_back_to_json_mode_then_to_prompt():
    rejection = make_error_response(400, "This response_format type is unavailable")
    events, bodies = run_exchange(rejection, rejection, "{}", schema=SCHEMA)
    assert [body.get("response_format", {}).get("type") for body in bodies] == ["json_schema", "json_object", None]
    assert all('"city"' in body["messages"][0]["content"] for body in bodies)
    assert isinstance(events[-1], Done)


def test_invalid_schema_rejection_applies_only_to_that_schema():
    other_schema = make_object_schema(["x"], x={"type": "string"})
    with ModelServer(make_error_response(400, "Invalid schema for response_format 'answer'"), "{}") as server:
        send_requests(*[make_request(server.make_spec(), schema=schema) for schema in (SCHEMA, other_schema, SCHEMA)])
    format_types = [recorded.body["response_format"]["type"] for recorded in server.requests]
    assert format_types == ["json_schema", "json_object", "json_schema", "json_object"]


def test_deepseek_starts_in_json_mode():
    assert run_exchange("{}", name="deepseek:x", schema=SCHEMA)[1][0]["response_format"] == {"type": "json_object"}


def test_schema_is_only_in_prompt_when_tools_are_declared():
    (body,) = run_exchange("{}", schema=SCHEMA, tools=[TOOL])[1]
    assert "response_format" not in body
    assert '"city"' in body["messages"][0]["content"]
    assert body["tools"][0]["function"] == {"name": "f", "description": "Does it.", "parameters": make_object_schema()}


def test_strict_mode_closes_objects_and_requires_optional_fields_as_nullable():
    response_format = run_exchange("{}", schema=SCHEMA)[1][0]["response_format"]["json_schema"]
    closed_schema = make_object_schema(["city", "size"], city={"type": "string"}, size={"type": ["integer", "null"]})
    assert (response_format["strict"], response_format["schema"]) == (
        True,
        closed_schema | {"additionalProperties": False},
    )


@pytest.mark.parametrize(
    "field",
    [
        {"type": "object"},
        {"type": "array"},
        {},
        {"type": "array", "items": {"type": "object", "additionalProperties": {"type": "string"}}},
        make_object_schema(["a"], a={"type": "string"}) | {"additionalProperties": True},
        make_object_schema(neither_required_nor_nullable={"type": "string"}),
        {"allOf": [{"type": "string"}]},
    ],
)
def test_schema_that_strict_mode_would_change_is_sent_unchanged(field):
    schema = make_object_schema(["x"], x=field)
    response_format = run_exchange("{}", schema=schema)[1][0]["response_format"]["json_schema"]
    assert (response_format["strict"], response_format["schema"]) == (False, schema)


def test_strict_mode_infers_enum_type():
    assert to_strict_schema(make_object_schema(["x"], x={"enum": ["a", None]}))["properties"]["x"]["type"] == [
        "string",
        "null",
    ]


def test_abbreviated_schema_keeps_structure_and_descriptions():
    schema = make_object_schema(kind={"enum": ["a", "b"]}, tags={"items": {"type": "string"}, "description": "Few"})
    instruction = format_schema_instruction(schema, abbreviate=True, has_tools=False)
    assert instruction == 'Answer with JSON: {"kind": "a" | "b", "tags": [string] (Few)}'


@given(st.text(max_size=100))
def test_sanitized_tool_name_is_always_valid(name):
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", sanitize_tool_name(name))


def test_sanitized_tool_names_are_distinct_and_reversible():
    names = ["a/read", "a.read", "a_read", "x" + "y" * 70, "z" + "y" * 70]

    def call_all_tools(recorded):
        return make_tool_call_response(*[(tool["function"]["name"], {}) for tool in recorded.body["tools"]])

    done = get_result(call_all_tools, tools=[ToolSpec(name, "", make_object_schema()) for name in names])
    assert [tool_call.name for tool_call in done.message.tool_calls] == names


def test_malformed_arguments_are_resent_as_empty_object():
    turn = Message("assistant", tool_calls=(ToolCall("a", "f", {}, malformed="{oops"),))
    (body,) = run_exchange("ok", messages=[turn, Message("tool", "error", call_id="a")])[1]
    assert body["messages"][0]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert body["messages"][1] == {"role": "tool", "tool_call_id": "a", "content": "error"}


def get_resent_turn(source_model, target_model, *chunks, **call_fields):
    """Return a turn from `source_model` as it appears in a request to `target_model`, after serialization."""
    call_chunk = make_chunk("tool_calls", tool_calls=[{"id": "a", "function": {"name": "f"}, **call_fields}])
    message = get_result(make_stream(*chunks, call_chunk, DONE), name=source_model).message
    return run_exchange("ok", name=target_model, messages=[round_trip_message(message)])[1][0]["messages"][0]


def test_reasoning_is_resent_only_to_its_origin_if_profile_accepts_it():
    reasoning_chunk = make_chunk(reasoning_content="hm")
    assert get_resent_turn("deepseek:x", "deepseek:x", reasoning_chunk)["reasoning_content"] == "hm"
    assert get_resent_turn("groq:x", "deepseek:x", reasoning_chunk)["reasoning_content"] == ""
    assert get_resent_turn("groq:x", "groq:x", reasoning_chunk).keys() == {"role", "content", "tool_calls"}


@pytest.mark.parametrize(
    ("server_message", "expected_presence"), [("is unsupported", [True, False]), ("is missing", [True])]
)
def test_reasoning_is_omitted_when_rejected_but_not_when_required(server_message, expected_presence):
    turn = Message("assistant", "4", reasoning="hm", origin="openai:test")
    _, bodies = run_exchange(make_error_response(400, f"reasoning_content {server_message}"), "ok", messages=[turn])
    assert ["reasoning_content" in body["messages"][0] for body in bodies] == expected_presence


def test_gemini_thought_signatures_are_resent():
    signature = {"google": {"thought_signature": "abc"}}
    assert (
        get_resent_turn("gemini:x", "gemini:x", extra_content=signature)["tool_calls"][0]["extra_content"] == signature
    )
    assert "extra_content" not in get_resent_turn("gemini:x", "groq:x", extra_content=signature)["tool_calls"][0]
    assert "skip" in str(get_resent_turn("groq:x", "gemini:x")["tool_calls"][0]["extra_content"])


def test_openrouter_reasoning_details_are_merged_in_order():
    text_block = {"type": "reasoning.text", "index": 0}
    encrypted_block = {"type": "reasoning.encrypted", "index": 0, "data": "z"}
    fragments = [
        text_block | {"text": "a", "signature": ""},
        text_block | {"text": "b"},
        text_block | {"signature": "s"},
        encrypted_block,
    ]
    turn = get_resent_turn(
        "openrouter:x", "openrouter:x", *[make_chunk(reasoning_details=[part]) for part in fragments]
    )
    assert turn["reasoning_details"] == [text_block | {"text": "ab", "signature": "s"}, encrypted_block]


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(400, "Too much; lower max_tokens.", code="context_length_exceeded"),
        make_error_response(400, "the request exceeds the available context size"),
        make_error_response(413, "Payload"),
        make_stream({"error": {"message": "prompt is too long"}}),
    ],
)
def test_context_overflow_is_too_long(response):
    events, bodies = run_exchange(response, settings={"max_tokens": 9})
    assert (events[-1].too_long, len(bodies)) == (True, 1)


def test_ollama_prompt_truncation_is_an_error_unless_context_limit_is_set():
    long_history = [Message("user", "word " * 5000)]
    error = get_result("ok", name="ollama:x", messages=long_history)
    assert "truncated the prompt" in error.message and error.too_long
    events, _ = run_exchange("ok", name="ollama:x", messages=long_history, settings={"context_limit": 8192})
    assert "truncated the prompt" in get_notices(events)[0].message and events[-1].message.text == "ok"
    assert not get_notices(run_exchange("ok", name="ollama:x")[0])


def test_lone_surrogate_is_an_error():
    assert "Unicode" in get_result("ok", system="\ud83d").message
