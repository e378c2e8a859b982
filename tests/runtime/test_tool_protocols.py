"""Behaviour that is specific to the `json` and `text` protocols."""

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.language.nodes import ModelSpec
from engine.language.validation import ValidationError
from engine.runtime.agent.tool_protocols import TOOL_PROTOCOLS, get_default_protocol
from engine.runtime.model import Message, ToolSpec
from support.agents import AgentRun, AnswerReply, CallReply
from support.model_requests import make_object_schema

TOOLS = (
    ToolSpec("price", "", make_object_schema(["item"], item={"type": "string"}, unit={"type": "string"})),
    ToolSpec("tax", "", make_object_schema(["amount"], amount={"type": "number"})),
    ToolSpec("move", "", make_object_schema(["a", "b"], a={"type": "string"}, b={"type": "string"})),
    ToolSpec("now", "", make_object_schema(zone={"type": "string"})),
)
TEXT_PROTOCOL = TOOL_PROTOCOLS["text"](TOOLS, None)
JSON_PROTOCOL = TOOL_PROTOCOLS["json"](TOOLS, None)


def parse_reply(protocol, text, **fields):
    return protocol.parse_tool_calls(Message("assistant", text, **fields), "id")


def test_default_protocol_depends_on_provider():
    names = ("local", "local:a/b", "openai:local", "ollama:qwen3")
    assert [get_default_protocol(ModelSpec(name)) for name in names] == ["json", "json", "native", "native"]


@pytest.mark.parametrize(
    ("text", "name", "arguments"),
    [
        ('Thought: hm\nAction: price\nAction Input: {"item": "a"}', "price", {"item": "a"}),
        ('**Action:** `price`\r\n**Action Input:** ```json\r\n{"item": "a"}\r\n```', "price", {"item": "a"}),
        ('action: price\naction input:\n{\n  "item": "a"\n}\nI will wait.', "price", {"item": "a"}),
        ("Action: price\nAction Input: Flux Capacitor", "price", {"item": "Flux Capacitor"}),
        ("Action: price: Flux: Mark 2\nPAUSE", "price", {"item": "Flux: Mark 2"}),
        ("Action: price: 12", "price", {"item": "12"}),
        ("Action: price: (a) and (b)", "price", {"item": "(a) and (b)"}),
        ("Action: price: Flux\nI will wait.", "price", {"item": "Flux"}),
        ('Action: price("Flux")', "price", {"item": "Flux"}),
        ('Action: price(item="Flux")', "price", {"item": "Flux"}),
        ("Action: tax\nAction Input: amount: 5", "tax", {"amount": 5}),
        ('Action: price({"item": "a"})', "price", {"item": "a"}),
        ('Action: price\n{"item": "a"}', "price", {"item": "a"}),
        ("Action: tax: 2500", "tax", {"amount": 2500}),
        ("Action: now()", "now", {}),
        ("Action: now\nI will wait.", "now", {}),
        ("Action: tax: 1\nAction: tax: 2", "tax", {"amount": 1}),
    ],
)
def test_text_action_formats_are_parsed(text, name, arguments):
    assert parse_reply(TEXT_PROTOCOL, text).tool_calls == (engine.ToolCall("id", name, arguments),)


@pytest.mark.parametrize("text", ["Action: move: a b", 'Action: price\nAction Input: {"item": "a'])
def test_unparsable_arguments_are_marked_malformed(text):
    assert parse_reply(TEXT_PROTOCOL, text).tool_calls[0].malformed


@pytest.mark.parametrize("trailing_text", ["PAUSE\nObservation: 999", "Observation: 999", "Final Answer: 999"])
def test_text_after_action_is_discarded(trailing_text):
    assert (
        parse_reply(TEXT_PROTOCOL, f"Thought: look\nAction: price: a\n{trailing_text}").text
        == "Thought: look\nAction: price: a"
    )


def test_action_is_parsed_from_reasoning_if_text_is_empty():
    reply = parse_reply(TEXT_PROTOCOL, "", reasoning="Action: tax: 5")
    assert (reply.tool_calls[0].arguments, reply.reasoning) == ({"amount": 5}, "Action: tax: 5")
    assert not parse_reply(TEXT_PROTOCOL, "Five.", reasoning="Action: tax: 5").tool_calls


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Thought: done\nFinal Answer: one\ntwo", "one\ntwo"),
        ("Answer: 5", "5"),
        ("Action: None\nFinal Answer: 5", "5"),
        ("Final Answer: type\nAction: tax: 5", "type\nAction: tax: 5"),
        ("The next Action: price is yours.", "The next Action: price is yours."),
    ],
)
def test_text_answer_formats_are_parsed(text, answer):
    reply = parse_reply(TEXT_PROTOCOL, text)
    assert (reply.tool_calls, TEXT_PROTOCOL.parse_output(reply)) == ((), {"text": answer})


@pytest.mark.parametrize(
    ("protocol", "incomplete_reply"),
    [
        ("text", "Thought: I should use the calculator."),
        ("text", "Action: none"),
        ("text", "calculate(6 * 7)\nObservation: 41"),
        ("json", '{"action": {"answer": "It is'),
        ("json", '{"action": {"tool": "final_answer", "arguments": {}}}'),
    ],
)
def test_incomplete_reply_is_rejected(protocol, incomplete_reply):
    agent = AgentRun(protocol, incomplete_reply, AnswerReply("42"))
    assert (agent.output, len(agent.warnings)) == ({"text": "42"}, 1)


def test_thoughts_remain_in_history_as_text():
    agent = AgentRun("text", CallReply("calculate", expression="6 * 7"), AnswerReply("42"))
    _, call_message, result_message = agent.model.requests[1].messages
    assert (call_message.text.splitlines()[0], call_message.tool_calls) == ("Thought: next", ())
    assert (result_message.role, result_message.text) == ("user", "Observation: 42")


@pytest.mark.parametrize(
    "text",
    [
        '{"action": {"tool": "tax", "arguments": {"amount": 5}}}',
        '{"tool": "tax", "arguments": {"amount": 5}}',
        'I will.\n```json\n{"action": {"tool": "tax", "arguments": {"amount": 5}}}\n```',
    ],
)
def test_json_action_is_parsed_without_schema_enforcement(text):
    assert parse_reply(JSON_PROTOCOL, text).tool_calls == (engine.ToolCall("id", "tax", {"amount": 5}),)


@pytest.mark.parametrize("reply", [AnswerReply(42), {"action": {"answer": "42"}}, {"answer": 42}, "42"])
def test_json_answer_formats_are_parsed(reply):
    assert AgentRun("json", reply).output == {"text": "42"}


def test_tool_can_be_named_final_answer():
    replies = CallReply("final_answer", expression="6 * 7"), CallReply("final_answer_", answer="42")
    agent = AgentRun("json", *replies, tools={"final_answer": "std/calculate"})
    assert (agent.output, len(agent.calls)) == ({"text": "42"}, 1)


def test_json_schema_accepts_only_tools_and_answer():
    agent = AgentRun("json", AnswerReply({"n": 1}), returns={"n": "integer"})
    schema = jsonschema_rs.validator_for(agent.model.requests[0].schema)
    actions = [
        {"tool": "final_answer", "arguments": {"answer": {"n": 1}}},
        {"tool": "calculate", "arguments": {"expression": "1"}},
        {"tool": "final_answer", "arguments": {"answer": "1"}},
        {"tool": "calculate", "arguments": {"expression": 1}},
        {"tool": "guess", "arguments": {}},
    ]
    assert [schema.is_valid({"action": action}) for action in actions] == [True, True, False, False, False]


def test_tool_schema_references_resolve_in_json_schema():
    parameters = make_object_schema(size={"$ref": "#/$defs/size"}) | {"$defs": {"size": {"enum": ["S", "L"]}}}
    request = TOOL_PROTOCOLS["json"]([ToolSpec("buy", "", parameters)], None).build_request(ModelSpec(), None, [], True)
    actions = [{"action": {"tool": "buy", "arguments": {"size": size}}} for size in "SM"]
    assert [jsonschema_rs.is_valid(request.schema, action) for action in actions] == [True, False]


FRAGMENTS = [
    "Thought:",
    "Action:",
    "Action Input:",
    "Answer:",
    "PAUSE",
    "tax",
    "move",
    '"action"',
    '"tool"',
    '"answer"',
]


@given(st.lists(st.sampled_from([*FRAGMENTS, '"arguments"', "```", "NaN", *'{}[]():," \n1']), max_size=20).map("".join))
def test_any_reply_parses_to_call_answer_or_validation_error(text):
    for protocol in (TEXT_PROTOCOL, JSON_PROTOCOL):
        reply = parse_reply(protocol, text)
        try:
            assert len(reply.tool_calls) == 1 or isinstance(protocol.parse_output(reply)["text"], str)
        except ValidationError as error:
            assert error.reasons
