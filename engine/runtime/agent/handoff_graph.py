"""The static graph of hand-offs, within a machine and across machines."""

from collections.abc import Iterator

from msgspec import Struct

from engine.language import nodes
from engine.runtime.program import Program

TRANSFER_TOOL_PREFIX = "transfer_to_"


class Agent(Struct, frozen=True):
    """An `ask` step that takes part in hand-offs."""

    program: Program
    step: nodes.AskStep
    first: nodes.AskStep  # the first agent of its group, which has the `targets`

    @property
    def id(self) -> str:
        """The name under which a session stores the active agent."""
        return f"{self.program.machine.name}:{self.step.key}"

    def iter_handoffs(self, conversation: str | None) -> Iterator[tuple[nodes.Handoff, nodes.Step, Agent]]:
        """Yield each valid hand-off of this agent, with its target step and the agent that receives it."""
        for handoff in self.step.handoffs:
            step = self.first.find_target(handoff)
            if step and (receiver := self.find_receiver(step, conversation)):
                yield handoff, step, receiver

    def find_receiver(self, target: nodes.Step, conversation: str | None) -> Agent | None:
        """Return the agent that continues `conversation` when `target`, a step of this agent's group, is executed.

        In a machine, that is the first top-level `ask` that names `conversation`, or else the first that names none.
        """
        if isinstance(target, nodes.AskStep):
            return Agent(self.program, target, self.first)
        assert isinstance(target, nodes.CallStep)
        callee = self.program.callees.get(target.tool.reference.value)
        if not isinstance(callee, Program):
            return None
        asks = [step for step in callee.machine.steps if isinstance(step, nodes.AskStep)]
        candidates = (step for name in (conversation, None) for step in asks if step.conversation_name == name)
        return next((Agent(callee, step, step) for step in candidates), None)


def build_routes(first: Agent, conversation: str | None) -> dict[str, nodes.Step]:
    """Return, for the id of each agent that `first` can reach, the step of its group on the shortest route there."""
    routes: dict[str, nodes.Step] = {}
    queue = [(first.find_receiver(target, conversation), target) for target in (first.step, *first.step.targets)]
    queue.sort(key=lambda item: isinstance(item[1], nodes.CallStep))
    for agent, target in queue:
        if agent is None or agent.id in routes:
            continue
        routes[agent.id] = target
        if isinstance(target, nodes.CallStep):
            queue += [(agent.find_receiver(step, conversation), target) for step in agent.step.targets]
    return routes
