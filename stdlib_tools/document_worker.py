"""Extracts the text of documents. It runs as a subprocess, because a damaged file can crash or hang a native parser.

Each input line is a JSON `[path, format, max_length]`, and each output line an object with `pages` or `error`.
This module imports nothing from `engine`, so that it starts quickly.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime, time
from functools import partial
from html.parser import HTMLParser
from pathlib import Path
lazy import posixpath
lazy import resource
lazy from xml.etree import ElementTree
lazy from zipfile import ZipFile

lazy import pypdfium2
lazy import python_calamine

_MAX_MEMORY_BYTES = 2 << 30
_MAX_XML_BYTES = 256 << 20
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of the container that Office encrypts a document into
_RELATIONSHIP_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_OFFICE_CHARACTERS = frozendict(tab="\t", br="\n", cr="\n", noBreakHyphen="-")
_OFFICE_SKIPPED_TAGS = frozenset({"pPr", "Fallback", "moveFrom", "del"})  # tab stops, duplicates and deleted text
_HTML_HIDDEN_TAGS = frozenset({"script", "style", "template"})
_HTML_BLOCK_PATTERN = re.compile(
    r"address|article|aside|blockquote|br|caption|d[dlt]|details|div|figcaption|footer|h[1-6r]|header|li|main|nav"
    r"|[ou]l|option|p|pre|section|summary|table|title|tr"
)


class _UnreadableDocumentError(Exception):
    """Its message completes the sentence that starts with the file's name."""


def _extract_pdf(path: Path) -> Iterator[str]:
    try:
        document = pypdfium2.PdfDocument(path)
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower():
            raise _UnreadableDocumentError("is encrypted") from None
        raise
    has_text = False
    with closing(document):
        for page in document:
            with closing(page):
                # PDFium marks a hyphen at the end of a line with U+0002 or U+FFFE.
                text = re.sub("[\x02\ufffe]", "-", page.get_textpage().get_text_range()).replace("\r\n", "\n")
            has_text = has_text or bool(text.strip())
            yield text
    if not has_text:
        raise _UnreadableDocumentError("has no text layer; a scan needs OCR first")


def _extract_docx(path: Path) -> Iterator[str]:
    with _open_archive(path) as archive:
        extra_pattern = re.compile(r"word/(footnotes|endnotes|header\d*|footer\d*)\.xml")
        names = ["word/document.xml", *sorted(filter(extra_pattern.fullmatch, archive.namelist()))]
        yield "".join(_get_office_text(_parse_member(archive, name)) for name in names)


def _extract_pptx(path: Path) -> Iterator[str]:
    with _open_archive(path) as archive:
        targets = {
            relationship.get("Id"): relationship.attrib["Target"]
            for relationship in _parse_member(archive, "ppt/_rels/presentation.xml.rels")
        }
        for slide in _parse_member(archive, "ppt/presentation.xml").iterfind("{*}sldIdLst/{*}sldId"):
            name = posixpath.join("ppt", targets[slide.get(_RELATIONSHIP_ID)]).lstrip("/")
            yield _get_office_text(_parse_member(archive, name))


def _open_archive(path: Path) -> ZipFile:
    with path.open("rb") as file:
        if file.read(len(_OLE_SIGNATURE)) == _OLE_SIGNATURE:
            raise _UnreadableDocumentError("is encrypted, or in a format from before Office 2007")
    return ZipFile(path)


def _parse_member(archive: ZipFile, name: str) -> ElementTree.Element:
    if archive.getinfo(name).file_size > _MAX_XML_BYTES:
        raise _UnreadableDocumentError(f"decompresses to more than the limit of {_MAX_XML_BYTES >> 20} MiB")
    return ElementTree.fromstring(archive.read(name))


def _get_office_text(element: ElementTree.Element) -> str:
    """Return the text of Word or PowerPoint XML: one line per paragraph or table row, with tabs between cells."""
    tag = element.tag.rpartition("}")[2]
    if tag == "t":
        return element.text or ""
    if tag in _OFFICE_SKIPPED_TAGS:
        return ""
    text = _OFFICE_CHARACTERS.get(tag) or "".join(map(_get_office_text, element))
    if tag == "tc":
        return " ".join(text.split()) + "\t"
    return text.removesuffix("\t") + "\n" if tag in ("p", "tr") else text


def _extract_workbook(path: Path) -> Iterator[str]:
    try:
        workbook = python_calamine.CalamineWorkbook.from_path(path)
    except python_calamine.PasswordError:
        raise _UnreadableDocumentError("is encrypted") from None
    with closing(workbook):
        for name in workbook.sheet_names:
            rows = workbook.get_sheet_by_name(name).to_python()
            yield "\n".join([f"# {name}", *("\t".join(map(_format_cell, row)).rstrip("\t") for row in rows)])


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"  # a spreadsheet's precision
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return " ".join(str(value).split())


class _HtmlTextParser(HTMLParser):
    """Collects the visible text of a page. With `keep_lines`, text stays on the line that it has in the source."""

    def __init__(self, keep_lines: bool) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._keep_lines = keep_lines
        self._line_number = 1
        self._hidden_tag: str | None = None
        self._is_preformatted = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in _HTML_HIDDEN_TAGS:
            self._hidden_tag = self._hidden_tag or tag
        self._is_preformatted |= tag == "pre"
        if tag in ("td", "th") and self.parts and not self.parts[-1].endswith("\n"):
            self.parts.append("\t")
        self._separate_block(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag == self._hidden_tag:
            self._hidden_tag = None
        self._is_preformatted &= tag != "pre"
        self._separate_block(tag)

    def handle_data(self, data: str) -> None:
        if self._hidden_tag:
            return
        if self._keep_lines:
            line_number = self.getpos()[0]
            data = "\n" * (line_number - self._line_number) + data
            self._line_number += data.count("\n")
        elif not self._is_preformatted:
            data = re.sub(r"\s+", " ", data)
            data = data.lstrip() if not self.parts or self.parts[-1][-1].isspace() else data
        if data:
            self.parts.append(data)

    def _separate_block(self, tag: str) -> None:
        if _HTML_BLOCK_PATTERN.fullmatch(tag) and self.parts and not self.parts[-1].endswith("\n"):
            self.parts.append(" " if self._keep_lines else "\n")


def _extract_html(path: Path, keep_lines: bool = False) -> Iterator[str]:
    parser = _HtmlTextParser(keep_lines)
    parser.feed(path.read_text("utf-8-sig", "replace"))
    parser.close()
    yield "".join(parser.parts)


_EXTRACTORS: frozendict[str, Callable[[Path], Iterator[str]]] = frozendict(
    pdf=_extract_pdf,
    docx=_extract_docx,
    pptx=_extract_pptx,
    workbook=_extract_workbook,
    html=_extract_html,
    html_lines=partial(_extract_html, keep_lines=True),
)


def _handle_request(path: str, document_format: str, max_length: int) -> dict[str, object]:
    pages = []
    length = 0
    try:
        for page in _EXTRACTORS[document_format](Path(path)):
            if (length := length + len(page)) > max_length:
                raise _UnreadableDocumentError(f"has more text than the limit of {max_length:,} characters")
            pages.append(page.encode(errors="replace").decode())
    except _UnreadableDocumentError as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": f"needs more than the limit of {_MAX_MEMORY_BYTES >> 30} GiB of memory"}
    except Exception as error:  # each parser has its own exceptions
        return {"error": f"is damaged, or is not in the format of its extension: {str(error).replace(path, 'it')}"}
    return {"pages": pages or [""]}


if __name__ == "__main__":
    if sys.platform != "win32":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError, OSError):  # the limit is already lower, or the system has none
            resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    for request in sys.stdin:
        print(json.dumps(_handle_request(*json.loads(request))), flush=True)
