"""Detection of unreachable code, and of `states` steps that cannot terminate."""

from itertools import chain, pairwise

from jinja2 import nodes as jinja

from engine.analysis.findings import Findings
from engine.analysis.graphs import list_postorder
from engine.analysis.step_index import StepIndex, build_transition_graph
from engine.language import nodes
from engine.language.walk import get_child_bodies


def check_reachability(step_index: StepIndex, findings: Findings) -> None:
    """Warn about unreachable flows, steps, states and transitions, and about missing transitions and final states."""
    machine = step_index.machine
    reachable_steps = step_index.iter_reachable_steps(machine.steps)
    used_flows = {step.flow.value for step in reachable_steps if isinstance(step, nodes.RunStep)}
    for name, flow in machine.flows.items():
        _check_body(flow.value, findings)
        if name not in used_flows:
            hint = f"add a step `run: {name}`, or remove the flow"
            findings.add_warning(flow.position, "unused-flow", f"flow `{name}` never runs", hint)
    _check_body(machine.steps, findings)
    for step in step_index.steps:
        if isinstance(step, nodes.StatesStep):
            _check_states(step, step_index, findings)
        for body in get_child_bodies(step):
            _check_body(body, findings)


def _check_body(body: nodes.Body, findings: Findings) -> None:
    for step, next_step in pairwise(body):
        if isinstance(step, nodes.ReturnStep | nodes.FailStep) and not (step.condition or step.on_error):
            message = f"this step is unreachable, because the `{step.verb}` before it is unconditional"
            findings.add_warning(next_step.position, "unreachable-step", message, f"add an `if` to the `{step.verb}`")
            return


def _can_fall_through(state: nodes.State) -> bool:
    """Conditions can be exhaustive only if they test some field twice, as `x` and `not x` do."""
    tested_fields: set[str] = set()
    for transition in state.transitions:
        fields = _get_field_names(transition.condition.tree) if transition.condition else set()
        if not fields or not tested_fields.isdisjoint(fields):
            return False
        tested_fields |= fields
    return bool(tested_fields)


def _get_field_names(tree: jinja.Node | None) -> set[str]:
    candidates = (tree, *tree.find_all(jinja.Getattr)) if tree else ()
    return {node.attr for node in candidates if isinstance(node, jinja.Getattr)}


def _check_states(step: nodes.StatesStep, step_index: StepIndex, findings: Findings) -> None:
    edges = build_transition_graph(step)
    reachable_states = set(list_postorder([step.start], edges))
    for name, state in step.states.items():
        if name not in reachable_states:
            message = f"the state `{name}` is unreachable from `{step.start}`"
            findings.add_warning(state.position, "unreachable-state", message, "name it in a `next`, or remove it")
        elif dead_transitions := state.transitions[len(edges[name]) :]:
            message = "this transition is unreachable, because the entry before it has no `if`"
            hint = "put the entry without `if` last"
            findings.add_warning(dead_transitions[0].target.position, "unreachable-transition", message, hint)
        elif _can_fall_through(state):
            message = f"if every `if` of its `next` is false, the state `{name}` ends the run with an error"
            findings.add_warning(state.position, "missing-transition", message, "end the list with `- to: STATE`")
    if all(edges.values()) and not step.on_error:
        body = tuple(chain(*step.bodies))
        if not (step_index.can_reach(body, nodes.ReturnStep) or step_index.can_reach(body, nodes.FailStep)):
            message = "every state has a `next`, so this can only end in a `limit` error"
            hint = "add a state without `next`, such as `done: {}`"
            findings.add_warning(step.position, "no-final-state", message, hint)
