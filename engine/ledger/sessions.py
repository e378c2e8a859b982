"""Conversations that persist across runs. Each run stores only the messages that it added."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from engine.language.errors import UsageError
from engine.ledger.database import StoreError
from engine.ledger.records import encode_json
from engine.ledger.store import RunStore
from engine.runtime.model import Message
from engine.runtime.session_turn import ConversationLog, LogEntry, SessionTurn, should_save_turn

_FROM_TURNS = "FROM turns WHERE session = ?1 AND conversation = ?2"
_BASE_VERSION = "coalesce(base, version - 1)"
_SELECT_COMPACTED_VERSION = f"SELECT max({_BASE_VERSION}) {_FROM_TURNS} AND version > ?3 AND version <= ?4 AND afresh"
_SELECT_ENTRIES = f"SELECT version, {_BASE_VERSION}, run_number, afresh, retained, messages {_FROM_TURNS}"
_SELECT_UNCOMPACTED_ENTRIES = f"""
{_SELECT_ENTRIES} AND version > max(?3, coalesce(({_SELECT_COMPACTED_VERSION}), 0)) AND version <= ?4
ORDER BY version"""
_SELECT_RUN_ENTRIES = f"""
{_SELECT_ENTRIES} AND version > ?3 AND run = ?4 AND (run_number ISNULL OR NOT afresh) ORDER BY version"""
_SELECT_RUN_CONVERSATIONS = """
SELECT DISTINCT conversation, base FROM turns
WHERE session = ?1 AND run_number = (SELECT number FROM runs WHERE id = ?2)"""
# A row with `afresh` holds a compacted history. In format 1, that includes the run's own turn.
_INSERT_ENTRY = """
INSERT INTO turns (session, conversation, run, base, afresh, retained, messages, run_number)
VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, (SELECT number FROM runs WHERE id = ?3))"""
_MAX_CACHED_CONVERSATIONS = 32  # for each store

_decode_messages = msgspec.json.Decoder(list[Message]).decode


class _CachedHistory(NamedTuple):
    version: int
    log: ConversationLog
    reader_number: int  # no turn up to `version` can be deleted while the run that has read it exists


# By session and conversation, least recently used first, so that a turn reads only the turns since the previous one.
_history_caches: WeakKeyDictionary[RunStore, dict[tuple[str, str], _CachedHistory]] = WeakKeyDictionary()


class StoredSession:
    """The `SessionStore` through which run `run_id` accesses `session`. Its methods raise `StoreError` on failure."""

    def __init__(self, store: RunStore, session: str, run_id: str) -> None:
        self._store = store
        self._session = session
        self._run_id = run_id

    def get_latest_version(self, name: str) -> int:
        with _convert_store_errors():
            [(version,)] = self._store.execute_query(f"SELECT max(version) {_FROM_TURNS}", self._session, name)
        return version or 0

    def read_messages(self, name: str, version: int) -> list[Message]:
        with _convert_store_errors(), self._store.guard_access():
            execute_query = self._store.execute_query
            cache = _history_caches.setdefault(self._store, {})
            cached = cache.pop((self._session, name), None)
            previous_version = 0
            log = ConversationLog()
            if (
                cached
                and cached.version <= version
                and execute_query("SELECT 1 FROM runs WHERE number = ?", cached.reader_number)
            ):
                previous_version = cached.version
                log = cached.log
            rows = execute_query(_SELECT_UNCOMPACTED_ENTRIES, self._session, name, previous_version, version)
            log.apply_entries(starmap(_decode_entry, rows))
            for (number,) in execute_query("SELECT number FROM runs WHERE id = ?", self._run_id):
                cache[self._session, name] = _CachedHistory(version, log, number)
            if len(cache) > _MAX_CACHED_CONVERSATIONS:
                del cache[next(iter(cache))]
            return log.list_messages()

    def save_turn(self, name: str, turn: SessionTurn, only_if_saved: bool = False) -> None:
        with _convert_store_errors(), self._store.begin_transaction() as connection:
            entries = self._read_run_entries(name, turn.base_version)
            if entries and entries[0].run_key is None:
                return  # release 0.2.0 was killed right after its insert, and the run has been resumed
            if not should_save_turn(turn, saved := _merge_deltas(entries), only_if_saved):
                return
            columns = (self._session, name, self._run_id, turn.base_version)
            if turn.compacted_history is not None:
                connection.execute(_INSERT_ENTRY, (*columns, True, 0, encode_json(turn.compacted_history)))
            delta = turn.to_delta(saved)
            connection.execute(_INSERT_ENTRY, (*columns, False, delta.offset, encode_json(delta.messages)))

    def stop_paused_turns(self) -> None:
        """Mark the turns that the run saved at a pause as stopped."""
        with _convert_store_errors():
            for name, base_version in self._store.execute_query(_SELECT_RUN_CONVERSATIONS, self._session, self._run_id):
                if turn := _merge_deltas(self._read_run_entries(name, base_version)):
                    self.save_turn(name, turn.mark_stopped())

    def _read_run_entries(self, name: str, base_version: int) -> list[LogEntry]:
        rows = self._store.execute_query(_SELECT_RUN_ENTRIES, self._session, name, base_version, self._run_id)
        return list(starmap(_decode_entry, rows))


def _decode_entry(
    version: int, base_version: int, run_number: int | None, afresh: int, offset: int, data: bytes
) -> LogEntry:
    messages = _decode_messages(data)
    if afresh:
        return LogEntry(version, None, SessionTurn(base_version, (), compacted_history=messages))
    run_key = None if run_number is None else (run_number, "")
    return LogEntry(version, run_key, SessionTurn(base_version, messages, offset=offset))


def _merge_deltas(entries: list[LogEntry]) -> SessionTurn | None:
    """Return the turn that the `entries` of one run form, or None if there are none."""
    turn = None
    for entry in entries:
        turn = entry.turn.apply_to(turn)
    return turn


@contextmanager
def _convert_store_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise StoreError(error.message) from None
