"""Leases on runs. A lease is a file lock, which the operating system releases however its process ends.

The locks are SQLite's, because they are portable and also exclude other threads of the same process.
"""

import os
import sqlite3
import weakref
from contextlib import closing, suppress
from pathlib import Path


class Lease:
    """A lock in `data_directory`, identified by `token` and held until this object is garbage-collected."""

    def __init__(self, data_directory: Path) -> None:
        self.token = os.urandom(8).hex()
        path = _get_lock_path(data_directory, self.token)
        weakref.finalize(self, _release_lock, acquire_file_lock(path), path, os.getpid())


def acquire_file_lock(path: Path) -> sqlite3.Connection:
    """Lock `path` until the returned connection is closed. Raises `BlockingIOError` if it is already locked."""
    path.parent.mkdir(exist_ok=True)
    lock = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        lock.close()
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise BlockingIOError(f"{path} is locked") from None
        raise
    return lock


def is_lease_held(data_directory: Path, token: str) -> bool:
    """Return whether the lease `token` is still held. If it is not, delete its lock file."""
    path = _get_lock_path(data_directory, token)
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as lock:
            lock.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            return True
        if path.exists():
            raise
    with suppress(OSError):
        path.unlink()
    return False


def _get_lock_path(data_directory: Path, token: str) -> Path:
    return data_directory / "owners" / token


def _release_lock(lock: sqlite3.Connection, path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must not release its parent's lease
        lock.close()
        with suppress(OSError):
            path.unlink()
