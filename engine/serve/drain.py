"""Stopping a run between calls, so that a shutdown loses no response and leaves no call in doubt."""

import asyncio
from collections.abc import Callable
from typing import Any

from engine.language.values import Json
from engine.ledger.replay import RunSuspended
from engine.runtime.effects import (
    BranchRunner,
    CallModel,
    CallTool,
    Effect,
    EffectHandler,
    EffectLocation,
    HandlerWrapper,
)


class DrainingHandler(HandlerWrapper):
    """After `start_draining`, starts no call, and calls `interrupt_run` once the active calls have been recorded.

    It does not wait for an idempotent tool call, which a recovered run repeats at no cost.
    """

    def __init__(self, inner: EffectHandler, interrupt_run: Callable[[], None]) -> None:
        super().__init__(inner)
        self._interrupt_run = interrupt_run
        self._active_call_count = 0
        self._is_draining = False

    def start_draining(self) -> None:
        """Interrupt the run as soon as it has no active call."""
        self._is_draining = True
        self._interrupt_if_idle()

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        if not isinstance(effect, CallModel | CallTool):
            return await self.inner.handle_effect(effect)
        if self._is_draining:
            await self._wait_for_interruption_if_idle()
            raise RunSuspended  # unwinds this branch, whose timeouts would expire while it waited for the others
        if isinstance(effect, CallTool) and effect.idempotent:
            return await self.inner.handle_effect(effect)
        self._active_call_count += 1
        try:
            return await self.inner.handle_effect(effect)
        finally:
            self._active_call_count -= 1
            if self._is_draining:  # deferred, so that a run with only pure steps left can finish
                asyncio.get_running_loop().call_soon(self._interrupt_if_idle)

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        try:
            return await self.inner.run_branches(location, run_branch, branch_count, concurrency)
        except RunSuspended:
            if self._is_draining:  # the run must end as interrupted, not as paused
                await self._wait_for_interruption_if_idle()
            raise

    def _interrupt_if_idle(self) -> None:
        if not self._active_call_count:
            self._interrupt_run()

    async def _wait_for_interruption_if_idle(self) -> None:
        if not self._active_call_count:
            self._interrupt_run()
            await asyncio.Future()
