"""Authorizing and executing tool calls in a live run."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from engine.language.errors import EngineError
from engine.language.nodes import Capability
from engine.language.validation import ValidationError
from engine.language.values import TOO_DEEP_MESSAGE, Json, is_too_deep
from engine.runtime.call_origin import CallOrigin
from engine.runtime.effects import AuthorizeCall, CallTool, ListTools, ToolInvocation
from engine.runtime.embeddings import Embedder, EmbeddingBackend
from engine.runtime.events import EventListener, ToolProgress
from engine.runtime.mcp_types import McpClient, McpToolSpec
from engine.runtime.memory_store import MemoryStore
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.redaction.tool_output import ToolCallMarker
from engine.runtime.tool import InvalidToolResultError, Tool, ToolContext
from engine.runtime.tool_progress import ToolProgressReporter


class ToolHandler:
    """Executes tools in `workspace`. Most other arguments are those of `ToolContext`.

    Without `use_embeddings` no tool gets an `Embedder`, and without `embedding_backend` it has only local models.
    """

    def __init__(
        self,
        workspace: Path,
        data_directory: Path,
        source_files: frozenset[Path],
        redactor: Redactor,
        mcp_client: McpClient | None = None,
        memory_store: MemoryStore | None = None,
        emit: EventListener | None = None,
        deps: object = None,
        embedding_backend: EmbeddingBackend | None = None,
        use_embeddings: bool = True,
    ) -> None:
        self._workspace = workspace
        self._data_directory = data_directory
        self._source_files = source_files
        self._redactor = redactor
        self._mcp_client = mcp_client
        self._memory_store = memory_store or MemoryStore()
        self._emit = emit
        self._deps = deps
        self._embedding_backend = embedding_backend
        self._use_embeddings = use_embeddings

    async def authorize_call(self, effect: AuthorizeCall) -> bool | str:
        """Return the result of `effect`. Raises a `permission` error if the rules reject it."""
        reject_edited_secrets(effect, self._redactor)
        invocation = effect.invocation
        tool = invocation.callee
        if not isinstance(tool, Tool) or not tool.metadata.capability:
            return False
        _check_not_denied(invocation, tool)
        if tool.metadata.guard:
            tool.metadata.guard(self._create_context(invocation), invocation.arguments)
        self._reject_placeholders(invocation)
        get_reason = tool.metadata.get_approval_reason
        reason = get_reason(self._create_context(invocation), invocation.arguments) if get_reason else None
        return reason or needs_approval(invocation)

    async def call_tool(self, effect: CallTool) -> Json:
        """Call the tool and return its validated, redacted output.

        Raises the tool's own error, or `InvalidToolResultError` for an output that fails validation.
        """
        invocation = effect.invocation
        tool = invocation.callee
        assert isinstance(tool, Tool)
        if tool.metadata.capability:  # checked again: the machine may have been edited since the authorization
            _check_not_denied(invocation, tool)
        if self._redactor.secrets and not invocation.is_validation:
            self._reject_placeholders(invocation)
        reporter = self._create_progress_reporter(effect, self._emit) if self._emit else None
        context = self._create_context(invocation, reporter.report_progress if reporter else None, effect.origin)
        if tool.metadata.uses_embeddings and self._use_embeddings:
            context = replace(context, embedder=Embedder(self._embedding_backend, self._redactor, effect.location))
        try:
            with ToolCallMarker(self._redactor):
                output = await tool.call(context, invocation.arguments)
        finally:
            if reporter:
                reporter.close()
        if is_too_deep(output):
            raise InvalidToolResultError(f"`{invocation.name}` returned a value that is {TOO_DEEP_MESSAGE}")
        try:
            output = tool.outputs.validate(output) if tool.outputs else output
        except ValidationError as error:
            message = f"`{invocation.name}` returned something other than it declares: {error}"
            raise InvalidToolResultError(message) from None
        redacted = self._redactor.redact_tool_output(output)
        if tool.metadata.binary_output and redacted != output:
            name = self._redactor.find_placeholder(redacted)
            raise EngineError("tool", f"the file contains the secret {name}, which cannot be redacted from binary data")
        return redacted

    async def list_tools(self, effect: ListTools) -> list[McpToolSpec]:
        """Return the redacted tool list of the effect's MCP server. Raises a `tool` error on failure."""
        assert self._mcp_client
        return self._redactor.redact(await self._mcp_client.list_tools(effect.server, self._workspace))

    def _reject_placeholders(self, invocation: ToolInvocation) -> None:
        """Raise a `tool` error for redacted text in an argument, which the tool would write or send as data.

        The secret is not restored, because a model or a document could then choose where it is sent.
        """
        for parameter, value in invocation.arguments.items():
            if name := self._redactor.find_placeholder(value):
                raise EngineError(
                    "tool",
                    f"`{invocation.name}` was not called: `{parameter}` contains [secret {name}], a placeholder for "
                    f"redacted text; pass `secrets.{name}` itself, or change the surrounding text with `edit_file`",
                )

    def _create_progress_reporter(self, effect: CallTool, emit: EventListener) -> ToolProgressReporter:
        def emit_text(text: str) -> None:
            emit(ToolProgress(effect.invocation.name, text, address=effect.location.address, step=effect.location.step))

        return ToolProgressReporter(emit_text, self._redactor)

    def _create_context(
        self,
        invocation: ToolInvocation,
        report_progress: Callable[[str], None] | None = None,
        origin: CallOrigin | None = None,
    ) -> ToolContext:
        return ToolContext(
            self._workspace,
            self._data_directory,
            self._source_files,
            invocation.permissions,
            self._mcp_client,
            self._memory_store,
            self._redactor,
            report_progress,
            origin,
            self._deps,
        )


def reject_edited_secrets(effect: AuthorizeCall, redactor: Redactor) -> None:
    """Raise a `permission` error if a user's edit contained a secret, which was redacted when the edit was recorded."""
    for parameter in effect.edited_names:
        if name := redactor.find_placeholder(effect.invocation.arguments.get(parameter)):
            message = f"`{parameter}` contains the secret {name}; only the machine can pass it, as `secrets.{name}`"
            raise EngineError("permission", message)


def _check_not_denied(invocation: ToolInvocation, tool: Tool) -> None:
    for capability in tool.metadata.list_capabilities(invocation.arguments):
        invocation.permissions.check_not_denied(capability)


def list_unapproved_capabilities(invocation: ToolInvocation) -> list[Capability]:
    """Return the capabilities for which a user must approve `invocation`. Read-only MCP tools are exempt."""
    tool = invocation.callee
    if not isinstance(tool, Tool) or (tool.metadata.capability == "mcp" and tool.metadata.read_only):
        return []
    return list(filter(invocation.permissions.requires_approval, tool.metadata.list_capabilities(invocation.arguments)))


def needs_approval(invocation: ToolInvocation) -> bool:
    """Return whether the permissions require a user to approve `invocation`."""
    return bool(list_unapproved_capabilities(invocation))
