"""A connection to one MCP server, and conversion of the SDK's types to the engine's."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from textwrap import shorten

import anyio
import pydantic
from mcp import Client, types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from engine.language import limits
from engine.language.diagnostics import suggest_name
from engine.language.errors import EngineError
from engine.language.validation import Schema, SchemaValidator, ValidationError
from engine.language.values import Json
from engine.runtime.mcp_types import McpServerConfig, McpToolSpec
from engine.runtime.tool import Arguments, OutcomeUnknownError
from engine.tools.mcp.results import convert_result
from engine.tools.mcp.transports import HttpTransport, SubprocessTransport

_LITERAL_KEYWORDS = ("const", "default", "enum", "examples")  # their values are data, not subschemas

for _logger_name in ("mcp", "client"):  # without a handler, Python prints the tracebacks that the SDK logs
    logging.getLogger(_logger_name).addHandler(logging.NullHandler())


class McpConnection:
    """A connection to `server`, which starts opening on construction. Failures are `EngineError`s of kind `tool`.

    The SDK requires one task to both open and close its client; `task` does so. Any task may send requests.
    """

    def __init__(self, server: McpServerConfig, workspace: Path) -> None:
        self._server_name = server.name
        self._transport = SubprocessTransport(server, workspace) if server.url is None else HttpTransport(server)
        self._client: Client | None = None
        self._failure_reason = "the connection was closed"
        self._startup_finished = asyncio.Event()  # set on success and on failure
        self._cancel_scope = anyio.CancelScope(deadline=anyio.current_time() + limits.MCP_START_SECONDS)
        self._tools: dict[str, types.Tool] | None = None
        self._schema_errors: dict[str, str | None] = {}  # by tool name
        self._tools_lock = asyncio.Lock()
        self.task = asyncio.create_task(self._run_client())

    @property
    def is_stopped(self) -> bool:
        return self._transport.is_closed or self._cancel_scope.cancel_called or self.task.done()

    def request_stop(self) -> None:
        """Start closing the connection. `task` completes once it is closed."""
        self._cancel_scope.cancel()

    async def list_tools(self) -> list[McpToolSpec]:
        """Return the server's tools, which are fetched once per connection."""
        tools = await self._load_tools()
        return [_to_tool_spec(tool, has_valid_schema=not self._schema_errors[name]) for name, tool in tools.items()]

    async def call_tool(self, name: str, arguments: Arguments) -> Json:
        """Call the tool `name`, and return its converted result. Progress resets the idle timeout."""
        tools = await self._load_tools()
        if name not in tools:
            raise self._make_error(f"has no tool `{name}`: {suggest_name(name, tools, 'tools')}")
        if schema_error := self._schema_errors[name]:
            raise self._make_error(f"gives `{name}` an invalid input schema: {schema_error}")
        async with self._guard_request(f"failed on `{name}`", limits.MCP_IDLE_SECONDS) as (client, timeout_scope):

            async def reset_timeout(progress: float, total: float | None, message: str | None) -> None:
                timeout_scope.deadline = anyio.current_time() + limits.MCP_IDLE_SECONDS

            arguments = _drop_default_nulls(tools[name], arguments)
            result = await client.call_tool(name, arguments, progress_callback=reset_timeout)
        output = convert_result(result)
        if result.is_error:
            raise self._make_error(f"failed on `{name}`: {output['text'] or 'it gave no reason'}", output)
        return output

    async def _run_client(self) -> None:
        try:
            async with self._transport.open_streams() as streams:
                with self._cancel_scope:
                    async with Client(streams, cache=None) as self._client:
                        self._cancel_scope.deadline = math.inf
                        self._startup_finished.set()
                        await anyio.sleep_forever()
                if anyio.current_time() >= self._cancel_scope.deadline:
                    self._failure_reason = f"it did not answer within {limits.MCP_START_SECONDS:g}s"
        except Exception as error:
            self._failure_reason = _describe_error(error)
        finally:
            self._startup_finished.set()

    async def _load_tools(self) -> dict[str, types.Tool]:
        await self._startup_finished.wait()
        if self._client is None:
            raise self._make_error(f"cannot be used: {self._transport.describe_failure(self._failure_reason)}")
        async with self._tools_lock:
            if self._tools is None:
                async with self._guard_request("did not list its tools", limits.MCP_START_SECONDS) as (client, _):
                    self._tools = {tool.name: tool async for tool in _iter_tools(client)}
                self._schema_errors = {
                    name: _find_schema_error(_get_input_schema(tool)) for name, tool in self._tools.items()
                }
            return self._tools

    @asynccontextmanager
    async def _guard_request(self, summary: str, timeout: float) -> AsyncIterator[tuple[Client, anyio.CancelScope]]:
        """Apply `timeout` to the block, and convert any exception in it to a `tool` error that has `summary`."""
        assert self._client
        try:
            with anyio.fail_after(timeout) as timeout_scope:
                yield self._client, timeout_scope
        except Exception as error:
            reason = f"it was silent for {timeout:g}s" if isinstance(error, TimeoutError) else _describe_error(error)
            if isinstance(error, SessionNotFoundError) or self.is_stopped:
                self.request_stop()
                await asyncio.wait([self.task])  # to collect a subprocess's exit code and standard error
            tool_error = self._make_error(f"{summary}: {self._transport.describe_failure(reason)}")
            raise tool_error if _is_rejection(error) else OutcomeUnknownError(tool_error.message) from None

    def _make_error(self, message: str, output: Json = None) -> EngineError:
        return EngineError("tool", f"the MCP server `{self._server_name}` {message}", output=output)


def _is_rejection(error: Exception) -> bool:
    """Return whether `error` is the server's own response, as opposed to a lost connection or a timeout."""
    if isinstance(error, SessionNotFoundError):
        return True
    return isinstance(error, MCPError) and error.code not in (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT)


async def _iter_tools(client: Client) -> AsyncIterator[types.Tool]:
    cursor = None
    for _ in range(limits.MCP_PAGES):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            yield tool
        if not (cursor := page.next_cursor):
            return
    raise ValueError(f"the list goes on past the limit of {limits.MCP_PAGES} pages")


def _to_tool_spec(tool: types.Tool, has_valid_schema: bool) -> McpToolSpec:
    """Replace an invalid schema, so that only calls of `tool` fail and the server's other tools stay usable."""
    hints = tool.annotations or types.ToolAnnotations()
    parameters = _get_input_schema(tool) if has_valid_schema else {"type": "object"}
    description = tool.description or tool.title or ""
    return McpToolSpec(tool.name, description, parameters, bool(hints.read_only_hint), bool(hints.idempotent_hint))


def _get_input_schema(tool: types.Tool) -> Schema:
    return {key: value for key, value in _upgrade_schema(tool.input_schema).items() if key != "$schema"}


def _upgrade_schema(node: Json) -> Json:
    """Convert the tuple keywords of JSON Schema draft 7, which most servers use, to those of draft 2020-12."""
    if isinstance(node, list):
        return [_upgrade_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    new_keys = {"items": "prefixItems", "additionalItems": "items"} if isinstance(node.get("items"), list) else {}
    return {
        new_keys.get(key, key): value if key in _LITERAL_KEYWORDS else _upgrade_schema(value)
        for key, value in node.items()
    }


def _find_schema_error(schema: Schema) -> str | None:
    try:
        SchemaValidator(schema).validate({})
    except ValidationError:
        pass
    except ValueError as error:
        return str(error).partition("\n")[0]
    return None


def _drop_default_nulls(tool: types.Tool, arguments: Arguments) -> Arguments:
    """Omit null optional arguments whose default is null, because servers declare that default and then reject it."""
    validator = SchemaValidator(tool.input_schema)
    omittable_names = {
        name
        for name, schema in validator.properties.items()
        if type(schema) is dict and schema.get("default", 0) is None
    }
    omittable_names -= set(validator.required)
    return {name: value for name, value in arguments.items() if value is not None or name not in omittable_names}


def _describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, pydantic.ValidationError):
        first_error = error.errors()[0]
        return f"its answer is not valid MCP, at `{'.'.join(map(str, first_error['loc']))}`: {first_error['msg']}"
    if str(error).startswith("HTTP request failed") and error.__cause__:
        return f"the request failed: {_describe_error(error.__cause__)}"
    return shorten(str(error).partition("\n")[0], 1000) or type(error).__name__
