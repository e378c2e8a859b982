"""Writing and running machines in a test's working directory."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import engine
from engine.language.values import to_json


def write_test_file(text, name="case.yaml"):
    """Write dedented `text` to `name` and return the path. A `.yaml` file gets a `machine:` line if it has none."""
    path = Path(name)
    text = dedent(text).lstrip("\n")
    if path.suffix == ".yaml" and "machine:" not in text:
        text = f"machine: {path.stem}\n{text}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def load_test_machine(text):
    return engine.load(write_test_file(text))


def run_test_machine(text, inputs=None, **options):
    return load_test_machine(text).run(inputs, **options).output


def run_cli_subprocess(*arguments, stdin="", **options):
    """Run `engine` in a subprocess, and assert that it prints no traceback."""
    command = [sys.executable, "-m", "engine", *map(str, arguments)]
    process = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", timeout=120, **options)
    assert "Traceback (most recent call last)" not in process.stderr, process.stderr
    return process


class FakeModel:
    """A model client that returns `replies` in order: text, a `Message`, an `Error`, or data to send as JSON."""

    def __init__(self, *replies, usage=None):
        self.replies = list(replies)
        self.usage = usage or engine.Usage()
        self.requests = []

    async def stream(self, request):
        self.requests.append(request)
        reply = self.replies.pop(0)
        if isinstance(reply, engine.Error):
            yield reply
            return
        if not isinstance(reply, engine.Message):
            reply = engine.Message("assistant", reply if isinstance(reply, str) else to_json(reply))
        yield engine.TextDelta(reply.text)
        yield engine.Done(reply, self.usage)
