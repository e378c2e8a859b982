"""The response cache: model responses by endpoint, request and sample. It holds hashes of requests, never requests."""

import asyncio
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.language import limits
from engine.language.errors import UsageError
from engine.language.nodes import ModelSpec
from engine.ledger.codec import compute_model_request_hash
from engine.ledger.database import enable_write_ahead_log
from engine.ledger.history import RunHistory
from engine.ledger.records import compute_digest, encode_json
from engine.models.endpoints import resolve_endpoint
from engine.models.local.server import is_local
from engine.runtime.data_directory import ensure_data_directory
from engine.runtime.events import Notice, TextDelta
from engine.runtime.model import Done, Error, Message, ModelRequest, Usage
from engine.runtime.model_client import ModelBackend, StreamListener
from engine.runtime.redaction.redactor import Redactor

CACHE_FILENAME = "cache.db"
SIZE_VARIABLE = "ENGINE_CACHE_MIB"
_DEFAULT_SIZE_MIB = 256
_RECENCY_RESOLUTION_SECONDS = 3600  # a hit writes nothing if the entry was used more recently than this
_SCHEMA = """
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = 1048576;
CREATE TABLE IF NOT EXISTS responses (key BLOB PRIMARY KEY, used REAL NOT NULL, entry BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS responses_by_use ON responses (used);
"""
_SELECT_SIZE = """
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DELETE_OLDEST = """
DELETE FROM responses WHERE rowid IN
(SELECT rowid FROM responses ORDER BY used LIMIT (SELECT count(*) / 10 + 1 FROM responses))
"""

type Sample = tuple[int, int]  # the repeat number, and how often the run has sent the request before


class CacheEntry(Struct, frozen=True):
    """A response, with the usage and the duration of the call that produced it."""

    message: Message
    usage: Usage
    seconds: float

    def to_response(self) -> Done:
        """Return the response of a hit, whose usage is all saved."""
        usage = self.usage
        return Done(
            self.message,
            Usage(
                input_tokens=None if usage.tokens is None else 0,
                output_tokens=None if usage.tokens is None else 0,
                cost=None if usage.cost is None else 0.0,
                cache_hits=1,
                saved_tokens=usage.tokens,
                saved_cost=usage.cost,
                saved_seconds=self.seconds,
            ),
        )


_decode_entry = msgspec.json.Decoder(CacheEntry).decode


class ResponseCache:
    """The database of responses in `data_directory`. Past `max_bytes`, the least recently used ones are evicted."""

    def __init__(self, data_directory: Path, max_bytes: int) -> None:
        """Raises `UsageError` if the database cannot be opened."""
        self._max_bytes = max_bytes
        self._locks: WeakValueDictionary[tuple[int, bytes], asyncio.Lock] = WeakValueDictionary()
        path = ensure_data_directory(data_directory) / CACHE_FILENAME
        try:
            path.touch(0o600)
            self._connection = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            enable_write_ahead_log(self._connection)
            self._connection.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"cannot use the response cache {path} ({error}); it is safe to delete") from None

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._connection.close()

    def get_lock(self, key: bytes) -> asyncio.Lock:
        """Return the lock that makes this event loop's concurrent requests for `key` share one response."""
        return self._locks.setdefault((id(asyncio.get_running_loop()), key), asyncio.Lock())

    def read_entry(self, key: bytes) -> CacheEntry | None:
        """Return the entry for `key`. An unreadable entry is a miss."""
        with suppress(sqlite3.Error, msgspec.DecodeError):
            for used, entry in self._connection.execute(
                "SELECT used, entry FROM responses WHERE key = ?", (key,)
            ).fetchall():
                if (now := time.time()) - used > _RECENCY_RESOLUTION_SECONDS:
                    self._connection.execute("UPDATE responses SET used = ? WHERE key = ?", (now, key))
                return _decode_entry(entry)
        return None

    def write_entry(self, key: bytes, entry: CacheEntry) -> None:
        """Store `entry`, and evict down to the size limit. Raises `sqlite3.Error`."""
        execute = self._connection.execute
        execute("INSERT OR REPLACE INTO responses VALUES (?, ?, ?)", (key, time.time(), encode_json(entry)))
        while execute(_SELECT_SIZE).fetchall()[0][0] > self._max_bytes and execute(_DELETE_OLDEST).rowcount:
            pass


def open_response_cache(data_directory: Path) -> ResponseCache:
    """Return this process's cache for `data_directory`. Raises `UsageError` for an invalid size limit."""
    size = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_SIZE_MIB)
    if not (size.isascii() and size.isdigit() and len(size) < 10 and int(size)):
        raise UsageError(f"{SIZE_VARIABLE} must be a positive number of MiB, not {size!r}")
    return _open_cache(data_directory, int(size) * limits.MIB, os.getpid())


@lru_cache(maxsize=8)
def _open_cache(data_directory: Path, max_bytes: int, _process_id: int) -> ResponseCache:
    return ResponseCache(data_directory, max_bytes)


class SampleCounter:
    """Numbers a run's identical requests, so that a retry or a vote gets an independent response for each."""

    def __init__(self, repeat_number: int, history: RunHistory) -> None:
        self._repeat_number = repeat_number
        records = (record for record in history.records if record.kind == "model" and record.outcome == "answered")
        self._counts = Counter(record.request_hash for record in records)

    def count_request(self, request: ModelRequest) -> Sample:
        """Return the sample that `request` asks for."""
        request_hash = compute_model_request_hash(request)
        self._counts[request_hash] += 1
        return self._repeat_number, self._counts[request_hash] - 1


class CachingBackend:
    """A `ModelBackend` that sends only the requests that `cache` has no response for to `inner`."""

    def __init__(
        self,
        inner: ModelBackend,
        cache: ResponseCache,
        redactor: Redactor,
        get_sample: Callable[[ModelRequest], Sample],
    ) -> None:
        self._inner = inner
        self._cache = cache
        self._redactor = redactor
        self._get_sample = get_sample

    async def complete_request(self, request: ModelRequest, emit: StreamListener) -> Done | Error:
        """An error, a fallback's response and a response that contains a secret are never stored."""
        key = _compute_key(request, self._get_sample(request))
        async with self._cache.get_lock(key):
            if entry := self._cache.read_entry(key):
                if entry.message.text:
                    emit(TextDelta(entry.message.text))
                return entry.to_response()
            start_time = time.monotonic()
            response = await self._inner.complete_request(request, emit)
            if isinstance(response, Done) and self._is_cacheable(request, response.message):
                entry = CacheEntry(response.message, response.usage, time.monotonic() - start_time)
                try:
                    self._cache.write_entry(key, entry)
                except sqlite3.Error as error:  # the response has been paid for, so the run continues with it
                    emit(Notice(f"cannot write to the response cache: {error}"))
            return response

    def _is_cacheable(self, request: ModelRequest, message: Message) -> bool:
        is_from_fallback = bool(request.model.fallback) and message.origin != request.model.name
        return not is_from_fallback and self._redactor.redact(message) == message


def _compute_key(request: ModelRequest, sample: Sample) -> bytes:
    """The settings that only govern retries are omitted, because they cannot change a response."""
    model = replace(request.model, attempts=None, timeout=None, idle_timeout=None)
    return compute_digest(encode_json([_identify_endpoint(model), replace(request, model=model), sample]))


def _identify_endpoint(model: ModelSpec) -> object:
    """Return what the name of `model` stands for: the server's URL, or the version of a weights file."""
    if not is_local(model):
        return resolve_endpoint(model).url
    if (source := (model.name or "").partition(":")[2]).endswith(".gguf"):
        with suppress(OSError):  # otherwise it names a file in a Hugging Face repository
            status = Path(source).expanduser().stat()
            return status.st_size, status.st_mtime_ns
    return None
