"""Splitting a file into the passages that `search` returns."""

import re
from collections.abc import Iterator

from msgspec import Struct

from engine.language import limits
from engine.language.errors import EngineError
from engine.runtime.redaction.redactor import Redactor

from .documents import DocumentPage, DocumentReader, get_document_format
from .encoding import BOM, detect_encoding

_MAX_PASSAGE_LENGTH = 1_000
_MIN_PASSAGE_LENGTH = 100
_BINARY_PROBE_BYTES = 8 * limits.KIB
_LEADING_BLANK_LINES_PATTERN = re.compile(r"\s*\n")
# The text up to the last boundary of each kind, from the best kind to the worst.
_BOUNDARY_PATTERNS = tuple(
    re.compile(f"(?s).*{boundary}")
    for boundary in (r"\n\n(?=#+ | {0,4}(?:def|class|async|@))", r"\n\n(?=\S)", r"\n\n", r"\n", r"[.!?。]\s", r"\s")
)


class Passage(Struct, frozen=True, gc=False):
    """A contiguous part of a file. `line` is that of its first character, counted from 1 in its `page`."""

    page: int | None
    line: int
    text: str


def read_passages(path: str, display_name: str, reader: DocumentReader, redactor: Redactor) -> list[Passage]:
    """Return the redacted passages of a file, or none if it is binary. Raises a `tool` error if it is unreadable."""
    if document_format := get_document_format(display_name):
        pages = reader.read_pages(path, display_name, "html_lines" if document_format == "html" else document_format)
    else:
        pages = [DocumentPage(None, _read_text(path, display_name))]
    return [passage for page in pages for passage in _split_page(page.number, _redact_text(page.text, redactor))]


def _read_text(path: str, display_name: str) -> str:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path costs more than the read)
            data = file.read(_BINARY_PROBE_BYTES)
            encoding = detect_encoding(data)
            if "\0" in data.decode(encoding, "ignore"):
                return ""
            if len(data) == _BINARY_PROBE_BYTES:
                data += file.read(limits.DOCUMENT_LENGTH)
    except OSError as error:
        raise EngineError("tool", f"`{display_name}` cannot be read: {error.strerror}") from None
    if len(data) > limits.DOCUMENT_LENGTH:
        limit = f"{limits.DOCUMENT_LENGTH // limits.MIB} MiB"
        raise EngineError("tool", f"`{display_name}` is past the limit of {limit} for a text file; use `grep` on it")
    return data.decode(encoding, "replace").removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")


def _redact_text(text: str, redactor: Redactor) -> str:
    """Redact before splitting, which could cut a secret in two. A secret of several lines keeps its line count."""
    for secret in redactor.secrets.values():
        if line_break_count := secret.count("\n"):
            text = text.replace(secret, redactor.redact(secret) + "\n" * line_break_count)
    return str(redactor.redact_tool_output(text))


def _split_page(page_number: int | None, text: str) -> Iterator[Passage]:
    start = 0
    line_number = 1
    while start < len(text):
        end = _find_passage_end(text, start)
        blank_lines = _LEADING_BLANK_LINES_PATTERN.match(text, start, end)
        content_start = blank_lines.end() if blank_lines else start
        if content := text[content_start:end].rstrip():
            yield Passage(page_number, line_number + text.count("\n", start, content_start), content)
        line_number += text.count("\n", start, end)
        start = end


def _find_passage_end(text: str, start: int) -> int:
    if (max_end := start + _MAX_PASSAGE_LENGTH) >= len(text):
        return len(text)
    for pattern in _BOUNDARY_PATTERNS:
        if match := pattern.match(text, start + _MIN_PASSAGE_LENGTH, max_end):
            return match.end()
    return max_end
