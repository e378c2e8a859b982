"""An MCP server on the official SDK. With `--http` it prints its port and serves there."""

import asyncio
import os
import socket
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop")
barrier = asyncio.Barrier(2)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def price(item: str, count: int = 1) -> dict[str, int]:
    """What an item costs."""
    if item != "tea":
        raise ToolError(f"no {item} here")
    return {"total": 3 * count}


@server.tool(structured_output=False)
def order(item: str):
    return [f"ordered {item}", Image(data=b"receipt", format="png")]


@server.tool()
async def wait_for_peer() -> int:
    """Return the process ID once two calls are in progress."""
    await barrier.wait()
    return os.getpid()


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers[name]


@server.tool(structured_output=False)
def filler(size: int) -> str:
    return "x" * size


if "--http" in sys.argv:
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
else:
    server.run()
