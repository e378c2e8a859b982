"""Assertions on the diagnostics of small machines. A `§` in the source marks each expected position."""

import textwrap
from pathlib import Path

from engine.api import check
from engine.language.diagnostics import Position


def check_marked_machine(machine, files=None):
    """Check `machine`, which omits its `machine:` line. Return the diagnostics and the positions of the markers."""
    sources = {"main.yaml": "machine: main\n" + textwrap.dedent(machine)} | (files or {})
    marker_positions = []
    for name, source in sources.items():
        path = Path(name).resolve()
        path.write_text(source.replace("§", ""), encoding="utf-8")
        for line_number, line in enumerate(source.splitlines(), 1):
            column = 1
            for segment in line.split("§")[:-1]:
                column += len(segment)
                marker_positions.append(Position(str(path), line_number, column))
    return check("main.yaml"), sorted(marker_positions)


def assert_error(machine, code, expected_text="", files=None, severity="error"):
    """Assert that there is one diagnostic at each marker and no other, with `expected_text` in its message or hint."""
    diagnostics, marker_positions = check_marked_machine(machine, files)
    assert marker_positions
    actual = [(diagnostic.position, diagnostic.code) for diagnostic in diagnostics]
    assert actual == [(position, code) for position in marker_positions], diagnostics
    assert all(expected_text in f"{diagnostic.message} {diagnostic.hint}" for diagnostic in diagnostics), diagnostics
    assert {diagnostic.severity for diagnostic in diagnostics} == {severity}, diagnostics


def assert_warning(machine, code, expected_text="", files=None):
    """Like `assert_error`, for warnings."""
    assert_error(machine, code, expected_text, files, "warning")


def assert_no_diagnostics(machine, files=None):
    """Assert that `machine` has neither diagnostics nor markers."""
    diagnostics, marker_positions = check_marked_machine(machine, files)
    assert not diagnostics and not marker_positions, diagnostics
