"""Tracking a run's usage against its budgets."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import cached_property
from typing import Literal

from msgspec.structs import asdict, replace

from engine.language.errors import EngineError, RunStoppedError
from engine.language.nodes import Budget
from engine.runtime.address import ROOT_ADDRESS
from engine.runtime.model import Usage
from engine.runtime.usage_estimator import UsageEstimator

DEFAULT_BUDGET = Budget(model_calls=1_000, steps=1_000_000)


def merge_budgets(*budgets: Budget | None) -> Budget:
    """Return a budget in which each limit comes from the last of `budgets` that sets it."""
    limits = {key: limit for budget in budgets if budget for key, limit in asdict(budget).items() if limit is not None}
    return Budget(**limits)


class BudgetTracker:
    """Tracks usage against one budget. Usage that is added here is also added to every enclosing tracker.

    `parent` tracks the enclosing budget, and is None for a run's own. `owner` names the budget in error messages, and
    `address` identifies it in the ledger. A run's own tracker can have a `shared_tracker`, which limits the model usage
    of several runs together, and `is_shared`.
    """

    def __init__(
        self,
        budget: Budget,
        parent: BudgetTracker | None = None,
        owner: str = "the run",
        address: str = ROOT_ADDRESS,
        shared_tracker: BudgetTracker | None = None,
        is_shared: bool = False,
    ) -> None:
        self._is_shared = is_shared
        self.budget = budget
        self.owner = owner
        self.address = address
        self.step_count = 0
        self.model_call_count = 0
        self.deadline: float | None = None  # by `time.monotonic`; for a shared tracker, whose `time` no run enforces
        self.embedding_usages: dict[str, tuple[str, Usage]] = {}  # the model and the total, by effect address
        self.aborted_usages: dict[str, Usage] = {}  # of the model calls that were cancelled, by effect address
        self._usage = Usage()
        self._unreported_usage = Usage()
        self._waiting_count = 0
        self._reservation_count = 0
        self._reserved_tokens = 0
        self._reserved_cost = 0.0
        self.chain: tuple[BudgetTracker, ...] = (*parent.chain, self) if parent else (self,)  # the run's own first
        self._shared_tracker: BudgetTracker | None = parent._shared_tracker if parent else shared_tracker
        self._model_usage_chain = (self._shared_tracker, *self.chain) if self._shared_tracker else self.chain
        self.has_time_limit: bool = any(tracker.budget.time is not None for tracker in self.chain)
        # The trackers that limit `tokens` or `cost`, innermost first.
        self._reserving_trackers: list[BudgetTracker] = [
            tracker
            for tracker in reversed(self._model_usage_chain)
            if tracker.budget.tokens is not None or tracker.budget.cost is not None
        ]

    @property
    def usage(self) -> Usage:
        return replace(self._usage, model_calls=self.model_call_count)

    @property
    def has_usage_limit(self) -> bool:
        """Whether this budget or an enclosing one limits `tokens` or `cost`."""
        return bool(self._reserving_trackers)

    @cached_property
    def estimator(self) -> UsageEstimator:
        """The estimator that all trackers under the outermost one share."""
        outermost = self._model_usage_chain[0]
        return UsageEstimator() if outermost is self else outermost.estimator

    def count_step(self) -> None:
        """Count one step. Raises a `budget` error if that exceeds a `steps` limit."""
        for tracker in self.chain:
            tracker.step_count += 1
            if tracker.budget.steps is not None and tracker.step_count > tracker.budget.steps:
                raise tracker.create_exhausted_error("steps")

    def check_model_budget(self, is_new_call: bool = True) -> None:
        """Raise a `budget` error if a limit or a `deadline` allows no further model call, or no more of this one."""
        for tracker in self._model_usage_chain:
            if key := tracker._find_exhausted_limit(is_new_call):
                raise tracker.create_exhausted_error(key)

    def must_wait(self) -> bool:
        """Return whether a model call must wait for capacity, or behind a call that does."""
        return any(tracker._waiting_count or tracker._is_fully_reserved() for tracker in self._reserving_trackers)

    async def wait_for_capacity(self) -> None:
        """Return when the reserved calls cannot exhaust any enclosing budget, or when there are none.

        Callers return in order of arrival, and must enter `reserve_usage` before they await again.
        """
        async with AsyncExitStack() as locks:
            for tracker in self._reserving_trackers:  # holding an inner lock keeps that budget's capacity available
                tracker._waiting_count += 1
                locks.callback(tracker._remove_waiter)
                await locks.enter_async_context(tracker._admission_lock)
                while tracker._is_fully_reserved():
                    tracker._reservation_released.clear()
                    await tracker._reservation_released.wait()

    @contextmanager
    def reserve_usage(self, usage: Usage) -> Iterator[None]:
        """Reserve `usage` in every enclosing budget. Add the call's actual usage before awaiting again."""
        self._update_reservations(usage, 1)
        try:
            yield
        finally:
            self._update_reservations(usage, -1)
            for tracker in self._reserving_trackers:
                tracker._reservation_released.set()

    def get_remaining(self, key: Literal["model_calls", "tokens", "cost"]) -> float | None:
        """Return the unused part of this budget's limit `key`, or None if it has no such limit."""
        if (limit := getattr(self.budget, key)) is None:
            return None
        # A run behaves the same with or without the response cache, but a shared budget limits only what is spent.
        with_hits = not self._is_shared
        used = self._usage.get_amount(key, with_hits) + self._unreported_usage.get_amount(key, with_hits)
        if key == "model_calls":
            used += self.model_call_count - self._usage.model_calls
        remaining: float = round(limit - used, 9)
        return max(remaining, 0)

    def count_model_call(self) -> None:
        """Count one model call."""
        for tracker in self._model_usage_chain:
            tracker.model_call_count += 1

    def add_usage(self, usage: Usage) -> None:
        """Add the tokens and the cost of one model call."""
        for tracker in self._model_usage_chain:
            tracker._usage += usage

    def add_embedding_usage(self, address: str, model: str, usage: Usage) -> None:
        """Add the usage of an embedding request that the effect at `address` made, and keep it for the ledger."""
        self.add_usage(usage)
        self.embedding_usages[address] = (model, self.embedding_usages.get(address, (model, Usage()))[1] + usage)

    def add_aborted_usage(self, address: str, usage: Usage) -> None:
        """Add the usage of the cancelled model call at `address`, and keep it for the ledger."""
        self.add_usage(usage)
        self.aborted_usages[address] = usage

    def restore_usage(self, usage: Usage) -> None:
        """Add `usage` from before a resume, to this tracker only."""
        self._usage += usage
        self.model_call_count += usage.model_calls

    def restore_unreported_usage(self, usage: Usage) -> None:
        """Count earlier `usage` against this tracker's limits, but omit it from the `usage` property."""
        self._unreported_usage += usage

    def find_limiting_tracker(self, key: str) -> BudgetTracker | None:
        """Return the outermost tracker whose budget sets the limit `key`, if any."""
        return next((tracker for tracker in self._model_usage_chain if getattr(tracker.budget, key) is not None), None)

    def create_exhausted_error(self, key: str) -> EngineError:
        """Return the error for reaching this budget's limit `key`."""
        unit = "s" if key == "time" else ""
        return self.create_error(f"{self.owner} reached its budget limit {key}={getattr(self.budget, key):,.12g}{unit}")

    def create_error(self, message: str) -> EngineError:
        """Return a `budget` error. For an outermost budget it is a `RunStoppedError`, which `on_error` cannot catch."""
        error_type = RunStoppedError if self is self.chain[0] else EngineError
        return error_type("budget", message)

    @cached_property
    def _admission_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    @cached_property
    def _reservation_released(self) -> asyncio.Event:
        return asyncio.Event()

    def _remove_waiter(self) -> None:
        self._waiting_count -= 1

    def _update_reservations(self, usage: Usage, sign: int) -> None:
        for tracker in self._reserving_trackers:
            tracker._reservation_count += sign
            tracker._reserved_tokens += sign * (usage.tokens or 0)
            tracker._reserved_cost += sign * (usage.cost or 0)

    def _is_fully_reserved(self) -> bool:
        if not self._reservation_count:
            return False
        amounts = (
            (self._reserved_tokens, self.get_remaining("tokens")),
            (self._reserved_cost, self.get_remaining("cost")),
        )
        return any(remaining is not None and round(reserved, 9) >= remaining for reserved, remaining in amounts)

    def _find_exhausted_limit(self, is_new_call: bool) -> str | None:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            return "time"
        for key in ("model_calls", "tokens", "cost"):
            if self.get_remaining(key) == 0 and (is_new_call or key != "model_calls"):
                return key
        return None
