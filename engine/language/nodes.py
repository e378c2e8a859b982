"""The syntax tree of a machine: one frozen node class per verb, each with its source position."""

import re
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from engine.language.diagnostics import Position
from engine.language.errors import ERROR_KINDS, ErrorKind
from engine.language.expressions import Expression, ObjectValue, Value
from engine.language.fields import Fields
from engine.language.schedule import Schedule
from engine.language.values import Json

# Not `type` statements: `get_args` of such an alias is empty.
Capability = Literal["read", "write", "shell", "http", "mcp"]
ExampleSelection = Literal["nearest", "first"]
ToolProtocol = Literal["native", "json", "text"]
UnknownFieldsPolicy = Literal["reject", "ignore"]

DEFAULT_MAX_HANDOFFS = 5

SIGNAL_NAME_PATTERN = re.compile(r"\w[\w.:-]{0,199}")
SIGNAL_NAME_HINT = "use up to 200 letters, digits and _.:-"

type PermissionRule = Literal["allow", "ask", "deny", "sandbox"] | tuple[str, ...]  # only `shell` takes `sandbox`


class SandboxGrant(Struct, frozen=True):
    """`permissions.sandbox`: what a sandboxed command may access beyond the rules for `read` and `write`."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    network: bool = False


class Located[T](Struct, frozen=True):
    """A value and its source position."""

    value: T
    position: Position


class Budget(Struct, frozen=True):
    """A `budget` key. None means no limit; `time` is in seconds."""

    model_calls: int | None = None
    tokens: int | None = None
    cost: float | None = None
    time: float | None = None
    steps: int | None = None


ReasoningEffort = Literal["none", "low", "medium", "high", "max"]


class ModelPrice(Struct, frozen=True, omit_defaults=True):
    """A `price` key, in US dollars per million tokens. `cached_input` defaults to `input`."""

    input: float
    output: float
    cached_input: float | None = None


class ModelSpec(Struct, frozen=True, omit_defaults=True):
    """A `model` key. `name` is `provider:name` or an alias; without it, the other fields override the default."""

    name: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    api: Literal["chat", "responses"] | None = None
    fallback: tuple[ModelSpec, ...] = ()
    context_limit: int | None = None
    extra: dict[str, Json] | None = None
    headers: dict[str, str] | None = None  # a value may contain `{{ secrets.NAME }}`
    reasoning: ReasoningEffort | None = None
    price: ModelPrice | None = None
    attempts: int | None = None
    timeout: float | None = None  # in seconds, for all attempts together
    idle_timeout: float | None = None


class RetrySpec(Struct, frozen=True):
    """A `retry` key. `delay` is in seconds, and is multiplied by `backoff` after each attempt."""

    attempts: int
    delay: float = 0
    backoff: float = 1


class Postcondition(Struct, frozen=True):
    """One item of `ensure`."""

    condition: Expression
    message: Value | None
    items: Expression | None = None  # if set, `condition` must be true for each of these, bound to `item`


class Step(Struct, frozen=True, kw_only=True):
    """The base class of steps, with the keys that every verb accepts."""

    verb: ClassVar[str]  # the YAML key, which events also carry

    position: Position
    # Its segment of an effect address, unique in the file: the id, or else the path from the nearest flow or step
    # with an id, so that unrelated edits do not change it. It contains no `/`.
    key: str
    id: str | None = None
    description: str | None = None
    condition: Expression | None = None
    let: ObjectValue | None = None
    on_error: Body | Literal["continue"] | None = None
    catch: tuple[ErrorKind, ...] = ERROR_KINDS  # what `on_error` applies to
    budget: Budget | None = None
    retry: RetrySpec | None = None
    timeout: float | None = None
    ensure: tuple[Postcondition, ...] = ()

    @property
    def values(self) -> list[Value]:
        """The values and expressions in the subclass's fields, in field order."""
        return [value for value in astuple(self)[len(Step.__struct_fields__) :] if isinstance(value, Value)]

    @property
    def bodies(self) -> tuple[Body, ...]:
        """The bodies in the subclass's fields, which excludes `on_error`."""
        return ()


type Body = tuple[Step, ...]


class BlockStep(Step, frozen=True, kw_only=True):
    """The base class of steps that have exactly one body."""

    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


class ApprovalSpec(Struct, frozen=True):
    """An `approve` key that is not false. `timeout` is in seconds of wall-clock time."""

    timeout: float | None = None
    condition: Expression | None = None  # over `arguments` and the step's variables
    editable: tuple[Located[str], ...] = ()


class ToolUse(Struct, frozen=True):
    """A tool reference and its options, from a `call` step or an entry of `tools`."""

    reference: Located[str]
    arguments: Value | None = None
    approve: ApprovalSpec | None = None
    idempotent: bool | None = None
    name: str | None = None  # its key in a `tools` mapping


class Handoff(Struct, frozen=True):
    """One entry of `handoffs`: the id of a step, or the name of the machine that `call` calls."""

    name: str
    position: Position
    call: CallStep | None = None


class ExampleFile(Struct, frozen=True):
    """The data file of `examples`. `position` is that of its path in the machine."""

    path: Path
    position: Position
    rows: dict[int, dict[str, Json]]  # by line number; a table's cells are text, and its blank cells are omitted
    delimiter: str | None  # None for JSON Lines


class ExampleSpec(Struct, frozen=True, kw_only=True):
    """The `examples` of an `ask` step."""

    position: Position
    data: ExampleFile
    input_column: str
    output_column: str | None = None
    count: int = 4
    selection: ExampleSelection = "nearest"


class AskStep(Step, frozen=True, kw_only=True):
    """Sends a prompt to a model. With `tools`, it runs an agent loop."""

    verb = "ask"

    prompt: Value
    system: Value | None = None
    model: Located[ModelSpec] | None = None
    returns: Fields | None = None
    tools: tuple[ToolUse, ...] = ()
    max_turns: int = 20
    protocol: ToolProtocol | None = None
    conversation: Located[str] | None = None
    attach: Value | None = None  # a path, or a list of them
    examples: ExampleSpec | None = None
    inbox: str | None = None  # the name of a signal
    keep_cancelled: bool = False
    handoffs: tuple[Handoff, ...] = ()
    max_handoffs: int = DEFAULT_MAX_HANDOFFS
    # Only in the first agent of a group: the other steps that hand-offs reach. They are not in the enclosing body.
    targets: Body = ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        return tuple((target,) for target in self.targets)

    @property
    def is_agent(self) -> bool:
        """Whether the step can take more than one turn before it answers."""
        return bool(self.tools or self.handoffs or self.inbox)

    @property
    def conversation_name(self) -> str | None:
        return self.conversation.value if self.conversation else None

    def find_target(self, handoff: Handoff) -> Step | None:
        """Return the step of this agent's group that `handoff` leads to, or None if it names an invalid step."""
        return handoff.call or next((step for step in (self, *self.targets) if step.id == handoff.name), None)


class AskPersonStep(Step, frozen=True, kw_only=True):
    """Prompts the user."""

    verb = "ask_person"

    prompt: Value
    returns: Fields | None = None


class WaitStep(Step, frozen=True, kw_only=True):
    """Waits for exactly one of: `duration` to elapse, the time `until`, or the next signal called `signal`."""

    verb = "wait"

    duration: Value | None = None
    until: Value | None = None
    signal: str | None = None
    returns: Fields | None = None


class CallStep(Step, frozen=True, kw_only=True):
    """Calls a tool or another machine."""

    verb = "call"

    tool: ToolUse


class ComputeStep(Step, frozen=True, kw_only=True):
    """Evaluates a value."""

    verb = "compute"

    value: Value


class MatchArm(Struct, frozen=True):
    """One entry of `when`."""

    value: Json
    position: Position
    body: Body


class MatchStep(Step, frozen=True, kw_only=True):
    """Executes the arm whose value equals `subject`, or else `otherwise`."""

    verb = "match"

    subject: Expression
    arms: tuple[MatchArm, ...]
    otherwise: Body | None = None

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (*(arm.body for arm in self.arms), self.otherwise or ())


class WhileStep(BlockStep, frozen=True, kw_only=True):
    """Executes `body` while `test` is true."""

    verb = "while"

    test: Expression
    accumulate: ObjectValue | None = None
    max_iterations: int = 100


class ForEachStep(BlockStep, frozen=True, kw_only=True):
    """Executes `body` for each of `items`, bound to `name`."""

    verb = "for_each"

    items: Expression
    name: str = "item"
    index_name: str | None = None
    concurrency: int = 1


class ParallelStep(Step, frozen=True, kw_only=True):
    """Executes `branches` concurrently."""

    verb = "parallel"

    branches: Body  # each has an id

    @property
    def bodies(self) -> tuple[Body, ...]:
        return tuple((branch,) for branch in self.branches)


class Transition(Struct, frozen=True):
    """One entry of a state's `next`."""

    target: Located[str]
    condition: Expression | None = None


class State(Struct, frozen=True):
    """One entry of `states`. A state without transitions is final."""

    position: Position
    body: Body = ()
    transitions: tuple[Transition, ...] = ()


class StatesStep(Step, frozen=True, kw_only=True):
    """Executes a finite-state machine from the state `start`."""

    verb = "states"

    states: dict[str, State]
    start: str
    accumulate: ObjectValue | None = None
    max_iterations: int = 100

    @property
    def bodies(self) -> tuple[Body, ...]:
        return tuple(state.body for state in self.states.values())


class DoStep(BlockStep, frozen=True, kw_only=True):
    """Executes `body` once."""

    verb = "do"


class RunStep(Step, frozen=True, kw_only=True):
    """Executes a named flow."""

    verb = "run"

    flow: Located[str]


class ReturnStep(Step, frozen=True, kw_only=True):
    """Ends the machine with `value` as its result."""

    verb = "return"

    value: Value


class FailStep(Step, frozen=True, kw_only=True):
    """Raises an error of kind `failed`."""

    verb = "fail"

    message: Value


class InvalidStep(Step, frozen=True, kw_only=True):
    """A placeholder for a step that failed to parse, so that the rest of the file is still checked. It never runs."""

    verb = "invalid"


class TestCase(Struct, frozen=True, kw_only=True):
    """One test under `verifies`."""

    name: str
    position: Position
    inputs: tuple[dict[str, Json], ...] = ({},)
    files: dict[str, Located[str]] = field(default_factory=dict)
    stubs: dict[str, Located[Json]] = field(default_factory=dict)
    real_names: tuple[Located[str], ...] = ()
    deps: Located[str | dict[str, Json]] | None = None  # a reference, or the keyword arguments of the `deps` type
    expect: Located[Json] | None = None
    expect_positions: dict[str, Position] = field(default_factory=dict)  # of each field under `expect`
    expect_error: Located[dict[str, str]] | None = None
    assertions: tuple[Expression, ...] = ()


class EvalSpec(Struct, frozen=True, kw_only=True):
    """One item of `evals`."""

    name: str
    position: Position
    data: Located[Path]
    scores: dict[str, Expression | ToolUse]
    sheet_name: str | None = None
    encoding: str | None = None
    decimal_mark: str | None = None
    inputs: dict[str, Json] = field(default_factory=dict)  # for what a row omits
    assumptions: ObjectValue | None = None  # templates over `row`
    real_names: tuple[Located[str], ...] = ()


class MachineDefinition(Struct, frozen=True, kw_only=True):
    """The root node: one parsed machine file."""

    name: str
    path: Path
    position: Position
    steps: Body
    inputs: Fields
    description: str | None = None
    outputs: Fields | None = None
    unknown_fields: UnknownFieldsPolicy = "reject"  # in inputs and signal payloads
    schedule: Schedule | None = None
    model: Located[ModelSpec] | None = None
    models: dict[str, Located[ModelSpec]] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    permissions: dict[Capability, PermissionRule] = field(default_factory=dict)  # without defaults
    sandbox: SandboxGrant | None = None
    budget: Budget | None = None
    # Each server's `{command, args, env}` or `{url, headers}`, as templates over `input` and `secrets`.
    mcp: dict[str, ObjectValue] = field(default_factory=dict)
    flows: dict[str, Located[Body]] = field(default_factory=dict)
    cases: tuple[TestCase, ...] = ()
    evals: tuple[EvalSpec, ...] = ()
