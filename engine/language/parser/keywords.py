"""The keywords of JSON Schema 2020-12, and parsers for those that contain no subschema."""

import math

lazy import jsonschema_rs

from engine.language.diagnostics import format_names, suggest_name
from engine.language.document import ScalarNode, SequenceNode
from engine.language.parser import lint
from engine.language.parser.entries import ParserTable, YamlEntry
from engine.language.values import Json

TYPES = ("string", "integer", "number", "boolean", "array", "object", "any")

SUBSCHEMA_KEYWORDS = (
    *("items", "contains", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("not", "if", "then", "else", "contentSchema"),
)
SUBSCHEMA_LIST_KEYWORDS = ("prefixItems", "allOf", "anyOf", "oneOf")
SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
REFERENCE_KEYWORDS = ("$ref", "$dynamicRef")
# Each depends on the keywords beside it, so merging their schema into another would change its meaning.
CONTEXTUAL_KEYWORDS = frozenset(
    {"additionalProperties", "unevaluatedProperties", "items", "unevaluatedItems", "contains", "if", "then", "else"}
)
# Their subschemas apply to the value itself, not to one of its items or properties.
IN_PLACE_KEYWORDS = (*REFERENCE_KEYWORDS, "not", "if", "then", "else", "allOf", "anyOf", "oneOf", "dependentSchemas")
ANNOTATION_KEYWORDS = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly")
# They have no effect once references are inlined.
IGNORED_KEYWORDS = ("$schema", "$id", "$anchor", "$dynamicAnchor", "$vocabulary", "$comment", "$defs", "definitions")

# JSON Schema ignores these keywords for a value of any other type.
_APPLICABLE_TYPES = frozendict(
    **dict.fromkeys(("pattern", "minLength", "maxLength"), ("string",)),
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), ("number", "integer")
    ),
    **dict.fromkeys(("items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"), ("array",)),
    **dict.fromkeys(("properties", "required", "minProperties", "maxProperties"), ("object",)),
)

_TYPE_SYNONYMS = frozendict(
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double", "decimal"), "number"),
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    **dict.fromkeys(("dict", "map", "mapping"), "object"),
    bool="boolean",
)


def parse_type_name(entry: YamlEntry) -> str:
    """Return one of `TYPES`, or "null". Raises `InvalidEntryError`."""
    if not isinstance(entry.node, ScalarNode) or not entry.node.text:
        raise entry.report_mismatch("a type", "write one such as `string`, `[string]` or `{enum: [a, b]}`")
    name = entry.node.text
    if name not in TYPES and name != "null":
        raise entry.report_value_error("bad-type", f"`{name}` is not a type", _get_type_hint(name))
    return name


def is_type_like(entry: YamlEntry) -> bool:
    """Return whether the value is a type name or a synonym of one, such as `str`."""
    return entry.scalar in TYPES or entry.scalar in _TYPE_SYNONYMS


def warn_inapplicable_keywords(entries: dict[str, YamlEntry], declared_type: Json) -> None:
    """Warn about each keyword in `entries` that has no effect on `declared_type`, the value of `type`."""
    types = set(declared_type) if isinstance(declared_type, list) else {declared_type}
    for name, entry in entries.items():
        if name in _APPLICABLE_TYPES and "any" not in types and types.isdisjoint(_APPLICABLE_TYPES[name]):
            message = f"`{name}` has no effect here, as it applies only to the type `{_APPLICABLE_TYPES[name][0]}`"
            hint = "change the type, or remove this key"
            if applicable := [keyword for keyword, targets in _APPLICABLE_TYPES.items() if types.intersection(targets)]:
                hint += f"; this type takes {format_names(applicable)}"
            entry.file.report.add_warning(entry.position, "no-effect", message, hint)


def validate_pattern(entry: YamlEntry, pattern: str) -> str:
    """Return `pattern` if it is a valid regular expression, or else report it and raise `InvalidEntryError`."""
    try:
        jsonschema_rs.Draft202012Validator({"pattern": pattern})
    except ValueError:
        hint = "close every bracket, and escape a literal bracket with a backslash"
        raise entry.report_value_error("bad-type", f"`{pattern}` is not a regular expression", hint) from None
    return pattern


def _get_type_hint(name: str) -> str:
    if name.endswith("?"):
        return f"the `?` of an optional field goes on its name: `name?: {name[:-1]}`"
    if "[" in name:
        return "write an array as its items' type in brackets, such as `[string]`"
    if name.casefold() in _TYPE_SYNONYMS:
        return f"did you mean `{_TYPE_SYNONYMS[name.casefold()]}`?"
    return suggest_name(name, TYPES, "types")


def _parse_type(entry: YamlEntry) -> Json:
    if not isinstance(entry.node, SequenceNode) or not entry.node.items:
        return parse_type_name(entry)
    names = list(dict.fromkeys(map(parse_type_name, entry.get_items())))
    return "any" if "any" in names else names


def _parse_enum(entry: YamlEntry) -> Json:
    if isinstance(entry.node, SequenceNode) and entry.node.items:
        return entry.parse_json()
    if "{{" in str(entry.scalar):
        message = "an `enum` can be a template only in `returns`"
        raise entry.report_value_error("bad-type", message, "list the values: `[a, b]`")
    raise entry.report_value_error("bad-type", "`enum` must list at least one value", "write `enum: [a, b]`")


def _parse_pattern(entry: YamlEntry) -> str:
    if isinstance(entry.node, ScalarNode):
        lint.check_backspace_escape(entry.node, entry.file.report, is_pattern=True)
    return validate_pattern(entry, entry.parse_text())


def _parse_required(entry: YamlEntry) -> list[str]:
    if not isinstance(entry.node, SequenceNode):
        hint = "a field is required unless its name ends in `?` or it has a `default`"
        raise entry.report_mismatch("a list of names", hint)
    return list(dict.fromkeys(entry.parse_items(YamlEntry.parse_string)))


def _parse_bound(entry: YamlEntry) -> float:
    return entry.parse_number(minimum=-math.inf)


def _parse_multiple_of(entry: YamlEntry) -> float:
    if divisor := entry.parse_number():
        return divisor
    raise entry.report_mismatch("greater than zero", "give the step between allowed values, such as 0.01")


LEAF_KEYWORD_PARSERS: ParserTable = {
    "type": _parse_type,
    "enum": _parse_enum,
    "pattern": _parse_pattern,
    "required": _parse_required,
    "dependentRequired": lambda entry: entry.parse_values(_parse_required),
    "multipleOf": _parse_multiple_of,
    "examples": lambda entry: [item.parse_json() for item in entry.get_items()],
    **dict.fromkeys(("const", "default"), YamlEntry.parse_json),
    **dict.fromkeys(("title", "description", "format", "contentEncoding", "contentMediaType"), YamlEntry.parse_text),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _parse_bound),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), YamlEntry.parse_count),
    **dict.fromkeys(("minProperties", "maxProperties", "minContains", "maxContains"), YamlEntry.parse_count),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), YamlEntry.parse_boolean),
}
KEYWORDS = (
    "fields",
    *REFERENCE_KEYWORDS,
    *LEAF_KEYWORD_PARSERS,
    *SUBSCHEMA_KEYWORDS,
    *SUBSCHEMA_LIST_KEYWORDS,
    *SUBSCHEMA_MAP_KEYWORDS,
    *IGNORED_KEYWORDS,
)
