"""Executing every row of a batch through a `Runner`."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import cast

from msgspec.structs import replace

from engine.batch.identity import BatchIdentity
from engine.batch.row_store import RowResult, RowStore, RowTask
from engine.batch.rows import DataRow, RowSource
from engine.execution.options import RunOptions, normalize_json, parse_budget
from engine.execution.runner import Runner, RunnerUnavailableError
from engine.language import limits
from engine.language.errors import EngineError, UsageError
from engine.language.nodes import Budget
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json, is_too_deep
from engine.ledger.database import StoreError
from engine.runtime.budget import BudgetTracker
from engine.runtime.concurrency import run_concurrently
from engine.runtime.events import Event
from engine.runtime.inputs import resolve_inputs
from engine.runtime.model import Usage
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.tool import Arguments

DEFAULT_CONCURRENCY = 8

type RowEventListener = Callable[[str, Event], object]  # receives a row's run id and an event of that run
type FinalErrorFinder = Callable[[str], Awaitable[Json]]  # returns the error of a run that must not be resumed, or None


def create_shared_tracker(options: RunOptions, owner: str) -> BudgetTracker:
    """Return a tracker for the `budget` option that limits many runs together. Its `time` starts now."""
    budget = parse_budget(options) or Budget()
    tracker = BudgetTracker(replace(budget, steps=None), owner=owner, is_shared=True)
    if budget.time is not None:
        tracker.deadline = time.monotonic() + budget.time
    return tracker


def find_budget_error(tracker: BudgetTracker) -> EngineError | None:
    """Return the error that a model call would raise if `tracker` is exhausted, and otherwise None."""
    try:
        tracker.check_model_budget()
    except EngineError as error:
        return error
    return None


class Batch:
    """One run of a machine for each row of a data file, under one budget."""

    def __init__(
        self,
        linked_program: LinkedProgram,
        reader: RowSource,
        shared_inputs: Mapping[str, Json],
        options: RunOptions,
        local: bool = True,
        budget_tracker: BudgetTracker | None = None,
    ) -> None:
        """`shared_inputs` fill the inputs that a row omits. The `budget` option applies to all rows together.

        A caller that passes a `budget_tracker` for several batches also restores its usage, and locks them.
        Raises `UsageError` for invalid `shared_inputs` or `options`.
        """
        self._linked_program = linked_program
        self._reader = reader
        self._shared_inputs = normalize_json(shared_inputs)
        validate_shared_inputs(linked_program.program.inputs, self._shared_inputs)
        options = {**options, "workspace": options.get("workspace") or "."}  # explicit, so that resumed rows use it
        self.identity = BatchIdentity(linked_program, reader.path, options, local)
        budget = parse_budget(options) or Budget()
        self._is_standalone = budget_tracker is None
        self.budget_tracker = budget_tracker or create_shared_tracker(options, "the batch")
        row_budget = {} if budget.steps is None else {"steps": budget.steps}
        self.row_options: RunOptions = {**options, "run_id": None, "person": None, "budget": row_budget}
        self._redactor = Redactor.from_available_variables(
            linked_program.secret_names, os.environ, linked_program.api_key_variables
        )
        self.row_store = RowStore()
        self.row_count = 0
        self._earlier_row_usage = Usage()
        self.status_counts: Counter[str] = Counter()

    @property
    def usage(self) -> Usage:
        """The usage of this command's rows, including what earlier commands spent on them."""
        return self._earlier_row_usage + self.budget_tracker.usage

    @contextmanager
    def open_rows(self) -> Iterator[None]:
        """Read all rows and lock the batch. Raises `UsageError`, before any row runs, if the file is invalid."""
        with closing(self.row_store):
            inputs = self._linked_program.program.machine.inputs
            from_environment = {name for name, variable in inputs.env.items() if variable in self.identity.environment}
            provided = from_environment | self._shared_inputs.keys()
            required_columns = [name for name in inputs.validator.required if name not in provided]
            for row in self._reader.read_rows(inputs.validator, required_columns):
                self._add_row(row)
            with self.identity.acquire_lock() if self._is_standalone else nullcontext():
                if self._is_standalone:
                    self._restore_usage()
                yield

    async def execute_rows(
        self,
        runner: Runner,
        concurrency: int,
        on_result: Callable[[RowResult], object],
        on_event: RowEventListener | None = None,
        find_final_error: FinalErrorFinder | None = None,
    ) -> None:
        """Start or resume each row's run, and call `on_result` in the order of completion.

        `runner` must charge `budget_tracker`, and have passed `preflight` with `row_options`.
        """
        for rejected_row in self.row_store:
            on_result(rejected_row)
        tasks = self.row_store.iter_tasks()

        async def execute_tasks(_worker_index: int) -> None:
            for task in tasks:
                if find_final_error and (error := await find_final_error(task.run_id)):
                    result = RowResult(task.row, task.run_id, "failed", error=error)
                else:
                    result = await self._execute_row(task, runner, on_event)
                self._record_result(result)
                on_result(result)
                await asyncio.sleep(0)  # collecting a finished row never suspends, which would block Ctrl-C

        worker_count = min(concurrency, self.row_count)
        await run_concurrently(execute_tasks, worker_count, worker_count)

    def get_budget_error(self) -> EngineError | None:
        """Return the error for a row that cannot start because the batch's budget is exhausted."""
        return find_budget_error(self.budget_tracker)

    def _restore_usage(self) -> None:
        """Charge all earlier runs to the budget, but report only those of this command's rows."""
        total = self.identity.get_usage()
        self.budget_tracker.restore_unreported_usage(total)
        if total != Usage():
            run_ids = (task.run_id for task in self.row_store.iter_tasks())
            self._earlier_row_usage = sum(map(self.identity.get_run_usage, run_ids), Usage())

    def _add_row(self, row: DataRow) -> None:
        self.row_count += 1
        program = self._linked_program.program
        values = self._shared_inputs | row.inputs
        # Use the machine's order, so that the order of the columns cannot change a request.
        inputs = {name: values[name] for name in program.inputs.properties if name in values} | values
        try:
            if row.error:
                raise EngineError("input", row.error)
            if is_too_deep(inputs):
                raise EngineError("input", f"the row is nested more than {limits.NESTING_DEPTH} levels deep")
            resolved_inputs = resolve_inputs(program, inputs, self.identity.environment)
        except EngineError as error:
            message = self._redactor.redact(f"{self._reader}:{row.line}: {error.message}")
            self._record_result(
                RowResult(self.row_count, None, "failed", error=EngineError("input", message).to_json())
            )
            return
        row_options = self._redactor.redact(dict(row.options))
        inputs_hash = self.identity.hash_inputs(resolved_inputs | {"": row_options} if row_options else resolved_inputs)
        run_id = self.identity.build_run_id(inputs_hash, self.row_store.count_occurrence(inputs_hash))
        self.row_store.add_task(RowTask(self.row_count, run_id, inputs, row_options))

    async def _execute_row(self, task: RowTask, runner: Runner, on_event: RowEventListener | None) -> RowResult:
        options: RunOptions = {
            **self.row_options,
            **cast(RunOptions, task.options),
            "on_event": partial(on_event, task.run_id) if on_event else None,
        }
        if budget_error := self.get_budget_error():
            status = await runner.get_status(task.run_id, options)
            if status not in ("done", "paused"):
                return RowResult(task.row, task.run_id if status else None, "failed", error=budget_error.to_json())
        try:
            result = await runner.start_or_resume(task.run_id, self._linked_program, task.inputs, options)
        except StoreError, RunnerUnavailableError:
            raise
        except EngineError as error:
            return RowResult(task.row, task.run_id, "failed", error=error.to_json())
        if result.requests:
            return RowResult(task.row, task.run_id, "paused", requests=result.requests)
        return RowResult(task.row, task.run_id, "done", result.output)

    def _record_result(self, result: RowResult) -> None:
        self.row_store.add_result(result)
        self.status_counts[result.status] += 1


def validate_shared_inputs(inputs: SchemaValidator, shared_inputs: Arguments) -> None:
    """Raise `UsageError` for an invalid shared input, which would fail every row."""
    try:
        SchemaValidator(inputs.schema | {"required": []}).validate(shared_inputs)
    except ValidationError as error:
        raise UsageError(f"invalid --input: {error}") from None
