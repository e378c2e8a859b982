"""Scheduling activities from the workflow."""

import asyncio
from datetime import timedelta
from itertools import count
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from engine.cluster.messages import (
    EXECUTE_JOB_ACTIVITY,
    FETCH_STATE_ACTIVITY,
    STATE_KEY,
    YIELD_ACTIVITY,
    Job,
    JobResult,
    OffloadedJob,
    PageRequest,
    read_all_pages,
)
from engine.language import limits
from engine.language.errors import RunStoppedError
from engine.language.values import Json
from engine.ledger import codec
from engine.ledger.records import encode_json

HEARTBEAT_TIMEOUT = timedelta(seconds=15)  # Temporal Cloud bills each heartbeat
MAX_ATTEMPTS = 5  # without a limit, a tool that crashes its worker would crash every worker
MAX_INLINE_JOB_BYTES = 2 * limits.KIB
MAX_CONCURRENT_JOBS = 200  # Temporal accepts 4 MiB of commands per workflow task, and 2,000 pending activities
_NO_TIMEOUT = timedelta(days=3650)  # a machine sets its own timeouts
_RETRY_INTERVAL = timedelta(milliseconds=200)
_MAX_SUMMARY_LENGTH = 80


class WorkerLostError(RunStoppedError):
    """No worker completed an activity. The machine is not the cause, so `on_error` does not catch it."""


class JobDispatcher:
    """Executes the jobs of one workflow execution as activities, on any available worker."""

    def __init__(self) -> None:
        self.offloaded_jobs: dict[str, bytes] = {}  # encoded, by `OffloadedJob.key`
        self._job_numbers = count()
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_JOBS)

    async def execute_job(self, job: Job, summary: str, idempotent: bool = True) -> Json:
        """Return the value of `job`, or raise its error. `summary` labels the activity in Temporal's tools.

        Only an `idempotent` job is retried after a worker dies. Raises `WorkerLostError` if no attempt completes.
        """
        max_attempts = MAX_ATTEMPTS if idempotent else 1
        async with self._semaphore:
            key = f"job {next(self._job_numbers)}"
            encoded_job = encode_json(job)
            if len(encoded_job) > MAX_INLINE_JOB_BYTES:
                self.offloaded_jobs[key] = encoded_job
                job = OffloadedJob(key)
            try:
                result: JobResult = await _execute_activity(EXECUTE_JOB_ACTIVITY, job, JobResult, summary, max_attempts)
            finally:
                self.offloaded_jobs.pop(key, None)
        return _unwrap_result(result)


async def execute_local_job(job: Job, summary: str) -> Json:
    """Like `JobDispatcher.execute_job`, on this worker and within the workflow task, which saves six history events."""
    handle = workflow.start_local_activity(
        EXECUTE_JOB_ACTIVITY,
        job,
        result_type=JobResult,
        start_to_close_timeout=_NO_TIMEOUT,
        retry_policy=RetryPolicy(_RETRY_INTERVAL, maximum_attempts=MAX_ATTEMPTS),
        summary=summary,
    )
    return _unwrap_result(await _wait_for_activity(handle, MAX_ATTEMPTS))


def _unwrap_result(result: JobResult) -> Json:
    if result.error:
        raise codec.from_error_record(result.error)
    return result.value


async def fetch_state_pages(execution_id: str) -> bytes:
    """Return the encoded `WorkflowState` of a closed execution of this run, for a command of version 1."""

    async def fetch_page(offset: int) -> bytes:
        request = PageRequest(STATE_KEY, offset, execution_id)
        page: bytes = await _execute_activity(FETCH_STATE_ACTIVITY, request, bytes, "the ledger", MAX_ATTEMPTS)
        return page

    return await read_all_pages(fetch_page)


async def end_workflow_task() -> None:
    """Wait for a no-op activity, so that timers and signals are delivered. A timer would take up to a second."""
    await _execute_activity(YIELD_ACTIVITY, None, None, "a long loop", MAX_ATTEMPTS)


async def _execute_activity(
    name: str, argument: object, result_type: type | None, summary: str, max_attempts: int
) -> Any:
    handle = workflow.start_activity(
        name,
        argument,
        result_type=result_type,
        start_to_close_timeout=_NO_TIMEOUT,
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=RetryPolicy(_RETRY_INTERVAL, maximum_attempts=max_attempts),
        summary=summary[-_MAX_SUMMARY_LENGTH:],
    )
    return await _wait_for_activity(handle, max_attempts)


async def _wait_for_activity(handle: workflow.ActivityHandle[Any], max_attempts: int) -> Any:
    handle.add_done_callback(lambda _: handle.cancelled() or handle.exception())  # marks the exception as retrieved
    try:
        # Without the shield, a cancellation would surface as an `ActivityError`, or be lost if a result arrives first.
        return await asyncio.shield(handle)
    except asyncio.CancelledError:
        handle.cancel()
        raise
    except (ActivityError, ApplicationError) as error:  # the latter from a local activity
        message = f"no worker completed the activity (max_attempts={max_attempts}): {error.cause or error}"
        raise WorkerLostError("failed", message) from None
