"""Reading a run's workflow executions from the server. Only the state of an active or stopped one needs a worker."""

import time
from collections.abc import AsyncIterator

from msgspec import Struct
from msgspec.structs import replace
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecution, WorkflowExecutionStatus, WorkflowHistoryEventFilterType

from engine.cluster.connection import RunHandle
from engine.cluster.messages import METADATA_MEMO, CommandResult, RunCommand
from engine.cluster.payloads import decode_payload
from engine.ledger.records import RunStatus
from engine.ledger.store import RunMetadata
from engine.runtime.model import Usage

_RUN_STATUSES: frozendict[WorkflowExecutionStatus | None, RunStatus] = frozendict(
    {
        WorkflowExecutionStatus.RUNNING: "running",
        WorkflowExecutionStatus.COMPLETED: "done",
        WorkflowExecutionStatus.FAILED: "failed",
        WorkflowExecutionStatus.CANCELED: "cancelled",
    }
)


class ExecutionEnd(Struct, frozen=True):
    """How an execution closed."""

    result: CommandResult | None = None  # None if it was stopped, or if release 0.2.0 omitted a large result
    next_execution_id: str | None = None  # set if the same command continues there
    stop_reason: str | None = None  # set if it was cancelled, terminated or timed out


def decode_close_event(event: HistoryEvent) -> ExecutionEnd | None:
    """Return how the execution closed, or None if `event` is not its last event."""
    match event.WhichOneof("attributes"):
        case "workflow_execution_completed_event_attributes":
            payloads = event.workflow_execution_completed_event_attributes.result.payloads
        case "workflow_execution_failed_event_attributes":
            failure = event.workflow_execution_failed_event_attributes.failure
            if not (payloads := failure.application_failure_info.details.payloads):
                return ExecutionEnd(stop_reason=failure.message)
        case "workflow_execution_continued_as_new_event_attributes":
            attributes = event.workflow_execution_continued_as_new_event_attributes
            command = decode_payload(attributes.input.payloads[0], RunCommand)
            assert command
            return ExecutionEnd(command.previous_result, None if command.is_idle else attributes.new_execution_run_id)
        case "workflow_execution_canceled_event_attributes":
            return ExecutionEnd(stop_reason="cancelled")
        case "workflow_execution_terminated_event_attributes":
            return ExecutionEnd(stop_reason="terminated")
        case "workflow_execution_timed_out_event_attributes":
            return ExecutionEnd(stop_reason="timed out")
        case _:
            return None
    return ExecutionEnd(decode_payload(payloads[0], CommandResult))


def watch_history(handle: RunHandle, close_only: bool) -> AsyncIterator[HistoryEvent]:
    """Yield the execution's events as they occur, by long polling, which Temporal Cloud does not bill."""
    filter_type = WorkflowHistoryEventFilterType
    event_filter = filter_type.CLOSE_EVENT if close_only else filter_type.ALL_EVENT
    return handle.fetch_history_events(wait_new_event=True, event_filter_type=event_filter, skip_archival=True)


async def wait_for_execution_end(handle: RunHandle) -> ExecutionEnd:
    """Return how the execution `handle` closes."""
    end = decode_close_event(await anext(watch_history(handle, close_only=True)))
    assert end
    return end


async def fetch_first_command(handle: RunHandle) -> RunCommand:
    """Return the command that started the execution `handle`."""
    event = await anext(handle.fetch_history_events(page_size=1))
    command = decode_payload(event.workflow_execution_started_event_attributes.input.payloads[0], RunCommand)
    assert command
    return command


async def read_run_metadata(execution: WorkflowExecution) -> RunMetadata | None:
    """Return the metadata of the run whose latest execution is `execution`, or None if a worker rejected its start."""
    status = _RUN_STATUSES.get(execution.status, "interrupted")
    start_time = execution.start_time.timestamp()
    end_time = execution.close_time.timestamp() if execution.close_time else time.time()
    metadata: RunMetadata | None = await execution.memo_value(METADATA_MEMO, None, type_hint=RunMetadata)
    if metadata is None:  # release 0.2.0 wrote no memo
        return RunMetadata(execution.id, "", status, start_time, end_time, 0, Usage(), None)
    metadata = replace(metadata, run_id=execution.id, started=metadata.started or start_time)
    if metadata.status == "running":
        seconds = metadata.seconds + end_time - (metadata.updated or start_time)
        return None if status == "failed" else replace(metadata, status=status, seconds=seconds)
    return replace(metadata, status=status) if status in ("cancelled", "interrupted") else metadata


async def is_idle_execution(execution: WorkflowExecution) -> bool:
    """Return whether the open `execution` only waits for a command, so that its first command holds its state."""
    metadata = await read_run_metadata(execution)
    return metadata is not None and metadata.status != "running"
