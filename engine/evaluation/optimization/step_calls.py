"""The prompts and answers of one `ask` step in a stored run."""

from typing import Any

from msgspec import Struct

from engine.execution.stored_run import RecordedRun
from engine.language import nodes
from engine.language.values import Json
from engine.runtime.address import format_request_suffix, get_ask_address
from engine.runtime.effects import CallModel, Effect, EffectHandler, HandlerWrapper
from engine.testing.call_log import try_parse_output


class StepCall(Struct):
    """One execution of a step. `output` is None if it gave no valid answer."""

    prompt: str
    output: Json = None


async def collect_step_calls(run: RecordedRun, step: nodes.AskStep) -> list[StepCall]:
    """Replay `run`, and return each execution of `step`, redacted."""
    calls: dict[str, StepCall] = {}
    await run.replay(wrap_handler=lambda handler: _StepCallCollector(handler, step, calls))
    return [StepCall(*run.redact_value([call.prompt, call.output])) for call in calls.values()]


class _StepCallCollector(HandlerWrapper):
    def __init__(self, inner: EffectHandler, step: nodes.AskStep, calls: dict[str, StepCall]) -> None:
        super().__init__(inner)
        self._step = step
        self._calls = calls  # by step address

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        if not (isinstance(effect, CallModel) and effect.location.position == self._step.position):
            return await self.inner.handle_effect(effect)
        address = get_ask_address(effect.location.address)
        if effect.location.address == address + format_request_suffix(0):
            self._calls[address] = StepCall(effect.request.messages[-1].text)
        response = await self.inner.handle_effect(effect)
        if call := self._calls.get(address):
            call.output = try_parse_output(response.message, effect.protocol)
        return response
