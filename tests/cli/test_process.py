"""Behaviour that needs a separate process: signals, file descriptors and imports."""

import json
import os
import select
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from support.machines import run_cli_subprocess, write_test_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, named pipes and sh")
ENGINE_COMMAND = [sys.executable, "-m", "engine"]


def read_pipe(pipe):
    assert select.select([pipe], [], [], 30)[0], "the pipe was not readable within timeout=30s"
    return os.read(pipe, 100)


@posix_only
@pytest.mark.parametrize(("trigger", "exit_code"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGHUP", 130), ("timeout", 1)])
def test_signal_or_timeout_terminates_subprocesses(trigger, exit_code):
    os.mkfifo("alive")  # reaches EOF when the last process that holds it exits
    pipe = os.open("alive", os.O_RDONLY | os.O_NONBLOCK)
    timeout_seconds = 1 if trigger == "timeout" else 60
    script = "exec >alive; sleep 60 & echo up; wait"
    machine = write_test_file(
        f"steps: [{{call: std/shell, with: {{command: '{script}'}}, timeout: {timeout_seconds}}}]"
    )
    command = [*ENGINE_COMMAND, "run", machine, "--allow", "shell"]
    reset_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # under `nohup`, the child inherits SIG_IGN
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=reset_sighup
    ) as process:
        assert read_pipe(pipe) == b"up\n"
        if trigger != "timeout":
            process.send_signal(getattr(signal, trigger))
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out, read_pipe(pipe)) == (exit_code, "", b"")
    assert "Traceback" not in err
    os.close(pipe)


def test_tool_output_is_redirected_to_stderr():
    write_test_file(
        "import os\ndef noisy() -> int:\n    print('mine')\n    os.system('echo child')\n    return 1\n", "tool.py"
    )
    result = run_cli_subprocess("run", write_test_file("steps: [{call: './tool.py:noisy'}]"), "--quiet")
    assert json.loads(result.stdout) == {"result": 1}
    assert sorted(result.stderr.split()) == ["child", "mine"]


@posix_only
@pytest.mark.parametrize(
    ("redirection", "expected_stdout"), [("| head -c 1", "["), (">&-", ""), ("2>&- | tail -n 1", "]\n")]
)
def test_closed_streams_do_not_crash(redirection, expected_stdout):
    machine = write_test_file("steps: [{compute: '{{ range(50000) | list }}'}]")
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *ENGINE_COMMAND, "run", machine, "--quiet"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == (expected_stdout, "")


@pytest.mark.parametrize("name", ["test", "check"])
def test_offline_commands_do_not_import_heavy_libraries(name):
    machine = write_test_file("""
        model: openai:gpt-5
        steps: [{id: q, ask: Hi, returns: {ok: boolean}}]
        verifies: [{test: it, assuming: {q: {ok: true}}, expect: {ok: true}}]
    """)
    result = run_cli_subprocess(name, machine, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {command.rpartition("|")[2].strip() for command in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "engine.execution.loader" in imported
    assert not imported & {"openai", "aiohttp", "rich", "jsonschema", "hypothesis"}


def test_file_left_open_by_tool_is_flushed_at_exit():
    write_test_file("log = open('log', 'w')\ndef tool():\n    log.write('kept')", "tool.py")
    assert run_cli_subprocess("run", write_test_file("steps: [{call: './tool.py:tool'}]")).returncode == 0
    assert Path("log").read_text() == "kept"
