import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import httpx2
import pytest

from engine.execution.options import get_data_directory
from engine.ledger.store import RunStore
from support.commands import run_cli
from support.machines import load_test_machine, write_test_file
from support.model_server import ModelServer, make_error_response
from support.polling import wait_until
from support.serving import ServerProcess, count_gate_calls


def test_run_can_be_started_with_or_without_wait_and_read(server):
    done = server.post_run("double", {"n": 21}, wait=True)
    assert (done.status_code, done.json()["status"], done.json()["output"]) == (200, "done", {"doubled": 42})
    assert server.http.get(done.headers["location"]).json() == done.json()

    running = server.post_run("held", {"gate": "open"})
    assert (running.status_code, running.json()["status"], running.json()["output"]) == (202, "running", None)
    Path("open").touch()
    assert server.get_run(running.json()["run_id"], wait=True)["output"] == {"result": "open"}

    failed = server.post_run("double", {"n": 13}, wait=True).json()
    assert (failed["status"], failed["error"]) == ("failed", {"kind": "failed", "message": "unlucky", "step": "refuse"})
    assert [run["machine"] for run in server.http.get("/runs?status=done").json()] == ["held", "double"]
    assert [run["status"] for run in server.http.get("/runs?machine=double&limit=1&offset=1").json()] == ["done"]


def test_invalid_requests_get_a_detail_and_start_no_run(server):
    for path, body, status, detail in [
        ("/machines/doubel/runs", "{}", 404, "double"),
        ("/machines/double/runs", '{"n": "x"}', 422, "`n` must be integer"),
        ("/machines/double/runs", "", 422, "`n` is required"),
        ("/machines/double/runs", "[1]", 422, "Expected `object`"),
        ("/machines/double/runs", '{"n": 1', 400, "not JSON"),
        ("/machines/double/runs", b'{"note": "\xff"}', 400, "UTF-8"),
        ("/machines/double/runs", '{"n":' + "[" * 200 + "]" * 200 + "}", 400, "nested"),
        ("/machines/double/runs", "[" * 100_000, 400, "nested"),
        ("/machines/double/runs?wiat=true", '{"n": 1}', 422, "wiat"),
        ("/runs/none/cancel", "", 404, "no run"),
    ]:
        response = server.http.post(path, content=body)
        assert response.status_code == status, path
        assert detail in response.json()["detail"]
    assert server.http.get("/runs").json() == []


def test_runs_of_unserved_machines_are_hidden(server):
    run_cli("run", write_test_file("steps: [{compute: 1}]", "private.yaml"), "--run-id", "mine")
    assert server.http.get("/runs/mine").status_code == 404
    assert server.http.get("/runs").json() == server.http.get("/runs?machine=case").json() == []


def test_listing_decodes_only_the_requested_page():
    machine = load_test_machine("steps: [{compute: 1}]")
    ids = [machine.run().run_id for _ in range(3)]
    RunStore.open_cached(get_data_directory({})).execute_query(
        "UPDATE runs SET usage = 'unreadable' WHERE id != ?", ids[1]
    )
    with ServerProcess("serve", ".") as server:
        assert [run["run_id"] for run in server.http.get("/runs?offset=1&limit=1").json()] == [ids[1]]


def test_repeated_idempotency_key_starts_one_run(server):
    with ThreadPoolExecutor(8) as pool:
        (run_id,) = set(pool.map(lambda _: server.start_run("held", {"gate": "open"}, key="order 7"), range(8)))
    other = server.post_run("held", {"gate": "other"}, key="order 7")
    assert (other.status_code, run_id in other.json()["detail"]) == (409, True)
    assert server.post_run("held", {"gate": "open"}, key="order 7", session="s").status_code == 409
    Path("open").touch()
    assert server.post_run("held", {"gate": "open"}, key="order 7", wait=True).json()["status"] == "done"
    assert server.start_run("double", {"n": 1}, key="order 7") != run_id
    with ServerProcess("serve", ".") as second:
        assert second.start_run("held", {"gate": "open"}, key="order 7") == run_id
    assert count_gate_calls("open") == 1


def test_run_continues_after_its_client_disconnects(server):
    with pytest.raises(httpx2.ReadTimeout):
        server.http.post("/machines/held/runs?wait=true", json={"gate": "open"}, timeout=0.3)
    (run,) = wait_until(lambda: server.http.get("/runs").json())
    Path("open").touch()
    assert server.get_run(run["run_id"], wait=True)["status"] == "done"


def test_replies_answer_a_question_and_approve_a_call(server):
    run = server.post_run("note", wait=True).json()
    run_id, (question,) = run["run_id"], run["requests"]
    assert (run["status"], question["kind"], question["prompt"]) == ("paused", "question", "How many?")
    assert "must be integer" in server.post_reply(run_id, question["id"], "answer", {"count": "x"}).json()["detail"]
    assert server.post_reply(run_id, question["id"], "approve").status_code == 422

    (approval,) = server.post_reply(run_id, question["id"], "answer", {"count": 6}, wait=True).json()["requests"]
    assert server.post_reply(run_id, question["id"], "approve").status_code == 409  # it must not reach the next request
    assert not Path("note.txt").exists()
    assert server.post_reply(run_id, approval["id"], "approve", wait=True).json()["status"] == "done"
    assert Path("note.txt").read_text() == "6 eggs"


def test_reply_is_accepted_while_other_branches_run(server):
    run_id = server.start_run("both", {"gate": "open"})
    (question,) = wait_until(lambda: server.get_run(run_id)["requests"])
    accepted = server.post_reply(run_id, question["id"], "answer", "Me")
    assert (accepted.status_code, accepted.json()["requests"]) == (202, [])
    assert server.post_reply(run_id, question["id"], "answer", "You").status_code == 409
    Path("open").touch()
    assert server.get_run(run_id, wait=True)["output"] == {"who": {"text": "Me"}, "hold": {"result": "open"}}
    assert count_gate_calls("open") == 1


def test_concurrent_replies_are_all_applied():
    write_test_file("steps: [{for_each: range(12), concurrency: 12, do: {ask_person: '{{ item }}'}}]")
    with ServerProcess("serve", ".") as server, ThreadPoolExecutor(12) as pool:
        run = server.post_run("case", wait=True).json()
        replies = pool.map(
            lambda request: server.post_reply(run["run_id"], request["id"], "answer", request["prompt"]),
            run["requests"],
        )
        assert all(reply.is_success for reply in replies)
        assert server.get_run(run["run_id"], wait=True)["output"] == [{"text": str(n)} for n in range(12)]


def test_failed_run_is_retried_only_by_resume():
    write_test_file("steps: [{ask: Hello?}]")
    with (
        ModelServer(make_error_response(400, "not now"), "Hello.") as model,
        ServerProcess("serve", ".", "--model", "openai:test", OPENAI_BASE_URL=model.url) as server,
    ):
        run_id = server.start_run("case", key="k", wait=True)
        assert server.post_run("case", key="k", wait=True).json()["status"] == "failed"
        assert server.http.post(f"/runs/{run_id}/resume?wait=true").json()["output"] == {"text": "Hello."}
        assert server.http.post(f"/runs/{run_id}/resume").status_code == 409


def test_missing_secret_returns_503():
    write_test_file("secrets: [NOT_SET_ANYWHERE]\nsteps: [{compute: 1}]")
    with ServerProcess("serve", ".") as server:
        assert "`case` cannot run: secret not set" in server.log
        assert server.post_run("case").status_code == 503


def test_run_over_the_concurrency_limit_returns_429(machines):
    with ServerProcess("serve", ".", "--concurrency", "1") as server:
        run_id = server.start_run("held", {"gate": "open"}, key="k")
        rejected = server.post_run("double", {"n": 1})
        assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
        for key in (None, "other"):  # invalid inputs take precedence over the limit
            assert server.post_run("double", {"n": "x"}, key=key).status_code == 422
        assert server.start_run("held", {"gate": "open"}, key="k") == run_id


def test_200_concurrent_runs_all_complete():
    barrier = Barrier(200, timeout=60)  # no model call gets a response until all have been sent

    def echo_prompt(request):
        barrier.wait()
        return request.body["messages"][-1]["content"]

    write_test_file("inputs: {n: integer}\nsteps: [{ask: 'run {{ input.n }}'}]")
    with (
        ModelServer(echo_prompt) as model,
        ServerProcess("serve", ".", "--model", "openai:test", OPENAI_BASE_URL=model.url) as server,
        ThreadPoolExecutor(200) as pool,
    ):
        outputs = list(pool.map(lambda n: server.post_run("case", {"n": n}, wait=True).json()["output"], range(200)))
    assert outputs == [{"text": f"run {n}"} for n in range(200)]
    assert len(json.loads(run_cli("runs", "--status", "done", "--format", "json").out)) == 200
