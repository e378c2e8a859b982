"""The state that the agents of one `ask` step pass to each other."""

from collections.abc import Sequence

from msgspec import Struct

from engine.language import nodes
from engine.runtime.agent.handoff_graph import Agent
from engine.runtime.conversations import Conversation
from engine.runtime.model import Message


class ConversationTurn(Struct, frozen=True):
    """A user's message, `task`, and the `history` that ends with the work on it so far."""

    conversation: Conversation
    history: Sequence[Message]
    task: Message
    system: str | None  # of the agent that ran last
    remaining_handoffs: int
    next_target: nodes.Step | None = None  # the step to which that agent handed off


class HandoffTarget(Struct, frozen=True):
    """A hand-off that an agent offers its model."""

    handoff: nodes.Handoff
    step: nodes.Step  # the receiver's own step, or the call of its machine
    receiver: Agent


class Transfer(Struct):
    """Gives `turn` to `receiver`, through the steps that enclose it. The receiver sets `result` if it succeeds."""

    receiver: Agent
    turn: ConversationTurn
    targets: Sequence[HandoffTarget] | None  # None for the agent of another machine, which resolves its own
    result: ConversationTurn | None = None
