"""End-to-end tests of machines against a stub model server."""

import json
from pathlib import Path

import pytest

import engine
from support.model_server import DONE, ModelServer, make_chunk, make_stream, make_tool_call_response
from support.wire_formats import (
    make_function_call_item,
    make_message_item,
    make_messages_stream,
    make_responses_stream,
    make_text_block,
    make_tool_use_block,
)

AGENT_STEP = {"tools": ["std/calculate"], "returns": {"a": "string"}}
CALCULATE_ARGUMENTS = '{"expression": "6 * 7"}'


def run_step(*responses, model=None, **step):
    with ModelServer(*responses) as server:
        model_settings = {"name": "openai:test", "base_url": server.url, **(model or {})}
        Path("m.yaml").write_text(
            json.dumps({"machine": "m", "model": model_settings, "steps": [{"ask": "Hi", **step}]})
        )
        output = engine.load("m.yaml").run({}, store=None).output
    return output, [recorded.body for recorded in server.requests]


@pytest.mark.parametrize("template", ["%s", "```json\n%s\n```", "Here {it} is: %s. Enjoy!"])
def test_json_is_extracted_from_code_fence_or_prose(template):
    answer = {"a": "```json\n{}\n```"}
    output, bodies = run_step(template % json.dumps(answer), returns={"a": "string"})
    assert (output, len(bodies)) == (answer, 1)


def test_malformed_tool_arguments_produce_error_result():
    malformed_chunk = make_chunk(
        "tool_calls", tool_calls=[{"id": "a", "function": {"name": "clock", "arguments": "{oops"}}]
    )
    _, bodies = run_step(make_stream(malformed_chunk, DONE), "Sorry.", tools=["std/clock"])
    result = bodies[1]["messages"][-1]["content"]
    assert ("JSON" in result, "unix" in result) == (True, False)


def test_tool_turns_have_no_format_and_repair_request_has_no_tools():
    output, bodies = run_step(
        make_tool_call_response(("calculate", json.loads(CALCULATE_ARGUMENTS))), "It is 42.", {"a": "42"}, **AGENT_STEP
    )
    assert [("tools" in body, "response_format" in body) for body in bodies] == [(True, False)] * 2 + [(False, True)]
    assert output == {"a": "42"}


@pytest.mark.parametrize(
    ("model", "tool_response", "answer"),
    [
        (
            {"api": "responses"},
            make_responses_stream(make_function_call_item("calculate", CALCULATE_ARGUMENTS)),
            make_responses_stream(make_message_item('{"a": "ok"}')),
        ),
        (
            {"name": "anthropic:test"},
            make_messages_stream(make_tool_use_block("calculate", CALCULATE_ARGUMENTS), stop="tool_use"),
            make_messages_stream(make_text_block('{"a": "ok"}')),
        ),
    ],
    ids=["responses", "messages"],
)
def test_last_agent_turn_declares_no_tools(model, tool_response, answer):
    output, (first_body, last_body) = run_step(tool_response, answer, model=model, max_turns=1, **AGENT_STEP)
    assert (output, "tools" in first_body, "tools" in last_body, "42" in str(last_body)) == (
        {"a": "ok"},
        True,
        False,
        True,
    )
