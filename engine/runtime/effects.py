"""Effects and their handlers. The interpreter is pure: it requests all external input from an `EffectHandler`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from engine.language.diagnostics import Position
from engine.language.errors import EngineError, ErrorKind, RunStoppedError
from engine.language.validation import Schema, SchemaValidator
from engine.language.values import Json
from engine.runtime.agent.tool_protocols import NativeProtocol
from engine.runtime.budget import BudgetTracker
from engine.runtime.call_origin import CallOrigin
from engine.runtime.mcp_types import McpServerConfig, McpToolSpec
from engine.runtime.model import Done, Message, ModelRequest
from engine.runtime.permissions import Permissions
from engine.runtime.program import VALIDATOR_PREFIX, Program
from engine.runtime.session_turn import SessionTurn
from engine.runtime.signals import Signal
from engine.runtime.tool import Arguments, Tool

type AsyncOperation = Callable[[], Awaitable[Json]]
type BranchRunner = Callable[[int], Awaitable[Any]]  # takes the branch's index


class EffectLocation(Struct, frozen=True):
    """Where in a run an effect occurs."""

    address: str  # unique in the run; see `engine.runtime.address`
    step_prefix: str  # inside a called machine, the label of the calling step: `outer.`
    step: str | None  # `step_prefix` followed by the step's id
    position: Position
    budget_tracker: BudgetTracker

    def with_suffix(self, suffix: str) -> EffectLocation:
        """Return a copy with `suffix` appended to the address."""
        return EffectLocation(self.address + suffix, self.step_prefix, self.step, self.position, self.budget_tracker)


class Effect[ResultT](Struct, frozen=True):
    """A request to a handler, which returns a `ResultT` or raises an `EngineError`."""

    location: EffectLocation


class ToolInvocation(Struct, frozen=True):
    """One call of a tool or a machine, with validated arguments."""

    name: str
    reference: str
    callee: Tool | Program
    arguments: Arguments
    permissions: Permissions
    inside_ask: bool = False  # if true, the step's id names the `ask`, not this call

    @property
    def is_validation(self) -> bool:
        """Whether this runs the validators of a class that declares fields, and is not a call in the machine."""
        return self.reference.startswith(VALIDATOR_PREFIX) and self.reference.count(":") > 1


class CallModel(Effect[Done], frozen=True):
    """Sends a request to a model."""

    request: ModelRequest
    protocol: NativeProtocol  # how the response will be parsed, for a handler that synthesizes one


class PromptUser(Effect[Json], frozen=True):
    """Prompts the user for an object that matches `returns`, or for `{text}`."""

    prompt: str
    returns: SchemaValidator | None
    deadline: float | None = None  # the Unix time from which the result is a `timeout` error


class AuthorizeCall(Effect[bool | str], frozen=True):
    """Checks a call against the permissions. The result is whether it needs approval; a rejection is an error.

    If the host cannot sandbox the call, the result is that reason for an approval.
    """

    invocation: ToolInvocation
    edited_names: tuple[str, ...] = ()  # of the arguments that a user supplied at the call's approval


class RequestApproval(Effect[bool | Arguments], frozen=True):
    """Prompts the user to approve a call. The result is the decision, or the edits that it is approved with."""

    invocation: ToolInvocation
    approval_required: bool  # by `approve: true`, which no permission overrides
    deadline: float | None = None  # the Unix time from which the result is a `timeout` error
    edits_schema: Schema | None = None  # of the editable arguments
    rejection: str | None = None  # why the previous edits were rejected
    warning: str | None = None  # why the host cannot sandbox the call


class CallTool(Effect[Json], frozen=True):
    """Executes a tool."""

    invocation: ToolInvocation
    idempotent: bool  # whether the call is safe to repeat
    wake_time: float | None = None  # for a timer tool, the Unix time at which it returns
    origin: CallOrigin | None = None  # set only for a tool that takes an `engine.Context`


class CheckRepeat(Effect[bool], frozen=True):
    """Checks whether the effect at `address` is requested although an earlier attempt of its step already made it.

    It is if a user has approved that, or if the ledger has its record. Otherwise the result is false or, if the
    earlier attempt left no result to reuse, `doubt` is raised.
    """

    address: str
    doubt: InDoubtError | None = None
    has_reusable_result: bool = False  # whether a false result makes a tool call reuse an earlier attempt's output


class InDoubtError(RunStoppedError):
    """Only a user can decide whether non-idempotent `calls` took effect. A stored run pauses instead of failing."""

    def __init__(self, kind: ErrorKind, calls: Sequence[CallTool], reason: str) -> None:
        message = f"`{calls[0].invocation.name}` may have taken effect, and the run cannot pause to ask: {reason}"
        super().__init__(kind, message)
        self.calls = calls
        self.reason = reason


class ListTools(Effect[list[McpToolSpec]], frozen=True):
    """Lists the tools of an MCP server."""

    server: McpServerConfig


class GetConversationVersion(Effect[int], frozen=True):
    """Gets the latest version of a conversation in the session, or 0."""

    name: str


class ReadConversation(Effect[list[Message]], frozen=True):
    """Reads one version of a conversation from the session."""

    name: str
    version: int


class SaveConversation(Effect[None], frozen=True):
    """Saves a run's turn of a conversation in the session."""

    name: str
    turn: SessionTurn


class SaveUnfinishedTurn(Effect[None], frozen=True):
    """Saves a turn that its run may yet replace. It is idempotent, and is not recorded."""

    name: str
    turn: SessionTurn
    only_if_saved: bool  # only to replace a turn that the run has saved before


class Sleep(Effect[None], frozen=True):
    """Waits before a retry, until the Unix time `deadline`, which is `seconds` after the attempt failed."""

    seconds: float
    deadline: float


class ReadClock(Effect[float], frozen=True):
    """Reads the Unix time."""


class WaitUntil(Effect[None], frozen=True):
    """Waits until the Unix time `deadline`. The run may pause meanwhile."""

    deadline: float


class ReceiveSignal(Effect[Signal], frozen=True):
    """Consumes the oldest signal called `name` whose payload matches `returns`. The run may pause until one arrives."""

    name: str
    returns: SchemaValidator | None
    ignore_unknown_fields: bool = False
    deadline: float | None = None  # the Unix time from which the result is a `timeout` error


class ReadInbox(Effect[Signal | None], frozen=True):
    """Consumes the oldest signal called `name`. The result is None if there is none."""

    name: str


class YieldControl(Effect[None], frozen=True):
    """Yields to the event loop, so that timeouts and Ctrl-C can interrupt a loop that has no other effect."""


class CheckDeadline(Effect[None], frozen=True):
    """Lets an overdue timeout expire. Its timer cannot fire while a tool or a pure step blocks the event loop."""


class EffectHandler(Protocol):
    """Everything that the interpreter needs from outside."""

    async def handle_effect[ResultT](self, effect: Effect[ResultT]) -> ResultT:
        """Return the result of `effect`, or raise an `EngineError`."""
        ...

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        """Return the outputs of `run_branch(0)` to `run_branch(branch_count - 1)`. A failure cancels the others."""
        ...

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        """Return the output of `operation`, or raise `timeout_error` if it takes longer than `seconds`."""
        ...

    async def call_machine(
        self, location: EffectLocation, invocation: ToolInvocation, operation: AsyncOperation
    ) -> Json:
        """Return the output of a called machine. A handler may supply it without running `operation`."""
        ...


class HandlerWrapper:
    """An `EffectHandler` that delegates to `inner`. Subclasses override the methods that they intercept."""

    def __init__(self, inner: EffectHandler) -> None:
        self.inner = inner

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        return await self.inner.handle_effect(effect)

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        return await self.inner.run_branches(location, run_branch, branch_count, concurrency)

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        return await self.inner.run_with_timeout(location, seconds, timeout_error, operation)

    async def call_machine(
        self, location: EffectLocation, invocation: ToolInvocation, operation: AsyncOperation
    ) -> Json:
        return await self.inner.call_machine(location, invocation, operation)
