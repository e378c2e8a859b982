"""The rows of a data file, and the matching of column names to a machine's inputs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct, field

from engine.execution.options import RunOptions
from engine.language.errors import BaseError
from engine.language.text import normalize_column_name
from engine.language.validation import SchemaValidator
from engine.language.values import Json


class DataRow(Struct, frozen=True):
    """One row's inputs, or the reason that it is invalid."""

    line: int  # of the row's start
    inputs: dict[str, Json] = field(default_factory=dict)
    error: str | None = None
    columns: dict[str, Json] = field(default_factory=dict)  # all of them, if the reader keeps them; a table's are text
    options: RunOptions = field(default_factory=RunOptions)  # for this row's run only


class RowSource(Protocol):
    """The rows of a batch. Its `str` names it in messages."""

    @property
    def path(self) -> Path: ...

    def read_rows(self, inputs: SchemaValidator, required_columns: Collection[str]) -> Iterator[DataRow]:
        """Yield each row, valid or not. Raises `UsageError` for an error that is not confined to one row."""
        ...


class InvalidRowError(BaseError):
    """An error that fails only its own row."""


class ColumnMatcher:
    """Matches `Ticket ID`, `ticketId` and `ticket-id` to the input `ticket_id`."""

    def __init__(self, input_names: Iterable[str]) -> None:
        self._input_names = set(input_names)
        self._by_normalized_name = {normalize_column_name(name): name for name in sorted(self._input_names)}

    def find_input(self, column: str) -> str | None:
        """Return the input that `column` names, if any."""
        return column if column in self._input_names else self._by_normalized_name.get(normalize_column_name(column))

    def locate_inputs(self, columns: Sequence[str]) -> dict[str, int]:
        """Return each input's index in `columns`. Raises `InvalidRowError` if two columns name one input."""
        indexes: dict[str, int] = {}
        for index, column in enumerate(columns):
            if (name := self.find_input(column)) and indexes.setdefault(name, index) != index:
                first_column = columns[indexes[name]]
                raise InvalidRowError(f"both `{first_column}` and `{column}` name the input `{name}`; rename one")
        return indexes
