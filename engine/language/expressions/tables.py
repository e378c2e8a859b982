"""The `to_csv` and `from_csv` filters."""

import csv
import io
import re

from engine.language import limits
from engine.language.expressions.errors import EvaluationError, check_input_size, check_text_length, describe_value
from engine.language.text import CSV_DELIMITERS
from engine.language.values import Json, to_text

_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def format_csv_cell(value: Json) -> str | int | float:
    """Return `value` for a spreadsheet. A leading apostrophe prevents text from being evaluated as a formula."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = to_text(value)
    return f"'{text}" if _FORMULA_START.match(text) else text


def format_csv(value: list[Json], columns: list[Json] | None = None, delimiter: str = ",") -> str:
    """Return an array of objects or of arrays as CSV. The header is `columns`, or else the objects' keys."""
    if columns is None and any(type(row) is dict for row in value):
        columns = list({key: None for row in value if type(row) is dict for key in row})
    check_input_size("to_csv", len(value) * len(columns or ()), limits.CSV_CELLS, "cells")
    buffer = io.StringIO()
    # Text is always quoted, or a spreadsheet that expects another delimiter would start a new cell inside it.
    writer = csv.writer(buffer, delimiter=_validate_delimiter(delimiter), quoting=csv.QUOTE_NONNUMERIC)
    for row in value if columns is None else [columns, *value]:
        if type(row) is dict:
            row = [row.get(to_text(column)) for column in columns or ()]
        elif type(row) is not list:
            raise EvaluationError(f"`to_csv` expected each row to be an object or an array, not {describe_value(row)}")
        writer.writerow(map(format_csv_cell, row))
        check_text_length(buffer.tell())
    return buffer.getvalue()


def parse_csv(value: str, delimiter: str | None = None) -> list[Json]:
    """Return the rows of CSV text as objects of strings, keyed by the first row. Blank rows are skipped."""
    check_input_size("from_csv", len(value), limits.LINE_FILTER_LENGTH)
    text = value.removeprefix("\ufeff")
    csv.field_size_limit(limits.INPUT_BYTES)
    delimiter = _detect_delimiter(text) if delimiter is None else _validate_delimiter(delimiter)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows = (cells for cells in reader if any(map(str.strip, cells)))
    objects: list[Json] = []
    try:
        header = [name.strip() for name in next(rows, ())]
        while header and not header[-1]:
            header.pop()
        if len(set(header)) < len(header):
            raise EvaluationError(f"`from_csv` found a duplicate column in the header {describe_value(header)}")
        for cells in rows:
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"the row has {len(cells)} cells and the header {len(header)}")
            objects.append(dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise EvaluationError(f"`from_csv` cannot parse line {reader.line_num}: {error}") from None
    return objects


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that occurs most often outside quotes in the first line that has a value."""
    first_line = re.search(rf"(?m)^[ {CSV_DELIMITERS}]*[^\s{CSV_DELIMITERS}].*", text)
    unquoted = re.sub(r'"[^"]*"', "", first_line[0]) if first_line else ""
    return max(CSV_DELIMITERS, key=unquoted.count)


def _validate_delimiter(delimiter: str) -> str:
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise EvaluationError(f"expected one character for `delimiter`, not {describe_value(delimiter)}")
    return delimiter
