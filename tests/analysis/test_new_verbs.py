"""How `check` and `graph` handle a verb for which they have no dedicated rule."""

import pytest

from engine.analysis.diagram.builder import build_diagram
from engine.analysis.worst_case import compute_worst_case
from engine.language import nodes
from engine.language.expressions import Expression, Value
from engine.language.parser import steps
from support.checking import assert_error, assert_no_diagnostics
from support.machines import load_test_machine


class NoteStep(nodes.Step, frozen=True, kw_only=True):
    verb = "note"

    message: Value


class UntilStep(nodes.BlockStep, frozen=True, kw_only=True):
    verb = "until"

    test: Expression


@pytest.fixture(autouse=True)
def register_new_verbs(monkeypatch):
    """Register verbs that reuse the syntax of `fail` and `while`."""
    for name, node in {"fail": NoteStep, "while": UntilStep}.items():
        monkeypatch.setitem(steps.VERBS, name, steps.VerbSpec(node, steps.VERBS[name].keys))


def test_values_and_body_of_a_new_verb_are_checked():
    machine = "inputs: {n: integer}\nsteps: [{while: input.§m, do: {fail: '{{ input.§k }}'}}]"
    assert_error(machine, "unknown-field")
    assert_error("steps: [{while: true, do: {call: §std/nothing}}]", "unknown-tool")


def test_output_type_of_a_new_verb_is_unknown():
    assert_no_diagnostics("outputs: {n: integer}\nsteps: [{id: a, fail: Hi}, {compute: {n: '{{ steps.a.count }}'}}]")


@pytest.mark.parametrize(("step", "calls"), [("{ask: Hi}", 1000), ("{compute: 1}", 0)])
def test_body_of_a_new_verb_has_no_iteration_bound(step, calls):
    program = load_test_machine(f"steps: [{{while: true, do: {step}}}]").linked_program.program
    assert compute_worst_case(program).model_calls == calls


def test_new_verb_appears_in_the_diagram():
    diagram = build_diagram(load_test_machine("steps: [{while: 1 > 2, do: {fail: Hi}}]").linked_program.program.machine)
    _, block, leaf, _ = diagram.nodes.values()
    assert (block.title, leaf.title, leaf.details) == ("until 1 > 2", "note", ("Hi",))
    assert block.group == leaf.group == diagram.groups[0].id
