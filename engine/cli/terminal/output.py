"""Line-oriented terminal output. Control characters in text from files and models are always escaped."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

lazy import regex

from engine.language.diagnostics import Diagnostic, Position
from engine.language.errors import EngineError, UsageError
from engine.language.sources import read_text, shorten_path
from engine.language.values import Json, to_json
lazy from engine.runtime.redaction.tool_output import ToolOutputFilter

STYLE_CODES = frozendict(bold=1, dim=2, red=31, green=32, yellow=33, magenta=35, cyan=36)
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# `(*SKIP)(*FAIL)` excludes the sequences in which such a character has a visible effect.
_INVISIBLE_CHARACTER_PATTERN = r"""(?x)
    (?: \p{Emoji} \ufe0f? (?<=[^\x00-\x7f]) \u200d (?=\p{Extended_Pictographic})  # a joiner in an emoji
      | \p{Emoji} \ufe0f  # an emoji presentation selector
      | (?=[\p{L}\p{M}]) [\u0600-\u0dff] [\u200c\u200d] (?=[\u0600-\u0dff])  # a joiner in an Arabic or Indic word
    ) (*SKIP)(*FAIL)
    | [\p{Cf}\p{Default_Ignorable_Code_Point}\p{Zl}\p{Zp}]
"""
_EXCERPT_WIDTH = 160


def escape_control_characters(text: str) -> str:
    """Replace control characters with JSON escapes, so that they can neither move the cursor nor reorder a line."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def escape_invisible_characters(text: str) -> str:
    """Replace zero-width, tag and other invisible characters with JSON escapes, so that they cannot hide text."""
    if text.isascii():
        return text
    return regex.sub(_INVISIBLE_CHARACTER_PATTERN, lambda match: json.dumps(match[0])[1:-1], text)


def supports_ansi(stream: TextIO) -> bool:
    """Return whether `stream` is a terminal on which ANSI escape sequences are enabled."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def apply_style(text: str, style: str | None, stream: TextIO) -> str:
    """Escape `text`, and apply `style`, a key of `STYLE_CODES`, if `stream` supports it."""
    escaped = escape_control_characters(text)
    return f"\x1b[{STYLE_CODES[style]}m{escaped}\x1b[0m" if style and supports_ansi(stream) else escaped


def print_message(text: str, style: str | None = None, stream: TextIO | None = None) -> None:
    """Print `text`, escaped and styled, to `stream`, which defaults to standard error."""
    stream = stream or sys.stderr
    print(apply_style(text, style, stream), file=stream)


def print_json(value: Json) -> None:
    """Print `value` to standard output as indented JSON."""
    print(escape_control_characters(to_json(value, indent=2)))


class _InterceptedStream:
    def __init__(self, stream: TextIO, before_write: Callable[[str], str]) -> None:
        self._stream = stream
        self._before_write = before_write

    def write(self, text: str) -> int:
        self._stream.write(self._before_write(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def intercept_output(before_write: Callable[[str], str]) -> Iterator[None]:
    """Pass each write to `sys.stdout` or `sys.stderr` through `before_write`, and the result to standard error."""
    stream = cast(TextIO, _InterceptedStream(sys.stderr, before_write))
    with redirect_stderr(stream), redirect_stdout(stream):
        yield


class _RedactingStream(_InterceptedStream):
    """Redacts a tool's text in order with other output, and sends its bytes and subprocesses to `output_filter`."""

    def __init__(self, stream: TextIO, output_filter: ToolOutputFilter) -> None:
        super().__init__(stream, self._redact_text)
        self._filter = output_filter
        self._redact_chunk = output_filter.create_stream_redactor()
        self._has_tool_text = False

    @property
    def buffer(self) -> BinaryIO:
        if self._filter.is_tool_output:
            return open(2, "wb", buffering=0, closefd=False)
        return self._stream.buffer

    def fileno(self) -> int:
        return 2 if self._filter.is_tool_call else self._stream.fileno()

    def release_tool_text(self) -> None:
        """Write the text that was buffered because it could be the start of a secret."""
        if self._has_tool_text:
            self._has_tool_text = False
            self._stream.write(self._redact_chunk("", True))

    def _redact_text(self, text: str) -> str:
        if self._filter.is_tool_output:
            self._has_tool_text = True
            return self._redact_chunk(text, False)
        self.release_tool_text()
        return text


@contextmanager
def reserve_stdout() -> Iterator[None]:
    """Redirect the output of Python tools and their subprocesses to standard error, with secrets redacted."""
    with ExitStack() as stack:
        original_stdout_fd = os.dup(1)
        stack.callback(os.close, original_stdout_fd)
        stack.callback(os.dup2, original_stdout_fd, 1)
        os.dup2(2, 1)
        # The engine's own output uses a duplicate, which remains a terminal when the filter replaces descriptor 2.
        stderr_fd = os.dup(2)
        stack.callback(os.close, stderr_fd)
        stderr: TextIO = sys.stderr
        if stderr == sys.__stderr__:
            stderr = stack.enter_context(open(stderr_fd, "w", 1, stderr.encoding, stderr.errors, closefd=False))
        stream = _RedactingStream(stderr, stack.enter_context(ToolOutputFilter(stderr_fd)))
        stack.callback(stream.release_tool_text)
        stack.enter_context(redirect_stderr(cast(TextIO, stream)))
        stack.enter_context(redirect_stdout(cast(TextIO, stream)))
        yield


def write_file(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, creating parent directories. Raises `UsageError` on failure."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, as in `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_position(position: Position) -> str:
    """Return `position` as `file:line:column`."""
    return f"{shorten_path(position.file)}:{position.line}:{position.column}"


def print_diagnostics(diagnostics: Sequence[Diagnostic], stream: TextIO) -> None:
    """Print each diagnostic to `stream`, with its source excerpt and hint."""
    for diagnostic in diagnostics:
        location = apply_style(format_position(diagnostic.position), "bold", stream)
        color = "red" if diagnostic.severity == "error" else "yellow"
        label = apply_style(f"{diagnostic.severity}[{diagnostic.code}]", color, stream)
        print(f"{location}: {label}: {escape_control_characters(diagnostic.message)}", file=stream)
        _print_excerpt(diagnostic.position, stream)
        print_message(f"  hint: {diagnostic.hint}\n", "cyan", stream)


def print_error(error: EngineError) -> None:
    """Print `error` to standard error, with a source excerpt if it has a position."""
    if isinstance(error, UsageError):
        print_message(f"error: {error}", "red")
    elif error.position:
        print_error_at(error.position, str(error))
    else:
        print_message(str(error), "red")


def print_error_at(position: Position, message: str) -> None:
    """Print `message` and the source excerpt at `position` to standard error."""
    print_message(f"{format_position(position)}: {message}", "red")
    _print_excerpt(position, sys.stderr)


def _print_excerpt(position: Position, stream: TextIO) -> None:
    lines = _read_source_lines(position.file)
    if position.line > len(lines):
        return
    start = position.column - _EXCERPT_WIDTH // 2 if position.column > _EXCERPT_WIDTH else 0
    excerpt = lines[position.line - 1][start : start + _EXCERPT_WIDTH].replace("\t", " ")
    gutter = f"{position.line:4}"
    print_message(f"{gutter} | {excerpt}", stream=stream)
    print_message(f"{' ' * len(gutter)} | {' ' * (position.column - 1 - start)}^", stream=stream)


@lru_cache(maxsize=8)
def _read_source_lines(file: str) -> list[str]:
    try:
        return read_text(Path(file)).split("\n")
    except UsageError:
        return []
