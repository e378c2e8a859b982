"""Machines that use MCP servers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from engine import Message, ToolCall
from support.machines import FakeModel, run_cli_subprocess, run_test_machine, write_test_file
from support.run_cases import ExpectedError, FakeUser, assert_run_result

SERVERS_DIRECTORY = Path(__file__).parent / "servers"
ECHO_STEP = "{call: mcp/raw/echo, with: {a: 1}}"
ECHO_OUTPUT = {"text": '{"a": 1}', "data": {"a": 1}}
INFO_STEPS = "{call: mcp/raw/get_info}, {compute: ran}"


def make_raw_entry(mode="normal", **env):
    return {"command": sys.executable, "args": [str(SERVERS_DIRECTORY / "raw.py"), mode], "env": env}


def make_machine(steps, preamble="", **servers):
    return f"{preamble}\nmcp: {json.dumps(servers or {'raw': make_raw_entry()})}\nsteps: [{steps}]"


def make_tool_call_message(*names, **arguments):
    return Message("assistant", tool_calls=tuple(ToolCall(name, name, arguments) for name in names))


def test_one_subprocess_serves_run_and_exits_with_it():
    assert_run_result(
        make_machine(f"{{for_each: range(9), concurrency: 9, do: {ECHO_STEP}}}"), [ECHO_OUTPUT] * 9, allow=["mcp"]
    )
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pids").read_text()), 0)


def test_unused_server_is_not_started():
    assert_run_result(make_machine(f"{{if: 1 > 2, do: {ECHO_STEP}}}"), None)
    assert not Path("pids").exists()


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("call: mcp/shop/price, with: {item: tea}", {"total": 3}),
        ("call: mcp/shop/price, with: {item: gin}", ExpectedError("tool", "no gin here")),
        ("call: mcp/shop/price, with: {item: 1}", ExpectedError("input", "`item` must be string")),
        ("call: mcp/shop/prise", ExpectedError("tool", "`price`")),
    ],
)
def test_call_step_over_http(step, expected, shop_url):
    assert_run_result(
        make_machine("{id: a, " + step + "}, {compute: '{{ steps.a.data }}'}", shop={"url": shop_url}), expected
    )


def test_ask_step_receives_all_server_tools(shop_url):
    model = FakeModel(make_tool_call_message("price", item="tea", count=2), "six")
    assert_run_result(
        make_machine("{ask: hi, tools: [mcp/shop]}", shop={"url": shop_url}), {"text": "six"}, model=model
    )
    assert [tool.name for tool in model.requests[0].tools] == ["price", "order", "wait_for_peer", "header", "filler"]
    assert json.loads(model.requests[1].messages[-1].text) == {"total": 6}


@pytest.mark.parametrize("tools", ["[mcp/a, mcp/b]", "[mcp/a/get_info, mcp/b/get_info]"])
def test_same_tool_name_on_two_servers_is_prefixed(tools):
    model = FakeModel(make_tool_call_message("a_get_info", "b_get_info"), "done")
    assert_run_result(
        make_machine(f"{{ask: hi, tools: {tools}}}", a=make_raw_entry("first"), b=make_raw_entry("second")),
        {"text": "done"},
        model=model,
    )
    assert [json.loads(result.text)["args"] for result in model.requests[1].messages[-2:]] == [["first"], ["second"]]


def test_same_server_name_in_two_machines_is_distinct():
    info_step = "{id: a, call: mcp/raw/get_info}"
    write_test_file(make_machine(info_step, raw=make_raw_entry("inner")), "inner.yaml")
    steps = info_step + ", {id: b, call: ./inner.yaml}, {compute: '{{ steps.a.data.args + steps.b.data.args }}'}"
    assert_run_result(make_machine(steps), ["normal", "inner"])


@pytest.mark.parametrize(
    ("rule", "steps", "decisions", "expected"),
    [
        ("ask", INFO_STEPS, [], "ran"),
        ("ask", ECHO_STEP, [True], ECHO_OUTPUT),
        ("ask", ECHO_STEP, [False], ExpectedError("permission")),
        ("deny", INFO_STEPS, [], ExpectedError("permission")),
        ("[raw]", ECHO_STEP, [], ECHO_OUTPUT),
        ("['raw/e*']", ECHO_STEP, [], ECHO_OUTPUT),
        ("[raw/echo]", INFO_STEPS, [], ExpectedError("permission")),
    ],
)
def test_permission_rule_is_enforced(rule, steps, decisions, expected):
    assert_run_result(
        make_machine(steps, f"permissions: {{mcp: {rule}}}"), expected, person=(user := FakeUser(*decisions))
    )
    assert len(user.requests) == len(decisions)


def test_secret_is_passed_to_server_and_redacted_in_results(monkeypatch, shop_url):
    monkeypatch.setenv("KEY", "swordfish")
    key = "{{ secrets.KEY }}"
    events = []
    servers = {
        "raw": make_raw_entry(TOKEN=key),
        "bad": make_raw_entry("exit_on_start", TOKEN=key),
        "shop": {"url": shop_url, "headers": {"K": key}},
    }
    steps = """
        {id: a, call: mcp/raw/get_info},
        {id: b, call: mcp/shop/header, with: {name: k}},
        {id: c, call: mcp/bad/get_info, on_error: continue},
        {compute: "{{ [steps.a.data.env.TOKEN, steps.b.text, steps.c.error.message] }}"}"""
    env, header, error = run_test_machine(
        make_machine(steps, "secrets: [KEY]", **servers), allow=["mcp"], on_event=events.append
    )
    assert env == header == "[secret KEY]"
    assert error.endswith("the token [secret KEY] is wrong")
    assert "swordfish" not in repr(events)


def test_server_crash_during_a_call_pauses_as_in_doubt():
    process = run_cli_subprocess("run", write_test_file(make_machine("{call: mcp/raw/crash}")), "--allow", "mcp")
    assert (process.returncode, process.stdout) == (3, "")
    assert "the disk is full" in process.stderr
    assert len(process.stderr) < 10_000  # it printed 300,000 characters


@pytest.mark.model
def test_reference_filesystem_server_reads_file():
    package = "@modelcontextprotocol/server-filesystem"
    subprocess.run(["npm", "install", "--prefix", "machine", "--ignore-scripts", package], check=True, timeout=600)
    write_test_file("The parser is in lang/parser3.", "work/NOTES.md")
    source = """
        mcp: {files: {command: ./node_modules/.bin/mcp-server-filesystem, args: ["."]}}
        steps: [{call: mcp/files/read_text_file, with: {path: NOTES.md}}]
    """
    process = run_cli_subprocess("run", write_test_file(source, "machine/reader.yaml"), "--workspace", "work")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["text"] == "The parser is in lang/parser3."
