"""Adaptive rate limiting, shared by all requests to one model."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf

from engine.models.errors import ProviderError

_MAX_BACKOFF_SECONDS = 30  # applies if the server sends no `Retry-After`
_COOLDOWN_FACTOR = 4  # after a pause, the concurrency limit stays fixed for this multiple of the pause's duration


class RateLimiter:
    """Pauses all requests and halves the concurrency limit on HTTP 429. Successful requests raise the limit again.

    `initial_delay` is the first backoff, in seconds. The limiter stops waiting once every request has been
    rate-limited for `max_wait` seconds.
    """

    def __init__(self, initial_delay: float, max_wait: float) -> None:
        self._initial_delay = initial_delay
        self._max_wait = max_wait
        self._backoff = initial_delay
        self._concurrency_limit = inf
        self._active_count = 0
        self._paused_at = -inf
        self._resume_at = -inf
        self._rate_limited_since: float | None = None  # reset by any successful request
        self._queue_lock = asyncio.Lock()
        self._slot_released = asyncio.Event()

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        """Hold a concurrency slot for one attempt, and adjust the limit according to the attempt's result."""
        await self._wait_for_slot()
        started_at = time.monotonic()
        try:
            yield
        except ProviderError as error:
            if error.is_rate_limit:
                self._throttle_requests(started_at, error.retry_after)
            raise
        else:
            self._increase_limit()
        finally:
            self._active_count -= 1
            self._slot_released.set()

    def get_retry_delay(self, error: ProviderError) -> float | None:
        """Return the seconds until requests resume, or None if `error` is not a rate limit worth waiting for."""
        if not error.is_rate_limit or self._exceeds_max_wait(error.retry_after):
            return None
        return max(0, self._resume_at - time.monotonic())

    async def _wait_for_slot(self) -> None:
        async with self._queue_lock:
            while (pause := self._resume_at - time.monotonic()) > 0 or self._active_count + 1 > self._concurrency_limit:
                self._slot_released.clear()
                await (asyncio.sleep(pause) if pause > 0 else self._slot_released.wait())
            self._active_count += 1

    def _throttle_requests(self, started_at: float, retry_after: float | None) -> None:
        now = time.monotonic()
        if self._rate_limited_since is None:
            self._rate_limited_since = now
        if self._exceeds_max_wait(retry_after):  # release the queued requests, so that each gets its own error
            self._concurrency_limit = inf
            return
        delay = retry_after or 0
        if started_at >= self._paused_at:  # a request that started before the pause says nothing about the new limit
            self._paused_at = now
            self._concurrency_limit = max(1, min(self._concurrency_limit, self._active_count) / 2)
            delay = delay or self._backoff
            self._backoff = min(2 * self._backoff, _MAX_BACKOFF_SECONDS)
        self._resume_at = max(self._resume_at, now + delay)

    def _increase_limit(self) -> None:
        self._rate_limited_since = None
        self._backoff = self._initial_delay
        if self._concurrency_limit == inf:
            return
        cooldown = _COOLDOWN_FACTOR * (self._resume_at - self._paused_at)
        if time.monotonic() > self._resume_at + cooldown:
            self._concurrency_limit += 1 / self._concurrency_limit

    def _exceeds_max_wait(self, retry_after: float | None) -> bool:
        elapsed = 0 if self._rate_limited_since is None else time.monotonic() - self._rate_limited_since
        return elapsed + (retry_after or 0) > self._max_wait
