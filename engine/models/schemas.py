"""Conversion of a response schema to a provider's strict mode, and to a prompt instruction."""

import re

from engine.language.errors import BaseError
from engine.language.validation import Schema, get_schema_types
from engine.language.values import Json, get_type_name, to_json
from engine.runtime.model import ModelRequest

_ANNOTATION_KEYWORDS = {"default", "examples", "$schema", "$comment", "deprecated", "readOnly", "writeOnly"}
_SUPPORTED_KEYWORDS = {"type", "enum", "const", "title", "description", "pattern", "minItems", "maxItems"}
_SUPPORTED_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SUPPORTED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_LENGTH_KEYWORDS = {"minLength", "maxLength"}
# These only narrow the valid values, so they can move into the description and be validated locally.
_NARROWING_KEYWORDS = _LENGTH_KEYWORDS | {"format", "not", "uniqueItems", "contains", "minContains", "maxContains"}
_NARROWING_KEYWORDS |= {"minProperties", "propertyNames", "contentEncoding", "contentMediaType"}
_STRUCTURAL_KEYWORDS = {"properties", "required", "additionalProperties", "items", "anyOf", "oneOf", "$ref", "$defs"}
_CONVERTIBLE_KEYWORDS = _ANNOTATION_KEYWORDS | _SUPPORTED_KEYWORDS | _NARROWING_KEYWORDS | _STRUCTURAL_KEYWORDS


class _LossyConversionError(BaseError):
    """Strict mode would reject a value that the schema allows."""


def to_strict_schema(schema: Schema, *, keep_lengths: bool = True) -> Schema | None:
    """Return `schema` with all objects closed and all properties required, or None if that rejects a valid value.

    Constraints that strict mode lacks move into descriptions, as do string lengths unless `keep_lengths` is true.
    """
    if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "$ref"}:
        return None
    try:
        return _convert_subschema(schema, _SUPPORTED_KEYWORDS | (_LENGTH_KEYWORDS if keep_lengths else set()))
    except _LossyConversionError:
        return None


def build_system_prompt(request: ModelRequest, *, abbreviate: bool) -> str | None:
    """Return the system prompt of `request`, followed by the instruction for its schema."""
    if request.schema is None:
        return request.system or None
    instruction = format_schema_instruction(request.schema, abbreviate=abbreviate, has_tools=bool(request.tools))
    return f"{request.system}\n\n{instruction}" if request.system else instruction


def format_schema_instruction(schema: Schema, *, abbreviate: bool, has_tools: bool) -> str:
    """Return the system prompt text that requests JSON matching `schema`, in compact notation if `abbreviate`."""
    prefix = "Use the tools as needed. Give your final answer as" if has_tools else "Answer with"
    if abbreviate:
        return f"{prefix} JSON: {_abbreviate_schema(schema)}"
    return f"{prefix} JSON only, matching this JSON Schema:\n{to_json(schema)}"


def _convert_subschema(schema: Json, keywords: set[str]) -> Schema:
    if not isinstance(schema, dict) or schema.keys() - _CONVERTIBLE_KEYWORDS:
        raise _LossyConversionError
    if "$ref" in schema:
        if not re.fullmatch(r"#/\$defs/[^/]+", schema["$ref"]) or len(schema.keys() & _STRUCTURAL_KEYWORDS) > 1:
            raise _LossyConversionError
        return {"$ref": schema["$ref"]}  # strict mode allows no sibling keywords
    result = _convert_constraints(schema, keywords)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        result["anyOf"] = [_convert_subschema(option, keywords) for option in options]
    elif "type" not in schema:
        result["type"] = _infer_enum_type(schema)
    if "array" in get_schema_types(schema):
        result["items"] = _convert_subschema(schema.get("items"), keywords)
    if "object" in get_schema_types(schema):
        result |= _close_object_schema(schema, keywords)
    if "$defs" in schema:
        result["$defs"] = {name: _convert_subschema(value, keywords) for name, value in schema["$defs"].items()}
    return result


def _convert_constraints(schema: Schema, keywords: set[str]) -> Schema:
    """Return the `keywords` of `schema` and a supported `format`, with the other constraints in the description."""
    result = {key: value for key, value in schema.items() if key in keywords}
    if schema.get("format") in _SUPPORTED_FORMATS:
        result["format"] = schema["format"]
    if unsupported := {key: value for key, value in schema.items() if key in _NARROWING_KEYWORDS and key not in result}:
        result["description"] = f"{schema.get('description', '')} {to_json(unsupported)}".lstrip()
    return result


def _infer_enum_type(schema: Schema) -> Json:
    choices = [schema["const"]] if "const" in schema else schema.get("enum", [])
    types = list(dict.fromkeys(map(get_type_name, choices)))
    if not types or {"array", "object"} & set(types):
        raise _LossyConversionError
    return types[0] if len(types) == 1 else types


def _close_object_schema(schema: Schema, keywords: set[str]) -> Schema:
    fields = schema.get("properties", {})
    required = set(schema.get("required", []))
    if schema.get("additionalProperties", not fields) is not False or required - fields.keys():
        raise _LossyConversionError
    properties = {name: _convert_subschema(field, keywords) for name, field in fields.items()}
    # Strict mode requires every field, so an optional field needs a value that means "absent": null, or its default.
    if not all(
        name in required or "default" in field or "null" in get_schema_types(field) for name, field in fields.items()
    ):
        raise _LossyConversionError
    return {"properties": properties, "required": list(fields), "additionalProperties": False}


def _abbreviate_schema(schema: Json) -> str:
    """Return only the structure and the descriptions, which saves tokens. A grammar enforces the other constraints."""
    if not isinstance(schema, dict):
        return "any"
    return f"{_format_type(schema)} ({schema['description']})" if "description" in schema else _format_type(schema)


def _format_type(schema: Schema) -> str:
    match schema:
        case {"const": value}:
            return to_json(value)
        case {"enum": values}:
            return " | ".join(map(to_json, values))
        case {"properties": fields}:
            entries = [f"{to_json(name)}: {_abbreviate_schema(field)}" for name, field in fields.items()]
            return "{" + ", ".join(entries) + "}"
        case {"anyOf": options} | {"oneOf": options}:
            return " or ".join(map(_abbreviate_schema, options))
        case {"items": item}:
            return f"[{_abbreviate_schema(item)}]"
    return " | ".join(get_schema_types(schema)) or "any"
