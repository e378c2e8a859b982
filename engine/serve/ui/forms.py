"""Building a form from a schema, and parsing the submitted strings as the declared types."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from engine.language.validation import Schema, SchemaValidator, get_non_null_types, unwrap_nullable
from engine.language.values import Json, to_text
from engine.runtime.inputs import parse_typed_text

type ControlType = Literal["text", "number", "choice", "json"]


class FormField(Struct, frozen=True):
    """One input control, as `page/form.js` renders it."""

    name: str
    control: ControlType
    type: str
    required: bool
    description: str
    default: str
    choices: list[str]


def build_form(schema: Schema) -> list[FormField]:
    """Return a field for each property of the object `schema`."""
    validator = SchemaValidator(schema)
    return [
        _build_field(name, unwrap_nullable(property_schema), name in validator.required)
        for name, property_schema in validator.properties.items()
    ]


def parse_form(schema: Schema, fields: Mapping[str, str]) -> dict[str, Json]:
    """Parse each of `fields` as the type of its property in `schema`. Empty fields are omitted."""
    properties = SchemaValidator(schema).properties
    return {
        name: parse_typed_text(text, unwrap_nullable(properties.get(name, {}))) for name, text in fields.items() if text
    }


def _build_field(name: str, schema: Schema, required: bool) -> FormField:
    types = get_non_null_types(schema)
    choices = schema.get("enum") or ([True, False] if types == ["boolean"] else [])
    return FormField(
        name=name,
        control="choice" if choices else _select_control(types),
        type=" or ".join(types),
        required=required,
        description=schema.get("description", ""),
        default=to_text(schema.get("default")),
        choices=[to_text(choice) for choice in choices if choice is not None],
    )


def _select_control(types: list[str]) -> ControlType:
    if "string" in types:
        return "text"
    return "number" if types in (["integer"], ["number"]) else "json"
