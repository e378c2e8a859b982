"""Rebuilding a stored run's events. A replay never yields to the event loop, so it runs in its own thread."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any

import anyio

from engine.execution.stored_run import StoredRun
from engine.language.errors import UsageError
from engine.runtime.events import Event, RunStarted, strip_request_messages
from engine.runtime.model import Usage
from engine.serve.event_broadcaster import BATCH_SIZE, EventBatch
from engine.tools.thread_pool import run_in_thread


def run_coroutine_in_thread[T](create_coroutine: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Future[T]:
    """Run `create_coroutine()` on a new event loop in another thread, and return a future of its result."""
    return asyncio.ensure_future(run_in_thread(lambda: asyncio.run(create_coroutine())))


async def replay_events(load_run: Callable[[], StoredRun]) -> AsyncIterator[EventBatch]:
    """Yield the events of the run that `load_run` returns. The replay advances only as fast as they are consumed."""
    loop = asyncio.get_running_loop()
    send_stream, receive_stream = anyio.create_memory_object_stream[EventBatch]()

    def send_batch(batch: EventBatch) -> None:
        asyncio.run_coroutine_threadsafe(send_stream.send(batch), loop).result()  # raises if the consumer has stopped

    replay = run_coroutine_in_thread(lambda: _replay_in_batches(load_run(), send_batch))
    replay.add_done_callback(lambda _: send_stream.close())
    try:
        async for batch in receive_stream:
            yield batch
        await replay
    finally:
        receive_stream.close()
        replay.cancel()


async def _replay_in_batches(run: StoredRun, send_batch: Callable[[EventBatch], None]) -> None:
    batch: EventBatch = []
    event_ids = map(str, count(1))

    def handle_event(event: Event) -> None:
        batch.append((next(event_ids), run.redact_value(strip_request_messages(event))))
        if len(batch) == BATCH_SIZE:
            send_batch(batch.copy())
            batch.clear()

    handle_event(RunStarted(run.run_id, run.summary.machine, Usage()))
    with suppress(UsageError):  # the machine can no longer be loaded, but the run's end record is still available
        await run.replay(listener=handle_event)
    send_batch(batch)
