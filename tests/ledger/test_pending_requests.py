"""Runs that pause for an approval or an answer, and the replies that resume them."""

from pathlib import Path

import pytest

import engine
from engine import Message, Reply, ToolCall
from support.machines import FakeModel, load_test_machine
from support.world import load_traced_machine, read_trace, run_expecting_error

BRANCHES = """
    steps:
      - for_each: "['a', 'b', 'c']"
        concurrency: 2
        do: {call: @act, with: {name: "{{ item }}"}, approve: true, on_error: {compute: "{{ error.kind }}"}}
"""


def test_each_reply_resolves_only_its_own_pending_request():
    paused = load_traced_machine(BRANCHES).run()
    a, b, c = paused.requests
    assert (paused.status, [request.arguments["name"] for request in paused.requests]) == ("paused", ["a", "b", "c"])
    assert engine.resume(paused.run_id, c.approve()).requests == [a, b]
    assert read_trace() == ["c"]
    assert engine.resume(paused.run_id, b.deny(), a.approve()).output == [{"name": "a"}, "permission", {"name": "c"}]


def test_reading_the_output_of_a_paused_run_raises():
    with pytest.raises(engine.EngineError, match="is paused"):
        _ = load_traced_machine(BRANCHES).run().output


@pytest.mark.parametrize(
    ("reply", "expected_message"),
    [
        (lambda first: Reply("approve"), "3 requests are pending"),
        (lambda first: Reply("approve", request="99"), "is not pending"),
        (lambda first: first.answer("yes"), "approve or deny it"),
    ],
)
def test_invalid_reply_is_rejected_and_requests_stay_pending(reply, expected_message):
    paused = load_traced_machine(BRANCHES).run()
    with pytest.raises(engine.UsageError, match=expected_message):
        engine.resume(paused.run_id, reply(paused.requests[0]))
    assert engine.resume(paused.run_id).requests == paused.requests


def test_approval_applies_to_one_call():
    paused = load_traced_machine(
        "steps: [{for_each: 'range(2)', do: {call: @act, with: {name: x}, approve: true}}]"
    ).run()
    second_pause = engine.resume(paused.run_id, approval := paused.requests[0].approve())
    assert (second_pause.status, read_trace()) == ("paused", ["x"])
    with pytest.raises(engine.UsageError, match="is not pending"):
        engine.resume(paused.run_id, approval)


def test_retrying_a_failed_call_requires_a_new_approval():
    paused = load_traced_machine("steps: [{call: @act, with: {name: x, unless: never}, approve: true}]").run()
    with pytest.raises(engine.EngineError, match="no never"):
        engine.resume(paused.run_id, Reply("approve"))
    assert (engine.resume(paused.run_id).status, read_trace()) == ("paused", ["x"])


def test_approval_does_not_apply_to_an_edited_call():
    text = "steps: [{call: @act, with: {name: %s}, approve: true}]"
    paused = load_traced_machine(text % "small").run()
    (request,) = engine.resume(paused.run_id, Reply("approve"), edited=load_traced_machine(text % "large")).requests
    assert (request.arguments["name"], read_trace()) == ("large", [])


WRITE = "steps: [{call: std/write_file, with: {path: a.txt, content: x}, on_error: continue, retry: 2}]"


def test_permission_request_bypasses_error_handlers_and_can_be_allowed_on_resume():
    paused = load_traced_machine(WRITE).run()
    assert [request.tool for request in paused.requests] == ["write_file"]
    assert not Path("a.txt").exists()
    assert engine.resume(paused.run_id, allow=["write"]).output == {"path": "a.txt", "bytes": 1}


def test_deny_rule_added_during_a_pause_overrides_an_approval():
    paused = load_traced_machine(WRITE).run()
    result = engine.resume(
        paused.run_id, Reply("approve"), edited=load_traced_machine(f"permissions: {{write: deny}}\n{WRITE}")
    )
    assert result.output["error"]["kind"] == "permission"


def test_request_without_a_store_is_a_permission_error():
    assert run_expecting_error(load_traced_machine("steps: [{ask_person: go?}]"), store=None).kind == "permission"
    assert not Path(".engine").exists()


@pytest.mark.parametrize(
    ("returns", "answer", "output"),
    [
        ("", "42", {"text": "42"}),
        ("", '{"a": 1}', {"text": '{"a": 1}'}),
        (", returns: {ok: boolean, 'note?': string}", "yes", {"ok": True, "note": None}),
        (", returns: {a: integer, b: string}", '{"a": 1, "b": "x"}', {"a": 1, "b": "x"}),
        (", returns: {a: integer}", {"a": 2}, {"a": 2}),
    ],
)
def test_answer_is_parsed_as_the_declared_type(returns, answer, output):
    paused = load_traced_machine(f"steps: [{{ask_person: 'go?'{returns}}}]").run()
    assert engine.resume(paused.run_id, paused.requests[0].answer(answer)).output == output


def test_invalid_answer_is_rejected_and_ensure_failure_prompts_again():
    paused = load_traced_machine(
        "steps: [{ask_person: How many, returns: {n: integer}, ensure: [{that: output.n > 0, else: more}]}]"
    ).run()
    with pytest.raises(engine.UsageError, match="must be integer"):
        engine.resume(paused.run_id, Reply("answer", "many"))
    (request,) = engine.resume(paused.run_id, Reply("answer", 0)).requests
    assert "more" in request.prompt
    assert engine.resume(paused.run_id, request.answer(3)).output == {"n": 3}


def test_denial_after_a_pause_is_reported_to_the_model():
    call = Message("assistant", tool_calls=(ToolCall("1", "act", {"name": "x"}),))
    paused = load_traced_machine("steps: [{ask: go, tools: {act: {call: @act, approve: true}}}]").run(
        model=FakeModel(call)
    )
    engine.resume(paused.run_id, Reply("deny"), model=(model := FakeModel("very well")))
    assert "denied" in model.requests[0].messages[-1].text
    assert read_trace() == []


def test_request_is_pending_again_after_resuming_a_failed_sibling_branch():
    error = run_expecting_error(
        load_traced_machine(
            "steps: [{parallel: [{id: a, ask_person: 'go?'}, {id: b, call: @act, with: {name: b, unless: ok}}]}]"
        )
    )
    Path("ok").touch()
    assert [request.step for request in engine.resume(error.run_id).requests] == ["a"]


def test_reply_for_another_run_is_rejected():
    machine = load_traced_machine(
        "inputs: {name: string}\nsteps: [{call: @act, with: {name: '{{ input.name }}'}, approve: true}]"
    )
    one = machine.run({"name": "one"})
    other = machine.run({"name": "other"})
    with pytest.raises(engine.UsageError, match=one.run_id):
        engine.resume(other.run_id, one.requests[0].approve())
    assert read_trace() == []


def test_run_paused_by_another_release_resumes_although_its_question_quotes_a_reworded_error(monkeypatch):
    machine = load_test_machine("""
        steps:
          - id: review
            do: {while: loop.n < 5, accumulate: {n: 0}, max_iterations: 1, do: {compute: {n: "{{ loop.n + 1 }}"}}}
            on_error: {ask_person: "{{ error.message }}. Continue?"}
          - ask_person: Sure?
    """)
    initialize_error = engine.EngineError.__init__

    def initialize_reworded_error(error, kind, message, **details):
        initialize_error(error, kind, f"previously: {message}", **details)

    with monkeypatch.context() as previous_release:
        previous_release.setattr("engine.execution.options.VERSION", None)
        previous_release.setattr(engine.EngineError, "__init__", initialize_reworded_error)
        result = machine.run()
    assert result.requests[0].prompt.startswith("previously: ")
    (question,) = engine.resume(result.run_id).requests
    (question,) = engine.resume(result.run_id, question.answer("yes")).requests
    assert engine.resume(result.run_id, question.answer("sure")).output == {"text": "sure"}
