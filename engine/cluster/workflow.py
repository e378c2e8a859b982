"""The workflow of one run.

Each command ends its execution and passes the ledger on as data: in the result, or to an idle execution while the run
is paused. So no later release has to replay the steps of a stopped run from Temporal's history.
"""

import asyncio
import math
import sys
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec
from msgspec.structs import replace
from temporalio import workflow
from temporalio.common import SearchAttributeKey
from temporalio.exceptions import ApplicationError

from engine.cluster.dispatch import JobDispatcher, execute_local_job, fetch_state_pages
from engine.cluster.event_codec import encode_events, encode_final_events
from engine.cluster.handler import (
    ActivityHandler,
    HistoryLimit,
    InMemoryJournal,
    build_save_job,
    can_cancel_call,
    get_run_key,
)
from engine.cluster.messages import (
    DELIVER_SIGNAL,
    EVENTS_QUERY,
    MACHINE_FILE_QUERY,
    METADATA_MEMO,
    PAGE_QUERY,
    PROTOCOL_VERSION,
    RESUME_SIGNAL,
    SECRET_VARIABLES_QUERY,
    SNAPSHOT_KEY,
    STATE_KEY,
    WORKFLOW_TYPE,
    CommandResult,
    EventCursor,
    EventPage,
    FetchStateJob,
    JobContext,
    PageRequest,
    PrepareJob,
    PrepareResult,
    RunCommand,
    SavedTurn,
    SecretVariables,
    SessionJob,
    SignalDelivery,
    WorkflowState,
)
from engine.cluster.payloads import MAX_PAYLOAD_BYTES, Offloadable, PayloadLocation
from engine.cluster.secret_placeholders import PlaceholderRedactor
from engine.cluster.sessions import restore_session
from engine.cluster.signal_buffer import SignalBuffer
from engine.cluster.state import build_run_metadata, load_snapshot_program
from engine.cluster.version_1 import Version1Handler
from engine.execution.event_buffer import EventBuffer
from engine.execution.plan import RunPlan
from engine.execution.resume import ReplayResult, prepare_resume
from engine.execution.segment import RunSegment
from engine.language.errors import EngineError, RunStoppedError, UsageError
from engine.ledger.history import RunHistory
from engine.ledger.history_copy import copy_history
from engine.ledger.recording_handler import RecordingHandler
from engine.ledger.records import CANCELLED_END, RunConfig, encode_json
from engine.ledger.replay import ReplayHandler
from engine.ledger.store import RunMetadata
from engine.runtime.abandoned_calls import AbandonedCallHandler
from engine.runtime.assumptions import AssumingHandler
from engine.runtime.conversations import InMemorySession
from engine.runtime.effects import EffectHandler
from engine.runtime.events import Event, RunFinished, strip_request_messages
from engine.runtime.program import LinkedProgram
from engine.tracing import get_instruments
lazy from engine.cluster.tracing import create_workflow_tracer

_MAX_BUFFERED_EVENTS = 2_000
_MAX_FAILURE_MESSAGE_LENGTH = 500
_WAKE_COMMAND_ID = "wake"
_WAKE_RETRY_SECONDS = 60  # after a worker rejected the command, for example because it lacks a secret
_MAX_TIMER_SECONDS = 3650 * 86400


@workflow.defn(name=WORKFLOW_TYPE, sandboxed=False)
class RunWorkflow:
    """Executes the command that starts it or, if that one is idle, the next command that it receives."""

    @workflow.init
    def __init__(self, command: RunCommand) -> None:
        self._active_command = None if command.is_idle else command  # also None after the run has ended
        self._version = command.version
        self._state = command.state or WorkflowState(
            command.previous_execution_id, data_directory=command.data_directory or ""
        )
        self._results: dict[str, CommandResult] = {}  # by command id
        self._dispatcher = JobDispatcher()
        self._event_buffer = EventBuffer(_MAX_BUFFERED_EVENTS, max_bytes=sys.maxsize)
        self._signals = self._state.signals or SignalBuffer()
        previous = command.previous_result
        was_rejected = previous and previous.command_id == _WAKE_COMMAND_ID and previous.rejection
        self._earliest_wake_time = workflow.time() + _WAKE_RETRY_SECONDS if was_rejected else 0
        self._open_journal()
        self._history_limit = HistoryLimit(command.version)

    @workflow.run
    async def execute_run(self, _: RunCommand) -> Offloadable:
        """Return the `CommandResult` of a run that is done. That of a failed run is an `ApplicationError`'s detail."""
        try:
            while True:
                command = await self._wait_for_command()
                result = await self._execute_command(command)
                is_due = result.end_record and self._get_due_time() <= workflow.time()
                if self._needs_continue_as_new() or is_due:
                    self._continue_as_new(command, result, is_idle=False)
                self._results[command.command_id] = result
                self._active_command = None
                if not self._is_paused():
                    return self._close_execution(result)
                if self._version > 1:
                    self._continue_as_new(command, result, is_idle=True)
        except asyncio.CancelledError:
            self._record_cancellation()
            await self._stop_paused_turns()
            raise

    @workflow.signal(name=RESUME_SIGNAL)
    def submit_command(self, command: RunCommand) -> None:
        """Resume the paused run, or reject `command` if another command is active."""
        if self._active_command is None:
            self._active_command = command
            self._version = command.version
        else:
            rejection = f"run {workflow.info().workflow_id} was resumed concurrently"
            self._results[command.command_id] = CommandResult(command.command_id, rejection=rejection)

    @workflow.signal(name=DELIVER_SIGNAL)
    def deliver_signal(self, delivery: SignalDelivery) -> None:
        """Buffer a signal, and continue the run if it is paused for it."""
        received_at = min(delivery.sent_at or math.inf, workflow.time())
        self._signals.add_signal(delivery.name, delivery.payload, delivery.signal_id, received_at)
        if delivery.command and self._active_command is None and self._get_due_time() <= workflow.time():
            self.submit_command(delivery.command)

    @workflow.query(name=EVENTS_QUERY)
    def get_events(self, command_id: str, cursor: EventCursor | None) -> EventPage:
        """Return the events from `cursor` on. Without a `cursor`, return only the current position."""
        execution_id = workflow.info().run_id
        event_count = self._event_buffer.event_count
        if cursor is None:
            start_index = event_count
        elif cursor.execution_id == execution_id:
            start_index = cursor.index
        else:
            start_index = 0
        events, next_index = encode_events(self._event_buffer, start_index)
        return EventPage(
            cursor=EventCursor(execution_id, next_index),
            events=events,
            active_command_id=self._active_command.command_id if self._active_command else None,
            is_finished=command_id in self._results and next_index == event_count,
            has_more=next_index < event_count,
        )

    @workflow.query(name=MACHINE_FILE_QUERY)
    def get_machine_file(self) -> str:
        """Return the path of the run's machine, or an empty string if the run has no ledger."""
        configs = RunHistory(self._state.records).configs
        return configs[-1].file if configs else ""

    @workflow.query(name=SECRET_VARIABLES_QUERY)
    def get_secret_variables(self) -> SecretVariables:
        """Return the variables that a client must redact from a reply."""
        if not (file := self.get_machine_file()):
            return SecretVariables()
        linked_program = load_snapshot_program(file, self._state.snapshot)
        return SecretVariables(linked_program.secret_names, sorted(linked_program.api_key_variables))

    @workflow.query(name=PAGE_QUERY)
    def get_page(self, request: PageRequest) -> bytes:
        """Return one page of the state, the snapshot, an offloaded job or a command's result."""
        if request.key == STATE_KEY:
            content = msgspec.msgpack.encode(self._state)
        elif request.key == SNAPSHOT_KEY:
            content = self._state.snapshot
        else:
            content = self._dispatcher.offloaded_jobs.get(request.key) or encode_json(self._results.get(request.key))
        return content[request.offset : request.offset + MAX_PAYLOAD_BYTES]

    async def _wait_for_command(self) -> RunCommand:
        """Wait for a client's command, or create one when a deadline or a signal makes the run due."""

        def get_wake_time() -> float:
            return max(self._get_due_time(), self._earliest_wake_time)

        while self._active_command is None:
            wake_time = get_wake_time()
            if (seconds := wake_time - workflow.time()) <= 0:
                self.submit_command(RunCommand(_WAKE_COMMAND_ID, version=PROTOCOL_VERSION))
                continue
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda wake_time=wake_time: self._active_command is not None or get_wake_time() != wake_time,  # type: ignore[misc]
                    timeout=None if seconds == math.inf else min(seconds + 0.001, _MAX_TIMER_SECONDS),
                )
        return self._active_command

    def _get_due_time(self) -> float:
        end_record = self._journal.history.end_record
        return self._signals.get_due_time(end_record.requests) if end_record and self._version > 1 else math.inf

    async def _execute_command(self, command: RunCommand) -> CommandResult:
        self._history_limit = HistoryLimit(command.version)
        try:
            await self._fetch_state()
            plan, history, session = await self._prepare_segment(command)
        except EngineError as error:
            if command.source_run_id:
                self._state = WorkflowState(data_directory=self._state.data_directory)
                self._open_journal()
            has_ledger = bool(self._state.records or self._state.previous_execution_id)
            return CommandResult(command.command_id, rejection=error.message, has_ledger=has_ledger)
        self._publish_metadata()
        recorded = self._journal.history
        try:
            await self._execute_segment(plan, history, session, command)
        except EngineError as error:
            stops_run = isinstance(error, RunStoppedError)
            return CommandResult(command.command_id, recorded.end_record, recorded.usage, error.position, stops_run)
        return CommandResult(command.command_id, recorded.end_record, recorded.usage)

    async def _fetch_state(self) -> None:
        """Fetch the state from an execution that closed without passing it on."""
        while execution_id := self._state.previous_execution_id:
            if self._version == 1:
                self._state = msgspec.msgpack.decode(await fetch_state_pages(execution_id), type=WorkflowState)
            else:
                job = FetchStateJob(execution_id, self._state.data_directory)
                self._state = msgspec.convert(await self._dispatcher.execute_job(job, "the ledger"), WorkflowState)
                self._signals = (self._state.signals or SignalBuffer()).merge_signals(self._signals)
                self._open_journal()

    def _open_journal(self) -> None:
        """Create the journal, whose new records then appear in the state."""
        self._journal = InMemoryJournal(self._state.records, self._signals, self._version)
        if self._version > 1:
            self._state.signals = self._signals
        self._state.records = self._journal.history.records

    async def _prepare_segment(self, command: RunCommand) -> tuple[RunPlan, RunHistory, InMemorySession | None]:
        """Return the history with the segment's first records staged. A rejected `command` changes no state."""
        history = RunHistory(self._state.records, clock=workflow.time)
        run_id = workflow.info().workflow_id
        if command.tokenized_inputs:
            history.stage_record("start", command.tokenized_inputs)
        if not history.records:
            raise UsageError(f"run {run_id} never started, so there is nothing to resume")
        state = self._state
        previous_config = history.configs[-1] if history.configs else None
        input_secret_names = history.tokenized_inputs.secret_names
        job = PrepareJob(command.machine, previous_config, command.options, command.default_model, input_secret_names)
        if command.is_scheduled:
            job = replace(job, scheduled_time=_get_scheduled_time())
        prepared = await self._execute_prepare_job(job)
        session = await self._fetch_session(prepared.config.session, history)
        snapshot = prepared.snapshot.encode() if prepared.snapshot else state.snapshot
        nonce = state.nonce or prepared.nonce

        def restore_plan(linked_program: LinkedProgram, config: RunConfig) -> RunPlan:
            redactor = PlaceholderRedactor([*linked_program.secret_names, *input_secret_names], nonce)
            return RunPlan.restore(run_id, linked_program, config, history.tokenized_inputs, redactor)

        async def replay_history(config: RunConfig, edited: LinkedProgram | None) -> ReplayResult:
            plan = restore_plan(edited or load_snapshot_program(config.file, state.snapshot), config)
            return await ReplayResult.from_replay(
                plan, ReplayHandler(history, plan.redactor, session, edited is not None)
            )

        plan = restore_plan(load_snapshot_program(prepared.config.file, snapshot), prepared.config)
        if previous_config:
            await prepare_resume(history, plan, command.replies, command.machine is not None, replay_history)
        self._signals.begin_segment(history)
        if command.source_run_id:
            history = copy_history(history, command.source_run_id, run_id)
        history.stage_record("setup", plan.config)
        self._state = replace(state, records=history.records, snapshot=snapshot, nonce=nonce)
        self._open_journal()
        return plan, history, session

    async def _execute_prepare_job(self, job: PrepareJob) -> PrepareResult:
        if self._version == 1:
            return msgspec.convert(await self._dispatcher.execute_job(job, "prepare"), PrepareResult)
        # A local activity is repeated if its workflow task times out, and `instance_cache` needs the same result.
        nonce = workflow.uuid4().hex[-16:]
        job = replace(job, snapshot=self._state.snapshot, nonce=nonce, data_directory=self._state.data_directory)
        return msgspec.convert(await execute_local_job(job, "prepare"), PrepareResult)

    async def _fetch_session(self, session: str | None, history: RunHistory) -> InMemorySession | None:
        if not session:
            return None
        turns = await self._dispatcher.execute_job(SessionJob(session, self._state.data_directory), "the session")
        return restore_session(msgspec.convert(turns, list[SavedTurn]), get_run_key(history))

    async def _execute_segment(
        self, plan: RunPlan, history: RunHistory, session: InMemorySession | None, command: RunCommand
    ) -> None:
        context = JobContext(
            file=plan.config.file,
            snapshot_hash=plan.config.snapshot_hash,
            workspace=plan.config.workspace,
            data_directory=self._state.data_directory,
            secret_names=list(plan.redactor.secrets),
            api_key_variables=sorted(plan.linked_program.api_key_variables),
            nonce=self._state.nonce,
            session=plan.config.session,
            has_scoped_memories=history.has_scoped_memories,
        )
        live_handler: EffectHandler = ActivityHandler(self._dispatcher, context, plan.redactor, self._journal, session)
        if plan.config.assumed_results:
            live_handler = AssumingHandler(live_handler, plan.config.assumed_results, plan.redactor)
        handler: EffectHandler = RecordingHandler(
            AbandonedCallHandler(live_handler, partial(can_cancel_call, version=command.version)),
            history,
            self._journal,
            plan.redactor,
            session,
            effect_guard=self._history_limit,
        )
        if command.version == 1:
            handler = Version1Handler(handler)
        listeners = [self._handle_event] if command.emit_events else []
        if instruments := get_instruments():
            run_tracer = create_workflow_tracer(*instruments, history, command.trace_context)
            listeners.append(run_tracer.handle_event)
            handler = run_tracer.wrap_handler(handler)
        await RunSegment(plan, history, listeners, clock=workflow.time).run(handler, self._journal)

    def _continue_as_new(self, command: RunCommand, result: CommandResult, is_idle: bool) -> NoReturn:
        next_command = RunCommand(
            command.command_id,
            emit_events=command.emit_events,
            version=PROTOCOL_VERSION,
            trace_context=command.trace_context,
            is_idle=is_idle,
            state=self._state,
            previous_result=self._add_final_events(result),
        )
        metadata = self._build_metadata()
        memo = {METADATA_MEMO: metadata if is_idle else replace(metadata, status="running")}
        workflow.continue_as_new(self._make_offloadable(next_command), memo=memo)

    def _close_execution(self, result: CommandResult) -> Offloadable:
        if self._version > 1:
            self._publish_metadata()
            result = replace(self._add_final_events(result), state=self._state)
        if result.end_record and result.end_record.status == "done":
            return self._make_offloadable(result)
        message = result.end_record.error["message"] if result.end_record else result.rejection
        raise ApplicationError(
            message[:_MAX_FAILURE_MESSAGE_LENGTH],
            self._make_offloadable(result),
            type="EngineError",
            non_retryable=True,
        )

    def _record_cancellation(self) -> None:
        self._active_command = None
        history = self._journal.history
        if history.configs:
            history.stage_record("setup", history.configs[-1])  # as in the local store, where it claims the run
            history.stage_record("end", CANCELLED_END)
            self._publish_metadata()

    async def _stop_paused_turns(self) -> None:
        """Mark the turns that the run saved at a pause as stopped."""
        history = self._journal.history
        if self._version == 1 or not history.configs:
            return
        session = await self._fetch_session(history.configs[-1].session, history)
        for name, turn in session.saved_turns.items() if session else ():
            job = build_save_job(history, self._state.data_directory, name, turn.mark_stopped().to_delta(turn))
            await self._dispatcher.execute_job(job, "the session")

    def _publish_metadata(self) -> None:
        """Update the memo, unless it already says that the run is running."""
        if self._version == 1 or not self._journal.history.configs:
            return
        metadata = self._build_metadata()
        published = workflow.memo_value(METADATA_MEMO, None, type_hint=RunMetadata)
        if not (published and published.machine and published.status == metadata.status == "running"):
            workflow.upsert_memo({METADATA_MEMO: metadata})

    def _build_metadata(self) -> RunMetadata:
        return build_run_metadata(workflow.info().workflow_id, self._state, self._journal.history)

    def _add_final_events(self, result: CommandResult) -> CommandResult:
        cursor = EventCursor(workflow.info().run_id, self._event_buffer.event_count)
        return replace(result, final_events=EventPage(cursor, encode_final_events(self._event_buffer), None, True))

    def _make_offloadable(self, value: object) -> Offloadable:
        return Offloadable(value, PayloadLocation(self._state.data_directory, workflow.info().workflow_id))

    def _handle_event(self, event: Event) -> None:
        if not (isinstance(event, RunFinished) and self._needs_continue_as_new()):
            self._event_buffer.append_event(strip_request_messages(event))

    def _is_paused(self) -> bool:
        end_record = self._journal.history.end_record
        return end_record is not None and end_record.status == "paused"

    def _needs_continue_as_new(self) -> bool:
        """Return whether the run was suspended in order to continue in a new execution."""
        return self._history_limit.needs_continue_as_new and self._is_paused()


def _get_scheduled_time() -> float:
    info = workflow.info()
    key = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")
    return (info.typed_search_attributes.get(key) or info.workflow_start_time).timestamp()
