import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from engine.language.diagnostics import DiagnosticReport, Position
from engine.language.errors import EngineError
from engine.language.expressions import SourceExcerpt, parse_expression
from engine.language.values import get_type_name
from support.checking import assert_error, assert_no_diagnostics, check_marked_machine

INPUTS = """
inputs:
  word: string
  size: integer
  tags: [string]
  data: object
  note?: string
  mood: {enum: [calm, angry]}
  rows: [{fields: {price: number, kind: {enum: [part, labour]}}}]
  extra: {type: object, properties: {known: string}, additionalProperties: true}
steps:
"""


def build_compute_machine(template):
    return f'{INPUTS}  - compute: "{template}"'


@pytest.mark.parametrize(
    ("template", "code", "expected_text"),
    [
        ("{{ §inptu.word }}", "unknown-name", "`input`"),
        ("{{ §word }}", "unknown-name", "`input.word`"),
        ("{{ §nothing | default(1) }}", "unknown-name", "nothing"),
        ("{{ §error.kind }}", "unknown-name", "on_error"),
        ("{{ input.§wrod.deep + 1 }}", "unknown-field", "`word`"),
        ("{{ input['§wrod'] }}", "unknown-field", "`word`"),
        ("{{ input.§other is defined }}", "unknown-field", "`tags`"),
        ("{{ input.rows[0].§prize }}", "unknown-field", "`input.rows[0]`"),
        ("{{ input.rows.§price }}", "unknown-field", "map(attribute='price')"),
        ("{{ input.tags.§length }}", "unknown-field", "| length"),
        ("{{ (input.rows | sort(attribute='price') | first).§prize }}", "unknown-field", "`price`"),
        ("{{ input.rows | map(attribute='§prize') }}", "unknown-field", "`price`"),
        ("{{ input.rows | sum(attribute='§prize') }}", "unknown-field", "`price`"),
        ("{{ input.rows[1:] | selectattr('§knid') }}", "unknown-field", "`kind`"),
        ("{{ input.word.split(',')[0].§name }}", "unknown-field", "a string"),
        ("{{ ({'total': 1} | merge({'tax': 2})).§totl }}", "unknown-field", "`total`"),
        ("{% for row in input.rows %}{{ row.§prize }}{% endfor %}", "unknown-field", "`price`"),
        ("{% set top = input.rows[0] %}{{ top.§prize }}", "unknown-field", "`price`"),
        ("{% for tag in input.tags %}{% set x = 1 %}{% endfor %}{{ §x }}", "unknown-name", "`x`"),
        ("{{ loop.§index }}", "unknown-accumulator", "{% for %}"),
        ("{{ input.word §+ input.size }}", "wrong-type", "`~`"),
        ("{{ input.tags §+ input.word }}", "wrong-type", "[item]"),
        ("{{ §input.tags > 3 }}", "wrong-type", "| length"),
        ("{{ input.size | §length }}", "wrong-type", "an integer"),
        ("{{ input.tags.§split(',') }}", "wrong-type", "an array"),
        ("{% for n in §input.size %}{% endfor %}", "wrong-type", "range"),
        ("{{ input.mood != '§clam' }}", "impossible-comparison", "`calm`"),
        ("{{ '§clam' == input.mood }}", "impossible-comparison", "`calm`"),
        ("{{ input.mood in ['calm', '§agnry'] }}", "impossible-comparison", "`angry`"),
        ("{{ input.size == §'1' }}", "impossible-comparison", "an integer"),
        ("{{ input.rows | selectattr('kind', 'eq', '§labor') }}", "impossible-comparison", "`labour`"),
    ],
)
def test_ill_typed_template_is_an_error(template, code, expected_text):
    assert_error(build_compute_machine(template), code, expected_text)


@pytest.mark.parametrize(
    "template",
    [
        "{{ input.data.any.thing + 1 }} {{ input.extra.other }} {{ input[input.word].x }}",
        "{{ input.note.upper() }} {{ input.note == null }} {{ [][0].x }} {{ null + 1 }}",
        "{{ input.size * '-' }} {{ '%d' % input.size }} {{ true + 1 }} {{ input.size == 1.0 }}",
        "{{ input.mood | upper == 'CALM' }} {{ 'al' in input.mood }} {{ (input.mood or 'none') == 'none' }}",
        "{{ (input.rows[0] if input.size else {'other': 1}).other }}",
        "{{ {'a': 1}.verbose | default(false) }} {{ input.get('other', 1) }}",
        "{% set o = {'a': 1} %}{% if o.more is defined %}{{ o.more.x }}{% endif %}{{ o.b if 'b' in o }}",
        "{{ input.word if input.word is string else input.word.text }}",
        "{% if input.size %}{% set x = 1 %}{% else %}{% set x = [1] %}{% endif %}{{ x + [2] }}{{ x + 2 }}",
        "{% for k, v in input.items() if v %}{{ loop.index + 1 }}{{ loop.cycle(1, 2) }}{{ v.x }}{% endfor %}",
        "{{ (input.word | from_json).a }} {{ (input.word | int(input.data)).a }} {{ steps | length }}",
    ],
)
def test_well_typed_template_has_no_diagnostics(template):
    assert_no_diagnostics(build_compute_machine(template))


def test_error_in_an_include_is_positioned_in_the_included_file():
    files = {"prompt.md": "Intro\nSay {{ input.§wrod }}\n"}
    assert_error(f"{INPUTS}  - ask: '{{% include \"prompt.md\" %}}'", "unknown-field", "`word`", files)


def test_field_types_are_inferred_through_a_recursive_schema():
    tree = {"type": "object", "properties": {"name": {"type": "string"}, "child": {"$ref": "#"}}}
    machine = """
        inputs: {tree: {$ref: ./tree.json}}
        steps: [{compute: "{{ input.tree.child.child.name }} {{ input.tree.§nmae }}"}]
    """
    assert_error(machine, "unknown-field", "`name`", {"tree.json": json.dumps(tree)})


INPUT_VALUES = {"word": "12", "size": 2, "tags": ["a"], "data": {"price": 1}, "rows": [{"price": 1.5, "kind": "part"}]}
UNARY_FORMS = [
    *("{}.price", "{}[0]", "{}[:1]", "-{}", "[{}]", "{{'price': {}}}", "{}.split()", "{}.values()", "{}.get('price')"),
    *(f"{{}} | {name}" for name in ("length", "first", "list", "sum", "reverse", "int", "abs", "round", "flatten")),
    *(f"{{}} | {name}" for name in ("max", "sort", "items", "from_json", "join", "map('string')", "select", "merge")),
    *("{} | map(attribute='price')", "{} | groupby('kind')", "{} | batch(1)", "{}.count('a')"),
]
BINARY_FORMS = [
    *(f"{{}} {symbol} {{}}" for symbol in ("+", "-", "*", "/", "//", "%", "<", "~")),
    "{}[{}]",
    "{} | merge({})",
]


def generate_applications(forms, *operands):
    return st.builds(lambda form, *parts: f"({form.format(*parts)})", st.sampled_from(forms), *operands)


EXPRESSIONS = st.recursive(
    st.sampled_from([*(f"input.{name}" for name in INPUT_VALUES), "1", "0.5", "true", "'price'", "[]"]),
    lambda inner: generate_applications(UNARY_FORMS, inner) | generate_applications(BINARY_FORMS, inner, inner),
    max_leaves=3,
)


@settings(max_examples=200)
@given(EXPRESSIONS)
def test_expression_that_evaluates_passes_the_check_with_its_runtime_type(text):
    expression = parse_expression(text, SourceExcerpt(Position("x", 1, 1), text), DiagnosticReport())
    try:
        value = expression.evaluate({"input": INPUT_VALUES})
    except EngineError:
        value = None
    assume(value is not None)
    outputs = f"outputs: {{result: {get_type_name(value)}}}"
    assert check_marked_machine(f'{outputs}{INPUTS}  - compute: {{result: "{{{{ {text} }}}}"}}')[0] == []
