"""Filters for type conversion, serialization and numbers."""

import re
from functools import cache
from math import inf
from typing import Any

import msgspec
from jinja2 import filters as jinja
lazy import yaml

from engine.language import limits
from engine.language.expressions.builtins import AsBoolean, AsString
from engine.language.expressions.errors import (
    EvaluationError,
    check_input_size,
    check_result,
    check_text_length,
    describe_value,
)
from engine.language.values import Json, is_too_deep, iter_level_sizes, to_json

_NO_DEFAULT: Any = ...


def apply_default(value: Json, default_value: Json = "", boolean: AsBoolean = False) -> Json:
    """Return `default_value` if `value` is null or, with `boolean`, falsy."""
    return default_value if value is None or (boolean and not value) else value


def to_float(value: Json, default: Json = _NO_DEFAULT) -> Json:
    """Convert `value` to a finite float. On failure, return `default` or raise `EvaluationError` if there is none."""
    try:
        return check_result(float(value))
    except TypeError, ValueError, OverflowError, EvaluationError:
        return _require_default("float", value, default)


def to_int(value: Json, default: Json = _NO_DEFAULT, base: int = 10) -> Json:
    """Convert `value` to an integer. On failure, return `default` or raise `EvaluationError` if there is none."""
    try:
        return int(value, base) if isinstance(value, str) else int(value)
    except TypeError, ValueError:
        number = to_float(value, None) if base == 10 else None
        return _require_default("int", value, default) if number is None else int(number)


def _require_default(filter_name: str, value: Json, default: Json) -> Json:
    if default is _NO_DEFAULT:
        raise EvaluationError(
            f"`{filter_name}` cannot convert {describe_value(value)} to a number; "
            f"pass a default, as in `{filter_name}(0)`"
        )
    return default


def to_string(value: AsString) -> str:
    """Return `value` as text."""
    return value


def get_absolute_value(value: float) -> float:
    """Return the absolute value of `value`."""
    return abs(value)


def round_number(value: float, precision: int = 0, method: str = "common") -> float:
    """Round `value` to `precision` decimal digits with `method`."""
    if abs(precision) > limits.INTEGER_DIGITS:
        raise EvaluationError(
            f"`round` expected a `precision` within the limit of {limits.INTEGER_DIGITS:,} digits, "
            f"not {describe_value(precision)}"
        )
    if method not in ("common", "ceil", "floor"):
        raise EvaluationError(
            f"`round` expected `common`, `ceil` or `floor` for `method`, not {describe_value(method)}"
        )
    return jinja.do_round(value, precision, method)  # type: ignore[arg-type]


def format_file_size(value: float | str, binary: AsBoolean = False) -> str:
    """Format a byte count with a decimal or `binary` unit."""
    return jinja.do_filesizeformat(to_float(value), binary)


def format_json(value: Json, indent: int | None = None) -> str:
    """Serialize `value` as JSON, on one line unless `indent` is positive."""
    text = to_json(value)
    if not indent or indent < 0:
        return text
    indent_count = sum(depth * item_count for depth, item_count in enumerate(iter_level_sizes(value), 1))
    check_text_length(len(text) + indent * indent_count)
    return to_json(value, indent)


def format_indented_json(value: Json) -> str:
    """Return `value` as indented JSON."""
    return format_json(value, 2)


def parse_json(value: str) -> Json:
    """Parse JSON text. Raise `EvaluationError` if it is invalid or exceeds the bracket or nesting limit."""
    bracket_count = value.count("[") + value.count("{")
    check_input_size("from_json", bracket_count, limits.JSON_BRACKETS, "opening brackets")
    try:
        parsed = msgspec.json.decode(value)
    except msgspec.DecodeError as error:
        raise EvaluationError(f"`from_json` cannot parse {describe_value(value)}: {error}") from None
    if bracket_count > limits.NESTING_DEPTH and is_too_deep(parsed):
        raise EvaluationError(f"the JSON is nested deeper than the limit of {limits.NESTING_DEPTH} levels")
    return parsed


def format_yaml(value: Json, indent: int = 2) -> str:
    """Serialize `value` as block YAML, without a trailing newline."""
    check_input_size("to_yaml", sum(iter_level_sizes(value)), limits.YAML_VALUES, "values")
    check_input_size("to_yaml", len(to_json(value)), limits.WORD_FILTER_LENGTH)
    dumper = _get_yaml_dumper()
    text: str = yaml.dump(value, None, dumper, indent=indent, sort_keys=False, allow_unicode=True, width=inf)
    return text.removesuffix("\n").removesuffix("\n...")


@cache
def _get_yaml_dumper() -> Any:
    """Return the dumper class, which is defined here so that `yaml` is not imported before its first use."""

    class AliasFreeDumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Json) -> bool:
            return True

    # PyYAML implements YAML 1.1, and would leave unquoted some strings that 1.2 parses as numbers, such as `12e3`.
    number_pattern = re.compile(r"(?:0o[0-7]+|[-+]?(?:\.\d+|\d+(?:\.\d*)?)(?:[eE][-+]?\d+)?)$")
    AliasFreeDumper.add_implicit_resolver("tag:yaml.org,2002:float", number_pattern, list("-+.0123456789"))
    return AliasFreeDumper
