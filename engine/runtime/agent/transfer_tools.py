"""The tools with which a model hands its conversation to another agent."""

from collections.abc import Sequence

from engine.language import nodes
from engine.runtime.agent import prompts
from engine.runtime.agent.handoff_graph import TRANSFER_TOOL_PREFIX
from engine.runtime.agent.turn import HandoffTarget
from engine.runtime.effects import EffectLocation
from engine.runtime.events import Observation, ToolCalled
from engine.runtime.invocation import report_rejected_call
from engine.runtime.model import Message, ToolCall, ToolSpec
from engine.runtime.scope import StepScope


class TransferToolSpec(ToolSpec, frozen=True):
    """The description of a hand-off. Its type distinguishes it from a user's tool with a similar name."""


class TransferTools:
    """The hand-offs of one agent loop. `selected` is the one that the model has made, if any.

    They are offered even without `can_transfer`, because a changed tool list would invalidate the provider's cache.
    """

    def __init__(self, targets: Sequence[HandoffTarget], scope: StepScope, can_transfer: bool) -> None:
        self.targets = {TRANSFER_TOOL_PREFIX + target.handoff.name: target for target in targets}
        self.specs = tuple(_build_spec(name, target) for name, target in self.targets.items())
        self.selected: HandoffTarget | None = None
        self._scope = scope
        self._can_transfer = can_transfer

    def execute_call(self, call: ToolCall, location: EffectLocation) -> Message:
        """Select the target of `call`, and return its result. Raises an `input` error if no hand-off is possible."""
        frame = self._scope.frame
        if self.selected:
            raise report_rejected_call(frame, location, call, prompts.ALREADY_TRANSFERRED)
        if not self._can_transfer:
            raise report_rejected_call(frame, location, call, prompts.NO_MORE_TRANSFERS)
        self.selected = target = self.targets[call.name]
        name = target.handoff.name
        self._scope.record_coverage("transition", target.handoff.position)
        if emit := frame.run.emit:
            emit(ToolCalled(call.name, {}, address=location.address, step=location.step))
            emit(Observation(call.name, {"handoff": name}, address=location.address, step=location.step))
        return Message("tool", prompts.TRANSFERRED.format(name=name), call_id=call.id, agent=target.receiver.id)


def _build_spec(name: str, target: HandoffTarget) -> TransferToolSpec:
    is_machine = isinstance(target.step, nodes.CallStep)
    description = target.receiver.program.description if is_machine else target.step.description
    text = prompts.TRANSFER_TOOL.format(name=target.handoff.name, description=description or "").strip()
    return TransferToolSpec(name, text, {"type": "object", "properties": {}, "additionalProperties": False})
