"""Waiting for a condition that another process or task makes true."""

import asyncio
import time

POLL_INTERVAL_SECONDS = 0.02


def wait_until(predicate, timeout=120):
    """Return the first truthy result of `predicate`."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate!r} was still false after timeout={timeout}s"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


async def await_until(predicate, timeout=120):
    """Like `wait_until`, without blocking the event loop."""
    return await asyncio.to_thread(wait_until, predicate, timeout)
