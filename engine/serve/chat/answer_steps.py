"""Static analysis of the `ask` steps that produce a machine's result."""

from collections.abc import Iterator

from msgspec import Struct

from engine.language import nodes
from engine.language.walk import iter_machine_steps
from engine.runtime.address import (
    ROOT_ADDRESS,
    build_child_prefix,
    build_iteration_prefix,
    get_ask_address,
    strip_repetition_numbers,
)
from engine.runtime.program import Program


class _TailAsk(Struct, frozen=True):
    """An `ask` step whose output is the machine's result. If `is_final`, nothing can reject or replace that output."""

    step: nodes.AskStep
    address: str
    is_final: bool


class AnswerSteps:
    """The `ask` steps in tail position of `program`, and the name of the `conversation` with the user."""

    def __init__(self, program: Program) -> None:
        tail_asks = list(_iter_machine_asks(program, ROOT_ADDRESS, (), is_final=True))
        self._final_addresses = {strip_repetition_numbers(ask.address) for ask in tail_asks if ask.is_final}
        steps = [
            *(ask.step for ask in tail_asks),
            *(step for callee in program.list_reachable_programs() for step in iter_machine_steps(callee.machine)),
        ]
        names = (step.conversation_name for step in steps if isinstance(step, nodes.AskStep))
        self.conversation = next(filter(None, names), None)

    def is_streamable(self, address: str) -> bool:
        """Return whether `address` is a model request or a tool call of a step whose text is the answer verbatim."""
        ask_address = get_ask_address(address)
        is_inside_callee = "/" in address.removeprefix(ask_address)
        return not is_inside_callee and strip_repetition_numbers(ask_address) in self._final_addresses


def _iter_machine_asks(
    program: Program, prefix: str, callers: tuple[object, ...], is_final: bool
) -> Iterator[_TailAsk]:
    """`callers` are the enclosing machines and flows, at which recursion stops."""
    if not any(caller is program for caller in callers):
        is_final = is_final and _accepts_any_text(program)
        yield from _iter_body_asks(program.machine.steps, program, prefix, (*callers, program), is_final)


def _iter_body_asks(
    body: nodes.Body, program: Program, prefix: str, callers: tuple[object, ...], is_final: bool
) -> Iterator[_TailAsk]:
    if not body:
        return
    step = body[-1]
    address = prefix + step.key
    is_final = is_final and not (step.ensure or step.retry or step.on_error)
    match step:
        case nodes.AskStep():
            is_final_text = is_final and not (step.returns or step.inbox)
            yield _TailAsk(step, address, is_final_text)
            if step.handoffs:
                transfer_prefix = build_iteration_prefix(address, 0)
                yield _TailAsk(step, transfer_prefix + step.key, is_final_text)
                for target in step.bodies:
                    yield from _iter_body_asks(target, program, transfer_prefix, callers, is_final)
        case nodes.MatchStep() | nodes.DoStep():
            for branch in step.bodies:
                yield from _iter_body_asks(branch, program, prefix, callers, is_final)
        case nodes.RunStep():
            flow = program.machine.flows[step.flow.value].value
            if not any(caller is flow for caller in callers):
                yield from _iter_body_asks(flow, program, build_child_prefix(address), (*callers, flow), is_final)
        case nodes.CallStep() if isinstance(callee := program.callees.get(step.tool.reference.value), Program):
            yield from _iter_machine_asks(callee, build_child_prefix(address), callers, is_final)


def _accepts_any_text(program: Program) -> bool:
    """Return whether the machine's `outputs` pass every `{text}` object through unchanged."""
    if not (outputs := program.machine.outputs):
        return True
    properties = outputs.validator.properties
    is_unconstrained = properties.keys() == {"text"} and properties["text"].keys() <= {"type", "description"}
    return is_unconstrained and not outputs.class_reference
