"""The non-mutating methods of strings, arrays and objects, and the `range` function."""

from collections.abc import Callable
from math import log10

from engine.language import limits
from engine.language.expressions import arrays, strings
from engine.language.expressions.builtins import AsArray, AsBoolean, build_table
from engine.language.expressions.errors import (
    EvaluationError,
    UndefinedError,
    check_array_length,
    check_input_size,
    check_text_length,
    describe_value,
)
from engine.language.expressions.formats import format_braces
from engine.language.expressions.operators import to_key
from engine.language.values import Json, json_equals

type _Method = Callable[..., Json]

_LINE_TERMINATORS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"


# Each adapter gives one group of `str` methods an annotated signature, which `Builtin` uses to validate arguments.


def _adapt_nullary(method: _Method) -> _Method:
    def call_method(value: str) -> Json:
        return method(value)

    return call_method


def _adapt_strip(method: _Method) -> _Method:
    def call_method(value: str, chars: str | None = None) -> Json:
        if chars:
            check_input_size(method.__name__, len(chars), limits.STRIP_CHARACTERS, "characters to remove")
        return method(value, chars)

    return call_method


def _adapt_split(method: _Method) -> _Method:
    def call_method(value: str, sep: str | None = None, maxsplit: int = -1) -> Json:
        parts = method(value, sep, maxsplit if 0 <= maxsplit < limits.LIST_LENGTH else limits.LIST_LENGTH)
        check_array_length(len(parts))
        return parts

    return call_method


def _adapt_partition(method: _Method) -> _Method:
    def call_method(value: str, sep: str) -> Json:
        return list(method(value, sep))

    return call_method


def _adapt_affix_removal(method: _Method) -> _Method:
    def call_method(value: str, affix: str) -> Json:
        return method(value, affix)

    return call_method


def _adapt_affix_test(method: _Method) -> _Method:
    def call_method(value: str, affix: str | list[Json]) -> Json:
        return method(value, tuple(map(_require_string, affix)) if isinstance(affix, list) else affix)

    return call_method


def _adapt_find(method: _Method) -> _Method:
    def call_method(value: str, sub: str, start: int | None = None, end: int | None = None) -> Json:
        return method(value, sub, start, end)

    return call_method


def _adapt_padding(method: _Method) -> _Method:
    def call_method(value: str, width: int, fillchar: str = " ") -> Json:
        check_text_length(width)
        if len(fillchar) != 1:
            raise EvaluationError(f"`{method.__name__}` expected 1 character for `fillchar`, not {len(fillchar):,}")
        return method(value, width, fillchar)

    return call_method


def _adapt_str_methods(adapter: Callable[[_Method], _Method], names: str) -> dict[str, _Method]:
    return {name: adapter(getattr(str, name)) for name in names.split()}


def _require_string(value: Json) -> str:
    if not isinstance(value, str):
        raise EvaluationError(f"expected a string to search for, not {describe_value(value)}")
    return value


def _pad_with_zeros(value: str, width: int) -> str:
    check_text_length(width)
    return value.zfill(width)


def _split_lines(value: str, keepends: AsBoolean = False) -> list[str]:
    if len(value) > limits.LIST_LENGTH:  # fail before the list is allocated
        check_array_length(max(map(value.count, _LINE_TERMINATORS)))
    lines = value.splitlines(keepends)
    check_array_length(len(lines))
    return lines


def _replace_text(value: str, old: str, new: str, count: int = -1) -> str:
    return strings.replace_text(value, old, new, count)


def _join_items(value: str, items: AsArray) -> str:
    return arrays.join_items(items, value)


def _count_occurrences(value: str | list[Json], item: Json) -> int:
    if isinstance(value, str):
        return value.count(_require_string(item))
    return sum(json_equals(item, element) for element in value)


def _find_index(value: str | list[Json], item: Json) -> int:
    if isinstance(value, str):
        index = value.find(_require_string(item))
    else:
        index = next((index for index, element in enumerate(value) if json_equals(item, element)), -1)
    if index < 0:
        raise UndefinedError(f"`index` did not find {describe_value(item)}")
    return index


def _get_keys(value: dict[str, Json]) -> list[str]:
    return list(value)


def _get_values(value: dict[str, Json]) -> list[Json]:
    return list(value.values())


def _get_or_default(value: dict[str, Json], key: Json, default: Json = None) -> Json:
    return value.get(to_key(key), default)


def _create_range(start: int, stop: int | None = None, step: int = 1, /) -> list[int]:
    if step == 0:
        raise EvaluationError("`range` expected a nonzero `step`, not 0")
    if stop is None:
        stop = start
        start = 0
    item_count = -((start - stop) // step)
    check_array_length(item_count)
    if (bit_length := max(start.bit_length(), stop.bit_length())) > 64:
        check_text_length(int(item_count * bit_length * log10(2)))  # the serialized length, as for `array * n`
    return list(range(start, stop, step))


METHODS = build_table(
    {
        **_adapt_str_methods(_adapt_nullary, "capitalize casefold lower swapcase title upper"),
        **_adapt_str_methods(_adapt_nullary, "isalnum isalpha isascii isdecimal isdigit"),
        **_adapt_str_methods(_adapt_nullary, "islower isnumeric isspace istitle isupper"),
        **_adapt_str_methods(_adapt_strip, "strip lstrip rstrip"),
        **_adapt_str_methods(_adapt_split, "split rsplit"),
        **_adapt_str_methods(_adapt_partition, "partition rpartition"),
        **_adapt_str_methods(_adapt_affix_removal, "removeprefix removesuffix"),
        **_adapt_str_methods(_adapt_affix_test, "startswith endswith"),
        **_adapt_str_methods(_adapt_find, "find rfind"),
        **_adapt_str_methods(_adapt_padding, "center ljust rjust"),
        "zfill": _pad_with_zeros,
        "splitlines": _split_lines,
        "replace": _replace_text,
        "join": _join_items,
        "format": format_braces,
        "count": _count_occurrences,
        "index": _find_index,
        "keys": _get_keys,
        "values": _get_values,
        "items": arrays.to_pairs,
        "get": _get_or_default,
    }
)
FUNCTIONS = build_table({"range": _create_range})
