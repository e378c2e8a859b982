"""An unbounded pool of daemon threads for synchronous tools.

`ThreadPoolExecutor` would cap a step's `concurrency`, and keep the process alive after Ctrl-C.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

type _JobQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

_MAX_IDLE_THREADS = 32
_idle_queues: list[_JobQueue] = []  # threads are reused, because starting one takes longer than most tool calls
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_queues.clear)


def run_in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
    """Call `function` in a worker thread with a copy of the current context, and return an awaitable of its result."""
    try:
        job_queue = _idle_queues.pop()
    except IndexError:
        job_queue = SimpleQueue()
        threading.Thread(target=_run_worker, args=(job_queue,), daemon=True).start()
    future: Future[Any] = Future()
    job_queue.put((partial(contextvars.copy_context().run, function, *args, **kwargs), future))
    return asyncio.wrap_future(future)


def _run_worker(job_queue: _JobQueue) -> None:
    while True:
        _run_job(*job_queue.get())
        if len(_idle_queues) >= _MAX_IDLE_THREADS:
            return
        _idle_queues.append(job_queue)


def _run_job(job: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except StopIteration:  # an asyncio future cannot hold this exception
            future.set_exception(RuntimeError("StopIteration"))
        except BaseException as error:
            future.set_exception(error)
