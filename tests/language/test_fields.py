import json
from pathlib import Path

import pytest

from engine.language.errors import EngineError
from engine.language.validation import ValidationError
from support.loading import format_message_and_hint, get_only_diagnostic, parse_snippet, parse_valid_machine

STEPS = "\nsteps: [{compute: 1}]"
STRING = {"type": "string"}


def parse_inputs(text):
    return parse_valid_machine(f"inputs: {text}{STEPS}").inputs


def parse_returns(text):
    return parse_valid_machine(f"steps: [{{ask: Hi, returns: {text}}}]").steps[0].returns


def accepts_value(validator, value):
    try:
        validator.validate(value)
    except ValidationError:
        return False
    return True


@pytest.mark.parametrize(
    ("source", "schema"),
    [
        ("string", STRING),
        ("any", {}),
        ("{type: any, description: Free}", {"description": "Free"}),
        ("[[string]]", {"type": "array", "items": {"type": "array", "items": STRING}}),
        ("{fields: {b: string}}", {"type": "object", "properties": {"b": STRING}, "required": ["b"]}),
        ("{type: array, maxItems: 5, items: string}", {"type": "array", "maxItems": 5, "items": STRING}),
        ("{anyOf: [string, null]}", {"anyOf": [STRING, {"type": "null"}]}),
        (
            "{properties: {b: string}, additionalProperties: false}",
            {"properties": {"b": STRING}, "additionalProperties": False},
        ),
        ("{enum: [yes, 1, '{{ literal }}']}", {"enum": ["yes", 1, "{{ literal }}"]}),
        ("{type: string, default: null}", {"type": ["string", "null"], "default": None}),
    ],
)
def test_shorthands_expand_to_json_schema(source, schema):
    assert parse_inputs(f"{{a: {source}}}").validator.properties == {"a": schema}


def test_optional_fields_and_defaults_are_applied():
    validator = parse_inputs(
        "{a: string, b?: {enum: [x]}, c: {type: integer, default: 3}, d?: {const: 1, default: 1}}"
    ).validator
    assert validator.required == ["a"]
    assert validator.validate({"a": ""}) == {"a": "", "b": None, "c": 3, "d": 1}
    assert accepts_value(validator, {"a": "", "b": None, "d": None})
    assert not accepts_value(validator, {"a": "", "c": None})


def test_only_top_level_inputs_reject_unknown_fields():
    validator = parse_inputs("{a: {fields: {}}}").validator
    assert accepts_value(validator, {"a": {"more": 1}})
    assert not accepts_value(validator, {"a": {}, "more": 1})
    assert not accepts_value(parse_valid_machine(STEPS).inputs.validator, {"more": 1})
    assert accepts_value(parse_returns("{}").validator, {"more": 1})


def test_env_variables_and_field_positions_are_recorded():
    fields = parse_inputs("{a: string, b?: {type: string, env: TOKEN}}")
    assert fields.env == {"b": "TOKEN"}
    assert "env" not in fields.validator.properties["b"]
    assert {name: position.column for name, position in fields.positions.items()} == {"a": 10, "b": 21}


def test_field_names_may_equal_schema_keywords():
    assert list(parse_inputs("{type: object, properties: {type: object}, fields: [string]}").validator.properties) == [
        "type",
        "properties",
        "fields",
    ]


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("{a: str}", "`string`"),
        ("{a: int}", "`integer`"),
        ("{a: {type: list}}", "`array`"),
        ("{a: String}", "`string`"),
        ("{a: 'string?'}", "name?"),
        ("{a: 'list[str]'}", "[string]"),
        ("{a: }", "a type"),
        ("{a: [x, y]}", "enum"),
        ("{a: {name: string, qty: integer}}", "fields"),
        ("{a: {title: string, description: string}}", "fields"),
        ("{a: {type: string, maxLenght: 3}}", "maxLength"),
        ("{a: {type: string, description: One, two}}", "comma"),
        ("{a: {type: string, required: true}}", "`?`"),
        ("{a: {type: string, optional: true}}", "`?`"),
        ("{a: {minimum: low}}", "number"),
        ("{a: {multipleOf: 0}}", "zero"),
        ("{a: {pattern: '('}}", "regular expression"),
        ("{a: {enum: []}}", "at least one"),
        ("{a: {anyOf: []}}", "at least one"),
        ("{a: {enum: '{{ input.b }}'}}", "only in `returns`"),
        ("{a: {type: integer, default: many}}", "does not match"),
        ("{a: {type: integer, minimum: 1, default: 0}}", "does not match"),
        ("{a: {fields: {b: {env: B}}}}", "top-level"),
        ("{a: {env: $B}}", "environment variable"),
        ("{error?: string}", "`error`"),
        ("{a: string, a?: string}", "twice"),
        ("[a, b]", "mapping"),
        ("{type: object, properties: {a: {type: string}}}", "not itself a schema"),
        ("{$ref: ./a.json}", "not itself a schema"),
        ("{a: {$ref: 'https://example.com/a.json'}}", "local"),
        ("{a: {$ref: ./absent.json}}", "cannot read"),
        ("{a: {$ref: '#nowhere'}}", "neither an `$anchor`"),
        ("{a: {$anchor: 'two words'}}", "`$anchor` is invalid"),
        ("{a: {$ref: '#/$defs/nam', $defs: {name: string}}}", "`name`"),
        ("{a: {anyOf: [{$ref: '#'}]}}", "refers to itself"),
    ],
)
def test_invalid_field_gives_one_diagnostic(source, expected_text):
    diagnostic = get_only_diagnostic(f"inputs: {source}{STEPS}")
    assert diagnostic.position.line == 1
    assert expected_text in format_message_and_hint(diagnostic)


def test_invalid_field_type_becomes_any():
    machine, diagnostics = parse_snippet("inputs: {a: strng, b: {type: int, default: 1}, c: string}" + STEPS)
    assert len(diagnostics) == 2
    assert machine.inputs.validator.properties == {"a": {}, "b": {"default": 1}, "c": STRING}


def test_references_are_inlined_relative_to_their_own_file():
    Path("types").mkdir()
    Path("types/ticket.json").write_text(
        '{"$id": "urn:ticket", "properties": {"by": {"$ref": "all.yaml#/$defs/a~1b"}}}'
    )
    Path("types/all.yaml").write_text("$defs: {a/b: string}")
    validator = parse_inputs("{a: {$ref: ./types/ticket.json, description: Mine}}").validator
    assert validator.properties == {"a": {"properties": {"by": STRING}, "description": "Mine"}}


def test_keywords_next_to_reference_add_constraints():
    validator = parse_inputs("{a: {$ref: '#/$defs/n', minimum: 1, $defs: {n: {minimum: 5}}}}").validator
    assert [accepts_value(validator, {"a": n}) for n in (2, 5)] == [False, True]


def test_recursive_reference_validates_nested_values():
    Path("tree.json").write_text('{"fields": {"name": "string", "children": [{"$ref": "#"}]}}')
    validator = parse_inputs("{a?: {$ref: tree.json}}").validator
    for name, is_valid in (("leaf", True), (1, False)):
        leaf = {"name": name, "children": []}
        assert accepts_value(validator, {"a": {"name": "", "children": [{"name": "", "children": [leaf]}]}}) is is_valid


def test_error_in_referenced_file_has_position_in_that_file():
    Path("a.json").write_text('{\n  "type": "strng"\n}')
    assert str(get_only_diagnostic("inputs: {a: {$ref: a.json}}" + STEPS).position).endswith("a.json:2:11")


def test_exponential_reference_expansion_is_limited():
    types = {f"t{n}": {"allOf": [{"$ref": f"#/$defs/t{n + 1}"}] * 4} for n in range(20)} | {"t20": STRING}
    Path("a.json").write_text(json.dumps({"$ref": "#/$defs/t0", "$defs": types}))
    assert get_only_diagnostic("inputs: {a: {$ref: a.json}}" + STEPS).code == "limit"


def test_templated_enum_is_evaluated_at_run_time():
    fields = parse_returns("{a: {type: string, enum: '{{ input.paths }}'}}")
    assert [enum.path for enum in fields.enums] == [("properties", "a")]
    assert fields.resolve_validator({"input": {"paths": ["x", "y", "x"]}}).properties["a"] == STRING | {
        "enum": ["x", "y"]
    }
    assert fields.validator.properties["a"] == STRING


def test_validator_is_reused_without_templated_enums():
    fields = parse_returns("{a: {enum: [x]}}")
    assert fields.resolve_validator({}) is fields.validator


@pytest.mark.parametrize(
    ("source", "paths", "valid_value", "invalid_value"),
    [
        ("{a?: {enum: '{{ input.paths }}'}}", ["x"], None, "y"),
        ("{a?: {enum: '{{ input.paths }}'}}", [], None, "y"),
        ("{a?: {enum: '{{ input.paths }}', default: x}}", ["x"], "x", "y"),
        ("{a?: {enum: '{{ input.paths }}', not: {const: z}}}", ["x"], None, "y"),
        ("{a: {enum: [none, '{{ input.paths[0] }}']}}", ["x"], "x", "y"),
        ("{a: [{fields: {b: {enum: '{{ input.paths }}'}}}]}", ["x"], [{"b": "x"}], [{"b": "y"}]),
        ("{a: [{enum: '{{ input.paths }}'}]}", [], [], ["y"]),
    ],
)
def test_templated_enum_applies_at_any_depth(source, paths, valid_value, invalid_value):
    validator = parse_returns(source).resolve_validator({"input": {"paths": paths}})
    assert accepts_value(validator, {"a": valid_value})
    assert not accepts_value(validator, {"a": invalid_value})


@pytest.mark.parametrize(("paths", "expected_text"), [([], "empty"), ("x", "must be a list")])
def test_empty_or_non_list_enum_raises_expression_error(paths, expected_text):
    with pytest.raises(EngineError, match=f"expression error: .*`a`.*{expected_text}"):
        parse_returns("{a: {enum: '{{ input.paths }}'}}").resolve_validator({"input": {"paths": paths}})


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ("{anyOf: [string, {fields: {n: {type: integer, default: 3}}}]}", {}, {"n": 3}),
        ("{anyOf: [{fields: {a?: string}}, {fields: {b: integer, c?: string}}]}", {"b": 1}, {"b": 1, "c": None}),
        ("{oneOf: [{fields: {k: {const: 1}, x?: any}}, {fields: {k: {const: 2}}}]}", {"k": 2}, {"k": 2}),
        ("{allOf: [{fields: {a?: any}}, {fields: {b?: any}}]}", {}, {"a": None, "b": None}),
        ("{additionalProperties: {fields: {a?: any}}}", {"key": {}}, {"key": {"a": None}}),
        ("{prefixItems: [any, {fields: {a?: any}}]}", [{}, {}, {}], [{}, {"a": None}, {}]),
        ("{if: {required: [a]}, then: {fields: {b?: any}}}", {"a": 1}, {"a": 1, "b": None}),
        ("{fields: {next?: {$ref: '#'}}}", {"next": {"next": {}}}, {"next": {"next": {"next": None}}}),
    ],
)
def test_defaults_are_applied_inside_every_kind_of_subschema(schema, value, expected):
    validator = parse_inputs(f"{{a: {schema}}}").validator
    assert validator.validate({"a": value}) == {"a": expected}


@pytest.mark.parametrize("reference", ["user.json#name", "https://example.com/schemas/user.json#/$defs/name", "nested"])
def test_reference_resolves_against_id_to_a_local_file_or_an_embedded_schema(reference):
    name_schema = {"$anchor": "name", "type": "string"}
    Path("user.json").write_text(
        json.dumps({"$id": "https://example.com/schemas/user.json", "$defs": {"name": name_schema}})
    )
    nested = {"$id": "nested", "$ref": "#/$defs/inner", "$defs": {"inner": STRING}}
    ticket = {"$id": "https://example.com/schemas/ticket.json", "$ref": reference, "$defs": {"nested": nested}}
    Path("ticket.json").write_text(json.dumps(ticket))
    validator = parse_inputs("{a: {$ref: ticket.json}}").validator
    assert [accepts_value(validator, {"a": value}) for value in ("Ada", 1)] == [True, False]


def test_dynamic_reference_resolves_to_the_outermost_anchor():
    Path("tree.yaml").write_text("{$dynamicAnchor: node, properties: {child: {$dynamicRef: '#node'}}}")
    Path("strict.yaml").write_text("{$dynamicAnchor: node, $ref: tree.yaml, unevaluatedProperties: false}")
    validator = parse_inputs("{open?: {$ref: tree.yaml}, strict?: {$ref: strict.yaml}}").validator
    assert [accepts_value(validator, {name: {"child": {"typo": 1}}}) for name in ("open", "strict")] == [True, False]


def test_unevaluated_properties_behind_a_reference_ignores_the_keywords_beside_it():
    Path("closed.yaml").write_text("{unevaluatedProperties: false}")
    validator = parse_inputs("{a: {$ref: closed.yaml, properties: {b: integer}}}").validator
    assert [accepts_value(validator, {"a": value}) for value in ({}, {"b": 1})] == [True, False]
