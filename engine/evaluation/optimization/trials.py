"""Scoring candidates within a budget, part of which is reserved for the final test."""

import time
from collections.abc import Sequence
from typing import get_args

from msgspec import Struct

from engine.batch.executor import find_budget_error
from engine.evaluation.dataset import EvalRow
from engine.evaluation.evaluator import Evaluator
from engine.evaluation.optimization.candidate import Candidate
from engine.evaluation.report import VariantResult
from engine.evaluation.suite import Suite
from engine.language.errors import BaseError, UsageError
from engine.runtime.budget import BudgetTracker
from engine.runtime.model import BudgetKey

_SAMPLE_ROW_COUNT = 3  # from which the usage of a whole trial is estimated
_ESTIMATE_MARGIN = 1.1


class InsufficientBudgetError(BaseError):
    """The budget does not cover a trial. The argument is the reason."""


class Trial(Struct, frozen=True):
    """A candidate's result on some rows, and the mean of the score that is maximized."""

    candidate: Candidate
    result: VariantResult
    score: float

    @property
    def cost(self) -> float | None:
        """The cost without the response cache, or None if a model has no known price."""
        usage = self.result.usage
        is_priced = usage.cost is not None or usage.saved_cost is not None
        return usage.get_amount("cost", with_cache_hits=True) if is_priced else None


type Workload = Sequence[tuple[Trial, int]]  # a number of rows for the candidate of each trial


class TrialRunner(Struct, frozen=True):
    """Scores candidates by `score_name` of `suite`. `evaluator` charges `tracker`."""

    evaluator: Evaluator
    suite: Suite
    score_name: str
    tracker: BudgetTracker
    concurrency: int

    async def run_trial(self, candidate: Candidate, rows: Sequence[EvalRow]) -> Trial:
        """Score `candidate` on `rows`. Raises `InsufficientBudgetError`, or `UsageError` if a run pauses."""
        result = await self.evaluator.evaluate_rows(candidate.linked_program, self.suite, rows)
        if result.unfinished_count:
            if error := find_budget_error(self.tracker):
                raise InsufficientBudgetError(error.message)
            runs = (run for row in result.rows for run in row.runs)
            reason = next((run.error for run in runs if run.error), "a judge paused")
            raise UsageError(
                f"{result.unfinished_count:,} runs did not finish ({reason}); a search cannot wait for replies, "
                "so add them to the eval's `assuming`"
            )
        return Trial(candidate, result, result.scores[self.score_name].mean)

    async def require_budget(
        self, candidate: Candidate, rows: Sequence[EvalRow], extra_row_count: int, reserve: Workload
    ) -> None:
        """Raise `InsufficientBudgetError` unless the budget covers `reserve`, and `candidate` on all the rows.

        The estimate runs the first of `rows`, and a later trial on `rows` reuses those runs.
        """
        budget = self.tracker.budget
        if (budget.model_calls, budget.tokens, budget.cost, budget.time) != (None,) * 4:
            sample = await self.run_trial(candidate, rows[:_SAMPLE_ROW_COUNT])
            self.check_workload([*reserve, (sample, len(rows) - sample.result.row_count + extra_row_count)])

    def check_workload(self, workload: Workload) -> None:
        """Raise `InsufficientBudgetError` if the estimated usage of `workload` exceeds the remaining budget."""
        for key in get_args(BudgetKey.__value__):
            if (limit := getattr(self.tracker.budget, key)) is None:
                continue
            amounts = (
                (trial.result.usage + trial.result.judge_usage).get_amount(key, with_cache_hits=True)
                * (row_count / trial.result.row_count)
                for trial, row_count in workload
            )
            _check_limit(key, sum(amounts), limit - self.tracker.usage.get_amount(key, with_cache_hits=False))
        if self.tracker.deadline is not None:
            seconds = sum(trial.result.latency.median * count for trial, count in workload if trial.result.latency)
            _check_limit("time", seconds / self.concurrency, self.tracker.deadline - time.monotonic())


def _check_limit(key: str, estimate: float, remaining: float) -> None:
    if (required := estimate * _ESTIMATE_MARGIN) > remaining:
        raise InsufficientBudgetError(
            f"`{key}` has {remaining:.6g} left, and about {float(f'{required:.3g}'):g} is required"
        )
