"""`engine new`, `engine check` and command dispatch."""

import json
import sys
from pathlib import Path

import pytest

import engine as api
from support.commands import run_cli
from support.machines import write_test_file

INVALID_MACHINE = "inputs: {name: string}\nsteps:\n  - compute: '{{ input.nmae }}'\n"


@pytest.mark.parametrize("name", ["triage", "true", "2027", "deep/my agent.yml"])
def test_new_machine_has_requested_name_and_passing_tests(name):
    assert run_cli("new", name).code == 0
    (file,) = Path().rglob("*.y*ml")
    assert api.load(file).name == Path(name).stem
    assert run_cli("test").code == 0
    schema = file.read_text().splitlines()[0].partition("$schema=")[2]
    assert "steps" in json.loads(file.with_name(schema).read_text())["properties"]


def test_new_does_not_overwrite_existing_file():
    Path("mine.yaml").write_text("existing content")
    assert run_cli("new", "mine").code == 2
    assert Path("mine.yaml").read_text() == "existing content"


def test_diagnostic_includes_position_source_and_hint():
    result = run_cli("check", write_test_file(INVALID_MACHINE))
    header, source, _, hint = result.out.splitlines()[:4]
    assert result.code == 2
    assert header.startswith("case.yaml:4:")
    assert ": error[" in header
    assert source.endswith("- compute: '{{ input.nmae }}'")
    assert "`name`" in hint


def test_check_json_output_covers_every_file():
    result = run_cli("check", write_test_file(INVALID_MACHINE), "gone.yaml", "--format", "json")
    diagnostics = json.loads(result.out)
    assert [(diagnostic["file"], diagnostic["line"]) for diagnostic in diagnostics] == [
        ("case.yaml", 4),
        ("gone.yaml", 1),
    ]
    assert list(diagnostics[0]) == ["file", "line", "column", "severity", "code", "message", "hint"]
    assert result.code == 2


def test_check_does_not_call_tools():
    write_test_file("print('imported')\ndef act() -> int:\n    open('acted', 'w').close()\n", "tool.py")
    assert run_cli("check", write_test_file("steps: [{call: './tool.py:act'}]"), "--format", "json").json == []
    assert not Path("acted").exists()


@pytest.mark.parametrize("name", ["run", "test", "check"])
def test_symlink_loop_is_a_usage_error(name):
    Path("loop.yaml").symlink_to("loop.yaml")
    assert run_cli(name, "loop.yaml").code == 2


@pytest.mark.parametrize(
    ("command_line", "exit_code", "expected_text"),
    [
        ("", 2, "usage:"),
        ("--help", 0, "check"),
        ("--version", 0, "engine "),
        ("tset", 2, "did you mean `test`"),
        ("check", 2, "engine new"),
        ("new ..", 2, "not a valid machine name"),
    ],
)
def test_top_level_arguments_print_help_version_or_usage_error(command_line, exit_code, expected_text):
    result = run_cli(*command_line.split())
    assert result.code == exit_code
    assert expected_text in result.out + result.err


@pytest.mark.parametrize(
    ("command_line", "module", "extra"),
    [
        ("serve", "uvicorn", "serve"),
        ("ui", "starlette", "serve"),
        ("mcp", "mcp", "mcp"),
        ("worker", "temporalio", "temporal"),
        ("run --temporal 127.0.0.1:0", "temporalio", "temporal"),
    ],
)
def test_missing_extra_is_a_usage_error(monkeypatch, command_line, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    result = run_cli(*command_line.split(), write_test_file("steps: [{compute: 1}]"))
    assert result.code == 2
    assert f"needs the `{extra}` extra" in result.err
