"""The table of tests, which follow `is`, keyed by the names that machine authors write."""

from collections.abc import Callable

from engine.language.expressions.builtins import AsString, build_table
from engine.language.expressions.operators import ARITHMETIC, COMPARISONS, is_in
from engine.language.values import Json


def _create_type_test(*types: type) -> Callable[[Json], bool]:
    def has_type(value: Json) -> bool:
        return type(value) in types

    return has_type


def _create_constant_test(constant: bool | None) -> Callable[[Json], bool]:
    def is_constant(value: Json) -> bool:
        return value is constant

    return is_constant


def _create_comparison_test(operator_name: str) -> Callable[[Json, Json], Json]:
    comparison = COMPARISONS[operator_name]

    def compare_values(value: Json, other: Json) -> Json:
        return comparison(value, other)

    return compare_values


def _is_defined(value: Json) -> bool:
    """Return True: for an undefined operand, the caller uses `UNDEFINED_RESULTS` instead."""
    return True


def _is_undefined(value: Json) -> bool:
    return False


def _is_divisible_by(value: float, num: float) -> bool:
    return bool(ARITHMETIC["%"](value, num) == 0)


def _is_even(value: float) -> bool:
    return value % 2 == 0


def _is_odd(value: float) -> bool:
    return value % 2 == 1


def _is_lowercase(value: AsString) -> bool:
    return value.islower()


def _is_uppercase(value: AsString) -> bool:
    return value.isupper()


def _is_member(value: Json, seq: Json) -> bool:
    return is_in(value, seq)


# The results of these tests for an undefined operand. Any other test propagates the `UndefinedError`.
UNDEFINED_RESULTS = frozendict(defined=False, undefined=True)

TESTS = build_table(
    {
        "defined": _is_defined,
        "undefined": _is_undefined,
        "none null": _create_constant_test(None),
        "true": _create_constant_test(True),
        "false": _create_constant_test(False),
        "boolean": _create_type_test(bool),
        "integer": _create_type_test(int),
        "float": _create_type_test(float),
        "number": _create_type_test(int, float),
        "string": _create_type_test(str),
        "array": _create_type_test(list),
        "mapping object": _create_type_test(dict),
        "sequence iterable": _create_type_test(list, str, dict),
        "divisibleby": _is_divisible_by,
        "even": _is_even,
        "odd": _is_odd,
        "lower": _is_lowercase,
        "upper": _is_uppercase,
        "in": _is_member,
        "== eq equalto sameas": _create_comparison_test("eq"),
        "!= ne": _create_comparison_test("ne"),
        "< lt lessthan": _create_comparison_test("lt"),
        "<= le": _create_comparison_test("lteq"),
        "> gt greaterthan": _create_comparison_test("gt"),
        ">= ge": _create_comparison_test("gteq"),
    }
)
