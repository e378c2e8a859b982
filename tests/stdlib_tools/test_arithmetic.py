import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.language.errors import EngineError
from engine.stdlib_tools.arithmetic import calculate


@pytest.mark.parametrize(
    ("expression", "result"),
    [(" -(1 + 2)\n* 3", -9), ("10**30 / 5", 2 * 10**29), ("7 / 2", 3.5), ("7 // 2 % 2", 1), ("2 ** -1", 0.5)],
)
def test_calculate_returns_expected_value_and_type(harness, expression, result):
    actual = harness.call_tool(calculate, expression=expression)["result"]
    assert (actual, type(actual)) == (result, type(result))


@pytest.mark.parametrize(
    ("message", "expressions"),
    [
        ("not arithmetic", ["", "e", "2 ^ 3", "1,000", "True", "'a' * 3", "abs(1)", "1j", "...", "(1)(2)", "1 .e"]),
        ("too large", ["9**9**9", "10**3999 * 10", "1e999", "1e308 * 10", "2.0 ** 5000", "10**3000 / 3"]),
        ("division by zero", ["1 / 0", "1 % 0", "0 ** -1"]),
        ("not a real number", ["(-1) ** 0.5"]),
        ("too many parts", ["-" * 9000 + "1"]),
        ("past the limit", ["1+" * 6000 + "1"]),
    ],
)
def test_invalid_expression_is_rejected(harness, message, expressions):
    for expression in expressions:
        assert message in harness.assert_error(calculate, expression=expression).message


@given(st.lists(st.sampled_from(["9", "0", "1e9", ".5", "-", "+", "*", "**", "/", "%", "(", ")"]), max_size=9))
def test_any_expression_returns_a_number_or_a_tool_error(harness, tokens):
    try:
        assert type(harness.call_tool(calculate, expression="".join(tokens))["result"]) in (int, float)
    except EngineError as error:
        assert error.kind == "tool"


def test_long_sum_does_not_exceed_recursion_limit(harness):
    assert harness.call_tool(calculate, expression="+".join(["12"] * 2000)) == {"result": 24_000}
