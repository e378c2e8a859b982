"""Runs survive the loss of a worker or of the command."""

import signal
from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import STALL, ModelServer, make_stream, make_tool_call_response
from support.polling import wait_until

pytestmark = pytest.mark.cluster

TOOLS_SOURCE = '''
import os, time
from pathlib import Path

def record_call(name: str) -> int:
    """Record the call, and block while the file `hold-NAME` exists."""
    with open("calls", "a") as calls:
        print(name, file=calls)
    if (hold := Path(f"hold-{name}")).exists():
        Path("blocked-pid").write_text(str(os.getpid()))
        while hold.exists():
            time.sleep(0.05)
    return len(name)

def page(number: int) -> str:
    """Return one page of a long book."""
    record_call(f"page{number}")
    return f"page {number}: " + "word " * 2400
'''


@pytest.fixture(autouse=True)
def tools_file():
    write_test_file(TOOLS_SOURCE, "tools.py")


def wait_for_blocked_worker():
    """Return the process id of the worker that executes the blocked call."""
    return int(wait_until(lambda: Path("blocked-pid").exists() and Path("blocked-pid").read_text(), 400))


def read_calls():
    return Path("calls").read_text().split()


def test_second_worker_finishes_with_the_result_of_a_local_run(cluster):
    file = write_test_file("""
        steps:
          - {id: first, call: ./tools.py:record_call, with: {name: once}}
          - id: each
            for_each: "['a', 'bb', 'ccc', 'dddd']"
            concurrency: 2
            do: {call: ./tools.py:record_call, with: {name: "{{ item }}"}, idempotent: true, timeout: 5m}
          - compute: {first: "{{ steps.first }}", each: "{{ steps.each }}"}
    """)
    cluster.start_worker()
    cluster.start_worker()
    Path("hold-bb").touch()
    future = cluster.run_in_background(file)
    cluster.kill_worker(wait_for_blocked_worker())
    Path("hold-bb").unlink()
    result = future.result().json
    assert (read_calls().count("once"), read_calls().count("bb")) == (1, 2)
    assert result == run_cli("run", file).json


def test_model_call_is_retried_on_another_worker(cluster):
    with ModelServer(make_stream(STALL), "Hello.") as model_server:
        file = write_test_file(
            f"{{machine: m, model: {{name: 'openai:m', base_url: '{model_server.url}'}}, steps: [{{ask: Hi}}]}}"
        )
        first = cluster.start_worker(file)
        future = cluster.run_in_background(file)
        wait_until(lambda: model_server.requests)
        cluster.start_worker(file)
        cluster.kill_worker(first.pid)
        assert future.result().json == {"text": "Hello."}
        assert len(model_server.requests) == 2


def test_lost_model_call_stops_the_run_despite_on_error(cluster):
    with ModelServer(make_stream(STALL), "Hello.") as model_server:
        model = f"model: {{name: 'openai:m', base_url: '{model_server.url}'}}"
        file = write_test_file(model + "\nsteps: [{ask: Hi, on_error: continue}]")
        prelude = "import engine.cluster.dispatch as dispatch; dispatch.MAX_ATTEMPTS = 1"
        first = cluster.start_worker(file, prelude=prelude)
        future = cluster.run_in_background(file)
        wait_until(lambda: model_server.requests)
        cluster.start_worker(file, prelude=prelude)
        cluster.kill_worker(first.pid)
        assert (future.result().code, "no worker completed" in future.result().err) == (1, True)
        assert cluster.resume_run().json == {"text": "Hello."}


@pytest.mark.parametrize(("reply", "call_count", "result"), [(["--approve"], 2, 3), (["--answer", "7"], 1, 7)])
def test_lost_non_idempotent_call_pauses_as_in_doubt(cluster, reply, call_count, result):
    file = write_test_file("steps: [{call: ./tools.py:record_call, with: {name: pay}, retry: 3}]")
    cluster.start_worker()
    cluster.start_worker()
    Path("hold-pay").touch()
    future = cluster.run_in_background(file)
    cluster.kill_worker(wait_for_blocked_worker())
    Path("hold-pay").unlink()
    paused = future.result()
    assert (paused.code, read_calls()) == (3, ["pay"])
    assert "may have finished" in paused.err
    assert cluster.resume_run(*reply).json == {"result": result}
    assert len(read_calls()) == call_count


def test_history_of_a_200_turn_agent_grows_linearly(cluster):
    def respond(request):
        page_count = sum(message["role"] == "tool" for message in request.body["messages"])
        size = sum(len(message.get("content") or "") for message in request.body["messages"])
        request.body.clear()  # otherwise the server would retain 240 MB
        return (
            make_tool_call_response(("page", {"number": page_count}))
            if page_count < 200
            else f"{page_count} pages, {size} characters"
        )

    with ModelServer(respond) as model_server:
        file = write_test_file(f"""
            model: {{name: "openai:m", base_url: "{model_server.url}"}}
            steps:
              - ask: Read the book.
                max_turns: 201
                tools: {{page: {{call: ./tools.py:page, idempotent: true}}}}
        """)
        cluster.start_worker()
        cluster.start_worker()
        Path("hold-page150").touch()
        future = cluster.run_in_background(file, "--quiet")
        cluster.kill_worker(wait_for_blocked_worker())
        Path("hold-page150").unlink()
        result = future.result().json
        assert result == run_cli("run", file, "--quiet").json
    reported_pages, size = (int(word) for word in result["text"].split() if word.isdigit())
    assert reported_pages == 200
    assert size > 2 * 1024 * 1024  # the last requests exceed the payload limit
    assert sum(event.ByteSize() for event in cluster.fetch_events()) < 2 * size


def test_paused_run_survives_its_worker(cluster):
    file = write_test_file("""
        steps:
          - {id: before, call: ./tools.py:record_call, with: {name: before}}
          - {id: colour, ask_person: "Which colour?"}
          - compute: {colour: "{{ steps.colour.text }}", before: "{{ steps.before.result }}"}
    """)
    first = cluster.start_worker()
    assert cluster.run_machine(file).code == 3
    cluster.start_worker()
    cluster.kill_worker(first.pid)
    result = cluster.resume_run("--answer", "teal").json
    assert read_calls() == ["before"]
    assert run_cli("run", file, "--run-id", "here").code == 3
    assert result == run_cli("resume", "here", "--answer", "teal").json


def test_terminated_worker_finishes_its_non_idempotent_call(cluster):
    file = write_test_file("steps: [{call: ./tools.py:record_call, with: {name: pay}}]")
    first = cluster.start_worker()
    Path("hold-pay").touch()
    future = cluster.run_in_background(file)
    wait_for_blocked_worker()
    cluster.start_worker()
    first.terminate()
    wait_until(lambda: "stopping" in Path("worker0.log").read_text())
    Path("hold-pay").unlink()
    assert (future.result().json, read_calls(), first.wait()) == ({"result": 3}, ["pay"], 0)


def test_run_continues_after_sigint_and_resume_reattaches(cluster):
    file = write_test_file("""
        steps:
          - {call: ./tools.py:record_call, with: {name: pay}}
          - {call: std/sleep, with: {seconds: 3}}
          - compute: 1
    """)
    cluster.start_worker()
    Path("hold-pay").touch()
    future = cluster.run_in_background(file)
    wait_for_blocked_worker()
    cluster.background_process.send_signal(signal.SIGINT)
    assert future.result().code == 130
    assert f"engine resume {cluster.run_id} --temporal {cluster.address}" in future.result().err
    assert "still running" in cluster.resume_run("--approve").err
    Path("hold-pay").unlink()
    assert (cluster.resume_run().json, read_calls()) == (1, ["pay"])


@pytest.mark.parametrize("stop", ["cancel", "terminate"])
def test_run_stopped_in_temporal_resumes_with_an_in_doubt_call(cluster, stop):
    file = write_test_file(
        "steps: [{call: ./tools.py:record_call, with: {name: one}}, {call: ./tools.py:record_call, with: {name: pay}}]"
    )
    cluster.start_worker()
    Path("hold-pay").touch()
    future = cluster.run_in_background(file)
    wait_for_blocked_worker()
    cluster.call_with_handle(lambda handle: getattr(handle, stop)())
    assert future.result().code == 1
    assert ("was cancelled" if stop == "cancel" else "stopped in Temporal") in future.result().err
    assert (cluster.resume_run("--answer", "9").json, read_calls()) == ({"result": 9}, ["one", "pay"])
