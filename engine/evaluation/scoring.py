"""Turning the values of expressions, Python functions and judges into scores. A failure is a score of 0."""

from engine.evaluation.report import Score
from engine.evaluation.suite import ExpressionScorer
from engine.language.errors import EngineError
from engine.language.validation import ValidationError
from engine.language.values import Json, format_preview, get_type_name, to_text
from engine.runtime.inputs import parse_typed_text
from engine.runtime.tool import Tool, ToolContext

_MAX_MAGNITUDE = 1e100  # so that no sum of squares overflows


def score_expression(scorer: ExpressionScorer, variables: dict[str, Json]) -> Score:
    """Evaluate `scorer`. A failed equality also records its two sides."""
    try:
        if scorer.operands and scorer.untyped_column:
            actual = scorer.operands[1].evaluate(variables)
            variables = {**variables, "row": _match_cell_type(variables["row"], scorer.untyped_column, actual)}
        score = _convert_value(scorer.expression.evaluate(variables))
        if scorer.operands and not score.value:
            expected, actual = (operand.evaluate(variables) for operand in scorer.operands)
            return Score(0.0, expected=expected, actual=actual)
    except EngineError as error:
        return Score(0.0, error=error.message)
    return score


async def score_with_function(tool: Tool, arguments: Json, context: ToolContext) -> Score:
    """Call the Python function `tool` in this process."""
    try:
        return parse_verdict(await tool.call(context, tool.inputs.validate(arguments)))
    except ValidationError as error:
        return Score(0.0, error=f"bad input for `{tool.name}`: {error}")
    except EngineError as error:
        return Score(0.0, error=error.message)


def parse_verdict(output: Json) -> Score:
    """Return the score in a judge's `output`: `{score, reason}`, or a bare boolean or number."""
    if not isinstance(output, dict):
        return _convert_value(output)
    reason = output.get("reason")
    return _convert_value(
        output.get("score", output.get("result", output)), None if reason is None else to_text(reason)
    )


def _match_cell_type(row: dict[str, Json], column: str, actual: Json) -> dict[str, Json]:
    """Return `row` with the text in `column` parsed as the type of `actual`, which it could otherwise never equal."""
    if actual is None or isinstance(actual, str) or not isinstance(cell := row[column], str):
        return row
    type_name = get_type_name(actual)
    return row | {column: parse_typed_text(cell, {"type": "number" if type_name == "integer" else type_name})}


def _convert_value(value: Json, reason: str | None = None) -> Score:
    if isinstance(value, int | float) and abs(value) < _MAX_MAGNITUDE:
        return Score(float(value), reason)
    return Score(0.0, error=f"a score must be a boolean or a finite number, not {format_preview(value)}")
