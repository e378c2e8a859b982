"""Runs `engine` on a pseudo-terminal."""

import os
import select
import subprocess
import sys
from contextlib import suppress

import pyte
import pytest

termios = pytest.importorskip("termios")
CTRL_C = "\x03"
CTRL_D = "\x04"
UP = "\x1b[A"
LEFT = "\x1b[D"
_TIMEOUT_SECONDS = 30
# Ctrl-C becomes a signal only on a process's controlling terminal.
_LAUNCH_SCRIPT = "import os, runpy; os.login_tty(os.dup(0)); runpy.run_module('engine', run_name='__main__')"


class PseudoTerminal:
    """Runs `engine` with `arguments`. `raw` is its output, and `text` and `lines` are the emulated screen."""

    def __init__(self, *arguments, columns=80, **environment):
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (200, columns))
        inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        command = [sys.executable, "-c", _LAUNCH_SCRIPT, *map(str, arguments)]
        env = inherited | {"TERM": "xterm"} | environment
        self.process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)
        self.raw = b""
        self._screen = pyte.Screen(columns, 200)
        self._stream = pyte.ByteStream(self._screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    @property
    def lines(self):
        return self.text.split("\n")

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def get_color(self, text):
        row, line = next((row, line) for row, line in enumerate(self.lines) if text in line)
        return self._screen.buffer[row][line.index(text)].fg

    def wait_for_text(self, text):
        self._read_until(lambda: text in self.text, text)

    def answer_prompt(self, prompt, keys):
        """Wait until the last line is the unanswered `prompt`, then send `keys`."""
        self._read_until(lambda: self.lines[-1] == prompt and self._is_awaiting_input(), prompt)
        self.send_keys(keys)
        self._read_output()

    def send_keys(self, keys):
        os.write(self._master, keys.encode())

    def wait_for_exit(self):
        while self._read_output():
            pass
        assert "Traceback" not in self.text, self.text
        return self.process.wait(_TIMEOUT_SECONDS)

    def _is_awaiting_input(self):
        return self._screen.cursor.y == len(self.lines) - 1 and self._screen.cursor.x > 0

    def _read_until(self, predicate, expected_text):
        while not predicate():
            assert self._read_output(), f"the process exited without printing {expected_text!r}:\n{self.text}"

    def _read_output(self):
        readable, _, _ = select.select([self._master], [], [], _TIMEOUT_SECONDS)
        assert readable, f"no output within timeout={_TIMEOUT_SECONDS}s after:\n{self.text}"
        data = b""
        with suppress(OSError):  # Linux reports a closed slave as EIO
            data = os.read(self._master, 65536)
        self.raw += data
        self._stream.feed(data)
        return bool(data)
