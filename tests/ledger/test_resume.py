"""Resuming a run that failed, was interrupted or exhausted its budget."""

import asyncio
from pathlib import Path

import pytest

import engine
from engine import Error, Message, ToolCall, Usage
from support.machines import FakeModel, write_test_file
from support.world import load_traced_machine, read_trace, run_expecting_error, run_until_interrupted

STEPS = """
    steps:
      - {call: @act, with: {name: one}}
      - {call: @act, with: {name: caught, unless: never}, on_error: continue}
      - {call: @act, with: {name: two, unless: fixed}}
      - {call: @act, with: {name: three}}
"""


def fix_failure():
    Path("fixed").touch()


def test_only_the_call_that_failed_the_run_is_retried():
    error = run_expecting_error(load_traced_machine(STEPS))
    fix_failure()
    assert engine.resume(error.run_id).output == {"name": "three"}
    assert read_trace() == ["one", "caught", "two", "two", "three"]


def test_resuming_a_done_run_returns_its_result_without_effects():
    fix_failure()
    done = load_traced_machine(STEPS).run()
    assert engine.resume(done.run_id).output == done.output
    assert len(read_trace()) == 4


def test_resume_uses_the_snapshot_when_files_change_or_are_deleted():
    write_test_file("steps: [{call: 'support.world:act', with: {name: inner, unless: fixed}}]", "inner.yaml")
    write_test_file("first", "name.md")
    error = run_expecting_error(
        load_traced_machine("""steps: [{call: ./inner.yaml}, {compute: '{% include "name.md" %}'}]""")
    )
    for name in ("case.yaml", "inner.yaml"):
        Path(name).unlink()
    write_test_file("second", "name.md")
    fix_failure()
    assert engine.resume(error.run_id).output == "first"


def test_resume_imports_the_fixed_python_tool():
    write_test_file("def tool():\n    return 1 / 0", "tools.py")
    error = run_expecting_error(load_traced_machine("steps: [{call: './tools.py:tool'}]"))
    write_test_file("def tool():\n    return 1 / 2", "tools.py")
    assert engine.resume(error.run_id).output == {"result": 0.5}


def test_ensure_failure_repeats_only_an_idempotent_call():
    text = "steps: [{call: @act, with: {name: x}, idempotent: %s, ensure: [{that: output.name == 'y'}]}]"
    for idempotent, call_count in (("false", 1), ("true", 2)):
        Path("trace").write_text("")
        error = run_expecting_error(load_traced_machine(text % idempotent))
        with pytest.raises(engine.EngineError, match="does not hold"):
            engine.resume(error.run_id)
        assert len(read_trace()) == call_count


HANGING = """
    steps:
      - {id: pay, call: @act, with: {name: pay, hang_unless: fixed}, idempotent: %s, on_error: %s}
      - compute: "{{ steps.pay.name }}"
"""


def test_interrupted_idempotent_call_is_repeated():
    run_id = run_until_interrupted(load_traced_machine(HANGING % ("true", "continue")), "pay")
    fix_failure()
    assert engine.resume(run_id).output == "pay"
    assert read_trace() == ["pay", "pay"]


@pytest.mark.parametrize(
    ("reply", "output", "call_count"),
    [
        (lambda request: request.approve(), "pay", 2),
        (lambda request: request.answer({"name": "supplied"}), "supplied", 1),
        (lambda request: request.deny(), "tool", 1),
    ],
)
def test_interrupted_non_idempotent_call_pauses_as_in_doubt(reply, output, call_count):
    run_id = run_until_interrupted(
        load_traced_machine(HANGING % ("false", "{compute: {name: '{{ error.kind }}'}}")), "pay"
    )
    fix_failure()
    (request,) = engine.resume(run_id).requests
    assert (request.kind, request.step, request.arguments["name"]) == ("doubt", "pay", "pay")
    assert engine.resume(run_id).requests == [request]
    assert engine.resume(run_id, reply(request)).output == output
    assert len(read_trace()) == call_count


def test_denied_in_doubt_call_is_in_doubt_again_on_the_next_resume():
    run_id = run_until_interrupted(
        load_traced_machine("steps: [{call: @act, with: {name: pay, hang_unless: fixed}}]"), "pay"
    )
    with pytest.raises(engine.EngineError, match="chose to fail"):
        engine.resume(run_id, engine.Reply("deny"))
    assert [request.kind for request in engine.resume(run_id).requests] == ["doubt"]
    assert read_trace() == ["pay"]


def test_resume_retries_the_failed_branch_and_the_cancelled_branches():
    error = run_expecting_error(
        load_traced_machine("""
        steps:
          - parallel:
              - {id: a, call: @act, with: {name: quick}}
              - {id: b, call: @act, with: {name: slow, hang_unless: fixed}, idempotent: true}
              - {id: c, do: [{call: std/sleep, with: {seconds: 0.02}}, {call: @act, with: {name: bad, unless: fixed}}]}
        """)
    )
    fix_failure()
    assert list(engine.resume(error.run_id).output) == ["a", "b", "c"]
    assert sorted(read_trace()) == ["bad", "bad", "quick", "slow", "slow"]


def test_one_resume_retries_all_branches_that_failed_concurrently():
    inner = "{for_each: 'range(2)', concurrency: 2, do: {call: @act, with: {name: x, unless: fixed}}}"
    error = run_expecting_error(load_traced_machine(f"steps: [{{for_each: 'range(3)', concurrency: 3, do: {inner}}}]"))
    assert len(read_trace()) > 1
    fix_failure()
    assert len(engine.resume(error.run_id).output) == 3


def test_caught_timeout_is_replayed_from_its_record():
    error = run_expecting_error(
        load_traced_machine("""
        steps:
          - id: slow
            timeout: 0.2
            on_error: continue
            do: [{id: early, compute: {n: 1}}, {call: @act, with: {name: slow, hang_unless: fixed}}]
          - {call: @act, with: {name: "{{ steps.slow.error.kind }}{{ steps.early.n }}", unless: fixed}}
        """)
    )
    fix_failure()
    assert engine.resume(error.run_id).output == {"name": "timeout1"}
    assert read_trace() == ["slow", "timeout1", "timeout1"]


def test_timeout_in_a_loop_without_effects_replays_to_the_same_iteration():
    error = run_expecting_error(
        load_traced_machine("""
        steps:
          - while: loop.n >= 0
            accumulate: {n: 0}
            max_iterations: 900000
            timeout: 0.05
            on_error: continue
            do: {compute: {n: "{{ loop.n + 1 }}"}}
          - {call: @act, with: {name: "n{{ loop.n }}", unless: fixed}}
        """)
    )
    fix_failure()
    assert engine.resume(error.run_id).output == {"name": read_trace()[0]}


def test_timeout_that_failed_the_run_is_reset_on_resume():
    error = run_expecting_error(
        load_traced_machine(
            "steps: [{call: @act, with: {name: x, hang_unless: fixed}, idempotent: true, timeout: 0.3}]"
        )
    )
    assert error.kind == "timeout"
    fix_failure()
    assert engine.resume(error.run_id).output == {"name": "x"}


def test_agent_resumes_between_the_tool_calls_of_one_turn():
    calls = [ToolCall(name, "act", {"name": name, "hang_unless": hang}) for name, hang in (("a", ""), ("b", "fixed"))]
    agent = load_traced_machine("steps: [{ask: go, tools: {act: {call: @act, idempotent: true}}}]")
    run_id = run_until_interrupted(agent, "b", model=FakeModel(Message("assistant", tool_calls=tuple(calls))))
    fix_failure()
    model = FakeModel("finished")
    assert engine.resume(run_id, model=model).output == {"text": "finished"}
    assert read_trace() == ["a", "b", "b"]
    assert [message.call_id for message in model.requests[0].messages] == [None, None, "a", "b"]


def test_model_call_with_an_invalid_response_is_retried_once():
    error = run_expecting_error(
        load_traced_machine("steps: [{ask: go, returns: {n: integer}}]"), model=FakeModel("a", "b", "c")
    )
    result = engine.resume(error.run_id, model=FakeModel({"n": 1}))
    assert (result.output, result.usage.model_calls) == ({"n": 1}, 4)


def test_run_with_a_custom_model_client_requires_it_on_resume():
    error = run_expecting_error(load_traced_machine("steps: [{ask: go}]"), model=FakeModel(Error("down")))
    with pytest.raises(engine.UsageError, match="custom model client"):
        engine.resume(error.run_id)


ASKS = "steps: [{for_each: 'range(5)', do: {ask: '{{ item }}'}}]"


def test_exhausted_budget_stays_exhausted_until_it_is_raised():
    usage = Usage(input_tokens=10, cost=0.5)
    error = run_expecting_error(
        load_traced_machine(ASKS), model=FakeModel("a", "b", usage=usage), budget={"model_calls": 2}
    )
    with pytest.raises(engine.EngineError, match="budget limit model_calls=2"):
        engine.resume(error.run_id, model=FakeModel())
    result = engine.resume(error.run_id, model=FakeModel("c", "d", "e", usage=usage), budget={"model_calls": 5})
    assert [answer["text"] for answer in result.output] == list("abcde")
    assert result.usage == Usage(input_tokens=50, cost=2.5, model_calls=5)


def test_step_budget_restores_the_usage_of_all_branches():
    paused = load_traced_machine("""
        steps:
          - budget: {model_calls: 1}
            on_error: {compute: "{{ error.kind }}"}
            parallel:
              - {id: a, do: [{ask_person: go?}, {ask: second}]}
              - {id: b, ask: first}
    """).run(model=FakeModel("x"))
    assert engine.resume(paused.run_id, paused.requests[0].answer("yes"), model=FakeModel("y")).output == "budget"


def test_time_budget_counts_earlier_execution_but_not_pauses():
    text = (
        "steps: [{call: std/sleep, with: {seconds: 0.6}}, {ask_person: go?}, {call: std/sleep, with: {seconds: 0.6}}]"
    )
    paused = load_traced_machine(text).run(budget={"time": 1.15})
    with pytest.raises(engine.EngineError, match="budget limit time="):
        engine.resume(paused.run_id, paused.requests[0].answer("yes"))
    assert engine.resume(paused.run_id, budget={"time": 60}).status == "done"


def test_resuming_a_running_run_is_rejected():
    async def resume_while_running():
        running = asyncio.create_task(load_traced_machine(HANGING % ("true", "continue")).arun(run_id="run"))
        while not read_trace():
            await asyncio.sleep(0.001)
        with pytest.raises(engine.UsageError, match="still running"):
            await engine.aresume("run")
        running.cancel()

    asyncio.run(resume_while_running())
    assert read_trace() == ["pay"]


def test_duplicate_run_id_is_rejected():
    machine = load_traced_machine("steps: [{call: @act, with: {name: x}}]")
    machine.run(run_id="same")
    assert "already" in run_expecting_error(machine, run_id="same").message
    assert read_trace() == ["x"]


def test_replayed_calls_emit_no_events():
    error = run_expecting_error(load_traced_machine(STEPS))
    events = []
    fix_failure()
    engine.resume(error.run_id, on_event=events.append)
    assert [event.arguments["name"] for event in events if isinstance(event, engine.events.ToolCalled)] == [
        "two",
        "three",
    ]


def test_edited_resume_retains_results_before_the_first_mismatch():
    text = "steps: [{ask: one}, {ask: %s}, {ask: three}, {compute: '{{ 1 / %s }}'}]"
    error = run_expecting_error(load_traced_machine(text % ("tow", 0)), model=FakeModel("1", "2", "3"))
    model = FakeModel("2", "3")
    assert engine.resume(error.run_id, edited=load_traced_machine(text % ("two", 1)), model=model).output == 1
    assert [request.messages[0].text for request in model.requests] == ["two", "three"]


def test_non_idempotent_call_after_the_mismatch_pauses_as_in_doubt():
    text = "steps: [{call: @act, with: {name: %s}}, {call: @act, with: {name: pay}}]"
    run_id = load_traced_machine(text % "old").run().run_id
    (request,) = engine.resume(run_id, edited=load_traced_machine(text % "new")).requests
    assert "before the edit" in request.prompt
    assert read_trace() == ["old", "pay", "new"]
    assert engine.resume(request.run_id, request.approve()).output == {"name": "pay"}
    assert read_trace() == ["old", "pay", "new", "pay"]


def test_edit_that_fixes_a_failed_branch_discards_the_race_result():
    text = """
        steps:
          - id: both
            on_error: continue
            parallel: [{id: a, do: [{call: @act, with: {name: a}}, {compute: '{{ 1 / %s }}'}]}, {id: b, compute: 2}]
    """
    run_id = load_traced_machine(text % 0).run().run_id
    assert engine.resume(run_id, edited=load_traced_machine(text % 1)).output == {"a": 1, "b": 2}
    assert read_trace() == ["a"]


@pytest.mark.parametrize(
    "equivalent_call", ["'tools.py:pay', with: {amount: 10}", "'./tools.py:pay', with: {amount: 10.0}"]
)
def test_equivalent_call_after_an_edit_pauses_as_in_doubt(equivalent_call):
    write_test_file("def pay(amount: float):\n    open('trace', 'a').write('pay ')", "tools.py")
    run_id = load_traced_machine("steps: [{call: './tools.py:pay', with: {amount: 10}}]").run().run_id
    assert engine.resume(run_id, edited=write_test_file(f"steps: [{{call: {equivalent_call}}}]")).status == "paused"
    assert read_trace() == ["pay"]


@pytest.mark.parametrize("function_suffix", [":\n    return object()", " -> int:\n    return 'many'"])
def test_non_idempotent_call_with_an_invalid_result_is_in_doubt(function_suffix):
    write_test_file(
        "def pay()" + function_suffix.replace("return", "open('trace', 'a').write('pay ')\n    return"), "tools.py"
    )
    error = run_expecting_error(load_traced_machine("steps: [{call: './tools.py:pay'}]"))
    (request,) = engine.resume(error.run_id).requests
    assert (engine.resume(error.run_id, request.answer(1)).output, read_trace()) == ({"result": 1}, ["pay"])


def test_supplied_result_that_fails_the_run_can_be_replaced():
    run_id = run_until_interrupted(load_traced_machine(HANGING.replace(", on_error: %s", "") % "false"), "pay")
    with pytest.raises(engine.EngineError, match="nmae"):
        engine.resume(run_id, engine.Reply("answer", {"nmae": "x"}))
    assert (engine.resume(run_id, engine.Reply("answer", {"name": "x"})).output, read_trace()) == ("x", ["pay"])


def test_error_for_a_moved_project_suggests_the_edited_option():
    write_test_file("def tool():\n    return 1", "old/tools.py")
    run_id = (
        engine.load(write_test_file("steps: [{ask_person: Go}, {call: './tools.py:tool'}]", "old/case.yaml"))
        .run()
        .run_id
    )
    Path("old").rename("new")
    with pytest.raises(engine.UsageError, match="--edited"):
        engine.resume(run_id)
    assert engine.resume(run_id, engine.Reply("answer", "yes"), edited="new/case.yaml").output == {"result": 1}
