"""Timers, signals, cancellation and the rules for repeated calls, on a cluster."""

import json
import shutil
from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.polling import wait_until

pytestmark = pytest.mark.cluster

ORDER_DIRECTORY = Path(__file__).parents[2] / "machines/order"
ORDER_INPUTS = ["-i", "order=A-17", "-i", "amount=40", "-q"]


def copy_order_example(**timeouts):
    """Copy the example, with each timeout in `timeouts` replaced."""
    shutil.copy(ORDER_DIRECTORY / "payments.py", ".")
    text = (ORDER_DIRECTORY / "order.yaml").read_text()
    for original, replacement in timeouts.items():
        assert f"timeout: {original}" in text
        text = text.replace(f"timeout: {original}", f"timeout: {replacement}")
    return write_test_file(text, "order.yaml")


def show_run(cluster):
    return cluster.run_command("show", "--format=json").json


def wait_for_request(cluster, step):
    wait_until(lambda: [request["step"] for request in show_run(cluster)["requests"]] == [step])


def test_order_example_ships(cluster):
    file = copy_order_example()
    worker = cluster.start_worker()
    assert cluster.run_machine(file, *ORDER_INPUTS).code == 3
    assert f"engine signal {cluster.run_id} shipped" in cluster.resume_run("--answer", "true").err
    rejected = cluster.run_command("signal", "shipped", '{"carrier": "UPS"}')
    assert (rejected.code, "tracking" in rejected.err) == (2, True)
    cluster.kill_worker(worker.pid)
    cluster.start_worker()
    signal = ["signal", "shipped", '{"tracking": "1Z999", "carrier": "UPS"}', "--id", "webhook-1"]
    expected = {"status": "shipped", "tracking": "1Z999"}
    assert cluster.run_command(*signal).json == cluster.run_command("replay").json == expected
    assert "already has a signal" in cluster.run_command(*signal).err
    assert "is done" in cluster.run_command("signal", "shipped", "late").err


def test_order_example_escalates_and_refunds_with_no_client(cluster):
    file = copy_order_example(**{"1h": "2s", "2d": "2s"})
    cluster.start_worker()
    assert cluster.run_machine(file, *ORDER_INPUTS).code == 3
    wait_for_request(cluster, "escalate")
    assert cluster.resume_run("--answer", "true").code == 3
    wait_until(lambda: show_run(cluster)["status"] == "done")
    assert cluster.run_command("replay").json == {"status": "refunded", "tracking": None}
    assert "timer_fired" in cluster.list_event_types()


def test_early_and_redelivered_signals_take_effect_once_in_order(cluster):
    file = write_test_file("""
        steps:
          - {call: std/read_file, with: {path: needed}}
          - {ask_person: "Go?"}
          - {wait: 0.2s}
          - {for_each: range(3), do: {wait: {signal: item}, returns: {name: string}}}
    """)
    cluster.start_worker()
    assert cluster.run_machine(file).code == 1
    assert "buffered" in cluster.run_command("signal", "item", "a", "--id", "1").err
    assert show_run(cluster)["status"] == "failed"
    Path("needed").touch()
    assert cluster.resume_run().code == 3
    for name, signal_id in [("b", "2"), ("b", "2"), ("a", "1")]:
        assert cluster.run_command("signal", "item", name, "--id", signal_id).code == 0
    assert cluster.resume_run("--answer", "go").code == 3
    cluster.call_with_handle(lambda handle: handle.signal("deliver", {"name": "item", "payload": {"name": "c"}}))
    wait_until(lambda: show_run(cluster)["status"] == "done")
    assert show_run(cluster)["output"] == [{"name": name} for name in "abc"]


def test_cancellation_holds_until_the_run_is_resumed(cluster):
    file = write_test_file("""
        inputs: {n: integer}
        steps:
          - {if: input.n == 1, call: std/read_file, with: {path: needed}}
          - {if: input.n == 2, wait: {signal: go}}
          - compute: "{{ input.n }}"
    """)
    write_test_file("n\n1\n2\n", "data.csv")
    cluster.start_worker()

    def run_batch():
        run_cli("batch", file, "data.csv", "--out", "out.jsonl", "--temporal", cluster.address)
        return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    rows = run_batch()
    assert [row["status"] for row in rows] == ["failed", "paused"]
    Path("needed").touch()
    for row in rows:
        cluster.run_id = row["run_id"]
        assert cluster.run_command("cancel").out == f"cancelled run {cluster.run_id}\n"
        assert "is cancelled" in cluster.run_command("signal", "go").err
    assert [row["error"]["message"] for row in run_batch()] == ["the run was cancelled"] * 2
    assert cluster.resume_run().code == 3
    assert cluster.run_command("signal", "go").json == 2
    assert "is done" in cluster.run_command("cancel").err


def test_retry_does_not_repeat_a_non_idempotent_call_that_timed_out(cluster):
    write_test_file(
        "import time\n\ndef pay() -> int:\n    open('calls', 'a').write('x')\n    time.sleep(3)\n    return 1",
        "tools.py",
    )
    file = write_test_file("steps: [{call: ./tools.py:pay, timeout: 2s, retry: 3}]")
    cluster.start_worker()
    remote = cluster.run_machine(file, "-q")
    assert Path("calls").read_text() == "x"
    assert remote.code == run_cli("run", file, "-q").code


def test_time_budget_is_summed_over_resumes(cluster):
    file = write_test_file("""
        steps:
          - budget: {time: 5s}
            do: [{call: std/sleep, with: {seconds: 3}}, {ask_person: "Go?"}, {call: std/sleep, with: {seconds: 3}}]
    """)
    cluster.start_worker()
    assert cluster.run_machine(file, "-q").code == 3
    assert "time=5s" in cluster.resume_run("--answer", "go").err


def test_edit_of_a_done_run_receives_its_signal_again(cluster):
    steps = "steps: [{call: std/calculate, with: {expression: '%d'}}, {wait: {signal: item}, returns: {name: string}}]"
    file = write_test_file(steps % 1)
    cluster.start_worker()
    assert cluster.run_machine(file).code == 3
    assert cluster.run_command("signal", "item", "a").json == {"name": "a"}
    write_test_file(steps % 2)
    assert cluster.resume_run("--edited").json == {"name": "a"}
