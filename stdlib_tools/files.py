"""The `read_file`, `write_file` and `edit_file` tools."""

import errno
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.values import Json
from engine.runtime.tool import Arguments, OutcomeUnknownError, ToolContext, ToolMetadata, define_standard_tool

from .encoding import BOM, detect_encoding, detect_file_encoding
from .output_limits import check_output_size
from .search import build_not_found_error
from .workspace import Workspace, WorkspacePath, translate_os_errors

# Tools run in threads. Without the lock, concurrent edits of one file would lose an update.
_WRITE_LOCK = threading.Lock()


def check_read_permission(context: ToolContext, arguments: Arguments) -> WorkspacePath:
    """Resolve the `path` argument. Raises a `permission` error if the `read` rules reject it."""
    return Workspace(context, "read").resolve_file(arguments["path"])


def _check_write_permission(context: ToolContext, arguments: Arguments) -> WorkspacePath:
    return Workspace(context, "write").resolve_file(arguments["path"])


@define_standard_tool(ToolMetadata("read", check_read_permission, read_only=True, hermetic=True))
def read_file(context: ToolContext, path: str, offset: int | None, limit: int | None) -> Json:
    target = Workspace(context, "read").resolve_file(path)
    with translate_os_errors(target):
        require_file(context, target)
        try:
            with target.path.open(encoding=detect_file_encoding(target.path)) as file:
                if file.read(1) != BOM:
                    file.seek(0)
                _skip_lines(target, file, (offset or 1) - 1)
                read_all = offset is None and limit is None
                content = file.read(limits.TOOL_OUTPUT_BYTES + 1) if read_all else "".join(_read_lines(file, limit))
        except UnicodeDecodeError:
            raise _build_not_text_error(target) from None
    if "\0" in content:
        raise _build_not_text_error(target)
    check_output_size(len(content.encode()), f"`{target}`", "read fewer lines with `offset` and `limit`")
    return {"content": content}


@define_standard_tool(
    ToolMetadata(
        "write", _check_write_permission, idempotent=lambda arguments: not arguments.get("append"), hermetic=True
    )
)
def write_file(context: ToolContext, path: str, content: str, append: bool | None) -> Json:
    target = Workspace(context, "write").resolve_file(path)
    if path.endswith("/"):
        raise EngineError("tool", f"`{target}/` names a directory; add the name of a file")
    with translate_os_errors(target), _WRITE_LOCK:
        if target.path.exists():
            require_file(context, target)
        target.path.parent.mkdir(parents=True, exist_ok=True)
        if append:
            data = _append_text(target.path, content)
        else:
            data = content.encode()
            _write_atomically(target.path, data)
    return {"path": str(target), "bytes": len(data)}


@define_standard_tool(ToolMetadata("write", _check_write_permission, hermetic=True))
def edit_file(context: ToolContext, path: str, old: str, new: str) -> Json:
    target = Workspace(context, "write").resolve_file(path)
    with translate_os_errors(target), _WRITE_LOCK:
        require_file(context, target)
        check_output_size(target.path.stat().st_size, f"`{target}`", "it is too large to edit")
        data = target.path.read_bytes()
        encoding = detect_encoding(data)
        errors = "surrogateescape" if encoding == "utf-8" else "strict"  # preserves legacy code page bytes
        try:
            text = data.decode(encoding, errors)
        except UnicodeDecodeError:
            raise _build_not_text_error(target) from None
        _write_atomically(target.path, _apply_edit(target, text, old, new).encode(encoding, errors))
    return {"path": str(target)}


def require_file(context: ToolContext, target: WorkspacePath) -> None:
    """Raise a `tool` error unless `target` is a regular file. Opening a pipe or a device could block indefinitely."""
    try:
        mode = target.path.stat().st_mode
    except FileNotFoundError:
        raise build_not_found_error(context, target) from None
    if not stat.S_ISREG(mode):
        file_type = "a directory" if stat.S_ISDIR(mode) else "a pipe, socket or device"
        raise EngineError("tool", f"`{target}` is {file_type}, not a file")


def _build_not_text_error(target: WorkspacePath) -> EngineError:
    return EngineError("tool", f"`{target}` is binary, or text that is neither UTF-8 nor marked as UTF-16 or UTF-32")


def _skip_lines(target: WorkspacePath, file: TextIO, count: int) -> None:
    # A read of fewer than `count` characters cannot contain `count` newlines, so it never skips too far.
    while count and (chunk := file.read(min(count - 1, limits.MIB)) + file.readline(limits.MIB)):
        if "\0" in chunk:
            raise _build_not_text_error(target)
        count -= chunk.count("\n")


def _read_lines(file: TextIO, limit: int | None) -> Iterator[str]:
    """Yield up to `limit` lines, stopping once the output limit is exceeded. A longer line is never fully read."""
    chunks = iter(lambda: file.readline(limits.TOOL_OUTPUT_BYTES + 1), "")
    size = 0
    for chunk in islice(chunks, limit and min(limit, limits.TOOL_OUTPUT_BYTES + 1)):
        yield chunk
        if (size := size + len(chunk)) > limits.TOOL_OUTPUT_BYTES:
            return


def _apply_edit(target: WorkspacePath, text: str, old: str, new: str) -> str:
    if "\0" in text:
        raise _build_not_text_error(target)
    start, end = _find_unique_span(target, text, _normalize_newlines(old))
    newline = "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"
    return text[:start] + _normalize_newlines(new).replace("\n", newline) + text[end:]


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n")


def _find_unique_span(target: WorkspacePath, text: str, old: str) -> tuple[int, int]:
    """Return the start and end of the only occurrence of `old` in `text`, treating CRLF as LF."""
    normalized = _normalize_newlines(text)
    start = normalized.find(old)
    if start < 0:
        raise EngineError("tool", f"`old` is not in `{target}`; read the file and copy the text exactly, spaces too")
    if (second_start := normalized.find(old, start + 1)) >= 0:
        first_line, second_line = (normalized.count("\n", 0, index) + 1 for index in (start, second_start))
        locations = f"it is on line {first_line} and again on line {second_line}"
        raise EngineError("tool", f"`old` is not unique in `{target}`: {locations}; include more of the text around it")
    return _to_original_index(text, start), _to_original_index(text, start + len(old))


def _to_original_index(text: str, index: int) -> int:
    """Map `index` in the newline-normalized text to the corresponding index in `text`."""
    for newline in re.finditer("\r\n", text):
        if newline.start() >= index:
            break
        index += 1
    return index


def _append_text(path: Path, content: str) -> bytes:
    """Append `content` in the file's encoding, and return the appended bytes."""
    exists = path.exists()
    data = content.encode(detect_file_encoding(path) if exists and os.access(path, os.R_OK) else "utf-8")
    if exists and path.stat().st_nlink > 1:  # other hard links may be protected, or outside the workspace
        _write_atomically(path, data, append=True)
    else:
        _append_in_place(path, data)
    return data


def _append_in_place(path: Path, data: bytes) -> None:
    """Raises `OutcomeUnknownError` if only a part of `data` could be written."""
    written_count = 0
    with path.open("ab", buffering=0) as file:
        try:
            while written_count < len(data):
                written_count += file.write(data[written_count:])
        except OSError as error:
            if not written_count:
                raise
            message = f"only {written_count} of {len(data)} bytes were appended to `{path.name}`: {error.strerror}"
            raise OutcomeUnknownError(message) from None


def _write_atomically(path: Path, data: bytes, append: bool = False) -> None:
    """Write `data` through a temporary file and a rename, so that readers never see partial content."""
    exists = path.exists()
    if exists and not os.access(path, os.W_OK):  # a rename would ignore that the file is read-only
        raise PermissionError(errno.EACCES, "the file is read-only")
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if exists:
                shutil.copymode(path, temporary_path)
            if append:
                with path.open("rb") as existing_file:
                    shutil.copyfileobj(existing_file, file)
            file.write(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
