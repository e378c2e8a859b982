import json

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from engine.language import limits
from engine.language.document import parse_data
from engine.language.errors import UsageError
from engine.language.values import json_equals
from support.loading import format_message_and_hint, get_only_diagnostic, parse_file, parse_snippet

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


def parse_yaml(text):
    return parse_data(text, "data.yaml")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in ("no", "NO", "on", "yes", "2027-01-02", "12:30", "1_000", "0b1", "1.2.3", "tRue")),
        ("true", True),
        ("False", False),
        ("~", None),
        ("", None),
        ("010", 10),
        ("0o10", 8),
        ("0x1F", 31),
        ("-3", -3),
        ("1e-3", 0.001),
        (".5", 0.5),
        ("'1'", "1"),
        ("{1: a, true: b, 1.50: c, null: d}", {"1": "a", "true": "b", "1.50": "c", "null": "d"}),
        ("{a?: string}", {"a?": "string"}),
        ("\ufeffa: |\r\n  é\r\n  b\r\n", {"a": "é\nb\n"}),
        ("---\na: 1\n---\n", {"a": 1}),
        ("[&a [1], *a]", [[1], [1]]),
        (
            "[&a {x: 1, y: 1}, &b {y: 2, z: 2}, {x: 3, <<: [*a, *b]}]",
            [{"x": 1, "y": 1}, {"y": 2, "z": 2}, {"x": 3, "y": 1, "z": 2}],
        ),
        ("{'<<': 1}", {"<<": 1}),
    ],
)
def test_scalars_resolve_by_core_schema(text, value):
    actual = parse_yaml(text)
    assert json_equals(actual, value)
    assert type(actual) is type(value)


@pytest.mark.parametrize(
    ("text", "position", "expected_text"),
    [
        ("a: .inf", "1:4", "number"),
        ("a: .nan", "1:4", "number"),
        ("a: 1e999", "1:4", "number"),
        pytest.param("a: " + "9" * 5000, "1:4", "number", id="digits"),
        ("a: !!python/object/apply:print []", "1:4", "tags"),
        ("a: 1\na: 2", "2:1", "twice"),
        ("{1: a, '1': b}", "1:8", "twice"),
        ('{"a": 1, "a": 2}', "1:10", "twice"),
        ("[1e999]", "1:2", "number"),
        (r'["\ud800"]', "1:5", "escape"),
        ("[a]: 1", "1:1", "key"),
        ("a: *b", "1:4", "anchor"),
        ("a: &a [*a]", "1:8", "anchor"),
        ("<<: 1", "1:5", "merge"),
        ("a: 1\n---\nb: 2", "2:1", "document"),
        ("a: 1\né: \x1b", "2:4", "control character"),
        ("a: \ud800", "1:4", "character"),
    ],
)
def test_invalid_data_error_includes_position(text, position, expected_text):
    with pytest.raises(UsageError, match=f"data.yaml:{position}: .*{expected_text}"):
        parse_yaml(text)


def test_nesting_depth_is_limited():
    assert parse_yaml("[" * limits.NESTING_DEPTH + "]" * limits.NESTING_DEPTH)
    for depth in (limits.NESTING_DEPTH + 1, 100_000):
        with pytest.raises(UsageError, match="nested"):
            parse_yaml("[" * depth + "]" * depth)


def test_nesting_depth_through_aliases_is_limited():
    with pytest.raises(UsageError, match="nested"):
        parse_yaml("- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(limits.NESTING_DEPTH)))


@pytest.mark.parametrize(("leaf", "doubling_count"), [("x", 40), ("x" * 100_000, 12)], ids=["values", "text"])
def test_alias_expansion_is_limited(leaf, doubling_count):
    with pytest.raises(UsageError, match="aliases"):
        parse_yaml(f"- &a0 {leaf}\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(doubling_count)))


@pytest.mark.parametrize(
    ("line", "column", "expected_text"),
    [
        ("ask: {{ input.a }}", 8, "quot"),
        ("ask: {{ input.a }} please", 8, "quot"),
        ("ask: {{ input.a[0] | default('x') }}", 8, "quot"),
        ("ask: {% if true %}a{% endif %}", 8, "quot"),
        ("ask: Question: why?", 8, "`: `"),
        ("ask: Answer this:", 8, "`: `"),
        ("ask: [INST] Hello", 8, "list"),
        ("ask: **Hello**", 8, "starts with *"),
        ("ask: `ls` does what?", 8, "starts with `"),
        ("ask: 'It's here'", 8, "closing quote"),
        (r'ask: "Match \d+"', 8, "backslash"),
        ("compute: {a: {{ input.a }}}", 16, "quot"),
    ],
)
def test_quoting_error_is_reported_once_and_parsing_continues(line, column, expected_text):
    machine, (syntax_error, later_error) = parse_snippet(f"steps:\n- {line}\n- {{id: last, ask: Hi, retry: 0}}")
    assert (syntax_error.position.line, syntax_error.position.column, syntax_error.code) == (2, column, "syntax")
    assert expected_text in format_message_and_hint(syntax_error)
    assert later_error.position.line == 3
    assert machine.steps[1].id == "last"


@pytest.mark.parametrize(
    ("text", "line", "expected_text"),
    [
        ("steps:\n\t- ask: Hi", 2, "tab"),
        ("steps:\n- ask: Hi\n\tsystem: Be brief", 3, "tab"),
        ('steps:\n- ask: "Hi\n- ask: Again', 2, "never closed"),
        ("steps:\n- ask: Hi\n  system:brief", 3, "space after the colon"),
        ("steps:\n- ask: Hi\n system: brief", 3, "align"),
        ("steps:\n- {ask: Hi {{ input.a }}}", 2, "quote"),
        ("steps:\n- compute: {pattern: *.py}", 2, "starts with *"),
        ('steps:\n- compute: {pattern: "\\d"}', 2, "backslash"),
    ],
)
def test_structural_syntax_error_has_line_and_hint(text, line, expected_text):
    diagnostic = get_only_diagnostic(text)
    assert (diagnostic.position.line, diagnostic.code) == (line, "syntax")
    assert expected_text in format_message_and_hint(diagnostic)


@pytest.mark.parametrize("text", ["", "# only a comment\n", "- ask: Hi\n", "hello"])
def test_non_mapping_file_is_rejected(text):
    machine, (diagnostic,) = parse_file(text)
    assert machine is None
    assert "engine new" in diagnostic.hint


def test_column_accounts_for_anchor_and_wide_characters():
    diagnostic = get_only_diagnostic('steps:\n- compute: {é😀: &a "x {{ 1 + }}"}')
    assert (diagnostic.position.line, diagnostic.position.column) == (2, 30)


@given(JSON_VALUES, st.sampled_from([None, 2, "\t"]), st.booleans())
@example({"k" * 2000: "\x7f \x85 \u2028 "}, None, False)
def test_json_round_trips(data, indent, ensure_ascii):
    assert json_equals(parse_yaml(json.dumps(data, indent=indent, ensure_ascii=ensure_ascii)), data)


@given(JSON_VALUES)
@example("😀")
def test_yaml_round_trips(data):
    flow = json.dumps([data])
    assume(len(flow) < 1000)  # YAML limits the length of a key
    assert json_equals(parse_yaml(f"{flow} # no longer JSON"), [data])
