import asyncio
import os
import threading

import pytest

import engine
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.tool_progress import ToolProgressReporter
from support.commands import run_cli

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX commands")


@pytest.fixture
def machine_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "first-part\nsecond")
    path = tmp_path / "m.yaml"
    path.write_text("""
machine: m
inputs: {command: string}
secrets: [TOKEN]
permissions: {shell: allow}
steps:
  - {id: build, call: std/shell, with: {command: [sh, -c, "{{ input.command }}"], env: {T: "{{ secrets.TOKEN }}"}}}
""")
    return path


def collect_progress(machine_file, command):
    """Run `command`, whose `await_event` blocks until the first progress event has been delivered."""
    events = []

    def handle_event(event):
        if isinstance(event, engine.events.ToolProgress):
            events.append(event)
            (machine_file.parent / "delivered").touch()

    script = f"await_event() {{ until [ -e delivered ]; do :; done; }}; {command}"
    engine.load(machine_file).run({"command": script}, on_event=handle_event, workspace=machine_file.parent)
    return events


def test_shell_reports_complete_lines_while_it_runs(machine_file):
    events = collect_progress(machine_file, r"printf 'one\n\303'; await_event; printf '\251\n'; printf last >&2")
    assert [event.text for event in events] == ["one\n", "é\n", "last\n"]
    assert {(event.tool, event.step) for event in events} == {("shell", "build")}


def test_secret_that_spans_two_reports_is_redacted(machine_file):
    events = collect_progress(machine_file, r"printf 'one\nfirst-part\n'; await_event; echo second")
    assert [event.text for event in events] == ["one\n", "[secret TOKEN]\n"]


def test_terminal_shows_last_lines_of_a_burst(machine_file):
    error_output = run_cli("run", machine_file, "-i", "command=seq 100").err
    assert "  │ … 91 lines\n  │ 92\n" in error_output and "  │ 100\n" in error_output


def test_reports_from_a_thread_arrive_on_the_event_loop_until_closed():
    reports = []

    async def report_from_thread():
        reporter = ToolProgressReporter(lambda text: reports.append((text, threading.get_ident())), Redactor({}))
        await asyncio.to_thread(reporter.report_progress, "half")
        reporter.close()
        await asyncio.to_thread(reporter.report_progress, "late")

    asyncio.run(report_from_thread())
    assert reports == [("half\n", threading.get_ident())]
