"""Executing one statement on a SQLite file, confined to that file."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.values import Json, to_json

from .workspace import WorkspacePath

# Some other pragmas affect the whole process, or name a directory.
_SCHEMA_PRAGMAS = frozenset(
    ("table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo", "foreign_key_list")
) | {"data_version", "page_size"}  # which the full-text search module reads
_INSTRUCTIONS_PER_CHECK = 10_000


async def execute_query(
    file: WorkspacePath, query: str, parameters: Json, write: bool, add_row: Callable[[Sequence[object]], None]
) -> tuple[list[str], int]:
    """Pass each row to `add_row`, and return the column names and the number of changed rows.

    Raises a `tool` error, after which the database is unchanged.
    """
    if not write and not file.path.is_file():
        raise EngineError("tool", f"there is no database file `{file}`")
    deadline = time.monotonic() + limits.SQL_SECONDS
    cancelled = threading.Event()

    def execute_in_thread() -> tuple[list[str], int]:
        uri = f"{file.path.as_uri()}?mode={'rwc' if write else 'ro'}"
        with closing(sqlite3.connect(uri, uri=True, autocommit=False)) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # which also rules out VACUUM INTO
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.TOOL_OUTPUT_BYTES)
            connection.set_authorizer(_authorize_action)
            connection.set_progress_handler(
                lambda: cancelled.is_set() or time.monotonic() > deadline, _INSTRUCTIONS_PER_CHECK
            )
            cursor = connection.execute(query, _encode_parameters(parameters))
            for row in cursor:
                add_row(row)
            connection.commit()
            return [column[0] for column in cursor.description or ()], max(cursor.rowcount, 0)

    try:
        return await asyncio.to_thread(execute_in_thread)
    except (sqlite3.Error, OverflowError, ValueError) as error:
        if time.monotonic() > deadline:
            raise EngineError("tool", f"the query exceeded the limit of {limits.SQL_SECONDS:g} s") from None
        raise EngineError("tool", f"`{file}`: {error}") from None
    finally:
        cancelled.set()


def _authorize_action(action: int, name: str | None, *_: str | None) -> int:
    is_denied = action == sqlite3.SQLITE_PRAGMA and (name or "").lower() not in _SCHEMA_PRAGMAS
    return sqlite3.SQLITE_DENY if is_denied else sqlite3.SQLITE_OK


def _encode_parameters(parameters: Json) -> Json:
    if isinstance(parameters, dict):
        return {name: _encode_value(value) for name, value in parameters.items()}
    return [_encode_value(value) for value in parameters or ()]


def _encode_value(value: Json) -> Json:
    return to_json(value) if isinstance(value, list | dict) else value
