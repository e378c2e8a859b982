import asyncio
import os
import select
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.stdlib_tools.processes import shell
from support.sandbox import requires_sandbox

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX commands")


def get_stdout(harness, command, **arguments):
    return harness.call_tool(shell, command=command, **arguments)["stdout"]


def test_string_command_uses_a_shell_and_array_does_not(harness):
    assert get_stdout(harness, "echo a | tr a b; pwd -P") == f"b\n{harness.root}\n"
    assert get_stdout(harness, ["echo", "$HOME", "a; b", 3]) == "$HOME a; b 3\n"


@pytest.mark.parametrize("text", [None, "é\n", "x" * 1_000_000], ids=["closed", "short", "long"])
def test_stdin_is_passed_to_command(harness, text):
    assert get_stdout(harness, ["cat"], stdin=text) == (text or "")
    assert get_stdout(harness, ["true"], stdin=text) == ""


def test_environment_is_minimal(harness, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    variables = dict(line.split("=", 1) for line in get_stdout(harness, ["env"], env={"COUNT": 2}).splitlines())
    assert variables.keys() <= {"PATH", "HOME", "LANG", "TMPDIR", "COUNT"}
    assert (variables["COUNT"], variables["PATH"]) == ("2", os.environ["PATH"])


def test_nonzero_exit_error_includes_output(harness):
    command = r"printf '\377'; echo why >&2; exit 3"
    output = {"stdout": "\ufffd", "stderr": "why\n", "exit_code": 3}
    error = harness.assert_error(shell, command=command)
    assert (error.message, error.output) == ("the command ended with exit code 3: why", output)
    assert harness.call_tool(shell, command=command, check=False) == output


@pytest.mark.parametrize("command", [["./no-such-program"], ["echo", "a\0b"]])
def test_spawn_failure_is_an_error(harness, command):
    assert "cannot start" in harness.assert_error(shell, command=command).message


@requires_sandbox
def test_every_allowlist_must_match_complete_arguments(harness):
    harness.set_permissions({"shell": ("echo",)}, shell=("echo one", "true", ""))
    assert get_stdout(harness, "echo  'one' two\n") == get_stdout(harness, ["echo", "one", "two"]) == "one two\n"
    for command in ("echo ones", "echo", "./echo one", "A=1 echo one", "true", "", ["echo one"]):
        assert "`shell` list" in harness.assert_permission_denied(shell, command=command).message


@pytest.mark.parametrize(
    "suffix",
    ["; true", "&& true", "| cat", "> f", "< f", "&", "$(true)", "`true`", '"$(true)"', "\ntrue", "\"'\"; '\"'"],
)
def test_allowlist_rejects_shell_operators(harness, suffix):
    harness.set_permissions(shell=("echo",))
    assert "operator" in harness.assert_permission_denied(shell, command=f"echo a{suffix}").message


@requires_sandbox
def test_allowlist_disables_shell_expansion(harness):
    harness.set_permissions(shell=("echo",))
    assert get_stdout(harness, r'echo $HOME ~ * "a; (b)" \|') == "$HOME ~ * a; (b) |\n"
    assert "quotation" in harness.assert_error(shell, command="echo 'a").message


@requires_sandbox
@given(st.text("a \n'\"\\;|$(`"))
def test_allowlist_keeps_quoted_text_as_one_argument(harness, text):
    harness.set_permissions(shell=("printf",))
    assert get_stdout(harness, f"printf %s {shlex.quote(text)}") == text


@pytest.mark.parametrize(
    "name",
    ["PATH", "Path", "HOME", "LD_PRELOAD", "GIT_EXTERNAL_DIFF", "PAGER", "NODE_OPTIONS", "BASH_ENV", "A=B", "OWN_HOOK"],
)
def test_allowlist_rejects_unlisted_environment_variables(harness, name):
    harness.set_permissions(shell=("true",))
    assert name in harness.assert_permission_denied(shell, command="true", env={name: "x"}).message


@pytest.mark.parametrize("name", ["GITHUB_TOKEN", "TZ", "NODE_ENV", "GREETING"])
@requires_sandbox
def test_allowlist_accepts_credentials_and_listed_variables(harness, name):
    harness.set_permissions(shell=("printenv", "NODE_ENV=x", "GREETING=*"))
    assert get_stdout(harness, ["printenv", name], env={name: "x"}) == "x\n"


def test_variable_entry_allows_only_its_value_and_must_be_in_every_allowlist(harness):
    harness.set_permissions({"shell": ("true", "A=1")}, shell=("true", "A=1", "B=*"))
    assert "`A`" in harness.assert_permission_denied(shell, command="true", env={"A": 2}).message
    assert "`B`" in harness.assert_permission_denied(shell, command="true", env={"B": 2}).message
    assert "not in the `shell` list" in harness.assert_permission_denied(shell, command="A=1 true").message


@pytest.fixture
def liveness_pipe(harness):
    """A FIFO that the command's background child holds open until it exits."""
    os.mkfifo(harness.root / "liveness")
    with os.fdopen(os.open(harness.root / "liveness", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe:
        yield pipe


CHILD_IGNORING_SIGTERM = "(trap '' TERM; exec 3>liveness; touch ready; exec sleep 30) &"


def has_child_exited(liveness_pipe):
    return bool(select.select([liveness_pipe], [], [], 5)[0]) and liveness_pipe.read() == b""


def test_cancellation_kills_process_group(harness, liveness_pipe):
    async def cancel_when_ready():
        task = asyncio.create_task(harness.start_tool(shell, command=f"{CHILD_IGNORING_SIGTERM} wait"))
        while not (harness.root / "ready").exists():
            await asyncio.sleep(0.005)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_when_ready())
    assert has_child_exited(liveness_pipe)


def test_exceeding_output_limit_kills_process_group(harness, liveness_pipe, small_output_limit):
    error = harness.assert_error(shell, command=f"{CHILD_IGNORING_SIGTERM} until [ -e ready ]; do :; done; yes")
    assert "past the limit" in error.message
    assert has_child_exited(liveness_pipe)


def test_command_returns_while_its_background_process_runs(harness):
    os.mkfifo(harness.root / "release")
    output = harness.call_tool(shell, command="cat release & yes | head -c 300000; echo done >&2")
    assert output == {"stdout": "y\n" * 150_000, "stderr": "done\n", "exit_code": 0}
    (harness.root / "release").write_text("")  # blocks unless `cat` is still running
