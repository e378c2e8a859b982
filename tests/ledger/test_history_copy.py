"""Resuming a finished run with an edited machine makes a new run."""

import engine
from engine import Usage
from engine.execution.stored_run import StoredRun
from support.commands import run_cli
from support.machines import FakeModel
from support.world import load_traced_machine, read_trace


def test_original_run_is_unchanged_and_the_copy_stands_alone():
    text = "steps: [{call: @act, with: {name: pay}}, {ask: one}, {ask: %s}]"
    original = load_traced_machine(text % "old").run(model=FakeModel("1", "2", usage=Usage(cost=1)))
    records = StoredRun(original.run_id).history.records
    model = FakeModel("3", usage=Usage(cost=1))
    copy = engine.resume(original.run_id, edited=load_traced_machine(text % "new"), model=model)
    assert (copy.output, copy.usage.cost, read_trace()) == ({"text": "3"}, 2, ["pay"])
    assert StoredRun(original.run_id).history.records == records
    assert run_cli("delete", original.run_id).code == 0
    assert run_cli("replay", copy.run_id).json == {"text": "3"}


def test_copy_of_a_copy_remembers_a_discarded_call():
    payment = "steps: [{id: %s, call: @act, with: {name: pay}}]"
    first = load_traced_machine(payment % "a").run()
    second = engine.resume(first.run_id, edited=load_traced_machine("steps: [{compute: 1}]"))
    third = engine.resume(second.run_id, edited=load_traced_machine(payment % "b"), run_id="third")
    assert (third.run_id, [request.kind for request in third.requests], read_trace()) == ("third", ["doubt"], ["pay"])


def test_call_whose_arguments_contain_the_run_id_is_in_doubt():
    text = "steps: [{call: @act, with: {name: 'pay-{{ run.id }}'}}, {compute: %d}]"
    original = load_traced_machine(text % 1).run()
    paused = engine.resume(original.run_id, edited=load_traced_machine(text % 2))
    assert engine.resume(paused.run_id, paused.requests[0].answer({})).output == 2
    assert read_trace() == [f"pay-{original.run_id}"]
