"""Executing and scoring rows. Each repeat of a variant is a batch, and so are the calls of each judge machine."""

import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from engine.batch.executor import DEFAULT_CONCURRENCY, Batch, RowEventListener
from engine.batch.row_store import RowResult
from engine.batch.rows import DataRow
from engine.evaluation.dataset import EvalRow, hash_value
from engine.evaluation.matrix import Variant
from engine.evaluation.report import Score, ScoredRow, ScoredRun, VariantResult
from engine.evaluation.scoring import parse_verdict, score_expression, score_with_function
from engine.evaluation.side_effects import reject_side_effects
from engine.evaluation.suite import ExpressionScorer, Judge, Suite
from engine.evaluation.summary import summarize_latency, summarize_score
from engine.evaluation.trajectory import collect_calls
from engine.execution.options import RunOptions, get_allowed_capabilities, get_data_directory
from engine.execution.runner import Runner
from engine.execution.stored_run import RecordedRun, StoredRun
from engine.language.errors import EngineError
from engine.language.validation import SchemaValidator
from engine.language.values import Json
from engine.ledger.store import RunMetadata, RunStore
from engine.runtime.budget import BudgetTracker
from engine.runtime.concurrency import run_concurrently
from engine.runtime.inputs import resolve_inputs
from engine.runtime.model import Usage
from engine.runtime.model_resolver import list_model_aliases
from engine.runtime.permissions import Permissions
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.tool import Tool, ToolContext
from engine.testing.stubs import iter_stub_names


class EvaluationListener(Protocol):
    """Receives the progress of an evaluation."""

    def start_batch(self, batch: Batch, title: str) -> None:
        """Called before the rows of `batch` run."""
        ...

    def handle_row_result(self, result: RowResult) -> None:
        """Called when a row of the current batch has ended."""
        ...


class _RowList(Struct, frozen=True):
    """A `RowSource` for rows that have already been read."""

    path: Path
    rows: Sequence[DataRow]

    def __str__(self) -> str:
        return self.path.name

    def read_rows(self, inputs: SchemaValidator, required_columns: Collection[str]) -> Iterator[DataRow]:
        return iter(self.rows)


class _RunOutcome(Struct, frozen=True):
    result: RowResult
    usage: Usage
    seconds: float | None
    error: str | None
    is_unfinished: bool  # repeating the command, after a reply or with a larger budget, continues it


class _Totals(Struct):
    usage: Usage = Usage()
    judge_usage: Usage = Usage()
    unfinished_count: int = 0
    runs: list[list[ScoredRun]] = field(default_factory=list)  # by repeat, then by row


class Evaluator:
    """Evaluates any number of programs through `runner`, which must charge `budget_tracker`.

    Run ids start with `evaluation_id`, so an evaluator with the same id resumes the runs of an earlier one. `options`
    apply to every run; the cache is on unless they turn it off. A runner that does not use the local store needs
    `fetch_run`.
    """

    def __init__(
        self,
        evaluation_id: str,
        runner: Runner,
        budget_tracker: BudgetTracker,
        options: RunOptions,
        concurrency: int = DEFAULT_CONCURRENCY,
        fetch_run: Callable[[str], Awaitable[RecordedRun]] | None = None,
        listener: EvaluationListener | None = None,
        on_event: RowEventListener | None = None,
    ) -> None:
        self._evaluation_id = evaluation_id
        self._runner = runner
        self._budget_tracker = budget_tracker
        self._options = options
        self._concurrency = concurrency
        self._fetch_run = fetch_run
        self._listener = listener
        self._on_event = on_event
        self._data_directory = get_data_directory(options)
        if not fetch_run and (store := RunStore.open_existing(self._data_directory)):
            budget_tracker.restore_unreported_usage(store.sum_usage(f"{evaluation_id}.") or Usage())

    async def preflight(self, linked_program: LinkedProgram, suite: Suite, variant: Variant) -> None:
        """Raise `UsageError` for a condition that would fail every row, or for a side effect that nobody approved."""
        allowed = get_allowed_capabilities(self._options)
        reject_side_effects(linked_program.program, suite.spec, allowed)
        await self._runner.preflight(linked_program, variant.apply_options(self._get_options(linked_program)))
        for judge_program in suite.judge_programs:
            reject_side_effects(judge_program.program, suite.spec, allowed, is_judge=True)
            await self._runner.preflight(judge_program, self._get_judge_options(judge_program))

    async def evaluate_rows(
        self,
        linked_program: LinkedProgram,
        suite: Suite,
        rows: Sequence[EvalRow],
        variant: Variant | None = None,
        repeat_count: int = 1,
    ) -> VariantResult:
        """Run `linked_program` on each of `rows`, of which there must be at least one, and score it with `suite`.

        Raises `UsageError` as `preflight` does. A failure of a row or a judge is part of the result.
        """
        variant = variant or Variant()
        await self.preflight(linked_program, suite, variant)
        totals = _Totals()
        for repeat_number in range(1, repeat_count + 1):
            title = " ".join(filter(None, [suite.spec.name, variant.label]))
            title += f" ({repeat_number}/{repeat_count})" if repeat_count > 1 else ""
            await self._evaluate_repeat(linked_program, suite, rows, variant, repeat_number, title, totals)
        redactor = _create_redactor(linked_program)
        scored_rows = [
            ScoredRow(row.line, row.key, row.digest, redactor.redact(row.inputs), redactor.redact(list(runs)))
            for row, *runs in zip(rows, *totals.runs, strict=True)
        ]
        return VariantResult(
            eval_name=suite.spec.name,
            settings=redactor.redact(variant.settings),
            row_count=len(rows),
            repeat_count=repeat_count,
            error_count=sum(run.error is not None for runs in totals.runs for run in runs),
            unfinished_count=totals.unfinished_count,
            scores={
                name: summarize_score(scored_rows, name, isinstance(scorer, ExpressionScorer) and scorer.is_categorical)
                for name, scorer in suite.scorers.items()
            },
            usage=totals.usage,
            judge_usage=totals.judge_usage,
            latency=summarize_latency(scored_rows),
            rows=scored_rows,
        )

    async def _evaluate_repeat(
        self,
        linked_program: LinkedProgram,
        suite: Suite,
        rows: Sequence[EvalRow],
        variant: Variant,
        repeat_number: int,
        title: str,
        totals: _Totals,
    ) -> None:
        data_rows = [_prepare_row(suite, row, variant) for row in rows]
        options = variant.apply_options(self._get_options(linked_program))
        outcomes = await self._execute_batch(linked_program, suite, data_rows, options, repeat_number, title)
        totals.usage = sum((outcome.usage for outcome in outcomes), totals.usage)
        totals.unfinished_count += sum(outcome.is_unfinished for outcome in outcomes)
        call_names = sorted(set(iter_stub_names(linked_program.program))) if suite.uses_calls else None
        variables = {}  # by row index, for the runs that are done
        for index, outcome in enumerate(outcomes):
            if not outcome.error:
                inputs = resolve_inputs(linked_program.program, data_rows[index].inputs, os.environ)
                variables[index] = {"input": inputs, "output": outcome.result.output, "row": rows[index].columns}
                if call_names is not None:
                    run = await self._open_run(str(outcome.result.run_id), linked_program)
                    variables[index]["calls"] = await collect_calls(run, call_names)
        variables = dict(zip(variables, _create_redactor(linked_program).redact([*variables.values()]), strict=True))
        scores: dict[str, dict[int, Score]] = {}
        for name, scorer in suite.scorers.items():
            if isinstance(scorer, ExpressionScorer):
                scores[name] = {index: score_expression(scorer, values) for index, values in variables.items()}
                continue
            judge_rows = [_prepare_judge_row(scorer, rows[index].line, values) for index, values in variables.items()]
            if isinstance(scorer.callee, Tool):
                verdicts = await self._call_function(scorer.callee, judge_rows)
            else:
                judge_title = f"{title}, judging {name}"
                verdicts = await self._call_judge(scorer.callee, suite, judge_rows, repeat_number, judge_title, totals)
            scores[name] = dict(zip(variables, verdicts, strict=True))
        totals.runs.append(
            [
                ScoredRun(
                    outcome.result.run_id,
                    {name: by_index.get(index) or Score(0.0) for name, by_index in scores.items()},
                    None if outcome.error else outcome.result.output,
                    outcome.error,
                    outcome.seconds,
                )
                for index, outcome in enumerate(outcomes)
            ]
        )

    async def _call_function(self, tool: Tool, rows: Sequence[DataRow]) -> list[Score]:
        workspace = Path(self._options.get("workspace") or ".").resolve()
        context = ToolContext(workspace, self._data_directory, frozenset(), Permissions.from_rules({}))

        async def score_row(index: int) -> Score:
            row = rows[index]
            return Score(0.0, error=row.error) if row.error else await score_with_function(tool, row.inputs, context)

        return await run_concurrently(score_row, len(rows), self._concurrency)

    async def _call_judge(
        self,
        judge: LinkedProgram,
        suite: Suite,
        rows: Sequence[DataRow],
        repeat_number: int,
        title: str,
        totals: _Totals,
    ) -> list[Score]:
        outcomes = await self._execute_batch(judge, suite, rows, self._get_judge_options(judge), repeat_number, title)
        totals.judge_usage = sum((outcome.usage for outcome in outcomes), totals.judge_usage)
        totals.unfinished_count += sum(outcome.is_unfinished for outcome in outcomes)
        return [
            replace(
                Score(0.0, error=outcome.error) if outcome.error else parse_verdict(outcome.result.output),
                judge_run_id=outcome.result.run_id,
            )
            for outcome in outcomes
        ]

    async def _execute_batch(
        self,
        linked_program: LinkedProgram,
        suite: Suite,
        rows: Sequence[DataRow],
        options: RunOptions,
        repeat_number: int,
        title: str,
    ) -> list[_RunOutcome]:
        batch_options: RunOptions = {
            **options,
            "run_id": f"{self._evaluation_id}.{hash_value(title)[:8]}",
            "cache": repeat_number if options.get("cache", True) else False,
        }
        source = _RowList(suite.spec.data.value, rows)
        batch = Batch(linked_program, source, {}, batch_options, not self._fetch_run, self._budget_tracker)
        with batch.open_rows():
            if self._listener:
                self._listener.start_batch(batch, title)
            on_result = self._listener.handle_row_result if self._listener else lambda _: None
            await batch.execute_rows(self._runner, self._concurrency, on_result, self._on_event, self._find_final_error)
            results = list(batch.row_store)
        is_exhausted = batch.get_budget_error() is not None

        async def describe_result(index: int) -> _RunOutcome:
            result = results[index]
            metadata = await self._get_metadata(result.run_id) if result.run_id else None
            usage = metadata.usage if metadata else Usage()
            seconds = metadata.seconds + (usage.saved_seconds or 0) if metadata else None
            if result.requests:
                return _RunOutcome(result, usage, seconds, f"paused: {result.requests[0].prompt}", True)
            if not (error := result.error):
                return _RunOutcome(result, usage, seconds, None, False)
            message = str(EngineError(error["kind"], error["message"], step=error["step"]))
            return _RunOutcome(result, usage, seconds, message, is_exhausted and error["kind"] == "budget")

        return await run_concurrently(describe_result, len(results), self._concurrency)

    async def _find_final_error(self, run_id: str) -> Json:
        """Only a run that a budget stopped is resumed: a second attempt at any other would inflate the score."""
        metadata = await self._get_metadata(run_id)
        if metadata is None or metadata.status != "failed":
            return None
        end_record = (await self._open_run(run_id)).history.end_record
        error = end_record.error if end_record else None
        return error if error and error["kind"] != "budget" else None

    async def _get_metadata(self, run_id: str) -> RunMetadata | None:
        if not self._fetch_run:
            return RunStore.open_cached(self._data_directory).get_run(run_id)
        return (await self._fetch_run(run_id)).summary if await self._runner.get_status(run_id, {}) else None

    async def _open_run(self, run_id: str, linked_program: LinkedProgram | None = None) -> RecordedRun:
        return await self._fetch_run(run_id) if self._fetch_run else StoredRun(run_id, self._options, linked_program)

    def _get_options(self, linked_program: LinkedProgram) -> RunOptions:
        """Return the options without the overrides of aliases that only another program has."""
        aliases = list_model_aliases(linked_program.program)
        overrides = {alias: name for alias, name in self._options.get("models", {}).items() if alias in aliases}
        return {**self._options, "models": overrides}

    def _get_judge_options(self, judge: LinkedProgram) -> RunOptions:
        """A judge keeps its own model, so that every variant is measured with the same one."""
        options = self._get_options(judge)
        return {**options, "model": None} if judge.program.machine.model else options


def _prepare_row(suite: Suite, row: EvalRow, variant: Variant) -> DataRow:
    if row.error:
        return DataRow(row.line, error=row.error)
    try:
        assumptions = suite.spec.assumptions
        options: RunOptions = {"assuming": assumptions.evaluate({"row": row.columns})} if assumptions else {}
    except EngineError as error:
        return DataRow(row.line, error=f"in `assuming`: {error.message}")
    return DataRow(row.line, suite.spec.inputs | row.inputs | variant.inputs, options=options)


def _prepare_judge_row(judge: Judge, line: int, variables: dict[str, Json]) -> DataRow:
    try:
        arguments = judge.arguments.evaluate(variables)
    except EngineError as error:
        return DataRow(line, error=error.message)
    return DataRow(line, arguments) if isinstance(arguments, dict) else DataRow(line, error="`with` must be an object")


def _create_redactor(linked_program: LinkedProgram) -> Redactor:
    return Redactor.from_available_variables(linked_program.secret_names, os.environ, linked_program.api_key_variables)
