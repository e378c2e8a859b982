"""The nodes of a run's tree: steps, the iterations of loops, and recorded effects."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from engine.language.values import Json
from engine.ledger.records import ErrorRecord, LedgerRecord
from engine.runtime.address import parse_attempt_and_iteration
from engine.runtime.model import Message, ModelRequest, Usage
from engine.runtime.model_attempts import ModelAttempt

type TreeNode = StepNode | EffectNode


class EffectNode(Struct, frozen=True):
    """A recorded effect, with the request that a replay rebuilt for it. Secrets are redacted."""

    record: LedgerRecord
    step: str | None
    # From `codec.describe_request`. A model request also has `model`, and only the messages since the last response.
    request: dict[str, Json]
    model_request: ModelRequest | None = None  # with the complete history
    system_prompt: str | None = None  # as it was sent, with the instruction for the schema
    is_aborted: bool = False  # a cancelled model call; `record` is its `abort` record, converted to a failure

    @property
    def key(self) -> str:
        """Unique in the run. An aborted call shares its address with the call that a resume makes."""
        return f"{self.address} {self.record.seq}" if self.is_aborted else self.address

    @property
    def attempts(self) -> Sequence[ModelAttempt]:
        """The HTTP requests of a model call, if they were recorded."""
        return usage_record.attempts if (usage_record := self.record.usage_record) else ()

    @property
    def last_attempt(self) -> ModelAttempt | None:
        return attempts[-1] if (attempts := self.attempts) else None

    @property
    def address(self) -> str:
        return self.record.address

    @property
    def is_answered(self) -> bool:
        return self.record.outcome == "answered"

    @property
    def tool_name(self) -> str | None:
        return self.request.get("tool")

    @property
    def arguments(self) -> dict[str, Json]:
        """The arguments of a tool call that are not null."""
        return {name: value for name, value in self.request.get("with", {}).items() if value is not None}

    @property
    def question(self) -> str | None:
        return self.request.get("prompt")

    @property
    def new_messages(self) -> Sequence[Message]:
        """The messages of a model request since that model's last response."""
        messages: Sequence[Message] = self.request.get("messages", ())
        return messages

    @property
    def model_label(self) -> str | None:
        """The name of the requested model, preceded by the name of its fallback if that responded."""
        requested: str | None = self.request.get("model")
        origin = self.record.decode_message().origin if requested and self.is_answered else None
        return requested if origin in (None, requested) else f"{origin}, in place of {requested}"

    @property
    def error(self) -> ErrorRecord | None:
        return self.record.decode_error() if self.record.is_final and not self.is_answered else None

    @property
    def usage(self) -> Usage:
        return usage_record.usage if (usage_record := self.record.usage_record) else Usage()


class Iteration(Struct, frozen=True, gc=False):
    """A completed iteration of a `while` or `states` step."""

    number: int  # from 1, counted across all loops of the run
    child_count: int  # of its step, when the iteration ended
    changed_accumulators: Sequence[str]
    state: str | None  # the state that was visited


class StepNode(Struct):
    """One execution of a step. The root of a tree is a `StepNode` with the verb `machine`."""

    address: str
    step: str | None
    verb: str
    children: list[TreeNode] = field(default_factory=list)
    finished: bool = False
    output: Json = None  # truncated, because accumulators can grow in every iteration
    error: Json = None
    iterations: list[Iteration] = field(default_factory=list)
    handled_error: Json = None  # the error that its `on_error` caught
    is_cancelled: bool = False  # by a timeout, or by the failure of a concurrent branch
    is_queued: bool = False  # its branch has not started, because of a `concurrency` limit

    def locate_child(self, child: TreeNode) -> tuple[int | None, int | None]:
        """Return the attempt number and the iteration index that `child` belongs to, or None for either."""
        return parse_attempt_and_iteration(child.address, self.address)


def iter_steps(nodes: Sequence[TreeNode]) -> Iterator[StepNode]:
    """Yield the steps among `nodes` and their descendants, in order."""
    for node in nodes:
        if isinstance(node, StepNode):
            yield node
            yield from iter_steps(node.children)


def iter_effects(nodes: Sequence[TreeNode]) -> Iterator[EffectNode]:
    """Yield the effects among `nodes` and their descendants, in order."""
    for node in nodes:
        if isinstance(node, StepNode):
            yield from iter_effects(node.children)
        else:
            yield node
