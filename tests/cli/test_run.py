"""`engine run`: inputs, options, streams and exit codes."""

import json
from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import run_cli_subprocess, write_test_file
from support.model_server import ModelServer, make_error_response

ECHO = """
inputs:
  n?: integer
  note?: string
  text: string
  flag?: boolean
  tags?: [string]
  region: {type: string, env: REGION, default: none}
steps: [{compute: '{{ input }}'}]
"""
ASK = "models: {strong: 'openai:big'}\nsteps: [{id: a, ask: One}, {id: b, ask: Two, model: strong}]"
CONTROL_SEQUENCES = "\x1b]0;title\x07\x9b2J\u202e\r"


@pytest.fixture(autouse=True)
def input_files(isolate_environment, monkeypatch):
    monkeypatch.delenv("REGION", raising=False)
    write_test_file(ECHO, "echo.yaml")
    write_test_file(ASK, "ask.yaml")
    Path("in.json").write_bytes(b'\xef\xbb\xbf{"n": 1}\r\n')
    Path("in.yaml").write_bytes(b"note: no\r\n")
    Path("latin.txt").write_bytes(b"caf\xe9")


def run_ask_machine(server, *options):
    write_test_file(f"OPENAI_BASE_URL={server.url}\nOPENAI_API_KEY=key\n", ".env")
    return run_cli("run", "ask.yaml", "--model", "openai:small", *options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"text": "hi", "note": None}),
        (["n=007", "note=007", "flag=true"], {"n": 7, "note": "007", "flag": True}),
        (['tags=["a"]', "note=a=b"], {"tags": ["a"], "note": "a=b"}),
        (["note={{ 7*7 }}"], {"note": "{{ 7*7 }}"}),
        (["note=@in.yaml"], {"note": "note: no\n"}),
        (["note=@@ada"], {"note": "@ada"}),
        (["@in.json", "@in.yaml"], {"n": 1, "note": "no"}),
        (["n=5", '{"n": 6, "text": "later"}'], {"n": 6, "text": "later"}),
    ],
)
def test_input_option_forms_are_parsed(options, expected):
    result = run_cli("run", "echo.yaml", *(f"--input={option}" for option in options), "hi").json
    assert {name: result[name] for name in expected} == expected


def test_inputs_are_read_from_stdin():
    assert json.loads(run_cli_subprocess("run", "echo.yaml", "-i", "-", stdin='{"text": "é"}').stdout)["text"] == "é"


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("echo.yaml", "text"),
        ("echo.yaml hi -i n=many", '"many"'),
        ("echo.yaml hi -i nots=1", "`nots`"),
        ("echo.yaml hi -i n", "NAME=VALUE"),
        ("echo.yaml hi -i {n:[", "--input:1:"),
        ("echo.yaml hi -i text=@", "@@"),
        ("echo.yaml hi -i text=@gone.txt", "gone.txt"),
        ("echo.yaml hi -i text=@~no-such-user/a", "no-such-user"),
        ("echo.yaml hi -i text=@latin.txt", "UTF-8"),
        ("echo.yaml hi --allow writ", "`write`"),
        ("echo.yaml hi --budget 5", "KEY=VALUE"),
        ("echo.yaml hi --budget token=5", "`tokens`"),
        ("echo.yaml hi --budget time=soon", "duration"),
        ("echo.yaml hi --workspace gone", "not a directory"),
        pytest.param(f"echo.yaml hi --workspace {'w' * 300}", "www", id="long name"),
        ("echo.yaml hi --\x1b[2J", r"--\u001b[2J"),
        ("ask.yaml hi", "no string input"),
        ("ask.yaml --model strnog=openai:x", "`strong`"),
        ("ask.yaml --model opnai:x", "opnai"),
        ("ask.yaml --model openai:x", "OPENAI_API_KEY"),
        ("gone.yaml", "gone.yaml"),
        ("", "FILE"),
    ],
)
def test_usage_error_exits_2_and_names_cause(command_line, cause):
    result = run_cli("run", *command_line.split())
    assert (result.code, result.out) == (2, "")
    assert cause in result.err


def test_failed_run_exits_1_and_reports_position():
    result = run_cli("run", write_test_file("steps:\n  - {id: stop, fail: no stock}"), "--quiet")
    assert (result.code, result.out) == (1, "")
    assert result.err.startswith("case.yaml:3:")
    assert "step `stop` failed: no stock" in result.err


def test_nearest_dotenv_applies_and_environment_takes_precedence(monkeypatch):
    machine = write_test_file(ECHO, "project/machines/echo.yaml")
    write_test_file("REGION=workspace", ".env")
    Path("project/.env").write_bytes(b"\xef\xbb\xbfREGION=project\r\n")
    assert run_cli("run", machine, "hi").json["region"] == "project"
    monkeypatch.setenv("REGION", "real")
    assert run_cli("run", machine, "hi").json["region"] == "real"


def test_workspace_dotenv_is_not_loaded():
    write_test_file("REGION=workspace", "work/.env")
    assert run_cli("run", "echo.yaml", "hi", "--workspace", "work").json["region"] == "none"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf16_dotenv_is_a_usage_error(encoding):
    Path(".env").write_text("REGION=eu", encoding=encoding)
    result = run_cli("run", "echo.yaml", "hi")
    assert result.code == 2
    assert "UTF-8" in result.err


def test_write_requires_allow_and_targets_workspace():
    machine = write_test_file("steps: [{call: std/write_file, with: {path: a.txt, content: x}}]")
    Path("work").mkdir()
    rejected = run_cli("run", machine, "--workspace", "work")
    assert (rejected.code, "needs approval" in rejected.err) == (3, True)
    assert not Path("work/a.txt").exists()
    assert run_cli("run", machine, "--workspace", "work", "--allow", "http,write").code == 0
    assert Path("work/a.txt").read_text() == "x"


def test_model_options_select_models_called_over_http():
    with ModelServer("first", "second") as server:
        result = run_ask_machine(server, "--model", "strong=openai:huge", "--quiet")
    assert (result.json, result.err) == ({"text": "second"}, "")
    assert [request.body["model"] for request in server.requests] == ["small", "huge"]
    assert server.requests[0].headers["authorization"] == "Bearer key"


def test_call_exceeding_budget_is_not_made():
    with ModelServer("first") as server:
        result = run_ask_machine(server, "--budget", "model_calls=1")
    assert (result.code, result.out, len(server.requests)) == (1, "", 1)
    assert "budget limit model_calls=1" in result.err


def test_events_are_json_lines():
    with ModelServer(CONTROL_SEQUENCES) as server:
        events = [json.loads(line) for line in run_ask_machine(server, "--events", "--run-id", "mine").err.splitlines()]
    assert (events[0]["type"], events[0]["run_id"]) == ("run_started", "mine")
    assert (events[-1]["status"], events[-1]["usage"]["model_calls"]) == ("done", 2)


def test_control_characters_are_escaped_in_output():
    with ModelServer(
        f"{CONTROL_SEQUENCES}.", f"{CONTROL_SEQUENCES}.", make_error_response(400, CONTROL_SEQUENCES)
    ) as server:
        succeeded, rejected = run_ask_machine(server), run_ask_machine(server)
    assert (succeeded.json, rejected.code) == ({"text": f"{CONTROL_SEQUENCES}."}, 1)
    assert not set("\x1b\x07\x9b\u202e") & set(succeeded.out + succeeded.err + rejected.err)


def test_invalid_json_file_is_not_parsed_as_yaml():
    Path("invalid.json").write_text('{\n  "a": None\n}')
    result = run_cli("run", write_test_file("inputs: {a: any}\nsteps: [compute: 1]"), "-i", "@invalid.json")
    assert result.code == 2 and "invalid.json:2:8: invalid JSON" in result.err


def test_large_invalid_json_input_is_not_parsed_as_yaml():
    Path("invalid.txt").write_text('{\n  "a": [None' + ", 1" * 400_000 + "]}")
    result = run_cli("run", write_test_file("inputs: {a: any}\nsteps: [compute: 1]"), "-i", "@invalid.txt")
    assert result.code == 2 and "invalid.txt:2:9: invalid JSON" in result.err


@pytest.mark.parametrize(
    ("name", "expected_suffix"), [("gpt-5", "`openai:gpt-5`, or `local`"), ("locl", "mean `local`?")]
)
def test_model_without_provider_gets_a_hint(name, expected_suffix):
    result = run_cli("run", write_test_file("steps: [ask: Hi]"), "--model", name)
    assert result.code == 2 and result.err.rstrip().endswith(expected_suffix)


@pytest.mark.parametrize(
    "line",
    [
        "set A=secret-value",
        '$env:A="secret-value"',
        "A: secret-value",
        'A="secret-value',
        "\ufeffA=secret-value",
        r'A="C:\new\secret-value"',
    ],
)
def test_malformed_dotenv_line_is_reported_without_its_content(line):
    Path(".env").write_bytes(f"B=1\r\n\r\n{line}\r\n".encode())
    result = run_cli("run", "echo.yaml", "hi")
    assert result.code == 2 and ".env:3: " in result.err and "secret-value" not in result.err


@pytest.mark.parametrize("value", [r"C:\new", r"'C:\new'", r'"C:\\new"'])
def test_windows_path_in_dotenv_is_preserved(value):
    Path(".env").write_bytes(f"# where\r\nexport REGION={value}\r\n\r\n".encode())
    assert run_cli("run", "echo.yaml", "hi").json["region"] == r"C:\new"


def test_utf16_input_without_bom_is_rejected():
    Path("note.txt").write_text("hi", encoding="utf-16-le")
    result = run_cli("run", "echo.yaml", "-i", "text=@note.txt")
    assert result.code == 2 and "not UTF-8" in result.err
