"""The sample tickets as a batch, with approvals between two invocations."""

import csv
import json
from pathlib import Path

from support.commands import run_cli

BATCH_ARGUMENTS = ["batch", "machines/triage/triage.yaml", "machines/triage/tickets.csv", "--out", "results.csv"]


def classify_ticket(request):
    message = request.body["messages"][-1]["content"].splitlines()[-1]
    return {
        "kind": "refund" if "money" in message or "refund" in message else "enquiry" if "?" in message else "problem"
    }


def read_results():
    with Path("results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_refunds_pause_for_approval_and_only_approved_one_is_paid(start_model_server):
    server = start_model_server(classify_ticket)
    assert run_cli(*BATCH_ARGUMENTS).code == 3
    kettle_row, rug_row = (row for row in read_results() if row["status"] == "paused")
    assert not Path("refunds").exists()

    assert run_cli("resume", kettle_row["run_id"], "--approve").json["refund"] == "approved"
    assert run_cli("resume", rug_row["run_id"], "--deny").json["refund"] == "declined"
    assert run_cli(*BATCH_ARGUMENTS).code == 0
    assert [(row["team"], row["refund"]) for row in read_results()] == [
        ("billing", "approved"),
        ("support", "none"),
        ("sales", "none"),
        ("billing", "declined"),
        ("support", "none"),
    ]
    assert {file.name: json.loads(file.read_text())["amount"] for file in Path("refunds").iterdir()} == {
        "T-101.json": 34.9
    }
    assert len(server.requests) == 5


def test_failed_payment_can_be_retried_by_resume(start_model_server):
    start_model_server({"kind": "refund"})
    Path("refunds").write_text("a file at the directory's path")
    ticket = '{"ticket_id": "T-1", "message": "Refund me.", "paid": 5}'
    assert run_cli("run", "machines/triage/triage.yaml", "-i", ticket, "--run-id", "ticket").code == 3
    assert run_cli("resume", "ticket", "--approve").code == 1
    Path("refunds").unlink()
    assert run_cli("resume", "ticket").code == 3
    assert run_cli("resume", "ticket", "--approve").json["refund"] == "approved"
    assert Path("refunds/T-1.json").exists()
