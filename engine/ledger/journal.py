"""Appending to one run's ledger while holding its lease."""

import sqlite3
import time
from typing import Any, Protocol

from msgspec.structs import astuple

from engine.language.errors import RunStoppedError, UsageError
from engine.ledger.database import StoreError, format_database_error
from engine.ledger.history import RunHistory
from engine.ledger.history_copy import CopiedHistory
from engine.ledger.records import CANCELLED_END, LedgerRecord, RecordKind, RunEndRecord, create_record, encode_json
from engine.ledger.store import RUN_RECORDS_CONDITION, RunStore
from engine.ledger.waits import StoredWaits
from engine.runtime.model import Usage

# Selecting from `runs` checks the lease in the same statement.
_INSERT_RECORD = """
INSERT INTO records SELECT (number << 32) + ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12
FROM runs WHERE number = ?1 AND owner = ?2"""
_INSERT_RUN = "INSERT OR IGNORE INTO runs VALUES (NULL, ?1, ?2, 'running', ?3, ?3, 0, ?4, ?5, ?6, NULL)"
_CLAIM_RUN = "UPDATE runs SET status = 'running', owner = ?, updated = ?, head = NULL WHERE number = ?"
_RELEASE_RUN = """
UPDATE runs SET status = ?, updated = ?, seconds = ?, usage = ?, head = ?, owner = NULL WHERE number = ?"""


class RunConflictError(UsageError):
    """Another process has created the run, is executing it, or has changed it since it was read."""


class RunCancelledError(RunStoppedError):
    """The run is cancelled, and continues only if a user resumes it."""

    def __init__(self, run_id: str) -> None:
        super().__init__("failed", CANCELLED_END.error["message"])
        self.run_id = run_id


class RecordWriter(Protocol):
    """The destination of a run's new records."""

    def write_record(self, kind: RecordKind, data: object, synced: bool = False, **fields: Any) -> LedgerRecord:
        """Append a record and return it. `fields` are keyword arguments of `create_record`.

        With `synced`, the record is on disk when this returns. Raises `StoreError` if it cannot be written.
        """
        ...

    def close(self, end_record: RunEndRecord, usage: Usage, seconds: float, /) -> RunEndRecord | None:
        """Append `end_record`, save the run's totals and release the run. Raises `StoreError` if that fails.

        If a cancellation was recorded in place of `end_record`, returns its record.
        """
        ...


class Journal:
    """A `RecordWriter` for a run in `store`.

    The constructor creates or claims the run, and writes `snapshot` and the staged records of `history`. It raises
    `UsageError` if `run_id` is in use, or if another process has changed the run since `history` was read.
    """

    def __init__(self, store: RunStore, run_id: str, machine: str, history: RunHistory, snapshot: bytes) -> None:
        self._store = store
        self.run_id = run_id
        self.is_cancelled = False  # whether `close` recorded a cancellation
        self._previous_requests = history.paused_requests
        config = history.configs[-1]
        with store.guard_access():
            with store.begin_transaction() as connection:
                self._lease_token = store.lease.token
                if history.persisted_count:
                    self._run_number = self._claim_run(history.persisted_count)
                else:
                    self._run_number = self._create_run(machine, config.session)
                self.waits = StoredWaits(store, self._run_number, is_new_run=not history.persisted_count)
                self.waits.restore_discarded_signals(history)
                if isinstance(history, CopiedHistory):
                    self.waits.copy_signals(history)
                snapshot_hash = config.snapshot_hash
                connection.execute("INSERT OR IGNORE INTO pins VALUES (?, ?)", (snapshot_hash, snapshot))
                connection.execute("INSERT OR IGNORE INTO pinned VALUES (?, ?)", (self._run_number, snapshot_hash))
                for record in history.records[history.persisted_count :]:
                    self._insert_record(record)
            store.active_run_numbers.add(self._run_number)
        self._last_record = history.records[-1]

    def write_record(self, kind: RecordKind, data: object, synced: bool = False, **fields: Any) -> LedgerRecord:
        record = create_record(self._last_record, kind, data, **fields)
        if record.has_signal:
            return self._write_signal_record(record)
        store = self._store
        try:
            with store.lock:
                if synced:
                    if self.is_cancellation_requested():
                        raise StoreError(CANCELLED_END.error["message"])  # unlike other errors, no race records it
                    store.connection.execute("PRAGMA synchronous = FULL")
                try:
                    self._insert_record(record)
                    self._last_record = record
                finally:
                    if synced:
                        store.connection.execute("PRAGMA synchronous = NORMAL")
        except sqlite3.Error as error:
            raise StoreError(format_database_error(error, store.path)) from None
        return record

    def close(self, end_record: RunEndRecord, usage: Usage, seconds: float) -> RunEndRecord | None:
        try:
            with self._store.begin_transaction() as connection:
                if connection.execute("DELETE FROM cancellations WHERE run = ?", (self._run_number,)).rowcount:
                    self.is_cancelled = end_record.status != "done"
                    end_record = CANCELLED_END if self.is_cancelled else end_record
                if end_record.status != "interrupted":  # an interrupted run stays due
                    self.waits.replace_wakeup(end_record.requests)
                record = self.write_record("end", end_record.to_delta(self._previous_requests))
                columns = (end_record.status, record.timestamp, seconds, encode_json(usage), record.chain_hash)
                connection.execute(_RELEASE_RUN, (*columns, self._run_number))
        except UsageError as error:
            raise StoreError(error.message) from None
        finally:
            self._store.active_run_numbers.discard(self._run_number)
        return CANCELLED_END if self.is_cancelled else None

    def is_cancellation_requested(self) -> bool:
        """Return whether a process has asked this one to cancel the run."""
        return bool(self._store.execute_query("SELECT 1 FROM cancellations WHERE run = ?", self._run_number))

    def _write_signal_record(self, record: LedgerRecord) -> LedgerRecord:
        """Insert `record` and consume its signal atomically, so that a kill neither loses nor repeats the signal."""
        try:
            with self._store.begin_transaction():
                self._insert_record(record)
                self.waits.consume_signal(record)
        except UsageError as error:
            raise StoreError(error.message) from None
        self._last_record = record
        return record

    def _create_run(self, machine: str, session: str | None) -> int:
        values = (self.run_id, machine, time.time(), b"{}", session, self._lease_token)
        cursor = self._store.connection.execute(_INSERT_RUN, values)
        if not cursor.rowcount or cursor.lastrowid is None:
            raise RunConflictError(f"run `{self.run_id}` already exists; resume it, or choose another run id")
        return cursor.lastrowid

    def _claim_run(self, record_count: int) -> int:
        store = self._store
        for number, owner_token in store.execute_query("SELECT number, owner FROM runs WHERE id = ?", self.run_id):
            newer_record = store.connection.execute(
                f"SELECT 1 FROM records WHERE {RUN_RECORDS_CONDITION} LIMIT 1", {"run": number, "first": record_count}
            ).fetchone()
            if not (newer_record or store.is_leased(number, owner_token)):
                store.connection.execute(_CLAIM_RUN, (self._lease_token, time.time(), number))
                store.connection.execute("DELETE FROM cancellations WHERE run = ?", (number,))
                return int(number)
        raise RunConflictError(f"run {self.run_id} was resumed or deleted concurrently")

    def _insert_record(self, record: LedgerRecord) -> None:
        values = (self._run_number, self._lease_token, *astuple(record))
        if not self._store.connection.execute(_INSERT_RECORD, values).rowcount:
            raise StoreError(f"another process has taken over the lease of run {self.run_id}, so this process stops")
