"""The incremental index of a workspace's passages. It is a cache: deleting it loses nothing."""

import os
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
lazy import hashlib

import msgspec

from engine.language.errors import EngineError, UsageError
from engine.language.values import Json
from engine.runtime.tool import ToolContext

from .documents import DocumentReader
from .passages import Passage, read_passages
from .private_files import PrivateFileIndex
from .text_index import CREATE_INDEX_SQL, ScoredId, TextIndex, parse_query
from .vector_index import VECTOR_SCHEMA_STATEMENTS, VectorIndex

_INDEX_FORMAT = 3  # part of the file's name, so a change to the schema or to the passages needs no migration
_SCHEMA_STATEMENTS = (
    "CREATE TABLE files (path TEXT PRIMARY KEY, signature INTEGER NOT NULL, error TEXT) WITHOUT ROWID",
    "CREATE TABLE passages (id INTEGER PRIMARY KEY AUTOINCREMENT, path TEXT, page INTEGER, line INTEGER, text TEXT)",
    "CREATE INDEX passages_by_path ON passages (path)",
    CREATE_INDEX_SQL,
    *VECTOR_SCHEMA_STATEMENTS,
    "PRAGMA user_version = 1",
)
_FILES_PER_TRANSACTION = 256
_PASSAGES_PER_TRANSACTION = 10_000
# A file that changed this recently could change again with the same timestamps, so the next search reads it again.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
_MAX_RANKED_MATCHES = 10_000  # BM25 takes time for each match, and the most frequent terms barely change the ranking
_STOP_WORDS = frozenset(
    "a an and are as at be by can did do does for from has have how i in is it its of on or that the their there"  # noqa: SIM905
    " this to was were what when where which who why will with".split()
)


def get_index_filename(context: ToolContext, model: str | None) -> str:
    """Return the name of the index. Searches share one if their `read` lists, secret names and `model` are equal."""
    scope = [str(context.workspace), context.permissions.get_allowlists("read"), sorted(context.redactor.secrets)]
    return f"search-{hashlib.sha256(ascii([_INDEX_FORMAT, model, scope]).encode()).hexdigest()[:16]}.db"


@contextmanager
def open_file_index(context: ToolContext, model: str | None) -> Iterator[FileIndex]:
    """Yield the index for `context` and the embedding `model`. Raises a `tool` error if the database fails."""
    filename = get_index_filename(context, model)
    try:
        with context.memory_store.open_database(context.data_directory, filename) as database:
            yield FileIndex(context, database)
    except UsageError as error:
        raise EngineError("tool", error.message) from None
    except (sqlite3.Error, OSError) as error:
        message = f"the search index `{filename}` in the run store cannot be used: {error}"
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise EngineError("tool", message) from None
        (context.data_directory / filename).unlink(missing_ok=True)
        raise CorruptIndexError("tool", message) from None


class CorruptIndexError(EngineError):
    """The index was corrupt and has been deleted, so that another attempt rebuilds it."""


class FileIndex:
    """The passages of the workspace of `context`, in `database`."""

    def __init__(self, context: ToolContext, database: sqlite3.Connection) -> None:
        self._database = database
        self._context = context
        self._words = TextIndex(database)
        self.vectors = VectorIndex(database)
        if not self._has_schema():
            with self._open_transaction():
                for statement in () if self._has_schema() else _SCHEMA_STATEMENTS:  # another process may have won
                    database.execute(statement)

    def update_files(
        self, real_paths: Mapping[str, str], is_in_scope: Callable[[str], bool], cancelled: threading.Event
    ) -> list[str] | None:
        """Index the changed files of `real_paths`, and remove any other file that `is_in_scope`.

        Return the paths that a query must be restricted to, or None if the index has no others.
        """
        stored_signatures = dict(self._database.execute("SELECT path, signature FROM files"))
        signatures = self._compute_signatures(real_paths)
        other_paths = stored_signatures.keys() - signatures.keys()
        removed_paths = list(filter(is_in_scope, other_paths))
        for paths in batched(removed_paths, _FILES_PER_TRANSACTION, strict=False):
            with self._open_transaction():
                for path in paths:
                    self._replace_passages(path, [])
                    self._database.execute("DELETE FROM files WHERE path = ?", (path,))
        changed_paths = [
            path for path, value in signatures.items() if not value or value != stored_signatures.get(path)
        ]
        for batch in self._read_batches({path: real_paths[path] for path in sorted(changed_paths)}, cancelled):
            with self._open_transaction():
                for path, passages, error in batch:
                    self._replace_passages(path, passages)
                    self._database.execute("REPLACE INTO files VALUES (?, ?, ?)", (path, signatures[path], error))
        return list(signatures) if len(other_paths) > len(removed_paths) else None

    def list_skipped_files(self, paths: Collection[str]) -> list[Json]:
        """Return the path and the error of each of `paths` that could not be indexed."""
        rows = self._database.execute("SELECT path, error FROM files WHERE error IS NOT NULL ORDER BY path")
        return [{"path": path, "reason": error} for path, error in rows if path in paths]

    def list_passage_ids(self, paths: list[str]) -> list[int]:
        """Return the ids of the passages of `paths`."""
        sql = "SELECT id FROM passages WHERE path IN (SELECT value FROM json_each(?))"
        return [passage_id for (passage_id,) in self._database.execute(sql, (msgspec.json.encode(paths).decode(),))]

    def rank_passages(self, query: str, limit: int, passage_ids: list[int] | None) -> list[ScoredId]:
        """Return the best passages for `query` by BM25, out of `passage_ids` or else out of all."""
        terms = parse_query(query)
        terms = [term for term in terms if term not in _STOP_WORDS] or terms
        if passage_ids is not None:
            condition = "+words.rowid IN (SELECT value FROM json_each(?))"  # `+` keeps the match as the outer loop
            return self._words.rank_texts(terms, limit, condition, [msgspec.json.encode(passage_ids).decode()])
        match_counts = {term: self._words.count_matches(term, _MAX_RANKED_MATCHES) for term in terms}
        rare_terms = [term for term in terms if 0 < match_counts[term] < _MAX_RANKED_MATCHES]
        return self._words.rank_texts(rare_terms or terms, limit)

    def describe_passages(self, ranking: list[ScoredId]) -> list[Json]:
        """Return the tool's output for each passage of `ranking`."""
        sql = "SELECT path, line, page, text FROM passages WHERE id = ?"
        return [
            {"path": path, "line": line, "page": page, "text": text, "score": float(f"{score:.3g}")}
            for passage_id, score in ranking
            for path, line, page, text in self._database.execute(sql, (passage_id,))
        ]

    def _compute_signatures(self, real_paths: Mapping[str, str]) -> dict[str, int]:
        """Return a value for each file that changes with its content, or 0 if it is too new to have one."""
        private_files = PrivateFileIndex(self._context)
        now_ns = time.time_ns()
        stable_before_ns = now_ns - _TIMESTAMP_RESOLUTION_NS
        signatures = {}
        for path, real_path in real_paths.items():
            try:
                status = os.stat(real_path)  # noqa: PTH116 (a Path costs more than the call)
            except OSError:  # removed since it was listed
                continue
            if status.st_nlink == 1 or not private_files.contains_file(real_path):
                # On Windows `st_ctime` is the creation time.
                is_stable = status.st_ctime_ns < stable_before_ns and not stable_before_ns < status.st_mtime_ns < now_ns
                signatures[path] = hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns)) if is_stable else 0
        return signatures

    def _read_batches(
        self, real_paths: Mapping[str, str], cancelled: threading.Event
    ) -> Iterator[list[tuple[str, list[Passage], str | None]]]:
        """Yield each file's path, passages and error, in batches. Reading outside a transaction keeps locks short."""
        batch: list[tuple[str, list[Passage], str | None]] = []
        passage_count = 0
        with DocumentReader() as reader:
            for path, real_path in real_paths.items():
                if cancelled.is_set():
                    break
                try:
                    batch.append((path, read_passages(real_path, path, reader, self._context.redactor), None))
                except EngineError as error:
                    batch.append((path, [], error.message))
                passage_count += len(batch[-1][1])
                if len(batch) >= _FILES_PER_TRANSACTION or passage_count >= _PASSAGES_PER_TRANSACTION:
                    yield batch
                    batch, passage_count = [], 0
        if batch:
            yield batch

    def _replace_passages(self, path: str, passages: list[Passage]) -> None:
        """A passage whose text is unchanged keeps its id, and therefore its embedding."""
        execute = self._database.execute
        old_ids: defaultdict[str, list[int]] = defaultdict(list)
        for passage_id, text in execute("SELECT id, text FROM passages WHERE path = ?", (path,)):
            old_ids[text].append(passage_id)
        added_rows = []
        for passage in passages:
            if reusable_ids := old_ids.get(passage.text):
                position = (passage.page, passage.line, reusable_ids.pop())
                execute("UPDATE passages SET page = ?, line = ? WHERE id = ?", position)
            else:
                row = (path, passage.page, passage.line, passage.text)
                added_rows.append(
                    (execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0, row[3])
                )
        if removed_rows := [(passage_id, text) for text, ids in old_ids.items() for passage_id in ids]:
            self._words.remove_texts(sorted(removed_rows), path)
            self._database.executemany("DELETE FROM passages WHERE id = ?", [row[:1] for row in removed_rows])
        self._words.add_texts(added_rows, path)

    def _has_schema(self) -> bool:
        return bool(self._database.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield
