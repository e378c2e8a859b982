import sys
from datetime import date

import pytest

from engine.stdlib_tools.retrieval import read_document, search
from engine.stdlib_tools.search import grep
from support.documents import build_docx, build_pdf, build_pptx, build_xlsx, build_zip

DOCX_BODY = """
    <p><pPr><tabs><tab/></tabs></pPr><r><t>Not</t></r><del><r><delText>old</delText></r></del><r><t>ice</t></r></p>
    <tbl><tr><tc><p><r><t>Van</t></r></p></tc><tc><p><r><t>24000</t></r></p></tc></tr></tbl>
"""
WORKBOOK = build_xlsx(Costs={"A1": "Van", "B1": 24000, "C1": date(2024, 2, 1), "A2": 0.1}, Notes={"A1": "a\nb"})
HTML = "<style>p {}</style>\n<p>One\n two</p><table><tr><td>a</td><td>b</td></tr></table>\n<pre> x\n  y</pre>"


@pytest.mark.parametrize(
    ("name", "content", "expected_pages"),
    [
        ("a.PDF", build_pdf("One\nTwo", "Three"), ["One\nTwo", "Three"]),
        ("a.docx", build_docx(DOCX_BODY), ["Notice\nVan\t24000\n"]),
        ("a.pptx", build_pptx("First", "Second"), ["First\n", "Second\n"]),
        ("a.xlsx", WORKBOOK, ["# Costs\nVan\t24000\t2024-02-01\n0.1", "# Notes\na b"]),
        ("a.html", HTML, ["One two\na\tb\n x\n  y\n"]),
        ("a.md", "Plain text.", ["Plain text."]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_read_document_returns_the_text_of_each_format(harness, name, content, expected_pages):
    harness.write_files({name: content})
    output = harness.call_tool(read_document, path=name)
    assert (output["text"].split("\n\f"), output["page_count"]) == (expected_pages, len(expected_pages))


def test_pages_selects_numbers_and_ranges(harness):
    harness.write_files({"a.pdf": build_pdf("A", "B", "C", "D")})
    assert harness.call_tool(read_document, path="a.pdf", pages="3-9, 1")["text"] == "A\n\fC\n\fD"
    assert harness.call_tool(read_document, path="a.pdf", pages=2)["text"] == "B"
    assert "last page of `a.pdf` is 4" in harness.assert_error(read_document, path="a.pdf", pages="5").message
    for pages in ("0", "3-1", "first"):
        assert "such as `1-3,7`" in harness.assert_error(read_document, path="a.pdf", pages=pages).message


def test_read_document_obeys_the_read_list(harness):
    harness.write_files({"a.pdf": build_pdf("A")})
    harness.set_permissions(read=("docs/**",))
    harness.assert_permission_denied(read_document, path="a.pdf")


def test_unreadable_documents_are_reported_and_the_others_are_searched(harness, monkeypatch):
    monkeypatch.setattr("engine.language.limits.DOCUMENT_BYTES", 20_000)
    monkeypatch.setattr("engine.language.limits.DOCUMENT_LENGTH", 1_000)
    cases = {
        "damaged.docx": (build_zip({"other": ""}), "is damaged"),
        "damaged.pdf": (b"%PDF-1.4", "is damaged"),
        "damaged.xlsx": (WORKBOOK[:200], "is damaged"),
        "encrypted.docx": (b"\xd0\xcf\x11\xe0", "is encrypted"),
        "encrypted.pdf": (build_pdf("van", is_encrypted=True), "is encrypted"),
        "large.pdf": (b"x" * 20_001, "is past the limit"),
        "long.docx": (build_docx(f"<t>{'van ' * 300}</t>"), "has more text than the limit of 1,000"),
        "old.doc": (b"\xd0\xcf\x11\xe0", "is in a format that cannot be read"),
        "scan.pdf": (build_pdf(""), "has no text layer"),
    }
    harness.write_files({name: content for name, (content, _) in cases.items()})
    harness.write_files({"valid.pdf": build_pdf("Cover", "Costs\nThe van")})
    search_output = harness.call_tool(search, query="van")
    grep_output = harness.call_tool(grep, pattern="van")
    assert [(passage["path"], passage["page"]) for passage in search_output["passages"]] == [("valid.pdf", 2)]
    assert grep_output["document_matches"] == [{"path": "valid.pdf", "page": 2, "line": 2, "text": "The van"}]
    assert search_output["skipped"] == grep_output["skipped"]
    for skipped, (name, (_, reason)) in zip(grep_output["skipped"], cases.items(), strict=True):
        assert skipped["reason"].startswith(f"`{name}` {reason}") and str(harness.root) not in skipped["reason"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced memory limit")
def test_parser_crash_fails_only_its_own_file(harness):
    harness.write_files({"a.xlsx": build_xlsx(Sparse={"A1": 1, "CV900000": 1}), "b.pdf": build_pdf("van")})
    output = harness.call_tool(search, query="van")
    assert [passage["path"] for passage in output["passages"]] == ["b.pdf"]
    assert "memory" in output["skipped"][0]["reason"]


def test_extraction_timeout_is_a_tool_error(harness, monkeypatch):
    monkeypatch.setattr("engine.language.limits.DOCUMENT_SECONDS", 0)
    harness.write_files({"a.pdf": build_pdf("A")})
    assert "longer than the limit of 0 s" in harness.assert_error(read_document, path="a.pdf").message


def test_search_cites_the_source_line_of_html_text(harness):
    harness.write_files({"a.html": "<html>\n<script>\nvan()\n</script>\n<p>The <b>van</b></p>"})
    (passage,) = harness.call_tool(search, query="van")["passages"]
    assert (passage["line"], passage["text"]) == (5, "The van")
