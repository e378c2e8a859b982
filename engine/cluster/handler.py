"""Effect handling inside a workflow. This module reads no file, no environment variable and only the workflow's clock.

A workflow executes an ordinary recorded run whose ledger is in memory. Temporal rebuilds it after a worker dies.
"""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from temporalio import workflow

from engine.cluster.dispatch import JobDispatcher, WorkerLostError, end_workflow_task
from engine.cluster.messages import CallModelJob, CallToolJob, JobContext, ListToolsJob, SavedTurn, SessionJob
from engine.cluster.payloads import MAX_INLINE_RESULT_BYTES
from engine.cluster.signal_buffer import SignalBuffer
from engine.execution.response_cache import SampleCounter
from engine.language import limits
from engine.language.errors import RunStoppedError
from engine.language.values import Json
from engine.ledger.history import RunHistory
from engine.ledger.pending_requests import build_pending_request
from engine.ledger.records import LedgerRecord, RecordKind, RunEndRecord
from engine.ledger.replay import RunSuspended
from engine.runtime.conversations import InMemorySession
from engine.runtime.effects import (
    AuthorizeCall,
    CallModel,
    CallTool,
    CheckRepeat,
    Effect,
    HandlerWrapper,
    ListTools,
    SaveConversation,
    SaveUnfinishedTurn,
    Sleep,
    WaitUntil,
    YieldControl,
)
from engine.runtime.live_handler import LiveHandler
from engine.runtime.mcp_tool import McpToolCaller
from engine.runtime.mcp_types import McpToolSpec
from engine.runtime.model import Done, Error, ModelRequest, Usage
from engine.runtime.model_client import StreamListener
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.session_turn import RunKey, SessionTurn, should_save_turn
from engine.runtime.tool import Tool
from engine.runtime.tool_handler import needs_approval, reject_edited_secrets

# Temporal terminates a workflow at 51,200 events or 50 MB.
MAX_HISTORY_EVENTS = 10_000
MAX_HISTORY_BYTES = 40 * limits.MIB
_EVENTS_PER_EFFECT = 6
_YIELDS_PER_WORKFLOW_TASK = 256


def can_cancel_call(tool: Tool, version: int) -> bool:
    """Return whether a timeout stops `tool`. An activity learns of its cancellation only at a later heartbeat."""
    return bool(tool.metadata.delay_parameter) or version == 1


def get_run_key(history: RunHistory) -> RunKey:
    """Return the key of this workflow's run, whose ledger is `history`, in its session."""
    return history.records[0].timestamp, workflow.info().workflow_id


def build_save_job(history: RunHistory, data_directory: str, name: str, delta: SessionTurn) -> SessionJob:
    """Return the job that saves `delta` for this run's turn of the conversation `name`. The run must have a session."""
    session = history.configs[-1].session
    assert session
    started, run_id = get_run_key(history)
    return SessionJob(session, data_directory, SavedTurn(run_id, name, delta, started))


class InMemoryJournal:
    """A `RecordWriter` that appends to `history`, which starts as a copy of `records`."""

    def __init__(self, records: Iterable[LedgerRecord], signals: SignalBuffer, version: int) -> None:
        self.history = RunHistory(records, clock=workflow.time)
        self.signals = signals
        self.version = version  # of the active `RunCommand`
        self._start_times: dict[str, float] = {}  # by address

    def mark_start(self, address: str) -> None:
        """Measure the effect at `address` on the workflow's clock. Any other clock would differ on every replay."""
        if self.version > 1:
            self._start_times[address] = workflow.time()

    def write_record(self, kind: RecordKind, data: object, synced: bool = False, **fields: Any) -> LedgerRecord:
        now = workflow.time()
        fields["seconds"] = now - self._start_times.pop(fields.get("address", ""), now)
        self.history.stage_record(kind, data, **fields)
        record = self.history.records[-1]
        if record.has_signal:
            self.signals.consume_signal(record)
        return record

    def close(self, end_record: RunEndRecord, usage: Usage, seconds: float) -> None:
        self.write_record("end", end_record.to_delta(self.history.paused_requests) if self.version > 1 else end_record)


class HistoryLimit:
    """An effect guard that rejects new effects when the history nears Temporal's limits. Active effects finish."""

    def __init__(self, version: int) -> None:
        """`version` is that of the active `RunCommand`."""
        self.needs_continue_as_new = False
        self._version = version
        self._has_admitted_effect = False
        self._active_effect_count = 0  # their events are not in the history yet

    def __enter__(self) -> None:
        info = workflow.info()
        event_count = info.get_current_history_length() + self._active_effect_count * _EVENTS_PER_EFFECT
        byte_count = info.get_current_history_size()
        max_byte_count = byte_count + self._active_effect_count * MAX_INLINE_RESULT_BYTES
        is_too_large = self._version > 1 and self._has_admitted_effect and max_byte_count > MAX_HISTORY_BYTES
        if event_count > MAX_HISTORY_EVENTS or is_too_large:
            self.needs_continue_as_new = True
            raise RunSuspended
        if self._version == 1 and byte_count > MAX_HISTORY_BYTES:
            raise RunStoppedError("limit", f"the run's history exceeds {MAX_HISTORY_BYTES // limits.MIB} MiB")
        self._has_admitted_effect = True
        self._active_effect_count += 1

    def __exit__(self, *_: object) -> None:
        self._active_effect_count -= 1


class WorkflowClock:
    """A `Clock` whose time is the workflow's, and whose timers are Temporal's."""

    def get_time(self) -> float:
        return workflow.time()

    async def sleep_until(self, deadline: float) -> None:
        await asyncio.sleep(deadline - workflow.time())


class ActivityHandler(HandlerWrapper):
    """Executes model and tool calls as activities. A `LiveHandler` handles budgets, approvals, timers and races.

    `session` is a read-only copy of the run's session.
    """

    def __init__(
        self,
        dispatcher: JobDispatcher,
        context: JobContext,
        redactor: Redactor,
        journal: InMemoryJournal,
        session: InMemorySession | None,
    ) -> None:
        super().__init__(
            LiveHandler(
                _ActivityModelBackend(dispatcher, context, journal.history),
                Path(context.workspace),
                Path(context.data_directory),
                frozenset(),
                redactor,
                session=session,
                strict_budgets=journal.version > 1,
                wait_store=journal.signals,
                clock=WorkflowClock(),
            )
        )
        self._dispatcher = dispatcher
        self._context = context
        self._redactor = redactor
        self._journal = journal
        self._history = journal.history
        self._session = session
        self._yield_count = 0

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        if isinstance(effect, CallModel | CallTool | Sleep | WaitUntil):
            self._journal.mark_start(effect.location.address)
        match effect:
            case CallTool():
                return await self._call_tool(effect)
            case AuthorizeCall():
                return await self._authorize_call(effect)
            case ListTools():
                return await self._list_tools(effect)
            case CheckRepeat() if self._journal.version == 1:  # it repeated non-idempotent calls under `retry`
                return True
            case SaveConversation() | SaveUnfinishedTurn():
                return await self._save_turn(effect)
            case YieldControl():
                self._yield_count += 1
                if self._yield_count % _YIELDS_PER_WORKFLOW_TASK == 0:
                    return await end_workflow_task()
        return await self.inner.handle_effect(effect)

    async def _save_turn(self, effect: SaveConversation | SaveUnfinishedTurn) -> None:
        if self._session is None:
            return
        saved = self._session.saved_turns.get(effect.name)
        if isinstance(effect, SaveUnfinishedTurn) and (
            self._journal.version == 1 or not should_save_turn(effect.turn, saved, effect.only_if_saved)
        ):
            return
        job = build_save_job(self._history, self._context.data_directory, effect.name, effect.turn.to_delta(saved))
        await self._dispatcher.execute_job(job, effect.location.address)

    async def _authorize_call(self, effect: AuthorizeCall) -> bool:
        """A worker checks the permissions with each call, so a separate job is needed only before asking a user."""
        reject_edited_secrets(effect, self._redactor)
        approval_required = needs_approval(effect.invocation)
        if approval_required:
            job = replace(self._build_tool_job(effect), authorize_only=True)
            await self._dispatcher.execute_job(job, effect.location.address)
        return approval_required

    async def _call_tool(self, effect: CallTool) -> Json:
        tool = effect.invocation.callee
        assert isinstance(tool, Tool)
        if effect.wake_time is not None:  # a Temporal timer survives the death of any worker
            return await self.inner.handle_effect(effect)
        address = effect.location.address
        try:
            return await self._dispatcher.execute_job(self._build_tool_job(effect), address, effect.idempotent)
        except WorkerLostError:
            if effect.idempotent:
                raise
        in_doubt_request = build_pending_request(effect, self._history.current_records[address], self._redactor)
        raise RunSuspended([in_doubt_request])

    async def _list_tools(self, effect: ListTools) -> list[McpToolSpec]:
        specs = await self._dispatcher.execute_job(ListToolsJob(self._context, effect.server), effect.location.address)
        return msgspec.convert(specs, list[McpToolSpec])

    def _build_tool_job(self, effect: AuthorizeCall | CallTool) -> CallToolJob:
        invocation = effect.invocation
        tool = invocation.callee
        assert isinstance(tool, Tool)
        return CallToolJob(
            context=self._context,
            machine_file=effect.location.position.file,
            reference=invocation.reference,
            name=invocation.name,
            arguments=invocation.arguments,
            rules=msgspec.to_builtins(invocation.permissions.rules),
            allowed=sorted(invocation.permissions.allowed),
            sandbox_grants=invocation.permissions.sandbox_grants,
            mcp_caller=tool.call if isinstance(tool.call, McpToolCaller) else None,
            origin=effect.origin if isinstance(effect, CallTool) else None,
        )


class _ActivityModelBackend:
    """A `ModelBackend` that sends each request to a worker. It emits no stream events."""

    def __init__(self, dispatcher: JobDispatcher, context: JobContext, history: RunHistory) -> None:
        repeat_number = history.configs[-1].cache
        self._sample_counter = SampleCounter(repeat_number, history) if repeat_number else None
        self._dispatcher = dispatcher
        self._context = context

    async def complete_request(self, request: ModelRequest, emit: StreamListener) -> Done | Error:
        sample = self._sample_counter.count_request(request) if self._sample_counter else None
        job = CallModelJob(self._context, request, cache_sample=sample)
        response = await self._dispatcher.execute_job(job, request.model.name or "a model")
        if "done" in response:
            return msgspec.convert(response["done"], Done)
        return msgspec.convert(response["error"], Error)
