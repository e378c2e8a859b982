"""Reading and caching of source files."""

from contextlib import suppress
from pathlib import Path

from engine.language import limits
from engine.language.errors import UsageError


def read_text(path: Path | None, limit: int = limits.FILE_BYTES) -> str:
    """Return the text of `path`, or of standard input if it is None, with no byte order mark and with `\\n` newlines.

    Raises `UsageError` if the file is unreadable, is not UTF-8 or has more than `limit` bytes.
    """
    name = path or "standard input"
    try:
        with open(path or 0, "rb", closefd=bool(path)) as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > limit:
        raise UsageError(f"{name} is larger than the limit of {limit // limits.MIB} MiB")
    if b"\0" not in data:  # UTF-16 with no byte order mark can decode as UTF-8 with a NUL after each letter
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    raise UsageError(f"{name} is not UTF-8 text; save it as UTF-8")


def shorten_path(file: str | Path) -> str:
    """Return `file` relative to the current directory if it is inside it, and otherwise unchanged."""
    path = Path(file)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class SourceCache:
    """The text of every machine, include and schema that one load reads, cached by path."""

    def __init__(self) -> None:
        self.texts: dict[Path, str] = {}

    def read_source(self, path: Path) -> str:
        """Return the text of `path`, reading it on first use. Raises `UsageError`."""
        if path not in self.texts:
            self.texts[path] = read_text(path)
        return self.texts[path]
