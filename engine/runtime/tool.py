"""The interface between the runtime and tools."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec import Struct, field

from engine.language.errors import EngineError
from engine.language.nodes import Capability
from engine.language.validation import SchemaValidator
from engine.language.values import Json
from engine.runtime.call_origin import CallOrigin
from engine.runtime.embeddings import Embedder
from engine.runtime.mcp_types import McpClient
from engine.runtime.memory_store import MemoryStore
from engine.runtime.permissions import Permissions
from engine.runtime.redaction.redactor import Redactor

type Arguments = dict[str, Json]

_METADATA_ATTRIBUTE = "tool_metadata"


class UnconfirmedCallError(EngineError):
    """A call failed, but may have taken effect. Unless it is idempotent, only a user's approval repeats it."""

    def __init__(self, message: str) -> None:
        super().__init__("tool", message)


class InvalidToolResultError(UnconfirmedCallError):
    """A tool ran but returned an invalid result."""


class OutcomeUnknownError(UnconfirmedCallError):
    """Raised by a tool that cannot tell whether it took effect. A non-idempotent call then pauses the run."""


class ToolContext(Struct, frozen=True):
    """The environment of a tool call. All paths are absolute, with symlinks resolved."""

    workspace: Path
    data_directory: Path  # of the run store
    source_files: frozenset[Path]  # the files that the running machine was loaded from
    permissions: Permissions
    mcp_client: McpClient | None = None
    memory_store: MemoryStore = field(default_factory=MemoryStore)
    redactor: Redactor = field(default_factory=lambda: Redactor({}))  # for text that a tool stores or sends itself
    # Emits complete lines as a `ToolProgress` event, from any thread. None if the run has no listener.
    report_progress: Callable[[str], None] | None = None
    origin: CallOrigin | None = None  # set only for a tool that takes an `engine.Context`
    deps: object = None
    embedder: Embedder | None = None  # only for a tool that `uses_embeddings`, and never under `verifies`


class ToolMetadata(Struct, frozen=True):
    """What the runtime knows about a tool's behaviour. The defaults are the conservative choices."""

    capability: Capability | None = None
    # Raises a `permission` error for a call that the rules reject. It runs before the approval prompt and has no side
    # effects. The tool checks again when it executes, because an approval can take days.
    guard: Callable[[ToolContext, Arguments], object] | None = None
    # Raises the `tool` error that an output implies, such as a non-zero exit code, so that stubbed outputs fail too.
    validate_output: Callable[[Arguments, Json], object] | None = None
    read_only: bool = False  # has no side effects, so it can run concurrently and be repeated
    idempotent: Callable[[Arguments], bool] | bool = False  # safe to repeat
    cancellable: bool = True  # false if it keeps running after a timeout, as a thread does
    hermetic: bool = False  # accesses only the workspace or the store, so tests execute it without a stub
    binary_output: bool = False  # redaction would corrupt its output, so a secret in it is an error
    author_only_inputs: tuple[str, ...] = ()  # never offered to a model
    uses_embeddings: bool = False
    delay_parameter: str | None = None  # for a timer tool, the input that holds the delay in seconds
    deps_type: object = None  # `T` if it takes an `engine.Context[T]`; `Any` if it was loaded without its code
    # Returns the capabilities that a call needs in addition to `capability`.
    list_extra_capabilities: Callable[[Arguments], list[Capability]] | None = None
    # Returns why this host cannot confine a call that passed `guard`, which then needs approval under any rule.
    get_approval_reason: Callable[[ToolContext, Arguments], str | None] | None = None

    def list_capabilities(self, arguments: Arguments) -> list[Capability]:
        """Return every capability that a call with `arguments` needs."""
        extra = self.list_extra_capabilities(arguments) if self.list_extra_capabilities else []
        return [self.capability, *extra] if self.capability else extra


class Tool(Struct, frozen=True):
    """A callable tool with its schemas and metadata."""

    name: str
    description: str
    inputs: SchemaValidator
    outputs: SchemaValidator | None  # None if the tool declares no output schema
    call: Callable[[ToolContext, Arguments], Awaitable[Json]]
    metadata: ToolMetadata = ToolMetadata()


def define_standard_tool[F: Callable[..., object]](metadata: ToolMetadata) -> Callable[[F], F]:
    """Return a decorator that attaches `metadata` to the function of a standard tool.

    The function takes a `ToolContext`, then the tool's inputs as keyword arguments.
    """

    def attach_metadata(function: F) -> F:
        setattr(function, _METADATA_ATTRIBUTE, metadata)
        return function

    return attach_metadata


def get_standard_tool_metadata(function: object) -> ToolMetadata | None:
    """Return the metadata that `define_standard_tool` attached to `function`, if any."""
    metadata = getattr(function, _METADATA_ATTRIBUTE, None)
    return metadata if isinstance(metadata, ToolMetadata) else None
