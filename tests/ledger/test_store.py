"""The store's size, concurrency, integrity checks and handling of secrets."""

import json
import resource
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest

import engine
from engine.ledger.store import RunStore
from support import commands
from support.machines import FakeModel, run_cli_subprocess, write_test_file
from support.world import load_traced_machine, read_trace, run_expecting_error, run_until_interrupted

DATABASE = Path(".engine/runs.db")
GROWING_HISTORY = """
    inputs: {iterations: integer}
    steps:
      - while: loop.n < input.iterations
        accumulate: {n: 0, history: []}
        max_iterations: 10000
        do:
          - {id: reason, ask: "{{ loop.history }}"}
          - compute: {n: "{{ loop.n + 1 }}", history: "{{ loop.history + [steps.reason.text] }}"}
      - compute: "{{ loop.n }}"
"""


def execute_sql(statement):
    with closing(sqlite3.connect(DATABASE, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def get_directory_size(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


def test_store_grows_linearly_when_every_prompt_contains_the_history():
    class ConstantModel:
        async def stream(self, request):
            yield engine.Done(engine.Message("assistant", "x" * 200), engine.Usage(1000, 50, cost=0.001))

    page_counts = {}
    for iterations in (100, 1000):
        load_traced_machine(GROWING_HISTORY).run(
            {"iterations": iterations}, model=ConstantModel(), store=f"store{iterations}"
        )
        (page_counts[iterations],) = RunStore.open_cached(Path(f"store{iterations}").resolve()).execute_query(
            "PRAGMA page_count"
        )[0]
    assert get_directory_size("store1000") < 1_500_000
    assert page_counts[1000] < 10 * page_counts[100]


def test_session_grows_linearly_with_its_turns():
    chat = load_traced_machine("inputs: {say: string}\nsteps: [{ask: '{{ input.say }}', conversation: main}]")
    model = FakeModel(*["y" * 1000] * 50)
    for turn in range(50):
        chat.run({"say": str(turn)}, model=model, session="s")
    assert len(model.requests[-1].messages) == 99
    assert (
        execute_sql("SELECT sum(length(data)) FROM records")[0][0]
        + execute_sql("SELECT sum(length(messages)) FROM turns")[0][0]
        < 200_000
    )


def test_turns_of_a_deleted_run_are_retained_only_if_another_run_read_them():
    chat = load_traced_machine("inputs: {say: string}\nsteps: [{ask: '{{ input.say }}', conversation: main}]")
    model = FakeModel(*["ok"] * 5)
    chat.run({"say": "unrelated"}, model=model, session="other", run_id="unrelated")
    for name in ("first", "second", "unread"):
        chat.run({"say": name}, model=model, session="s", run_id=name)
    assert commands.run_cli("delete", "first", "unread").code == 0
    assert commands.run_cli("replay", "second").code == 0
    chat.run({"say": "last"}, model=model, session="s", run_id="last")
    assert [message.text for message in model.requests[-1].messages[::2]] == ["first", "second", "last"]
    assert commands.run_cli("delete", "second", "last").code == 0
    assert execute_sql("SELECT run FROM turns") == [("unrelated",)]


def test_secrets_are_never_stored_and_are_restored_on_resume(monkeypatch):
    monkeypatch.setenv("TOKEN", token := "sword fish/1234")
    monkeypatch.setenv("SOME_API_KEY", key := "key-0123456789")
    paused = load_traced_machine(f"""
        secrets: [TOKEN]
        inputs: {{text: string, key: {{type: string, env: SOME_API_KEY}}}}
        steps:
          - {{call: @act, with: {{name: "{{{{ secrets.TOKEN | urlencode }}}}"}}}}
          - {{id: q, ask_person: "{{{{ input.key }}}}?"}}
          - call: std/write_file
            with: {{path: out, content: "{{{{ [input.text[1:], input.key, secrets.TOKEN, '{key}'] | tojson }}}}"}}
    """).run(inputs := {"text": f"[secret TOKEN] {quote(token)}"})
    paused = engine.resume(paused.run_id, paused.requests[0].answer(token))
    engine.resume(paused.run_id, paused.requests[0].approve())
    assert json.loads(Path("out").read_text()) == [inputs["text"][1:], key, token, key]
    shown = "".join(
        commands.run_cli("show", paused.run_id, *view).out for view in (["--full"], ["--format", "json"], ["--as-test"])
    )
    stored = b"".join(path.read_bytes() for path in Path(".engine").glob("runs.db*")).decode("latin-1")
    assert not [word for word in ("sword", "0123456789") if word in stored + shown]
    monkeypatch.delenv("TOKEN")
    monkeypatch.delenv("SOME_API_KEY")
    assert commands.run_cli("replay", paused.run_id).code == 0


def test_secret_can_be_rotated_during_a_pause(monkeypatch):
    monkeypatch.setenv("TOKEN", "first-token")
    paused = load_traced_machine(
        "secrets: [TOKEN]\nsteps: [{call: @act, with: {name: '{{ secrets.TOKEN }}'}, approve: true}]"
    ).run()
    monkeypatch.setenv("TOKEN", "second-token")
    engine.resume(paused.run_id, paused.requests[0].approve())
    assert read_trace() == ["second-token"]


def test_processes_and_threads_share_a_new_store():
    path = write_test_file(
        "steps: [{for_each: 'range(30)', do: {call: std/calculate, with: {expression: '{{ item }} + 1'}}}]"
    )
    machine = engine.load(path)
    with ThreadPoolExecutor(8) as threads:
        processes = [threads.submit(run_cli_subprocess, "run", path, "-q") for _ in range(4)]
        in_process_runs = [threads.submit(machine.run) for _ in range(8)]
    assert [process.result().returncode for process in processes] == [0] * 4
    assert {run.result().status for run in in_process_runs} == {"done"}
    runs = commands.run_cli("runs", "--format", "json").json
    assert [commands.run_cli("show", run["run_id"], "--verify").code for run in runs] == [0] * 12


def test_lease_blocks_resume_and_delete_until_its_process_is_killed():
    write_test_file(
        "steps: [{call: std/write_file, with: {path: started, content: x}}, {call: std/sleep, with: {seconds: 60}}]"
    )
    command = [sys.executable, "-m", "engine", "run", "case.yaml", "--run-id", "run", "--allow", "write", "--events"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as owner:
        next(line for line in owner.stderr if '"sleep"' in line)
        rejected = commands.run_cli("resume", "run")
        assert (rejected.code, "still running" in rejected.err) == (2, True)
        assert commands.run_cli("delete", "run").code == 2
        owner.kill()
    assert commands.run_cli("runs", "--format", "json").json[0]["status"] == "interrupted"
    write_test_file("steps: [{call: std/write_file, with: {path: started, content: x}}, {compute: free}]")
    assert commands.run_cli("resume", "run", "--edited").json == "free"


def test_process_that_lost_its_lease_makes_no_further_call():
    write_test_file(
        """
        import sqlite3
        def steal():
            sqlite3.connect(".engine/runs.db", isolation_level=None).execute("UPDATE runs SET owner = 1")
        """,
        "tools.py",
    )
    error = run_expecting_error(
        load_traced_machine("steps: [{call: './tools.py:steal', on_error: continue}, {call: @act, with: {name: late}}]")
    )
    assert ("taken over" in error.message, read_trace()) == (True, [])


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE records SET data = CAST('{\"name\":\"y\"}' AS BLOB) WHERE outcome = 'answered'",
        "UPDATE records SET data = '{}' WHERE kind = 'start'",
        "UPDATE records SET at = at + 1 WHERE kind = 'end'",
        "DELETE FROM records WHERE outcome = 'started'",
        "DELETE FROM records WHERE kind = 'end'",
        "UPDATE pins SET data = CAST('{}' AS BLOB)",
    ],
)
def test_verify_detects_any_modification(change):
    run = load_traced_machine("steps: [{call: @act, with: {name: x}}]").run().run_id
    assert commands.run_cli("show", run, "--verify").code == 0
    execute_sql(change)
    assert commands.run_cli("show", run, "--verify").code == 1
    assert commands.run_cli("replay", run).code == 2


@pytest.mark.parametrize("arguments", [("runs",), ("show", "run"), ("resume", "run"), ("run", "case.yaml")])
@pytest.mark.parametrize("corruption", ["newer", "garbage", "truncated"])
def test_unreadable_store_is_reported_and_left_unmodified(corruption, arguments):
    assert run_cli_subprocess("run", write_test_file("steps: [{compute: 1}]"), "--run-id", "run").returncode == 0
    if corruption == "newer":
        execute_sql("PRAGMA user_version = 99")
    else:
        DATABASE.write_bytes(b"no database" * 200 if corruption == "garbage" else DATABASE.read_bytes()[:2500])
    original_content = DATABASE.read_bytes()
    result = commands.run_cli(*arguments)
    assert (result.code, DATABASE.read_bytes()) == (2, original_content)
    assert ("newer release" if corruption == "newer" else "corrupt") in result.err


def test_unwritable_store_is_reported_before_any_call():
    Path(".engine/runs.db").mkdir(parents=True)
    assert (
        "writable directory"
        in run_expecting_error(load_traced_machine("steps: [{call: @act, with: {name: x}}]")).message
    )
    assert read_trace() == []


def test_full_disk_stops_the_run_and_it_resumes_once_space_is_available():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    step = "{call: std/write_file, with: {path: log, content: 'n{{ item }} ', append: true}, on_error: continue}"
    write_test_file(f"steps: [{{for_each: 'range(200)', do: {step}}}]")
    result = run_cli_subprocess(
        "run", "case.yaml", "--run-id", "run", "--allow", "write", "-q", preexec_fn=limit_file_size
    )
    assert (result.returncode, "free disk space" in result.stderr) == (1, True)
    if requests := engine.resume("run").requests:
        engine.resume("run", requests[0].answer({"path": "log", "bytes": 3}))
    assert Path("log").read_text().split() == [f"n{number}" for number in range(200)]


def test_deleted_store_is_recreated():
    machine = load_traced_machine("steps: [{compute: 1}]")
    machine.run()
    shutil.rmtree(".engine")
    machine.run()
    assert execute_sql("SELECT count(*) FROM runs") == [(1,)]
    assert DATABASE.stat().st_mode & 0o077 == 0


def test_interrupted_run_keeps_its_usage():
    machine = load_traced_machine("steps: [{ask: go}, {call: @act, with: {name: x, hang_unless: never}}]")
    run_until_interrupted(machine, "x", model=FakeModel("a", usage=engine.Usage(7)))
    (run,) = commands.run_cli("runs", "--format", "json").json
    assert (run["status"], run["usage"]) == ("interrupted", {"input_tokens": 7, "model_calls": 1})
