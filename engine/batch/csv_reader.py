"""Reading CSV as spreadsheets save it: with any delimiter, blank rows, and a title above the header."""

import csv
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from engine.batch.cell_parser import CellParser
from engine.batch.rows import ColumnMatcher, DataRow, InvalidRowError
from engine.batch.table import TableHeader, select_header
from engine.language import limits
from engine.language.errors import UsageError
from engine.language.text import CSV_DELIMITERS
from engine.language.validation import SchemaValidator
from engine.language.values import Json, format_preview

_NO_DELIMITER = "\x1f"  # in a file with one column, a comma is text


class CsvReader:
    """Detects a table's header and delimiter. Iterating yields its rows."""

    def __init__(
        self,
        file_name: str,
        lines: Iterator[str],
        inputs: SchemaValidator,
        required_columns: Collection[str],
        decimal_mark: str | None,
        keep_columns: bool = False,
    ) -> None:
        """Raises `UsageError` if one of `required_columns` is missing, or two columns name one input."""
        csv.field_size_limit(limits.INPUT_BYTES)
        self._file_name = file_name
        self._inputs = inputs
        self._keep_columns = keep_columns
        leading_lines = list(islice(lines, limits.HEADER_LINE))
        matcher = ColumnMatcher(inputs.properties)
        self._header = header = select_header(list(_iter_header_candidates(leading_lines, matcher)))
        self._lines = chain(leading_lines[header.last_line :], lines)
        self._cell_parser = CellParser(header.delimiter, decimal_mark)
        self.delimiter = header.delimiter
        self._column_indexes = header.locate_columns(file_name, inputs, required_columns)
        self.ignored_columns = header.list_ignored_columns(matcher)

    def __iter__(self) -> Iterator[DataRow]:
        header = self._header
        has_delimiter = len(header.cells) > 1
        is_padded = has_delimiter and all(cell.startswith(" ") for cell in header.cells[1:])  # typed as `a, b`
        delimiter = header.delimiter if has_delimiter else _NO_DELIMITER
        reader = csv.reader(self._lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
        while True:
            line_number = header.last_line + reader.line_num + 1
            try:
                if (cells := next(reader, None)) is None:
                    return
                if any(map(str.strip, cells)):
                    columns = header.label_cells(cells) if self._keep_columns else {}
                    yield DataRow(line_number, self._parse_row(cells), columns=columns)
            except InvalidRowError as error:
                yield DataRow(line_number, error=str(error))
            except csv.Error:
                message = 'a quoted cell does not end at its closing quote; inside one, write " as ""'
                if header.last_line + reader.line_num > line_number:  # the start of the next row is now unknown
                    raise UsageError(f"{self._file_name}:{line_number}: {message}") from None
                yield DataRow(line_number, error=message)

    def _parse_row(self, cells: list[str]) -> dict[str, Json]:
        column_count = len(self._header.cells)
        if any(map(str.strip, cells[column_count:])):
            hint = f"put a cell that holds {format_preview(self._header.delimiter)} in double quotes"
            raise InvalidRowError(f"the row has {len(cells)} cells and the header {column_count}; {hint}")
        return {
            name: self._cell_parser.parse_cell(name, cells[index], self._inputs.properties[name])
            for name, index in self._column_indexes.items()
            if index < len(cells) and cells[index].strip()
        }


def _iter_header_candidates(lines: Sequence[str], matcher: ColumnMatcher) -> Iterator[TableHeader]:
    for delimiter in CSV_DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter)
        with suppress(csv.Error):
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield TableHeader.from_cells(cells, reader.line_num, matcher, delimiter)
