"""The runs that a server executes. Each is a separate task, so it outlives the request that started it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from engine.execution.local_runner import LocalRunner, load_due_run
from engine.execution.options import RunOptions, add_event_listener, get_data_directory
from engine.execution.result import Result
from engine.execution.runner import Inputs
from engine.execution.stored_run import StoredRun
from engine.language.errors import EngineError
from engine.ledger.journal import RunConflictError
from engine.ledger.records import RunStatus
from engine.ledger.store import RunMetadata, RunStore
from engine.runtime.program import LinkedProgram
from engine.serve.active_run import ActiveRun
from engine.serve.catalog import ServedMachine
from engine.serve.event_broadcaster import RunEventListener
from engine.serve.recovery import RecoveryRecord, RecoveryStore

type SegmentExecutor = Callable[[ActiveRun], Awaitable[Result]]

logger = logging.getLogger("engine.serve")
DRAIN_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 0.25  # for a run that another process executes, and for a forced shutdown


class RunExecutor:
    """Executes, recovers and drains a server's runs, with at most `max_concurrency` active at a time.

    Servers with the same `name` recover each other's runs. `validate_machine_file` raises `UsageError` for a machine
    that cannot run in this process. `listener` receives the events of every run.
    `load_deps` returns the `deps` for a session, when a run is resumed without any.
    """

    def __init__(
        self,
        name: str,
        options: RunOptions,
        max_concurrency: int,
        validate_machine_file: Callable[[Path], None],
        listener: RunEventListener | None,
        load_deps: Callable[[str | None], Awaitable[object]] | None = None,
    ) -> None:
        data_directory = get_data_directory(options)
        self.store = RunStore.open_cached(data_directory)
        self.active_runs: dict[str, ActiveRun] = {}
        self.validate_machine_file = validate_machine_file
        self._runner = LocalRunner(
            wrap_handler=lambda run_id, handler: self.active_runs[run_id].wrap_handler(handler),
            continue_due_runs=False,  # queued replies take precedence over a deadline
        )
        # A resumed run keeps its recorded options, so it needs only those that cannot be recorded.
        self._resume_options: RunOptions = {
            "store": data_directory,
            "deps": options.get("deps"),
            "clients": options.get("clients", {}),
            "model": None if isinstance(options.get("model"), str) else options.get("model"),
        }
        self._load_deps = load_deps
        self._recovery_store = RecoveryStore(data_directory / "duties" / name)
        self._max_concurrency = max_concurrency
        self._listener = listener
        self._is_shutting_down = False

    # Queries

    @property
    def free_slot_count(self) -> int:
        """The number of further runs that can be active."""
        return 0 if self._is_shutting_down else max(0, self._max_concurrency - len(self.active_runs))

    def load_run(self, run_id: str) -> StoredRun:
        """Read a run from the store. Raises `UsageError` if it does not exist."""
        return StoredRun(run_id, self._resume_options)

    def get_status(self, metadata: RunMetadata) -> RunStatus:
        """Return the run's status. An active run is `running` even if the store does not say so yet."""
        return "running" if metadata.run_id in self.active_runs else metadata.status

    def find_status(self, run_id: str) -> RunStatus | None:
        """Return the status of the run `run_id`, or None if it is not in the store."""
        metadata = self.store.get_run(run_id)
        return self.get_status(metadata) if metadata else None

    async def wait_until_stopped(self, run_id: str) -> None:
        """Return when the run has stopped or been deleted, or the server is shutting down."""
        while not self._is_shutting_down and self.find_status(run_id) == "running":
            if active_run := self.active_runs.get(run_id):
                await active_run.wait_until_stopped()
            else:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    # Runs that no client requests. They need no recovery record, because the store keeps them due until they stop.
    # Each task raises `RunConflictError` if another process gets the run first.

    def wake_run(self, run_id: str, served: ServedMachine | None = None) -> ActiveRun:
        """Resume a due run. If the run's snapshot equals `served`, it is not linked again."""
        loaded_program = served.machine.linked_program if served else None
        return self._adopt_run(run_id, lambda: load_due_run(run_id, self._resume_options, loaded_program))

    def take_over_run(self, run_id: str, served: ServedMachine) -> ActiveRun:
        """Resume an interrupted run of `served`."""

        def load_interrupted_run() -> StoredRun | None:
            run = StoredRun(run_id, self._resume_options, served.machine.linked_program)
            return run if run.summary.status == "interrupted" and not run.is_cancelled else None

        return self._adopt_run(run_id, load_interrupted_run)

    def start_scheduled_run(self, run_id: str, served: ServedMachine) -> ActiveRun:
        """Start `served` with the inputs of its schedule."""
        machine = served.program.machine
        assert machine.schedule
        options = served.build_run_options(run_id, None)
        inputs = machine.schedule.inputs

        async def start_segment(active_run: ActiveRun) -> Result:
            self.validate_machine_file(machine.path)
            return await self._start_segment(served, inputs, options, active_run)

        return self._activate_run(RecoveryRecord(run_id, str(machine.path)), start_segment, save_record=False)

    # Startup and shutdown

    async def recover_runs(self, machine_files: Collection[str] | None) -> None:
        """Resume the runs that a previous server left unfinished: those of `machine_files`, or all if it is None."""
        for record in self._recovery_store.load_records():
            if machine_files is not None and record.machine_file not in machine_files:
                continue
            status = self.find_status(record.run_id)
            if status == "interrupted" or (status == "paused" and record.replies):
                try:
                    self.validate_machine_file(Path(record.machine_file))
                    await self._activate_run(record, self._resume_segment).wait_until_started()
                except RunConflictError:
                    continue  # another server has recovered it
                except EngineError as error:
                    self._recovery_store.save_record(record)  # to try again at the next startup
                    logger.warning("cannot recover run %s: %s", record.run_id, error)
            elif status != "running":
                self._recovery_store.delete_record(record)

    async def shut_down(self, is_forced: Callable[[], bool]) -> None:
        """Interrupt every active run, and wait until they have stopped. Their recovery records remain.

        Active calls get `DRAIN_TIMEOUT_SECONDS` to finish, or until `is_forced()`.
        """
        self._is_shutting_down = True
        active_runs = list(self.active_runs.values())
        for active_run in active_runs:
            active_run.drain_calls()
        if active_runs:
            logger.info("stopping: active calls get %d s to finish; Ctrl-C interrupts them", DRAIN_TIMEOUT_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                while (tasks := [run.task for run in active_runs if not run.task.done()]) and not is_forced():
                    await asyncio.wait(tasks, timeout=_POLL_INTERVAL_SECONDS)
        for active_run in active_runs:
            active_run.interrupt_task()
        for active_run in active_runs:
            await active_run.wait_until_stopped()

    # Execution

    def _adopt_run(self, run_id: str, load_run: Callable[[], StoredRun | None]) -> ActiveRun:
        """Resume the result of `load_run`, with the replies that a previous server accepted for it."""

        async def resume_segment(active_run: ActiveRun) -> Result:
            if not (run := load_run()):
                raise RunConflictError(f"run {run_id} was resumed concurrently")
            active_run.recovery_record.machine_file = run.config.file
            self.validate_machine_file(Path(run.config.file))
            return await self._resume_loaded_run(run, active_run)

        record = self._recovery_store.find_record(run_id) or RecoveryRecord(run_id, machine_file="")
        return self._activate_run(record, resume_segment, save_record=False)

    def _activate_run(
        self, record: RecoveryRecord, first_segment: SegmentExecutor, save_record: bool = True, deps: object = None
    ) -> ActiveRun:
        if save_record:
            self._recovery_store.save_record(record)
        active_run = ActiveRun(record, self._listener, partial(self._execute_segments, first_segment), deps)
        active_run.task.add_done_callback(lambda _: self._finalize_run(active_run, save_record))
        self.active_runs[record.run_id] = active_run
        return active_run

    async def _execute_segments(self, first_segment: SegmentExecutor, active_run: ActiveRun) -> None:
        """Execute the run until it ends, or pauses on requests that have no queued reply and are not due."""
        result = await first_segment(active_run)
        while result.requests and not self._is_shutting_down:
            if active_run.get_queued_replies(result.requests):
                result = await self._resume_segment(active_run)
            elif run := load_due_run(active_run.run_id, self._resume_options):
                result = await self._resume_loaded_run(run, active_run)
            else:
                break

    async def _start_segment(
        self, served: ServedMachine, inputs: Inputs, options: RunOptions, active_run: ActiveRun
    ) -> Result:
        run_options = add_event_listener(options, active_run.handle_event)
        return await self._runner.start(served.machine.linked_program, inputs, run_options)

    async def _resume_segment(self, active_run: ActiveRun) -> Result:
        run = self.load_run(active_run.run_id)
        if run.is_cancelled:
            raise RunConflictError(f"run {run.run_id} was cancelled concurrently")
        return await self._resume_loaded_run(run, active_run)

    async def _resume_loaded_run(
        self, run: StoredRun, active_run: ActiveRun, edited: LinkedProgram | None = None
    ) -> Result:
        replies = []
        if active_run.recovery_record.replies:
            replies = active_run.get_queued_replies(await run.get_pending_requests())
        options = await self._build_resume_options(run, active_run)
        return await self._runner.resume_stored_run(run, replies, edited, options)

    async def _build_resume_options(self, run: StoredRun, active_run: ActiveRun) -> RunOptions:
        options = add_event_listener(self._resume_options, active_run.handle_event)
        deps = active_run.deps
        if deps is None and self._load_deps:
            deps = await self._load_deps(run.config.session)
        if deps is not None:
            options["deps"] = deps
        return options

    def _finalize_run(self, active_run: ActiveRun, has_saved_record: bool) -> None:
        error = None if active_run.task.cancelled() else active_run.task.exception()
        del self.active_runs[active_run.run_id]
        active_run.mark_stopped(error)
        if error and not isinstance(error, EngineError):
            logger.error("run %s stopped with an unexpected exception", active_run.run_id, exc_info=error)
        if has_saved_record or not active_run.startup_error:  # otherwise any record belongs to another server
            with suppress(EngineError):  # a store failure, which any client that reads the run receives too
                self._record_stop(active_run)

    def _record_stop(self, active_run: ActiveRun) -> None:
        """Delete the recovery record unless the run must be recovered."""
        metadata = self.store.get_run(active_run.run_id)
        status = self.get_status(metadata) if metadata else None
        # If it is `running`, another server has taken it over. A pause during shutdown may leave replies to apply.
        paused_during_shutdown = status == "paused" and self._is_shutting_down and not active_run.startup_error
        if status not in ("interrupted", "running") and not paused_during_shutdown:
            self._recovery_store.delete_record(active_run.recovery_record)
        if metadata and not active_run.startup_error:
            logger.info("%s %s %s", metadata.run_id, metadata.machine, status)
