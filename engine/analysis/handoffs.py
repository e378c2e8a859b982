"""Checks of hand-offs, and of the steps that would need a conversation while an agent holds it."""

from engine.analysis.findings import Findings
from engine.analysis.step_index import StepIndex
from engine.analysis.structure import find_conversations
from engine.language import nodes
from engine.language.diagnostics import format_names
from engine.language.walk import iter_steps
from engine.runtime.agent.handoff_graph import TRANSFER_TOOL_PREFIX, Agent
from engine.runtime.program import Program


def check_handoffs(program: Program, step_index: StepIndex, findings: Findings) -> None:
    """Report each hand-off that cannot succeed, and each use of a conversation inside the agent that holds it."""
    asks = [step for step in step_index.steps if isinstance(step, nodes.AskStep)]
    target_keys = {target.key for step in asks for target in step.targets}
    for step in asks:
        if step.key in target_keys or not step.is_agent:
            continue
        first = Agent(program, step, step)
        for target in (step, *step.targets):
            if isinstance(target, nodes.AskStep):
                _check_tool_names(target, program, findings)
                _check_tool_conversations(target, first, findings)
            if isinstance(target, nodes.CallStep):
                _check_machine_target(target, first, findings)
            elif target is not step:
                _check_enclosed_steps(target.on_error, step.conversation_name, findings)


def _check_tool_names(step: nodes.AskStep, program: Program, findings: Findings) -> None:
    callees = [(use, program.callees.get(use.reference.value)) for use in step.tools]
    tool_names = {use.name or callee.name for use, callee in callees if callee}
    for handoff in step.handoffs:
        if (name := TRANSFER_TOOL_PREFIX + handoff.name) in tool_names:
            message = f"this hand-off is offered as `{name}`, which is also the name of a tool"
            findings.add_error(handoff.position, "duplicate", message, "write `tools` as a mapping with another name")


def _check_tool_conversations(step: nodes.AskStep, first: Agent, findings: Findings) -> None:
    if (name := first.step.conversation_name) is None:
        return
    for use in step.tools:
        call = nodes.CallStep(position=use.reference.position, key=step.key, tool=use)
        if name in find_conversations([call], first.program):
            message = f"`{use.reference.value}` uses the conversation `{name}`, which the agent that calls it holds"
            hint = "list it under `handoffs` to transfer the conversation, or give it its own `conversation`"
            findings.add_error(use.reference.position, "concurrent-conversation", message, hint)


def _check_machine_target(call: nodes.CallStep, first: Agent, findings: Findings) -> None:
    reference = call.tool.reference
    callee = first.program.callees.get(reference.value)
    if not isinstance(callee, Program):
        return
    name = first.step.conversation_name
    if (receiver := first.find_receiver(call, name)) is None:
        message = f"`{reference.value}` has no top-level `ask` that can receive the conversation"
        hint = f"add one with {f'`conversation: {name}`' if name else 'no `conversation`'}"
        findings.add_error(reference.position, "bad-handoff", message, hint)
        return
    other_steps = tuple(step for step in callee.machine.steps if step is not receiver.step)
    _check_enclosed_steps(other_steps, name, findings)
    _check_enclosed_steps(receiver.step.on_error, name, findings)
    available_names = {*first.program.inputs.properties, *callee.machine.inputs.env}
    if call.tool.arguments is None and (
        missing := [key for key in callee.inputs.required if key not in available_names]
    ):
        message = f"`{reference.value}` requires {format_names(missing)}, which this machine has no input for"
        hint = f"write `{{call: {reference.value}, with: ...}}`"
        findings.add_error(reference.position, "bad-handoff", message, hint)


def _check_enclosed_steps(body: nodes.Body | str | None, name: str | None, findings: Findings) -> None:
    """Report each `ask` in `body` that names the conversation `name`, which a hand-off holds while `body` runs."""
    for step in iter_steps(body) if isinstance(body, tuple) else ():
        if isinstance(step, nodes.AskStep) and step.conversation and step.conversation.value == name:
            message = f"this step runs during a hand-off, which holds the conversation `{name}`"
            hint = "list the step under `handoffs`, or give it its own `conversation`"
            findings.add_error(step.conversation.position, "concurrent-conversation", message, hint)
