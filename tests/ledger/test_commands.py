"""The commands `resume`, `runs`, `show`, `replay` and `delete`."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer, make_error_response, make_tool_call_response

AGENT = """
inputs: {question: string}
model: openai:gpt-5
steps:
  - id: turns
    for_each: range(2)
    do:
      id: agent
      system: Be brief.
      ask: |
        Round {{ item }}.
        {{ input.question }}
      tools: [std/calculate]
  - {id: save, call: std/write_file, with: {path: out.txt, content: "{{ steps.turns[1].text }}"}}
  - compute: {answer: "{{ steps.turns[1].text }}"}
"""


@pytest.fixture
def server(monkeypatch):
    """The model server, after a run with the id `run` whose output file has been deleted."""
    with ModelServer(
        make_tool_call_response(("calculate", {"expression": "6 * 7"})), "It is 42.", "Still 42.\x1b[2J"
    ) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key-0123456789")
        assert run_cli("run", write_test_file(AGENT), "Six sevens?", "--run-id", "run", "--allow", "write").code == 0
        Path("out.txt").unlink()
        yield server
    assert not Path("out.txt").exists()


def test_show_prints_steps_in_execution_order(server):
    shown_run = run_cli("show", "run").out
    expected_fragments = [
        "done",
        "45 tokens",
        "Six sevens?",
        "[0]",
        "openai:gpt-5",
        "Be brief.",
        "Round 0.",
        "→ calculate",
        '"result": 42',
        "answer: It is 42.",
        "[1]",
        "Round 1.",
        "→ write_file",
        "output",
    ]
    assert re.search(".*".join(map(re.escape, expected_fragments)), shown_run, re.DOTALL), shown_run
    assert "\x1b" not in shown_run


def test_show_json_includes_each_request_and_response(server):
    shown_run = run_cli("show", "run", "--format", "json").json
    model_records = [record for record in shown_run["records"] if record["kind"] == "model"]
    assert (shown_run["status"], shown_run["inputs"], shown_run["usage"]["model_calls"]) == (
        "done",
        {"question": "Six sevens?"},
        3,
    )
    assert [record["request"]["messages"][0]["text"][:7] for record in model_records] == ["Round 0", "42", "Round 1"]
    assert model_records[1]["data"]["text"] == "It is 42."


def test_curl_commands_reproduce_the_model_requests(server):
    script = run_cli("show", "run", "--curl").out
    assert "key-0123456789" not in script
    subprocess.run(["bash"], input=script, text=True, check=True, capture_output=True)
    assert [request.body for request in server.requests[3:]] == [request.body for request in server.requests[:3]]
    assert server.requests[-1].headers["authorization"] == "Bearer key-0123456789"


def test_as_test_generates_a_case_that_detects_a_changed_output(server):
    case = run_cli("show", "run", "--as-test").out
    assert run_cli("test", write_test_file(f"{AGENT}verifies:\n{case}")).code == 0
    assert run_cli("test", write_test_file(f"{AGENT.replace('answer: ', 'reply: ')}verifies:\n{case}")).code == 1


def test_replay_needs_no_machine_file_api_key_or_server(server, monkeypatch):
    Path("case.yaml").unlink()
    monkeypatch.delenv("OPENAI_API_KEY")
    assert run_cli("replay", "run").json == {"answer": "Still 42.\x1b[2J"}
    assert len(server.requests) == 3


def test_replay_of_an_edit_with_the_same_requests_prints_the_new_result(server):
    assert list(
        run_cli("replay", "run", write_test_file(AGENT.replace("{answer:", "{reply:"), "moved/other.yaml")).json
    ) == ["reply"]


@pytest.mark.parametrize(
    ("old", "new", "expected_fragments"),
    [
        ("Round {{", "Turn {{", ["step `agent`", "-  Round 0.", "+  Turn 0."]),
        ("openai:gpt-5", "openai:gpt-6", ['+model.name: "openai:gpt-6"']),
        ("out.txt", "other.txt", ["step `save`", '+with.path: "other.txt"']),
        ("range(2)", "range(3)", ["never made", "+  Round 2."]),
        ("{id: save,", "{id: save, if: 'false',", ["does not make", '-with.path: "out.txt"']),
    ],
)
def test_replay_reports_the_first_mismatch(server, old, new, expected_fragments):
    result = run_cli("replay", "run", write_test_file(AGENT.replace(old, new)))
    assert (result.code, result.out, len(server.requests)) == (1, "", 3)
    assert [fragment for fragment in expected_fragments if fragment not in result.err] == []


def test_show_and_replay_do_not_import_python_tools():
    write_test_file("def tool():\n    return {'n': 1}", "tools.py")
    run_cli("run", write_test_file("steps: [{call: './tools.py:tool'}]"), "--run-id", "run")
    Path("tools.py").unlink()
    assert run_cli("replay", "run").json == {"n": 1}
    assert "→ tool" in run_cli("show", "run").out


def parse_printed_command(result, label):
    return shlex.split(re.search(f"{label}: engine (.*)", result.err)[1])


def test_reply_commands_printed_on_pause_resume_the_run():
    write_test_file(
        "steps: [{id: q, ask_person: 'Name?'}, {call: std/write_file, with: {path: a, content: '{{ steps.q.text }}'}}]"
    )
    question = run_cli("run", "case.yaml")
    assert (question.code, question.out, "Name?" in question.err) == (3, "", True)
    approval = run_cli(*("Ada" if word == "TEXT" else word for word in parse_printed_command(question, "to answer")))
    assert (approval.code, 'content: "Ada"' in approval.err) == (3, True)
    assert run_cli(*parse_printed_command(approval, "to approve")).json == {"path": "a", "bytes": 3}


def test_failure_prints_a_resume_command_that_warns_about_edits():
    result = run_cli("run", write_test_file("steps: [{call: std/read_file, with: {path: late.txt}}]"))
    write_test_file("here", "late.txt")
    write_test_file("steps: [{compute: edited}]")
    resumed = run_cli(*parse_printed_command(result, "from the failed step"))
    assert (resumed.json, "--edited" in resumed.err) == ({"content": "here"}, True)


def test_sigint_prints_a_resume_command():
    command = [
        sys.executable,
        "-m",
        "engine",
        "run",
        write_test_file("steps: [{call: std/sleep, with: {seconds: 60}}]"),
        "--run-id",
        "r",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "sleep" in line)
        process.send_signal(signal.SIGINT)
        assert "engine resume r" in process.stderr.read()
    assert process.returncode == 130


@pytest.fixture
def three_runs():
    for name, step in (("first-done", "compute: 1"), ("then-failed", "fail: no"), ("then-paused", "ask_person: Why")):
        run_cli("run", write_test_file(f"steps: [{{{step}}}]"), "--run-id", name)


def list_run_ids(*options):
    return [run["run_id"] for run in run_cli("runs", "--format", "json", *options).json]


def test_runs_are_listed_newest_first_and_found_by_partial_id(three_runs):
    assert list_run_ids() == ["then-paused", "then-failed", "first-done"]
    assert list_run_ids("--status", "failed") == ["then-failed"]
    assert re.search(r"then-paused +case +paused", run_cli("runs").out)
    assert "Why" in run_cli("show", "paused").out
    assert "matches several runs" in run_cli("show", "then").err
    assert run_cli("resume", "missing").code == 2


def test_read_only_commands_do_not_create_a_store():
    assert (list_run_ids(), run_cli("show", "x").code, Path(".engine").exists()) == ([], 2, False)


def test_delete_older_than_skips_paused_runs(three_runs):
    assert run_cli("delete", "--older-than", "1d").out == "deleted 0 runs\n"
    assert run_cli("delete", "--older-than", "0s").out == "deleted 2 runs\n"
    assert list_run_ids() == ["then-paused"]
    assert run_cli("resume", "then-paused", "--answer", "unforgettable").json == {"text": "unforgettable"}
    assert run_cli("delete", "then-paused").code == 0
    assert not any(b"unforgettable" in path.read_bytes() for path in Path(".engine").glob("runs.db*"))


def test_show_names_the_fallback_model_that_responded(monkeypatch):
    write_test_file("model: {name: 'openai:first', fallback: ['openai:spare']}\nsteps: [{ask: Hi}]")
    with ModelServer(make_error_response(404, "no such model"), "Hello") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert run_cli("run", "case.yaml", "--run-id", "one").code == 0
    assert "openai:spare, in place of openai:first" in run_cli("show", "one").out
