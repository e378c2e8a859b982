"""Redacting what tools write to this process's standard streams: text, bytes, and the output of subprocesses."""

import codecs
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
lazy import fcntl

from engine.runtime.redaction.redactor import Redactor

_PIPE_BYTES = 1 << 20  # a library that holds the GIL while it writes more than this would block the reader
_is_in_tool_call: ContextVar[bool | None] = ContextVar("is_in_tool_call", default=None)  # None in a new thread
_active_filters: list[ToolOutputFilter] = []


class ToolCallMarker:
    """Marks the current task's output as a tool's, and adds the secrets of `redactor` to each active filter.

    It is entered for every tool call, where a generator-based context manager would cost several times as much.
    """

    __slots__ = ("_was_in_tool_call",)

    def __init__(self, redactor: Redactor) -> None:
        for output_filter in _active_filters:
            output_filter.add_secrets(redactor)
        self._was_in_tool_call = _is_in_tool_call.get()

    def __enter__(self) -> None:
        _is_in_tool_call.set(True)

    def __exit__(self, *_: object) -> None:
        _is_in_tool_call.set(self._was_in_tool_call)  # `reset` would raise when an abandoned call is garbage-collected


class ToolOutputFilter:
    """While it is entered, redacts the secrets of every tool call so far from what is written to descriptors 1 and 2.

    The descriptors become a pipe to `output_fd` at the first call that has a secret, so other runs keep their terminal.
    """

    def __init__(self, output_fd: int) -> None:
        self._output_fd = output_fd
        self._redactor = Redactor({})
        self._cleanup = ExitStack()

    def __enter__(self) -> ToolOutputFilter:
        _active_filters.append(self)
        self._cleanup.enter_context(_is_in_tool_call.set(False))
        return self

    def __exit__(self, *_: object) -> None:
        _active_filters.remove(self)
        self._cleanup.close()

    @property
    def is_tool_call(self) -> bool:
        """Whether the caller is inside a tool call."""
        return bool(_is_in_tool_call.get())

    @property
    def is_tool_output(self) -> bool:
        """Whether a write by the caller may contain a secret. A tool's own thread inherits no context variable."""
        is_unknown_thread = _is_in_tool_call.get() is None and threading.current_thread() is not threading.main_thread()
        return bool(self._redactor.secrets) and (self.is_tool_call or is_unknown_thread)

    def add_secrets(self, redactor: Redactor) -> None:
        """Also redact the secrets of `redactor`."""
        if redactor.secrets.items() <= self._redactor.secrets.items():
            return
        if not self._redactor.secrets:
            self._cleanup.enter_context(self._redirect_descriptors())
        self._redactor = Redactor({**self._redactor.secrets, **redactor.secrets})

    def create_stream_redactor(self) -> Callable[[str, bool], str]:
        """Return a function of a stream's next chunk and whether it is final, which joins a secret across chunks."""
        buffered_text = ""

        def redact_chunk(chunk: str, is_final: bool) -> str:
            nonlocal buffered_text
            text: str = self._redactor.redact_tool_output(buffered_text + chunk)
            end = len(text) - (0 if is_final else self._redactor.get_partial_secret_length(text))
            buffered_text = text[end:]
            return text[:end]

        return redact_chunk

    @contextmanager
    def _redirect_descriptors(self) -> Iterator[None]:
        read_fd, write_fd = os.pipe()
        if sys.platform == "linux":
            with suppress(OSError):  # over the user's quota
                fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        end_marker = os.urandom(16)  # a background process that inherited the pipe would delay its end of file
        reader = threading.Thread(target=self._forward_output, args=(read_fd, end_marker), daemon=True)
        reader.start()
        for fd in (1, 2):
            os.dup2(write_fd, fd)
        try:
            yield
        finally:
            for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
                with suppress(OSError, ValueError):
                    stream.flush()
            for fd in (1, 2):
                os.dup2(self._output_fd, fd)
            os.write(write_fd, end_marker)
            reader.join()
            os.close(write_fd)
            os.close(read_fd)

    def _forward_output(self, read_fd: int, end_marker: bytes) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        redact_chunk = self.create_stream_redactor()
        is_final = False
        while not is_final:
            data, marker, _ = os.read(read_fd, _PIPE_BYTES).partition(end_marker)  # each read empties the pipe
            is_final = bool(marker)
            with suppress(OSError), open(self._output_fd, "wb", closefd=False) as output:
                output.write(redact_chunk(decoder.decode(data, is_final), is_final).encode())
