"""Detection of a `timeout` that can never expire."""

from collections.abc import Iterator

from engine.analysis.findings import Findings
from engine.language import nodes, times, walk
from engine.language.expressions import Constant
from engine.runtime.program import Program

_WAITING_STEPS = (nodes.WaitStep, nodes.AskPersonStep)
_LOOP_STEPS = (nodes.WhileStep, nodes.ForEachStep, nodes.StatesStep)


def check_timeouts(program: Program, findings: Findings) -> None:
    """Report each `timeout` in the machine of `program` that cannot expire, and each `returns` on a timer."""
    for step in walk.iter_machine_steps(program.machine):
        if isinstance(step, nodes.WaitStep):
            _check_timer(step, findings)
        elif step.timeout and not isinstance(step, nodes.AskPersonStep):
            _check_working_timeout(step, program, findings)


def _check_timer(step: nodes.WaitStep, findings: Findings) -> None:
    if step.returns and step.signal is None:
        hint = "remove `returns`, or wait for a signal: `wait: {signal: NAME}`"
        findings.add_error(step.returns.position, "unknown-key", "a timer has no output for `returns`", hint)
    duration = times.parse_duration(step.duration.value) if isinstance(step.duration, Constant) else None
    if step.timeout and duration is not None and duration <= step.timeout:
        reason = f"the wait ends after {times.format_seconds(duration)}"
        _report_timeout(step, reason, "remove `timeout`", findings)


def _check_working_timeout(step: nodes.Step, program: Program, findings: Findings) -> None:
    steps = list(_iter_executed_steps(step, program))
    if any(map(_is_working_step, steps)):
        return
    if any(isinstance(inner, _WAITING_STEPS) for inner in steps):
        hint = "move `timeout` to the `wait` or `ask_person` step, where it is a wall-clock deadline"
        _report_timeout(step, "it counts working time, and this step only waits", hint, findings)
    elif not any(isinstance(inner, _LOOP_STEPS) for inner in steps):
        _report_timeout(step, "this step has no call or loop to interrupt", "remove `timeout`", findings)


def _iter_executed_steps(root: nodes.Step, program: Program) -> Iterator[nodes.Step]:
    """Yield the steps that the `timeout` of `root` covers, following flows, and replacing calls of machines."""
    pending = [(root, program)]
    visited = {id(root)}
    for step, owner in pending:
        bodies = step.bodies if step is root else walk.get_child_bodies(step)
        children = [(child, owner) for body in bodies for child in body]
        if isinstance(step, nodes.RunStep) and (flow := owner.machine.flows.get(step.flow.value)):
            children += [(child, owner) for child in flow.value]
        callee = owner.callees.get(step.tool.reference.value) if isinstance(step, nodes.CallStep) else None
        if isinstance(callee, Program) and callee is not owner:
            children += [(child, callee) for child in callee.machine.steps]
        else:
            yield step
        pending += [(child, child_owner) for child, child_owner in children if id(child) not in visited]
        visited.update(id(child) for child, _ in children)


def _is_working_step(step: nodes.Step) -> bool:
    has_retry_delay = bool(step.retry and step.retry.delay)
    return has_retry_delay or isinstance(step, nodes.AskStep | nodes.CallStep | nodes.InvalidStep)


def _report_timeout(step: nodes.Step, reason: str, hint: str, findings: Findings) -> None:
    message = f"the `timeout` of {times.format_seconds(step.timeout or 0)} can never expire: {reason}"
    findings.add_error(step.position, "unreachable-timeout", message, hint)
