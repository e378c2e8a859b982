"""The runs in one data directory."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from engine.language.diagnostics import format_names
from engine.language.errors import UsageError
from engine.ledger.database import DATABASE_FILENAME, format_database_error, open_database
from engine.ledger.history import RunHistory
from engine.ledger.leases import Lease, is_lease_held
from engine.ledger.records import LedgerRecord, RunStatus, compute_digest, encode_json
from engine.runtime.data_directory import ensure_data_directory
from engine.runtime.model import Usage

_MAX_CACHED_STORES = 4
_MIN_PARTIAL_ID_LENGTH = 4

# Selects the records of the run whose number is `:run`, from the sequence number `:first`.
RUN_RECORDS_CONDITION = "id BETWEEN (:run << 32) + :first AND (:run << 32) + 0xFFFFFFFF"
_SELECT_RECORDS = f"""
SELECT id & 0xFFFFFFFF, at, kind, outcome, address, request, data, spend, seconds, chain
FROM records WHERE {RUN_RECORDS_CONDITION}"""
_SELECT_LAST_SEQ = """
SELECT (SELECT max(id) & 0xFFFFFFFF FROM records WHERE id BETWEEN number << 32 AND (number << 32) + 0xFFFFFFFF)
FROM runs WHERE id = ?"""
_SELECT_RUNS = "SELECT id, machine, status, started, updated, seconds, usage, session FROM runs"
_SELECT_FILTERED_RUNS = f"""
{_SELECT_RUNS} WHERE status = coalesce(?1, status) AND (?2 ISNULL OR machine IN (SELECT value FROM json_each(?2)))
AND (?5 ISNULL OR session = ?5) ORDER BY number DESC LIMIT ?3 OFFSET ?4"""
_SELECT_PARTIAL_MATCHES = """
SELECT id FROM runs WHERE substr(id, 1, ?2) = ?1 OR substr(id, -?2) = ?1 ORDER BY number DESC LIMIT 5"""
_SELECT_OWNED_RUNS = "SELECT number, id, owner FROM runs WHERE owner IS NOT NULL"
_MARK_INTERRUPTED = """
UPDATE runs SET status = iif(number IN cancellations, 'cancelled', 'interrupted'), owner = NULL, seconds = ?, usage = ?
WHERE number = ? AND owner = ?"""
# Each run records the conversation versions that it has read. A running run may yet read any version.
_DELETE_UNREAD_TURNS = """
WITH read AS MATERIALIZED (
    SELECT session, max(iif(owner ISNULL, CAST(data AS INTEGER), 1 << 62)) AS version FROM runs
    JOIN records ON records.id BETWEEN number << 32 AND (number << 32) + 0xFFFFFFFF
    WHERE session NOTNULL AND (kind = 'session' OR owner NOTNULL) GROUP BY session
)
DELETE FROM turns WHERE run NOT IN (SELECT id FROM runs)
AND version > coalesce((SELECT version FROM read WHERE read.session = turns.session), 0)"""

_decode_usage = msgspec.json.Decoder(Usage).decode


class LedgerIntegrityError(UsageError):
    """A run's records or snapshot do not match their hashes."""


class RunMetadata(Struct, frozen=True):
    """A run's row in the store. `usage` is updated only when the run stops."""

    run_id: str
    machine: str
    status: RunStatus
    started: float
    updated: float
    seconds: float
    usage: Usage
    session: str | None


class RunStore:
    """The database in `data_directory`, which any number of processes and threads can share.

    The constructor and all methods raise `UsageError` if the database cannot be used.
    """

    def __init__(self, data_directory: Path) -> None:
        self.data_directory = ensure_data_directory(data_directory)
        self.path = data_directory / DATABASE_FILENAME
        self.lock = threading.RLock()
        self.active_run_numbers: set[int] = set()  # the runs that have an open `Journal` on this object
        with self.guard_access():
            self.connection = open_database(self.path)
            self._file_stat = self.path.stat()
        weakref.finalize(self, self.connection.close)

    @classmethod
    def open_cached(cls, data_directory: Path) -> RunStore:
        """Return a shared store for `data_directory`, because opening one takes longer than a short run."""
        with _cache_lock:
            store = _cached_stores.pop(data_directory, None)
            if store is None or not store._is_same_file():
                store = cls(data_directory)
            _cached_stores[data_directory] = store
            if len(_cached_stores) > _MAX_CACHED_STORES:
                del _cached_stores[next(iter(_cached_stores))]
            return store

    @classmethod
    def open_existing(cls, data_directory: Path) -> RunStore | None:
        """Like `open_cached`, but return None instead of creating the database."""
        return cls.open_cached(data_directory) if (data_directory / DATABASE_FILENAME).exists() else None

    @cached_property
    def lease(self) -> Lease:
        """The lease on the runs that are written through this object. It is acquired on first use."""
        return Lease(self.data_directory)

    @contextmanager
    def guard_access(self) -> Iterator[None]:
        """Hold the connection's lock, and convert database and file errors to `UsageError`."""
        try:
            with self.lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise UsageError(format_database_error(error, self.path)) from None
        except (UnicodeError, OverflowError) as error:
            raise UsageError(f"invalid query parameter for the run store: {error}") from None

    @contextmanager
    def begin_transaction(self, mode: Literal["IMMEDIATE", "DEFERRED"] = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        """Yield the connection in a transaction, which is committed unless the block raises."""
        with self.guard_access(), self.connection as connection:
            connection.execute(f"BEGIN {mode}")
            yield connection

    def execute_query(self, sql: str, *parameters: object) -> list[Any]:
        """Execute `sql` and return all rows. Only `engine.ledger` may depend on the schema."""
        with self.guard_access():
            return self.connection.execute(sql, parameters).fetchall()

    def list_runs(
        self,
        status: RunStatus | None = None,
        machines: Iterable[str] | None = None,
        limit: int = -1,
        offset: int = 0,
        session: str | None = None,
    ) -> list[RunMetadata]:
        """Return the runs that match `status`, `machines` and `session`, newest first. -1 is no `limit`."""
        self._mark_orphaned_runs()
        machines_json = None if machines is None else json.dumps(list(machines))
        rows = self.execute_query(_SELECT_FILTERED_RUNS, status, machines_json, limit, offset, session)
        return list(map(_to_metadata, rows))

    def list_machine_names(self) -> list[str]:
        """Return the sorted names of the machines that have runs."""
        return [name for (name,) in self.execute_query("SELECT DISTINCT machine FROM runs ORDER BY 1")]

    def get_run(self, run_id: str) -> RunMetadata | None:
        """Return the run with exactly this id, or None."""
        self._mark_orphaned_runs(run_id)
        rows = self.execute_query(f"{_SELECT_RUNS} WHERE id = ?", run_id)
        return _to_metadata(rows[0]) if rows else None

    def find_run(self, name: str) -> RunMetadata:
        """Return the run whose id is `name`, or else the only one whose id starts or ends with it.

        Raises `UsageError` if there is none, or more than one.
        """
        if metadata := self.get_run(name):
            return metadata
        matches = []
        if len(name) >= _MIN_PARTIAL_ID_LENGTH:
            matches = [run_id for (run_id,) in self.execute_query(_SELECT_PARTIAL_MATCHES, name, len(name))]
        if len(matches) == 1:
            return self.find_run(matches[0])
        hint = f"it matches several runs: {format_names(matches)}" if matches else "`engine runs` lists them"
        raise UsageError(f"there is no run `{name}` in {self.data_directory}; {hint}")

    def sum_usage(self, id_prefix: str) -> Usage | None:
        """Return the total usage of the runs whose ids start with `id_prefix`, or None if there are none."""
        self._mark_orphaned_runs()
        with self.guard_access():
            id_range = (id_prefix, f"{id_prefix}\U0010ffff")
            rows = self.connection.execute("SELECT usage FROM runs WHERE id BETWEEN ? AND ?", id_range)
            usages = (_decode_usage(usage) for (usage,) in rows)
            first_usage = next(usages, None)
            return None if first_usage is None else sum(usages, first_usage)

    def read_records(self, run_id: str, first_seq: int = 0, limit: int | None = None) -> list[LedgerRecord]:
        """Return up to `limit` records from `first_seq` on, without verifying them. An unknown run has none."""
        with self.guard_access():
            run_row = self.connection.execute("SELECT number FROM runs WHERE id = ?", (run_id,)).fetchone()
            if run_row is None:
                return []
            rows = self.connection.execute(_SELECT_RECORDS, {"run": run_row[0], "first": first_seq})
            return [LedgerRecord(*row) for row in islice(rows, limit)]

    def read_last_record(self, run_id: str) -> LedgerRecord | None:
        """Return the run's last record without verifying it, or None for an unknown run."""
        rows = self.execute_query(_SELECT_LAST_SEQ, run_id)
        records = self.read_records(run_id, rows[0][0] or 0) if rows else []
        return records[0] if records else None

    def read_history(self, run_id: str) -> RunHistory:
        """Return the run's history. Raises `LedgerIntegrityError` if a record is modified or missing."""
        with self.begin_transaction("DEFERRED"):
            records = self.read_records(run_id)
            head_rows = self.execute_query("SELECT head FROM runs WHERE id = ?", run_id)
        verify_chain(run_id, records)
        if not records or head_rows[0][0] not in (None, records[-1].chain_hash):
            raise LedgerIntegrityError(f"the ledger of run {run_id} is truncated: its last records are missing")
        return RunHistory(records)

    def read_snapshot(self, snapshot_hash: str) -> bytes:
        """Return a snapshot's content. Raises `LedgerIntegrityError` if it is missing or does not match its hash."""
        rows = self.execute_query("SELECT data FROM pins WHERE hash = ?", snapshot_hash)
        return verify_snapshot(rows[0][0] if rows else None, snapshot_hash)

    def delete_runs(self, run_ids: list[str]) -> int:
        """Delete the runs that are not running, and return their count. Turns that another run has read are kept."""
        self._mark_orphaned_runs()
        with self.begin_transaction() as connection:
            delete_run = "DELETE FROM runs WHERE id = ? AND owner IS NULL RETURNING number"
            deleted = [
                {"run": number, "first": 0, "id": run_id}
                for run_id in run_ids
                for (number,) in connection.execute(delete_run, (run_id,))
            ]
            connection.executemany(f"DELETE FROM records WHERE {RUN_RECORDS_CONDITION}", deleted)
            for table in ("pinned", "deadlines", "signals", "cancellations"):
                connection.executemany(f"DELETE FROM {table} WHERE run = :run", deleted)
            connection.executemany("UPDATE ticks SET run_id = NULL WHERE run_id = :id", deleted)  # or it would restart
            connection.execute("DELETE FROM pins WHERE hash NOT IN (SELECT hash FROM pinned)")
            connection.execute(_DELETE_UNREAD_TURNS)
        if deleted:
            self.execute_query("VACUUM")
            self.execute_query("PRAGMA wal_checkpoint(TRUNCATE)")
        return len(deleted)

    def is_leased(self, run_number: int, owner_token: str | None) -> bool:
        """Return whether the owner of the run, whose lease is `owner_token`, is still executing it."""
        if "lease" in vars(self) and owner_token == self.lease.token:
            return run_number in self.active_run_numbers
        return owner_token is not None and is_lease_held(self.data_directory, owner_token)

    def _mark_orphaned_runs(self, run_id: str | None = None) -> None:
        """Mark the run `run_id`, or every run, as interrupted if its owner was killed before it could do so."""
        with self.guard_access():
            if run_id:
                rows = self.execute_query(f"{_SELECT_OWNED_RUNS} AND id = ?", run_id)
            else:
                rows = self.execute_query(_SELECT_OWNED_RUNS)
            for number, owned_run_id, owner_token in rows:
                if self.is_leased(number, owner_token):
                    continue
                try:
                    history = self.read_history(owned_run_id)
                except LedgerIntegrityError:  # a corrupt run must still be listed
                    history = RunHistory()
                self.execute_query(_MARK_INTERRUPTED, history.seconds, encode_json(history.usage), number, owner_token)

    def _is_same_file(self) -> bool:
        """Return whether `path` is still the file that was opened."""
        try:
            return os.path.samestat(self._file_stat, self.path.stat())
        except OSError:
            return False


def verify_chain(run_id: str, records: list[LedgerRecord]) -> None:
    """Raise `LedgerIntegrityError` unless each of `records` is chained to the previous one."""
    for index, (previous, record) in enumerate(pairwise([None, *records])):
        if not (record and record.is_chained_to(previous)):
            raise LedgerIntegrityError(f"the ledger of run {run_id} is modified or corrupt at record {index}")


def verify_snapshot(content: object, snapshot_hash: str) -> bytes:
    """Return `content`. Raises `LedgerIntegrityError` unless it matches `snapshot_hash`."""
    if not isinstance(content, bytes) or compute_digest(content).hex() != snapshot_hash:
        raise LedgerIntegrityError(f"the run's machine snapshot {snapshot_hash} is modified or corrupt")
    return content


def _to_metadata(row: tuple[Any, ...]) -> RunMetadata:
    run_id, machine, status, started, updated, seconds, usage, session = row
    if status == "running":
        seconds += time.time() - updated
    return RunMetadata(run_id, machine, status, started, updated, seconds, _decode_usage(usage), session)


_cache_lock = threading.Lock()
_cached_stores: dict[Path, RunStore] = {}  # least recently used first
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_cached_stores.clear)  # an SQLite connection must not be shared across a fork
