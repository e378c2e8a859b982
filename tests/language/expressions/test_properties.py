"""Property tests of expressions, including comparisons with Jinja."""

import json
from contextlib import suppress
from itertools import product

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.language.errors import EngineError
from engine.language.expressions import FILTERS, METHODS, TESTS
from engine.language.expressions.errors import EvaluationError
from support.expressions import evaluate_expression, parse_template, render_template

JINJA = jinja2.Environment(keep_trailing_newline=True)
SAMPLE_VALUES = [
    None,
    True,
    0,
    -2,
    3,
    1.5,
    "",
    "a b",
    "upper",
    "%s{}",
    [],
    [2, 1],
    [[1, 2]],
    [{"a": 1}, None],
    {"a": [1]},
]

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


def format_strategy(pattern, *parts):
    return st.tuples(*parts).map(lambda values: pattern.format(*values))


def sample_words(words):
    return st.sampled_from(words.split())


def assert_plain_json(value):
    assert type(value) in (type(None), bool, int, float, str, list, dict)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    if isinstance(value, dict):
        assert all(type(key) is str for key in value)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        assert_plain_json(item)


def assert_json_or_handled_error(template, variables):
    original_json = json.dumps(variables)
    try:
        assert_plain_json(template.evaluate(variables))
    except EngineError as error:
        assert error.kind == "expression"
        assert isinstance(error.__context__, EvaluationError | ValueError | OverflowError), (template, variables)
    assert json.dumps(variables) == original_json


arbitrary_expressions = st.recursive(
    sample_words("a b steps.x steps.y.a loop null true 0 2 -1.5 'a' [] {}"),
    lambda inner: st.one_of(
        format_strategy("({} {} {})", inner, sample_words("+ - * / // % ~ == != < >= in and or"), inner),
        format_strategy("[{}, {}]", inner, inner),
        format_strategy("{{ {}: {} }}", inner, inner),
        format_strategy("({})[{}]", inner, inner),
        format_strategy("({})[{}:]", inner, inner),
        format_strategy("(-{} if {})", inner, inner),
        format_strategy("({} | {})", inner, st.sampled_from(list(FILTERS))),
        format_strategy("({} | {}({}))", inner, st.sampled_from(list(FILTERS)), inner),
    ),
    max_leaves=5,
)


@settings(max_examples=300)
@given(arbitrary_expressions, json_values, json_values)
def test_expression_returns_json_or_error_without_mutating_variables(expression, a, b):
    template, diagnostics = parse_template("{{ " + expression + " }}")
    assert {diagnostic.code for diagnostic in diagnostics} <= {"arguments", "unknown-filter", "unknown-test"}
    if not diagnostics:
        assert_json_or_handled_error(template, {"a": a, "b": b, "steps": {"x": a}, "loop": {"a": b}})


@pytest.mark.parametrize(("pattern", "table"), [("a | {}({})", FILTERS), ("a is {}({})", TESTS), ("a.{}({})", METHODS)])
def test_every_builtin_handles_every_argument_type(pattern, table):
    for name, arguments in product(filter(str.isidentifier, table), [[], ["b"], ["b", "c"]]):
        template, diagnostics = parse_template("{{ " + pattern.format(name, ", ".join(arguments)) + " }}")
        if not diagnostics:
            argument_samples = [SAMPLE_VALUES[:: len(arguments) ** 2] for _ in arguments]
            for values in product(SAMPLE_VALUES, *argument_samples):
                assert_json_or_handled_error(template, dict(zip("abc", values, strict=False)))


@settings(max_examples=300)
@given(
    st.lists(
        sample_words("{{ }} {% %} {# -%} if for x in endif endfor raw endraw set = | ( ) [ ] : , . ' 1 is")
        | st.text(max_size=2)
    )
)
def test_arbitrary_text_parses_or_reports_diagnostic(tokens):
    template, diagnostics = parse_template(" ".join(tokens))
    assert bool(diagnostics) == (getattr(template, "tree", True) is None)
    with suppress(EngineError):
        assert_plain_json(template.evaluate({"x": [1]}))


integers = st.recursive(
    sample_words("n 1 7 (xs|length) (xs|sum) (s|wordcount) s.find('a')"),
    lambda inner: st.one_of(
        format_strategy("{} {} {}", inner, sample_words("+ - * and or"), inner),
        format_strategy("({} {} 3)", inner, sample_words("// % **")),
        format_strategy("(-({}) | abs)", inner),
        format_strategy("({} if ({}) {} ({}) else {})", inner, inner, sample_words("< <= == != > >="), inner, inner),
    ),
    max_leaves=6,
)
text_filters = sample_words(
    "upper lower title capitalize trim center(9) indent(2,true) truncate(5) wordwrap(3) replace('a','bb') reverse "
    "urlencode escape|string list|sort|join('-') striptags"
)
array_filters = sample_words(
    "sort sort(true) reverse unique select('odd') reject('gt',2) map('abs') batch(2)|map('sum') slice(2)|map('sum')"
)
jinja_compatible_expressions = st.one_of(
    integers,
    format_strategy("s | {} ~ ({})", text_filters, integers),
    format_strategy("xs[1:] | {} | list | {} | list", array_filters, array_filters),
)


@settings(max_examples=200)
@given(jinja_compatible_expressions, st.integers(-9, 9), st.lists(st.integers(-5, 5)), st.text("aB é\n&-"))
def test_expression_results_match_jinja(expression, n, xs, s):
    assert evaluate_expression(expression, n=n, xs=xs, s=s) == JINJA.compile_expression(expression)(n=n, xs=xs, s=s)


templates = st.recursive(
    st.sampled_from(["a ", "{{ n }}", " {{- n + 1 -}} ", "{% set n = n + 1 %}"]),
    lambda inner: st.one_of(
        format_strategy("{}{}", inner, inner),
        format_strategy("{{% if n is odd %}}{}{{% elif n %}}{}{{% else %}}-{{% endif %}}", inner, inner),
        format_strategy("{{% for n in xs if n %}}{{{{ loop.revindex }}}}{}{{% else %}}{}{{% endfor %}}", inner, inner),
    ),
    max_leaves=6,
)


@given(templates, st.integers(0, 3), st.lists(st.integers(0, 3), max_size=3))
def test_template_output_matches_jinja(body, n, xs):
    text = f"<{body}>"
    assert render_template(text, n=n, xs=xs) == JINJA.from_string(text).render(n=n, xs=xs)


@given(json_values)
def test_json_round_trip_preserves_value(value):
    assert evaluate_expression("value | tojson | from_json == value", value=value) is True
