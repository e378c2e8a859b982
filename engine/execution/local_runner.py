"""The runner that executes runs in this process."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from engine.execution.cancellation import cancel_stored_run, run_until_cancelled
from engine.execution.fork import plan_fork
from engine.execution.options import (
    RunOptions,
    build_run_config,
    get_data_directory,
    get_event_listener,
    is_stored,
    normalize_replies,
    reject_unknown_options,
    resolve_run_id,
)
from engine.execution.plan import RunPlan
from engine.execution.preflight import get_shared_providers, preflight_models
from engine.execution.response_cache import CachingBackend, SampleCounter, open_response_cache
from engine.execution.result import Result
from engine.execution.resume import find_blocked_branches
from engine.execution.runner import Inputs, Runner
from engine.execution.segment import RunSegment
from engine.execution.signals import prepare_payload
from engine.execution.snapshot import create_snapshot
from engine.execution.stored_run import StoredRun
from engine.language.errors import UsageError
from engine.language.values import Json, json_equals
from engine.ledger.history import RunHistory
from engine.ledger.history_cache import cache_history
from engine.ledger.history_copy import copy_history
from engine.ledger.journal import Journal, RunCancelledError, RunConflictError
from engine.ledger.recording_handler import RecordingHandler
from engine.ledger.records import RunStatus
from engine.ledger.sessions import StoredSession
from engine.ledger.store import RunStore
from engine.ledger.waits import insert_signal, is_run_due
from engine.models import ProviderRouter
from engine.runtime.abandoned_calls import AbandonedCallHandler
from engine.runtime.assumptions import AssumingHandler
from engine.runtime.budget import BudgetTracker
from engine.runtime.effects import EffectHandler
from engine.runtime.live_handler import LiveHandler
from engine.runtime.memory_store import MemoryStore
from engine.runtime.pauses import Reply
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor
from engine.tools.deps import require_deps
from engine.tools.mcp.pool import McpConnectionPool
from engine.tracing import create_run_tracer


class LocalRunner(Runner):
    """Executes runs on the current event loop, and records them in the store that their options name."""

    def __init__(
        self,
        shared_tracker: BudgetTracker | None = None,
        wait_for_rate_limits: bool = False,
        wrap_handler: Callable[[str, EffectHandler], EffectHandler] | None = None,
        continue_due_runs: bool = True,
    ) -> None:
        """Every run also charges `shared_tracker`.

        With `wait_for_rate_limits`, `preflight` makes this event loop's model calls queue behind an HTTP 429.
        `wrap_handler` takes a run's id and the handler of a segment, and returns the handler to use.
        Without `continue_due_runs`, a run that is already due when it pauses is returned as paused.
        """
        self._shared_tracker = shared_tracker
        self._wait_for_rate_limits = wait_for_rate_limits
        self._wrap_handler = wrap_handler
        self._continue_due_runs = continue_due_runs

    async def start(self, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions) -> Result:
        return await self._execute_run(RunPlan.create(linked_program, inputs, options), RunHistory(), options)

    async def resume(
        self, run_id: str, replies: Sequence[Reply], edited: LinkedProgram | None, options: RunOptions
    ) -> Result:
        return await self.resume_stored_run(StoredRun(run_id, options), replies, edited, options)

    async def start_or_resume(
        self, run_id: str, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions
    ) -> Result:
        if await self.get_status(run_id, options):
            run = StoredRun(run_id, options, linked_program)
            if run.is_cancelled:
                raise RunCancelledError(run_id)
            return await self.resume_stored_run(run, (), None, options)
        return await self.start(linked_program, inputs, {**options, "run_id": run_id})

    async def send_signal(
        self, run_id: str, name: str, payload: Json, signal_id: str | None, options: RunOptions
    ) -> Result | None:
        reject_unknown_options(options)
        run = StoredRun(run_id, options)
        if any(request.signal == name for request in run.history.paused_requests):
            run.require_deps(options)  # before the signal is stored, so that the caller can send it again
        if not run.has_signal(signal_id):
            insert_signal(run.store, run.run_id, name, prepare_payload(run, name, payload, signal_id), signal_id)
        return await self.resume_if_due(run.run_id, options)

    async def resume_if_due(self, run_id: str, options: RunOptions) -> Result | None:
        """Continue the run if its deadline has passed or its signal has arrived.

        Returns None if it is not due, or if another process continues it.
        """
        with suppress(RunConflictError):
            if run := load_due_run(run_id, options):
                return await self.resume_stored_run(run, (), None, options)
        return None

    async def cancel(self, run_id: str, options: RunOptions) -> None:
        run = StoredRun(run_id, options)
        await cancel_stored_run(run.store, run.run_id)

    async def get_status(self, run_id: str, options: RunOptions) -> RunStatus | None:
        summary = RunStore.open_cached(get_data_directory(options)).get_run(run_id)
        return summary.status if summary else None

    async def preflight(self, linked_program: LinkedProgram, options: RunOptions) -> None:
        Redactor.from_environment(linked_program.secret_names, os.environ)  # raises for a missing secret
        require_deps(linked_program.program, options.get("deps"))
        config = build_run_config(linked_program.program, options)
        if config.cache:
            open_response_cache(get_data_directory(options))
        shared_budget = self._shared_tracker.budget if self._shared_tracker else None
        backend = await preflight_models(linked_program.program, config, options, shared_budget)
        if self._wait_for_rate_limits and isinstance(backend, ProviderRouter):
            backend.enable_rate_limiting()

    def validate_request(self, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions) -> None:
        """Raise `UsageError` if `start` would reject `inputs` or `options`."""
        RunPlan.create(linked_program, inputs, options)

    def is_same_request(
        self, run: StoredRun, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions
    ) -> bool:
        """Return whether `run` was started with these inputs and this session."""
        plan = RunPlan.create(linked_program, inputs, options)
        return (
            json_equals(plan.redactor.tokenize(plan.inputs).value, run.inputs)
            and plan.config.session == run.config.session
        )

    async def resume_stored_run(
        self, run: StoredRun, replies: Sequence[Reply], edited: LinkedProgram | None, options: RunOptions
    ) -> Result:
        """Like `resume`, for a caller that has already read the run."""
        reject_unknown_options(options)
        replies = normalize_replies(replies)
        for reply in replies:
            if reply.run_id not in (None, run.run_id):
                raise UsageError(f"a reply is to a request of run {reply.run_id}, not of run {run.run_id}")
        if run.summary.status == "running":
            raise RunConflictError(f"run {run.run_id} is still running in a live process")
        end = run.history.end_record
        if end and end.status == "done" and not (edited or replies):
            return Result(run.run_id, run.history.usage, end.output)
        if end and end.status == "done":  # its ledger stays as it is, so the edit makes a new run
            run_id = resolve_run_id(options)
            plan = await run.plan_resume(replies, edited, {**options, "run_id": None}, run_id)
            return await self._execute_run(plan, copy_history(run.history, run.run_id, run_id), options)
        plan = await run.plan_resume(replies, edited, options)
        return await self._execute_run(plan, run.history, options)

    async def fork_stored_run(
        self, source: StoredRun, step: str, edited: LinkedProgram | None, options: RunOptions
    ) -> Result:
        """Execute a new run that has the results of `source` from before `step`. Raises as `start` does."""
        reject_unknown_options(options)
        if source.summary.status == "running":
            raise RunConflictError(f"run {source.run_id} is still running in a live process")
        plan, history = await plan_fork(source, step, edited, options)
        return await self._execute_run(plan, history, options)

    async def _execute_run(self, plan: RunPlan, history: RunHistory, options: RunOptions) -> Result:
        """Execute a segment, and another for as long as a signal or a deadline came while the last one was running."""
        result = await self._execute_segment(plan, history, options)
        if not self._continue_due_runs:
            return result
        with suppress(RunConflictError):
            while result.requests and (run := load_due_run(plan.run_id, options, plan.linked_program)):
                resume_options: RunOptions = {**options, "run_id": None}
                plan = await run.plan_resume((), None, resume_options)
                result = await self._execute_segment(plan, run.history, resume_options)
        return result

    async def _execute_segment(self, plan: RunPlan, history: RunHistory, options: RunOptions) -> Result:
        require_deps(plan.linked_program.program, options.get("deps"))
        tracer = create_run_tracer(history, plan.config.session)
        listeners = [tracer.handle_event if tracer else None, get_event_listener(options)]
        segment = RunSegment(plan, history, listeners, self._shared_tracker)
        model_backend = await preflight_models(plan.linked_program.program, plan.config, options)
        data_directory = get_data_directory(options)
        store = RunStore.open_cached(data_directory) if is_stored(options) else None
        session = StoredSession(store, plan.config.session, plan.run_id) if store and plan.config.session else None
        journal = _open_journal(store, plan, history) if store else None
        if plan.config.cache:
            sample_counter = SampleCounter(plan.config.cache, history)
            cache = open_response_cache(data_directory)
            model_backend = CachingBackend(model_backend, cache, plan.redactor, sample_counter.count_request)
        mcp_pool = McpConnectionPool()
        handler: EffectHandler = LiveHandler(
            model_backend,
            Path(plan.config.workspace),
            data_directory,
            plan.linked_program.source_files,
            plan.redactor,
            segment.emit,
            options.get("person"),
            mcp_pool,
            session,
            MemoryStore(plan.machine_name, plan.config.session, store is not None, history.has_scoped_memories),
            wait_store=journal.waits if journal else None,
            deps=options.get("deps"),
            embedding_backend=model_backend
            if isinstance(model_backend, ProviderRouter)
            else await get_shared_providers(),
        )
        handler = AbandonedCallHandler(handler)
        if plan.config.assumed_results:
            handler = AssumingHandler(handler, plan.config.assumed_results, plan.redactor)
        if journal:
            blocked_branches = None if options.get("person") else find_blocked_branches(history, plan)
            handler = RecordingHandler(
                handler, history, journal, plan.redactor, session, blocked_branches=blocked_branches
            )
        if self._wrap_handler:
            handler = self._wrap_handler(plan.run_id, handler)
        if tracer:
            handler = tracer.wrap_handler(handler)
        execution = segment.run(handler, journal, mcp_pool.aclose)
        result = await (run_until_cancelled(execution, journal) if journal else execution)
        if store and result.requests and history.persisted_count:
            cache_history(store, plan.run_id, history)
        return result


def load_due_run(run_id: str, options: RunOptions, loaded_program: LinkedProgram | None = None) -> StoredRun | None:
    """Return the run if it is due and stopped."""
    if not is_run_due(RunStore.open_cached(get_data_directory(options)), run_id):
        return None
    run = StoredRun(run_id, options, loaded_program)
    # The run is checked again, because another process may have continued it in the meantime.
    is_stopped = run.summary.status in ("paused", "interrupted") and not run.is_cancelled
    return run if is_stopped and is_run_due(run.store, run_id) else None


def _open_journal(store: RunStore, plan: RunPlan, history: RunHistory) -> Journal:
    """Take the run's lease and write the records that begin a segment."""
    snapshot = create_snapshot(plan.linked_program, plan.redactor)
    if not history.records:
        history.stage_record("start", plan.redactor.tokenize({"inputs": plan.inputs, "environment": plan.environment}))
    history.stage_record("setup", replace(plan.config, snapshot_hash=snapshot.content_hash))
    return Journal(store, plan.run_id, plan.machine_name, history, snapshot.content)
