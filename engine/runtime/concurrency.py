"""Concurrent branches and timeouts on the event loop: the part of a live run that decides races."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from engine.language.errors import EngineError
from engine.language.values import Json
from engine.runtime.effects import AsyncOperation, BranchRunner

_TIMER_POLL_SECONDS = 1  # an overdue timer fires first, unless another branch suspends it


async def run_concurrently(run_branch: BranchRunner, branch_count: int, concurrency: int) -> list[Json]:
    """Run `branch_count` branches, at most `concurrency` at a time, and return their outputs in index order.

    The first exception cancels the other branches and is raised.
    """
    outputs: list[Json] = [None] * branch_count
    indexes = iter(range(branch_count))
    errors: list[BaseException] = []

    async def run_worker() -> None:
        try:
            for index in indexes:
                outputs[index] = await run_branch(index)
        except asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:
            errors.append(error)
            # Cancel here, not in the parent task: before that resumes, a sibling could start another effect.
            if len(errors) == 1:
                for worker in workers:
                    if worker is not asyncio.current_task():
                        worker.cancel()

    workers = [asyncio.create_task(run_worker()) for _ in range(min(branch_count, concurrency))]
    await asyncio.gather(*workers, return_exceptions=True)
    if errors:
        raise errors[0]
    for worker in workers:
        worker.result()  # raises if a branch cancelled its own worker, which left outputs missing
    return outputs


class _SuspendableTimeout:
    """A timeout of the current task that does not run while it has a suspension."""

    def __init__(self, seconds: float) -> None:
        self.timeout = asyncio.timeout(seconds)
        self.task = asyncio.current_task()
        self.has_exited = False
        self._clock = asyncio.get_running_loop().time
        self._suspension_count = 0
        self._remaining_seconds = 0.0

    @property
    def is_overdue(self) -> bool:
        deadline = self.timeout.when()
        return deadline is not None and deadline <= self._clock()

    def add_suspension(self) -> None:
        self._suspension_count += 1
        if (deadline := self.timeout.when()) is not None and not self.timeout.expired():
            self._remaining_seconds = deadline - self._clock()
            self.timeout.reschedule(None)

    def remove_suspension(self) -> None:
        self._suspension_count -= 1
        if not (self._suspension_count or self.has_exited or self.timeout.expired()):
            self.timeout.reschedule(self._clock() + self._remaining_seconds)


class TimeoutManager:
    """Enforces a run's timeouts and time budgets, and can suspend them while the run waits instead of working."""

    def __init__(self) -> None:
        self._enclosing_timeouts: ContextVar[tuple[_SuspendableTimeout, ...]] = ContextVar("timeouts", default=())

    async def run_with_timeout(self, seconds: float, timeout_error: EngineError, operation: AsyncOperation) -> Json:
        """Return the output of `operation`, or cancel it and raise `timeout_error` after `seconds`."""
        entry = _SuspendableTimeout(seconds)
        enclosing_timeouts = self._enclosing_timeouts.get()
        self._enclosing_timeouts.set((*enclosing_timeouts, entry))
        try:
            async with entry.timeout:
                return await operation()
        except TimeoutError:
            if not entry.timeout.expired():
                raise
            raise timeout_error from None
        finally:
            entry.has_exited = True
            self._enclosing_timeouts.set(enclosing_timeouts)  # `reset` would raise during garbage collection

    async def expire_overdue_timeouts(self) -> None:
        """Return at once if no enclosing timeout is overdue. Otherwise wait for its timer to cancel the caller."""
        while any(entry.is_overdue and not entry.timeout.expired() for entry in self._enclosing_timeouts.get()):
            await asyncio.sleep(_TIMER_POLL_SECONDS)

    @contextmanager
    def suspend_timeouts(self, branch_only: bool = False) -> Iterator[None]:
        """Exclude the time spent in the `with` block from the timeouts that enclose it.

        With `branch_only`, those that also enclose concurrent branches keep running.
        """
        task = asyncio.current_task()
        entries = [entry for entry in self._enclosing_timeouts.get() if not branch_only or entry.task is task]
        for entry in entries:
            entry.add_suspension()
        try:
            yield
        finally:
            for entry in entries:
                entry.remove_suspension()
