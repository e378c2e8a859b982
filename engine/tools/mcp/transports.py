"""The MCP transports: standard I/O of a subprocess, and streamable HTTP."""

import asyncio
import math
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from textwrap import shorten
from typing import cast

import anyio
import httpx2
from mcp import types
from mcp.client import Transport
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from engine.language import limits
from engine.runtime.mcp_types import McpServerConfig
from engine.runtime.subprocesses import build_subprocess_environment, terminate_process_group

type _IncomingItem = SessionMessage | Exception

_STDIN, _STDOUT, _STDERR = range(3)
_GRACE_SECONDS = 1.0
_STDERR_TAIL_BYTES = 2000
_SIZE_LIMIT_MESSAGE = f"it sent a message past the limit of {limits.TOOL_OUTPUT_BYTES // limits.MIB} MiB"


class SubprocessTransport(asyncio.SubprocessProtocol):
    """Runs `server` in `workspace`, and exchanges messages over its standard input and output.

    The SDK's stdio transport is not used: it passes on more environment variables, reads lines of unlimited length,
    and hangs after a response that it cannot parse.
    """

    def __init__(self, server: McpServerConfig, workspace: Path) -> None:
        self.is_closed = False
        self._server = server
        self._workspace = workspace
        self._incoming_sender, self._incoming_receiver = anyio.create_memory_object_stream[_IncomingItem](math.inf)
        self._outgoing_sender, self._outgoing_receiver = anyio.create_memory_object_stream[SessionMessage]()
        self._partial_line = bytearray()
        self._stderr_tail = b""
        self._has_received_message = False
        self._close_reason: str | None = None
        self._process_exited = asyncio.Event()
        self._pipes_closed = asyncio.Event()

    def describe_failure(self, reason: str) -> str:
        """Return `reason`, or once the transport is closed, its more specific cause and the tail of standard error."""
        if not self.is_closed:
            return reason
        message = self._close_reason or reason
        tail = self._stderr_tail.decode(errors="replace")
        if len(self._stderr_tail) == _STDERR_TAIL_BYTES:  # truncation may have split a secret, which defeats redaction
            tail = tail.partition("\n" if "\n" in tail.strip() else " ")[2]
        return f"{message}; it last printed:\n{tail.strip()}" if tail.strip() else message

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[Transport]:
        """Start the subprocess, and terminate it on exit. Raises `OSError` if it cannot be started."""
        with self._incoming_sender, self._incoming_receiver, self._outgoing_sender, self._outgoing_receiver:
            process = await self._start_process()
            stdin = cast(asyncio.WriteTransport, process.get_pipe_transport(_STDIN))
            writer_task = asyncio.create_task(self._write_messages(stdin))
            try:
                yield nullcontext((self._incoming_receiver, self._outgoing_sender))
            finally:
                closed_by_server = self.is_closed
                self.is_closed = True
                writer_task.cancel()
                stdin.close()
                await self._terminate_process(process, closed_by_server)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDERR:
            self._append_stderr(data)
            return
        for fragment in data.splitlines(keepends=True):
            if self.is_closed:
                return
            self._partial_line += fragment
            if len(self._partial_line) > limits.TOOL_OUTPUT_BYTES:
                self._close_incoming(_SIZE_LIMIT_MESSAGE)
            elif fragment.endswith(b"\n"):
                line = self._partial_line.decode("utf-8-sig", errors="replace")
                self._partial_line.clear()
                self._handle_line(line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            self._close_incoming()

    def process_exited(self) -> None:
        self._process_exited.set()
        # The last response may still be in the pipe, which a child process can hold open indefinitely.
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._close_incoming)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pipes_closed.set()

    async def _start_process(self) -> asyncio.SubprocessTransport:
        server = self._server
        env = build_subprocess_environment(server.env)
        command = _resolve_argument(server.command or "", server.directory)
        args = [_resolve_argument(argument, server.directory) for argument in server.args]
        if sys.platform == "win32":  # for example, `npx` is `npx.cmd`
            command = shutil.which(command, path=env.get("PATH")) or command
        try:
            process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, command, *args, cwd=self._workspace, env=env, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise OSError(f"`{command}` cannot start: {getattr(error, 'strerror', error)}") from None
        return process

    async def _write_messages(self, stdin: asyncio.WriteTransport) -> None:
        async for outgoing in self._outgoing_receiver:
            if not stdin.is_closing():
                stdin.write(outgoing.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    async def _terminate_process(self, process: asyncio.SubprocessTransport, closed_by_server: bool) -> None:
        """Continue MCP's shutdown sequence after standard input is closed: SIGTERM, then SIGKILL, to the group."""
        try:
            if await _wait_with_grace_period(self._process_exited) and closed_by_server:
                self._close_reason = self._close_reason or f"it ended with exit code {process.get_returncode()}"
            terminate_process_group(process.get_pid(), force=False)
            await _wait_with_grace_period(self._pipes_closed)
        finally:
            terminate_process_group(process.get_pid(), force=True)
            try:
                await _wait_with_grace_period(self._process_exited)
            finally:
                process.close()

    def _handle_line(self, line: str) -> None:
        try:
            message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValueError:
            if not self._has_received_message:  # many servers print a banner on startup
                self._append_stderr(line.encode())
            elif line.strip():
                self._close_incoming(
                    f"it wrote something other than MCP to standard output: {shorten(line[:400], 200)}"
                )
        else:
            self._has_received_message = True
            with suppress(anyio.BrokenResourceError):  # the client is closed
                self._incoming_sender.send_nowait(SessionMessage(message))

    def _append_stderr(self, data: bytes) -> None:
        self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]

    def _close_incoming(self, reason: str | None = None) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._close_reason = reason
            self._incoming_sender.close()


class HttpTransport:
    """Connects to `server` over streamable HTTP. The SDK follows only same-origin redirects, so headers do not leak."""

    is_closed = False  # a failed request does not affect the next one

    def __init__(self, server: McpServerConfig) -> None:
        self._server = server
        self._error_status: str | None = None

    def describe_failure(self, reason: str) -> str:
        """Return `reason`, with the HTTP status of the latest POST request if that failed."""
        return f"{reason} (HTTP {self._error_status})" if self._error_status else reason

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[Transport]:
        """Open an HTTP client for the server, and close it on exit."""
        headers = httpx2.Headers(self._server.headers)
        headers["accept-encoding"] = "identity"  # so that the size limit applies to the bytes held in memory
        async with httpx2.AsyncClient(
            headers=headers, timeout=None, event_hooks={"response": [self._inspect_response]}
        ) as http_client:
            yield streamable_http_client(
                self._server.url or "",
                http_client=http_client,
                max_sse_event_size=limits.TOOL_OUTPUT_BYTES,
                keep_open_on_network_error=True,
            )

    async def _inspect_response(self, response: httpx2.Response) -> None:
        """Record the status and limit the body size. The SDK reports no status, and limits only streamed events."""
        if response.request.method == "POST":
            self._error_status = f"{response.status_code} {response.reason_phrase}" if response.is_error else None
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            response.stream = _SizeLimitedStream(cast(httpx2.AsyncByteStream, response.stream))


class _SizeLimitedStream(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async for chunk in self._body:
            byte_count += len(chunk)
            if byte_count > limits.TOOL_OUTPUT_BYTES:
                raise httpx2.ReadError(_SIZE_LIMIT_MESSAGE)
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


def _resolve_argument(argument: str, directory: str) -> str:
    return str(Path(directory, argument)) if argument.startswith(("./", "../")) else argument


async def _wait_with_grace_period(event: asyncio.Event) -> bool:
    """Return whether `event` is set within the grace period."""
    with anyio.move_on_after(_GRACE_SECONDS):
        await event.wait()
    return event.is_set()
