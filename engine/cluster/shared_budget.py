"""One budget for many runs on a cluster. Workers share no tracker, so each run gets a share as its own budget."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Literal

from engine.cluster.messages import CommandResult
from engine.language.nodes import Budget
from engine.runtime.budget import BudgetTracker
from engine.runtime.model import Usage

type _Key = Literal["model_calls", "tokens", "cost"]
type _Amounts = dict[_Key, float]

_KEYS: tuple[_Key, ...] = ("model_calls", "tokens", "cost")


class SharedBudget:
    """Divides the unused part of the budget of `tracker` among the active runs, and charges it with their usage."""

    def __init__(self, tracker: BudgetTracker) -> None:
        self.tracker = tracker
        self._keys = [key for key in _KEYS if tracker.get_remaining(key) is not None]
        self._shares: list[_Amounts] = []
        self._run_count = 0  # including those that wait for a share
        self._share_released = asyncio.Event()

    async def execute_run(
        self, run_budget: Budget, execute: Callable[[dict[str, float] | None], Awaitable[CommandResult]]
    ) -> CommandResult:
        """Call `execute` with the run's limits, and again with higher ones whenever it has used up only its share.

        No limit exceeds that of `run_budget`. They are None if the shared budget is exhausted from the start.
        """
        self._run_count += 1
        try:
            await asyncio.sleep(0)  # so that runs which start together are all counted
            result = None
            while True:
                usage = result.usage if result else Usage()
                if (share := await self._acquire_share()) is None:
                    return result or self._charge_result(await execute(None), usage)
                limits = {key: _get_amount(usage, key) + amount for key, amount in share.items()}
                limits = {key: limit for key, limit in limits.items() if limit < (getattr(run_budget, key) or math.inf)}
                try:
                    result = self._charge_result(
                        await execute({**limits} | self._get_unshared_limits(run_budget, limits)), usage
                    )
                finally:
                    self._shares.remove(share)
                    self._share_released.set()
                if not _has_stopped_at(result, limits):
                    return result
        finally:
            self._run_count -= 1

    async def _acquire_share(self) -> _Amounts | None:
        """Wait until a part of the budget is neither used nor allocated. Return None if all of it is used."""
        while True:
            remaining = {key: self.tracker.get_remaining(key) or 0 for key in self._keys}
            if not all(remaining.values()):
                return None
            available = {key: round(remaining[key] - sum(share[key] for share in self._shares), 9) for key in remaining}
            if all(amount > 0 for amount in available.values()):
                break
            self._share_released.clear()
            await self._share_released.wait()
        share = {key: min(available[key], remaining[key] / self._run_count) for key in remaining}
        self._shares.append({key: amount if key == "cost" else math.ceil(amount) for key, amount in share.items()})
        return self._shares[-1]

    def _get_unshared_limits(self, run_budget: Budget, limits: _Amounts) -> dict[str, float]:
        """Return the limits that do not come from a share. They replace those of the run's earlier shares."""
        unshared: dict[str, float] = {key: getattr(run_budget, key) for key in self._keys if key not in limits}
        if (seconds := self.tracker.budget.time) is not None:
            unshared["time"] = min(seconds, run_budget.time or math.inf)
        return unshared

    def _charge_result(self, result: CommandResult, charged: Usage) -> CommandResult:
        usage = result.usage
        if result.end_record:  # a rejected command reports no usage
            amounts = {name: getattr(usage, name) for name in usage.__struct_fields__}
            self.tracker.restore_usage(
                Usage(**{name: amount and amount - (getattr(charged, name) or 0) for name, amount in amounts.items()})
            )
        return result


def _get_amount(usage: Usage, key: _Key) -> float:
    return usage.get_amount(key, with_cache_hits=True)  # as the run's own budget does


def _has_stopped_at(result: CommandResult, limits: _Amounts) -> bool:
    error = result.end_record.error if result.end_record else None
    if not (error and error["kind"] == "budget" and result.stops_run):
        return False
    return any(round(limit - _get_amount(result.usage, key), 9) <= 0 for key, limit in limits.items())
