"""The Temporal client: connecting, finding workers, and paged queries."""

import asyncio
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowHandle, WorkflowQueryFailedError
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from engine.cluster.messages import PAGE_QUERY, PageRequest, read_all_pages
from engine.cluster.payloads import DATA_CONVERTER
from engine.language.errors import UsageError
from engine.language.values import format_preview

type RunHandle = WorkflowHandle[Any, Any]

_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_STARTUP_TIMEOUT_SECONDS = 5
MAX_POLLER_AGE_SECONDS = 90  # a live worker polls at least once a minute


def get_task_queue_name() -> str:
    """Return the task queue that `ENGINE_QUEUE` names, or `engine`."""
    return os.environ.get("ENGINE_QUEUE") or "engine"


async def connect_client(address: str) -> Client:
    """Connect to the Temporal server at `address`, which is HOST:PORT.

    The namespace, TLS settings and API key come from Temporal's own variables and profiles. Raises `UsageError` if the
    address is invalid, or the server is unreachable or rejects the connection.
    """
    if not re.fullmatch(r"[\w.\[\]:-]+:\d{1,5}", address):
        raise UsageError(
            f"invalid Temporal address {format_preview(address)}: expected HOST:PORT, such as 127.0.0.1:7233"
        )
    try:
        config = ClientConfig.load_client_connect_config()
        config["target_host"] = address
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            client = await Client.connect(**config, data_converter=DATA_CONVERTER, runtime=_get_runtime())
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except RPCError as error:
        raise UsageError(f"the Temporal server at {address} rejected the connection: {error.message}") from None
    except (RuntimeError, ValueError, TimeoutError) as error:
        hint = "check that it is running; `temporal server start-dev` starts one"
        raise UsageError(f"cannot reach a Temporal server at {address} ({_get_root_cause(error)}); {hint}") from None
    return client


class WorkerLocator:
    """Checks that task queues have workers, once for each queue."""

    def __init__(self, client: Client, address: str) -> None:
        self._client = client
        self._address = address
        self._queues_with_workers: set[str] = set()

    async def wait_for_worker(self, task_queue: str) -> None:
        """Raise `UsageError` unless a worker polls `task_queue` within `_WORKER_STARTUP_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + _WORKER_STARTUP_TIMEOUT_SECONDS
        while task_queue not in self._queues_with_workers and not await has_recent_poller(self._client, task_queue):
            if time.monotonic() > deadline:
                hint = f"start one with: engine worker PATH --temporal {self._address}"
                raise UsageError(f"no worker is polling the task queue `{task_queue}`; {hint}")
            await asyncio.sleep(0.1)
        self._queues_with_workers.add(task_queue)


async def has_recent_poller(client: Client, task_queue: str) -> bool:
    """Return whether a worker has polled `task_queue` within `MAX_POLLER_AGE_SECONDS`."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    pollers = (await client.workflow_service.describe_task_queue(request)).pollers
    return any(time.time() - poller.last_access_time.seconds < MAX_POLLER_AGE_SECONDS for poller in pollers)


@contextmanager
def suppress_not_found() -> Iterator[None]:
    """Suppress the error for a workflow that does not exist, or for an execution that has closed."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


@contextmanager
def translate_rpc_errors(address: str) -> Iterator[None]:
    """Convert a failed request to the server at `address` to a `UsageError`."""
    try:
        yield
    except (RPCError, WorkflowQueryFailedError) as error:
        raise UsageError(f"a request to the Temporal server at {address} failed: {error.message}") from None


async def query_page(handle: RunHandle, request: PageRequest) -> bytes:
    """Return one page of a value. A query's result, unlike an activity's input, is not written to the history."""
    page: bytes = await handle.query(PAGE_QUERY, request, result_type=bytes)
    return page


async def query_all_pages(handle: RunHandle, key: str) -> bytes:
    """Return the complete value that the workflow holds under `key`."""
    return await read_all_pages(lambda offset: query_page(handle, PageRequest(key, offset)))


@cache
def _get_runtime() -> Runtime:
    """Log only the worker core: the other components warn about every large page, and about errors that they raise."""
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig("OFF,temporalio_sdk_core=WARN")))


def _get_root_cause(error: Exception) -> str:
    """Return the innermost message of the nested Rust errors that the SDK formats into `error`."""
    messages = re.findall(r'"([^"]+)"', str(error))
    return messages[-1] if messages else str(error) or "no response"
