"""The runner that executes runs on a Temporal cluster."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from secrets import token_hex
from typing import Self

from msgspec.structs import replace
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from engine.cluster.commands import create_client_redactor, create_command, create_start_command
from engine.cluster.connection import (
    connect_client,
    get_task_queue_name,
    has_recent_poller,
    suppress_not_found,
    translate_rpc_errors,
)
from engine.cluster.executions import read_run_metadata, wait_for_execution_end
from engine.cluster.messages import (
    DELIVER_SIGNAL,
    MACHINE_FILE_QUERY,
    METADATA_MEMO,
    PROTOCOL_VERSION,
    RESUME_SIGNAL,
    SECRET_VARIABLES_QUERY,
    WORKFLOW_TASK_TIMEOUT_SECONDS,
    WORKFLOW_TYPE,
    CommandResult,
    MachineReference,
    RunCommand,
    SecretVariables,
    SignalDelivery,
)
from engine.cluster.payloads import MAX_INLINE_RESULT_BYTES, Offloadable, PayloadLocation
from engine.cluster.poller import PollingError, WorkflowPoller
from engine.cluster.run_reader import ClusterRun, RunReader
from engine.cluster.shared_budget import SharedBudget
from engine.execution.options import (
    RunOptions,
    get_event_listener,
    normalize_replies,
    resolve_run_id,
)
from engine.execution.result import Result
from engine.execution.runner import Inputs, Runner, RunnerUnavailableError
from engine.execution.signals import normalize_signal, validate_signal
from engine.language.errors import UsageError
from engine.language.nodes import Budget
from engine.language.values import Json
from engine.ledger.history import RunHistory
from engine.ledger.journal import RunCancelledError, RunConflictError
from engine.ledger.pending_requests import stage_replies
from engine.ledger.records import RunStatus
from engine.ledger.store import RunMetadata
from engine.runtime.budget import DEFAULT_BUDGET, BudgetTracker, merge_budgets
from engine.runtime.model import Usage
from engine.runtime.pauses import Reply
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor

_CANCEL_TIMEOUT_SECONDS = 10


class _DuplicateRunError(UsageError):
    """A run with the requested id already exists."""


class TemporalRunner(Runner):
    """Executes each run as a workflow whose id is the run id. Cancelling a call does not stop its run.

    Besides the errors of every `Runner`, its methods raise `PollingError` if contact with an active run is lost.
    """

    def __init__(self, client: Client, address: str, shared_tracker: BudgetTracker | None = None) -> None:
        """`start_or_resume` divides the budget of `shared_tracker` among its runs."""
        self._client = client
        self._address = address
        self._shared_budget = SharedBudget(shared_tracker or BudgetTracker(Budget()))
        self.reader = RunReader(client, address)

    @classmethod
    async def connect(cls, address: str, shared_tracker: BudgetTracker | None = None) -> Self:
        """Return a runner for the server at `address`. Raises `UsageError` if it cannot connect."""
        return cls(await connect_client(address), address, shared_tracker)

    async def start(self, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions) -> Result:
        run_id = resolve_run_id(options)
        command = create_start_command(linked_program, inputs, options)
        with translate_rpc_errors(self._address):
            result = await self._start_run(run_id, linked_program, command, options)
        return result.to_run_result(run_id, self._address)

    async def resume(
        self, run_id: str, replies: Sequence[Reply], edited: LinkedProgram | None, options: RunOptions
    ) -> Result:
        """Resume the run or, if it is active and no argument would change it, wait for its result."""
        replies = normalize_replies(replies)
        if any(reply.value is not None for reply in replies):
            redactor = create_client_redactor(edited or await self._get_secret_variables(run_id))
            replies = redactor.redact(replies)
        machine = MachineReference.from_program(edited) if edited else None
        command = replace(create_command(options), replies=replies, machine=machine)
        can_attach = not (replies or edited or command.options)
        with translate_rpc_errors(self._address):
            if edited and await self.get_status(run_id, options) == "done":  # the edit makes a new run
                source = await self.reader.fetch_run(run_id, with_session=False)
                command = replace(command, state=source.state, source_run_id=run_id)
                run_id = resolve_run_id(options)
                result = await self._start_run(run_id, edited, command, options)
            else:
                result = await self._resume_run(run_id, command, options, can_attach)
        return result.to_run_result(run_id, self._address)

    async def start_or_resume(
        self, run_id: str, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions
    ) -> Result:
        """Raises `RunnerUnavailableError` for a failure that is not specific to this run, such as a missing worker."""

        async def execute_run(limits: dict[str, float] | None) -> CommandResult:
            if limits is None and await self.get_status(run_id, options) not in ("done", "paused"):
                self._shared_budget.tracker.check_model_budget()
            run_options: RunOptions = {**options, "budget": {**(limits or {}), **options.get("budget", {})}}
            command = create_start_command(linked_program, inputs, run_options)
            try:
                return await self._start_run(run_id, linked_program, command, run_options)
            except _DuplicateRunError:
                if await self.get_status(run_id, options) == "cancelled":
                    raise RunCancelledError(run_id) from None
                return await self._resume_run(run_id, create_command(run_options), run_options, can_attach=True)

        run_budget = merge_budgets(DEFAULT_BUDGET, linked_program.program.machine.budget)
        try:
            with translate_rpc_errors(self._address):
                result = await self._shared_budget.execute_run(run_budget, execute_run)
            return result.to_run_result(run_id, self._address)
        except (UsageError, PollingError) as error:
            raise RunnerUnavailableError(error.message) from None

    async def send_signal(
        self, run_id: str, name: str, payload: Json, signal_id: str | None, options: RunOptions
    ) -> Result | None:
        """A signal for a paused run is buffered even if no worker is available."""
        payload = normalize_signal(name, payload, signal_id)
        command = create_command(options)
        with translate_rpc_errors(self._address):
            while True:
                run = await self.reader.fetch_run(run_id, with_session=False)
                if run.has_signal(signal_id):
                    return None
                if (status := run.summary.status) in ("done", "cancelled"):
                    raise UsageError(f"run {run_id} is {status}, so it cannot receive the signal `{name}`")
                requests = run.history.end_record.requests if run.history.end_record else ()
                delivery = SignalDelivery(name, run.redact_secrets(payload), signal_id, time.time(), command)
                validate_signal(run.snapshot_program.program, requests, name, delivery.payload)
                with suppress_not_found(), suppress(RunConflictError):  # the run has changed since it was fetched
                    execution_id = await self._ensure_open_execution(run)
                    handle = self._client.get_workflow_handle(run_id, run_id=execution_id)
                    location = PayloadLocation(run.state.data_directory, run_id)
                    await handle.signal(DELIVER_SIGNAL, Offloadable(delivery, location, MAX_INLINE_RESULT_BYTES))
                    break
            is_awaited = any(request.signal == name for request in requests)
            if is_awaited and await has_recent_poller(self._client, run.execution.task_queue):
                with suppress(RunConflictError):  # a deadline or another client continued the run first
                    result = await self._create_poller(run_id, execution_id, options).wait_for_result(
                        command.command_id
                    )
                    return result.to_run_result(run_id, self._address)
        return None

    async def cancel(self, run_id: str, options: RunOptions) -> None:
        """Request Temporal's cancellation, and wait up to `_CANCEL_TIMEOUT_SECONDS` for a worker to act on it."""
        with translate_rpc_errors(self._address):
            while (status := await self.get_status(run_id, options)) != "cancelled":
                if status == "done":
                    raise UsageError(f"run {run_id} is done, so it cannot be cancelled")
                handle = self._client.get_workflow_handle(run_id)
                with suppress_not_found(), suppress(RunConflictError):  # the run has changed since it was read
                    if (await self.reader.describe_execution(run_id)).status != WorkflowExecutionStatus.RUNNING:
                        await self._ensure_open_execution(await self.reader.fetch_run(run_id, with_session=False))
                    await handle.cancel()
                    try:
                        await asyncio.wait_for(wait_for_execution_end(handle), _CANCEL_TIMEOUT_SECONDS)
                    except TimeoutError:
                        return  # the request is stored, so the run starts no further call

    async def get_status(self, run_id: str, options: RunOptions) -> RunStatus | None:
        with translate_rpc_errors(self._address), suppress(UsageError):
            metadata = await read_run_metadata(await self.reader.describe_execution(run_id))
            return metadata.status if metadata else None
        return None

    async def preflight(self, linked_program: LinkedProgram, options: RunOptions) -> None:
        """Check the options, and that a worker is available. A worker checks secrets and models as each run starts."""
        create_command(options)
        with translate_rpc_errors(self._address):
            await self._wait_for_worker(get_task_queue_name())

    async def get_machine_file(self, run_id: str) -> str:
        """Return the path of the run's machine. Raises `UsageError` if there is no such run, or it has no ledger."""
        if not (file := await self._query_run(run_id, MACHINE_FILE_QUERY, str)):
            raise UsageError(f"run {run_id} has no recorded machine file; specify it with --edited FILE")
        return file

    async def _get_secret_variables(self, run_id: str) -> SecretVariables:
        return await self._query_run(run_id, SECRET_VARIABLES_QUERY, SecretVariables)

    async def _query_run[T](self, run_id: str, name: str, result_type: type[T]) -> T:
        with translate_rpc_errors(self._address):
            await self._wait_for_worker((await self.reader.describe_execution(run_id)).task_queue)
        return await self._create_poller(run_id, None, {}).query_workflow(name, result_type)

    async def _start_run(
        self, run_id: str, linked_program: LinkedProgram, command: RunCommand, options: RunOptions
    ) -> CommandResult:
        now = time.time()
        machine_name = linked_program.program.machine.name
        metadata = RunMetadata(run_id, machine_name, "running", now, now, 0, Usage(), options.get("session"))
        start_workflow = partial(self._start_workflow, metadata, command, get_task_queue_name())
        try:
            execution_id = await start_workflow(WorkflowIDReusePolicy.REJECT_DUPLICATE)
        except _DuplicateRunError:
            if not await self._was_rejected(run_id):
                raise
            execution_id = await start_workflow(WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY)
        return await self._create_poller(run_id, execution_id, options).wait_for_result(command.command_id)

    async def _resume_run(
        self, run_id: str, command: RunCommand, options: RunOptions, can_attach: bool
    ) -> CommandResult:
        while (execution := await self.reader.describe_execution(run_id)).status == WorkflowExecutionStatus.RUNNING:
            await self._wait_for_worker(execution.task_queue)
            poller = self._create_poller(run_id, execution.run_id, options)
            with suppress_not_found():  # the execution has just closed
                return await _resume_open_execution(poller, command, can_attach)
        result = await self._fetch_result(execution)
        if result and execution.status == WorkflowExecutionStatus.COMPLETED:
            stage_replies(RunHistory(), (), command.replies, Redactor({}))  # rejects any reply: nothing is pending
            return result
        execution_id = await self._reopen_run(execution, result, command)
        return await self._create_poller(run_id, execution_id, options).wait_for_result(command.command_id)

    async def _ensure_open_execution(self, run: ClusterRun) -> str:
        """Return the id of the run's open execution. If it has none, start an idle one, which keeps its status."""
        execution = run.execution
        if execution.status == WorkflowExecutionStatus.RUNNING:
            return execution.run_id
        command = RunCommand(token_hex(8), version=PROTOCOL_VERSION, is_idle=True, state=run.state)
        return await self._start_next_execution(run.summary, command, execution.task_queue)

    async def _reopen_run(
        self, execution: WorkflowExecutionDescription, result: CommandResult | None, command: RunCommand
    ) -> str:
        """Start an execution that takes over the ledger of the closed `execution`, and return its id."""
        if result and result.state:
            command = replace(command, state=result.state)
        else:
            command = replace(command, previous_execution_id=execution.run_id)
        if not (metadata := await read_run_metadata(execution)):
            metadata = RunMetadata(execution.id, "", "running", 0, 0, 0, Usage(), None)
        metadata = replace(metadata, status="running", updated=time.time())
        return await self._start_next_execution(metadata, command, execution.task_queue)

    async def _start_next_execution(self, metadata: RunMetadata, command: RunCommand, task_queue: str) -> str:
        try:
            return await self._start_workflow(metadata, command, task_queue, WorkflowIDReusePolicy.ALLOW_DUPLICATE)
        except _DuplicateRunError:
            raise RunConflictError(f"run {metadata.run_id} was resumed concurrently") from None

    async def _start_workflow(
        self, metadata: RunMetadata, command: RunCommand, task_queue: str, reuse_policy: WorkflowIDReusePolicy
    ) -> str:
        """Return the id of the new execution."""
        run_id = metadata.run_id
        await self._wait_for_worker(task_queue)
        try:
            handle = await self._client.start_workflow(
                WORKFLOW_TYPE,
                _make_offloadable(run_id, command),
                id=run_id,
                task_queue=task_queue,
                id_reuse_policy=reuse_policy,
                task_timeout=timedelta(seconds=WORKFLOW_TASK_TIMEOUT_SECONDS),
                memo={METADATA_MEMO: metadata},
            )
        except WorkflowAlreadyStartedError:
            raise _DuplicateRunError(f"run `{run_id}` already exists; resume it, or choose another run id") from None
        assert handle.result_run_id
        return handle.result_run_id

    async def _fetch_result(self, execution: WorkflowExecutionDescription) -> CommandResult | None:
        """Return the result that the closed `execution` ended with, if it has one."""
        handle = self._client.get_workflow_handle(execution.id, run_id=execution.run_id)
        return (await wait_for_execution_end(handle)).result

    async def _was_rejected(self, run_id: str) -> bool:
        """Return whether a worker rejected the run before it had a ledger, so that its id can be reused."""
        execution = await self.reader.describe_execution(run_id)
        result = await self._fetch_result(execution) if execution.status == WorkflowExecutionStatus.FAILED else None
        return result is not None and not result.has_ledger

    async def _wait_for_worker(self, task_queue: str) -> None:
        await self.reader.workers.wait_for_worker(task_queue)

    def _create_poller(self, run_id: str, execution_id: str | None, options: RunOptions) -> WorkflowPoller:
        return WorkflowPoller(self._client, self._address, run_id, execution_id, get_event_listener(options))


async def _resume_open_execution(poller: WorkflowPoller, command: RunCommand, can_attach: bool) -> CommandResult:
    """Send `command` to a paused run or, with `can_attach`, wait for the command that is already active."""
    run_id = poller.handle.id
    if not (active_command_id := await poller.skip_events()):
        await poller.handle.signal(RESUME_SIGNAL, _make_offloadable(run_id, command))
    elif not can_attach:
        raise UsageError(f"run {run_id} is still running; resume it with no other option to wait for it")
    return await poller.wait_for_result(active_command_id or command.command_id)


def _make_offloadable(run_id: str, command: RunCommand) -> Offloadable:
    data_directory = command.state.data_directory if command.state else command.data_directory
    return Offloadable(command, PayloadLocation(data_directory or "", run_id))
