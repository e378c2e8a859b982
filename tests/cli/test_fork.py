"""`engine fork`, the signals of a copied run, and `last`."""

from pathlib import Path

import pytest

import engine
from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer

APPEND = "call: std/write_file, with: {path: log.txt, content: x, append: true}"


def write_machine(*steps):
    return write_test_file(
        "machine: m\npermissions: {write: allow}\nsteps:\n" + "".join(f"- {step}\n" for step in steps)
    )


def read_step(step_id):
    return f"{{id: {step_id}, call: std/read_file, with: {{path: data.txt}}}}"


def start_run(*steps):
    Path("data.txt").write_text("old")
    result = engine.load(write_machine(*steps)).run(run_id="source")
    Path("data.txt").write_text("new")
    return result


@pytest.mark.parametrize(
    ("step", "expected"), [("a", "new new"), ("pure", "old new"), ("b", "old new"), ("result", "old old")]
)
def test_fork_copies_only_the_results_before_the_step(step, expected):
    result_step = "{id: result, compute: '{{ steps.a.content }} {{ steps.b.content }}'}"
    start_run(read_step("a"), "{id: pure, compute: 1}", read_step("b"), result_step)
    source_before = run_cli("show", "source", "--format", "json").json
    assert run_cli("fork", "last", "--from", step, "--run-id", "copy").json == expected
    assert run_cli("replay", "last").json == expected
    assert run_cli("show", "source", "--format", "json").json == source_before


def test_fork_keeps_the_results_of_a_concurrent_branch():
    start_run(
        f"{{parallel: [{read_step('a')}, {read_step('b')}]}}",
        "{compute: '{{ steps.a.content }} {{ steps.b.content }}'}",
    )
    assert engine.fork_run("source", "a").output == "new old"


def test_address_selects_one_iteration():
    start_run(f"{{id: each, for_each: '[1, 2, 3]', do: [{read_step('a')}]}}")
    assert [item["content"] for item in engine.fork_run("source", "each[1]/a").output] == ["old", "new", "new"]


def test_fork_executes_the_edited_file():
    start_run(read_step("a"), "{id: b, compute: 1}")
    file = write_machine(read_step("a"), "{id: c, compute: '{{ steps.a.content }}!'}")
    assert run_cli("fork", "source", "--from", "c", file).json == "old!"


def test_non_idempotent_calls_are_repeated_only_after_approval_in_a_fork_of_a_fork():
    start_run(read_step("a"), f"{{id: first, {APPEND}}}", f"{{id: second, {APPEND}}}")
    result = engine.fork_run(engine.fork_run("source", "a").run_id, "a")
    for expected_log in ("xx", "xxx"):
        assert ([request.kind for request in result.requests], Path("log.txt").read_text()) == (["doubt"], expected_log)
        result = engine.resume(result.run_id, result.requests[0].approve())
    assert (result.status, Path("log.txt").read_text()) == ("done", "xxxx")


def test_copied_in_doubt_call_does_not_hide_an_identical_later_call():
    start_run(f"{{parallel: [{read_step('a')}, {{id: both, do: [{{id: first, {APPEND}}}, {{{APPEND}}}]}}]}}")
    result = engine.fork_run(engine.fork_run("source", "first").run_id, "a")
    result = engine.resume(result.run_id, result.requests[0].approve())
    assert (result.status, Path("log.txt").read_text()) == ("paused", "xxx")


def test_call_that_contains_the_run_id_is_not_repeated():
    start_run("{call: std/write_file, with: {path: log.txt, content: '{{ run.id }}', append: true}}", read_step("a"))
    assert engine.fork_run("source", "a").requests[0].kind == "doubt"
    assert Path("log.txt").read_text() == "source"


def finish_run_with_signal():
    start_run(read_step("a"), "{id: paid, wait: {signal: paid}}", "{id: result, compute: '{{ steps.paid.amount }}'}")
    assert engine.send_signal("source", "paid", {"amount": 5}, id="event-1").output == 5


@pytest.mark.parametrize("step", ["a", "result"])
def test_fork_does_not_wait_for_a_consumed_signal(step):
    finish_run_with_signal()
    result = engine.fork_run("source", step)
    assert result.output == 5
    run_cli("delete", "source")
    assert engine.fork_run(result.run_id, "a").output == 5


def test_fork_at_a_wait_step_receives_a_new_signal():
    finish_run_with_signal()
    result = engine.fork_run("source", "paid")
    assert engine.send_signal(result.run_id, "paid", {"amount": 7}).output == 7


def test_edit_of_a_done_run_receives_each_signal_once():
    finish_run_with_signal()
    file = write_machine(read_step("renamed"), "{id: paid, wait: {signal: paid}}", "{id: again, wait: {signal: paid}}")
    assert [request.step for request in engine.resume("source", edited=file).requests] == ["again"]


def test_unknown_step_is_rejected_without_creating_a_run():
    start_run(read_step("fetch"))
    result = run_cli("fork", "source", "--from", "fecth")
    assert (result.code, len(engine.list_runs())) == (2, 1)
    assert "did not reach a step `fecth`: did you mean `fetch`?" in result.err


def test_last_is_the_newest_run_unless_a_run_has_that_id():
    assert "holds no runs" in run_cli("show", "last").err
    machine = engine.load(write_machine("{compute: '{{ run.id }}'}"))
    for run_id in ("b", "a", "c"):
        machine.run(run_id=run_id)
    run_cli("delete", "last")
    assert run_cli("resume", "last").json == "a"
    for run_id in ("last", "d"):
        machine.run(run_id=run_id)
    assert run_cli("resume", "last").json == "last"


def test_fork_with_another_model_requests_only_the_later_response(monkeypatch):
    file = write_machine("{id: a, ask: One}", "{id: b, ask: 'Two {{ steps.a.text }}'}")
    with ModelServer("First.", "Second.", "Third.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        assert run_cli("run", file, "--model", "openai:small").json == {"text": "Second."}
        assert run_cli("fork", "last", "--from", "b", "--model", "openai:large").json == {"text": "Third."}


def test_fork_of_a_failed_run_leaves_it_failed():
    with pytest.raises(engine.EngineError):
        start_run(f"{{{APPEND}}}", "{id: a, call: std/read_file, with: {path: missing.txt}, timeout: 1h}")
    Path("missing.txt").write_text("found")
    assert engine.fork_run("source", "a").output == {"content": "found"}
    assert (engine.get_run("source").status, Path("log.txt").read_text()) == ("failed", "x")


def test_fork_inside_a_failed_parallel_step_discards_its_handled_error():
    branch = "{id: b, call: std/read_file, with: {path: missing.txt}}"
    start_run(f"{{parallel: [{read_step('a')}, {branch}], on_error: continue}}")
    Path("missing.txt").write_text("found")
    assert engine.fork_run("source", "b").output["b"] == {"content": "found"}
