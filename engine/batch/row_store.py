"""A batch's rows and results, held in a temporary database.

Memory therefore stays constant however many rows there are, and the data file is read only once.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from engine.language.errors import UsageError
from engine.language.values import Json
from engine.runtime.pauses import Request
from engine.runtime.tool import Arguments

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -512;
CREATE TABLE occurrences (hash TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
CREATE TABLE tasks (row INTEGER PRIMARY KEY, task BLOB);
CREATE TABLE results (row INTEGER PRIMARY KEY, result BLOB);
BEGIN;
"""


class RowTask(Struct, frozen=True):
    """A valid row, ready to run."""

    row: int
    run_id: str
    inputs: Arguments
    options: dict[str, Json]  # the `RunOptions` of this row only


class RowResult(Struct, frozen=True):
    """One line of the results file."""

    row: int
    run_id: str | None  # None if the row could not start
    status: Literal["done", "failed", "paused"]
    output: Json = UNSET
    error: Json = UNSET
    requests: Sequence[Request] | UnsetType = UNSET


class RowStore:
    """Tasks and results by row number. Iterating yields the results. Writes raise `UsageError` if the disk is full."""

    def __init__(self) -> None:
        # An empty path makes a temporary file that is removed even after a kill.
        self._connection = sqlite3.connect("", isolation_level=None)
        self._connection.executescript(_SCHEMA)

    def close(self) -> None:
        self._connection.close()

    def count_occurrence(self, inputs_hash: str) -> int:
        """Return 1 on the first call with `inputs_hash`, 2 on the second, and so on."""
        sql = "INSERT INTO occurrences VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
        return int(self._execute_write(sql, inputs_hash)[0][0])

    def add_task(self, task: RowTask) -> None:
        self._execute_write("INSERT INTO tasks VALUES (?, ?)", task.row, msgspec.json.encode(task))

    def add_result(self, result: RowResult) -> None:
        self._execute_write("INSERT INTO results VALUES (?, ?)", result.row, msgspec.json.encode(result))

    def iter_tasks(self) -> Iterator[RowTask]:
        for (task,) in self._connection.execute("SELECT task FROM tasks ORDER BY row"):
            yield msgspec.json.decode(task, type=RowTask)

    def __iter__(self) -> Iterator[RowResult]:
        for (result,) in self._connection.execute("SELECT result FROM results ORDER BY row"):
            yield msgspec.json.decode(result, type=RowResult)

    def _execute_write(self, sql: str, *parameters: object) -> list[Any]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise UsageError(
                f"cannot write the rows to a temporary file ({error}); check free space in TMPDIR"
            ) from None
