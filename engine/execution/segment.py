"""One segment of a run: from its start or a resume to its next pause or its end."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from engine.execution.event_dispatcher import EventDispatcher
from engine.execution.plan import RunPlan
from engine.execution.result import Result
from engine.language.errors import EngineError
from engine.ledger.database import StoreError
from engine.ledger.history import RunHistory
from engine.ledger.journal import RecordWriter
from engine.ledger.records import RunEndRecord
from engine.ledger.replay import ReplayMismatch, RunSuspended
from engine.runtime.budget import BudgetTracker
from engine.runtime.effects import EffectHandler
from engine.runtime.events import EventListener, RunFinished, RunStarted

# An error of these kinds is most likely caused by a call's result that a user has just supplied.
_INVALID_VALUE_ERROR_KINDS = ("expression", "input", "output")


class RunSegment:
    """Interprets a plan and records how it ends. It reads no process state, so a Temporal workflow can use it."""

    def __init__(
        self,
        plan: RunPlan,
        history: RunHistory,
        listeners: Sequence[EventListener | None],
        shared_tracker: BudgetTracker | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._plan = plan
        self._history = history
        self._clock = clock
        active_listeners = [listener for listener in listeners if listener]
        self.emit = EventDispatcher(active_listeners, plan, history).dispatch_event if active_listeners else None
        self._budget_tracker = plan.create_budget_tracker(shared_tracker)
        self._budget_tracker.restore_usage(history.usage)

    async def run(
        self,
        handler: EffectHandler,
        journal: RecordWriter | None,
        cleanup: Callable[[], Awaitable[None]] | None = None,
    ) -> Result:
        """Interpret the plan with `handler`. `cleanup` is awaited before the end is recorded or emitted.

        Raises `EngineError` if the run fails.
        """
        plan = self._plan
        start_time = self._clock()
        if self.emit:
            self.emit(RunStarted(plan.run_id, plan.machine_name, self._history.usage))
        try:
            try:
                output = await plan.interpret_with(handler, self._budget_tracker, self.emit)
            except RunSuspended as suspension:
                if suspension.mismatches:
                    raise _create_mismatch_error(suspension.mismatches[0], plan.run_id) from None
                raise
            finally:
                if cleanup:
                    await cleanup()
        except RunSuspended as suspension:
            requests = tuple(
                request if request.run_id else replace(request, run_id=plan.run_id) for request in suspension.requests
            )
            self._record_end(RunEndRecord("paused", requests=requests), journal, start_time)
            return Result(plan.run_id, self._budget_tracker.usage, requests=requests)
        except BaseException as error:
            with suppress(StoreError):  # `error` is the better report; a run with no end record resumes as if killed
                self._record_end(self._describe_failure(error), journal, start_time)
            raise
        self._record_end(RunEndRecord("done", output), journal, start_time)
        return Result(plan.run_id, self._budget_tracker.usage, output)

    def _describe_failure(self, error: BaseException) -> RunEndRecord:
        if not isinstance(error, EngineError):
            return RunEndRecord("interrupted")
        is_invalid_value = error.kind in _INVALID_VALUE_ERROR_KINDS
        return RunEndRecord(
            "failed",
            error=error.to_json(),
            cause_addresses=tuple(error.cause_addresses),
            suspect_addresses=self._history.get_supplied_result_addresses() if is_invalid_value else (),
        )

    def _record_end(self, end: RunEndRecord, journal: RecordWriter | None, start_time: float) -> None:
        run_id = self._plan.run_id
        usage = self._budget_tracker.usage
        seconds = self._history.seconds + self._clock() - start_time
        try:
            if journal:
                end = journal.close(end, usage, seconds) or end
        except StoreError as error:
            error.run_id = run_id
            end = RunEndRecord("failed", error=end.error or error.to_json())
            raise
        finally:
            if self.emit:
                self.emit(RunFinished(run_id, end.status, end.output, end.error, usage, seconds, end.requests))


def _create_mismatch_error(mismatch: ReplayMismatch, run_id: str) -> EngineError:
    message = "this step's request differs from the one in the ledger; `engine resume --edited` continues from here"
    error = EngineError("failed", message, step=mismatch.location.step, position=mismatch.location.position)
    error.run_id = run_id
    return error
