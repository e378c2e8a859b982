"""Evaluation errors, and the limit checks that raise them."""

from collections.abc import Iterable
from math import isfinite

from engine.language import limits
from engine.language.diagnostics import find_closest_match, format_names
from engine.language.errors import BaseError
from engine.language.values import Json, get_type_name, to_json

INTEGER_BOUND: int = 10**limits.INTEGER_DIGITS
INTEGER_BITS = INTEGER_BOUND.bit_length()

_MAX_SUGGESTION_KEYS = 1000
_MAX_QUOTED_LENGTH = 60
_MAX_PRINTED_COUNT = 10**18


class EvaluationError(BaseError):
    """An expression has no value. The enclosing template converts this to an `EngineError` with a position."""


class UndefinedError(EvaluationError):
    """A variable, key or item does not exist. `default` and `is defined` catch only this error."""


class MissingKeyError(UndefinedError):
    """`container` has no key or index `key`. `path` is the container's source text, if it is a literal path.

    The message is formatted on demand, because guarded lookups fail routinely and must stay cheap.
    """

    def __init__(self, container: Json, key: Json, path: str | None = None) -> None:
        self.container = container
        self.key = key
        self.path = path

    def __str__(self) -> str:
        container = self.container
        key = self.key
        subject = f"`{self.path}`" if self.path else f"the {get_type_name(container)}"
        if isinstance(container, dict):
            return f"{subject} has no key `{key}`; {_describe_keys(container, key)}"
        if isinstance(container, list | str) and type(key) is int:
            return f"{subject} has no index {key}; its length is {len(container)}"
        requested = f"key `{key}`" if isinstance(key, str) else f"index {to_json(key)}"
        if self.path:
            return f"{subject} is {describe_value(container)}, so it has no {requested}"
        return f"{describe_value(container)} has no {requested}"


def _describe_keys(container: dict[str, Json], missing_key: str) -> str:
    if not container:
        return "it is empty"
    suggestion = find_closest_match(missing_key, container) if len(container) < _MAX_SUGGESTION_KEYS else None
    return f"its keys are {format_names(container)}" + (f" (did you mean `{suggestion}`?)" if suggestion else "")


def describe_value(value: Json) -> str:
    """Describe `value` for an error message.

    A string is quoted in full or not at all, because a truncated secret could not be redacted.
    """
    type_name = get_type_name(value)
    if value is None or isinstance(value, bool):
        return to_json(value)
    if isinstance(value, list | dict) or len(str(value)) > _MAX_QUOTED_LENGTH:
        return f"{'an' if type_name[0] in 'aio' else 'a'} {type_name}"
    return f'the string "{value}"' if isinstance(value, str) else f"the number {value}"


def _format_count(count: int) -> str:
    """Format `count`, which an expression can make thousands of digits long."""
    return f"{count:,}" if count <= _MAX_PRINTED_COUNT else f"over {_MAX_PRINTED_COUNT:,}"


def check_text_length(length: int) -> None:
    """Raise `EvaluationError` if a result of `length` characters exceeds `limits.TEXT_LENGTH`."""
    if length > limits.TEXT_LENGTH:
        raise EvaluationError(
            f"a text length of {_format_count(length)} exceeds the limit of {limits.TEXT_LENGTH:,} characters"
        )


def check_array_length(length: int) -> None:
    """Raise `EvaluationError` if a result of `length` items exceeds `limits.LIST_LENGTH`."""
    if length > limits.LIST_LENGTH:
        raise EvaluationError(
            f"an array length of {_format_count(length)} exceeds the limit of {limits.LIST_LENGTH:,} items"
        )


def check_input_size(builtin_name: str, size: int, max_size: int, unit: str = "characters") -> None:
    """Raise `EvaluationError` if `size` exceeds `max_size`.

    This is for a builtin that would take too much time or memory at the general limits.
    """
    if size > max_size:
        raise EvaluationError(f"`{builtin_name}` received {size:,} {unit}, which exceeds the limit of {max_size:,}")


def create_digit_limit_error() -> EvaluationError:
    """Return the error for an integer with more than `limits.INTEGER_DIGITS` digits."""
    return EvaluationError(f"the integer would exceed the limit of {limits.INTEGER_DIGITS:,} digits")


def check_result(value: Json) -> Json:
    """Return `value`, or raise `EvaluationError` if it is a non-finite number or an oversized integer or string."""
    value_type = type(value)
    if value_type is int:
        if abs(value) >= INTEGER_BOUND:
            raise create_digit_limit_error()
    elif value_type is float:
        if not isfinite(value):
            raise EvaluationError(f"the number {value} is not finite, so JSON cannot represent it")
    elif value_type is str:
        check_text_length(len(value))
    return value


def join_within_limit(parts: Iterable[str], separator: str = "") -> str:
    """Return `separator.join(parts)`. Raise `EvaluationError` at the first part that exceeds `limits.TEXT_LENGTH`."""
    collected = []
    length = -len(separator)
    for part in parts:
        length += len(part) + len(separator)
        if length > limits.TEXT_LENGTH:  # tested inline to save a call per part
            check_text_length(length)
        collected.append(part)
    return separator.join(collected)
