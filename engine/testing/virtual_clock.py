"""An effect handler with a virtual clock, shared by tests and fuzzing."""

from heapq import heapreplace
from typing import Any, NoReturn

from engine.language.errors import ControlFlowSignal, EngineError
from engine.language.values import Json
from engine.runtime.effects import (
    AsyncOperation,
    BranchRunner,
    Effect,
    EffectHandler,
    EffectLocation,
    HandlerWrapper,
    PromptUser,
    ReadClock,
    ReceiveSignal,
    RequestApproval,
    Sleep,
    WaitUntil,
)
from engine.runtime.waits import create_deadline_error

VIRTUAL_START_TIME = 1_767_225_600.0  # 2026-01-01T00:00:00Z


class _DeadlineExpired(ControlFlowSignal):
    """Propagates from a wait to the timeout that it exceeded, bypassing `on_error` as a cancellation would."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline


class VirtualClockHandler(HandlerWrapper):
    """Runs branches sequentially, advances a virtual clock instead of sleeping, and grants every approval."""

    def __init__(self, inner: EffectHandler) -> None:
        super().__init__(inner)
        self._now = 0.0  # working time, which timeouts and time budgets count
        self._waited_seconds = 0.0
        self._deadlines: list[float] = []

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        match effect:
            case RequestApproval():
                return True
            case Sleep():
                return self.advance_clock(effect.seconds)
            case ReadClock():
                return self.get_time()
            case WaitUntil():
                return self.skip_to(effect.deadline)
        return await self.inner.handle_effect(effect)

    def get_time(self) -> float:
        """Return the virtual Unix time."""
        return VIRTUAL_START_TIME + self._now + self._waited_seconds

    def skip_to(self, deadline: float) -> None:
        """Advance the virtual Unix time to `deadline`, without counting working time."""
        self._waited_seconds += max(0, deadline - self.get_time())

    def expire_deadline(self, effect: PromptUser | RequestApproval | ReceiveSignal) -> NoReturn:
        """Skip to the deadline of `effect`, and raise its `timeout` error."""
        assert effect.deadline is not None
        self.skip_to(effect.deadline)
        raise create_deadline_error(effect)

    def advance_clock(self, seconds: float) -> None:
        """Advance the clock by `seconds`, or to the earliest deadline that this exceeds, which then expires."""
        self._now += seconds
        if self._deadlines and self._now > (deadline := min(self._deadlines)):
            self._now = deadline
            raise _DeadlineExpired(deadline)

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        outputs = []
        slot_count = max(min(branch_count, concurrency), 1)
        free_at = [self._now] * slot_count  # a heap of the times at which the concurrency slots become free
        for index in range(branch_count):
            self._now = free_at[0]
            outputs.append(await run_branch(index))
            heapreplace(free_at, self._now)
        self._now = max(free_at)
        return outputs

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        deadline = self._now + seconds
        self._deadlines.append(deadline)
        try:
            return await self.inner.run_with_timeout(location, seconds, timeout_error, operation)
        except _DeadlineExpired as expired:
            if expired.deadline != deadline:
                raise
            raise timeout_error from None
        finally:
            self._deadlines.pop()
