import pytest

from support.loading import get_only_diagnostic, parse_snippet

MACHINE = """
inputs: {n: integer, example: string}
steps:
  - {id: first, ask: Hi}
  - compute:
      %s
"""


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("a: Fix ticket #{{ input.n }}", "lost-template"),
        ("a: Fix #12 for {{ input.n }}", "lost-template"),
        ("a: #{{ input.n }}", "lost-template"),
        ("a: Ship? {# internal #}", "lost-template"),
        (r'a: "{{ input.example }}\n"', "lost-line-end"),
        ("a: input.n + 1", "literal-expression"),
        ("a: input.n", "literal-expression"),
        ("a: steps.first.text | upper", "literal-expression"),
        ("a: not input.n > 1 and input.example == 'x'", "literal-expression"),
        (r'''a: "{{ input.example | regex_search('\bword\b') }}"''', "backspace"),
        (r'pattern: "\bword"', "backspace"),
    ],
)
def test_suspicious_scalar_gives_warning(line, code):
    warning = get_only_diagnostic(MACHINE % line)
    assert (warning.position.line, warning.severity, warning.code) == (5, "warning", code)


@pytest.mark.parametrize(
    "line",
    [
        "a: text # was {{ input.n }}",
        "a: 3 #{{ input.n }}",
        "a: 'Fix ticket #{{ input.n }}'",
        "a: issue#{{ input.n }}",
        "a: input.example.com is a host name",
        "a: input.txt",
        "a: loop.py",
        "a: 'input.n + 1'",
        r'''a: "{{ input.example | regex_search('\\bword') }}"''',
        r"pattern: '\bword'",
        r'a: "erase\b"',
    ],
)
def test_intentional_scalar_gives_no_warning(line):
    assert parse_snippet(MACHINE % line)[1] == []


def test_backspace_in_schema_pattern_gives_warning():
    assert get_only_diagnostic('inputs: {a: {pattern: "\\bword"}}\nsteps: {ask: Hi}').code == "backspace"


def test_otherwise_nested_under_when_gives_warning():
    assert get_only_diagnostic("steps: {match: 1, when: {otherwise: {ask: Hi}}}").severity == "warning"
