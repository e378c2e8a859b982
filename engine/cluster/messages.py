"""The messages that the runner, the workflow and its activities exchange.

They are stored in Temporal's history, so every `name=` and `tag=` is part of a stored format.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from msgspec import UNSET, Struct, UnsetType, field

from engine.cluster.payloads import MAX_PAYLOAD_BYTES
from engine.cluster.signal_buffer import SignalBuffer
from engine.execution.result import Result
from engine.language.diagnostics import Position
from engine.language.errors import EngineError, RunStoppedError, UsageError
from engine.language.nodes import Capability, SandboxGrant
from engine.language.values import Json
from engine.ledger.records import ErrorRecord, LedgerRecord, RunConfig, RunEndRecord, compute_digest, encode_json
from engine.runtime.call_origin import CallOrigin
from engine.runtime.mcp_tool import McpToolCaller
from engine.runtime.mcp_types import McpServerConfig
from engine.runtime.model import ModelRequest, Usage
from engine.runtime.pauses import Reply
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import TokenizedValue
from engine.runtime.session_turn import RunKey, SessionTurn
from engine.runtime.tool import Arguments

WORKFLOW_TYPE = "engine"
RESUME_SIGNAL = "resume"
DELIVER_SIGNAL = "deliver"
EVENTS_QUERY = "news"
MACHINE_FILE_QUERY = "file"
SECRET_VARIABLES_QUERY = "masked"
PAGE_QUERY = "page"
EXECUTE_JOB_ACTIVITY = "perform"
FETCH_STATE_ACTIVITY = "carry"
YIELD_ACTIVITY = "breathe"

# Keys of a `PageRequest`. An offloaded job's key and a command's id are keys too.
STATE_KEY = "kept"
SNAPSHOT_KEY = "pins"

METADATA_MEMO = "run"  # holds a `RunMetadata`, so that listing runs needs no worker

# How long a run waits for a worker that died in a workflow task. A slower task is retried; see `instance_cache`.
WORKFLOW_TASK_TIMEOUT_SECONDS = 20
# A history replays only under the rules that wrote it. Increase this for a change to the commands that a workflow
# issues, and apply the change only to a `RunCommand` of the new version. Release 0.2.0 is version 1.
PROTOCOL_VERSION = 2


# Between the runner and the workflow


class MachineReference(Struct, frozen=True):
    """The path and hash of a machine. The runner never sends source text: a worker reads its own copy."""

    file: str
    digest: str

    @classmethod
    def from_program(cls, linked_program: LinkedProgram) -> Self:
        """Return a reference whose digest covers every source file of `linked_program`."""
        digest = compute_digest(encode_json(list(linked_program.source_texts.values())))
        return cls(str(linked_program.program.machine.path), digest.hex())


class RunCommand(Struct, frozen=True, omit_defaults=True):
    """A command to start or resume a run."""

    command_id: str = field(name="token")  # matches a `CommandResult` to its command
    options: dict[str, Any] = field(default_factory=dict)  # the `RunOptions` that go into a `RunConfig`
    emit_events: bool = field(default=False, name="watched")
    machine: MachineReference | None = None  # for a new run, or to resume on an edited machine
    # A new run's inputs, and the variables behind `env:` inputs.
    tokenized_inputs: TokenizedValue | None = field(default=None, name="given")
    default_model: str | None = None
    data_directory: str | None = field(default=None, name="home")
    replies: Sequence[Reply] = ()
    # The closed execution that holds the run's ledger.
    previous_execution_id: str | None = field(default=None, name="earlier")
    version: int = 1  # see `PROTOCOL_VERSION`
    trace_context: dict[str, str] = field(default_factory=dict)  # the W3C headers of the caller's span
    is_scheduled: bool = False  # the run uses the worker's current copy of `machine`, whatever its digest
    is_idle: bool = False  # the run is stopped, and the execution only waits for the next command
    state: WorkflowState | None = None  # in place of `previous_execution_id`
    source_run_id: str | None = None  # the done run that `state` belongs to, and that this run is an edited copy of
    previous_result: CommandResult | None = None  # for a client that follows the previous execution


class CommandResult(Struct, frozen=True, omit_defaults=True):
    """The result of a `RunCommand`: an `end_record`, or a `rejection` message if nothing was executed."""

    command_id: str = field(name="token")
    end_record: RunEndRecord | None = field(default=None, name="ending")
    usage: Usage = Usage()
    position: Position | None = None
    stops_run: bool = False
    rejection: str = field(default="", name="refusal")
    has_ledger: bool = field(default=True, name="begun")  # without a ledger, the run id can be reused
    # Set when an execution closes, so that nothing has to replay it, which a later release might not be able to do.
    state: WorkflowState | None = None
    final_events: EventPage | None = None

    def to_run_result(self, run_id: str, cluster_address: str) -> Result:
        """Return the `Result` of a done or paused run.

        Raises `UsageError` if the command was rejected, and the run's `EngineError` if it failed.
        """
        end_record = self.end_record
        if not end_record:
            raise UsageError(self.rejection)
        if not end_record.error:
            return Result(run_id, self.usage, end_record.output, end_record.requests)
        error_class = RunStoppedError if self.stops_run else EngineError
        error = error_class(**end_record.error, position=self.position)
        error.run_id = run_id
        error.cluster_address = cluster_address
        error.cause_addresses = list(end_record.cause_addresses)
        raise error


class SignalDelivery(Struct, frozen=True):
    """A signal for a `wait` step. Other Temporal clients can send one with only a `name`."""

    name: str
    payload: Json = field(default_factory=dict)
    signal_id: str | None = field(default=None, name="id")
    sent_at: float | None = None  # the workflow's own clock stands still while no worker is available
    command: RunCommand | None = None  # executed if the signal makes the run due


class SecretVariables(Struct, frozen=True):
    """The environment variables whose values must not reach Temporal."""

    secret_names: Sequence[str] = field(default=(), name="secrets")
    api_key_variables: Sequence[str] = field(default=(), name="keys")


class EventCursor(Struct, frozen=True):
    """The index of the next event to read from one execution."""

    execution_id: str = field(default="", name="execution")
    index: int = field(default=0, name="seen")


class EventPage(Struct, frozen=True, omit_defaults=True):
    """The result of the events query."""

    cursor: EventCursor
    events: list[Json]
    active_command_id: str | None = field(name="working_on")  # None while the run is paused, and after it has ended
    is_finished: bool = field(name="settled")  # the queried command has a result, and no events remain
    has_more: bool = False  # the page is full


class PageRequest(Struct, frozen=True):
    """A request for up to `MAX_PAYLOAD_BYTES` of the value that a workflow holds under `key`."""

    key: str
    offset: int = 0
    execution_id: str | None = field(default=None, name="execution")


async def read_all_pages(read_page: Callable[[int], Awaitable[bytes]]) -> bytes:
    """Call `read_page` with increasing offsets until it returns a partial page, and return the joined pages."""
    content = bytearray()
    while True:
        page = await read_page(len(content))
        content += page
        if len(page) < MAX_PAYLOAD_BYTES:
            return bytes(content)


# Between the workflow and its activities


class WorkflowState(Struct):
    """The state of a run that one execution passes to the next."""

    # Set if this execution was stopped before it had fetched the state from that one.
    previous_execution_id: str | None = field(default=None, name="earlier")
    records: list[LedgerRecord] = field(default_factory=list)
    snapshot: bytes = field(default=b"", name="pins")
    data_directory: str = field(default="", name="home")
    nonce: str = ""  # part of each secret's placeholder
    signals: SignalBuffer | UnsetType = UNSET  # unset in version 1


class JobContext(Struct, frozen=True, omit_defaults=True):
    """The machine that a job belongs to, and the directories and variables that it needs."""

    file: str
    snapshot_hash: str = field(name="pins")
    workspace: str
    data_directory: str = field(name="home")
    secret_names: list[str] = field(name="secrets")
    api_key_variables: list[str] = field(name="keys")  # their values are redacted too
    nonce: str
    session: str | None = None
    has_scoped_memories: bool = False  # absent from the jobs of release 0.2.0


class Job(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    """The base class of the inputs of the job activity."""


class PrepareJob(Job, frozen=True, tag="Prepare"):
    """Validates a command against the worker's files and environment, before any step is executed."""

    machine: MachineReference | None
    previous_config: RunConfig | None = field(name="earlier")
    options: dict[str, Any]
    default_model: str | None
    input_secret_names: list[str] = field(name="secrets")  # the secrets that were tokenized in the inputs
    snapshot: bytes | None = None  # of `previous_config`; a local activity cannot query its workflow for it
    nonce: str | None = None
    scheduled_time: float | None = None  # the Unix time for which a Temporal schedule started the run
    data_directory: str | None = None


class PrepareResult(Struct, frozen=True):
    """The result of a `PrepareJob`."""

    config: RunConfig = field(name="setup")
    snapshot: str | None = field(name="pins")  # None if the run keeps its current snapshot
    nonce: str


class CallModelJob(Job, frozen=True, tag="Ask"):
    """Sends one request to a model."""

    context: JobContext = field(name="place")
    request: ModelRequest
    cache_sample: tuple[int, int] | None = None  # set if the run uses the response cache


class CallToolJob(Job, frozen=True, tag="Call"):
    """Checks a tool call against the permissions and, unless `authorize_only` is set, executes it."""

    context: JobContext = field(name="place")
    machine_file: str = field(name="machine")  # the file that contains `reference`
    reference: str
    name: str
    arguments: Arguments
    rules: dict[Capability, list[Json]]
    allowed: list[Capability]
    mcp_caller: McpToolCaller | None = field(default=None, name="remote")
    authorize_only: bool = field(default=False, name="guard_only")
    origin: CallOrigin | None = None
    sandbox_grants: tuple[SandboxGrant, ...] = ()


class ListToolsJob(Job, frozen=True, tag="Browse"):
    """Lists the tools of an MCP server."""

    context: JobContext = field(name="place")
    server: McpServerConfig


class SavedTurn(Struct, frozen=True):
    """What one run added to one conversation of a session."""

    run_id: str
    conversation: str
    turn: SessionTurn  # a delta
    started: float | None = None  # the Unix time at which the run started; None before protocol version 2

    @property
    def run_key(self) -> RunKey | None:
        return None if self.started is None else (self.started, self.run_id)


class SessionJob(Job, frozen=True, tag="Session"):
    """Appends `turn` to `session` or, without a `turn`, returns all its turns."""

    session: str
    data_directory: str
    turn: SavedTurn | None = None


class FetchStateJob(Job, frozen=True, tag="FetchState"):
    """Returns the `WorkflowState` of an execution that was stopped before it could pass its state on."""

    execution_id: str
    data_directory: str


class OffloadedJob(Job, frozen=True, tag="Parked"):
    """The key of a job that is too large for the history. The worker fetches the job from the workflow by query."""

    key: str


type InlineJob = PrepareJob | CallModelJob | CallToolJob | ListToolsJob | SessionJob | FetchStateJob


class JobResult(Struct, frozen=True, omit_defaults=True):
    """The value that a job returned, or the error that it raised."""

    value: Json = None
    error: ErrorRecord | None = field(default=None, name="fault")
