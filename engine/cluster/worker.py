"""The worker, which polls the task queue for workflow tasks and activities."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker

from engine.cluster.activities import FIRST_HEARTBEAT_SECONDS, WorkerActivities
from engine.cluster.connection import get_task_queue_name, translate_rpc_errors
from engine.cluster.instance_cache import CachingWorkflowRunner
from engine.cluster.schedules import synchronize_schedule
from engine.cluster.sessions import SessionWorkflow
from engine.cluster.workflow import RunWorkflow
from engine.execution.loader import load_machine
from engine.execution.preflight import get_shared_providers

SHUTDOWN_GRACE_SECONDS = 30


@asynccontextmanager
async def run_worker(
    client: Client, machine_files: Collection[Path], concurrency: int, deps: object = None
) -> AsyncIterator[None]:
    """Execute runs of `machine_files`, with at most `concurrency` activities at a time, until the context exits.

    It first registers their schedules. On exit, active calls get `SHUTDOWN_GRACE_SECONDS` to finish.
    """
    import_module("engine.models.request_adapter")  # eagerly, because a slow import in a call would delay heartbeats
    logging.getLogger("temporalio.activity").addFilter(_should_log_record)
    (await get_shared_providers()).enable_rate_limiting()  # like a batch, a worker makes the calls of many runs
    for file in machine_files:
        with translate_rpc_errors(client.service_client.config.target_host):
            await synchronize_schedule(client, load_machine(file).require_program())
    activities = WorkerActivities(machine_files, deps)
    worker = Worker(
        client,
        task_queue=get_task_queue_name(),
        workflows=[RunWorkflow, SessionWorkflow],
        unsandboxed_workflow_runner=CachingWorkflowRunner(),
        activities=[activities.execute_job, activities.fetch_state_page, activities.yield_control],
        max_concurrent_activities=concurrency,
        max_cached_workflows=500,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),  # how long a dead worker's runs wait for it
        max_heartbeat_throttle_interval=timedelta(seconds=FIRST_HEARTBEAT_SECONDS),
        graceful_shutdown_timeout=timedelta(seconds=SHUTDOWN_GRACE_SECONDS),
    )
    # The SDK reports a deadlock after 2 s of pure steps. Its only public switch, `debug_mode`, runs workflows on the
    # event loop, where they would delay heartbeats.
    assert worker._workflow_worker
    worker._workflow_worker._deadlock_timeout_seconds = None
    try:
        async with worker:
            yield
    finally:
        await activities.aclose()


def _should_log_record(record: logging.LogRecord) -> bool:
    """Drop the traceback that the SDK logs for each call that is cancelled because its run ended."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
