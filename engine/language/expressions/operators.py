"""Jinja's operators on JSON values, with limit checks."""

import operator
from collections.abc import Callable

from engine.language.expressions.errors import (
    INTEGER_BITS,
    INTEGER_BOUND,
    EvaluationError,
    MissingKeyError,
    check_array_length,
    check_result,
    check_text_length,
    create_digit_limit_error,
    describe_value,
)
from engine.language.expressions.formats import format_percent
from engine.language.values import Json, json_equals, to_json

type BinaryOperator = Callable[[Json, Json], Json]


def to_key(value: Json) -> str:
    """Convert a scalar to an object key, so that `1` is `"1"` in both a literal and a lookup.

    Raise `EvaluationError` for an array or an object.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        raise EvaluationError(f"{describe_value(value)} cannot be a key")
    return to_json(value)


def get_item(container: Json, key: Json, path: str | None = None) -> Json:
    """Return `container[key]`, or raise a `MissingKeyError` that refers to the container as `path`.

    Raise `EvaluationError` if `key` is an array or an object.
    """
    if isinstance(container, dict):
        key = to_key(key)
        if key in container:
            return container[key]
    elif isinstance(container, list | str) and type(key) is int:
        if -len(container) <= key < len(container):
            return container[key]
    elif isinstance(key, list | dict):
        raise EvaluationError(f"{describe_value(key)} cannot be an index")
    raise MissingKeyError(container, key, path)


def get_slice(container: Json, bounds: slice) -> Json:
    """Return a slice of an array or a string. Raise `EvaluationError` for another type or a non-integer bound."""
    if not isinstance(container, list | str):
        raise EvaluationError(f"only an array or a string can be sliced, not {describe_value(container)}")
    for bound in (bounds.start, bounds.stop, bounds.step):
        if bound is not None and type(bound) is not int:
            raise EvaluationError(f"a slice bound must be an integer, not {describe_value(bound)}")
    return container[bounds]


def _create_operand_error(symbol: str, left: Json, right: Json) -> EvaluationError:
    message = f"`{symbol}` does not support {describe_value(left)} and {describe_value(right)}"
    hint = _suggest_operand_fix(symbol, left, right)
    return EvaluationError(f"{message}; {hint}" if hint else message)


def _suggest_operand_fix(symbol: str, left: Json, right: Json) -> str | None:
    if left is None or right is None:
        return "replace null with `| default(...)`"
    if symbol == "+" and isinstance(left, dict) and isinstance(right, dict):
        return "combine objects with `| merge(...)`"
    if symbol == "+" and isinstance(left, list):
        return "to append one item, write `array + [item]`"
    if isinstance(left, str) != isinstance(right, str):
        hint = "convert to a number with `| float`"
        return f"join text with `~`, or {hint}" if symbol == "+" else hint
    return None


def _wrap_arithmetic(symbol: str, function: BinaryOperator) -> BinaryOperator:
    def apply_operator(left: Json, right: Json) -> Json:
        try:
            return check_result(function(left, right))
        except TypeError:
            raise _create_operand_error(symbol, left, right) from None
        except ZeroDivisionError:
            raise EvaluationError("division by zero") from None

    return apply_operator


_add_generic = _wrap_arithmetic("+", operator.add)


def _add_values(left: Json, right: Json) -> Json:
    """Evaluate `+`, with fast paths for integers and arrays, because loops mostly count and append."""
    if (operand_type := type(left)) is type(right):
        if operand_type is int and abs(total := left + right) < INTEGER_BOUND:
            return total
        if operand_type is list:
            check_array_length(len(left) + len(right))
            return left + right
    return _add_generic(left, right)


def _multiply_values(left: Json, right: Json) -> Json:
    sequence, repeat_count = (right, left) if isinstance(left, int) else (left, right)
    if isinstance(sequence, str) and isinstance(repeat_count, int):
        check_text_length(len(sequence) * repeat_count)
    elif isinstance(sequence, list) and isinstance(repeat_count, int) and sequence:
        check_array_length(len(sequence) * repeat_count)
        check_text_length(len(to_json(sequence)) * repeat_count)  # the copies share memory only until serialized
    return left * right


def _apply_modulo(left: Json, right: Json) -> Json:
    return format_percent(left, [right]) if isinstance(left, str) else left % right


def _raise_to_power(base: Json, exponent: Json) -> Json:
    if (
        isinstance(base, int)
        and isinstance(exponent, int)
        and base
        and (base.bit_length() - 1) * exponent > INTEGER_BITS
    ):
        raise create_digit_limit_error()
    result = base**exponent
    if isinstance(result, complex):
        raise EvaluationError(f"a negative base has no fractional power, and the exponent is {exponent}")
    return result


def _wrap_comparison(symbol: str, function: BinaryOperator) -> BinaryOperator:
    def compare_values(left: Json, right: Json) -> Json:
        try:
            return function(left, right)
        except TypeError:
            raise _create_operand_error(symbol, left, right) from None

    return compare_values


def is_in(item: Json, container: Json) -> bool:
    """Evaluate `item in container` with JSON equality. Raise `EvaluationError` for unsupported types."""
    if isinstance(container, list):
        return item in container and (type(item) is str or any(json_equals(item, element) for element in container))
    if isinstance(container, dict):
        return to_key(item) in container
    if isinstance(container, str) and isinstance(item, str):
        return item in container
    raise EvaluationError(f"`in` cannot search for {describe_value(item)} in {describe_value(container)}")


def apply_sign(symbol: str, value: Json) -> Json:
    """Evaluate unary `-` or `+`. Raise `EvaluationError` if `value` is not a number."""
    if not isinstance(value, int | float):
        raise EvaluationError(f"`{symbol}` does not support {describe_value(value)}")
    return -value if symbol == "-" else +value


ARITHMETIC: dict[str, BinaryOperator] = {
    "+": _add_values,
    "-": _wrap_arithmetic("-", operator.sub),
    "*": _wrap_arithmetic("*", _multiply_values),
    "/": _wrap_arithmetic("/", operator.truediv),
    "//": _wrap_arithmetic("//", operator.floordiv),
    "%": _wrap_arithmetic("%", _apply_modulo),
    "**": _wrap_arithmetic("**", _raise_to_power),
}

# Keyed by the operator names in Jinja's syntax tree.
COMPARISONS: dict[str, BinaryOperator] = {
    "eq": json_equals,
    "ne": lambda left, right: not json_equals(left, right),
    "lt": _wrap_comparison("<", operator.lt),
    "lteq": _wrap_comparison("<=", operator.le),
    "gt": _wrap_comparison(">", operator.gt),
    "gteq": _wrap_comparison(">=", operator.ge),
    "in": is_in,
    "notin": lambda item, container: not is_in(item, container),
}
