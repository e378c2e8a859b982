"""The invoice extractor on the sample invoice, with a model that returns inconsistent figures."""

from support.commands import run_cli

RUN_ARGUMENTS = ["run", "machines/invoice/invoice.yaml", "-i", "text=@machines/invoice/sample.txt"]
PAPER, TONER, DELIVERY = (
    dict(zip(("name", "quantity", "unit_price", "amount"), line, strict=True))
    for line in [("Printer paper", 10, 4.5, 45), ("Toner", 2, 38, 76), ("Delivery", 1, 9, 9)]
)


def build_invoice(*lines):
    return {"number": "2041", "currency": "EUR", "lines": list(lines), "tax": 26, "total": 156}


def test_ensure_failure_is_included_in_retry_prompt(start_model_server):
    valid_invoice = build_invoice(PAPER, TONER, DELIVERY)
    server = start_model_server(build_invoice(PAPER, TONER | {"quantity": 3}), valid_invoice)
    assert run_cli(*RUN_ARGUMENTS).json == valid_invoice
    first_prompt, retry_prompt = (request.body["messages"][-1]["content"] for request in server.requests)
    assert "INVOICE 2041" in first_prompt
    assert "3 at 38 is not 76. Read `Toner` again." in retry_prompt and "The lines come to 121" in retry_prompt


def test_run_fails_when_ensure_retries_are_exhausted(start_model_server):
    server = start_model_server(build_invoice(PAPER))
    result = run_cli(*RUN_ARGUMENTS)
    assert (result.code, result.out, len(server.requests)) == (1, "", 3)
    assert "does not make 156" in result.err
