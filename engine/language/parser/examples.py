"""Parsing of `examples`. The data file is a source of the machine, so a run's snapshot includes it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import msgspec

from engine.language import limits, nodes
from engine.language.errors import UsageError
from engine.language.parser.entries import ParserTable, YamlEntry
from engine.language.sources import shorten_path
from engine.language.text import CSV_DELIMITERS, normalize_column_name
from engine.language.values import Json, get_type_name

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_FIELD_NAMES = frozendict(input="input_column", output="output_column", select="selection")

type _NumberedRows = Iterator[tuple[int, dict[str, Json]]]


def parse_examples(entry: YamlEntry) -> nodes.ExampleSpec:
    """Parse `examples`, and read its data file."""
    values = entry.parse_record(EXAMPLE_KEYS, required=["data", "input"])
    values["data"] = _parse_data(values["data"], values["input"])
    return nodes.ExampleSpec(position=entry.position, **{_FIELD_NAMES.get(key, key): values[key] for key in values})


def _parse_data(entry: YamlEntry, input_column: str) -> nodes.ExampleFile:
    path = entry.file.resolve_path(entry.parse_literal())
    name = shorten_path(path)
    try:
        rows, delimiter = _read_rows(path, name, entry, input_column)
        if not rows:
            raise UsageError(f"{name} has no rows")
    except UsageError as error:
        hint = "`data` is a UTF-8 CSV or JSON Lines file, and its path is relative to this file"
        raise entry.report_value_error("unreadable", error.message, hint) from None
    return nodes.ExampleFile(path, entry.node.position, rows, delimiter)


def _read_rows(
    path: Path, name: str, entry: YamlEntry, input_column: str
) -> tuple[dict[int, dict[str, Json]], str | None]:
    """Return the rows by line number, and the delimiter if the file is a table."""
    suffix = path.suffix.lower()
    if suffix not in (suffixes := (*_TABLE_SUFFIXES, *_JSON_LINES_SUFFIXES)):
        raise UsageError(f"the name of {name} must end in one of {', '.join(suffixes)}")
    text = entry.file.sources.read_source(path)
    if suffix in _JSON_LINES_SUFFIXES:
        return dict(_iter_json_rows(name, text)), None
    text = _blank_title(text, input_column)
    delimiter = max(CSV_DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    return dict(_iter_table_rows(name, text, delimiter)), delimiter


def _blank_title(text: str, input_column: str) -> str:
    """Return `text` with empty lines above its header: the first line with `input_column` and another column."""
    lines = text.split("\n", limits.HEADER_LINE)
    for index, line in enumerate(lines[: limits.HEADER_LINE]):
        keys = [normalize_column_name(cell) for cell in re.split(f"[{CSV_DELIMITERS}]", line) if cell.strip(' "\r')]
        if len(keys) > 1 and normalize_column_name(input_column) in keys:
            return "\n" * index + "\n".join(lines[index:])
    return text


def _iter_table_rows(name: str, text: str, delimiter: str) -> _NumberedRows:
    csv.field_size_limit(limits.INPUT_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    line_number = 1
    try:
        for cells in reader:
            if header and any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"the row has {len(cells)} cells and the header {len(header)}")
            if header and any(map(str.strip, cells)):
                yield line_number, {key: cell for key, cell in zip(header, map(str.strip, cells), strict=False) if cell}
            elif any(map(str.strip, cells)):
                header = [cell.strip() for cell in cells]
                if len(column_names := list(filter(None, header))) > len(set(column_names)):
                    raise csv.Error("the header has two columns with the same name")
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{name}:{line_number}: invalid CSV: {error}") from None


def _iter_json_rows(name: str, text: str) -> _NumberedRows:
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"{name}:{line_number}: cannot parse the row as JSON: {error}") from None
        if not isinstance(row, dict):
            raise UsageError(f"{name}:{line_number}: a row must be an object, not {get_type_name(row)}")
        yield line_number, row


EXAMPLE_KEYS: ParserTable = {
    "data": lambda entry: entry,  # parsed last, because `input` identifies the header
    "input": YamlEntry.parse_literal,
    "output": YamlEntry.parse_literal,
    "count": YamlEntry.parse_integer,
    "select": lambda entry: entry.parse_choice(get_args(nodes.ExampleSelection)),
}
