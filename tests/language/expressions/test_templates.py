"""Parsing and rendering of templates, and the positions of their errors."""

import pytest
import yaml
from jinja2 import nodes

from engine.language.diagnostics import DiagnosticReport, Position
from engine.language.errors import EngineError
from engine.language.expressions import FILTERS, METHODS, TESTS, Constant, SourceExcerpt, parse_expression
from support.expressions import START_POSITION, parse_template, render_template
from support.pages import PROJECT_ROOT


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" {{ 1 }}\n", 1),
        ("{{ 1 }}{{ 2 }}", "12"),
        ("{% if true %}{{ 1 }}{% endif %}", "1"),
        ("{{ [true, null] }} {{ null }}{{ false }}\n", "[true, null] false\n"),
        ("${#a[@]} {# {{ missing }} ${#b} #}{{ 1 }}", "${#a[@]} 1"),
        ("# Title {#anchor}\na {# note #}\n  {# line #}\nb", "# Title {#anchor}\na \nb"),
        ("{# note #} {{ [1] }}", [1]),
        ("{% raw %}{# a #}{% endraw %}{{ '{# b #}' }}", "{# a #}{# b #}"),
        ("{% for a in 'xy' %}{% set outer = loop %}{% for b in 'z' %}{{ outer.index }}{% endfor %}{% endfor %}", "12"),
        ("a\r\n{{ 1 }}\r", "a\r\n1\r"),
        ("{% raw %}{{ x }}{% endraw %}", "{{ x }}"),
        ("a\n  {% for x in [1, 2] %}\n- {{ x }}\n  {% endfor %}\nb\n", "a\n- 1\n- 2\nb\n"),
        ("a{% if true %} b{% endif %}\nc", "a b\nc"),
        ("a {%- if true -%}\n b {%- endif -%}\nc", "abc"),
        ("{% if 0 %}a{% elif 1 %}b{% else %}c{% endif %}", "b"),
        ("{% for x in [] %}a{% else %}none{% endfor %}", "none"),
        ("{% for k, v in {'a': 1}.items() %}{{ k }}={{ v }}{% endfor %}", "a=1"),
        ("{% for x in range(5) if x is odd %}{{ loop.index }}/{{ loop.length }}:{{ x }} {% endfor %}", "1/2:1 2/2:3 "),
        ("{% for x in 'ab' %}{{ loop.previtem | d('-') }}{{ loop.cycle(1, 2) }}{% endfor %}", "-1a2"),
        ("{% for x in 'a' %}{% for y in 'bc' %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}", "121"),
        ("{% set a, b = 1, 2 %}{% for x in [5] %}{% set a = x %}{% endfor %}{{ a + b }}", "3"),
        ("{% set a %}x{{ 1 }}{% endset %}{{ a | upper }}", "X1"),
    ],
)
def test_template_renders_expected_output(text, expected):
    assert render_template(text) == expected


def test_text_without_tags_parses_as_constant():
    assert parse_template("${#a} {# b } { c }") == (Constant("${#a} {# b } { c }", START_POSITION), [])


def test_for_shadows_only_jinja_loop_fields():
    text = "{{ loop.index }} {% for x in [0] %}{{ loop.index }} {{ loop.count }}{% endfor %}"
    assert render_template(text, loop={"index": 7, "count": 8}) == "7 1 8"


def test_set_does_not_mutate_caller_variables():
    variables = {"a": 1}
    assert parse_template("{% set a = 2 %}{{ a }}")[0].evaluate(variables) == "2"
    assert variables == {"a": 1}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (
            "{% for a in range(1000) %}{% for b in range(999999) %}{% endfor %}{% endfor %}",
            "iterations, which exceeds the limit of 1,000,000",
        ),
        ("{% set a = 'a' * 10 ** 6 %}{% for b in range(100) %}{{ a }}{% endfor %}", "characters"),
        ("{% for a, b in [[1]] %}{% endfor %}", "cannot unpack an array of length 1 into 2 names"),
        ("{% for a in null %}{% endfor %}", "expected an array, not null"),
    ],
)
def test_failing_statement_raises_engine_error(text, expected_message):
    with pytest.raises(EngineError, match=expected_message):
        render_template(text)


def test_error_has_position_of_failing_tag():
    with pytest.raises(EngineError) as raised:
        render_template("{{ 1 }}\n{% if 0 %}\n{% elif a.b %}\n{% endif %}", a={})
    assert raised.value.position == Position("m.yaml", 3, 9)
    assert raised.value.message == "`a` has no key `b`; it is empty, in `{% elif a.b %}`"


@pytest.mark.parametrize(
    ("text", "line", "expected_text"),
    [
        ("a\n{{ 1 + }}\nb", 2, "unexpected '}}'"),
        ("a\n{{ x\nb c {{ y }}", 2, "never closed with `}}`"),
        ("a\n{{ x }\nb", 2, "never closed with `}}`"),
        ("a\n{{ x ? 1 }}", 2, "unexpected character '?'"),
        ("a\n{% if x %}\n{% for y in x %}{% endfor %}\nb", 2, "add `{% endif %}`"),
        ("{% if x %}\n{% endfi %}", 2, "did you mean `endif`?"),
        ("{% raw %}\na", 1, "raw"),
        ("{% endif %}", 1, "remove it"),
        ("{% macro a() %}{% endmacro %}", 1, "`{% macro %}` is not allowed"),
        ("{% set a.b = 1 %}", 1, "cannot change a field"),
        ("{% set steps = 1 %}", 1, "reserved"),
        ("{% for a in b recursive %}{% endfor %}", 1, "recursive"),
        ("{{ x\n | lenght }}", 2, "did you mean `length`?"),
        ("{{ x | random }}", 1, "come from tools"),
        ("{{ x | split(',') }}", 1, "it is a method"),
        ("{{ x is defnied }}", 1, "did you mean `defined`?"),
        ("{{ x | map('uper') }}", 1, "did you mean `upper`?"),
        ("{{ x | map }}", 1, "`attribute`"),
        ("{{ x | selectattr('a', 'equal', 1) }}", 1, "unknown test `equal`"),
        ("{{ x | select('eq') }}", 1, "wrong arguments for `eq`"),
        ("{{ x | replace('a') }}", 1, "`replace(old, new, count=null)`"),
        ("{{ x | sort(revers=true) }}", 1, "revers"),
        ("{{ x | join(*y) }}", 1, "argument unpacking"),
        ("{{ x.append(1) }}", 1, "values are immutable"),
        ("{{ rnage(1) }}", 1, "did you mean `range`?"),
        ("{{ x[0]() }}", 1, "can be called"),
        ("{{ 1e999 }}", 1, "not finite"),
        ("{{ '\\ud800' }}", 1, "surrogate"),
        pytest.param("{{ " + "9" * 5000 + " }}", 1, "digits", id="digits"),
        pytest.param("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", 1, "nested too deeply", id="parentheses"),
        pytest.param("{{ 1" + " + 1" * 5000 + " }}", 1, "nested too deeply", id="terms"),
        ("{% include name %}", 1, "literal path"),
        ("a\n{% include 'missing.md' %}", 2, "cannot read missing.md"),
    ],
)
def test_invalid_template_reports_diagnostic_on_expected_line(text, line, expected_text):
    template, [diagnostic] = parse_template(text)
    assert template.tree is None
    assert diagnostic.position.line == line
    assert expected_text in f"{diagnostic.message} {diagnostic.hint}"


def test_every_unknown_name_is_reported():
    assert [diagnostic.position.column for diagnostic in parse_template("{{ a | b | c }} {{ a.e() }}")[1]] == [
        8,
        12,
        22,
    ]


class TestBareExpression:
    def parse_bare(self, text):
        report = DiagnosticReport()
        return parse_expression(text, SourceExcerpt(START_POSITION, text), report), report.diagnostics

    @pytest.mark.parametrize("text", ["n > 1", " {{ n > 1 }}\n", "n\n> 1", "{'a': {'b': n}}.a.b == 2", "'}}' != '{{'"])
    def test_braces_are_optional(self, text):
        assert self.parse_bare(text)[0].evaluate({"n": 2}) is True

    @pytest.mark.parametrize("text", ["", "n >", "n 1", "{{ n }} > 1", "n > {{ m }}", "n }} x", "{% if n %}"])
    def test_text_other_than_one_expression_is_rejected(self, text):
        expression, [diagnostic] = self.parse_bare(text)
        assert (expression.tree, diagnostic.code) == (None, "syntax")

    def test_null_parses_as_constant_node(self):
        assert self.parse_bare("null")[0].tree == nodes.Const(None)


class TestInclude:
    def test_include_reads_enclosing_variables_and_renders_text(self):
        files = {"a.md": "{{ x }}{{ loop.index }}{% include 'b.md' %}", "b.md": "{{ 0 }}"}
        assert render_template("{% for x in 'ab' %}{% include 'a.md' %}{% endfor %}", files) == "a10b20"
        assert render_template("{% include 'b.md' %}", files) == "0"

    def test_positions_refer_to_included_file(self):
        assert parse_template("{% include 'a.md' %}", {"a.md": "a\n{{ x | nope }}"})[1][0].position == Position(
            "a.md", 2, 8
        )
        template, _ = parse_template("{% include 'a.md' %}", {"a.md": "\n\n {{ x }}"})
        assert template.locate_node(template.tree.find(nodes.Name)) == Position("a.md", 3, 5)

    def test_include_cycle_is_rejected(self):
        [diagnostic] = parse_template("{% include 'a' %}", {"a": "{% include 'b' %}", "b": "{% include 'a' %}"})[1]
        assert "a -> b -> a" in diagnostic.message

    def test_exponential_includes_exceed_limit(self):
        files = {str(n): f"{{% include '{n + 1}' %}}" * 2 for n in range(40)} | {"40": ""}
        assert "limit" in parse_template("{% include '0' %}", files)[1][0].message


@pytest.mark.parametrize(
    "document",
    [
        "key: a {{ x.here }}",
        "key: a b\n\n  c {{\n   x.here }}",
        "key: 'it''s ''{{ x.here }}'",
        'key: "\\"a\\n\\n\\u00e9\\x20\\\\ \\\n  b {{ x.here }}"',
        "key: |  # here {{\n    a\n\n      b {{ x.here }}\n",
        "key: >-\n  a\n  b\n\n  c {{ x.here }}\n  d\n",
        "key: &anchor !!str |2+\n   {{ here }} {{ x.here }}\n\n",
        "key: >\r\n  a\r\n  {{ x.here }}\r\n",
    ],
)
def test_node_position_is_exact_in_every_scalar_style(document):
    scalar = yaml.compose(document).value[0][1]
    start = scalar.start_mark
    end = scalar.end_mark
    excerpt = SourceExcerpt(Position("m.yaml", start.line + 1, start.column + 1), document[start.index : end.index])
    template, _ = parse_template(scalar.value, excerpt=excerpt)
    node = template.tree.find(nodes.Getattr)

    def get_text_at(position):
        return document.splitlines()[position.line - 1][position.column - 1 :]

    assert get_text_at(template.locate_node(node)).startswith("x.here")
    assert get_text_at(template.locate_node(node, "here")) == get_text_at(template.locate_node(node))[2:]


def test_documentation_lists_every_builtin():
    documentation = (PROJECT_ROOT / "docs/expressions.md").read_text(encoding="utf-8")
    assert [
        name
        for name in (*FILTERS, *TESTS, *METHODS)
        if f"`{name}`" not in documentation and f"`{name}(" not in documentation
    ] == []
