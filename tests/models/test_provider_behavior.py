"""Requests and error recovery against a server that enforces the providers' documented rules."""

import json
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import engine
from engine.language.nodes import ModelSpec
from engine.runtime.model import Attachment, Citation, Done, Message, ToolCall, ToolSpec
from support.model_requests import (
    TOOL,
    get_notices,
    get_result,
    make_object_schema,
    make_request,
    run_exchange,
    send_request,
    send_requests,
)
from support.model_server import (
    DONE,
    ModelServer,
    make_chunk,
    make_error_response,
    make_stream,
    make_text_response,
    make_tool_call_response,
)
from support.provider_rules import compute_signature
from support.wire_formats import (
    make_function_call_item,
    make_message_item,
    make_messages_stream,
    make_responses_stream,
    make_text_block,
    make_tool_use_block,
)

MODELS = {
    "chat": {"name": "openai:test"},
    "responses": {"name": "openai:test", "api": "responses"},
    "messages": {"name": "anthropic:claude-test"},
}
CLAUDE = MODELS["messages"]
CALCULATE_STEP = {"ask": "Hi", "tools": ["std/calculate"]}
MCP_SERVER = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "tools/servers/union.py")]}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCH_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": '{"query": "tea"}'}
SEARCH_RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"encrypted_content": "e"}]}
SOURCE = {"url": "https://example.com/tea", "title": "Tea"}
CITATION = {"type": "web_search_result_location", "cited_text": "Green.", "encrypted_index": "i", **SOURCE}


def make_answer(api, text="ok"):
    if api == "responses":
        return make_responses_stream(make_message_item(text))
    return make_messages_stream(make_text_block(text)) if api == "messages" else make_text_response(text)


def make_call(api, name, arguments, call_id="call_1"):
    if api == "responses":
        return make_responses_stream(make_function_call_item(name, json.dumps(arguments), call_id))
    if api == "messages":
        return make_messages_stream(make_tool_use_block(name, json.dumps(arguments), call_id), stop="tool_use")
    return make_tool_call_response((name, arguments))


def run_machine(responses, model, *steps, **keys):
    """Run `steps` against a server stubbed with `responses`. Return the result and the server."""
    with ModelServer(*responses) as server:
        machine = {"machine": "m", "model": model | {"base_url": server.url}, "steps": steps, **keys}
        Path("m.yaml").write_text(json.dumps(machine))
        return engine.load("m.yaml").run({}, store=None), server


def test_azure_defaults_to_responses(monkeypatch):
    with ModelServer(make_answer("responses")) as server:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url.removesuffix("/v1"))
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", "private")
        assert send_request(ModelSpec("azure:gpt-5.6"), tools=[TOOL])[-1].message.text == "ok"
    assert [request.path for request in server.requests] == ["/openai/v1/responses"]


def test_gateway_that_requires_responses_is_switched_once():
    with ModelServer(make_answer("responses")) as server:
        request = make_request(server.make_spec("openai:gpt-5.6", extra={"reasoning_effort": "low"}), tools=[TOOL])
        first, second = send_requests(request, request)
    assert (len(server.violations), len(get_notices(first)), len(get_notices(second))) == (1, 1, 0)
    assert [(sent.path, sent.body["reasoning"]) for sent in server.requests] == [
        ("/v1/responses", {"effort": "low"})
    ] * 2


def test_explicit_chat_api_is_not_switched():
    assert (
        "use /v1/responses" in get_result("ok", name="openai:gpt-5.6", settings={"api": "chat"}, tools=[TOOL]).message
    )


TOOL_USE_FAILED = {
    "message": "tool call validation failed: parameters for tool calculate did not match schema: missing 'expression'",
    "code": "tool_use_failed",
    "failed_generation": '<function=calculate>{"formula": "6 * 7"}</function>',
}


@pytest.mark.parametrize(
    "failure",
    [make_error_response(400, **TOOL_USE_FAILED), make_stream(make_chunk(reasoning="hm"), {"error": TOOL_USE_FAILED})],
    ids=["http", "stream"],
)
def test_tool_call_rejected_by_provider_is_reported_to_model(failure):
    responses = [failure, make_call("chat", "calculate", {"expression": "6 * 7"}), "42"]
    result, server = run_machine(
        responses, {"name": "groq:llama-3.3-70b-versatile"}, CALCULATE_STEP, budget={"cost": 1}
    )
    _, turn, feedback = server.requests[1].body["messages"]
    assert (result.output, turn["tool_calls"][0]["function"]["name"]) == ({"text": "42"}, "calculate")
    assert ("missing 'expression'" in feedback["content"], "formula" in feedback["content"]) == (True, True)


def test_json_rejected_by_provider_is_repaired_and_keeps_format():
    failure = make_error_response(
        400, "Does not match the schema.", code="json_validate_failed", failed_generation="{}"
    )
    result, server = run_machine([failure, {"a": "b"}], MODELS["chat"], {"ask": "Hi", "returns": {"a": "string"}})
    body = server.requests[1].body
    assert (result.output, body["response_format"]["type"]) == ({"a": "b"}, "json_schema")
    assert "`a` is required" in body["messages"][-1]["content"]


def test_stale_thinking_is_dropped_once_and_later_thinking_is_kept():
    def answer_with_thinking(request):
        thinking = {"type": "thinking", "thinking": "hm", "signature": compute_signature(request.body)}
        return make_messages_stream(thinking, make_text_block("ok"))

    steps = [{"ask": "Hi", "conversation": "c", "system": system} for system in "ABBB"]
    _, server = run_machine([answer_with_thinking], CLAUDE, *steps)
    assert len(server.violations) == 1
    assert [str(request.body).count("'signature'") for request in server.requests] == [0, 0, 1, 2]


def test_stale_thinking_relayed_by_gateway_is_dropped_for_a_new_router():
    name = "openrouter:anthropic/claude-test"
    details = {"reasoning_details": [{"type": "reasoning.text", "signature": "stale"}]}
    history = [Message("user", "Hi"), Message("assistant", "So", origin=name, provider_data=details)]
    history.append(Message("user", "And?"))
    rejection = make_error_response(400, "Error", metadata={"raw": "Invalid `signature` in `thinking` block"})
    reply = get_result(rejection, "ok", name=name, messages=history).message
    (body,) = run_exchange("ok", name=name, messages=[*history, reply, Message("user", "Well?")])[1]
    assert "stale" not in str(body)


@pytest.mark.parametrize(("is_byok", "cost", "expected_cost"), [(True, 0, 2), (True, 0.5, 2.5), (False, 2, 2)])
def test_upstream_cost_is_added_only_with_own_key(is_byok, cost, expected_cost):
    usage = {"cost": cost, "is_byok": is_byok, "cost_details": {"upstream_inference_cost": 2}}
    assert get_result(make_stream(make_chunk("stop", content="ok"), {"usage": usage}, DONE)).usage.cost == expected_cost


def test_every_iteration_is_counted_at_its_models_price():
    def get_usage(name, **usage):
        return get_result(make_messages_stream(make_text_block("ok"), usage=usage), name=f"anthropic:{name}").usage

    counts = {"input_tokens": 1000, "output_tokens": 5}
    iterations = [{"type": "compaction"}, {"type": "advisor_message", "model": "claude-opus-4-6"}, {"type": "message"}]
    total = get_usage("claude-haiku-4-5", **counts, iterations=[iteration | counts for iteration in iterations])
    expected_cost = 2 * get_usage("claude-haiku-4-5", **counts).cost + get_usage("claude-opus-4-6", **counts).cost
    assert (total.input_tokens, total.output_tokens, total.cost) == (3000, 15, pytest.approx(expected_cost))


@pytest.mark.parametrize("api", MODELS)
def test_mcp_tool_with_root_union_is_flattened_and_its_image_is_sent(api):
    calls = [make_call(api, "draw", {}, "a"), make_call(api, "draw", {"radius": 1}, "b"), make_answer(api)]
    step = {"ask": "Hi", "tools": [{"call": "mcp/shapes", "with": {"color": "red"}}]}
    _, server = run_machine(calls, MODELS[api], step, mcp={"shapes": MCP_SERVER}, permissions={"mcp": ["shapes"]})
    first, second, third = (request.body for request in server.requests)
    tool = first["tools"][0].get("function", first["tools"][0])
    assert list((tool.get("parameters") or tool["input_schema"])["properties"]) == ["radius", "side"]
    assert ("Error" in str(second), "drew" in str(second)) == (True, False)  # the original schema rejects `{}`
    assert ("drew color=red radius=1" in str(third), "aW1hZ2U=" in str(third), server.violations) == (True, True, [])


@pytest.mark.parametrize(
    ("schema", "expected_properties", "expected_required"),
    [
        ({"allOf": [make_object_schema(["a"], a={}), make_object_schema(["b"], b={})]}, {"a": {}, "b": {}}, ["a", "b"]),
        (
            {"oneOf": [make_object_schema(["k", "a"], k={"const": 1}), make_object_schema(["k"], k={"const": 2})]},
            {"k": {"anyOf": [{"const": 1}, {"const": 2}]}},
            ["k"],
        ),
        (
            {"$ref": "#/$defs/A", "$defs": {"A": {"$ref": "#/$defs/A", **make_object_schema(["a"], a={})}}},
            {"a": {}},
            ["a"],
        ),
    ],
)
def test_root_branches_are_merged(schema, expected_properties, expected_required):
    (body,) = run_exchange("ok", tools=[ToolSpec("f", "", schema)])[1]
    parameters = body["tools"][0]["function"]["parameters"]
    assert (parameters["properties"], parameters["required"]) == (expected_properties, expected_required)


IMAGE = Attachment("f", "image/png", "aW1hZ2U=", from_tool=True)
IMAGE_HISTORY = [
    Message("user", "Hi"),
    Message("assistant", tool_calls=(ToolCall("a", "f", {}), ToolCall("b", "f", {}))),
    Message("tool", "one", call_id="a", attachments=(IMAGE,)),
    Message("tool", "two", call_id="b"),
]


@pytest.mark.parametrize(
    ("status", "message", "is_remembered"),
    [
        (400, "messages[4]: unknown variant `image_url`, expected `text`", True),
        (400, "messages[4].content must be a string", True),
        (404, "No endpoints found that support image input", True),
        (500, "image input is not supported - hint: provide the mmproj", True),
        (400, "Could not process image", False),
    ],
)
def test_rejected_tool_image_is_omitted(status, message, is_remembered):
    with ModelServer(make_error_response(status, message), "ok") as server:
        send_requests(*[make_request(server.make_spec(), messages=IMAGE_HISTORY, tools=[TOOL])] * 2)
    assert [IMAGE.data in str(request.body) for request in server.requests] == [True, False, not is_remembered]


@pytest.mark.parametrize("api", MODELS)
def test_schema_is_enforced_and_unsupported_constraints_are_validated_locally(api):
    returns = {
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "maxLength": 2},
        "tags": {"type": "array", "items": {"type": "string", "format": "uri-reference"}, "uniqueItems": True},
    }
    valid_answer = {"day": "2026-01-02", "code": "ab", "tags": []}
    answers = [make_answer(api, json.dumps(answer)) for answer in (valid_answer | {"tags": ["a", "a"]}, valid_answer)]
    result, server = run_machine(answers, MODELS[api], {"ask": "Hi", "returns": returns})
    assert (result.output, len(server.requests), server.violations) == (valid_answer, 2, [])
    text = json.dumps(server.requests[0].body)
    assert ('"format": "date"' in text, '"additionalProperties": false' in text) == (True, True)


@pytest.mark.parametrize("name", ["openai:test", "anthropic:claude-test"])
def test_schema_with_references_and_one_of_is_enforced(name):
    schema = make_object_schema(["x"], x={"$ref": "#/$defs/X", "description": "An x"})
    schema["$defs"] = {"X": {"oneOf": [make_object_schema(["a"], a={"type": "string"}), {"type": "integer"}]}}
    (body,) = run_exchange(make_answer("chat" if "openai" in name else "messages"), name=name, schema=schema)[1]
    assert "anyOf" in str(body.get("response_format") or body["output_config"])


def test_rejected_string_length_keeps_strict_mode():
    rejection = make_error_response(400, "Invalid schema for response_format 'answer': 'maxLength' is not permitted")
    _, bodies = run_exchange(rejection, "{}", schema=make_object_schema(["a"], a={"type": "string", "maxLength": 2}))
    formats = [body["response_format"]["json_schema"] for body in bodies]
    assert [(item["strict"], "maxLength" in item["schema"]["properties"]["a"]) for item in formats] == [
        (True, True),
        (True, False),
    ]


def test_union_limit_is_remembered_per_schema():
    large, small = (
        make_object_schema(**{f"f{index}": {"type": ["string", "null"]} for index in range(count)})
        for count in (17, 16)
    )
    with ModelServer(make_answer("messages")) as server:
        request = make_request(server.make_spec(CLAUDE["name"]))
        send_requests(*(replace(request, schema=schema) for schema in (large, small, large)))
    assert len(server.violations) == 1
    assert ["output_config" in request.body for request in server.requests] == [False, True, False]


def test_paused_turn_is_continued_and_citations_reach_the_output():
    responses = [
        make_messages_stream(make_text_block("Searching. "), SEARCH_CALL, stop="pause_turn"),
        make_messages_stream(SEARCH_RESULT, make_text_block("Green.") | {"citations": [CITATION]}),
    ]
    model = CLAUDE | {"extra": {"tools": [WEB_SEARCH]}}
    result, server = run_machine(responses, model, CALCULATE_STEP | {"id": "a"}, {"compute": "{{ steps.a }}"})
    assert result.output == {"text": "Searching. Green.", "citations": [SOURCE | {"text": "Green."}]}
    assert (result.usage.model_calls, result.usage.input_tokens) == (2, 20)
    body = server.requests[1].body
    assert [tool["name"] for tool in body["tools"]] == ["calculate", "web_search"]
    assert body["messages"][-1]["content"][-1].items() >= (SEARCH_CALL | {"input": {"query": "tea"}}).items()


def test_compaction_block_is_sent_back():
    responses = [make_messages_stream({"type": "compaction", "content": "So far."}, stop="compaction")]
    result, server = run_machine([*responses, make_answer("messages")], CLAUDE, {"ask": "Hi"})
    assert (result.output, server.requests[1].body["messages"][-1]["content"][0]["content"]) == (
        {"text": "ok"},
        "So far.",
    )


def test_server_tool_call_is_dropped_with_its_result_in_last_turn():
    responses = [
        make_messages_stream(SEARCH_CALL, stop="pause_turn"),
        make_messages_stream(SEARCH_RESULT, make_tool_use_block("calculate", '{"expression": "1"}'), stop="tool_use"),
        make_answer("messages"),
    ]
    result, server = run_machine(responses, CLAUDE, CALCULATE_STEP | {"max_turns": 1})
    assert (result.output, server.violations) == ({"text": "ok"}, [])


def test_other_model_restarts_a_paused_turn():
    paused = get_result(
        make_messages_stream(make_text_block("So"), SEARCH_CALL, stop="pause_turn"), name=CLAUDE["name"]
    )
    (body,) = run_exchange("ok", messages=[Message("user", "Hi"), paused.message])[1]
    assert [message["role"] for message in body["messages"]] == ["user"]


SCHEMA_FAILURE = make_messages_stream(
    make_text_block("bad"), make_tool_use_block("calculate", "{}"), stop="schema_enforcement_failed"
)


def test_schema_enforcement_failure_is_discarded_and_resent():
    result, server = run_machine([SCHEMA_FAILURE, make_answer("messages")], CLAUDE, CALCULATE_STEP)
    first, second = server.requests
    assert (result.output, result.usage.input_tokens, first.body) == ({"text": "ok"}, 20, second.body)


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (SCHEMA_FAILURE, "in 3 attempts: the provider discarded"),
        (make_messages_stream({"type": "compaction", "content": "."}, stop="pause_turn"), "more than 10 times"),
    ],
)
def test_continuations_are_limited(response, expected_message):
    with pytest.raises(engine.EngineError, match=expected_message):
        run_machine([response], CLAUDE, {"ask": "Hi"})


def test_responses_search_item_is_sent_back_and_cited():
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    message = make_message_item("ok")
    message["content"][0]["annotations"] = [{"type": "url_citation", **SOURCE}]
    response = make_responses_stream({"type": "reasoning", "id": "rs_1", "encrypted_content": "e"}, search, message)
    settings = {"api": "responses", "extra": {"tools": [{"type": "web_search"}], "include": ["sources"]}}
    reply = get_result(response, settings=settings).message
    (body,) = run_exchange(response, settings=settings, tools=[TOOL], messages=[reply, Message("user", "And?")])[1]
    assert (reply.citations, body["input"][1]) == ((Citation(**SOURCE),), search)
    assert [tool["type"] for tool in body["tools"]] == ["function", "web_search"]
    assert body["include"] == ["reasoning.encrypted_content", "sources"]


def test_chat_citations_are_deduplicated():
    chunk = make_chunk(content="ok", annotations=[{"url_citation": SOURCE}]) | {"citations": ["https://example.org"]}
    citations = get_result(make_stream(chunk, chunk, DONE)).message.citations
    assert citations == (Citation("https://example.org"), Citation(**SOURCE))


@pytest.mark.parametrize(
    ("name", "tools", "expected_markers"),
    [
        ("openrouter:anthropic/claude-test", [TOOL], [True, True]),
        ("openrouter:anthropic/claude-test", [], [True, False]),
        ("openrouter:openai/gpt-test", [TOOL], [False, False]),
    ],
)
def test_claude_on_openrouter_gets_cache_breakpoints(name, tools, expected_markers):
    (body,) = run_exchange("ok", name=name, system="S", tools=tools)[1]
    assert ["cache_control" in str(message) for message in body["messages"]] == expected_markers


def test_sampling_parameters_are_never_sent_to_claude():
    with ModelServer(make_answer("messages")) as server:
        request = make_request(server.make_spec(CLAUDE["name"], temperature=0, extra={"top_k": 1}))
        first, second = send_requests(request, request)
    assert (type(second[-1]), server.violations, len(get_notices(first)), get_notices(second)) == (Done, [], 2, [])


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(400, "Your request exceeded model token limit: 262144 (requested: 291351)"),
        make_error_response(400, "Range of input length should be [1, 129024]"),
        make_error_response(400, "Prompt exceeds max length", code="1261"),
        make_error_response(400, "prompt token count of 12000 exceeds the limit of 8000"),
        make_error_response(400, "Error", metadata={"raw": "Input length 9 exceeds the maximum allowed input length"}),
        make_text_response("", finish="model_context_window_exceeded"),
    ],
    ids=["kimi", "dashscope", "z.ai", "copilot", "openrouter", "z.ai finish reason"],
)
def test_context_overflow_is_recognized(response):
    assert get_result(response).too_long


def test_llama_cpp_error_field_is_reported():
    error_line = b'error: {"code":400,"message":"the slot is unavailable","type":"invalid_request_error"}\n\n'
    events, bodies = run_exchange(make_stream(make_chunk(content="Half"), error_line, DONE))
    assert ("the slot is unavailable" in events[-1].message, len(bodies)) == (True, 1)
