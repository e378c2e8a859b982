"""Where a run's memories and search indexes are kept, and which runs share memories by default."""

import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
lazy import sqlite3

import msgspec

from engine.runtime.data_directory import ensure_data_directory

MEMORY_FILENAME = "memory.db"
_LOCK_TIMEOUT_SECONDS = 30
_UNNAMED_SESSION_PATTERN = re.compile(r"unnamed-[0-9a-f]{12}")
_USER_SESSION_PATTERN = re.compile(r"thread-[0-9a-f]{32}@(.+)", re.DOTALL)


def generate_unnamed_session() -> str:
    """Return a unique session id that shares conversations, but has the memories of a run with no session."""
    return f"unnamed-{os.urandom(6).hex()}"


def format_user_session(user_id: str, thread_id: str) -> str:
    """Return the id of a session that has its own conversations, and the memories of the session `user_id`."""
    return f"thread-{sha256(thread_id.encode()).hexdigest()[:32]}@{user_id}"


def get_session_owner(session: str | None) -> str | None:
    """Return the `user_id` of a session from `format_user_session`, and None for any other."""
    match = _USER_SESSION_PATTERN.fullmatch(session or "")
    return match[1] if match else None


class MemoryStore:
    """The memories of a run of the root machine `machine_name`. Unless `is_persistent`, they end with the run.

    Unless `is_scoped`, the default scope is `shared`.
    """

    def __init__(
        self, machine_name: str = "", session: str | None = None, is_persistent: bool = True, is_scoped: bool = True
    ) -> None:
        self._is_scoped = is_scoped
        self._machine_name = machine_name
        self._session = session
        self._is_persistent = is_persistent
        self._lock = threading.Lock()
        self._transient_databases: dict[str, sqlite3.Connection] = {}

    @property
    def default_scope(self) -> str | bytes:
        """The scope of a call that names none. It is a BLOB, which in SQLite equals no scope that is given as text."""
        if not self._is_scoped:
            return "shared"
        is_named = self._session and not _UNNAMED_SESSION_PATTERN.fullmatch(self._session)
        owner = get_session_owner(self._session) or self._session
        return msgspec.json.encode([self._machine_name, owner if is_named else None])

    def is_file_missing(self, data_directory: Path) -> bool:
        """Return whether `open_database` would create a file."""
        return self._is_persistent and not (data_directory / MEMORY_FILENAME).exists()

    @contextmanager
    def open_database(self, data_directory: Path, filename: str = MEMORY_FILENAME) -> Iterator[sqlite3.Connection]:
        """Yield a connection in autocommit mode. Raises `UsageError` if `data_directory` cannot be created."""
        if self._is_persistent:
            path = ensure_data_directory(data_directory) / filename
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)  # the directory may be readable by other users
            with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None)) as database:
                yield database
        else:
            with self._lock:
                if filename not in self._transient_databases:
                    self._transient_databases[filename] = self._create_transient_database()
                yield self._transient_databases[filename]

    def _create_transient_database(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        database.execute("PRAGMA temp_store = MEMORY")
        weakref.finalize(self, database.close)
        return database
