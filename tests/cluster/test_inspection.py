"""`runs`, `show`, `replay`, sessions and traces on a cluster."""

import json
from pathlib import Path

import pytest

from support.collector import OtlpCollector
from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer
from support.polling import wait_until

pytestmark = pytest.mark.cluster


def test_runs_show_and_replay_need_no_worker_for_a_stopped_run(cluster):
    name = f"m{cluster.run_id}"
    text = f"""
        machine: {name}
        inputs: {{divisor: integer}}
        steps:
          - {{id: sum, call: std/calculate, with: {{expression: "6 / {{{{ input.divisor }}}}"}}}}
          - {{id: go, if: input.divisor == 2, ask_person: "Go?"}}
          - compute: "{{{{ steps.sum.result }}}}"
    """
    file = write_test_file(text)
    worker = cluster.start_worker()
    run_ids = {status: f"{status}-{cluster.run_id}" for status in ("failed", "done", "paused")}
    for divisor, cluster.run_id in enumerate(run_ids.values()):
        inputs = ["-i", f"divisor={divisor}"]
        assert cluster.run_machine(file, *inputs).code == run_cli("run", file, *inputs, "--run-id", cluster.run_id).code
    cluster.run_id = run_ids["failed"]
    assert cluster.resume_run().code == run_cli("resume", cluster.run_id).code == 1
    cluster.kill_worker(worker.pid)

    def list_runs(*arguments):
        runs = run_cli("runs", "--machine", name, "--format=json", *arguments, "--temporal", cluster.address).json
        return [(run["status"], run["run_id"]) for run in runs]

    def list_records(result):
        return [[record[key] for key in ("kind", "outcome", "step", "request")] for record in result.json["records"]]

    wait_until(lambda: list_runs() == list(run_ids.items())[::-1])
    assert list_runs("--limit=1") == list_runs("--status=paused") == [("paused", run_ids["paused"])]
    for cluster.run_id in run_ids.values():
        local_show = run_cli("show", cluster.run_id, "--format=json")
        assert list_records(cluster.run_command("show", "--format=json")) == list_records(local_show)
        assert cluster.run_command("show", "--verify").out.startswith("intact")
        local, remote = run_cli("replay", cluster.run_id), cluster.run_command("replay")
        assert (remote.code, remote.out) == (local.code, local.out)
    assert f"--temporal {cluster.address} --answer" in cluster.run_command("show").out
    edited = cluster.run_command("replay", write_test_file(text.replace("6 /", "7 /")))
    assert (edited.code, "difference in step `sum`" in edited.err) == (1, True)


def test_show_reads_an_active_run(cluster):
    file = write_test_file("steps: [{id: first, call: std/clock}, {call: std/sleep, with: {seconds: 300}}]")
    cluster.start_worker()
    cluster.run_in_background(file)
    wait_until(lambda: "first" in cluster.run_command("show").out)
    assert cluster.run_command("show", "--format=json").json["status"] == "running"


def test_session_continues_across_runs_pauses_and_workers(cluster):
    with ModelServer("One.", "Two.") as model_server:
        file = write_test_file(f"""
            model: {{name: "openai:m", base_url: "{model_server.url}"}}
            inputs: {{text: string}}
            steps:
              - {{id: reply, ask: "{{{{ input.text }}}}", conversation: chat}}
              - {{if: input.text == 'second', ask_person: "Go?"}}
              - compute: "{{{{ steps.reply.text }}}}"
        """)
        session = cluster.run_id
        first = cluster.start_worker()
        assert cluster.run_machine(file, "first", "--session", session).json == "One."
        cluster.start_worker()
        cluster.kill_worker(first.pid)
        cluster.run_id += "-2"
        assert cluster.run_machine(file, "second", "--session", session).code == 3
        assert cluster.resume_run("--answer", "go").json == cluster.run_command("replay").json == "Two."
    assert [message["content"] for message in model_server.requests[1].body["messages"]] == ["first", "One.", "second"]


def test_each_span_is_exported_once_despite_a_failover(cluster, monkeypatch):
    write_test_file(
        "import os, pathlib, time\n\n"
        "def block() -> int:\n"
        "    pathlib.Path('blocked').touch()\n"
        "    time.sleep(float(os.environ['BLOCK_SECONDS']))\n"
        "    return 1",
        "tools.py",
    )
    file = write_test_file("steps: [{id: a, call: std/clock}, {id: b, call: ./tools.py:block, idempotent: true}]")
    trace_id = "1" * 32
    with OtlpCollector() as collector:
        environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        first = cluster.start_worker(**environment, BLOCK_SECONDS="600")
        monkeypatch.setenv("TRACEPARENT", f"00-{trace_id}-{'2' * 16}-01")
        future = cluster.run_in_background(file)
        monkeypatch.delenv("TRACEPARENT")
        wait_until(lambda: Path("blocked").exists() and len(collector.spans) == 2)
        cluster.start_worker(**environment, BLOCK_SECONDS="0")
        cluster.kill_worker(first.pid)
        assert future.result().code == 0
        wait_until(lambda: len(collector.spans) >= 5)
    assert {span.trace_id for span in collector.spans} == {trace_id}
    lines = collector.format_span_tree().splitlines()
    assert [len(line) - len(line.lstrip()) for line in lines] == [0, 2, 4, 2, 4]


def test_long_call_causes_few_queries_and_heartbeats(cluster):
    prelude = """
from engine.cluster import activities, dispatch, workflow
dispatch.HEARTBEAT_TIMEOUT /= 0.4
def log_calls(module, name):
    original = getattr(module, name)
    setattr(module, name, lambda *arguments: print(name, flush=True) or original(*arguments))
log_calls(workflow, "encode_events")
log_calls(activities.activity, "heartbeat")
"""
    file = write_test_file("permissions: {shell: allow}\nsteps: [{call: std/shell, with: {command: sleep 8}}]")
    cluster.start_worker(prelude=prelude)
    events = [json.loads(line)["type"] for line in cluster.run_machine(file, "--events").err.splitlines()]
    assert (events[0], events[-1], len(events)) == ("run_started", "run_finished", 6)
    calls = Path("worker0.log").read_text().split()
    assert 1 <= calls.count("encode_events") <= 3
    assert 1 <= calls.count("heartbeat") <= 4


def test_paused_run_survives_a_worker_whose_commands_differ(cluster):
    file = write_test_file("""
        permissions: {write: allow}
        steps:
          - {call: std/write_file, with: {path: calls, content: x, append: true}}
          - {for_each: range(64), do: {compute: 1}}
          - {ask_person: "Go?"}
    """)
    first = cluster.start_worker()
    assert cluster.run_machine(file).code == 3
    cluster.kill_worker(first.pid)
    cluster.start_worker(prelude="import engine.cluster.handler as handler; handler._YIELDS_PER_WORKFLOW_TASK = 1")
    assert (cluster.resume_run("--answer", "go").json, Path("calls").read_text()) == ({"text": "go"}, "x")
