"""Checking a run's result against `expect`, `expect_error` and `assert`."""

from collections.abc import Callable, Iterator
from difflib import unified_diff
from itertools import islice

from jinja2.nodes import Compare, Const

from engine.language import nodes
from engine.language.diagnostics import suggest_name
from engine.language.errors import EngineError
from engine.language.expressions import Expression, Variables
from engine.language.values import Json, format_preview, json_equals, to_json
from engine.testing.errors import TestFailureError
from engine.testing.harness import HarnessResult

_MAX_DIFF_LINES = 60


def check_expectations(
    case: nodes.TestCase, result: HarnessResult, calls: Json, read_files: Callable[[], Json]
) -> Iterator[TestFailureError]:
    """Yield a failure for each expectation of `case` that `result` does not meet.

    `calls` and the return value of `read_files` are the variables `calls` and `files` of `assert` expressions.
    """
    if result.error and not case.expect_error:
        yield TestFailureError(result.error.position or case.position, f"the run failed unexpectedly: {result.error}")
        return
    if case.expect_error:
        yield from _check_error(case.expect_error, result)
    if case.expect:
        yield from _check_output(case, case.expect, result.output)
    if case.assertions:
        variables = {"input": result.inputs, "output": result.output, "calls": calls, "files": read_files()}
        for assertion in case.assertions:
            yield from _check_assertion(assertion, variables)


def format_diff(expected: Json, actual: Json, labels: tuple[str, str] = ("expected", "actual")) -> str:
    """Return a truncated unified diff: of the raw lines for multiline strings, and otherwise of indented JSON."""
    sides = [_split_lines(value) for value in (expected, actual)]
    if type(expected) is not type(actual) or sides[0] == sides[1] or max(map(len, sides)) == 1:
        sides = [to_json(value, 2).split("\n") for value in (expected, actual)]
    lines = unified_diff(sides[0], sides[1], fromfile=labels[0], tofile=labels[1], lineterm="")
    return "\n".join(islice((line for line in lines if not line.startswith("@@")), _MAX_DIFF_LINES))


def _split_lines(value: Json) -> list[str]:
    return (value if isinstance(value, str) else to_json(value, 2)).split("\n")


def _check_output(case: nodes.TestCase, expect: nodes.Located[Json], output: Json) -> Iterator[TestFailureError]:
    if not (isinstance(expect.value, dict) and isinstance(output, dict)):
        if not json_equals(expect.value, output):
            yield TestFailureError(expect.position, "the result differs", format_diff(expect.value, output))
        return
    for name, expected in expect.value.items():
        position = case.expect_positions.get(name, expect.position)
        if name not in output:
            yield TestFailureError(position, f"the result has no `{name}`: {suggest_name(name, output, 'fields')}")
        elif not json_equals(expected, output[name]):
            yield TestFailureError(position, f"`{name}` differs", format_diff(expected, output[name]))


def _check_error(expect_error: nodes.Located[dict[str, str]], result: HarnessResult) -> Iterator[TestFailureError]:
    error = result.error
    if error is None:
        message = f"expected an error, but the run returned {format_preview(result.output, 300)}"
        yield TestFailureError(expect_error.position, message)
        return
    expected = expect_error.value
    matches = {
        "kind": error.kind == expected.get("kind"),
        "step": f"{error.step}.".startswith(f"{expected.get('step')}."),  # `outer` also matches `outer.inner`
        "message": expected.get("message", "") in error.message,
    }
    if not all(matches[key] for key in expected):
        actual = {key: error.to_json()[key] for key in expected}
        message = f"the error does not match `expect_error`: {error}"
        yield TestFailureError(expect_error.position, message, format_diff(expected, actual))


def _check_assertion(assertion: Expression, variables: Variables) -> Iterator[TestFailureError]:
    try:
        if not assertion.evaluate(variables):
            operands = _evaluate_operands(assertion, variables)
            detail = "\n".join(f"{side} side: {format_preview(value, 600)}" for side, value in operands)
            yield TestFailureError(assertion.position, f"`{assertion.source}` is false", detail)
    except EngineError as error:
        yield TestFailureError(assertion.position, error.message)


def _evaluate_operands(assertion: Expression, variables: Variables) -> Iterator[tuple[str, Json]]:
    """Yield the side and value of each non-constant operand, if `assertion` is a comparison."""
    if isinstance(tree := assertion.tree, Compare):
        for side, operand in (("left", tree.expr), ("right", tree.ops[0].expr)):
            if not isinstance(operand, Const):
                yield side, Expression(assertion.source, assertion.position, operand).evaluate(variables)
