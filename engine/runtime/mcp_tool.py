"""Wrapping a tool of an MCP server as a `Tool`."""

from fnmatch import fnmatchcase
from functools import partial

from msgspec import Struct, field

from engine.language.diagnostics import format_names
from engine.language.errors import EngineError
from engine.language.validation import SchemaValidator
from engine.language.values import Json
from engine.runtime.mcp_types import MCP_OUTPUT_VALIDATOR, McpServerConfig, McpToolSpec
from engine.runtime.tool import Arguments, Tool, ToolContext, ToolMetadata


class McpToolCaller(Struct, frozen=True):
    """The `call` of an MCP tool. It is serializable, so that a cluster worker can execute it."""

    server: McpServerConfig
    spec: McpToolSpec = field(name="listed")

    async def __call__(self, context: ToolContext, arguments: Arguments) -> Json:
        assert context.mcp_client
        return await context.mcp_client.call_tool(self.server, context.workspace, self.spec.name, arguments)


def create_mcp_tool(server: McpServerConfig, spec: McpToolSpec) -> Tool:
    """Return the `Tool` that calls `spec` on `server`, subject to the `mcp` permission rules."""
    metadata = ToolMetadata(
        capability="mcp",
        guard=partial(_check_allowlists, server.name, spec.name),
        read_only=spec.read_only,
        idempotent=spec.idempotent,
    )
    call = McpToolCaller(server, spec)
    return Tool(spec.name, spec.description, SchemaValidator(spec.parameters), MCP_OUTPUT_VALIDATOR, call, metadata)


def _check_allowlists(server: str, tool: str, context: ToolContext, _: Arguments) -> None:
    for allowlist in context.permissions.get_allowlists("mcp"):
        if not any(entry == server or fnmatchcase(f"{server}/{tool}", entry) for entry in allowlist):
            allowed = format_names(allowlist) or "nothing"
            raise EngineError("permission", f"`{server}/{tool}` is not in the `mcp` list, which allows {allowed}")
