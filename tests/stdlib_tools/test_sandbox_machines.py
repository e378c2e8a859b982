"""The sandbox's keys in a machine, and what a run does on a host that has no sandbox."""

import sys
from pathlib import Path

import pytest

import engine
from engine.stdlib_tools.processes import shell
from support.checking import assert_error
from support.commands import run_cli
from support.machines import write_test_file
from support.sandbox import install_fake_bubblewrap, requires_sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


def write_machine(permissions, command):
    Path("workspace").mkdir(exist_ok=True)
    return write_test_file(f"permissions: {permissions}\nsteps: [{{call: std/shell, with: {{command: {command}}}}}]")


@pytest.mark.parametrize("rule", ["sandbox", "[touch]"])
@pytest.mark.parametrize("script", ["echo no namespaces >&2; exit 1", "exit 0"])
def test_command_needs_approval_if_the_probe_fails(monkeypatch, rule, script):
    install_fake_bubblewrap("bin", monkeypatch, script)
    machine = engine.load(write_machine(f"{{shell: {rule}}}", "touch created"))
    result = machine.run({}, workspace="workspace", allow=["shell"])
    (request,) = result.requests
    assert "no sandbox" in request.prompt and "user namespaces" in request.prompt
    assert not Path("workspace/created").exists()
    assert engine.resume(result.run_id, request.approve()).status == "done"
    assert Path("workspace/created").exists()


def test_command_that_equals_an_entry_runs_without_a_sandbox(monkeypatch):
    install_fake_bubblewrap("bin", monkeypatch)
    machine_file = write_machine("{shell: [echo a b]}", "[echo, a, b]")
    assert run_cli("run", machine_file, "--workspace", "workspace").json["stdout"] == "a b\n"


def test_message_says_how_to_install_bubblewrap(monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = run_cli("run", write_machine("{shell: sandbox}", "echo"))
    assert result.code == 3 and "apt install bubblewrap" in result.err
    assert "apt install bubblewrap" in run_cli("doctor", "--json").json["sandbox"]


def test_tool_rejects_unapproved_command_if_the_sandbox_is_lost(harness, monkeypatch):
    install_fake_bubblewrap("bin", monkeypatch)
    harness.set_permissions({"shell": ("true",)}, shell="sandbox")
    assert "no sandbox" in harness.assert_error(shell, "permission", command="true").message


@pytest.mark.parametrize(
    ("permissions", "expected_text"),
    [
        ("{write: §sandbox}", "`deny` or a list"),
        ("{shell: §sandboxed}", "`sandbox` or a list"),
        ("{shell: allow, §sandbox: {network: true}}", "no effect"),
        ("{shell: sandbox, sandbox: {read: [§data/**]}}", "no pattern"),
        ("{shell: sandbox, sandbox: {write: [§/]}}", "shell: allow"),
        ("{shell: sandbox, sandbox: {network: §[example.com]}}", "true or false"),
    ],
)
def test_invalid_sandbox_setting_is_an_error(permissions, expected_text):
    assert_error(f"permissions: {permissions}\nsteps: [{{compute: 1}}]", "bad-value", expected_text)


def test_check_reports_the_sandbox_and_its_grant():
    result = run_cli("check", write_machine("{shell: sandbox, sandbox: {write: [~/.cache], network: true}}", "ls"))
    assert "reaches shell (sandboxed), sandbox write (`~/.cache`), sandbox network" in result.out + result.err


@requires_sandbox
def test_grant_reaches_the_command():
    machine_file = write_machine("{shell: sandbox, sandbox: {read: [../granted]}}", "cat ../*.txt ../granted; true")
    for name in ("granted", "other.txt"):
        Path(name).write_text(name)
    assert run_cli("run", machine_file, "--workspace", "workspace").json["stdout"] == "granted"
