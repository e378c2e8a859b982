"""The header of a CSV file or a worksheet: finding it below any title, and mapping its columns to inputs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest

from msgspec import Struct

from engine.batch.rows import ColumnMatcher, InvalidRowError
from engine.language.diagnostics import format_names
from engine.language.errors import UsageError
from engine.language.validation import SchemaValidator
from engine.language.values import Json, format_preview


class TableHeader(Struct, frozen=True):
    """A row that may be the header."""

    cells: list[str]
    last_line: int
    matched_input_count: int
    delimiter: str = ","

    @classmethod
    def from_cells(cls, cells: list[str], last_line: int, matcher: ColumnMatcher, delimiter: str = ",") -> TableHeader:
        return cls(cells, last_line, len({*map(matcher.find_input, cells)} - {None}), delimiter)

    @property
    def nonempty_cell_count(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def list_ignored_columns(self, matcher: ColumnMatcher) -> list[str]:
        """Return the columns that name no input."""
        return [cell.strip() for cell in self.cells if cell.strip() and not matcher.find_input(cell)]

    def label_cells(self, cells: Iterable[str]) -> dict[str, Json]:
        """Return the text of each named column. Raises `UsageError` if two have the same name."""
        pairs = [(name.strip(), cell) for name, cell in zip_longest(self.cells, cells, fillvalue="") if name.strip()]
        if len(columns := dict(pairs)) < len(pairs):
            [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
            raise UsageError(f"the header has two columns called `{name}`; rename one")
        return columns

    def locate_columns(self, file_name: str, inputs: SchemaValidator, required: Collection[str]) -> dict[str, int]:
        """Return each input's column index. Raises `UsageError` for a missing or duplicate column."""
        try:
            indexes = ColumnMatcher(inputs.properties).locate_inputs(self.cells)
        except InvalidRowError as error:
            raise UsageError(f"{file_name}:{self.last_line}: {error}") from None
        if missing := [
            name for name in (required if required or indexes else inputs.properties) if name not in indexes
        ]:
            raise UsageError(
                f"{file_name}:{self.last_line}: there is no column for {format_names(missing)} in the header "
                f"{format_preview(self.cells, 200)}; add one, or set a value for all rows with --input"
            )
        return indexes


def select_header(candidates: Sequence[TableHeader]) -> TableHeader:
    """Return the first of the `candidates` that name the most inputs."""
    best = max(
        candidates,
        key=lambda header: (header.matched_input_count, -header.last_line, len(header.cells)),
        default=TableHeader([], 1, 0),
    )
    if best.nonempty_cell_count > 1:
        return best
    # A title can equal an input's name. The next line then names as many inputs, among other columns.
    next_line = min((header.last_line for header in candidates if header.last_line > best.last_line), default=0)
    for header in candidates:
        matches_as_many = header.matched_input_count == best.matched_input_count > 0
        if header.last_line == next_line and matches_as_many and header.nonempty_cell_count > 1:
            return header
    return best
