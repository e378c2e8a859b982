"""Building example files for a step: from the labels of training rows, or from runs that scored well."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile

import msgspec
from msgspec import Struct

from engine.analysis.scores import get_column_name
from engine.evaluation.dataset import EvalRow
from engine.evaluation.optimization.step_calls import StepCall
from engine.evaluation.suite import ExpressionScorer, Judge
from engine.language import limits, nodes
from engine.language.validation import ValidationError
from engine.language.values import Json, to_text
from engine.runtime.example_set import list_prompt_inputs, parse_answer
from engine.runtime.redaction.redactor import Redactor

_PROMPT_COLUMN = "example_prompt"
_ANSWER_COLUMN = "example_answer"


class ExamplePool(Struct, frozen=True):
    """The JSON Lines `text` of an example file. `columns` are the `input` and `output` keys that read it."""

    origin: str
    text: str
    row_count: int
    columns: dict[str, str]


def build_labelled_pool(
    step: nodes.AskStep, rows: Sequence[EvalRow], scorer: ExpressionScorer | Judge, redactor: Redactor
) -> ExamplePool | None:
    """Return the `rows` that hold an answer for `step`, or None if there are none or its prompt needs other steps."""
    input_names = [name for name in list_prompt_inputs(step) if any(name in row.inputs for row in rows)]
    returns = step.returns.validator if step.returns else None
    field_names = list(returns.properties) if returns else []
    has_field_columns = any(name in row.columns and name not in row.inputs for row in rows for name in field_names)
    output_column = None if has_field_columns else _find_label_column(scorer)
    if not (input_names and (has_field_columns or output_column)):
        return None
    input_column = max(input_names, key=lambda name: sum(len(to_text(row.inputs.get(name, ""))) for row in rows))
    column_names = [*input_names, *([output_column] if output_column else field_names)]
    records = []
    for row in rows:
        record = {name: row.columns[name] for name in column_names if row.columns.get(name) not in (None, "")}
        with suppress(ValidationError):
            parse_answer(record, returns, output_column)
            if to_text(record.get(input_column, "")).strip():
                records.append(record)
    columns = {"input": input_column} | ({"output": output_column} if output_column else {})
    return _create_pool("labelled", redactor.redact(records), columns)


def build_bootstrapped_pool(step: nodes.AskStep, calls: Iterable[StepCall]) -> ExamplePool | None:
    """Return the `calls` of `step` that have an answer, or None if there are none."""
    has_one_field = step.returns is None or len(step.returns.validator.properties) == 1
    records = {
        call.prompt: {
            _PROMPT_COLUMN: call.prompt,
            _ANSWER_COLUMN: next(iter(call.output.values())) if has_one_field else call.output,
        }
        for call in calls
        if call.output and call.prompt.strip()
    }
    return _create_pool("bootstrapped", records.values(), {"input": _PROMPT_COLUMN, "output": _ANSWER_COLUMN})


def _find_label_column(scorer: ExpressionScorer | Judge) -> str | None:
    if isinstance(scorer, ExpressionScorer) and scorer.operands and (tree := scorer.operands[0].tree):
        return get_column_name(tree)
    return None


def _create_pool(origin: str, records: Iterable[Json], columns: dict[str, str]) -> ExamplePool | None:
    """Keep as many `records` as fit in a source file."""
    lines = [msgspec.json.encode(record) + b"\n" for record in records]
    row_count = len(list(takewhile(lambda size: size <= limits.FILE_BYTES, accumulate(map(len, lines)))))
    return ExamplePool(origin, b"".join(lines[:row_count]).decode(), row_count, columns) if row_count else None
