"""An MCP server whose tools are machines."""

import asyncio
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from shlex import quote
from typing import Any, TextIO

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from engine.execution.local_runner import LocalRunner
from engine.execution.options import add_event_listener, get_data_directory, resolve_run_id
from engine.execution.result import Result
from engine.execution.runner import Inputs
from engine.language.diagnostics import suggest_name
from engine.language.errors import EngineError
from engine.language.times import format_deadline
from engine.language.values import Json, format_preview, to_text
from engine.language.version import VERSION
from engine.runtime.events import Event, RunStarted, StepStarted
from engine.runtime.pauses import Request
from engine.serve.catalog import ServedMachine
from engine.serve.event_broadcaster import RunEventListener
from engine.tools.thread_pool import run_in_thread

_PROGRESS_INTERVAL_SECONDS = 1.0
_MAX_LISTED_REQUESTS = 20
_MAX_ARGUMENTS_LENGTH = 2000


class McpToolServer:
    """Exposes each machine in `catalog` as a tool. `listener` receives the events of every run."""

    def __init__(self, catalog: Mapping[str, ServedMachine], listener: RunEventListener | None) -> None:
        self._catalog = catalog
        self._listener = listener
        self._runner = LocalRunner()

    async def serve_stdio(self, input_stream: TextIO, output_stream: TextIO) -> None:
        """Serve one client until it closes `input_stream`."""
        server = Server("engine", version=VERSION, on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        async with stdio_server(_InterruptibleFile(input_stream), anyio.wrap_file(output_stream)) as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe_tool(served) for served in self._catalog.values()])

    async def _call_tool(
        self, context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if not (served := self._catalog.get(call.name)):
            hint = suggest_name(call.name, self._catalog, "tools")
            raise MCPError(types.INVALID_PARAMS, f"there is no tool {format_preview(call.name)}: {hint}")
        try:
            result = await self._execute_run(served, call.arguments, context)
        except EngineError as error:
            text = f"Run {error.run_id} failed: {error}" if error.run_id else f"Nothing ran: {error}"
            return _create_tool_result(text, "failed", error.run_id)
        if result.requests:
            text = _format_pause(result, get_data_directory(served.options))
            return _create_tool_result(text, "paused", result.run_id)
        return _create_tool_result(to_text(result.output), "done", result.run_id, result.output)

    async def _execute_run(self, served: ServedMachine, inputs: Inputs, context: ServerRequestContext[Any]) -> Result:
        """Execute a run, and report its progress so that the client does not time out."""
        run_id = resolve_run_id(served.options)
        progress_message = served.name

        def handle_event(event: Event) -> None:
            nonlocal progress_message
            if self._listener:
                self._listener(event, run_id)
            if isinstance(event, RunStarted | StepStarted):
                progress_message = f"run {run_id}, step {event.step}" if event.step else f"run {run_id}"

        options = add_event_listener({**served.options, "run_id": run_id}, handle_event)
        # A separate task, because the SDK repeats a cancellation at every `await`, which would abort the run's cleanup.
        task = asyncio.create_task(self._runner.start(served.machine.linked_program, inputs, options))
        try:
            for progress in count(1):
                await asyncio.wait([task], timeout=_PROGRESS_INTERVAL_SECONDS)
                if task.done():
                    break
                await context.session.report_progress(progress, message=progress_message)
            return task.result()
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])


class _InterruptibleFile(anyio.AsyncFile[str]):
    async def readline(self) -> str:
        # A read that blocks in anyio's own thread would prevent a signal from ending the process.
        line: str = await run_in_thread(self.wrapped.readline)
        return line


def _describe_tool(served: ServedMachine) -> types.Tool:
    return types.Tool(
        name=served.name,
        description=served.description or f"Runs the machine {served.machine.name}.",
        input_schema=served.input_schema,
        output_schema=served.output_schema,
    )


def _create_tool_result(text: str, status: str, run_id: str | None, output: Json = None) -> types.CallToolResult:
    result = types.CallToolResult(
        content=[types.TextContent(type="text", text=text)],
        is_error=status != "done",
        _meta={"engine/run_id": run_id, "engine/status": status},
    )
    return result.model_copy(update={"structured_content": output}) if isinstance(output, dict) else result


def _format_pause(result: Result, data_directory: Path) -> str:
    """Describe how a user can reply. There is no tool for it, because the calling model would approve its own calls."""
    needs_reply = any(request.kind not in ("signal", "timer") for request in result.requests)
    condition = "a person replies" if needs_reply else "its wait ends"
    lines = [f"Run {result.run_id} is paused until {condition}. Calling the tool again would start another run."]
    lines += map(_format_request, result.requests[:_MAX_LISTED_REQUESTS])
    if (omitted_count := len(result.requests) - _MAX_LISTED_REQUESTS) > 0:
        lines.append(f"- and {omitted_count:,} more")
    command = f"ENGINE_HOME={quote(str(data_directory))} engine resume"
    if needs_reply:
        lines.append(f"The user can reply in `engine ui`, or at a terminal: {command} {result.run_id}")
    else:
        lines.append(f"`engine serve` or `engine ui` continues it, as does: {command} --due")
    return "\n".join(lines)


def _format_request(request: Request) -> str:
    arguments = f" {format_preview(request.arguments, _MAX_ARGUMENTS_LENGTH)}" if request.arguments else ""
    deadline = "" if request.deadline is None else f" (until {format_deadline(request.deadline)})"
    return f"- request {request.id} ({request.kind}): {request.prompt.strip()}{arguments}{deadline}"
