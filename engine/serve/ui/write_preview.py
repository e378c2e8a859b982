"""What a pending call of `write_file` or `edit_file` would change."""

import os
from collections.abc import Callable, Mapping
from difflib import unified_diff
from pathlib import Path

from msgspec import Struct

from engine.language.values import Json
from engine.runtime.data_directory import is_private_name

_MAX_FILE_BYTES = 1_000_000
_MAX_LINE_COUNT = 2_000  # the time of `unified_diff` is quadratic


class WritePreview(Struct, frozen=True):
    """The file that a call writes, a sentence on the effect, and the lines of a unified diff."""

    path: str  # absolute, with symlinks resolved
    description: str
    diff_lines: list[str] = []


def build_write_preview(
    arguments: Mapping[str, Json], workspace: Path, data_directory: Path, redact: Callable[[str], str]
) -> WritePreview | None:
    """Return the preview for `arguments`, or None if the path is invalid. It reads only files that a tool may read."""
    try:
        path = Path(os.path.realpath(workspace / arguments["path"]))
        if not path.is_relative_to(workspace):
            return WritePreview(str(path), "The path is outside the workspace.")
        if not path.exists():
            return WritePreview(str(path), "The file does not exist.")
        if arguments.get("append"):
            return WritePreview(str(path), "The call appends to the existing file.")
        is_private = path.is_relative_to(data_directory) or any(map(is_private_name, path.relative_to(workspace).parts))
        old_text = None if is_private else _read_comparable_text(path)
    except OSError, ValueError:
        return None
    if old_text is not None:
        old_text = redact(old_text)  # before it is split, because a secret can span lines
        new_text = arguments.get("content")
        if new_text is None:
            new_text = old_text.replace(arguments["old"], arguments["new"], 1)
        old_lines, new_lines = old_text.split("\n"), new_text.split("\n")
        if max(len(old_lines), len(new_lines)) <= _MAX_LINE_COUNT:
            diff_lines = list(unified_diff(old_lines, new_lines, lineterm=""))[2:]
            description = "The call changes the existing file:" if diff_lines else "The file has this content already."
            return WritePreview(str(path), description, diff_lines)
    return WritePreview(str(path), "The call changes an existing file that is too large, binary or private to compare.")


def _read_comparable_text(path: Path) -> str | None:
    status = path.stat()
    if not path.is_file() or status.st_size > _MAX_FILE_BYTES or status.st_nlink > 1:  # a hard link may be to `.env`
        return None
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        return None
