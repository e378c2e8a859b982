"""Running a coroutine from synchronous code."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from engine.tools.shared_loop import SharedLoop, get_shared_loop, is_temporary_loop
lazy from engine.execution.preflight import close_shared_providers


def run_sync_with_shared_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `run_sync`, for a process that makes many such calls: async tools run on one loop that outlives them."""
    shared = get_shared_loop()
    running_loop = _find_running_loop()
    if running_loop is shared.loop:  # the caller is a tool or a listener that is blocking it
        return run_sync(coroutine)
    if running_loop or not shared.try_acquire():
        with shared.admit_guest():
            return run_sync(coroutine)
    try:
        return _drive_shared_loop(shared, coroutine)
    finally:
        shared.release()


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` and return its result, even if this thread has a running event loop, as in a notebook."""
    if _find_running_loop():
        return _run_in_thread(coroutine)
    results: list[T] = []
    asyncio.run(_store_result(coroutine, results))
    return results[0]


def _find_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


async def _store_result[T](coroutine: Coroutine[Any, Any, T], results: list[T]) -> None:
    """When `asyncio` restores its signal handler, Python formats the task's result, however large it is."""
    is_temporary_loop.set(True)
    results.append(await coroutine)


def _drive_shared_loop[T](shared: SharedLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    results: list[T] = []
    task = shared.loop.create_task(_store_result(coroutine, results))
    try:
        asyncio.Runner(loop_factory=lambda: shared.loop).run(task)  # which turns Ctrl-C into a cancellation
    finally:
        while not task.done():  # otherwise the run would continue during the next one
            task.cancel()
            shared.loop.run_until_complete(asyncio.wait([task]))
        if not shared.guest_count:  # a guest's tool may be calling a model
            shared.loop.run_until_complete(close_shared_providers())
    return results[0]


def _run_in_thread[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a new thread's loop. `KeyboardInterrupt` cancels it, as it does under `asyncio.run`."""
    task_future: Future[asyncio.Task[T]] = Future()

    async def run_as_task() -> T:
        is_temporary_loop.set(True)
        task = asyncio.create_task(coroutine)
        task_future.set_result(task)
        return await task

    with ThreadPoolExecutor(1) as executor:
        result_future = executor.submit(copy_context().run, asyncio.run, run_as_task())
        try:
            return result_future.result()
        except KeyboardInterrupt:
            task = task_future.result()
            with suppress(RuntimeError):  # the loop is already closed
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise
