"""`%` and `.format()` formatting, with bounded widths, values rendered as JSON, and no access to Python attributes."""

import re
from collections.abc import Iterator
from itertools import count
from string import Formatter

from engine.language import limits
from engine.language.expressions.errors import (
    EvaluationError,
    MissingKeyError,
    check_input_size,
    check_text_length,
    describe_value,
    join_within_limit,
)
from engine.language.values import Json, to_text

_PERCENT_FIELD = r"(?s)%(?:\((?P<key>[^()]*)\))?(?P<flags>[-+ #\d.]*)(?P<conversion>.?)"


def format_percent(template: str, values: list[Json]) -> str:
    """Evaluate `template % values`. Raise `EvaluationError` if a field is unsupported or the values do not match."""
    check_input_size("format", len(template), limits.WORD_FILTER_LENGTH)
    return join_within_limit(_iter_percent_parts(template, values))


def _iter_percent_parts(template: str, values: list[Json]) -> Iterator[str]:
    offset = 0
    used_count = 0
    has_named_field = False
    for field in re.finditer(_PERCENT_FIELD, template):
        yield template[offset : field.start()]
        offset = field.end()
        if field[0] == "%%":
            yield "%"
        elif field["key"] is not None:
            has_named_field = True
            yield _format_percent_field(field, _get_named_value(_get_positional_value(values, 0), field["key"]))
        else:
            yield _format_percent_field(field, _get_positional_value(values, used_count))
            used_count += 1
    if used_count < len(values) and not has_named_field:
        raise EvaluationError(f"the format string uses only {used_count} of the {len(values)} values")
    yield template[offset:]


def _format_percent_field(field: re.Match[str], value: Json) -> str:
    conversion = field["conversion"]
    if not conversion or conversion not in "sdioxXeEfFgG":
        raise EvaluationError(f"`{field[0]}` is not a supported format; write `%%` for a percent sign")
    _check_widths(field["flags"])
    try:
        return f"%{field['flags']}{conversion}" % (to_text(value) if conversion == "s" else value,)
    except TypeError, ValueError:
        raise EvaluationError(f"`{field[0]}` cannot format {describe_value(value)}") from None


def format_braces(template: str, /, *values: Json, **named: Json) -> str:
    """Evaluate `template.format(...)`. Raise `EvaluationError` if a field is unsupported or has no value."""
    check_input_size("format", len(template), limits.WORD_FILTER_LENGTH)
    return join_within_limit(_iter_brace_parts(template, list(values), named))


def _iter_brace_parts(template: str, values: list[Json], named_values: dict[str, Json]) -> Iterator[str]:
    automatic_indexes = count()
    for literal, name, spec, conversion in Formatter().parse(template):
        yield literal
        if conversion:
            raise EvaluationError(f"`!{conversion}` is not a supported format; use a filter such as `tojson`")
        if name == "" or (name and name.isdecimal()):
            index = int(name) if name else next(automatic_indexes)
            yield _format_brace_field(spec or "", _get_positional_value(values, index))
        elif name:
            yield _format_brace_field(spec or "", _get_named_value(named_values, name))


def _format_brace_field(spec: str, value: Json) -> str:
    if spec.endswith(("c", "n")):  # `c` can produce a lone surrogate, and `n` depends on the locale
        raise EvaluationError(f"`:{spec}` is not a supported format")
    _check_widths(spec)
    try:
        return format(value if type(value) in (int, float) and spec else to_text(value), spec)
    except ValueError:
        raise EvaluationError(f"`:{spec}` cannot format {describe_value(value)}") from None


def _check_widths(spec: str) -> None:
    for width in re.findall(r"\d+", spec):
        check_text_length(int(width.lstrip("0")[:20] or 0))


def _get_positional_value(values: list[Json], index: int) -> Json:
    if index >= len(values):
        raise EvaluationError(f"the format string needs more values than the {len(values)} passed")
    return values[index]


def _get_named_value(values: Json, name: str) -> Json:
    if not isinstance(values, dict) or name not in values:
        raise MissingKeyError(values, name)
    return values[name]
