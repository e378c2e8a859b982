import subprocess
import sys
from pathlib import Path

import pytest

from support.machines import write_test_file
from support.polling import wait_until
from support.serving import ServerProcess, count_gate_calls, write_gate_tool

SHIPMENT = """
    inputs: {gate: {type: string, default: .}}
    steps:
      - {id: hold, call: ./gate.py:hold, with: {name: "{{ input.gate }}"}, idempotent: true}
      - {id: first, wait: {signal: shipped}, returns: {tracking: string}}
      - {id: second, wait: {signal: shipped}, returns: {tracking: string}}
      - compute: ["{{ steps.first.tracking }}", "{{ steps.second.tracking }}"]
"""
WEBHOOK = """
    unknown_fields: ignore
    inputs: {order: {fields: {id: integer}}}
    steps:
      - {id: paid, wait: {signal: paid}, returns: {amount: integer}}
      - compute: ["{{ input.order }}", "{{ steps.paid }}"]
"""


@pytest.fixture
def server():
    write_gate_tool()
    write_test_file(SHIPMENT, "shipment.yaml")
    write_test_file(WEBHOOK, "webhook.yaml")
    with ServerProcess("serve", ".", "--concurrency=1") as process:
        yield process


def test_early_and_redelivered_signals_are_each_delivered_once(server):
    run_id = server.start_run("shipment", {"gate": "open"})
    for _ in range(2):
        assert server.post_signal(run_id, "shipped", {"tracking": "A"}, key="1").status_code == 202
    Path("open").touch()
    (request,) = server.get_run(run_id, wait=True)["requests"]
    assert (request["kind"], request["step"], request["signal"]) == ("signal", "second", "shipped")
    assert server.post_signal(run_id, "shipped", "B", key="2", wait=True).json()["output"] == ["A", "B"]
    assert server.post_signal(run_id, "shipped", "B", key="2").status_code == 200
    assert server.post_signal(run_id, "shipped", "C", key="3").status_code == 409


def test_invalid_signal_is_rejected_and_the_run_keeps_waiting(server):
    run_id = server.start_run("shipment", wait=True)
    for name, payload, expected in [
        ("shipped", {"tracking": [1]}, "`tracking` must be string"),
        ("shipped", {"tracking": "A", "carrier": "B"}, "unknown_fields: ignore"),
        ("two words", {}, "invalid signal name"),
    ]:
        response = server.post_signal(run_id, name, payload)
        assert (response.status_code, expected in response.json()["detail"]) == (422, True)
    assert server.post_signal("none", "shipped", "A").status_code == 404
    assert server.get_run(run_id)["requests"][0]["step"] == "first"


def test_undeclared_fields_are_dropped_only_if_the_machine_opts_in(server):
    assert server.post_run("shipment", {"event": "created"}).status_code == 422
    run_id = server.start_run("webhook", {"event": "created", "order": {"id": 7, "note": "x"}}, wait=True)
    response = server.post_signal(run_id, "paid", {"amount": 5, "currency": "EUR"}, wait=True)
    assert response.json()["output"] == [{"id": 7}, {"amount": 5}]
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert [schemas[f"{name}.inputs"]["additionalProperties"] for name in ("shipment", "webhook")] == [False, True]


def test_signal_at_the_concurrency_limit_is_delivered_when_a_slot_is_free(server):
    run_id = server.start_run("webhook", {"order": {"id": 7}}, wait=True)
    server.start_run("shipment", {"gate": "open"})
    response = server.post_signal(run_id, "paid", 5)
    assert (response.status_code, response.json()["status"]) == (202, "paused")
    Path("open").touch()
    wait_until(lambda: server.get_run(run_id)["status"] == "done")


def test_cancellation_holds_until_the_run_is_resumed(server):
    run_id = server.start_run("shipment", {"gate": "open"})
    server.post_signal(run_id, "shipped", "A")
    assert server.http.post(f"/runs/{run_id}/cancel").json()["status"] == "cancelled"
    assert server.post_signal(run_id, "shipped", "X").status_code == 409
    Path("open").touch()
    assert server.http.post(f"/runs/{run_id}/resume?wait=true").json()["status"] == "paused"
    assert server.post_signal(run_id, "shipped", "B", wait=True).json()["output"] == ["A", "B"]


def test_run_of_another_process_is_cancelled(server):
    command = [
        sys.executable,
        "-m",
        "engine",
        "run",
        "shipment.yaml",
        "--input",
        "gate=closed",
        "--run-id",
        "cli",
        "-q",
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: count_gate_calls("closed"))
        server.http.post("/runs/cli/cancel")
        assert process.wait(60) == 1
    assert server.get_run("cli")["status"] == "cancelled"
