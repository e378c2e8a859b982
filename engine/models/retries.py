"""Timeouts and retries, independent of the wire format."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from engine.language.nodes import ModelSpec
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import ProviderError
from engine.models.rate_limiter import RateLimiter
from engine.runtime.events import Notice, ReasoningDelta, TextDelta
from engine.runtime.model import Message
from engine.runtime.model_client import StreamEvent, StreamListener

# Receives the events of each network read. An empty batch also resets the idle timeout.
type EventBatchListener = Callable[[Sequence[StreamEvent]], None]
type AttemptFunction[T] = Callable[[EventBatchListener], Awaitable[T]]

_MAX_DOUBLING_COUNT = 6  # keeps the backoff below `max_delay`, however many `attempts` a model has


class RetryPolicy(Struct, frozen=True):
    """The retry and timeout settings for a request to one model. Durations are in seconds."""

    max_attempts: int = 4
    initial_delay: float = 0.5  # doubles with each attempt
    max_delay: float = 60  # a longer `Retry-After` ends the retries
    idle_timeout: float = 180  # reasoning models can send no data for minutes
    total_timeout: float = 1800  # for all attempts together

    def apply_settings(self, spec: ModelSpec, timeout_factor: float) -> RetryPolicy:
        """Return this policy with the settings of `spec`. `timeout_factor` scales the timeouts that it does not set."""
        return replace(
            self,
            max_attempts=spec.attempts or self.max_attempts,
            idle_timeout=spec.idle_timeout or self.idle_timeout * timeout_factor,
            total_timeout=spec.timeout or self.total_timeout * timeout_factor,
        )


class RetryingRequest:
    """One request to `endpoint`, attempted according to `policy`. Stream events and retry notices go to `emit`.

    With a `rate_limiter`, a rate-limited attempt waits in the limiter and does not count toward `max_attempts`.
    """

    def __init__(
        self,
        endpoint: ModelEndpoint,
        emit: StreamListener,
        policy: RetryPolicy,
        rate_limiter: RateLimiter | None = None,
    ) -> None:
        self._endpoint = endpoint
        self._emit = emit
        self._policy = policy
        self._rate_limiter = rate_limiter
        self._clock = asyncio.get_running_loop().time
        self._idle_timeout = policy.idle_timeout
        self._total_timeout = policy.total_timeout
        self._total_deadline = self._clock() + self._total_timeout
        self._attempt_events: list[StreamEvent] = []

    async def run_attempts[T](self, send_attempt: AttemptFunction[T]) -> T:
        """Call `send_attempt` until it returns a result. Raises the last `ProviderError` if no attempt does."""
        failure_count = 0
        while True:
            self._attempt_events.clear()
            try:
                async with self._rate_limiter.acquire_slot() if self._rate_limiter else nullcontext():
                    return await self._run_with_timeouts(send_attempt)
            except ProviderError as error:
                delay = self._rate_limiter.get_retry_delay(error) if self._rate_limiter else None
                if delay is None:
                    failure_count += 1
                    delay = self._compute_retry_delay(error, failure_count)
                if delay is None:
                    raise
                message = error.format_message(self._endpoint, include_hint=False)
                self._emit(Notice(f"{message}. Retrying in {delay:.1f} s", restart=True))
            await asyncio.sleep(delay)

    def get_partial_message(self) -> Message | None:
        """Return the text and reasoning that the latest attempt received, or None if it received neither."""
        text = "".join(event.text for event in self._attempt_events if isinstance(event, TextDelta))
        reasoning = "".join(event.text for event in self._attempt_events if isinstance(event, ReasoningDelta))
        if not text and not reasoning:
            return None
        return Message("assistant", text, reasoning=reasoning, origin=self._endpoint.name)

    async def _run_with_timeouts[T](self, send_attempt: AttemptFunction[T]) -> T:
        def handle_events(events: Sequence[StreamEvent]) -> None:
            self._attempt_events += events
            for event in events:
                self._emit(event)
            # Rescheduling costs more than parsing a chunk, so the deadline advances in steps of 1% of the timeout.
            old_deadline = timer.when() or inf
            new_deadline = self._compute_deadline()
            reached_total_deadline = old_deadline < new_deadline == self._total_deadline
            if new_deadline > old_deadline + self._idle_timeout / 100 or reached_total_deadline:
                timer.reschedule(new_deadline)

        deadline = self._compute_deadline()
        try:
            async with asyncio.timeout_at(deadline if deadline < inf else None) as timer:
                return await send_attempt(handle_events)
        except TimeoutError:
            if timer.when() == self._total_deadline:
                raise ProviderError("fatal", f"exceeded the total timeout of {self._total_timeout:g} s") from None
            raise ProviderError("transient", f"exceeded the idle timeout of {self._idle_timeout:g} s") from None

    def _compute_deadline(self) -> float:
        return min(self._clock() + self._idle_timeout, self._total_deadline)

    def _compute_retry_delay(self, error: ProviderError, failure_count: int) -> float | None:
        """Return the seconds to wait before the next attempt, or None if there must be no further attempt."""
        if error.category != "transient" or failure_count == self._policy.max_attempts:
            return None
        exponential_delay: float = self._policy.initial_delay * 2 ** min(failure_count - 1, _MAX_DOUBLING_COUNT)
        backoff = exponential_delay * random.uniform(0.75, 1.25)
        delay = backoff if error.retry_after is None else error.retry_after
        return delay if delay <= self._policy.max_delay and self._clock() + delay < self._total_deadline else None
