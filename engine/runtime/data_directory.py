"""The directory that holds the run store and the memory store."""

from contextlib import suppress
from pathlib import Path

from engine.language.errors import UsageError


def is_private_name(name: str) -> bool:
    """Return whether a file or directory with this name is private: no tool may access it."""
    return name[0] == "." and (name.casefold().startswith(".env") or name.casefold() == ".engine")


def ensure_data_directory(directory: Path) -> Path:
    """Create `directory`, private to its owner and ignored by git, and return it. Safe for concurrent processes.

    A non-empty directory is not modified, because it may hold the user's own files. Raises `UsageError` on failure.
    """
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if next(directory.iterdir(), None) is None:
            with suppress(PermissionError):  # a mounted volume can be writable but owned by another user
                directory.chmod(0o700)
            with suppress(FileExistsError), (directory / ".gitignore").open("x", encoding="utf-8") as file:
                file.write("*\n")
    except OSError as error:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        message = f"cannot store runs in {directory}: {reason}; set ENGINE_HOME to a writable directory"
        raise UsageError(message) from None
    return directory
