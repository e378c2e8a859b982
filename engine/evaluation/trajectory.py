"""The variable `calls`: what a recorded run asked of models and tools, collected by replaying it."""

from collections.abc import Awaitable, Sequence
from typing import Any

from engine.execution.stored_run import RecordedRun
from engine.language.values import Json
from engine.runtime.assumptions import get_call_names
from engine.runtime.effects import (
    AsyncOperation,
    CallModel,
    CallTool,
    Effect,
    EffectHandler,
    EffectLocation,
    HandlerWrapper,
    PromptUser,
    ToolInvocation,
)
from engine.testing.call_log import CallLog, describe_model_request, try_parse_output


async def collect_calls(run: RecordedRun, names: Sequence[str]) -> Json:
    """Return the redacted calls of `run` in the format of a test's `calls`, with a list for each of `names`."""
    log = CallLog(names)
    await run.replay(wrap_handler=lambda handler: _CallCollector(handler, log))
    return run.redact_value(log.calls)


class _CallCollector(HandlerWrapper):
    def __init__(self, inner: EffectHandler, log: CallLog) -> None:
        super().__init__(inner)
        self._log = log

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        location = effect.location
        match effect:
            case CallModel():
                record = self._log.add_call([location.step or location.step_prefix], describe_model_request(effect))
                response = await self.inner.handle_effect(effect)
                record["output"] = try_parse_output(response.message, effect.protocol)
                return response
            case CallTool() if not effect.invocation.is_validation:
                return await self._record_call(location, effect.invocation, self.inner.handle_effect(effect))
            case PromptUser() if location.step:
                record = self._log.add_call([location.step], {"prompt": effect.prompt})
                record["output"] = await self.inner.handle_effect(effect)
                return record["output"]
        return await self.inner.handle_effect(effect)

    async def call_machine(
        self, location: EffectLocation, invocation: ToolInvocation, operation: AsyncOperation
    ) -> Json:
        return await self._record_call(location, invocation, self.inner.call_machine(location, invocation, operation))

    async def _record_call(self, location: EffectLocation, invocation: ToolInvocation, call: Awaitable[Json]) -> Json:
        record = self._log.add_call(get_call_names(location, invocation), {"with": invocation.arguments})
        record["output"] = await call
        return record["output"]
