"""Detection of loop-invariant prompts, which are identical in every iteration."""

from collections.abc import Iterable, Iterator
from itertools import chain

from jinja2 import nodes as jinja

from engine.analysis.findings import Findings
from engine.analysis.graphs import find_cyclic_nodes
from engine.analysis.step_index import StepIndex, build_transition_graph
from engine.language import nodes
from engine.language.expressions import ArrayValue, ObjectValue, Template, Value
from engine.language.expressions.paths import get_literal_path


def check_loop_invariant_prompts(step_index: StepIndex, findings: Findings) -> None:
    """Warn about loop-invariant prompts. To stay linear, a flow is checked only in the first loop that runs it."""
    visited_flows: set[str] = set()
    for step in step_index.steps:
        if isinstance(step, nodes.WhileStep):
            _check_loop(step.body, step_index.iter_unconditional_steps(step.body, visited_flows), step_index, findings)
        elif isinstance(step, nodes.StatesStep):
            cyclic_states = find_cyclic_nodes(build_transition_graph(step))
            cyclic_body = tuple(chain(*(state.body for name, state in step.states.items() if name in cyclic_states)))
            repeated_steps = step_index.iter_unconditional_steps(cyclic_body, visited_flows)
            _check_loop(tuple(chain(*step.bodies)), repeated_steps, step_index, findings)


def _check_loop(
    body: nodes.Body, repeated_steps: Iterable[nodes.Step], step_index: StepIndex, findings: Findings
) -> None:
    ask_steps = [step for step in repeated_steps if isinstance(step, nodes.AskStep) and _is_prompt_only(step)]
    if not ask_steps:
        return
    varying_names = _find_varying_names(list(step_index.iter_reachable_steps(body)))
    for step in ask_steps:
        enums = [enum.value for enum in step.returns.enums] if step.returns else []
        references = (name for value in (step.prompt, step.system, *enums) for name in _iter_value_references(value))
        if varying_names.isdisjoint(references):
            message = "this prompt is identical in every iteration of its loop, so the model sees no earlier result"
            hint = (
                "include an accumulator, as in `{{ loop.notes }}`, or name a `conversation`; "
                "for independent samples, use `for_each`"
            )
            findings.add_warning(step.prompt.position, "blind-prompt", message, hint)


def _is_prompt_only(step: nodes.AskStep) -> bool:
    """Return whether the prompt is the model's only source of information."""
    return not (step.conversation or step.is_agent or step.attach)


def _find_varying_names(steps: list[nodes.Step]) -> set[str]:
    """Return the names whose values can differ between the iterations that run `steps`."""
    varying_names = {"loop", "steps", *(f"steps.{step.id}" for step in steps if step.id)}
    let_bindings = [entry for step in steps if step.let for entry in step.let.entries.items()]
    # Flows appear in any order here, so a variable that depends on another one is assumed to vary.
    dependencies = varying_names | {name for name, _ in let_bindings}
    return varying_names | {
        name for name, value in let_bindings if not dependencies.isdisjoint(_iter_value_references(value))
    }


def _iter_value_references(value: Value | None) -> Iterator[str]:
    """Yield the names that `value` reads, treating `steps.ID` as one name."""
    match value:
        case Template(tree=jinja.Node() as tree):
            yield from _iter_node_references(tree)
        case ObjectValue():
            yield from (name for entry in value.entries.values() for name in _iter_value_references(entry))
        case ArrayValue():
            yield from (name for item in value.items for name in _iter_value_references(item))


def _iter_node_references(node: jinja.Node) -> Iterator[str]:
    match get_literal_path(node):
        case ["steps", step_id, *_]:
            yield f"steps.{step_id}"
        case [name, *_]:
            yield str(name)
        case _:
            for child in node.iter_child_nodes():
                yield from _iter_node_references(child)
