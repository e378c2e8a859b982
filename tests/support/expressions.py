"""Parses and evaluates a single template, outside any machine."""

import pytest

from engine.language.diagnostics import DiagnosticReport, Position
from engine.language.errors import EngineError, UsageError
from engine.language.expressions import SourceExcerpt, parse_text

START_POSITION = Position("m.yaml", 1, 1)


def parse_template(text, files=None, excerpt=None):
    """Return the parsed value and its diagnostics. `files` maps include paths to their text."""

    def read_include(path):
        if path not in (files or {}):
            raise UsageError(f"cannot read {path}")
        return path, files[path]

    report = DiagnosticReport()
    value = parse_text(text, excerpt or SourceExcerpt(START_POSITION, text), report, read_include)
    return value, report.diagnostics


def render_template(text, files=None, /, **variables):
    template, diagnostics = parse_template(text, files)
    assert not diagnostics
    return template.evaluate({"steps": {}, "loop": {}, **variables})


def evaluate_expression(expression, **variables):
    return render_template("{{ " + expression + " }}", **variables)


def get_error_message(expression, **variables):
    with pytest.raises(EngineError) as raised:
        evaluate_expression(expression, **variables)
    assert raised.value.kind == "expression"
    return raised.value.message
