"""The wall clock of a live run."""

import asyncio
import time
from typing import Protocol

_CLOCK_POLL_SECONDS = 1.0


class Clock(Protocol):
    """A source of Unix time, with a timer."""

    def get_time(self) -> float:
        """Return the current Unix time."""
        ...

    async def sleep_until(self, deadline: float) -> None:
        """Return at the Unix time `deadline`, or as soon as possible if it has passed."""
        ...


class SystemClock:
    """The operating system's clock, which can jump."""

    def get_time(self) -> float:
        return time.time()

    async def sleep_until(self, deadline: float) -> None:
        """Return when the clock reaches `deadline`, or when the time that remained has elapsed, whichever is first.

        The clock is polled, because event loop timers ignore a forward jump and a suspended system.
        """
        monotonic_deadline = time.monotonic() + deadline - self.get_time()
        await asyncio.sleep(0)
        while (remaining := min(deadline - self.get_time(), monotonic_deadline - time.monotonic())) > 0:
            await asyncio.sleep(min(remaining, _CLOCK_POLL_SECONDS))
