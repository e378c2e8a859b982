"""The activities of a worker. Only they read files and secrets, and call models and tools."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import cast

import msgspec
from msgspec.structs import replace
from temporalio import activity
from temporalio.service import RPCError, RPCStatusCode

from engine.cluster.connection import RunHandle, query_all_pages, query_page
from engine.cluster.mcp_pool import McpPoolRegistry
from engine.cluster.messages import (
    EXECUTE_JOB_ACTIVITY,
    FETCH_STATE_ACTIVITY,
    SNAPSHOT_KEY,
    STATE_KEY,
    YIELD_ACTIVITY,
    CallModelJob,
    CallToolJob,
    FetchStateJob,
    InlineJob,
    JobContext,
    JobResult,
    ListToolsJob,
    MachineReference,
    OffloadedJob,
    PageRequest,
    PrepareJob,
    PrepareResult,
    SessionJob,
    WorkflowState,
)
from engine.cluster.payloads import MAX_INLINE_RESULT_BYTES, MAX_PAYLOAD_BYTES, Offloadable, PayloadLocation
from engine.cluster.secret_placeholders import substitute_secrets
from engine.cluster.secret_validation import validate_secret_usage
from engine.cluster.sessions import fetch_turns, get_session_location, send_turn
from engine.execution.loader import MachineLoader
from engine.execution.options import RunOptions, build_run_config
from engine.execution.preflight import get_shared_providers, preflight_models
from engine.execution.response_cache import CachingBackend, open_response_cache
from engine.execution.snapshot import create_snapshot, load_snapshot
from engine.language.diagnostics import Position, format_names
from engine.language.errors import EngineError, RunStoppedError, UsageError
from engine.language.nodes import Budget
from engine.language.values import Json
from engine.ledger import codec
from engine.runtime.budget import BudgetTracker
from engine.runtime.effects import AuthorizeCall, CallTool, EffectLocation, ListTools, ToolInvocation
from engine.runtime.live_handler import LiveHandler
from engine.runtime.mcp_tool import create_mcp_tool
from engine.runtime.mcp_types import McpClient
from engine.runtime.memory_store import MemoryStore
from engine.runtime.model import Done, Error
from engine.runtime.model_client import ModelBackend
from engine.runtime.model_handler import ModelHandler
from engine.runtime.permissions import Permissions
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor, TokenizedValue
from engine.runtime.tool import Tool
from engine.tools.deps import require_deps

FIRST_HEARTBEAT_SECONDS = 1
_HEARTBEATS_PER_TIMEOUT = 2.5
_QUERY_RETRY_SECONDS = 1
# The workflow tracks each effect's real location and budget.
_EMPTY_LOCATION = EffectLocation("", "", None, Position("", 1, 1), BudgetTracker(Budget()))


class WorkerActivities:
    """Executes jobs for the machines in `machine_files`, and rejects jobs for any other machine."""

    def __init__(self, machine_files: Iterable[Path], deps: object = None) -> None:
        self._deps = deps
        self._machine_files = frozenset(map(os.path.realpath, machine_files))
        self._loader = MachineLoader()
        self._mcp_pools = McpPoolRegistry()

    @activity.defn(name=EXECUTE_JOB_ACTIVITY)
    async def execute_job(self, job: InlineJob | OffloadedJob) -> JobResult | Offloadable:
        """Return a `JobResult` with the job's value, or the `EngineError` that it raised."""
        async with _send_heartbeats():
            if isinstance(job, OffloadedJob):
                job = msgspec.json.decode(await _fetch_value(job.key), type=InlineJob)
            try:
                result = JobResult(await self._execute_inline_job(job))
            except EngineError as error:
                result = JobResult(error=codec.to_error_record(_to_workflow_error(error)))
        return _make_offloadable(result, job)

    @activity.defn(name=FETCH_STATE_ACTIVITY)
    async def fetch_state_page(self, request: PageRequest) -> bytes:
        """Return one page of the state of a closed execution of this run."""
        async with _send_heartbeats():
            return await _retry_query(lambda: query_page(_get_workflow_handle(request.execution_id), request))

    @activity.defn(name=YIELD_ACTIVITY)
    async def yield_control(self, _: None) -> None:
        """Do nothing. A workflow waits for this activity in order to end its workflow task."""

    async def aclose(self) -> None:
        """Close the MCP connections of every run."""
        await self._mcp_pools.aclose()

    async def _execute_inline_job(self, job: InlineJob) -> Json:
        match job:
            case PrepareJob():
                return await self._prepare_run(job)
            case CallModelJob():
                return await self._call_model(job)
            case CallToolJob():
                return await self._call_tool(job)
            case ListToolsJob():
                return await self._list_tools(job)
            case SessionJob():
                return await _access_session(job)
            case FetchStateJob():
                return msgspec.msgpack.decode(await _fetch_value(STATE_KEY, job.execution_id), type=WorkflowState)

    async def _prepare_run(self, job: PrepareJob) -> PrepareResult:
        if job.machine:
            linked_program = await self._load_current_program(job.machine.file)
            if job.scheduled_time is not None:
                _validate_tick(linked_program, job.scheduled_time)
            elif MachineReference.from_program(linked_program) != job.machine:
                raise UsageError(
                    f"the worker's copy of {job.machine.file}, or of a file that it uses, differs from the command's"
                )
            validate_secret_usage(linked_program.program)
        else:
            assert job.previous_config
            previous = job.previous_config
            linked_program = await self._load_run_program(previous.file, previous.snapshot_hash, job.snapshot)
        require_deps(linked_program.program, self._deps, "pass `--deps FILE.py:NAME` to every worker")
        secret_names = [*linked_program.secret_names, *job.input_secret_names]
        snapshot = create_snapshot(linked_program, _create_redactor(secret_names, linked_program.api_key_variables))
        if embedded_names := msgspec.json.decode(snapshot.content, type=TokenizedValue).secret_names:
            raise UsageError(
                f"the machine's files contain the value of {format_names(embedded_names)}, "
                "which must not be sent to Temporal"
            )
        config = build_run_config(linked_program.program, cast(RunOptions, job.options), job.previous_config)
        config = replace(
            config, snapshot_hash=snapshot.content_hash, default_model=job.default_model or config.default_model
        )
        try:
            await preflight_models(linked_program.program, config, {})
        except UsageError as error:
            raise UsageError(f"on the worker: {error.message}") from None
        return PrepareResult(config, snapshot.content.decode() if job.machine else None, job.nonce or token_hex(8))

    async def _call_model(self, job: CallModelJob) -> Json:
        redactor = self._create_job_redactor(job.context)
        backend: ModelBackend = await get_shared_providers()
        if sample := job.cache_sample:
            cache = open_response_cache(Path(job.context.data_directory))
            backend = CachingBackend(backend, cache, redactor, lambda _: sample)
        handler = ModelHandler(backend, redactor)
        response = await handler.send_request(job.request, _EMPTY_LOCATION)
        if isinstance(response, Error):
            response = replace(response, partial=None)
        return {"done" if isinstance(response, Done) else "error": response}

    async def _call_tool(self, job: CallToolJob) -> Json:
        context = job.context
        redactor = self._create_job_redactor(context)
        linked_program = await self._load_run_program(context.file, context.snapshot_hash)
        source_files = linked_program.source_files
        if not job.mcp_caller:
            programs = linked_program.program.list_reachable_programs()
            caller = next(program for program in programs if str(program.machine.path) == job.machine_file)
            memory_store = MemoryStore(
                linked_program.program.machine.name, context.session, is_scoped=context.has_scoped_memories
            )
            handler = await _create_handler(context, redactor, source_files, None, memory_store, self._deps)
            return await _invoke_tool(handler, job, cast(Tool, caller.callees[job.reference]))
        server = substitute_secrets(job.mcp_caller.server, context.nonce, redactor)
        with self._mcp_pools.acquire_pool(_get_workflow_handle()) as mcp_pool:
            handler = await _create_handler(context, redactor, source_files, mcp_pool)
            return await _invoke_tool(handler, job, create_mcp_tool(server, job.mcp_caller.spec))

    async def _list_tools(self, job: ListToolsJob) -> Json:
        redactor = self._create_job_redactor(job.context)
        server = substitute_secrets(job.server, job.context.nonce, redactor)
        with self._mcp_pools.acquire_pool(_get_workflow_handle()) as mcp_pool:
            handler = await _create_handler(job.context, redactor, frozenset(), mcp_pool)
            return await handler.handle_effect(ListTools(_EMPTY_LOCATION, server))

    def _create_job_redactor(self, context: JobContext) -> Redactor:
        """Read the job's secrets, provided that this worker serves its machine."""
        self._validate_machine_file(context.file)
        return _create_redactor(context.secret_names, context.api_key_variables)

    def _validate_machine_file(self, file: str) -> None:
        if file not in self._machine_files:
            raise UsageError(f"the worker was not started with {file}; pass its path or directory to every worker")

    async def _load_current_program(self, file: str) -> LinkedProgram:
        self._validate_machine_file(file)
        return (await asyncio.to_thread(self._loader.load_machine, Path(file))).require_program()

    async def _load_run_program(self, file: str, snapshot_hash: str, snapshot: bytes | None = None) -> LinkedProgram:
        """Return the program on disk if it matches `snapshot_hash`, and otherwise load the workflow's snapshot."""
        self._validate_machine_file(file)
        with suppress(UsageError):
            linked_program = await self._load_current_program(file)
            redactor = _create_redactor(linked_program.secret_names, linked_program.api_key_variables)
            if create_snapshot(linked_program, redactor).content_hash == snapshot_hash:
                return linked_program
        decoded_snapshot = msgspec.json.decode(snapshot or await _fetch_value(SNAPSHOT_KEY))["value"]
        return await asyncio.to_thread(load_snapshot, file, decoded_snapshot, with_code=True)


def _validate_tick(linked_program: LinkedProgram, scheduled_time: float) -> None:
    """A tick that passed while the run waited for a worker counts too, because Temporal has skipped it."""
    schedule = linked_program.program.machine.schedule
    if not schedule or schedule.find_latest_tick(scheduled_time - 0.5, max(scheduled_time, time.time())) is None:
        raise UsageError("the machine's `schedule` has no tick at this time")


async def _access_session(job: SessionJob) -> Json:
    client = activity.client()
    if job.turn is None:
        return await _retry_query(lambda: fetch_turns(client, job.session))
    location = get_session_location(job.data_directory, job.session)
    await send_turn(client, activity.info().task_queue, location, job.turn)
    return None


def _make_offloadable(result: JobResult, job: InlineJob) -> JobResult | Offloadable:
    run_id = activity.info().workflow_id or ""
    match job:
        case CallModelJob() | CallToolJob() | ListToolsJob():
            return Offloadable(result, PayloadLocation(job.context.data_directory, run_id), MAX_INLINE_RESULT_BYTES)
        case SessionJob():
            return Offloadable(result, get_session_location(job.data_directory, job.session), MAX_PAYLOAD_BYTES)
    return Offloadable(result, PayloadLocation(job.data_directory, run_id)) if job.data_directory else result


async def _create_handler(
    context: JobContext,
    redactor: Redactor,
    source_files: frozenset[Path],
    mcp_client: McpClient | None,
    memory_store: MemoryStore | None = None,
    deps: object = None,
) -> LiveHandler:
    return LiveHandler(
        await get_shared_providers(),
        Path(context.workspace),
        Path(context.data_directory),
        source_files,
        redactor,
        mcp_client=mcp_client,
        memory_store=memory_store,
        deps=deps,
    )


async def _invoke_tool(handler: LiveHandler, job: CallToolJob, tool: Tool) -> Json:
    arguments = substitute_secrets(job.arguments, job.context.nonce, handler.redactor)
    invocation = ToolInvocation(job.name, job.reference, tool, arguments, _decode_permissions(job))
    await handler.handle_effect(AuthorizeCall(_EMPTY_LOCATION, invocation))
    if job.authorize_only:
        return None
    if origin := job.origin:
        origin = replace(origin, inputs=substitute_secrets(origin.inputs, job.context.nonce, handler.redactor))
    return await handler.handle_effect(CallTool(_EMPTY_LOCATION, invocation, idempotent=False, origin=origin))


def _create_redactor(secret_names: list[str], api_key_variables: Collection[str]) -> Redactor:
    try:
        return Redactor.from_environment(secret_names, os.environ, api_key_variables)
    except UsageError as error:
        raise UsageError(f"on the worker: {error.message}") from None


def _decode_permissions(job: CallToolJob) -> Permissions:
    rules = {
        capability: tuple(tuple(rule) if isinstance(rule, list) else rule for rule in chain)
        for capability, chain in job.rules.items()
    }
    return Permissions(rules, frozenset(job.allowed), job.sandbox_grants)


def _to_workflow_error(error: EngineError) -> EngineError:
    """Return the error that the workflow should raise for `error`."""
    if isinstance(error, UsageError):  # a misconfigured worker: `on_error` must not handle it as a tool's failure
        return RunStoppedError("failed", error.message)
    return error


def _get_workflow_handle(execution_id: str | None = None) -> RunHandle:
    """Return the handle of the execution `execution_id` of this activity's run, by default the current one."""
    info = activity.info()
    assert info.workflow_id
    return activity.client().get_workflow_handle(info.workflow_id, run_id=execution_id or info.workflow_run_id)


async def _fetch_value(key: str, execution_id: str | None = None) -> bytes:
    return await _retry_query(lambda: query_all_pages(_get_workflow_handle(execution_id), key))


async def _retry_query[T](query: Callable[[], Awaitable[T]]) -> T:
    """Retry while the workflow exists. Its worker may have died, which must not fail a call that has one attempt."""
    while True:
        try:
            return await query()
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                raise
        await asyncio.sleep(_QUERY_RETRY_SECONDS)


@asynccontextmanager
async def _send_heartbeats() -> AsyncIterator[None]:
    """Heartbeats show Temporal that this worker is alive, and their responses deliver an activity's cancellation."""

    async def send_periodically() -> None:
        if not (timeout := activity.info().heartbeat_timeout):  # a local activity
            return
        interval: float = FIRST_HEARTBEAT_SECONDS
        while True:
            await asyncio.sleep(interval)
            activity.heartbeat()
            interval = min(2 * interval, timeout.total_seconds() / _HEARTBEATS_PER_TIMEOUT)

    task = asyncio.create_task(send_periodically())
    try:
        yield
    finally:
        task.cancel()
