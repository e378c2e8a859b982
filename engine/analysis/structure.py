"""Checks of how steps nest, which need no type information."""

from collections.abc import Iterable, Iterator

from engine.analysis.findings import Findings
from engine.analysis.step_index import StepIndex
from engine.language import nodes
from engine.language.diagnostics import Position
from engine.language.walk import get_child_bodies, get_tool_uses, iter_machine_steps
from engine.runtime.program import Program


def check_flow_recursion(step_index: StepIndex, findings: Findings) -> None:
    """Report each `run` that closes a cycle. The search is iterative, since flows can form chains of any length."""
    unvisited = dict(reversed(step_index.run_steps_by_flow.items()))
    while unvisited:
        root, run_steps = unvisited.popitem()
        stack = {root: iter(run_steps)}
        while stack:
            step = next(stack[next(reversed(stack))], None)
            if step is None:
                stack.popitem()
            elif step.flow.value in stack:
                _report_cycle(step, list(stack), findings)
            elif step.flow.value in unvisited:
                stack[step.flow.value] = iter(unvisited.pop(step.flow.value))


def _report_cycle(step: nodes.RunStep, call_stack: list[str], findings: Findings) -> None:
    name = step.flow.value
    cycle = " -> ".join([*call_stack[call_stack.index(name) :], name])
    hint = "a flow cannot recurse; repeat with `while` or `states`"
    findings.add_error(step.flow.position, "recursive-flow", f"flow `{name}` runs itself: {cycle}", hint)


def check_concurrent_returns(step_index: StepIndex, findings: Findings) -> None:
    """Report each `return` that a concurrent branch can reach."""
    machine = step_index.machine
    hint = "make the value the branch's output, and `return` after the branches have finished"
    for body in (machine.steps, *(flow.value for flow in machine.flows.values())):
        for step in _iter_concurrent_steps(body):
            match step:
                case nodes.ReturnStep():
                    findings.add_error(step.position, "concurrent-return", "a concurrent branch cannot `return`", hint)
                case nodes.RunStep(flow=flow) if flow.value in step_index.find_flows_reaching(nodes.ReturnStep):
                    message = f"flow `{flow.value}` can `return`, which a concurrent branch cannot do"
                    findings.add_error(flow.position, "concurrent-return", message, hint)


def check_concurrent_conversations(program: Program, step_index: StepIndex, findings: Findings) -> None:
    """Report each conversation that two concurrent branches use."""
    if not any(map(_get_concurrent_bodies, step_index.steps)) or not find_conversations(step_index.steps, program):
        return
    hint = "run the branches sequentially, or use a separate conversation or none in each"
    for step in step_index.steps:
        seen: set[str] = set()
        for body in _get_concurrent_bodies(step):
            positions = find_conversations(step_index.iter_reachable_steps(body), program)
            for name in positions.keys() & seen:
                message = f"the concurrent branches of line {step.position.line} share the conversation `{name}`"
                findings.add_error(positions[name], "concurrent-conversation", message, hint)
            seen.update(positions)


def find_conversations(steps: Iterable[nodes.Step], program: Program) -> dict[str, Position]:
    """Return the position of each conversation that `steps` use. One in a called machine has the call's position."""
    steps = list(steps)
    positions: dict[str, Position] = {}
    references = {use.reference.value: use.reference.position for step in steps for use in get_tool_uses(step)}
    for reference, position in references.items():
        if isinstance(callee := program.callees.get(reference), Program):
            for reachable in callee.list_reachable_programs():
                positions |= dict.fromkeys(_find_direct_conversations(iter_machine_steps(reachable.machine)), position)
    return positions | _find_direct_conversations(steps)


def _find_direct_conversations(steps: Iterable[nodes.Step]) -> dict[str, Position]:
    conversations = (step.conversation for step in steps if isinstance(step, nodes.AskStep))
    return {conversation.value: conversation.position for conversation in conversations if conversation}


def _get_concurrent_bodies(step: nodes.Step) -> tuple[nodes.Body, ...]:
    """Return the bodies that `step` runs concurrently. Two iterations of a `for_each` represent all of them."""
    if isinstance(step, nodes.ParallelStep):
        return step.bodies
    return step.bodies * 2 if isinstance(step, nodes.ForEachStep) and step.concurrency > 1 else ()


def _iter_concurrent_steps(body: nodes.Body, is_concurrent: bool = False) -> Iterator[nodes.Step]:
    for step in body:
        if is_concurrent:
            yield step
        has_branches = bool(_get_concurrent_bodies(step))
        for child_body in get_child_bodies(step):
            is_branch = has_branches and child_body is not step.on_error
            yield from _iter_concurrent_steps(child_body, is_concurrent or is_branch)
