"""Linking of `examples`: checking the rows against the step, and binding the tool that ranks them."""

import hashlib
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine.language import nodes
from engine.language.diagnostics import DiagnosticReport, suggest_name
from engine.language.fields import Fields
from engine.language.sources import shorten_path
from engine.language.text import normalize_column_name
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json, to_text
from engine.runtime.example_set import (
    Example,
    ExampleSet,
    list_prompt_inputs,
    normalize_text,
    parse_answer,
    parse_columns,
)
from engine.runtime.program import Program
from engine.runtime.tool import Arguments, Tool, ToolContext
from engine.tools.python import load_python_tool

_RANKING_REFERENCE = "engine.stdlib_tools.examples:rank_examples"
_MAX_ROW_ERRORS = 5
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def link_examples(program: Program, step: nodes.AskStep, tools_directory: Path, report: DiagnosticReport) -> None:
    """Add the `examples` of `step` to `program`, and report missing columns and invalid rows."""
    if not step.examples:
        return
    spec = _match_columns(step.examples, [*program.inputs.properties], step.returns, report)
    if not spec or not _check_columns(step, spec, report):
        return
    input_names = [name for name in list_prompt_inputs(step) if name in program.inputs.properties]
    if spec.input_column not in input_names:
        input_names = []
    inputs_validator = SchemaValidator(program.inputs.schema | {"required": []})
    returns = step.returns.validator if step.returns else None
    examples = []
    errors = []
    for line_number, row in spec.data.rows.items():
        try:
            answer = parse_answer(row, returns, spec.output_column)
            if row.get(spec.input_column) is None or not (text := to_text(row[spec.input_column])).strip():
                raise ValidationError([f"`{spec.input_column}` is empty"])
            inputs = parse_columns(row, program.inputs, input_names)
            inputs = {name: value for name, value in inputs_validator.validate(inputs).items() if name in inputs}
            if spec.data.delimiter == ";":
                _reject_ambiguous_numbers(row, inputs, answer, spec.output_column)
            text = to_text(inputs.get(spec.input_column, text))
            examples.append(Example(text, normalize_text(text), inputs, answer))
        except ValidationError as error:
            errors.append(f"{shorten_path(spec.data.path)}:{line_number}: invalid example: {error}")
    for message in errors[:_MAX_ROW_ERRORS]:
        hint = f"correct or delete the row ({len(errors):,} of {len(spec.data.rows):,} are invalid)"
        report.add_error(spec.data.position, "bad-value", message, hint)
    texts = [example.text for example in examples]
    digest = hashlib.sha256(msgspec.json.encode(texts)).hexdigest()[:16]
    reference = f"{_RANKING_REFERENCE}@{digest}"
    tool = None
    if spec.selection == "nearest":
        program.callees[reference] = tool = _bind_texts(load_python_tool(_RANKING_REFERENCE, tools_directory), texts)
    program.example_sets[spec.position] = ExampleSet(examples, bool(input_names), reference, tool)


def _match_columns(
    spec: nodes.ExampleSpec, input_names: list[str], returns: Fields | None, report: DiagnosticReport
) -> nodes.ExampleSpec | None:
    """Return `spec` with a column such as `Due Date` renamed to the input or field `due_date`.

    Reports an error and returns None if two columns match one name, and neither is equal to it.
    """
    field_names = returns.validator.properties if returns else ()
    names = dict.fromkeys(filter(None, (*input_names, *field_names, spec.input_column, spec.output_column)))
    names_by_key = {normalize_column_name(name): name for name in names}
    columns = dict.fromkeys(column for row in spec.data.rows.values() for column in row)
    names_by_column = {
        column: names_by_key.get(normalize_column_name(column), column) for column in columns if column not in names
    }
    rows = {}
    for line_number, row in spec.data.rows.items():
        columns_by_name = {column: column for column in row if column in names}
        for column in row:
            name = names_by_column.get(column, column)
            if (first_column := columns_by_name.setdefault(name, column)) not in (column, name):
                message = f"both `{first_column}` and `{column}` name the field `{name}`"
                location = f"{shorten_path(spec.data.path)}:{line_number}"
                report.add_error(spec.data.position, "bad-value", f"{location}: {message}", "rename one column")
                return None
        rows[line_number] = {name: row[column] for name, column in columns_by_name.items()}
    return replace(spec, data=replace(spec.data, rows=rows))


def _reject_ambiguous_numbers(row: dict[str, Json], inputs: Arguments, answer: Json, output_column: str | None) -> None:
    """Raise `ValidationError` if a cell such as `1.234` was parsed as a number.

    Spreadsheets delimit with semicolons where the comma is the decimal mark, and there it may mean 1234.
    """
    values = list(inputs.items())
    if isinstance(answer, dict):
        values += [(output_column or name, value) for name, value in answer.items()]
    for column, value in values:
        if type(value) in (int, float) and _AMBIGUOUS_NUMBER.fullmatch(cell := str(row.get(column))):
            integer = cell.replace(".", "")
            raise ValidationError([f"`{column}` is {cell}, which is ambiguous; write {integer} or {cell}0"])


def _check_columns(step: nodes.AskStep, spec: nodes.ExampleSpec, report: DiagnosticReport) -> bool:
    if not (spec.output_column or (step.returns and step.returns.validator.properties)):
        hint = "add `output: COLUMN`, which names the column with the answer"
        report.add_error(spec.position, "missing-key", "`examples` needs `output` in a step without `returns`", hint)
        return False
    columns = dict.fromkeys(name for row in spec.data.rows.values() for name in row)
    answer_columns = step.returns.validator.required if step.returns and not spec.output_column else []
    missing = [
        name for name in (spec.input_column, spec.output_column, *answer_columns) if name and name not in columns
    ]
    for name in missing:
        message = f"{shorten_path(spec.data.path)} has no values in a column `{name}`"
        report.add_error(spec.data.position, "unknown-field", message, suggest_name(name, columns, "columns"))
    return not missing


def _bind_texts(tool: Tool, texts: list[str]) -> Tool:
    """Return `tool` with its parameter `texts` bound, so that no record or cluster message contains them."""

    async def call_with_texts(context: ToolContext, arguments: Arguments) -> Json:
        return await tool.call(context, arguments | {"texts": texts})

    return replace(tool, inputs=SchemaValidator({"type": "object"}), call=call_with_texts)
