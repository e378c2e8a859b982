"""The search: for each `ask` step, keep each change that improves the validation score. Then test the result once."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec import Struct

from engine.evaluation.comparison import compare_pairs
from engine.evaluation.dataset import EvalRow
from engine.evaluation.matrix import Variant
from engine.evaluation.optimization.candidate import Candidate, RejectedCandidateError
from engine.evaluation.optimization.example_pools import ExamplePool, build_bootstrapped_pool, build_labelled_pool
from engine.evaluation.optimization.split import DataSplit
from engine.evaluation.optimization.step_calls import StepCall, collect_step_calls
from engine.evaluation.optimization.teacher import Teacher
from engine.evaluation.optimization.trials import InsufficientBudgetError, Trial, TrialRunner, Workload
from engine.evaluation.report import Comparison, ScoredRun
from engine.execution.options import RunOptions, create_model_resolver
from engine.execution.stored_run import StoredRun
from engine.language.errors import EngineError, UsageError
from engine.language.values import Json
from engine.runtime.redaction.redactor import Redactor
from engine.testing.cases import TestConfig

_MAX_FAILURES = 12  # in one request to the teacher
_PORTABLE_MODEL_KEYS = ("temperature", "max_tokens", "reasoning")


class SearchSpace(Struct, frozen=True):
    """What is tried for each step."""

    example_counts: Sequence[int]
    teacher: Teacher | None
    rewrite_count: int
    models: Sequence[str]


class TrialRecord(Struct, frozen=True):
    """One change that was considered. It has a validation `score`, a `reason` for its rejection, or both."""

    step: str | None
    change: str
    score: float | None = None
    is_accepted: bool = False
    reason: str | None = None


class HeldOutResult(Struct, frozen=True):
    """The original and the best candidate on the test rows. `comparison` is of the maximized score."""

    original: Trial
    optimized: Trial
    comparison: Comparison

    @property
    def is_cheaper(self) -> bool:
        return _is_cheaper(self.optimized, self.original)

    @property
    def is_improvement(self) -> bool:
        """Whether the candidate scores higher, or costs less with no significant drop."""
        gain = self.comparison.difference.mean
        return gain > 0 or (self.is_cheaper and not self.comparison.is_significant)


class Optimizer:
    """Searches `space` for a better version of `original`. `on_record` receives each change as it is decided."""

    _baseline: Trial
    _best: Trial

    def __init__(
        self,
        original: Candidate,
        split: DataSplit,
        space: SearchSpace,
        trial_runner: TrialRunner,
        options: RunOptions,
        on_record: Callable[[TrialRecord], None],
    ) -> None:
        self._original = original
        self._split = split
        self._space = space
        self._trial_runner = trial_runner
        self._options = options
        self._on_record = on_record
        self._test_config = TestConfig({"deps": options.get("deps")})
        program = original.linked_program
        self._model_resolver = create_model_resolver(program.program, options)
        self._redactor = Redactor.from_available_variables(program.secret_names, os.environ, program.api_key_variables)

    async def optimize_machine(self) -> HeldOutResult | None:
        """Return the test of the best candidate, or None if none improves on the validation rows.

        Raises `UsageError` if the search cannot start, and a `budget` error if the original or the test cannot finish.
        """
        await self._preflight()
        try:
            await self._score_original()
            for step_index in range(len(self._original.list_steps())):
                await self._search_examples(step_index)
                await self._search_instructions(step_index)
            for step_index in range(len(self._original.list_steps())):
                await self._search_models(step_index)
            return None if self._best is self._baseline else await self._test_best()
        except InsufficientBudgetError as error:
            hint = "repeat the command with a larger --budget; cached responses are free"
            raise EngineError("budget", f"the budget does not cover validation and the test: {error}; {hint}") from None

    async def _preflight(self) -> None:
        if case_name := await self._original.find_failing_test(self._test_config):
            raise UsageError(f"the machine fails its test `{case_name}`; fix that first, with `engine test`")
        if self._space.teacher:
            await self._space.teacher.preflight()
        for model in self._space.models:
            try:
                program = self._original.edit_step(0, "model", model).linked_program
            except RejectedCandidateError as error:
                raise UsageError(f"invalid --models value {model!r}: {error}") from None
            await self._trial_runner.evaluator.preflight(program, self._trial_runner.suite, Variant())

    async def _score_original(self) -> None:
        rows = self._split.validation
        await self._trial_runner.require_budget(self._original, rows, 2 * len(self._split.test), ())
        self._baseline = self._best = await self._trial_runner.run_trial(self._original, rows)
        self._on_record(TrialRecord(None, "the original", self._baseline.score, reason=_describe_errors(self._best)))

    async def _test_best(self) -> HeldOutResult:
        original = await self._trial_runner.run_trial(self._original, self._split.test)
        optimized = await self._trial_runner.run_trial(self._best.candidate, self._split.test)
        comparisons = compare_pairs([(original.result, optimized.result)])
        comparison = next(item for item in comparisons if item.score == self._trial_runner.score_name)
        return HeldOutResult(original, optimized, comparison)

    async def _search_examples(self, step_index: int) -> None:
        step = self._original.list_steps()[step_index]
        if step.attach or not self._space.example_counts:
            return
        scorer = self._trial_runner.suite.scorers[self._trial_runner.score_name]
        labelled_pool = build_labelled_pool(step, self._split.training, scorer, self._redactor)
        if labelled_pool:
            await self._search_pool(step_index, labelled_pool)
            if len(self._original.list_steps()) == 1:  # its successful runs would only repeat the labels
                return
        with self._record_rejection(step_index, "bootstrapped examples"):
            successes, _ = await self._run_training_rows()
            calls = [call for _, run in successes for call in await self._collect_calls(run, step_index)]
            if not (pool := build_bootstrapped_pool(step, calls)):
                raise RejectedCandidateError("no run that scored well has an answer of this step")
            await self._search_pool(step_index, pool)

    async def _search_pool(self, step_index: int, pool: ExamplePool) -> None:
        counts = sorted({min(count, pool.row_count) for count in self._space.example_counts})
        data = f"./{self._original.get_examples_path(step_index).name}"
        for count, selection in [*((count, "nearest") for count in counts), (counts[len(counts) // 2], "first")]:
            change = f"examples: {count} {selection} of {pool.row_count:,} {pool.origin}"
            with self._record_rejection(step_index, change):
                value = {"data": data, **pool.columns, "count": count, "select": selection}
                candidate = self._best.candidate.edit_step(step_index, "examples", value, pool.text)
                await self._try_candidate(step_index, change, candidate, _has_higher_score)

    async def _search_instructions(self, step_index: int) -> None:
        if not (teacher := self._space.teacher):
            return
        for index in range(self._space.rewrite_count):
            with self._record_rejection(step_index, change := f"system: rewrite {index + 1}"):
                _, failures = await self._run_training_rows()
                offset = index * _MAX_FAILURES % max(len(failures), 1)  # each rewrite sees other failures first
                sample = (failures[offset:] + failures[:offset])[:_MAX_FAILURES]
                if not sample:
                    raise RejectedCandidateError("no training row fails")
                descriptions = [await self._describe_failure(row, run, step_index) for row, run in sample]
                best = self._best.candidate
                steps = self._original.list_steps()[step_index], best.list_steps()[step_index]
                candidate = best.edit_step(step_index, "system", await teacher.rewrite_system(*steps, descriptions))
                await self._try_candidate(step_index, change, candidate, _has_higher_score)

    async def _search_models(self, step_index: int) -> None:
        if not self._space.models:
            return
        resolver = self._model_resolver.enter_machine(self._original.linked_program.program.machine)
        spec = resolver.resolve_for_step(self._original.list_steps()[step_index])
        settings = {key: value for key in _PORTABLE_MODEL_KEYS if (value := getattr(spec, key)) is not None}
        is_better = partial(_is_cheaper_at_score, min_score=self._best.score)
        for model in self._space.models:
            with self._record_rejection(step_index, change := f"model: {model}"):
                value = {"name": model, **settings} if settings else model
                candidate = self._best.candidate.edit_step(step_index, "model", value)
                await self._try_candidate(step_index, change, candidate, is_better)

    async def _try_candidate(
        self, step_index: int, change: str, candidate: Candidate, is_better: Callable[[Trial, Trial], bool]
    ) -> None:
        if case_name := await candidate.find_failing_test(self._test_config):
            raise RejectedCandidateError(f"it fails the test `{case_name}`")
        rows = self._split.validation
        test_count = len(self._split.test)
        self._trial_runner.check_workload([*self._get_test_workload(), (self._best, len(rows))])
        await self._trial_runner.require_budget(candidate, rows, test_count, [(self._baseline, test_count)])
        trial = await self._trial_runner.run_trial(candidate, rows)
        reason = _describe_errors(trial)
        if is_accepted := is_better(trial, self._best):
            self._best = trial
        elif is_better is not _has_higher_score and None in (trial.cost, self._best.cost):
            reason = reason or "a model has no known price; declare an alias with `price` under `models`"
        self._on_record(TrialRecord(self._original.get_step_name(step_index), change, trial.score, is_accepted, reason))

    async def _run_training_rows(self) -> tuple[list[tuple[EvalRow, ScoredRun]], list[tuple[EvalRow, ScoredRun]]]:
        """Run the best candidate on a sample of the training rows, and return its successes and its failures."""
        rows = self._split.training[: len(self._split.validation)]
        if not rows:
            raise RejectedCandidateError("no training row is valid")
        self._trial_runner.check_workload([*self._get_test_workload(), (self._best, 2 * len(rows))])
        trial = await self._trial_runner.run_trial(self._best.candidate, rows)
        runs = [(row, scored_row.runs[0]) for row, scored_row in zip(rows, trial.result.rows, strict=True)]
        values = [run.scores[self._trial_runner.score_name].value for _, run in runs]
        top_value = max(1, *values)
        successes = []
        failures = []
        for (row, run), value in zip(runs, values, strict=True):
            if value >= trial.score and value > 0 and not run.error:
                successes.append((row, run))
            if value < top_value:
                failures.append((row, run))
        return successes, failures

    async def _describe_failure(self, row: EvalRow, run: ScoredRun, step_index: int) -> dict[str, Json]:
        score = run.scores[self._trial_runner.score_name]
        calls = await self._collect_calls(run, step_index)
        description = {
            "user message": calls[-1].prompt if calls else None,
            "answer": calls[-1].output if calls else None,
            "program output": run.output,
            "row": row.columns,
            "score": f"{score.value:g}",
            "reason": run.error or score.error or score.reason,
        }
        return self._redactor.redact(description)

    async def _collect_calls(self, run: ScoredRun, step_index: int) -> list[StepCall]:
        if run.run_id is None:
            return []
        best = self._best.candidate
        stored_run = StoredRun(run.run_id, self._options, best.linked_program)
        return await collect_step_calls(stored_run, best.list_steps()[step_index])

    def _get_test_workload(self) -> Workload:
        return [(trial, len(self._split.test)) for trial in (self._baseline, self._best)]

    @contextmanager
    def _record_rejection(self, step_index: int, change: str) -> Iterator[None]:
        step_name = self._original.get_step_name(step_index)
        try:
            yield
        except RejectedCandidateError as error:
            self._on_record(TrialRecord(step_name, change, reason=str(error)))
        except InsufficientBudgetError as error:
            self._on_record(TrialRecord(step_name, change, reason=f"over budget, with the test's share: {error}"))


def _has_higher_score(trial: Trial, best: Trial) -> bool:
    return trial.score > best.score


def _is_cheaper(trial: Trial, other: Trial) -> bool:
    return trial.cost is not None and other.cost is not None and trial.cost < other.cost


def _is_cheaper_at_score(trial: Trial, best: Trial, min_score: float) -> bool:
    return trial.score >= min_score and trial.result.error_count <= best.result.error_count and _is_cheaper(trial, best)


def _describe_errors(trial: Trial) -> str | None:
    errors = [run.error for row in trial.result.rows for run in row.runs if run.error]
    return f"{len(errors):,} of {trial.result.row_count:,} runs failed, first with {errors[0]}" if errors else None
