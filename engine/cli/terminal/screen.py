"""Streams text to standard error: plain in a pipe, and with colour, wrapping and a spinner on a terminal."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import TextIO

lazy from rich.cells import cell_len, set_cell_size

from engine.cli.terminal.output import STYLE_CODES, escape_control_characters, intercept_output, supports_ansi

_SPINNER_FRAMES = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME_SECONDS = 0.08
_SPINNER_DELAY_SECONDS = 0.25  # prevents flicker during short steps and gaps in a stream
_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"
_ERASE_RIGHT = "\x1b[K"


class PlainScreen:
    """Writes to `stream` with no colour, wrapping or spinner."""

    width = 120

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_mid_line = False

    def write_text(self, text: str, style: str, indent: int = 0) -> None:
        """Write `text` in `style`. On a terminal, wrapped rows are indented by `indent` columns."""
        self._write_raw(self._render_text(escape_control_characters(text), style, indent))
        self._is_mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        """Write a newline, unless the cursor is at the start of a line."""
        if self._is_mid_line:
            self.write_text("\n", "dim")

    def set_spinner_label(self, label: str | None) -> None:
        """Set the label of the spinner that a terminal shows while output is idle. None disables the spinner."""

    def _render_text(self, text: str, style: str, indent: int) -> str:
        return text

    def _write_raw(self, text: str) -> None:
        with suppress(OSError):  # the run continues if the reader closes the pipe
            self._stream.write(text)
            self._stream.flush()


class AnsiScreen(PlainScreen):
    """Adds colour, word wrapping and a spinner. It is thread-safe."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        # Imported now, because the spinner thread must not wait for the import lock while it holds `_lock`.
        self._cell_len = cell_len
        self._set_cell_size = set_cell_size
        self._lock = threading.RLock()
        self._column = 0
        self._word = ""  # the current word, which moves to the next row if it overflows
        self._spinner_label: str | None = None
        self._is_spinner_drawn = False
        self._label_set_time = self._last_write_time = time.monotonic()
        self._update_width()

    def write_text(self, text: str, style: str, indent: int = 0) -> None:
        with self._lock:
            self._erase_spinner()
            super().write_text(text, style, indent)
            self._last_write_time = time.monotonic()

    def set_spinner_label(self, label: str | None) -> None:
        with self._lock:
            if label != self._spinner_label:
                self._erase_spinner()
                self._spinner_label = label
                self._label_set_time = time.monotonic()

    def release_line(self) -> None:
        """Prepare for another writer, such as a download bar. The spinner stays off until a label is set again."""
        with self._lock:
            self.set_spinner_label(None)
            self.end_line()

    def animate_spinner(self, stop_event: threading.Event) -> None:
        """Redraw the spinner periodically until `stop_event` is set."""
        while not stop_event.wait(_FRAME_SECONDS):
            with self._lock:
                self._update_width()
                idle_seconds = time.monotonic() - max(self._last_write_time, self._label_set_time)
                if self._spinner_label and idle_seconds > _SPINNER_DELAY_SECONDS:
                    self._draw_spinner(self._spinner_label)

    def _update_width(self) -> None:
        # The last column is unused, because terminals differ in where they leave the cursor after it.
        with suppress(OSError):
            self.width = max((os.get_terminal_size(self._stream.fileno()).columns or 80) - 1, 8)

    def _draw_spinner(self, label: str) -> None:
        seconds = time.monotonic() - self._label_set_time
        frame = _SPINNER_FRAMES[int(seconds / _FRAME_SECONDS) % len(_SPINNER_FRAMES)]
        label = " ".join(escape_control_characters(label).split())
        text = f" {frame}" if self._is_mid_line else f"{frame} {label} {seconds:.0f} s"
        text = self._set_cell_size(text, self.width - self._column).rstrip()
        cursor_command = _RESTORE_CURSOR if self._is_spinner_drawn else _SAVE_CURSOR
        self._write_raw(f"{cursor_command}\x1b[2m{text}\x1b[0m{_ERASE_RIGHT}")
        self._is_spinner_drawn = True

    def _erase_spinner(self) -> None:
        if self._is_spinner_drawn:
            self._write_raw(_RESTORE_CURSOR + _ERASE_RIGHT)
            self._is_spinner_drawn = False

    def _render_text(self, text: str, style: str, indent: int) -> str:
        wrapped = "".join([self._wrap_character(character, indent) for character in text.replace("\t", "    ")])
        return f"\x1b[{STYLE_CODES[style]}m{wrapped}\x1b[0m"

    def _wrap_character(self, character: str, indent: int) -> str:
        if character == "\n":
            self._column = 0
            self._word = ""
            return character
        character_width = 1 if character.isascii() else self._cell_len(character)
        self._word = "" if character == " " else self._word[-self.width :] + character
        self._column += character_width
        return character if self._column <= self.width else self._break_row(character, character_width, indent)

    def _break_row(self, character: str, character_width: int, indent: int) -> str:
        if self._cell_len(self._word) > self.width // 2:  # a long word is split instead of moved
            self._word = character
        word_width = self._cell_len(self._word)
        self._column = indent + word_width
        erase_word = f"\x1b[{word_width - character_width}D{_ERASE_RIGHT}" if word_width > character_width else ""
        return f"{erase_word}\n{' ' * indent}{self._word}"


@contextmanager
def open_screen() -> Iterator[PlainScreen]:
    """Yield the screen for standard error. On a terminal, other output erases the spinner first."""
    if not supports_ansi(sys.stderr):
        yield PlainScreen(sys.stderr)
        return
    screen = AnsiScreen(sys.stderr)
    stop_event = threading.Event()

    def before_write(text: str) -> str:
        screen.release_line()
        return text

    # A thread keeps the spinner moving while an import or a tool blocks the event loop.
    threading.Thread(target=screen.animate_spinner, args=(stop_event,), daemon=True, context=copy_context()).start()
    try:
        with intercept_output(before_write):
            yield screen
    finally:
        stop_event.set()
        screen.release_line()
