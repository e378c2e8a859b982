"""A run on a cluster ends, pauses and resumes as a local one does."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from temporalio.worker import Replayer

from engine.cluster.payloads import DATA_CONVERTER
from engine.cluster.workflow import RunWorkflow
from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import STALL, ModelServer, make_error_response, make_stream, make_tool_call_response
from support.polling import wait_until

pytestmark = pytest.mark.cluster

TOOLS_SOURCE = '''
from pathlib import Path

def record_call(name: str) -> int:
    """Record the call, and fail if the file `broken-NAME` exists."""
    with open("calls", "a") as calls:
        print(name, file=calls)
    if Path(f"broken-{name}").exists():
        raise ValueError("broken")
    return len(name)

def make_text(size: int) -> str:
    return "x" * size
'''


@pytest.fixture(autouse=True)
def tools_file():
    write_test_file(TOOLS_SOURCE, "tools.py")


def read_calls():
    return Path("calls").read_text().split()


def write_model_machine(model_server, text):
    return write_test_file(f"model: {{name: 'openai:m', base_url: '{model_server.url}'}}\n{text}")


def test_pauses_have_the_same_flags_exit_codes_and_messages_as_a_local_run(cluster):
    file = write_test_file("""
        steps:
          - id: both
            parallel:
              - {id: age, ask_person: "How old?", returns: {years: integer}}
              - {id: save, call: std/write_file, with: {path: a.txt, content: hi}}
              - {id: drop, call: std/write_file, with: {path: b.txt, content: hi}, on_error: continue}
    """)
    cluster.start_worker()
    local = run_cli("run", file, "-q", "--run-id", cluster.run_id)
    remote = cluster.run_machine(file, "-q")
    request_ids = [list(dict.fromkeys(re.findall(r"--request (\d+)", result.err))) for result in (local, remote)]

    def normalize_result(result):
        return result.code, result.out, re.sub(r"\d+", "N", result.err.replace(f" --temporal {cluster.address}", ""))

    assert (normalize_result(local), remote.code) == (normalize_result(remote), 3)
    replies = [["--approve"], ["--answer", "old", 0], ["--approve", 0], ["--answer", "7", 0], [], ["--deny", 2]]
    codes = []
    for reply in [*replies, ["--deny", 2], ["--approve", 1], ["--approve"], []]:
        local_arguments, remote_arguments = (
            [
                argument
                for part in reply
                for argument in (["--request", run_request_ids[part]] if type(part) is int else [part])
            ]
            for run_request_ids in request_ids
        )
        local = run_cli("resume", cluster.run_id, "-q", *local_arguments)
        remote = cluster.resume_run("-q", *remote_arguments)
        assert normalize_result(local) == normalize_result(remote)
        codes.append(remote.code)
    assert codes == [2, 2, 2, 3, 3, 3, 2, 0, 2, 0]
    assert remote.json["age"] == {"years": 7}


def test_failed_run_resumes_from_the_failed_step(cluster):
    file = write_test_file(
        "steps: [{call: ./tools.py:record_call, with: {name: a}},"
        " {id: b, call: ./tools.py:record_call, with: {name: bb}}]"
    )
    cluster.start_worker()
    Path("broken-bb").touch()
    failed = cluster.run_machine(file, "-q")
    assert failed.code == 1
    assert "case.yaml:2:" in failed.err and "tool error in step `b`" in failed.err
    assert f"engine resume {cluster.run_id} --temporal {cluster.address}" in failed.err
    assert "already" in cluster.run_machine(file).err
    assert cluster.resume_run("--approve").code == 2
    Path("broken-bb").unlink()
    assert (cluster.resume_run().json, read_calls()) == ({"result": 2}, ["a", "bb", "bb"])


def test_resume_uses_the_snapshot_unless_edited_is_passed(cluster):
    steps = "steps: [{call: ./tools.py:record_call, with: {name: a}}, {id: go, ask_person: 'Go?'}, %s]"
    file = write_test_file(steps % "{call: ./tools.py:make_text, with: {size: 2}}")
    cluster.start_worker()
    assert cluster.run_machine(file).code == 3
    write_test_file(steps % "{compute: edited}")
    assert cluster.resume_run("--answer", "yes").json == {"result": "xx"}
    assert (cluster.resume_run("--edited").json, read_calls()) == ("edited", ["a"])
    assert cluster.resume_run().json == {"result": "xx"}  # the edit made a new run


def test_edited_resume_with_another_model_keeps_earlier_responses(cluster):
    with ModelServer("First.", "Second.") as model_server:
        file = write_test_file("steps: [{id: a, ask: One}, {fail: not yet}]")
        cluster.start_worker(OPENAI_BASE_URL=model_server.url, OPENAI_API_KEY="none")
        assert cluster.run_machine(file, "--model", "openai:small").code == 1
        write_test_file(
            "steps: [{id: a, ask: One}, {id: b, ask: Two}, {compute: '{{ steps.a.text }} {{ steps.b.text }}'}]"
        )
        assert cluster.resume_run("--edited", "--model", "openai:large").json == "First. Second."
        assert [request.body["model"] for request in model_server.requests] == ["small", "large"]


def test_exhausted_budget_stops_the_run_until_it_is_raised(cluster):
    with ModelServer("Yes.") as model_server:
        file = write_model_machine(
            model_server, "steps: [{for_each: range(5), concurrency: 5, do: {ask: 'Is {{ item }} small?'}}]"
        )
        cluster.start_worker()
        stopped = cluster.run_machine(file, "--budget", "model_calls=3")
        assert stopped.code == 1
        assert "budget limit model_calls=3" in stopped.err and "--budget KEY=VALUE" in stopped.err
        assert len(model_server.requests) <= 3
        assert cluster.resume_run("--budget", "model_calls=9").json == [{"text": "Yes."}] * 5


def test_races_and_caught_errors_replay_deterministically(cluster):
    def respond(request):
        return make_stream(STALL) if "slow" in str(request.body) else make_error_response(400, "no such thing")

    with ModelServer(respond) as model_server:
        steps = """steps:
          - {id: late, ask: slow, timeout: 2s, on_error: continue}
          - id: race
            on_error: continue
            parallel: [{id: a, ask: slow}, {id: b, ask: wrong, retry: {attempts: 2, delay: 0.1}}]
          - {id: nap, call: std/sleep, with: {seconds: 0.1}}
          - {id: go, ask_person: "Go?"}
          - compute: ["{{ steps.late.error.kind }}", "{{ steps.race.error.step }}"]
        """
        cluster.start_worker(file := write_model_machine(model_server, steps))
        assert cluster.run_machine(file).code == 3
        wait_until(model_server.client_disconnected.is_set)
        request_count = len(model_server.requests)
        assert cluster.resume_run("--answer", "go").json == ["timeout", "b"]
        assert len(model_server.requests) == request_count

    async def replay_history(handle):
        replayer = Replayer(workflows=[RunWorkflow], data_converter=DATA_CONVERTER)
        return await replayer.replay_workflow(await handle.fetch_history())

    assert cluster.call_with_handle(replay_history).replay_failure is None


def test_events_match_those_of_a_local_run(cluster):
    with ModelServer(
        make_tool_call_response(("record_call", {"name": "a"})),
        "Done.",
        make_tool_call_response(("record_call", {"name": "a"})),
        "Done.",
    ) as model_server:
        cluster.start_worker(
            file := write_model_machine(model_server, "steps: [{id: work, ask: Go., tools: [./tools.py:record_call]}]")
        )
        remote, local = (
            [json.loads(line) for line in result.err.splitlines()]
            for result in (cluster.run_machine(file, "--events"), run_cli("run", file, "--events"))
        )
    assert remote[1:-1] == [event for event in local[1:-1] if event["type"] != "text_delta"]
    assert remote[-1]["usage"] == local[-1]["usage"]


def test_permissions_are_enforced_on_the_worker(cluster):
    write_test_file("steps: [{call: std/write_file, with: {path: b.txt, content: hi}}]", "inner.yaml")
    file = write_test_file("""
        permissions: {write: ["out/**"], shell: deny}
        steps:
          - {id: inside, call: std/write_file, with: {path: out/a.txt, content: hi}}
          - {id: outside, call: ./inner.yaml, on_error: continue}
          - {id: shell, call: std/shell, with: {command: touch c.txt}, on_error: continue}
          - compute: "{{ steps }}"
    """)
    cluster.start_worker(file)
    result = cluster.run_machine(file).json
    assert [result[step]["error"]["kind"] for step in ("outside", "shell")] == ["permission"] * 2
    assert list(map(str, Path().rglob("*.txt"))) == ["out/a.txt"]
    assert result == run_cli("run", file).json


def test_secret_is_substituted_on_the_worker_and_never_reaches_temporal(cluster, monkeypatch):
    secret = 'it\'s a "hunter2" & $(more)'
    file = write_test_file("""
        secrets: [TOKEN]
        inputs: {pasted: string}
        steps:
          - id: echo
            call: std/shell
            with: {command: "printf '%s|' {{ ('key ' ~ secrets.TOKEN) | quote }} {{ input.pasted | quote }} | tee seen"}
          - compute: "{{ steps.echo.stdout }}"
    """)
    cluster.start_worker(TOKEN=secret)
    monkeypatch.setenv("TOKEN", secret)
    assert "key [secret TOKEN]" in cluster.run_machine(file, secret).err
    monkeypatch.delenv("TOKEN")
    assert cluster.resume_run("--approve").json == "key [secret TOKEN]|[secret TOKEN]|"
    assert Path("seen").read_text() == f"key {secret}|{secret}|"
    assert b"[secret TOKEN]" in (history := cluster.fetch_history_bytes())
    assert b"hunter2" not in history


def test_secret_in_an_answer_never_reaches_temporal(cluster):
    write_test_file("TOKEN=hunter2-hunter2", ".env")
    file = write_test_file("secrets: [TOKEN]\nsteps: [{ask_person: 'Which?'}]")
    cluster.start_worker()
    assert cluster.run_machine(file).code == 3
    assert cluster.resume_run("--answer", "not hunter2-hunter2").json == {"text": "not [secret TOKEN]"}
    assert b"hunter2" not in cluster.fetch_history_bytes()


def test_api_key_in_a_tool_result_is_redacted(cluster):
    write_test_file("the key is sk-0123456789abcdef", "notes.txt")
    file = write_test_file("""
        models: {other: {name: "openai:m", api_key_env: GATEWAY}}
        steps: [{call: std/read_file, with: {path: notes.txt}}]
    """)
    cluster.start_worker(GATEWAY="sk-0123456789abcdef")
    assert "[secret GATEWAY]" in cluster.run_machine(file).json["content"]
    assert b"sk-0123456789abcdef" not in cluster.fetch_history_bytes()


def test_mcp_tool_result_matches_a_local_run(cluster):
    server = Path(__file__).parent.parent / "tools/servers/shop.py"
    file = write_test_file(f"""
        mcp: {{shop: {{command: "{sys.executable}", args: ["{server}"]}}}}
        permissions: {{mcp: allow}}
        steps: [{{call: mcp/shop/price, with: {{item: tea}}}}]
    """)
    cluster.start_worker()
    assert cluster.run_machine(file).json == run_cli("run", file).json


def test_long_pure_computation_is_not_a_deadlock_and_can_time_out(cluster):
    # Simulates an expression that exceeds the default deadlock and workflow task timeouts.
    prelude = (
        "import time; from engine.runtime.interpreter import STEP_EXECUTORS, nodes\n"
        "original = STEP_EXECUTORS[nodes.MatchStep]\n"
        "STEP_EXECUTORS[nodes.MatchStep] = lambda *arguments: time.sleep(11) or original(*arguments)"
    )
    file = write_test_file("""
        steps:
          - {id: heavy, match: "1", when: {1: {compute: A}}}
          - id: spin
            while: loop.n >= 0
            accumulate: {n: 0}
            max_iterations: 900000
            do: {compute: {n: "{{ loop.n + 1 }}"}}
            timeout: 0.1s
            on_error: continue
          - compute: ["{{ steps.heavy }}", "{{ steps.spin.error.kind }}"]
    """)
    cluster.start_worker(prelude=prelude)
    assert cluster.run_machine(file, "-q").json == ["A", "timeout"]


def test_pure_steps_that_exceed_the_workflow_task_timeout_finish_also_after_a_failover(cluster, monkeypatch):
    prelude = (
        "import time; from engine.runtime.interpreter import STEP_EXECUTORS, nodes\n"
        "original = STEP_EXECUTORS[nodes.MatchStep]\n"
        "STEP_EXECUTORS[nodes.MatchStep] = lambda *arguments: print('computing', flush=True) or time.sleep(4) or "
        "original(*arguments)"
    )
    write_test_file(
        "import os\n\ndef crash_once() -> int:\n    return os.environ['SPARE'] and 1 or os._exit(1)", "c.py"
    )
    file = write_test_file("""
        steps:
          - {id: heavy, match: "1", when: {1: {compute: A}}}
          - {call: ./tools.py:record_call, with: {name: once}}
          - {call: ./c.py:crash_once, idempotent: true}
          - compute: "{{ steps.heavy }}"
    """)
    first = cluster.start_worker(prelude=prelude, SPARE="")
    monkeypatch.setattr("engine.cluster.runner.WORKFLOW_TASK_TIMEOUT_SECONDS", 2)
    with ThreadPoolExecutor() as executor:
        executor.submit(lambda: first.wait(60) and cluster.start_worker(prelude=prelude, SPARE="yes"))
        assert (cluster.run_machine(file, "-q").json, read_calls()) == ("A", ["once"])
    assert "workflow_task_timed_out" in cluster.list_event_types()
    assert [Path(f"worker{index}.log").read_text().count("computing") for index in range(2)] == [1, 1]


def test_long_history_continues_as_new(cluster):
    file = write_test_file("""
        steps:
          - {id: big, for_each: range(3), do: {call: ./tools.py:make_text, with: {size: 1000000}}}
          - id: each
            for_each: range(30)
            concurrency: 3
            do: {call: ./tools.py:record_call, with: {name: "{{ item }}."}}
          - compute: "{{ (steps.big | map(attribute='result') | join | length) + (steps.each | length) }}"
    """)
    cluster.start_worker(prelude="import engine.cluster.handler as handler; handler.MAX_HISTORY_EVENTS = 70")
    assert cluster.run_machine(file).json == 3_000_030
    assert sorted(read_calls()) == sorted(f"{item}." for item in range(30))
    assert "workflow_execution_continued_as_new" in cluster.list_event_types()


def test_inputs_results_requests_answers_and_output_can_exceed_the_payload_limit(cluster):
    file = write_test_file("""
        inputs: {text: string}
        steps:
          - {id: huge, call: ./tools.py:make_text, with: {size: 3000000}}
          - {call: std/write_file, with: {path: big.txt, content: "{{ 'y' * 5000000 }}"}}
          - {id: reply, ask_person: "Text?"}
          - compute: "{{ input.text ~ steps.huge.result ~ steps.reply.text }}"
    """)
    cluster.start_worker()
    assert cluster.run_machine(file, "i" * 3_000_000, "-q").code == 3
    assert cluster.resume_run("--approve", "-q").code == 3
    expected = "i" * 3_000_000 + "x" * 3_000_000 + "a" * 3_000_000
    assert cluster.resume_run("--answer", "a" * 3_000_000, "-q").json == expected
    assert Path("big.txt").stat().st_size == 5_000_000
    assert cluster.resume_run().json == expected


def test_40_concurrent_large_results_stay_out_of_the_history(cluster):
    file = write_test_file("""
        steps:
          - {id: big, for_each: range(40), concurrency: 40, do: {call: ./tools.py:make_text, with: {size: 1500000}}}
          - {call: ./tools.py:record_call, with: {name: last}}
          - compute: "{{ steps.big | map(attribute='result') | map('length') | sum }}"
    """)
    cluster.start_worker()
    Path("broken-last").touch()
    assert cluster.run_machine(file, "-q").code == 1
    assert len(cluster.fetch_history_bytes()) < 200_000
    Path("broken-last").unlink()
    assert cluster.resume_run("-q").json == 60_000_000


def test_results_of_active_calls_count_towards_the_history_size(cluster):
    file = write_test_file("""
        steps:
          - {id: big, for_each: range(20), concurrency: 20, do: {call: ./tools.py:make_text, with: {size: 120000}}}
          - compute: "{{ steps.big | length }}"
    """)
    cluster.start_worker(prelude="import engine.cluster.handler as handler; handler.MAX_HISTORY_BYTES = 1 << 21")
    assert cluster.run_machine(file, "-q").json == 20
    event_types = cluster.list_event_types()
    first_execution = event_types[: event_types.index("workflow_execution_continued_as_new")]
    assert first_execution.count("activity_task_completed") <= 17


def test_concurrent_jobs_beyond_temporal_limits_are_queued(cluster):
    file = write_test_file("""
        steps:
          - {id: big, for_each: range(8), concurrency: 8, do: {call: ./tools.py:make_text, with: {size: 1900000}}}
          - id: wide
            for_each: range(300)
            concurrency: 300
            do: {call: ./tools.py:record_call, with: {name: "{{ item }}."}}
          - compute: "{{ (steps.big | length) + (steps.wide | length) }}"
    """)
    cluster.start_worker(prelude="import engine.cluster.handler as handler; handler.MAX_HISTORY_EVENTS = 1500")
    assert cluster.run_machine(file, "-q").json == 308
    assert sorted(read_calls()) == sorted(f"{item}." for item in range(300))
    assert "workflow_execution_continued_as_new" in cluster.list_event_types()


def test_tool_that_crashes_its_worker_fails_after_max_attempts(cluster):
    write_test_file("import os\n\ndef crash() -> int:\n    os._exit(1)", "crash.py")
    file = write_test_file("steps: [{call: ./crash.py:crash, idempotent: true, on_error: continue}]")
    workers = [
        cluster.start_worker(prelude="import engine.cluster.dispatch as dispatch; dispatch.MAX_ATTEMPTS = 2")
        for _ in range(3)
    ]
    stopped = cluster.run_machine(file, "-q")
    assert (stopped.code, "no worker completed the activity (max_attempts=2)" in stopped.err) == (1, True)
    assert [worker.poll() for worker in workers].count(None) == 1
