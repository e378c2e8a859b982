"""The `shell` tool: runs a command in a subprocess."""

import asyncio
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.values import Json, to_text
from engine.runtime.subprocesses import build_subprocess_environment, terminate_process_group
from engine.runtime.tool import Arguments, ToolContext, ToolMetadata, UnconfirmedCallError, define_standard_tool
lazy from engine.runtime.bubblewrap import SandboxUnavailableError, find_bubblewrap

from .command_allowlist import equals_entry, validate_command
from .output_limits import check_output_size
lazy from .sandbox.command import SandboxedCommand

_TERMINATION_GRACE_SECONDS = 0.5
_OUTPUT_GRACE_SECONDS = 0.1  # after the exit, if a background process keeps the pipes open
_MAX_DETAIL_LENGTH = 1000


def _resolve_command(context: ToolContext, arguments: Arguments) -> str | list[str]:
    """Return a string for the shell, or an argument vector. Raises a `permission` error if an allowlist rejects it."""
    requested = arguments["command"]
    allowlists = context.permissions.get_allowlists("shell")
    command = requested if isinstance(requested, str) else [to_text(argument) for argument in requested]
    return validate_command(command, arguments.get("env") or {}, allowlists) if allowlists else command


def _check_exit_code(arguments: Arguments, output: Json) -> None:
    if output["exit_code"] and arguments["check"] is not False:
        detail = output["stderr"].strip() or output["stdout"].strip()
        if len(detail) > _MAX_DETAIL_LENGTH:  # the ellipsis also tells the redactor that a secret may be split here
            detail = f"…{detail[-_MAX_DETAIL_LENGTH:]}"
        message = f"the command ended with exit code {output['exit_code']}" + (f": {detail}" if detail else "")
        raise EngineError("tool", message, output=output)


def _find_sandbox(context: ToolContext, command: str | list[str]) -> str | None:
    """Return the sandbox's executable, or None if `command` may run without a sandbox.

    Raises a `permission` error if it needs a sandbox that this host lacks.
    """
    permissions = context.permissions
    if not permissions.requires_sandbox:
        return None
    try:
        return find_bubblewrap(context.workspace)
    except SandboxUnavailableError as error:
        is_exact = isinstance(command, list) and equals_entry(command, permissions.get_allowlists("shell"))
        if permissions.is_sandbox_waived or (is_exact and "sandbox" not in permissions.rules["shell"]):
            return None
        raise EngineError("permission", f"the command would run with no sandbox: {error}") from None


def _get_approval_reason(context: ToolContext, arguments: Arguments) -> str | None:
    try:
        _find_sandbox(context, _resolve_command(context, arguments))
    except EngineError as error:
        return error.message
    return None


@define_standard_tool(
    ToolMetadata(
        "shell",
        _resolve_command,
        _check_exit_code,
        author_only_inputs=("env",),
        get_approval_reason=_get_approval_reason,
    )
)
async def shell(
    context: ToolContext, command: str | list[Json], stdin: str | None, env: dict[str, Json] | None, check: bool | None
) -> Json:
    resolved_command = _resolve_command(context, {"command": command, "env": env})
    environment = build_subprocess_environment(env or {})
    process = _CommandProcess(stdin or "", context.report_progress)
    if executable := _find_sandbox(context, resolved_command):
        await _run_in_sandbox(process, SandboxedCommand(context, executable), resolved_command, environment)
    else:
        await process.run_to_completion(resolved_command, context.workspace, environment)
    check_output_size(process.output_size, "the command's output", "make it print less")
    return process.get_output()


async def _run_in_sandbox(
    process: _CommandProcess, sandbox: SandboxedCommand, command: str | list[str], environment: dict[str, str]
) -> None:
    try:
        arguments = await asyncio.to_thread(sandbox.prepare, command, environment)
        await process.run_to_completion(arguments, Path("/"), {}, sandbox.inherited_fds)
    finally:
        violation = await asyncio.shield(asyncio.to_thread(sandbox.close))
    if violation:
        raise UnconfirmedCallError(violation)
    if not sandbox.has_started and process.exit_code == 1:
        detail = process.get_output()["stderr"].strip().removeprefix("bwrap: ").removeprefix("execvp ")
        hint = "a program outside the system's directories needs its directory in `permissions.sandbox.read`"
        raise EngineError("tool", f"the command cannot start in the sandbox: {detail}; {hint}")


class _CommandProcess(asyncio.SubprocessProtocol):
    """A command in its own process group, so that its descendants can be terminated with it."""

    def __init__(self, stdin: str, report_progress: Callable[[str], None] | None) -> None:
        self.output_by_fd = {1: bytearray(), 2: bytearray()}
        self.output_size = 0
        self.exit_code: int | None = None
        self._stdin = stdin.encode()
        self._report_progress = report_progress
        self._reported_size_by_fd = {1: 0, 2: 0}
        self._exited = asyncio.Event()
        self._output_done = asyncio.Event()  # set at end of output, after the grace period, or at the output limit

    async def run_to_completion(
        self, command: str | list[str], directory: Path, env: dict[str, str], inherited_fds: Sequence[int] = ()
    ) -> None:
        # Shielded, because on cancellation during the spawn asyncio would kill only the group leader.
        spawn_task = asyncio.ensure_future(self._spawn_process(command, directory, env, inherited_fds))
        finished = False
        try:
            await asyncio.shield(spawn_task)
            await self._output_done.wait()
            if finished := self.output_size <= limits.TOOL_OUTPUT_BYTES:
                for fd, output in self.output_by_fd.items():
                    self._report_output(fd, len(output))
        finally:
            with suppress(EngineError):
                await self._close_transport(await spawn_task, finished)

    def get_output(self) -> Json:
        stdout, stderr = (self.output_by_fd[fd].decode(errors="replace") for fd in (1, 2))
        return {"stdout": stdout, "stderr": stderr, "exit_code": self.exit_code}

    async def _spawn_process(
        self, command: str | list[str], directory: Path, env: dict[str, str], inherited_fds: Sequence[int]
    ) -> asyncio.SubprocessTransport:
        loop = asyncio.get_running_loop()
        stdin = subprocess.PIPE if self._stdin else subprocess.DEVNULL
        options: dict[str, Json] = {
            "stdin": stdin,
            "cwd": directory,
            "env": env,
            "start_new_session": True,
            "pass_fds": inherited_fds,
        }
        try:
            if isinstance(command, str):
                return (await loop.subprocess_shell(lambda: self, command, **options))[0]
            return (await loop.subprocess_exec(lambda: self, *command, **options))[0]
        except (OSError, ValueError) as error:
            program = "the command" if isinstance(command, str) else f"`{command[0]}`"
            raise EngineError("tool", f"{program} cannot start: {getattr(error, 'strerror', error)}") from None

    async def _close_transport(self, transport: asyncio.SubprocessTransport, finished: bool) -> None:
        try:
            if not finished:
                try:
                    await self._signal_group(transport.get_pid(), force=False)  # lets it remove lock files
                finally:
                    await self._signal_group(transport.get_pid(), force=True)
        finally:
            self.exit_code = transport.get_returncode()
            transport.close()

    async def _signal_group(self, leader_pid: int, force: bool) -> None:
        terminate_process_group(leader_pid, force)
        with suppress(TimeoutError):
            async with asyncio.timeout(_TERMINATION_GRACE_SECONDS):
                await self._exited.wait()

    def _report_output(self, fd: int, end: int) -> None:
        """Report the output of `fd` up to the offset `end`, which must not split a line: it could split a secret."""
        if self._report_progress and end > (start := self._reported_size_by_fd[fd]):
            self._reported_size_by_fd[fd] = end
            self._report_progress(self.output_by_fd[fd][start:end].decode(errors="replace"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if pipe := cast(asyncio.SubprocessTransport, transport).get_pipe_transport(0):
            cast(asyncio.WriteTransport, pipe).write(self._stdin)
            pipe.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output_size += len(data)
        if self.output_size > limits.TOOL_OUTPUT_BYTES:
            self._output_done.set()
        else:
            output = self.output_by_fd[fd]
            output += data
            self._report_output(fd, output.rfind(b"\n", len(output) - len(data)) + 1)

    def process_exited(self) -> None:
        self._exited.set()
        asyncio.get_running_loop().call_later(_OUTPUT_GRACE_SECONDS, self._output_done.set)

    def connection_lost(self, exc: Exception | None) -> None:
        self._output_done.set()
