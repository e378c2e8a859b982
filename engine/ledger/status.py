"""The usage of a running run, and the cancellation of runs."""

from engine.ledger.history import RunHistory
from engine.ledger.journal import Journal
from engine.ledger.records import CANCELLED_END
from engine.ledger.store import RunMetadata, RunStore
from engine.runtime.model import Usage


def get_current_usage(store: RunStore, metadata: RunMetadata) -> Usage:
    """Return the run's usage so far. For a running run it is summed from the records, as `metadata.usage` is stale."""
    return RunHistory(store.read_records(metadata.run_id)).usage if metadata.status == "running" else metadata.usage


def record_cancellation(store: RunStore, metadata: RunMetadata, history: RunHistory) -> None:
    """End a stopped run as cancelled. Raises `RunConflictError` if it has changed since `history` was read."""
    config = history.configs[-1]
    history.invalidate_failure()  # the end record that lists its causes is about to be superseded
    history.stage_record("setup", config)  # every claim of a run starts with this record
    journal = Journal(store, metadata.run_id, metadata.machine, history, store.read_snapshot(config.snapshot_hash))
    journal.close(CANCELLED_END, history.usage, history.seconds)


def request_cancellation(store: RunStore, run_id: str) -> bool:
    """Ask the process that is executing the run to cancel it. Return False if the run has no such process."""
    query = "INSERT OR REPLACE INTO cancellations SELECT number FROM runs WHERE id = ? AND owner NOTNULL RETURNING run"
    return bool(store.execute_query(query, run_id))
