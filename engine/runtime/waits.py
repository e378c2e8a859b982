"""The `wait` verb, and wall-clock deadlines.

A deadline is a recorded clock reading plus a duration, so it is the same after every resume.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from engine.language import nodes, times
from engine.language.diagnostics import Position
from engine.language.errors import EngineError
from engine.language.expressions import Value
from engine.language.validation import ValidationError
from engine.language.values import Json, format_preview
from engine.runtime.address import CLOCK_SUFFIX
from engine.runtime.effects import (
    EffectHandler,
    EffectLocation,
    PromptUser,
    ReadClock,
    ReceiveSignal,
    RequestApproval,
    WaitUntil,
)
from engine.runtime.field_validation import validate_response
from engine.runtime.scope import RunContext, StepScope


async def compute_deadline(handler: EffectHandler, location: EffectLocation, seconds: float) -> float:
    """Return the Unix time `seconds` after the run first reached `location`."""
    start_time = await handler.handle_effect(ReadClock(location.with_suffix(CLOCK_SUFFIX)))
    return min(start_time + seconds, times.MAX_TIMESTAMP)


@contextmanager
def track_expiry(run: RunContext, location: EffectLocation, position: Position) -> Iterator[None]:
    """Report a `timeout` error in the block as coverage of `position`, and make a resume start a new deadline."""
    try:
        yield
    except EngineError as error:
        if error.kind == "timeout":
            error.cause_addresses.append(location.address + CLOCK_SUFFIX)
            if run.coverage_recorder:
                run.coverage_recorder("deadline", position)
        raise


def create_deadline_error(effect: PromptUser | RequestApproval | ReceiveSignal) -> EngineError:
    """Return the `timeout` error for an `effect` whose deadline has passed."""
    match effect:
        case PromptUser():
            subject = "the question was not answered"
        case RequestApproval():
            subject = f"the call of `{effect.invocation.name}` was not approved"
        case ReceiveSignal():
            subject = f"the signal `{effect.name}` was not received"
    return EngineError("timeout", f"{subject} before its deadline")


async def execute_wait(step: nodes.WaitStep, scope: StepScope) -> Json:
    """Wait for the step's timer or signal, and return the signal's payload. Raises a `timeout` error."""
    run = scope.frame.run
    location = scope.get_location(step)
    with track_expiry(run, location, step.position):
        if step.signal is None:
            return await _wait_for_timer(step, scope, location)
        returns = step.returns.resolve_validator(scope.variables) if step.returns else None
        deadline = await compute_deadline(run.handler, location, step.timeout) if step.timeout else None
        ignore_unknown_fields = scope.frame.program.machine.unknown_fields == "ignore"
        effect = ReceiveSignal(location, step.signal, returns, ignore_unknown_fields, deadline)
        signal = await run.handler.handle_effect(effect)
    try:
        return await validate_response(step.returns, signal.payload, scope.frame, location)
    except ValidationError as error:
        message = f"the payload of the signal `{step.signal}` is invalid: {error}"
        raise EngineError("output", message, cause_address=location.address) from None


async def _wait_for_timer(step: nodes.WaitStep, scope: StepScope, location: EffectLocation) -> Json:
    handler = scope.frame.run.handler
    start_time = await compute_deadline(handler, location, 0)
    if step.until:
        end_time = _evaluate_time(step.until, scope, times.parse_timestamp, "until", times.TIMESTAMP_HINT)
    else:
        assert step.duration
        end_time = start_time + _evaluate_time(step.duration, scope, times.parse_duration, "wait", times.DURATION_HINT)
    deadline = min(end_time, start_time + step.timeout) if step.timeout else end_time
    await handler.handle_effect(WaitUntil(location, min(deadline, times.MAX_TIMESTAMP)))
    if step.timeout and deadline < end_time:
        raise EngineError("timeout", f"the wait exceeded its timeout of {times.format_seconds(step.timeout)}")
    return None


def _evaluate_time(value: Value, scope: StepScope, parse: Callable[[Json], float | None], key: str, hint: str) -> float:
    result = value.evaluate(scope.variables)
    if (seconds := parse(result)) is None:
        raise EngineError("expression", f"`{key}` cannot be {format_preview(result)}; {hint}", position=value.position)
    return seconds
