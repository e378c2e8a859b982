"""What paused runs wait for: buffered signals, and the index of the times at which runs are due."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import islice

from msgspec.json import decode

from engine.language.errors import UsageError
from engine.language.values import Json
from engine.ledger.history import RunHistory
from engine.ledger.history_copy import CopiedHistory, list_discarded_signal_seqs
from engine.ledger.leases import is_lease_held
from engine.ledger.records import LedgerRecord, encode_json
from engine.ledger.store import RunStore
from engine.runtime.pauses import Request
from engine.runtime.signals import Signal

_IMMEDIATELY = 0.0  # due whatever the clock says, so that setting it back delays no signal

_SCHEDULE_WAKEUP = """
INSERT INTO deadlines SELECT number, ?2, machine FROM runs WHERE number = ?1
ON CONFLICT DO UPDATE SET due = min(due, excluded.due)"""
_SELECT_BUFFERED_SIGNAL = """
SELECT number, received, payload FROM signals WHERE run = ? AND name = ? AND record IS NULL AND number > ?
ORDER BY number LIMIT 1"""
_SELECT_SIGNALS_OF_RUN = """
SELECT name, id, received, payload, record FROM signals WHERE run = (SELECT number FROM runs WHERE id = ?)
ORDER BY number"""
_INSERT_SIGNAL = "INSERT INTO signals VALUES (NULL, ?, ?, ?, ?, ?, ?)"
_SELECT_DUE_RUNS = """
SELECT id FROM deadlines CROSS JOIN runs ON number = run WHERE due <= ? AND status != 'cancelled' ORDER BY due, run"""
_SELECT_DUE_RUNS_OF_MACHINE = """
SELECT id, owner FROM deadlines CROSS JOIN runs ON number = run
WHERE deadlines.machine = ? AND due <= ? AND status != 'cancelled' ORDER BY due, run"""
_SELECT_DUE_TIME = "SELECT due FROM deadlines WHERE run = (SELECT number FROM runs WHERE id = ?)"
_SELECT_SIGNAL_BY_ID = "SELECT 1 FROM signals WHERE run = (SELECT number FROM runs WHERE id = ?) AND id = ?"


class StoredWaits:
    """The `WaitStore` of the run `run_number`, for the process that holds its lease.

    Construct it in the transaction that claims the run.
    """

    def __init__(self, store: RunStore, run_number: int, is_new_run: bool) -> None:
        self._store = store
        self._run_number = run_number
        query = "SELECT coalesce(max(number), 0) FROM signals"
        self._last_number_at_claim: int = 0 if is_new_run else store.execute_query(query)[0][0]

    def find_signal(self, name: str, after_number: int) -> Signal | None:
        rows = self._store.execute_query(_SELECT_BUFFERED_SIGNAL, self._run_number, name, after_number)
        return next((Signal(number, received_at, decode(payload)) for number, received_at, payload in rows), None)

    def schedule_wakeup(self, deadline: float) -> None:
        self._store.execute_query(_SCHEDULE_WAKEUP, self._run_number, deadline)

    def consume_signal(self, record: LedgerRecord) -> None:
        """Remove the signal in `record` from the buffer. Call this in the transaction that inserts `record`."""
        number = record.decode_signal().number
        self._store.execute_query("UPDATE signals SET record = ? WHERE number = ?", record.seq, number)

    def restore_discarded_signals(self, history: RunHistory) -> None:
        """Buffer again the signals whose records a staged edit discards, because no sender would repeat them."""
        for seq in list_discarded_signal_seqs(history):
            self._store.execute_query(
                "UPDATE signals SET record = NULL WHERE run = ? AND record = ?", self._run_number, seq
            )

    def copy_signals(self, history: CopiedHistory) -> None:
        """Give a new run the signals of its source. Those that its copied records have not consumed are buffered."""
        for *values, seq in self._store.execute_query(_SELECT_SIGNALS_OF_RUN, history.source_run_id):
            if seq is None or seq in history.signal_seqs:
                self._store.execute_query(_INSERT_SIGNAL, self._run_number, *values, history.signal_seqs.get(seq))

    def replace_wakeup(self, requests: Sequence[Request]) -> None:
        """Make the run due when the first of `requests` can continue without a reply, or else never."""
        self._store.execute_query("DELETE FROM deadlines WHERE run = ?", self._run_number)
        deadlines = [request.deadline for request in requests if request.deadline is not None]
        signal_names = {request.signal for request in requests if request.signal}
        # A signal may have arrived between the step's search and this transaction.
        if any(self.find_signal(name, self._last_number_at_claim) for name in signal_names):
            self.schedule_wakeup(_IMMEDIATELY)
        elif deadlines:
            self.schedule_wakeup(min(deadlines))


def insert_signal(store: RunStore, run_id: str, name: str, payload: Json, signal_id: str | None) -> None:
    """Buffer a signal unless the run has one with `signal_id`, and make the run due if it is paused for it.

    Raises `UsageError` if the run is done, cancelled or deleted.
    """
    with store.begin_transaction():
        if has_signal(store, run_id, signal_id):
            return
        rows = store.execute_query("SELECT number, status FROM runs WHERE id = ?", run_id)
        run_number, status = rows[0] if rows else (None, "deleted")
        if status in ("done", "cancelled", "deleted"):
            raise UsageError(f"run {run_id} is {status}, so it cannot receive the signal `{name}`")
        values = (run_number, name, signal_id, time.time(), encode_json(payload))
        store.execute_query(_INSERT_SIGNAL, *values, None)
        end_record = RunHistory(store.read_records(run_id)).end_record if status == "paused" else None
        if end_record and any(request.signal == name for request in end_record.requests):
            store.execute_query(_SCHEDULE_WAKEUP, run_number, _IMMEDIATELY)


def has_signal(store: RunStore, run_id: str, signal_id: str | None) -> bool:
    """Return whether the run has been sent a signal with `signal_id`, even one that it has consumed."""
    return bool(store.execute_query(_SELECT_SIGNAL_BY_ID, run_id, signal_id))


def list_due_run_ids(store: RunStore) -> list[str]:
    """Return the runs whose deadline has passed or whose signal has arrived, earliest first, from the index alone.

    A run stays due while a process executes it, so that it is continued again if that process is killed.
    """
    return [run_id for (run_id,) in store.execute_query(_SELECT_DUE_RUNS, time.time())]


def list_unleased_due_run_ids(
    store: RunStore, machine: str, is_eligible: Callable[[str], bool], limit: int
) -> list[str]:
    """Return the first `limit` due runs of `machine` that no live process executes, and whose id `is_eligible`."""
    is_held = cache(partial(is_lease_held, store.data_directory))
    parameters = (machine, time.time())
    with store.guard_access(), closing(store.connection.execute(_SELECT_DUE_RUNS_OF_MACHINE, parameters)) as rows:
        run_ids = (run_id for run_id, owner in rows if is_eligible(run_id) and not (owner and is_held(owner)))
        return list(islice(run_ids, limit))


def is_run_due(store: RunStore, run_id: str) -> bool:
    """Return whether `list_due_run_ids` would include the run."""
    return any(due <= time.time() for (due,) in store.execute_query(_SELECT_DUE_TIME, run_id))
