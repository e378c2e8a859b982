"""Reading the text of PDF, Office and HTML files, through the subprocess in `document_worker`."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self
lazy import subprocess

from msgspec import Struct

from engine.language import limits
from engine.language.errors import EngineError

_FORMAT_BY_EXTENSION = frozendict(
    {"pdf": "pdf", "docx": "docx", "docm": "docx", "pptx": "pptx", "pptm": "pptx", "html": "html", "htm": "html"}
    | dict.fromkeys(("xlsx", "xlsm", "xlsb", "xls", "ods"), "workbook")
    | dict.fromkeys(("doc", "ppt", "odt", "odp", "epub", "pages", "numbers"), "unsupported")
)
_PAGED_FORMATS = frozenset({"pdf", "pptx", "workbook"})


class DocumentPage(Struct, frozen=True):
    """A page, slide or sheet. `number` counts from 1, and is None in a format that has no pages."""

    number: int | None
    text: str


def get_document_format(path: str) -> str | None:
    """Return the document format that the extension of `path` names, if any."""
    _, dot, extension = path.rpartition(".")
    return _FORMAT_BY_EXTENSION.get(extension.lower()) if dot else None


class DocumentReader:
    """A context manager that reads documents in one subprocess, which starts on first use and after a crash."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_process()

    def read_pages(self, path: str, display_name: str, document_format: str) -> list[DocumentPage]:
        """Return the pages of the file at `path`. Raises a `tool` error naming `display_name` if that fails."""
        try:
            with open(path, "rb") as file:  # noqa: PTH123
                size = os.fstat(file.fileno()).st_size
            if document_format == "unsupported":
                response = {"error": "is in a format that cannot be read; convert it to PDF, DOCX, PPTX or XLSX"}
            elif size > limits.DOCUMENT_BYTES:
                response = {"error": f"is past the limit of {limits.DOCUMENT_BYTES // limits.MIB} MiB for a document"}
            else:
                response = json.loads(self._send_request([path, document_format, limits.DOCUMENT_LENGTH]))
        except OSError as error:
            response = {"error": f"cannot be read: {error.strerror}"}
        if "error" in response:
            raise EngineError("tool", f"`{display_name}` {response['error']}")
        is_paged = document_format in _PAGED_FORMATS
        return [DocumentPage(number if is_paged else None, text) for number, text in enumerate(response["pages"], 1)]

    def _send_request(self, request: list[object]) -> bytes | str:
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("document_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert process.stdin and process.stdout
        deadline = time.monotonic() + limits.DOCUMENT_SECONDS
        timer = threading.Timer(limits.DOCUMENT_SECONDS, process.kill)
        timer.daemon = True
        timer.start()
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
            response: bytes = process.stdout.readline()
        finally:
            timer.cancel()
        if response.endswith(b"\n"):
            return response
        self._stop_process()
        if time.monotonic() >= deadline:
            return json.dumps({"error": f"takes longer than the limit of {limits.DOCUMENT_SECONDS} s to read"})
        return json.dumps({"error": "is damaged, or needs too much memory: its parser crashed"})

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
