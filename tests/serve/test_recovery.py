import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.polling import wait_until
from support.serving import ServerProcess, count_gate_calls


@pytest.mark.parametrize("kill", [False, True], ids=["stopped", "killed"])
def test_restart_recovers_active_runs_but_not_cancelled_runs(server, kill):
    active, cancelled = (server.start_run("held", {"gate": gate}) for gate in ("active", "cancelled"))
    paused, cancelled_while_paused = (server.start_run("note", wait=True) for _ in range(2))
    answered = server.start_run("both", {"gate": "answered"})
    (question,) = wait_until(lambda: server.get_run(answered)["requests"])
    server.post_reply(answered, question["id"], "answer", "Me")
    wait_until(lambda: count_gate_calls("active") and count_gate_calls("cancelled"))
    for run_id in (cancelled, cancelled_while_paused, cancelled):
        assert server.http.post(f"/runs/{run_id}/cancel").json()["status"] == "cancelled"
    server.stop(kill)
    for gate in ("active", "cancelled", "answered"):
        Path(gate).touch()

    with ServerProcess("serve", ".") as restarted:
        statuses = [
            restarted.get_run(run_id, wait=True)["status"]
            for run_id in (active, cancelled, paused, cancelled_while_paused)
        ]
        assert statuses == ["done", "cancelled", "paused", "cancelled"]
        assert restarted.get_run(answered, wait=True)["output"]["who"] == {"text": "Me"}
        assert [run["run_id"] for run in restarted.http.get("/runs?status=cancelled").json()] == [
            cancelled_while_paused,
            cancelled,
        ]
        assert restarted.post_reply(cancelled_while_paused, "2", "answer", 1).status_code == 409
        assert restarted.http.post(f"/runs/{active}/cancel").status_code == 409
    assert count_gate_calls("cancelled") == 1
    assert list(Path(".engine/duties/serve").iterdir()) == []
    assert run_cli("show", cancelled, "--verify").code == 0


def test_runs_of_other_processes_are_not_recovered(server):
    run_id = server.start_run("held", {"gate": "ours"})
    command = [sys.executable, "-m", "engine", "run", "held.yaml", "theirs", "--run-id", "theirs", "-q"]
    with subprocess.Popen(command) as cli_process:
        wait_until(lambda: count_gate_calls("theirs"))
        rejected = server.post_reply("theirs", "2", "approve")
        cli_process.kill()
    assert "another process" in rejected.json()["detail"]
    with ServerProcess("serve", ".") as second_server:
        assert second_server.get_run("theirs")["status"] == "interrupted"
    server.stop(kill=True)
    with ServerProcess("serve", "double.yaml"):
        assert (count_gate_calls("ours"), count_gate_calls("theirs")) == (1, 1)
    Path("ours").touch()
    with ServerProcess("serve", "held.yaml") as restarted:
        assert restarted.get_run(run_id, wait=True)["status"] == "done"


def test_killed_non_idempotent_call_pauses_as_in_doubt(machines):
    write_test_file("steps: [{call: ./gate.py:hold, with: {name: open}}]")
    with ServerProcess("serve", ".") as server:
        run_id = server.start_run("case")
        wait_until(lambda: count_gate_calls("open"))
        assert server.get_run(run_id)["requests"] == []
        server.stop(kill=True)
    with ServerProcess("serve", ".") as restarted:
        (in_doubt_request,) = restarted.get_run(run_id, wait=True)["requests"]
        assert restarted.post_reply(run_id, in_doubt_request["id"], "answer", "sent", wait=True).json()["output"] == {
            "result": "sent"
        }
    assert (in_doubt_request["kind"], count_gate_calls("open")) == ("doubt", 1)


def test_unrecoverable_run_is_retried_at_the_next_startup(machines):
    write_test_file("secrets: [PASSWORD]\nsteps: [{call: ./gate.py:hold, with: {name: open}, idempotent: true}]")
    with ServerProcess("serve", ".", PASSWORD="swordfish") as server:
        run_id = server.start_run("case")
    Path("open").touch()
    with ServerProcess("serve", ".") as without_secret:
        assert f"cannot recover run {run_id}: secret not set" in without_secret.log
    with ServerProcess("serve", ".", PASSWORD="swordfish") as restarted:
        assert restarted.get_run(run_id, wait=True)["status"] == "done"


def test_waiting_client_gets_a_response_at_shutdown(server):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(server.post_run, "held", {"gate": "open"}, wait=True)
        wait_until(lambda: count_gate_calls("open"))
        assert server.stop() == 130
        assert (future.result().status_code, future.result().json()["status"]) == (202, "interrupted")
