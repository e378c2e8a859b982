"""Waiting for the result of a command by long polling its workflow's history, and querying its events."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

import msgspec
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.service import RPCError, RPCStatusCode

from engine.cluster.connection import RunHandle, has_recent_poller, query_all_pages
from engine.cluster.event_codec import decode_event
from engine.cluster.executions import ExecutionEnd, decode_close_event, watch_history
from engine.cluster.messages import EVENTS_QUERY, METADATA_MEMO, CommandResult, EventCursor, EventPage
from engine.language.errors import EngineError
from engine.language.values import Json
from engine.ledger.journal import RunCancelledError, RunConflictError
from engine.runtime.events import EventListener

QUERY_TIMEOUT_SECONDS = 60
HEALTH_CHECK_INTERVAL_SECONDS = 30
_MIN_QUERY_INTERVAL_SECONDS = 0.3
_MAX_RETRY_INTERVAL_SECONDS = 5
_MAX_WORKFLOW_TASK_ATTEMPTS = 4
_WORKFLOW_TASK_OUTCOMES = ("workflow_task_completed_event_attributes", "workflow_task_failed_event_attributes")
_WORKFLOW_TASK_ERRORS = (
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_WORKFLOW_WORKER_UNHANDLED_FAILURE,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR,
)


class PollingError(EngineError):
    """Polling stopped before the run paused or ended by itself."""

    def __str__(self) -> str:
        return f"error: {self.message}"


class WorkflowPoller:
    """Follows one run from the execution `execution_id` on, and passes its events to `listener`.

    Its methods raise `PollingError` if the server or every worker is unavailable.
    """

    def __init__(
        self, client: Client, address: str, run_id: str, execution_id: str | None, listener: EventListener | None = None
    ) -> None:
        self.handle: RunHandle = client.get_workflow_handle(run_id, run_id=execution_id)
        self._client = client
        self._address = address
        self._listener = listener
        self._cursor = EventCursor(execution_id or "")
        self._needs_query = asyncio.Event()

    async def skip_events(self) -> str | None:
        """Skip the events so far, and return the id of the active command, or None if there is none."""
        page = await self.query_workflow(EVENTS_QUERY, EventPage, "", None)
        self._cursor = page.cursor
        self._needs_query.set()  # only a query reveals that a command lost against a concurrent one
        return page.active_command_id

    async def wait_for_result(self, command_id: str) -> CommandResult:
        """Return the result of the command `command_id`, after emitting its events."""
        while True:
            end = await self._follow_execution(command_id)
            if end.stop_reason == "cancelled":
                error = RunCancelledError(self.handle.id)
                error.cluster_address = self._address
                raise error
            if end.stop_reason:
                raise self._create_error(f"the run was stopped in Temporal ({end.stop_reason})")
            if end.result and end.result.command_id != command_id:
                raise RunConflictError(f"run {self.handle.id} was resumed concurrently")
            await self._emit_final_events(command_id, end.result.final_events if end.result else None)
            if not end.next_execution_id:
                return end.result or await self._query_result(command_id)
            self.handle = self._client.get_workflow_handle(self.handle.id, run_id=end.next_execution_id)
            self._cursor = EventCursor(end.next_execution_id)

    async def query_workflow[T](self, name: str, result_type: type[T], *arguments: object) -> T:
        """Return the result of the query `name`, retrying with backoff for up to `QUERY_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + QUERY_TIMEOUT_SECONDS
        interval = _MIN_QUERY_INTERVAL_SECONDS
        while True:
            try:
                timeout = timedelta(seconds=max(deadline - time.monotonic(), 1))
                result: T = await self.handle.query(name, args=arguments, result_type=result_type, rpc_timeout=timeout)
                return result
            except (RPCError, WorkflowQueryFailedError) as error:
                if time.monotonic() > deadline:
                    raise self._create_unavailable_error(error) from None
            await asyncio.sleep(interval)
            interval = min(2 * interval, _MAX_RETRY_INTERVAL_SECONDS)

    async def _follow_execution(self, command_id: str) -> ExecutionEnd:
        tasks = [
            asyncio.create_task(self._wait_until_closed()),
            asyncio.create_task(self._query_on_progress(command_id)),
            asyncio.create_task(self._monitor_health()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _wait_until_closed(self) -> ExecutionEnd:
        while True:
            with suppress(RPCError):  # `_monitor_health` raises if the server stays unavailable
                async for event in watch_history(self.handle, close_only=not self._listener):
                    if end := decode_close_event(event):
                        return end
                    if event.HasField("workflow_task_completed_event_attributes"):
                        self._needs_query.set()  # a workflow emits events only during a task
            await asyncio.sleep(_MAX_RETRY_INTERVAL_SECONDS)

    async def _query_on_progress(self, command_id: str) -> ExecutionEnd:
        """Return only if the command has a result while its execution is open, as after a concurrent resume."""
        while True:
            await self._needs_query.wait()
            await asyncio.sleep(_MIN_QUERY_INTERVAL_SECONDS)
            self._needs_query.clear()
            with suppress(PollingError):  # a worker does not answer while it computes this run's steps
                page = await self._query_events(command_id)
                if page.is_finished:
                    return ExecutionEnd(await self._query_result(command_id))
                if page.has_more:
                    self._needs_query.set()

    async def _monitor_health(self) -> ExecutionEnd:
        """Raise `PollingError` once the run cannot make progress."""
        last_contact_time = time.monotonic()
        while True:
            await asyncio.sleep(HEALTH_CHECK_INTERVAL_SECONDS)
            try:
                execution = await self.handle.describe(rpc_timeout=timedelta(seconds=HEALTH_CHECK_INTERVAL_SECONDS))
                if not await has_recent_poller(self._client, execution.task_queue):
                    raise self._create_error("no worker is polling the task queue, and the run is waiting for one")
                if execution.raw_description.pending_workflow_task.attempt > _MAX_WORKFLOW_TASK_ATTEMPTS:
                    await self._raise_workflow_task_error()
                if METADATA_MEMO not in execution.raw_info.memo.fields:  # an execution of 0.2.0 stays open in a pause
                    self._needs_query.set()
                last_contact_time = time.monotonic()
            except RPCError as error:
                if time.monotonic() - last_contact_time >= QUERY_TIMEOUT_SECONDS:
                    raise self._create_unavailable_error(error) from None

    async def _raise_workflow_task_error(self) -> None:
        """Raise the error of the latest workflow task, if it failed instead of timing out."""
        latest_outcome = HistoryEvent()
        async for event in self.handle.fetch_history_events():
            if event.WhichOneof("attributes") in _WORKFLOW_TASK_OUTCOMES:
                latest_outcome = event
        attributes = latest_outcome.workflow_task_failed_event_attributes
        if attributes.cause in _WORKFLOW_TASK_ERRORS:
            failure = attributes.failure
            while failure.HasField("cause"):
                failure = failure.cause
            raise self._create_error(f"no worker can execute the run, which is waiting ({failure.message})")

    async def _query_events(self, command_id: str) -> EventPage:
        page = await self.query_workflow(EVENTS_QUERY, EventPage, command_id, self._cursor if self._listener else None)
        self._cursor = page.cursor
        self._emit_events(page.events)
        return page

    async def _query_result(self, command_id: str) -> CommandResult:
        return msgspec.json.decode(await query_all_pages(self.handle, command_id), type=CommandResult)

    async def _emit_final_events(self, command_id: str, final_events: EventPage | None) -> None:
        """Query only for events that `final_events` lacks, because a worker must replay a closed execution."""
        if not self._listener:
            return
        if final_events:
            first_index = final_events.cursor.index - len(final_events.events)
            if self._cursor.index >= first_index:
                self._emit_events(final_events.events[self._cursor.index - first_index :])
                return
        with suppress(PollingError):  # the result matters more than its progress output
            while (await self._query_events(command_id)).has_more:
                pass

    def _emit_events(self, events: list[Json]) -> None:
        if self._listener:
            for event in events:
                self._listener(decode_event(event))

    def _create_unavailable_error(self, error: Exception) -> PollingError:
        if isinstance(error, RPCError) and error.status == RPCStatusCode.UNAVAILABLE:
            server = f"the Temporal server at {self._address}"
            reason = f"{server} has been unavailable for {QUERY_TIMEOUT_SECONDS} s, and the run is waiting"
        else:
            reason = f"no worker responded within {QUERY_TIMEOUT_SECONDS} s ({error}), and the run is waiting for one"
        return self._create_error(reason)

    def _create_error(self, reason: str) -> PollingError:
        command = f"engine resume {self.handle.id} --temporal {self._address}"
        return PollingError("failed", f"{reason}; to resume: {command}")
