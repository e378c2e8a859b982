"""One event loop for the async tools of every synchronous `run()` in a process.

A tool's module-level lock, queue or client is bound to the first loop that uses it, so that loop must outlive a run.
If it is idle, the calling thread drives it and executes the whole run on it. A concurrent run is a guest: it has a loop
of its own and sends each async call to the shared one, which costs two thread switches. A background thread drives the
shared loop while it has only guests.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

is_temporary_loop = ContextVar("is_temporary_loop", default=False)  # whether the running loop stops with this call
_is_guest = ContextVar("is_shared_loop_guest", default=False)


class SharedLoop:
    """The loop, and the record of which thread drives it."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.guest_count = 0
        self._lock = threading.Lock()
        self._is_driven = False
        self._guests_finished: Future[None] = Future()

    def try_acquire(self) -> bool:
        """Return whether the calling thread may drive the loop. If so, it must call `release` afterwards."""
        with self._lock:
            was_idle = not self._is_driven
            self._is_driven = True
            return was_idle

    def release(self) -> None:
        """Stop driving the loop, and pass it to a background thread if it has guests."""
        with self._lock:
            self._is_driven = self.guest_count > 0
            if self._is_driven:
                self._guests_finished = Future()
                threading.Thread(target=self._drive_for_guests, name="engine-async-tools", daemon=True).start()

    @contextmanager
    def admit_guest(self) -> Iterator[None]:
        """Keep the loop running, and send it the async tool calls of the current context."""
        with self._lock:
            self.guest_count += 1
        try:
            if self.try_acquire():
                self.release()
            with _is_guest.set(True):
                yield
        finally:
            with self._lock:
                self.guest_count -= 1
                if not self.guest_count and not self._guests_finished.done():
                    self._guests_finished.set_result(None)

    def _drive_for_guests(self) -> None:
        try:
            self.loop.run_until_complete(asyncio.wrap_future(self._guests_finished, loop=self.loop))
        finally:
            self.release()


_shared_loops: dict[int, SharedLoop] = {}  # by process id, because a loop does not survive a fork
_creation_lock = threading.Lock()


def get_shared_loop() -> SharedLoop:
    """Return this process's shared loop."""
    with _creation_lock:
        if (process_id := os.getpid()) not in _shared_loops:
            _shared_loops[process_id] = SharedLoop()
        return _shared_loops[process_id]


def is_shared_loop_enabled() -> bool:
    """Return whether async tools that are called in the current context must be sent to the shared loop."""
    return _is_guest.get()


async def run_on_shared_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`. A cancellation is forwarded to it, and waits for its cleanup."""
    loop = get_shared_loop().loop
    future: Future[T] = Future()
    tasks: list[asyncio.Task[None]] = []

    async def run_coroutine() -> None:
        _is_guest.set(False)  # a nested run is already on this loop, or is blocking it
        try:
            future.set_result(await coroutine)
        except BaseException as error:  # a `KeyboardInterrupt` would otherwise stop the loop
            future.set_exception(error)

    loop.call_soon_threadsafe(lambda: tasks.append(asyncio.Task(run_coroutine(), loop=loop, eager_start=True)))
    result = asyncio.wrap_future(future)
    try:
        await asyncio.wait([result])
    except asyncio.CancelledError:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        await asyncio.gather(result, return_exceptions=True)
        raise
    return result.result()
