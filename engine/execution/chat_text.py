"""Mapping a chat message to a machine's input, and the machine's output to a reply."""

from collections.abc import Collection

from engine.language.errors import UsageError
from engine.language.validation import SchemaValidator, get_schema_types
from engine.language.values import Json, to_json


def find_text_input(validator: SchemaValidator, excluded_names: Collection[str] = ()) -> str:
    """Return the first required string input, or else the first string input. Raises `UsageError` if there is none."""
    for name in (*validator.required, *validator.properties):
        field = validator.properties[name]
        is_text = "string" in get_schema_types(field) or any(isinstance(item, str) for item in field.get("enum", ()))
        if is_text and name not in excluded_names:
            return name
    raise UsageError("this machine has no string input for the text to fill; use --input NAME=VALUE")


def format_reply(output: Json) -> str:
    """Return a string, an only field that is a string, or a cited answer as plain text, and all else as JSON."""
    value = output
    if isinstance(output, dict) and output.keys() == {"text", "citations"}:
        value = output["text"]
    elif isinstance(output, dict) and len(output) == 1:
        (value,) = output.values()
    return value if isinstance(value, str) else to_json(output, indent=2)
