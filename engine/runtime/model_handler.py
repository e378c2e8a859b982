"""Handling model calls in a live run."""

import asyncio

from msgspec.structs import replace

from engine.language.errors import EngineError, RunStoppedError
from engine.language.values import to_json
from engine.runtime.concurrency import TimeoutManager
from engine.runtime.effects import CallModel, EffectLocation
from engine.runtime.events import EventListener, Notice
from engine.runtime.model import (
    CHARACTERS_PER_TOKEN,
    Done,
    Error,
    ModelCallError,
    ModelRequest,
    PromptTooLongError,
    Usage,
)
from engine.runtime.model_client import ModelBackend, StreamEvent, StreamListener
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.redaction.stream_filter import RedactingStreamFilter


class ModelHandler:
    """Sends requests to `backend`, passes streamed output to `emit`, and enforces budgets.

    A call that waits for a budget's capacity suspends its branch's `timeouts`. Without them, no call waits.
    """

    def __init__(
        self,
        backend: ModelBackend,
        redactor: Redactor,
        emit: EventListener | None = None,
        timeouts: TimeoutManager | None = None,
    ) -> None:
        self._timeouts = timeouts
        self._backend = backend
        self._redactor = redactor
        self._emit = emit

    async def call_model(self, effect: CallModel) -> Done:
        """Send the effect's request and add its usage to the enclosing budgets.

        Raises `ModelCallError` if the request fails, and a `budget` error if a budget does not allow it.
        """
        tracker = effect.location.budget_tracker
        if self._timeouts and tracker.must_wait():
            with self._timeouts.suspend_timeouts(branch_only=True):
                await tracker.wait_for_capacity()
        tracker.check_model_budget()
        tracker.count_model_call()  # before awaiting, or concurrent branches could all use the last allowed call
        if tracker.has_usage_limit:
            response = await self._send_with_reservation(effect.request, effect.location)
        else:
            try:
                response = await self.send_request(effect.request, effect.location)
            except asyncio.CancelledError:
                tracker.add_aborted_usage(effect.location.address, Usage())
                raise
        tracker.add_usage(response.usage)
        if isinstance(response, Error):
            error_type = PromptTooLongError if response.too_long else ModelCallError
            raise error_type(response.message, response.usage, response.metadata)
        if response.usage.cost is None and (cost_tracker := tracker.find_limiting_tracker("cost")):
            raise cost_tracker.create_error(
                f"{cost_tracker.owner} has a `cost` budget, but {effect.request.model.name} has no known price"
            )
        return response

    async def send_request(
        self, request: ModelRequest, location: EffectLocation, on_event: StreamListener | None = None
    ) -> Done | Error:
        """Send `request` without budget accounting. Return the redacted response, or an `Error` for a failure.

        `on_event` receives the stream's events before they are redacted.
        """
        stream_filter = RedactingStreamFilter(self._emit, location, self._redactor)

        def handle_event(event: StreamEvent) -> None:
            if on_event:
                on_event(event)
            stream_filter.handle_event(event)

        try:
            response = await self._backend.complete_request(request, handle_event)
            stream_filter.flush_buffer()
            return self._redactor.redact(response)
        except RunStoppedError:  # for example, a cluster has no worker left
            raise
        except EngineError as error:
            return Error(error.message)
        except Exception as error:
            return Error(f"the model client raised {type(error).__name__}: {error}")

    async def _send_with_reservation(self, request: ModelRequest, location: EffectLocation) -> Done | Error:
        """Send `request` with its maximum usage reserved, and estimate any usage that is not reported."""
        tracker = location.budget_tracker
        estimator = tracker.estimator
        max_input_tokens = request.estimate_tokens(characters_per_token=1)
        streamed_length = 0

        def count_delta(event: StreamEvent) -> None:
            nonlocal streamed_length
            if not isinstance(event, Notice):
                streamed_length += len(event.text)

        def estimate_broken_usage() -> Usage:
            usage = _estimate_usage(request, streamed_length)
            return replace(usage, cost=estimator.estimate_cost(request, usage))

        with tracker.reserve_usage(estimator.estimate_max_usage(request, max_input_tokens)):
            try:
                response = await self.send_request(request, location, count_delta)
            except asyncio.CancelledError:
                tracker.add_aborted_usage(location.address, estimate_broken_usage())
                raise
        if isinstance(response, Error):
            is_unreported = response.usage == Usage() and streamed_length
            return replace(response, usage=estimate_broken_usage()) if is_unreported else response
        if response.usage.tokens is None and tracker.find_limiting_tracker("tokens"):
            estimate = _estimate_usage(request, len(to_json(response.message)))
            response = replace(response, usage=response.usage + estimate)
        estimator.record_usage(request, max_input_tokens, response.usage)
        return response


def _estimate_usage(request: ModelRequest, output_length: int) -> Usage:
    """Estimate token counts from text lengths, for a call that reports no usage."""
    return Usage(request.estimate_tokens(), output_length // CHARACTERS_PER_TOKEN)
