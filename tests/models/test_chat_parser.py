import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.language.limits import MIB
from engine.models.thinking import ThinkTagParser
from engine.runtime.events import ReasoningDelta, TextDelta
from engine.runtime.model import Done, Error, ToolCall, Usage
from support.model_requests import get_result, run_exchange, send_request
from support.model_server import (
    DONE,
    RESET,
    STALL,
    ModelServer,
    StubResponse,
    make_chunk,
    make_stream,
    make_text_response,
    make_tool_call_response,
)

RECORDINGS = Path(__file__).parents[3] / "shared" / "streams"
EXPECTED = json.loads((RECORDINGS / "expected.json").read_bytes()) if RECORDINGS.exists() else {}


def make_call_chunk(arguments=None, name=None, **fields):
    return make_chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def parse_chunks(*chunks):
    return get_result(make_stream(*chunks, make_chunk("stop"), DONE)).message


@pytest.mark.parametrize("name", EXPECTED)
def test_recorded_stream_matches_expected_result(name):
    expected = EXPECTED[name]
    result = get_result(make_stream((RECORDINGS / name).read_bytes()))
    if expected["outcome"] == "length":
        assert "token limit" in result.message
        return
    message = result.message
    assert message.text.strip() == expected["text"]
    assert [{"name": tool_call.name, "arguments": tool_call.arguments} for tool_call in message.tool_calls] == expected[
        "tool_calls"
    ]


def test_deltas_precede_complete_message():
    *deltas, done = run_exchange("Hello, world")[0]
    assert deltas == [TextDelta("Hello, w"), TextDelta("orld")]
    assert (done.message.text, done.message.origin, done.usage) == ("Hello, world", "openai:test", Usage(10, 5))


def test_tool_call_is_parsed():
    (done,) = run_exchange(make_tool_call_response(("f", {"a": 1})))[0]
    assert done.message.tool_calls == (ToolCall("call_0", "f", {"a": 1}),)


FIRST_ARGUMENTS, SECOND_ARGUMENTS = '{"n":1}', '{"n":2}'
TWO_CALL_STREAMS = {
    "no index": [
        make_call_chunk('{"n"', "f", id="a"),
        make_call_chunk(":1}"),
        make_call_chunk(SECOND_ARGUMENTS, "f", id="b"),
    ],
    "one-based, interleaved": [
        make_call_chunk("", "f", id="a", index=1),
        make_call_chunk(SECOND_ARGUMENTS, "f", id="b", index=2),
        make_call_chunk(FIRST_ARGUMENTS, index=1),
    ],
    "repeated id and name": [
        make_call_chunk('{"n"', "f", id="a"),
        make_call_chunk(":1}", "f", id="a"),
        make_call_chunk(SECOND_ARGUMENTS, "f", id="b"),
    ],
    "shared index": [
        make_call_chunk(FIRST_ARGUMENTS, "f", id="a", index=0),
        make_call_chunk("", "f", id="b", index=0),
        make_call_chunk(SECOND_ARGUMENTS, index=0),
    ],
    "shared id": [
        make_call_chunk(FIRST_ARGUMENTS, "f", id="a", index=0),
        make_call_chunk(SECOND_ARGUMENTS, "f", id="a", index=1),
    ],
    "no id": [make_call_chunk(FIRST_ARGUMENTS, "f", index=0), make_call_chunk(SECOND_ARGUMENTS, "f", index=1)],
    "neither id nor index": [make_call_chunk(FIRST_ARGUMENTS, "f"), make_call_chunk(SECOND_ARGUMENTS, "f")],
    "objects": [make_call_chunk({"n": 1}, "f", id="a"), make_call_chunk({"n": 2}, "f", id="b")],
}


@pytest.mark.parametrize("chunks", TWO_CALL_STREAMS.values(), ids=TWO_CALL_STREAMS)
def test_fragment_variants_assemble_same_two_calls(chunks):
    first, second = parse_chunks(*chunks).tool_calls
    assert [(tool_call.name, tool_call.arguments) for tool_call in (first, second)] == [
        ("f", {"n": 1}),
        ("f", {"n": 2}),
    ]
    assert len({first.id, second.id, ""}) == 3


@pytest.mark.parametrize("arguments", ["", None, "null", " ", {}])
def test_empty_arguments_become_empty_object(arguments):
    assert parse_chunks(make_call_chunk(arguments, "f", id="a")).tool_calls == (ToolCall("a", "f", {}),)


@pytest.mark.parametrize(
    "raw_arguments", ['{"a": ', "[1]", "text", '{"a":' * 5000], ids=lambda raw_arguments: raw_arguments[:8]
)
def test_non_object_arguments_are_marked_malformed(raw_arguments):
    assert parse_chunks(make_call_chunk(raw_arguments, "f", id="a")).tool_calls[0].malformed == raw_arguments


def test_all_chunk_fields_are_optional_and_last_usage_wins():
    usage = {"prompt_tokens": 7, "completion_tokens": 1, "total_tokens": 30, "cost": 0.5}
    usage["prompt_tokens_details"] = {"cached_tokens": 3}
    chunks = [{}, {"choices": [{}]}, {"usage": {"prompt_tokens": 1}}, make_chunk("stop", content="a"), {"usage": usage}]
    assert get_result(make_stream(*chunks, {"usage": None})).usage == Usage(7, 23, 3, 0.5)


def test_absent_usage_is_unknown():
    assert get_result(make_stream(make_chunk(content="a"), DONE)).usage.tokens is None


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning_content": "hm"},
        {"reasoning": "hm", "reasoning_details": [{"type": "reasoning.text", "text": "hm"}]},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "hm"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]},
        {"content": "\n<think>hm</think>\n\n"},
    ],
)
def test_reasoning_is_separated_from_answer(delta):
    message = parse_chunks(make_chunk(**delta), make_chunk(content="4"))
    assert (message.reasoning, message.text) == ("hm", "4")


@pytest.mark.parametrize("content", ["hm\n</think>\n\n4", "hm</think>\n4", "hm\n</think>4"])
def test_unmatched_close_tag_ends_reasoning(content):
    *_, notice, reasoning_delta, text_delta, done = run_exchange(content)[0]
    assert notice.restart and (reasoning_delta, text_delta) == (ReasoningDelta("hm"), TextDelta("4"))
    assert (done.message.reasoning, done.message.text) == ("hm", "4")


@pytest.mark.parametrize("content", ["End with </think> there.", "```\n</think>\n```", "So:\n<think>\na\n</think>\n"])
def test_literal_close_tag_stays_in_answer(content):
    assert get_result(content).message.text == content


def test_leftover_close_tag_after_reasoning_field_is_dropped():
    message = parse_chunks(make_chunk(reasoning="hm"), make_chunk(content="</think>\n4"))
    assert (message.reasoning, message.text) == ("hm", "4")


@given(st.sets(st.integers(1, 45)))
def test_think_tags_are_parsed_at_any_chunk_boundary(split_indexes):
    text = "<think>a < b </thin</think>\n use <think> here<"
    parser = ThinkTagParser()
    chunks = [text[start:end] for start, end in itertools.pairwise([0, *sorted(split_indexes), None])]
    deltas = [delta for chunk in chunks for delta in parser.feed(chunk)] + parser.finish()
    assert "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta)) == "a < b </thin"
    assert "".join(delta.text for delta in deltas if isinstance(delta, TextDelta)) == "use <think> here<"


@pytest.mark.parametrize(
    ("final_chunk", "expected_message"),
    [
        (make_chunk("length"), "max_tokens"),
        (make_chunk("content_filter"), "filter"),
        (make_chunk("stop", refusal="No."), "No."),
    ],
)
def test_early_stop_is_an_error_without_tool_calls(final_chunk, expected_message):
    events, bodies = run_exchange(
        make_stream(make_chunk(content="Half"), make_call_chunk("{}", "f", id="a"), final_chunk, DONE)
    )
    assert [type(event) for event in events] == [TextDelta, Error]
    assert expected_message in events[-1].message
    assert (events[-1].partial.text, events[-1].partial.tool_calls, len(bodies)) == ("Half", (), 1)


INVALID_RESPONSES = {
    "error mid-stream": (
        make_stream(make_chunk(content="a"), {"error": {"message": "overloaded"}}, DONE),
        "overloaded",
    ),
    "error in a 200": (make_stream(b'{"error": {"message": "no credit", "code": 402}}'), "no credit"),
    "error in a choice": (make_stream({"choices": [{"error": {"message": "gone"}}]}, DONE), "gone"),
    "error as finish_reason": (make_stream(make_chunk("error", content="a"), DONE), "incomplete response"),
    "no finish_reason": (make_stream(make_chunk(content="a")), "incomplete response"),
    "reset": (make_stream(make_chunk(content="a"), RESET), "lost its connection"),
    "no chunks": (make_stream(DONE), "empty response"),
    "malformed JSON": (
        make_stream(make_chunk(content="a"), b'data: {"cho\n\n', make_chunk("stop"), DONE),
        "malformed event",
    ),
    "not UTF-8": (make_stream(b'data: {"choices":[{"delta":{"content":"\xff"}}]}\n\n', DONE), "malformed event"),
    "HTML body": (make_stream(b"<html>\x1b[31mWelcome</html>"), "<html> [31mWelcome"),
    "wrong content encoding": (StubResponse([b"plain"], headers=[("Content-Encoding", "gzip")]), "lost its connection"),
    "unbounded line": (StubResponse(itertools.repeat(b"x" * MIB)), "limit of 16 MiB"),
    "unbounded text": (StubResponse(itertools.repeat(make_chunk(content="x" * MIB))), "limit of 16 MiB"),
    "unbounded error": (StubResponse(itertools.repeat(b"x" * MIB), 403), "HTTP 403"),
    "redirect": (StubResponse([], 307, [("Location", "/elsewhere")]), "not followed"),
}


@pytest.mark.parametrize(("response", "expected_message"), INVALID_RESPONSES.values(), ids=INVALID_RESPONSES)
def test_invalid_response_is_one_short_error(response, expected_message):
    result = get_result(response)
    assert isinstance(result, Error)
    assert expected_message in result.message
    assert len(result.message) < 1000


UNUSUAL_BODY = (
    b'\xef\xbb\xbfdata:{"choices":\r\ndata: [{"delta":{"content":"\xc3\xa9"}}]}\r\n\r\n: ping\r\n\r\ndata: [DONE]'
)
UNUSUAL_RESPONSES = {
    "a byte at a time": make_stream(*(UNUSUAL_BODY[index : index + 1] for index in range(len(UNUSUAL_BODY)))),
    "not streamed": make_stream(json.dumps({"choices": [{"message": {"content": "é"}}]}, indent=2).encode()),
    "left open after the end": make_stream(*make_text_response("é").parts, STALL),
    "reset after the finish": make_stream(make_chunk("stop", content="é"), 0.02, RESET),
    "a second choice": make_stream(
        {"choices": [{"index": 1, "delta": {"content": "x"}}]}, *make_text_response("é").parts
    ),
}


@pytest.mark.parametrize("response", UNUSUAL_RESPONSES.values(), ids=UNUSUAL_RESPONSES)
def test_unusual_complete_response_is_accepted(response):
    events, bodies = run_exchange(response)
    assert (events[-1].message.text, len(bodies)) == ("é", 1)


KEYS = "content reasoning reasoning_details tool_calls function arguments name id index text type error message cost"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=40)
@given(VALUES, VALUES, VALUES)
def test_arbitrary_json_results_in_done_or_error(delta, usage, error):
    with ModelServer(make_stream({"choices": [{"delta": delta}], "usage": usage}, {"error": error}, DONE)) as server:
        assert isinstance(send_request(server.make_spec())[-1], Done | Error)
