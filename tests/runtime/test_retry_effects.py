"""`retry` never repeats a non-idempotent call that succeeded, or whose outcome is unknown."""

import asyncio
import threading
from pathlib import Path

import pytest

import engine
from engine import Error, Message, ToolCall
from engine.execution.stored_run import StoredRun
from support.commands import run_cli
from support.machines import FakeModel, run_cli_subprocess, write_test_file
from support.world import load_traced_machine, read_trace, run_expecting_error

with_and_without_store = pytest.mark.parametrize("store", [".engine", None])

TOOLS = """
    import threading
    from pathlib import Path

    import engine


    def count_calls(name):
        path = Path(name)
        path.write_text(path.read_text() + "x" if path.exists() else "x")
        return len(path.read_text())


    def fail_once(name: str = "failures", enabled: bool = True) -> None:
        if enabled and count_calls(name) == 1:
            raise OSError("unavailable")


    def get_next(values: list):
        return values[count_calls("fetches") - 1]


    def lose_connection():
        if count_calls("sends") == 1:
            raise engine.OutcomeUnknownError("the connection was lost")


    def block_thread():
        count_calls("sends")
        threading.release_tool.wait(60)
"""


@pytest.fixture(autouse=True)
def write_tools(monkeypatch):
    write_test_file(TOOLS, "tools.py")
    monkeypatch.setattr(threading, "release_tool", threading.Event(), raising=False)
    yield
    threading.release_tool.set()


def build_calls(*names, **arguments):
    return Message("assistant", tool_calls=tuple(ToolCall(name, "act", {"name": name, **arguments}) for name in names))


@with_and_without_store
@pytest.mark.parametrize(("idempotent", "call_count"), [("false", 1), ("true", 2)])
def test_only_an_idempotent_call_is_repeated_by_an_enclosing_retry(store, idempotent, call_count):
    machine = load_traced_machine(f"""
        steps:
          - retry: 3
            do:
              - {{id: pay, call: @act, with: {{name: pay}}, idempotent: {idempotent}}}
              - {{call: ./tools.py:fail_once}}
              - {{compute: "{{{{ steps.pay.name }}}}"}}
    """)
    assert machine.run(store=store).output == "pay"
    assert read_trace() == ["pay"] * call_count


def test_call_in_a_called_machine_is_reused_under_nested_retries():
    write_test_file("steps: [{retry: 2, call: 'support.world:act', with: {name: pay}}]", "inner.yaml")
    text = "steps: [{retry: 2, do: {retry: 2, do: [{call: ./inner.yaml}, {call: @act, with: {name: x, unless: y}}]}}]"
    error = run_expecting_error(load_traced_machine(text))
    assert read_trace() == ["pay", *"xxxx"]
    Path("y").touch()
    assert engine.resume(error.run_id).output == {"name": "x"}
    assert read_trace().count("pay") == 1


def test_reused_call_needs_no_second_approval():
    text = "steps: [{retry: 2, do: [{call: @act, with: {name: pay}, approve: true}, {call: ./tools.py:fail_once}]}]"
    paused = load_traced_machine(text).run()
    assert engine.resume(paused.run_id, paused.requests[0].approve()).status == "done"
    assert read_trace() == ["pay"]


def test_failed_ensure_does_not_repeat_a_non_idempotent_call():
    text = "steps: [{call: @act, with: {name: pay}, retry: 3, ensure: [{that: output.name == 'other'}]}]"
    assert run_expecting_error(load_traced_machine(text)).kind == "output"
    assert read_trace() == ["pay"]


@pytest.mark.parametrize(
    ("lists", "expected_trace"), [("[abc, bc]", "abc"), ("[abc, cab]", "abc"), ("[aab, aaba]", "aaba")]
)
def test_items_keep_their_results_when_the_list_changes(lists, expected_trace):
    load_traced_machine(f"""
        steps:
          - retry: 2
            do:
              - {{id: fetch, call: ./tools.py:get_next, with: {{values: {lists}}}, idempotent: true}}
              - for_each: steps.fetch.result | list
                do:
                  - {{call: @act, with: {{name: "{{{{ item }}}}"}}}}
                  - {{call: ./tools.py:fail_once, with: {{enabled: "{{{{ item == 'b' }}}}"}}}}
    """).run()
    assert read_trace() == list(expected_trace)


def test_completed_call_with_other_arguments_is_in_doubt():
    paused = load_traced_machine("""
        steps:
          - retry: 2
            do:
              - {id: fetch, call: ./tools.py:get_next, with: {values: [a, b]}, idempotent: true}
              - {call: @act, with: {name: "{{ steps.fetch.result }}"}}
              - {call: ./tools.py:fail_once}
    """).run()
    (request,) = paused.requests
    assert (request.kind, read_trace()) == ("doubt", ["a"])
    assert "with other arguments" in request.prompt
    assert engine.resume(paused.run_id, request.approve()).status == "done"
    assert read_trace() == ["a", "b"]


HANGING = "steps: [{call: @act, with: {name: pay, hang_unless: fixed}, timeout: 0.1, retry: 3, on_error: continue}]"


@pytest.mark.parametrize(
    ("reply", "output", "call_count"),
    [(engine.Reply("approve"), "pay", 2), (engine.Reply("answer", {"name": "supplied"}), "supplied", 1)],
)
def test_timeout_under_retry_is_in_doubt(reply, output, call_count):
    paused = load_traced_machine(HANGING).run()
    assert engine.resume(paused.run_id).requests == paused.requests
    Path("fixed").touch()
    assert engine.resume(paused.run_id, reply).output == {"name": output}
    assert len(read_trace()) == call_count
    assert asyncio.run(StoredRun(paused.run_id).replay()).output == {"name": output}


def test_denied_call_is_not_repeated_by_the_next_attempt():
    paused = load_traced_machine(HANGING).run()
    assert [request.kind for request in engine.resume(paused.run_id, engine.Reply("deny")).requests] == ["doubt"]
    assert read_trace() == ["pay"]


@pytest.mark.parametrize(
    "step", ["{call: ./tools.py:lose_connection, retry: 3", "{call: ./tools.py:block_thread, timeout: 0.2"]
)
def test_unknown_outcome_pauses_and_cannot_be_caught(step):
    machine = load_traced_machine(f"steps: [{step}, on_error: continue}}]")
    paused = machine.run()
    assert [request.kind for request in paused.requests] == ["doubt"]
    assert engine.resume(paused.run_id, paused.requests[0].answer({"result": 1})).output == {"result": 1}
    assert Path("sends").read_text() == "x"
    Path("sends").unlink()
    assert "may have taken effect" in run_expecting_error(machine, store=None).message
    assert Path("sends").read_text() == "x"


def test_unknown_outcome_of_an_idempotent_call_is_retried():
    assert load_traced_machine("steps: [{call: ./tools.py:lose_connection, retry: 2, idempotent: true}]").run().output
    assert Path("sends").read_text() == "xx"


@with_and_without_store
def test_agent_continues_from_the_turn_that_failed(store):
    model = FakeModel(build_calls("a"), build_calls("b"), Error("down"), "finished")
    machine = load_traced_machine("steps: [{ask: go, tools: [@act], retry: 2}]")
    assert machine.run(model=model, store=store).output == {"text": "finished"}
    assert read_trace() == ["a", "b"]
    assert model.requests[3].messages == model.requests[2].messages


def test_agent_completes_the_turn_that_a_timeout_interrupted():
    calls = (*build_calls("a").tool_calls, *build_calls("b", hang_unless="fixed").tool_calls)
    machine = load_traced_machine("steps: [{ask: go, tools: [@act], retry: 2, timeout: 0.3}]")
    paused = machine.run(model=FakeModel(Message("assistant", tool_calls=calls)))
    reply = paused.requests[0].answer({"name": "b"})
    assert engine.resume(paused.run_id, reply, model=FakeModel("finished")).output == {"text": "finished"}
    assert read_trace() == ["a", "b"]


@pytest.mark.parametrize(("idempotent", "trace"), [("false", ["a"]), ("true", ["a", "b"])])
def test_finished_agent_restarts_only_if_all_its_calls_were_idempotent(idempotent, trace):
    load_traced_machine(f"""
        steps:
          - retry: 2
            do: [{{ask: go, tools: [{{call: @act, idempotent: {idempotent}}}]}}, {{call: ./tools.py:fail_once}}]
    """).run(model=FakeModel(build_calls("a"), "first", build_calls("b"), "second"))
    assert read_trace() == trace


def test_agent_with_another_prompt_does_not_call_the_same_tool_unasked():
    paused = load_traced_machine("""
        steps:
          - retry: 2
            do:
              - {id: fetch, call: ./tools.py:get_next, with: {values: [x, y]}, idempotent: true}
              - {ask: "{{ steps.fetch.result }}", tools: [@act]}
    """).run(model=FakeModel(build_calls("a"), Error("down"), build_calls("a")))
    assert ([request.kind for request in paused.requests], read_trace()) == (["doubt"], ["a"])


def test_stubbed_call_follows_the_same_rule():
    load_traced_machine("""
        steps:
          - retry: 3
            do: [{id: pay, call: @act, with: {name: pay}}, {id: mail, call: ./tools.py:fail_once}]
        verifies:
          - test: pays once
            assuming: {pay: {name: pay}, mail: [{$error: down}, {}]}
            assert: [calls.pay | length == 1, calls.mail | length == 2]
    """)
    assert run_cli("test", "case.yaml").code == 0


def test_call_is_reused_when_a_resumed_attempt_fails_before_replaying_it():
    paused = load_traced_machine("""
        steps:
          - retry: 2
            parallel:
              - {id: a, call: ./tools.py:lose_connection}
              - {id: b, call: @act, with: {name: pay}}
    """).run()
    paused = engine.resume(paused.run_id, engine.Reply("deny"))
    assert engine.resume(paused.run_id, engine.Reply("approve")).output["b"] == {"name": "pay"}
    assert read_trace() == ["pay"]


def test_partial_append_is_not_repeated():
    resource = pytest.importorskip("resource")
    arguments = f"{{path: log.txt, content: {'x' * 100}, append: true}}"
    write_test_file(f"steps: [{{call: std/write_file, with: {arguments}, retry: 3}}]")
    size_limit = 10_000_000  # leaves room for the store
    Path("log.txt").write_bytes(b"x" * (size_limit - 40))
    process = run_cli_subprocess(
        "run",
        "case.yaml",
        "--allow",
        "write",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit)),
    )
    assert process.returncode == 3
    assert "only 40 of 100 bytes" in process.stderr


def load_branching_machine(first_arm, second_arm):
    return load_traced_machine(f"""
        steps:
          - retry: 2
            do:
              - {{id: fetch, call: ./tools.py:get_next, with: {{values: [a, b]}}, idempotent: true}}
              - {{match: steps.fetch.result, when: {{a: {first_arm}}}, otherwise: {second_arm}}}
              - {{call: ./tools.py:fail_once}}
    """)


PAY_STEP = "{call: @act, with: {name: pay}}"
AGENT_STEP = "{ask: Pay., tools: [@act]}"


@pytest.mark.parametrize("first_arm", [PAY_STEP, AGENT_STEP])
@pytest.mark.parametrize("second_arm", [PAY_STEP, AGENT_STEP])
def test_equal_call_from_another_branch_is_in_doubt(first_arm, second_arm):
    model = FakeModel(*[build_calls("pay"), "Paid."] * 2)
    paused = load_branching_machine(first_arm, second_arm).run(model=model)
    (request,) = paused.requests
    assert (request.kind, read_trace()) == ("doubt", ["pay"])
    assert engine.resume(paused.run_id, model=model).requests == paused.requests
    assert engine.resume(paused.run_id, request.approve(), model=model).status == "done"
    assert read_trace() == ["pay", "pay"]


def test_different_call_from_another_branch_is_made():
    assert load_branching_machine(PAY_STEP, "{call: @act, with: {name: refund}}").run().status == "done"
    assert read_trace() == ["pay", "refund"]


def test_equal_call_later_on_the_same_path_is_made():
    machine = load_traced_machine(
        f"steps: [{{retry: 2, do: [{PAY_STEP}, {{call: ./tools.py:fail_once}}, {PAY_STEP}]}}]"
    )
    assert machine.run().status == "done"
    assert read_trace() == ["pay", "pay"]


def test_continued_agent_may_repeat_a_call_whose_result_it_has_seen():
    model = FakeModel(build_calls("poll"), Error("unavailable"), build_calls("poll"), "Done.")
    assert load_traced_machine(f"steps: [{{retry: 2, do: {AGENT_STEP}}}]").run(model=model).status == "done"
    assert read_trace() == ["poll", "poll"]


def test_reuse_is_reported_only_by_the_segment_that_reaches_it():
    steps = f"{PAY_STEP}, {{call: ./tools.py:fail_once}}, {{ask_person: Confirm.}}, {{ask_person: Confirm.}}"
    events = []
    result = load_traced_machine(f"steps: [{{retry: 2, do: [{steps}]}}]").run(on_event=events.append)
    assert sum(isinstance(event, engine.Notice) for event in events) == 1
    assert sum(isinstance(event, engine.events.Observation) and event.tool == "act" for event in events) == 2
    events.clear()
    while result.status == "paused":
        result = engine.resume(result.run_id, result.requests[0].answer("yes"), on_event=events.append)
    assert not [event for event in events if type(event).__name__ in ("ToolCalled", "Notice", "Observation")]
    assert [record.kind for record in StoredRun(result.run_id).history.records].count("reuse") == 1
