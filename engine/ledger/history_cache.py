"""The histories of the runs that this process last paused, so that resuming one reads only its new records."""

import threading
from weakref import WeakKeyDictionary

from engine.ledger.history import RunHistory
from engine.ledger.store import RunStore

_MAX_HISTORIES_PER_STORE = 4

_lock = threading.Lock()
_histories: WeakKeyDictionary[RunStore, dict[str, RunHistory]] = WeakKeyDictionary()  # by run id, oldest first


def cache_history(store: RunStore, run_id: str, history: RunHistory) -> None:
    """Keep `history`, all of whose records are in `store`. The caller must not use it afterwards."""
    if history.has_discarded_calls:  # the segment has consumed some, and its records would consume them again
        return
    with _lock:
        histories = _histories.setdefault(store, {})
        histories[run_id] = history
        if len(histories) > _MAX_HISTORIES_PER_STORE:
            del histories[next(iter(histories))]


def take_history(store: RunStore, run_id: str) -> RunHistory:
    """Return the run's history, and remove it from the cache. Raises as `RunStore.read_history` does."""
    with _lock:
        history = _histories.get(store, {}).pop(run_id, None)
    if history is None:
        return store.read_history(run_id)
    for record in store.read_records(run_id, len(history.records)):
        if not record.is_chained_to(history.records[-1]):
            return store.read_history(run_id)
        history.apply_record(record)
    if history.records[-1].kind != "end" or store.read_last_record(run_id) != history.records[-1]:
        return store.read_history(run_id)
    history.persisted_count = len(history.records)
    return history
