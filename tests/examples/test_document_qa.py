"""The document Q&A machine on the sample handbook and on a PDF."""

from pathlib import Path

from support.commands import run_cli
from support.documents import build_pdf

HANDBOOK_DIRECTORY = Path("machines/document_qa/handbook")


def ask_question(question):
    return run_cli("run", "machines/document_qa/document_qa.yaml", question, "--workspace", HANDBOOK_DIRECTORY).json


def build_answer(quote):
    return {"citations": [{"passage": 1, "quote": quote}], "answer": "An answer."}


def test_altered_quotation_is_rejected(start_model_server):
    server = start_model_server(build_answer("reimbursed up to 200 euros"), build_answer("up to 140 euros a night"))
    assert ask_question("How much is reimbursed for hotels?")["citations"] == [
        {"path": "expenses.md", "page": None, "line": 5, "quote": "up to 140 euros a night"}
    ]
    assert "Copy its words exactly" in server.requests[1].body["messages"][-1]["content"]


def test_citation_has_the_page_and_line_of_a_pdf(start_model_server):
    (HANDBOOK_DIRECTORY / "site.pdf").write_bytes(build_pdf("Cover", "Parking\nVisitors park on\nlevel two."))
    start_model_server(build_answer("Visitors park on level two."))
    (citation,) = ask_question("Where do visitors park?")["citations"]
    assert (citation["path"], citation["page"], citation["line"]) == ("site.pdf", 2, 2)
