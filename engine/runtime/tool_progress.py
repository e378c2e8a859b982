"""Forwarding what a running tool reports as `ToolProgress` events."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from engine.runtime.redaction.redactor import Redactor


class ToolProgressReporter:
    """Passes the redacted progress of one tool call to `emit_text`, on the event loop, until it is closed."""

    def __init__(self, emit_text: Callable[[str], object], redactor: Redactor) -> None:
        self._emit_text = emit_text
        self._redactor = redactor
        self._loop = asyncio.get_running_loop()
        self._loop_thread_id = threading.get_ident()
        self._pending_lines: deque[str] = deque()
        self._buffered_text = ""  # may be the first lines of a multi-line secret
        self._is_closed = False

    def report_progress(self, text: str) -> None:
        """Report `text` as one or more complete lines. Any thread may call this."""
        if self._is_closed:
            return
        self._pending_lines.append(text if text.endswith("\n") else f"{text}\n")
        if threading.get_ident() == self._loop_thread_id:
            self._forward_pending_lines()
        else:
            with suppress(RuntimeError):  # an abandoned thread outlived the event loop
                self._loop.call_soon_threadsafe(self._forward_pending_lines)

    def close(self) -> None:
        """Forward the pending reports, except for an incomplete secret, and ignore later ones."""
        self._forward_pending_lines()
        self._is_closed = True

    def _forward_pending_lines(self) -> None:
        if self._is_closed or not self._pending_lines:
            return
        lines = "".join([self._pending_lines.popleft() for _ in range(len(self._pending_lines))])
        text: str = self._redactor.redact_tool_output(self._buffered_text + lines)
        end = len(text)
        if partial_length := self._redactor.get_partial_secret_length(text):
            end = text.rfind("\n", 0, end - partial_length) + 1
        self._buffered_text = text[end:]
        if end:
            self._emit_text(text[:end])
