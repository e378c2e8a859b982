"""Validating inputs and arguments against their declared fields."""

import re
from collections.abc import Mapping

import msgspec

from engine.language.errors import EngineError
from engine.language.validation import Schema, SchemaValidator, ValidationError, get_schema_types, unwrap_nullable
from engine.language.values import Json, to_text
from engine.runtime.program import Program
from engine.runtime.tool import Arguments, Tool

_BOOLEANS = frozendict(true=True, yes=True, false=False, no=False)
_PADDED_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")


def resolve_inputs(callee: Tool | Program, inputs: Json, environment: Mapping[str, str]) -> Arguments:
    """Return `inputs` completed from `environment` and defaults. Raises an `input` error if they are invalid."""
    if isinstance(callee, Program) and callee.machine.inputs.env and isinstance(inputs, dict):
        environment_inputs = {
            name: parse_typed_text(environment[variable], callee.inputs.properties[name])
            for name, variable in callee.machine.inputs.env.items()
            if name not in inputs and variable in environment
        }
        inputs = inputs | environment_inputs
    if isinstance(callee, Program) and callee.machine.unknown_fields == "ignore":
        inputs = prune_unknown_fields(inputs, callee.inputs.schema)
    try:
        arguments: Arguments = callee.inputs.validate(inputs)
    except ValidationError as error:
        raise EngineError("input", f"bad input for `{callee.name}`: {error}") from None
    return arguments


def prune_unknown_fields(value: Json, schema: Schema | bool) -> Json:
    """Return `value` without the fields, at any depth, of objects whose `schema` declares only other fields."""
    schema = unwrap_nullable(schema)
    if type(value) is list and "items" in schema:
        return [prune_unknown_fields(item, schema["items"]) for item in value]
    if type(value) is not dict or "properties" not in schema:
        return value
    properties = schema["properties"]
    is_open = schema.get("additionalProperties", False) is not False or "patternProperties" in schema
    return {
        name: prune_unknown_fields(item, properties.get(name, True))
        for name, item in value.items()
        if is_open or name in properties
    }


def parse_typed_text(text: str, schema: Schema) -> Json:
    """Parse `text` as the type that `schema` declares. Unparsable text is returned as is, for validation to report."""
    types = get_schema_types(schema)
    if "string" in types:
        return text
    for option in schema.get("enum", ()):
        if to_text(option) == text:
            return option
    stripped = text.strip()
    if "boolean" in types and stripped.casefold() in _BOOLEANS:
        return _BOOLEANS[stripped.casefold()]
    if types and _PADDED_INTEGER.fullmatch(stripped):
        return int(stripped)
    try:
        decoded = msgspec.json.decode(text)
        return SchemaValidator(schema).validate(decoded)
    except ValidationError:
        return decoded if isinstance(decoded, list | dict) else text
    except msgspec.DecodeError, RecursionError, UnicodeError:
        return text
