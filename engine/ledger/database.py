"""The store's SQLite database: its connection settings, migration and errors."""

import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from engine.language.errors import RunStoppedError, UsageError
from engine.ledger.schema import MIGRATIONS

FORMAT_VERSION = len(MIGRATIONS)
DATABASE_FILENAME = "runs.db"
_BUSY_TIMEOUT_SECONDS = 60  # how long to wait for another process's write


class StoreError(RunStoppedError):
    """A record could not be written, so the run must stop."""

    def __init__(self, message: str) -> None:
        super().__init__("failed", message)


def open_database(path: Path) -> sqlite3.Connection:
    """Connect to the database at `path`, creating or migrating it. Raises `UsageError` if its format is too new."""
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)  # the directory may be readable by other users
    connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        version = _read_format_version(connection, path)
        # A commit survives a process crash. Only the commit before a non-idempotent call is also synced to disk.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA fullfsync = ON")  # on macOS, a plain `fsync` does not flush the drive's cache
        if version == 0:
            _configure_new_database(connection)
        if version < FORMAT_VERSION:
            _migrate_database(connection, path)
        connection.executescript("PRAGMA wal_autocheckpoint = 600; PRAGMA journal_size_limit = 650000")
    except BaseException:
        connection.close()
        raise
    return connection


def format_database_error(error: sqlite3.Error | OSError, path: Path) -> str:
    """Return a message for an `error` of the database at `path`, with a hint on how to fix it."""
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
            hint = "check the free disk space; existing records are intact"
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB | sqlite3.SQLITE_ERROR:
            hint = "it is corrupt and was left unmodified; move it to start a new store"
        case sqlite3.SQLITE_BUSY:
            hint = "it is locked by another process"
        case _:
            hint = "set ENGINE_HOME to a writable directory"
    return f"cannot use the run store {path} ({error}): {hint}"


def _read_format_version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise UsageError(
            f"the run store {path} has format {version}, from a newer release, and this release supports up to "
            f"format {FORMAT_VERSION}; upgrade engine, or set ENGINE_HOME to another directory"
        )
    return version


def _migrate_database(connection: sqlite3.Connection, path: Path) -> None:
    """Upgrade to `FORMAT_VERSION` in one transaction, so that a failure leaves the previous format intact."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        version = _read_format_version(connection, path)  # another process may have migrated it before the lock
        for statements in MIGRATIONS[version:]:
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _configure_new_database(connection: sqlite3.Connection) -> None:
    # Each commit writes a whole page, and most records are a few hundred bytes.
    connection.execute("PRAGMA page_size = 1024")
    enable_write_ahead_log(connection)


def enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Switch to WAL mode, waiting for any other process that is doing the same."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # this pragma ignores the busy timeout
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
