"""Progress output and interactive prompts."""

import io
import json
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.cli.terminal.progress import ProgressReporter
from engine.cli.terminal.screen import PlainScreen
from engine.cli.terminal.stream_parser import ANSWER_STYLE, THOUGHT_STYLE, ResponseStreamParser
from engine.language.nodes import ModelSpec
from engine.runtime.events import (
    ModelAnswered,
    ModelCalled,
    Notice,
    Observation,
    RunFinished,
    StepFinished,
    TextDelta,
    ToolCalled,
)
from engine.runtime.model import Message, ModelRequest, ToolCall, Usage
from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import (
    DONE,
    STALL,
    USAGE,
    ModelServer,
    StubResponse,
    make_chunk,
    make_stream,
    make_tool_call_response,
)
from support.terminal import CTRL_C, CTRL_D, PseudoTerminal

AGENT = "steps: [{id: sums, ask: Go, tools: [std/calculate]}]"
CALCULATE_RESPONSE = make_tool_call_response(("calculate", {"expression": "6*7"}))


def get_model_environment(server):
    return {"ENGINE_MODEL": "openai:test", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "key"}


def render_events(*events):
    stream = io.StringIO()
    reporter = ProgressReporter(PlainScreen(stream), show_headings=False)
    for event in events:
        reporter(event)
    return stream.getvalue().splitlines()


def make_model_called(address):
    return ModelCalled(ModelRequest(ModelSpec("openai:test"), None, ()), address=address)


def make_text_delta(address, text):
    return TextDelta(text, address=address)


def make_model_answered(address, text="", usage=None):
    return ModelAnswered(Message("assistant", text), usage or Usage(), address=address)


def parse_response(protocol, text, chunk_size, tool_calls=()):
    parser = ResponseStreamParser(protocol)
    streamed = [
        fragment
        for index in range(0, len(text), chunk_size)
        for fragment in parser.feed_text(text[index : index + chunk_size])
    ]
    return streamed, list(parser.finish_response(Message("assistant", text, tool_calls)))


def join_fragments(fragments, style):
    return "".join(text for fragment_style, text in fragments if fragment_style == style).strip()


@given(st.text(), st.integers(1, 9), st.booleans())
def test_json_answer_streams_as_plain_text_for_any_chunk_size(answer, chunk_size, escaped):
    answer += "😀\\"
    choice = {"action": {"tool": "final_answer", "arguments": {"answer": answer}}}
    streamed, remainder = parse_response("json", json.dumps(choice, ensure_ascii=escaped), chunk_size)
    assert (join_fragments(streamed, ANSWER_STYLE), remainder) == (answer.strip(), [])


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("protocol", "text", "has_tool_call", "thought", "answer"),
    [
        ("json", '{"action": {"tool": "a", "arguments": {"answer": "no"}}}', True, "", ""),
        ("json", '{"action": {"answer": {"total": 3}}}', False, "", '{"total": 3}'),
        ("json", '{"action": {"ans', False, '{"action": {"ans', ""),
        ("text", "Thought: I need it\nAction: a\nAction Input: {}\nFinal Answer: made up", True, "I need it", ""),
        ("text", "**Thought:** known\nFinal Answer: one\nAction: two", False, "known", "one\nAction: two"),
        ("text", "Action: none\nAnswer: 3", False, "", "3"),
        ("json", '{"action": {"tool": "final_answer", "arguments": {"answer": 3}}}', False, "", "3"),
        ("text", "Thought: only this", False, "only this", ""),
        ("text", "Just words.", False, "", "Just words."),
        ("native", "\n\nAction: words\n\n", False, "", "Action: words"),
    ],
)
def test_protocol_syntax_is_omitted(protocol, text, has_tool_call, thought, answer, chunk_size):
    streamed, remainder = parse_response(protocol, text, chunk_size, (ToolCall("1", "a", {}),) if has_tool_call else ())
    assert (
        join_fragments(streamed + remainder, THOUGHT_STYLE),
        join_fragments(streamed + remainder, ANSWER_STYLE),
    ) == (thought, answer)


def test_concurrent_responses_are_not_interleaved():
    a, b = "a#0", "b#0"
    deltas = [
        make_text_delta(a, "one "),
        make_text_delta(b, "uno "),
        ToolCalled("t", {}),
        make_text_delta(b, "dos"),
        make_model_answered(b),
        make_text_delta(a, "two"),
    ]
    assert render_events(make_model_called(a), make_model_called(b), *deltas, make_model_answered(a)) == [
        "one two",
        "uno dos",
        "→ t()",
    ]


@pytest.mark.parametrize("terminating_event", [StepFinished(address="a"), make_model_called("a~2/a#0")])
def test_abandoned_response_does_not_block_later_output(terminating_event):
    a, b = "a~1/a#0", "ab#0"
    assert render_events(
        make_model_called(a),
        make_model_called(b),
        make_text_delta(a, "hal"),
        make_text_delta(b, "mi"),
        terminating_event,
        make_text_delta(b, "ne"),
    ) == ["hal", "mine"]


def test_restart_marks_printed_output_and_drops_buffered_output():
    a, b = "a#0", "b#0"
    restarts = [Notice("again", restart=True, address=address) for address in (b, a)]
    lines = render_events(
        make_model_called(a),
        make_model_called(b),
        make_text_delta(a, "seen"),
        make_text_delta(b, "unseen"),
        *restarts,
        make_model_answered(a, "new"),
    )
    assert lines == ["seen", "warning: again", "warning: again (the response above is discarded)", "new"]


def test_result_names_its_call_unless_it_directly_follows():
    first, second = ToolCalled("t", {"n": 1}, address="a"), ToolCalled("t", {"n": 2}, address="b")
    results = Observation("t", {"result": 4}, address="b"), Observation("t", error={"message": "no"}, address="a")
    assert render_events(first, second, *results) == ["→ t(n=1)", "→ t(n=2)", "  ← 4", "  ✗ t(n=1): no"]


@pytest.mark.parametrize(
    ("status", "usages", "line"),
    [
        ("paused", [], "paused after 1.0 s"),
        ("failed", [Usage()], "failed after 1.0 s · tokens unknown · cost unknown"),
        ("done", [Usage(1000, 5, cost=0.0)], "done in 1.0 s · 1,005 tokens · $0.00"),
        ("done", [Usage(1, 1, cost=0.00002), Usage(1, 1)], "done in 1.0 s · 4 tokens · at least $0.000020"),
    ],
)
def test_unknown_usage_is_not_reported_as_zero(status, usages, line):
    finished = RunFinished("id", status, None, None, sum(usages, Usage(model_calls=len(usages))), 1.0)
    assert render_events(*[make_model_answered("a#0", usage=usage) for usage in usages], finished) == [
        f"{line} · run id"
    ]


def test_piped_output_is_plain_and_events_omit_message_history(monkeypatch):
    with ModelServer(CALCULATE_RESPONSE, "It is 42.", CALCULATE_RESPONSE, "It is 42.") as server:
        for name, value in get_model_environment(server).items():
            monkeypatch.setenv(name, value)
        plain = run_cli("run", write_test_file(AGENT)).err
        events = run_cli("run", write_test_file(AGENT), "--events").err
    assert plain.splitlines()[:-1] == ["sums", '→ calculate(expression="6*7")', "  ← 42", "It is 42."]
    requests = [event["request"] for event in map(json.loads, events.splitlines()) if event["type"] == "model_called"]
    assert [request["messages"] for request in requests] == [[], []]


def test_terminal_shows_spinner_then_colored_word_wrapped_stream():
    spinner_seen = threading.Event()

    def generate_chunks():
        assert spinner_seen.wait(30)
        yield make_chunk(reasoning_content="Easy.")
        yield from [make_chunk(content=letter) for letter in "The product comes to forty-two, [red]exactly\x1b[2J."]
        yield from (make_chunk("stop"), USAGE, DONE)

    with (
        ModelServer(CALCULATE_RESPONSE, StubResponse(generate_chunks())) as server,
        PseudoTerminal("run", write_test_file(AGENT), columns=30, **get_model_environment(server)) as terminal,
    ):
        terminal.wait_for_text("← 42")
        terminal.wait_for_text("openai:test")
        spinner_seen.set()
        assert terminal.wait_for_exit() == 0
    assert terminal.lines[2:7] == ["  ← 42", "Easy.", "The product comes to", "forty-two, [red]exactly\\u001b", "[2J."]
    assert [terminal.get_color(text) for text in ("calculate", "← 42", "product")] == ["cyan", "brown", "green"]
    assert b"\x1b[2mEasy." in terminal.raw
    assert "openai:test" not in terminal.text


def test_no_color_disables_escapes_and_ctrl_c_interrupts_run():
    with (
        ModelServer(make_stream(make_chunk(content="So far"), STALL)) as server,
        PseudoTerminal("run", write_test_file(AGENT), NO_COLOR="1", **get_model_environment(server)) as terminal,
    ):
        terminal.wait_for_text("So far")
        terminal.send_keys(CTRL_C)
        assert terminal.wait_for_exit() == 130
    assert b"\x1b" not in terminal.raw
    assert "interrupted after" in terminal.text


def test_spinner_does_not_overwrite_tool_progress_output():
    source = """
        import os, sys, time
        def fetch() -> int:
            while not os.path.exists("go"):
                time.sleep(0.01)
            for percent in (10, 100):
                print(f"\\r{percent}%", end="", file=sys.stderr, flush=True)
                time.sleep(0.4)
            print(file=sys.stderr)
            return 1
    """
    write_test_file(source, "tool.py")
    with PseudoTerminal("run", write_test_file("steps: [{id: get, call: './tool.py:fetch'}]")) as terminal:
        terminal.wait_for_text("fetch 0 s")
        Path("go").touch()
        assert terminal.wait_for_exit() == 0
    assert terminal.lines[:4] == ["get", "→ fetch()", "100%", "  ← 1"]
    assert b"10%\r100%\r\n" in terminal.raw


@pytest.mark.parametrize(("keys", "exit_code"), [("y\r", 0), ("\r", 1), (CTRL_C, 130)])
def test_approval_prompt_shows_complete_arguments(keys, exit_code):
    arguments = {"path": "a\u200b.txt", "content": "first\n" + "long " * 100 + "END"}
    with PseudoTerminal(
        "run", write_test_file(f"steps: [{{call: std/write_file, with: {json.dumps(arguments)}}}]")
    ) as terminal:
        terminal.answer_prompt("Allow it? [y/N]", "maybe\r")
        terminal.wait_for_text("answer y or n")
        terminal.answer_prompt("Allow it? [y/N]", keys)
        assert terminal.wait_for_exit() == exit_code
    assert {'  path: "a\\u200b.txt"', "    │ first"} <= set(terminal.lines)
    assert "END" in terminal.text
    assert Path(arguments["path"]).exists() == (exit_code == 0)


FORM = """
    steps:
      - ask_person: Refund?
        returns:
          ok: boolean
          amount: {type: integer, minimum: 1}
          way: {enum: [card, cash]}
          code: string
          days: {type: integer, default: 3}
          note?: string
"""


def test_ask_person_prompts_for_each_field():
    with PseudoTerminal("run", write_test_file(FORM), "--quiet") as terminal:
        terminal.answer_prompt("ok (y/n):", "y\r")
        terminal.answer_prompt("amount (integer):", "lots\r")
        terminal.wait_for_text("`amount` must be integer")
        terminal.answer_prompt("amount (integer):", "12\r")
        terminal.answer_prompt("way (choose one):", "2\r")
        terminal.answer_prompt("code (text):", "007\r")
        terminal.answer_prompt("days (integer, default 3):", "\r")
        terminal.answer_prompt("note (text, optional):", "\r")
        assert terminal.wait_for_exit() == 0
    assert "  2) cash" in terminal.lines
    result = json.loads(terminal.text[terminal.text.index("{") :])
    assert result == {"ok": True, "amount": 12, "way": "cash", "code": "007", "days": 3, "note": None}


@pytest.mark.parametrize(
    ("machine", "prompt"),
    [(FORM, "ok (y/n):"), ("steps: [{call: std/shell, with: {command: touch made}}]", "Allow it? [y/N]")],
)
def test_end_of_input_leaves_request_unanswered(machine, prompt):
    with PseudoTerminal("run", write_test_file(machine)) as terminal:
        terminal.answer_prompt(prompt, CTRL_D)
        assert terminal.wait_for_exit() in (1, 3)
    assert "denied" not in terminal.text
    assert not Path("made").exists()
