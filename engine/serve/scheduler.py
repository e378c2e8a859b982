"""A server's background task, which resumes due runs and starts scheduled ones.

All durable state is in the store, so any number of servers can do both, and be killed at any point.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from itertools import takewhile

from engine.language.errors import EngineError, UsageError
from engine.language.schedule import Schedule
from engine.language.times import format_deadline
from engine.ledger.database import StoreError
from engine.ledger.journal import RunConflictError
from engine.ledger.ticks import TickClaim, read_claim, replace_claim
from engine.ledger.waits import list_unleased_due_run_ids
from engine.serve.active_run import ActiveRun
from engine.serve.catalog import ServedMachine
from engine.serve.executor import RunExecutor, logger

# Polling notices the writes of other processes and jumps of the clock, which an event loop timer would miss.
POLL_INTERVAL_SECONDS = 0.25
RETRY_DELAY_SECONDS = 60
_BATCH_SIZE = 10  # runs per machine and poll, so that a backlog does not delay HTTP requests
_MAX_CLOCK_SETBACK_SECONDS = 3 * 3600  # a larger one is a correction, after which a schedule follows the new time


class RunScheduler:
    """Activates, through `executor`, the due and scheduled runs of the machines that `list_machines` returns."""

    def __init__(self, executor: RunExecutor, list_machines: Callable[[], Collection[ServedMachine]]) -> None:
        self._executor = executor
        self._store = executor.store
        self._list_machines = list_machines
        self._retry_times: dict[str, float] = {}  # by run id, on the monotonic clock, in ascending order
        self._reported_overlaps: dict[str, str] = {}  # by schedule, the id of the run that delays it

    async def poll_forever(self) -> None:
        """Call `poll_store` until cancelled. An error is logged once for as long as it repeats."""
        last_message = None
        while True:
            has_backlog = False
            try:
                has_backlog = self.poll_store()
                last_message = None
            except Exception as error:  # if this task ended, the server would silently stop waking runs
                if str(error) != last_message:
                    logger.warning("cannot poll for due runs: %s", error, exc_info=not isinstance(error, UsageError))
                last_message = str(error)
            await asyncio.sleep(0 if has_backlog else POLL_INTERVAL_SECONDS)

    def poll_store(self) -> bool:
        """Activate a batch of runs, and return whether more may be due."""
        self._expire_retry_delays()
        has_backlog = False
        for served in self._list_machines():
            if schedule := served.program.machine.schedule:
                self._advance_schedule(served, schedule)
            if limit := min(_BATCH_SIZE, self._executor.free_slot_count):
                run_ids = list_unleased_due_run_ids(self._store, served.machine.name, self._is_eligible, limit)
                for run_id in run_ids:
                    self._watch_run(self._executor.wake_run(run_id, served))
                has_backlog |= len(run_ids) == limit
        return has_backlog

    def _advance_schedule(self, served: ServedMachine, schedule: Schedule) -> None:
        """Start or recover the run of the claimed tick. Once that has ended, claim the latest tick since."""
        now = time.time()
        claim = read_claim(self._store, served.name)
        if claim is None or claim.tick > now + _MAX_CLOCK_SETBACK_SECONDS:
            replace_claim(self._store, served.name, claim, TickClaim(now, claim.run_id if claim else None))
            return
        is_tick_due = _compute_next_tick(schedule.cron, schedule.timezone, claim.tick) <= now
        if claim.run_id:
            status = self._executor.find_status(claim.run_id)
            if status in (None, "interrupted"):
                self._activate_tick(served, claim.run_id, is_started=status is not None)
                return
            if status in ("running", "paused"):
                if is_tick_due and self._reported_overlaps.get(served.name) != claim.run_id:
                    self._reported_overlaps[served.name] = claim.run_id
                    logger.warning("the schedule of `%s` waits for run %s: it is %s", served.name, claim.run_id, status)
                return
        if is_tick_due and (tick := schedule.find_latest_tick(claim.tick, now)):
            run_id = f"tick-{served.name}-{format_deadline(tick).replace('-', '').replace(':', '')}"
            if replace_claim(self._store, served.name, claim, TickClaim(tick, run_id)):
                self._activate_tick(served, run_id, is_started=False)

    def _activate_tick(self, served: ServedMachine, run_id: str, is_started: bool) -> None:
        executor = self._executor
        if executor.free_slot_count and self._is_eligible(run_id):
            activate_run = executor.take_over_run if is_started else executor.start_scheduled_run
            self._watch_run(activate_run(run_id, served))

    def _is_eligible(self, run_id: str) -> bool:
        return run_id not in self._retry_times and run_id not in self._executor.active_runs

    def _watch_run(self, active_run: ActiveRun) -> None:
        active_run.task.add_done_callback(partial(self._delay_retry, active_run.run_id))

    def _delay_retry(self, run_id: str, task: asyncio.Task[None]) -> None:
        """Skip a run for a while if an error has left it due, such as a missing API key or a full disk."""
        error = None if task.cancelled() else task.exception()
        if error is None or isinstance(error, RunConflictError):
            return
        if isinstance(error, EngineError) and not isinstance(error, UsageError | StoreError):
            return  # the run has failed or been cancelled, so it is no longer due
        self._retry_times[run_id] = time.monotonic() + RETRY_DELAY_SECONDS
        logger.warning("cannot execute run %s; retrying in %d s: %s", run_id, RETRY_DELAY_SECONDS, error)

    def _expire_retry_delays(self) -> None:
        now = time.monotonic()
        for run_id, _ in list(takewhile(lambda item: item[1] <= now, self._retry_times.items())):
            del self._retry_times[run_id]


@lru_cache(maxsize=1024)
def _compute_next_tick(cron: str, timezone: str, after: float) -> float:
    return next(Schedule(cron, timezone).iter_ticks(after), math.inf)
