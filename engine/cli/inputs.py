"""Parses a machine's inputs from the command line."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from engine.execution.chat_text import find_text_input
from engine.language import limits
from engine.language.document import parse_data
from engine.language.errors import UsageError
from engine.language.sources import read_text
from engine.language.validation import SchemaValidator
from engine.language.values import Json, get_type_name
from engine.runtime.inputs import parse_typed_text

_NAME_VALUE_PAIR = re.compile(r"([^={@][^=]*)=(.*)", re.DOTALL)
_JSON_PREFIX = re.compile(r'\s*(\[|\{\s*")')


def read_inputs(validator: SchemaValidator, text: str | None, options: Sequence[str]) -> dict[str, Json]:
    """Merge the positional `text` and the `--input` `options`; later values win. Raises `UsageError` if malformed."""
    inputs = {} if text is None else {find_text_input(validator): text}
    for option in options:
        inputs |= _parse_input_option(validator, option)
    return inputs


def read_text_option(value: str) -> str:
    """Return `value`, or the content of the file for `@FILE`. A leading `@@` is a literal `@`."""
    return _read_file_option(value) if value.startswith("@") and not value.startswith("@@") else value.removeprefix("@")


def _parse_input_option(validator: SchemaValidator, option: str) -> dict[str, Json]:
    if option == "-":
        return _parse_input_object(read_text(None, limits.INPUT_BYTES), "standard input")
    if option.startswith("@"):
        return _parse_input_object(_read_file_option(option), option[1:])
    if option.lstrip().startswith("{"):
        return _parse_input_object(option, "--input")
    if pair := _NAME_VALUE_PAIR.fullmatch(option):
        name = pair[1].strip()
        return {name: parse_typed_text(read_text_option(pair[2]), validator.properties.get(name, {}))}
    forms = "NAME=VALUE, NAME=@FILE, a JSON object, @FILE.json, @FILE.yaml, or - for standard input"
    raise UsageError(f"invalid --input {option[:60]!r}: expected {forms}")


def _read_file_option(option: str) -> str:
    if option == "@":
        raise UsageError("`@` must be followed by a file name; write `@@` for a literal `@`")
    path = os.path.expanduser(option[1:])  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    return read_text(Path(path), limits.INPUT_BYTES)


def _parse_input_object(text: str, source: str) -> dict[str, Json]:
    try:
        data = msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError, UnicodeError:
        if _requires_json(text, source):
            _reject_invalid_json(text, source)
        data = parse_data(text, source)  # also reports the position of a syntax error
    if not isinstance(data, dict):
        raise UsageError(f"{source} must contain an object of inputs, not {get_type_name(data)}")
    return data


def _requires_json(text: str, source: str) -> bool:
    """Decide by file extension, or else by size: a large text that starts like JSON takes seconds to parse as YAML."""
    if source.lower().endswith((".json", ".yaml", ".yml")):
        return source.lower().endswith(".json")
    return len(text) > limits.MIB and bool(_JSON_PREFIX.match(text))


def _reject_invalid_json(text: str, source: str) -> None:
    """Raise on a JSON syntax error, because YAML would accept a typo such as `None` as a string."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{source}:{error.lineno}:{error.colno}: invalid JSON: {error.msg}") from None
    except ValueError, RecursionError:
        return  # a size or depth limit, which the YAML parser reports
