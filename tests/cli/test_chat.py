"""`engine chat`, with piped input and on a terminal."""

import json
import re
from pathlib import Path

import pytest

from support.machines import run_cli_subprocess, write_test_file
from support.model_server import (
    STALL,
    ModelServer,
    make_chunk,
    make_error_response,
    make_stream,
    make_tool_call_response,
)
from support.terminal import CTRL_C, CTRL_D, LEFT, UP, PseudoTerminal

ASSISTANT = Path(__file__).parents[2] / "machines" / "assistant.yaml"
ECHO = """
    inputs: {times: integer, line: {type: string, maxLength: 9}}
    steps: [{compute: {text: "{{ input.line * input.times }}"}}]
"""


@pytest.fixture
def model_server(monkeypatch):
    def create_server(*responses):
        server = ModelServer(*responses)
        monkeypatch.setenv("ENGINE_MODEL", "openai:test")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        return server

    return create_server


def get_histories(server):
    return [[message["content"] for message in request.body["messages"][1:]] for request in server.requests]


def test_chat_keeps_history_survives_failed_turn_and_continues_with_session(model_server):
    with model_server("A", make_error_response(400, "rejected"), "B", "C", "D") as server:
        first = run_cli_subprocess("chat", ASSISTANT, stdin="\ufeffa\r\nlost\n\nb\n/exit\nunsent\n")
        session = re.search(r"--session (\S+)", first.stderr)[1]
        second = run_cli_subprocess("chat", ASSISTANT, "--session", session, stdin="c\n/clear\nd")
    assert (first.returncode, first.stdout, second.stdout) == (0, "A\nB\n", "C\nD\n")
    assert "rejected" in first.stderr
    assert get_histories(server)[2:] == [["a", "A", "b"], ["a", "A", "b", "B", "c"], ["d"]]


def test_piped_turn_pauses_for_approval_and_is_saved_to_session_after_resume(model_server):
    with model_server(
        make_tool_call_response(("write_file", {"path": "a.md", "content": "x"})), "Saved.", "Yes."
    ) as server:
        paused = run_cli_subprocess("chat", ASSISTANT, "--session", "s", "--run-id", "talk", stdin="save\n")
        assert (paused.stdout, "engine resume talk-1 --approve" in paused.stderr) == ("", True)
        assert " · 30 tokens" in run_cli_subprocess("resume", "talk-1", "--approve").stderr
        run_cli_subprocess("chat", ASSISTANT, "--session", "s", stdin="sure?\n")
    assert (Path("a.md").read_text(), get_histories(server)[2][-2:]) == ("x", ["Saved.", "sure?"])


def test_lines_fill_string_input_and_slash_commands_are_not_sent():
    result = run_cli_subprocess(
        "chat", write_test_file(ECHO), "-i", "times=2", stdin="/help\n/exti\nfar too long\n//a\n/b/c\n"
    )
    assert (result.returncode, result.stdout) == (0, "/a/a\n/b/c/b/c\n")
    for expected_text in ("will not remember", "/clear", "`/exit`", "longer than 9"):
        assert expected_text in result.stderr
    assert "--session" not in result.stderr


def test_events_are_json_and_each_turn_has_its_own_run_id():
    result = run_cli_subprocess(
        "chat", write_test_file(ECHO), "-i", "times=1", "--events", "--run-id", "talk", stdin="a\nb\n"
    )
    events = map(json.loads, result.stderr.splitlines())
    assert [event["run_id"] for event in events if event["type"] == "run_started"] == ["talk-1", "talk-2"]


@pytest.mark.parametrize(
    ("machine", "options", "cause"),
    [
        (ECHO, [], "`times` is required"),
        (ECHO, ["-i", "-"], "standard input"),
        ("steps: [{compute: 1}]", [], "no string input"),
        ("inputs: {a: string}\nsteps: [{ask: Hi}]", ["--model", "openai:gpt-5"], "OPENAI_API_KEY"),
    ],
)
def test_configuration_error_ends_chat(machine, options, cause):
    result = run_cli_subprocess("chat", write_test_file(machine), *options, stdin="a\nb\n")
    assert (result.returncode, result.stdout, result.stderr.count("error:")) == (2, "", 1)
    assert cause in result.stderr


def test_ctrl_c_cancels_turn_and_history_is_editable(model_server):
    responses = (
        make_stream(make_chunk(content="Endless"), STALL),
        make_tool_call_response(("shell", {"command": "touch made"})),
        "Fine.",
    )
    with model_server(*responses) as server, PseudoTerminal("chat", ASSISTANT) as terminal:
        terminal.answer_prompt(">", "ac\r")
        terminal.wait_for_text("Endless")
        terminal.send_keys(CTRL_C)
        assert server.client_disconnected.wait(30)
        terminal.answer_prompt(">", "run it\r")
        terminal.answer_prompt("Allow it? [y/N]", CTRL_C)
        terminal.answer_prompt(">", f"dropped{CTRL_C}")
        terminal.wait_for_text("dropped")
        terminal.answer_prompt(">", f"{UP}{UP}{LEFT}b\r")
        terminal.wait_for_text("done in")
        terminal.answer_prompt(">", CTRL_D)
        assert terminal.wait_for_exit() == 0
    assert get_histories(server) == [["ac"], ["run it"], ["abc"]]
    assert terminal.text.count("Fine.") == 1
    assert "--session" in terminal.lines[-1]
    assert not Path("made").exists()


@pytest.mark.parametrize("during_turn", [False, True])
def test_sigterm_ends_chat(model_server, during_turn):
    with model_server(make_stream(make_chunk(content="Endless"), STALL)), PseudoTerminal("chat", ASSISTANT) as terminal:
        terminal.answer_prompt(">", "go\r" if during_turn else "typing")
        terminal.wait_for_text("Endless" if during_turn else "typing")
        terminal.process.terminate()
        assert terminal.wait_for_exit() == 130
