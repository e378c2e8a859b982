"""The MCP connections of one run."""

import asyncio
from importlib import import_module
from pathlib import Path

from engine.language.errors import EngineError, format_install_hint
from engine.language.values import Json, to_json
from engine.runtime.mcp_types import McpServerConfig, McpToolSpec
from engine.runtime.tool import Arguments

# The SDK takes over a second to import, so it is loaded only when a server is needed.
lazy from engine.tools.mcp.connection import McpConnection


class McpConnectionPool:
    """Connects to each server on first use, reconnects if the connection has ended, and keeps it until `aclose`.

    Every failure is raised as an `EngineError` of kind `tool`.
    """

    def __init__(self) -> None:
        self._latest_connections: dict[tuple[str, Path], McpConnection] = {}
        self._open_connections: set[McpConnection] = set()

    async def list_tools(self, server: McpServerConfig, workspace: Path) -> list[McpToolSpec]:
        """Return the tools of `server`. A subprocess server runs in `workspace`."""
        connection = await self._get_connection(server, workspace)
        return await connection.list_tools()

    async def call_tool(self, server: McpServerConfig, workspace: Path, tool: str, arguments: Arguments) -> Json:
        """Call `tool` on `server`, and return its result as `{text, data}`."""
        connection = await self._get_connection(server, workspace)
        return await connection.call_tool(tool, arguments)

    async def aclose(self) -> None:
        """Close every connection and terminate every subprocess. Shutdown continues even if this call is cancelled."""
        for connection in self._open_connections:
            connection.request_stop()
        if self._open_connections:
            await asyncio.wait([connection.task for connection in self._open_connections])

    async def _get_connection(self, server: McpServerConfig, workspace: Path) -> McpConnection:
        if not self._latest_connections:
            await _import_sdk()
        key = (to_json(server), workspace)  # two machines may use the same name for different servers
        if key not in self._latest_connections or self._latest_connections[key].is_stopped:
            connection = McpConnection(server, workspace)
            self._latest_connections[key] = connection
            self._open_connections.add(connection)
            connection.task.add_done_callback(lambda _: self._open_connections.discard(connection))
        return self._latest_connections[key]


async def _import_sdk() -> None:
    """Import the SDK in a thread, because resolving the lazy import would block the event loop."""
    try:
        await asyncio.to_thread(import_module, "engine.tools.mcp.connection")
    except ImportError as error:
        hint = format_install_hint("mcp")
        raise EngineError("tool", f"MCP tools need version 2 of the MCP SDK ({error}); {hint}") from None
