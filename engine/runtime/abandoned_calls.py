"""Detecting non-idempotent calls that a timeout cancelled but could not stop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from engine.language.errors import EngineError, RunStoppedError
from engine.language.values import Json
from engine.runtime.effects import (
    AsyncOperation,
    BranchRunner,
    CallTool,
    Effect,
    EffectHandler,
    EffectLocation,
    HandlerWrapper,
    InDoubtError,
)
from engine.runtime.tool import Tool


def _is_cancellable(tool: Tool) -> bool:
    return tool.metadata.cancellable


class AbandonedCallHandler(HandlerWrapper):
    """Raises `InDoubtError` in place of the error of a timeout that leaves a non-idempotent call running."""

    def __init__(self, inner: EffectHandler, is_cancellable: Callable[[Tool], bool] = _is_cancellable) -> None:
        super().__init__(inner)
        self._is_cancellable = is_cancellable
        # The abandoned calls of the innermost timeout or fork.
        self._abandoned_calls: ContextVar[list[CallTool] | None] = ContextVar("abandoned_calls", default=None)

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        try:
            return await self.inner.handle_effect(effect)
        except asyncio.CancelledError:
            if type(effect) is CallTool and not effect.idempotent:
                self._add_abandoned_calls([effect])
            raise

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        with self._collect_calls():  # calls that a failed branch cancels do not belong to an enclosing timeout
            return await self.inner.run_branches(location, run_branch, branch_count, concurrency)

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        with self._collect_calls() as calls:
            try:
                return await self.inner.run_with_timeout(location, seconds, timeout_error, operation)
            except EngineError as error:
                if error is not timeout_error or isinstance(error, RunStoppedError):
                    raise
                if running_calls := list(filter(self._is_still_running, calls)):
                    reason = f"{error.message}, and the call cannot be stopped"
                    raise InDoubtError("timeout", running_calls, reason) from None
                raise

    def _is_still_running(self, call: CallTool) -> bool:
        tool = call.invocation.callee
        return isinstance(tool, Tool) and not self._is_cancellable(tool)

    @contextmanager
    def _collect_calls(self) -> Iterator[list[CallTool]]:
        """Yield the list of the calls abandoned in the block. If the block is cancelled, they propagate outwards."""
        calls: list[CallTool] = []
        try:
            with self._abandoned_calls.set(calls):
                yield calls
        except asyncio.CancelledError:
            self._add_abandoned_calls(calls)
            raise

    def _add_abandoned_calls(self, calls: list[CallTool]) -> None:
        if (enclosing_calls := self._abandoned_calls.get()) is not None:
            enclosing_calls += calls
