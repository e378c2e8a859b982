"""The rules under which release 0.2.0 wrote its histories, where the interpreter has changed since."""

from functools import partial
from typing import Any

from msgspec.structs import replace
from temporalio import workflow

from engine.runtime.address import TIMEOUT_SUFFIX
from engine.runtime.effects import Effect, HandlerWrapper, PromptUser, ReadClock
from engine.runtime.waits import create_deadline_error


class Version1Handler(HandlerWrapper):
    """Wraps a `RecordingHandler`, so that it starts the timers and writes the records that such a history has.

    A history names each timer by its number, and each reply names a request by its record's index.
    """

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        match effect:
            case ReadClock():
                return workflow.time()
            case PromptUser(deadline=float(deadline)):  # its `timeout` was an ordinary one, which a pause cancelled
                location = effect.location.with_suffix(TIMEOUT_SUFFIX)
                operation = partial(self.inner.handle_effect, replace(effect, deadline=None))
                error = create_deadline_error(effect)
                return await self.inner.run_with_timeout(location, deadline - workflow.time(), error, operation)
        return await self.inner.handle_effect(effect)
