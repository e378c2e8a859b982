"""Reading an eval's data file."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine.analysis.scores import list_referenced_columns
from engine.batch.cell_parser import CellParser
from engine.batch.reader import DataReader
from engine.batch.rows import ColumnMatcher, DataRow, InvalidRowError
from engine.execution.stored_run import RecordedRun
from engine.language.errors import UsageError
from engine.language.nodes import EvalSpec
from engine.language.sources import shorten_path
from engine.language.validation import Schema
from engine.language.values import Json, format_preview, get_type_name, is_too_deep
from engine.ledger.records import compute_digest, encode_json
from engine.runtime.program import Program

_KEY_LENGTH = 16


class EvalRow(Struct, frozen=True):
    """One row of a data set, valid or not."""

    line: int
    key: str  # of its inputs and of how many earlier rows have the same ones
    inputs: dict[str, Json]
    columns: dict[str, Json]  # the variable `row`
    error: str | None = None

    @property
    def digest(self) -> str:
        return hash_value(sorted(item for item in self.columns.items() if item[1] is not None))


class Dataset:
    """The data file of `spec`, for the machine of `program`."""

    def __init__(self, spec: EvalSpec, program: Program) -> None:
        self._spec = spec
        self._program = program
        self._column_matcher = ColumnMatcher(list_referenced_columns(spec))
        path = Path(shorten_path(spec.data.value))
        self._reader = DataReader(path, spec.encoding, spec.decimal_mark, spec.sheet_name, keep_columns=True)

    def read_columns(self) -> tuple[list[str], bool]:
        """Return the names of the columns, and whether their cells are text. Raises `UsageError` for a bad file."""
        names: dict[str, None] = {}
        for row in self._iter_data_rows(()):
            names |= dict.fromkeys([*row.columns, *row.inputs])
            if self._reader.delimiter and row.columns:  # every row of a table has all its columns
                break
        return list(names), self._reader.delimiter is not None

    def read_rows(
        self, column_schemas: Mapping[str, Schema], provided_inputs: Collection[str] = (), limit: int | None = None
    ) -> list[EvalRow]:
        """Return the first `limit` rows, with a table's cells parsed as `column_schemas` says.

        Raises `UsageError` if there is no row, or no column for a required input other than `provided_inputs`.
        """
        inputs = self._program.machine.inputs
        provided = {*provided_inputs, *self._spec.inputs, *inputs.env}
        required_columns = [name for name in inputs.validator.required if name not in provided]
        data_rows = list(islice(self._iter_data_rows(required_columns), limit))
        if not data_rows:
            raise UsageError(f"{self._reader} has no rows")
        occurrences: Counter[str] = Counter()
        rows = []
        for row in data_rows:
            columns = row.columns | row.inputs
            error = row.error
            try:
                if not error:
                    columns |= self._parse_cells(row, column_schemas)
                if is_too_deep(columns):
                    raise InvalidRowError("the row is nested too deeply")
            except InvalidRowError as invalid:
                error = str(invalid)
            inputs_hash = hash_value([] if error else sorted(row.inputs.items()))
            occurrences[inputs_hash] += 1
            key = f"{inputs_hash}.{occurrences[inputs_hash]}"
            rows.append(EvalRow(row.line, key, {}, {}, error) if error else EvalRow(row.line, key, row.inputs, columns))
        return rows

    def _iter_data_rows(self, required_columns: Collection[str]) -> Iterator[DataRow]:
        """Yield the rows, with each column also under the spelling that a score uses, as `level` for `Level`."""
        for row in self._reader.read_rows(self._program.inputs, required_columns):
            aliases = {self._column_matcher.find_input(name) or name: cell for name, cell in row.columns.items()}
            yield replace(row, columns=aliases | row.columns)

    def _parse_cells(self, row: DataRow, schemas: Mapping[str, Schema]) -> dict[str, Json]:
        """Return the values of the columns in `schemas`. A blank or missing one is null, unless it is text."""
        values = dict.fromkeys(name for name in schemas if name not in row.inputs)
        delimiter = self._reader.delimiter
        for name in values.keys() & row.columns.keys():
            cell = row.columns[name]
            if delimiter is None or not schemas[name]:
                values[name] = cell
            elif cell.strip():
                values[name] = CellParser(delimiter, self._spec.decimal_mark).parse_cell(name, cell, schemas[name])
                _validate_cell(name, values[name], schemas[name])
        return values


def build_row_from_run(run: RecordedRun) -> dict[str, Json]:
    """Return the inputs of `run`, and the fields of its output as labels, if it is done.

    Inputs that came from the environment are omitted. A field that is named like an input gets the prefix `expected_`.
    """
    program = run.snapshot_program.program
    environment = run.history.tokenized_inputs.value["environment"]
    from_environment = {name for name, variable in program.machine.inputs.env.items() if variable in environment}
    row = {name: value for name, value in run.inputs.items() if name not in from_environment}
    if (end_record := run.history.end_record) and end_record.status == "done":
        labels = end_record.output if isinstance(end_record.output, dict) else {"output": end_record.output}
        matcher = ColumnMatcher(program.inputs.properties)
        row |= {f"expected_{name}" if matcher.find_input(name) else name: value for name, value in labels.items()}
    return row


def _validate_cell(name: str, value: Json, schema: Schema) -> None:
    if get_type_name(value) == "string" and schema["type"] != "string":
        raise InvalidRowError(f"`{name}` is {format_preview(value)}, but a score needs the type {schema['type']}")


def hash_value(value: object) -> str:
    """Return a short hexadecimal hash of a JSON-serializable `value`."""
    return compute_digest(encode_json(value)).hex()[:_KEY_LENGTH]
