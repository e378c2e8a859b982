"""Helpers that parse machine source without running the checker."""

from pathlib import Path
from textwrap import dedent

from engine.language.diagnostics import DiagnosticReport
from engine.language.parser import parse_machine
from engine.language.sources import SourceCache


def parse_file(text):
    """Return the machine (or None) and its diagnostics. Referenced files are read from the current directory."""
    path = Path("machine.yaml").absolute()
    report = DiagnosticReport()
    sources = SourceCache()
    sources.texts[path] = text
    return parse_machine(path, sources, report), report.diagnostics


def parse_snippet(text):
    """Call `parse_file` with a `machine:` line appended, which leaves line numbers unchanged."""
    return parse_file(dedent(text).strip("\n") + "\nmachine: example\n")


def parse_valid_machine(text):
    machine, diagnostics = parse_snippet(text)
    assert diagnostics == []
    return machine


def get_only_diagnostic(text):
    _, diagnostics = parse_snippet(text)
    assert len(diagnostics) == 1, diagnostics
    return diagnostics[0]


def format_message_and_hint(diagnostic):
    return f"{diagnostic.message} {diagnostic.hint}"
