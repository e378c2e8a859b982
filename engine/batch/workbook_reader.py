"""Reading one sheet of an Excel or OpenDocument workbook."""

import zipfile
from collections.abc import Collection, Iterator, Sequence
from datetime import date, time
from itertools import islice
from pathlib import Path

lazy import python_calamine

from engine.batch.cell_parser import CellParser
from engine.batch.rows import ColumnMatcher, DataRow, InvalidRowError
from engine.batch.table import TableHeader, select_header
from engine.language import limits
from engine.language.diagnostics import format_names, suggest_name
from engine.language.errors import UsageError
from engine.language.validation import SchemaValidator, get_schema_types
from engine.language.values import Json, to_text

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_UNPACKED_BYTES = 1024 * limits.MIB
_MAX_EXACT_NUMBER = 1e15  # spreadsheets keep 15 significant digits

type _Sheet = python_calamine.CalamineSheet


class WorkbookReader:
    """Selects a workbook's sheet and header. Iterating yields the sheet's rows."""

    def __init__(
        self,
        path: Path,
        sheet_name: str | None,
        inputs: SchemaValidator,
        required_columns: Collection[str],
        decimal_mark: str | None,
        keep_columns: bool = False,
    ) -> None:
        """Without `sheet_name`, read the one visible sheet whose header names the most inputs.

        Raises `UsageError` if the file is unreadable, several sheets qualify, or a required column is missing.
        """
        self._inputs = inputs
        self._keep_columns = keep_columns
        self._cell_parser = CellParser(",", decimal_mark)
        matcher = ColumnMatcher(inputs.properties)
        tables = [(sheet, _find_header(sheet, matcher)) for sheet in _read_sheets(path, sheet_name)]
        if not tables:
            raise UsageError(f"{path} is empty")
        best_count = max(header.matched_input_count for _, header in tables)
        tables = [table for table in tables if table[1].matched_input_count == best_count]
        if len(tables) > 1 and best_count:
            names = format_names(sheet.name for sheet, _ in tables)
            raise UsageError(f"{path}: the sheets {names} all have the inputs' columns; select one with --sheet")
        self._sheet, self._header = tables[0]
        self._column_indexes = self._header.locate_columns(str(path), inputs, required_columns)
        self.ignored_columns = self._header.list_ignored_columns(matcher)

    def __iter__(self) -> Iterator[DataRow]:
        for row_number, cells in islice(_enumerate_rows(self._sheet), self._header.last_line, None):
            try:
                if not all(map(_is_blank, cells)):
                    columns = self._header.label_cells(map(_format_cell, cells)) if self._keep_columns else {}
                    yield DataRow(row_number, self._parse_row(cells), columns=columns)
            except InvalidRowError as error:
                yield DataRow(row_number, error=str(error))

    def _parse_row(self, cells: Sequence[object]) -> dict[str, Json]:
        return {
            name: self._parse_cell(name, cells[index])
            for name, index in self._column_indexes.items()
            if not _is_blank(cells[index])
        }

    def _parse_cell(self, name: str, cell: object) -> Json:
        schema = self._inputs.properties[name]
        types = get_schema_types(schema)
        if isinstance(cell, python_calamine.CellError):
            raise InvalidRowError(f"`{name}` is the spreadsheet error {cell.value}")
        if isinstance(cell, float) and abs(cell) >= _MAX_EXACT_NUMBER and "number" not in types:
            raise InvalidRowError(f"`{name}` is {cell:.15g}, which a spreadsheet has rounded; store it as text")
        if isinstance(cell, float) and not cell.is_integer() and "number" in types:
            return cell  # as text, 1.234 would depend on the decimal mark
        return self._cell_parser.parse_cell(name, _format_cell(cell), schema)


def _read_sheets(path: Path, sheet_name: str | None) -> list[_Sheet]:
    """Return the sheet `sheet_name`, or else every visible worksheet that is not empty."""
    try:
        _check_unpacked_size(path)
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.typ == python_calamine.SheetTypeEnum.WorkSheet
                and metadata.visible == python_calamine.SheetVisibleEnum.Visible
            ]
            if sheet_name is not None:
                if sheet_name not in workbook.sheet_names:
                    hint = suggest_name(sheet_name, workbook.sheet_names, "sheets")
                    raise UsageError(f"{path} has no sheet `{sheet_name}`: {hint}")
                names = [sheet_name]
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except (OSError, zipfile.BadZipFile, python_calamine.CalamineError) as error:
        raise UsageError(f"cannot read {path} as a workbook: {getattr(error, 'strerror', None) or error}") from None
    return [sheet for sheet in sheets if sheet.height]


def _check_unpacked_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _MAX_UNPACKED_BYTES:
            limit = _MAX_UNPACKED_BYTES // limits.MIB
            raise UsageError(
                f"{path} unpacks to {size // limits.MIB:,} MiB, over the limit of {limit:,}; save it as CSV"
            )


def _enumerate_rows(sheet: _Sheet) -> Iterator[tuple[int, Sequence[object]]]:
    return enumerate(sheet.iter_rows(preserve_errors=True), 1)


def _find_header(sheet: _Sheet, matcher: ColumnMatcher) -> TableHeader:
    candidates = [
        TableHeader.from_cells(list(map(_format_cell, cells)), row_number, matcher)
        for row_number, cells in islice(_enumerate_rows(sheet), limits.HEADER_LINE)
        if not all(map(_is_blank, cells))
    ]
    return select_header(candidates)


def _is_blank(cell: object) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _format_cell(cell: object) -> str:
    """Return `cell` as a CSV export would hold it, with dates and times in ISO 8601."""
    match cell:
        case date() | time():
            return cell.isoformat()
        case bool():
            return to_text(cell)
        case float():
            return f"{cell:.15g}" if not cell.is_integer() else str(int(cell))
    return str(cell)
