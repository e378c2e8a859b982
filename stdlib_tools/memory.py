"""The `remember` and `recall` tools: notes that persist across runs, with full-text search."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from engine.language.errors import EngineError, UsageError
from engine.language.values import Json
from engine.runtime.memory_store import MEMORY_FILENAME
from engine.runtime.tool import ToolContext, ToolMetadata, define_standard_tool

from .output_limits import check_output_size, replace_surrogates
from .text_index import CREATE_INDEX_SQL, TextIndex, parse_query

_DEFAULT_LIMIT = 10
_SCHEMA_VERSION = 2
_CREATE_TABLE_SQL = (
    "CREATE TABLE memories (id INTEGER PRIMARY KEY, scope TEXT NOT NULL, text TEXT NOT NULL, UNIQUE (scope, text))"
)
# Format 1 had another word index, and its default scope was the empty string, which every machine shared.
_UPGRADE_FORMAT_1_STATEMENTS = (
    "DROP TRIGGER indexed",
    "DROP TABLE words",
    "UPDATE OR IGNORE memories SET scope = 'shared' WHERE scope = ''",
    "DELETE FROM memories WHERE scope = ''",  # duplicates of memories that were already in that scope
)
_SCOPE_CONDITION = "(SELECT scope FROM memories WHERE id = words.rowid) = ?"


@define_standard_tool(ToolMetadata(idempotent=True, hermetic=True, author_only_inputs=("scope",)))
def remember(context: ToolContext, text: str, scope: str | None) -> Json:
    memory = (_resolve_scope(context, scope), replace_surrogates(text))
    with _open_database(context) as database, database:
        database.execute("BEGIN IMMEDIATE")
        sql = "INSERT OR IGNORE INTO memories (scope, text) VALUES (?, ?) RETURNING id, text"
        TextIndex(database).add_texts(database.execute(sql, memory))
        (memory_id,) = database.execute("SELECT id FROM memories WHERE scope = ? AND text = ?", memory).fetchone()
    return {"id": memory_id}


@define_standard_tool(ToolMetadata(read_only=True, hermetic=True, author_only_inputs=("scope",)))
def recall(context: ToolContext, query: str, scope: str | None, limit: int | None) -> Json:
    if context.memory_store.is_file_missing(context.data_directory):
        return {"memories": []}
    with _open_database(context) as database:
        terms = parse_query(replace_surrogates(query))
        scopes = [_resolve_scope(context, scope)]
        rows = [
            database.execute("SELECT id, text FROM memories WHERE id = ?", (memory_id,)).fetchone()
            for memory_id, _ in TextIndex(database).rank_texts(terms, limit or _DEFAULT_LIMIT, _SCOPE_CONDITION, scopes)
        ]
    check_output_size(sum(len(text.encode()) for _, text in rows), "what was recalled", "give a lower `limit`")
    return {"memories": [{"id": memory_id, "text": text} for memory_id, text in rows]}


def _resolve_scope(context: ToolContext, scope: str | None) -> str | bytes:
    return replace_surrogates(scope) if scope else context.memory_store.default_scope


@contextmanager
def _open_database(context: ToolContext) -> Iterator[sqlite3.Connection]:
    try:
        with context.memory_store.open_database(context.data_directory) as database:
            database.execute("PRAGMA fullfsync = ON")  # on macOS, a plain `fsync` does not flush the drive's cache
            _ensure_schema(database)
            yield database
    except UsageError as error:
        raise EngineError("tool", error.message) from None
    except (sqlite3.Error, OSError) as error:
        raise EngineError("tool", f"`{MEMORY_FILENAME}` in the run store cannot be used: {error}") from None


def _ensure_schema(database: sqlite3.Connection) -> None:
    if _get_schema_version(database) < _SCHEMA_VERSION:
        with database:
            database.execute("BEGIN IMMEDIATE")
            if (version := _get_schema_version(database)) < _SCHEMA_VERSION:  # another process may have migrated
                for statement in _UPGRADE_FORMAT_1_STATEMENTS if version else [_CREATE_TABLE_SQL]:
                    database.execute(statement)
                database.execute(CREATE_INDEX_SQL)
                TextIndex(database).add_texts(database.execute("SELECT id, text FROM memories"))
                database.execute(f"PRAGMA user_version = {_SCHEMA_VERSION}")
    if (version := _get_schema_version(database)) > _SCHEMA_VERSION:
        versions = f"has format {version}, but this version reads {_SCHEMA_VERSION}"
        raise EngineError("tool", f"`{MEMORY_FILENAME}` in the run store {versions}; upgrade engine")


def _get_schema_version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])
