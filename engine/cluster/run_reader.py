"""Listing and inspecting the runs on a cluster."""

import asyncio
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus

from engine.cluster.connection import (
    WorkerLocator,
    query_all_pages,
    suppress_not_found,
    translate_rpc_errors,
)
from engine.cluster.executions import fetch_first_command, is_idle_execution, read_run_metadata, wait_for_execution_end
from engine.cluster.messages import STATE_KEY, WORKFLOW_TYPE, SavedTurn, WorkflowState
from engine.cluster.sessions import fetch_turns, restore_session
from engine.cluster.signal_buffer import SignalBuffer
from engine.cluster.state import build_run_metadata
from engine.execution.stored_run import RecordedRun
from engine.language.errors import UsageError
from engine.ledger.history import RunHistory
from engine.ledger.records import RunStatus
from engine.ledger.store import RunMetadata, verify_chain, verify_snapshot
from engine.runtime.conversations import SessionStore

_START_POLL_SECONDS = 0.5
_LIST_QUERY = f"WorkflowType = '{WORKFLOW_TYPE}' AND ExecutionStatus != 'ContinuedAsNew'"


class ClusterRun(RecordedRun):
    """A run on a cluster, as of the time when it was fetched."""

    def __init__(
        self,
        execution: WorkflowExecutionDescription,
        state: WorkflowState,
        history: RunHistory,
        turns: Sequence[SavedTurn],
    ) -> None:
        summary = build_run_metadata(execution.id, state, history)
        if execution.status == WorkflowExecutionStatus.CANCELED:
            summary = replace(summary, status="cancelled")
        elif summary.status in ("running", "paused") and execution.status != WorkflowExecutionStatus.RUNNING:
            summary = replace(summary, status="interrupted")
        super().__init__(summary, history)
        self.execution = execution
        self.state = state
        self._turns = turns

    def read_snapshot(self, snapshot_hash: str) -> bytes:
        return verify_snapshot(self.state.snapshot, snapshot_hash)

    def verify_snapshots(self) -> None:
        self.read_snapshot(self.config.snapshot_hash)  # a workflow keeps only the current one

    def has_signal(self, signal_id: str | None) -> bool:
        return (self.state.signals or SignalBuffer()).has_signal(signal_id)

    def open_session(self, session: str) -> SessionStore:
        return restore_session(self._turns)


class RunReader:
    """Reads runs from the server at `address`. Its methods raise `UsageError` if a request fails."""

    def __init__(self, client: Client, address: str) -> None:
        self._client = client
        self._address = address
        self.workers = WorkerLocator(client, address)

    async def list_runs(self, status: RunStatus | None, machine: str | None, limit: int) -> list[RunMetadata]:
        """Return the runs that match `status` and `machine`, newest first. A `limit` of -1 means no limit."""
        runs: list[RunMetadata] = []
        seen_run_ids: set[str] = set()
        with translate_rpc_errors(self._address):
            # The server lists open executions first, and then the others by descending close time.
            async for execution in self._client.list_workflows(_LIST_QUERY):
                if execution.close_time and 0 < limit <= len(runs):
                    runs = _sort_newest_first(runs)[:limit]
                    if runs[-1].started > execution.close_time.timestamp():
                        break
                if execution.id in seen_run_ids or not (run := await read_run_metadata(execution)):
                    continue
                seen_run_ids.add(execution.id)
                if status in (None, run.status) and machine in (None, run.machine):
                    runs.append(run)
        return _sort_newest_first(runs)[: limit if limit >= 0 else None]

    async def fetch_run(self, run_id: str, with_session: bool = True) -> ClusterRun:
        """Return the run `run_id`. Raises `LedgerIntegrityError` if its records do not match their hashes."""
        with translate_rpc_errors(self._address):
            execution = await self.describe_execution(run_id)
            state = await self.fetch_state(execution)
            while not state.records and execution.status == WorkflowExecutionStatus.RUNNING:  # it is being prepared
                await asyncio.sleep(_START_POLL_SECONDS)
                execution = await self.describe_execution(run_id)
                state = await self.fetch_state(execution)
            if not state.records:
                raise UsageError(f"run {run_id} never started, so it has no ledger")
            verify_chain(run_id, state.records)
            history = RunHistory(state.records)
            turns = []
            if with_session and (session := history.configs[-1].session):
                await self.workers.wait_for_worker(execution.task_queue)
                turns = await fetch_turns(self._client, session)
        return ClusterRun(execution, state, history, turns)

    async def describe_execution(self, run_id: str) -> WorkflowExecutionDescription:
        """Describe the run's latest execution. Raises `UsageError` if there is none."""
        with suppress_not_found():
            execution = await self._client.get_workflow_handle(run_id).describe()
            if execution.workflow_type == WORKFLOW_TYPE:
                return execution
        raise UsageError(f"there is no run `{run_id}` at {self._address}; on a cluster, pass the full run id")

    async def fetch_state(self, execution: WorkflowExecutionDescription) -> WorkflowState:
        """Return the state of `execution`: from its history if that holds it, and otherwise from a worker."""
        handle = self._client.get_workflow_handle(execution.id, run_id=execution.run_id)
        state = None
        if execution.status in (WorkflowExecutionStatus.COMPLETED, WorkflowExecutionStatus.FAILED):
            result = (await wait_for_execution_end(handle)).result
            state = result.state if result else None
        elif execution.status == WorkflowExecutionStatus.RUNNING and await is_idle_execution(execution):
            state = (await fetch_first_command(handle)).state
        while state is None or state.previous_execution_id:
            if state:
                handle = self._client.get_workflow_handle(execution.id, run_id=state.previous_execution_id)
            await self.workers.wait_for_worker(execution.task_queue)
            state = msgspec.msgpack.decode(await query_all_pages(handle, STATE_KEY), type=WorkflowState)
        return state


def _sort_newest_first(runs: list[RunMetadata]) -> list[RunMetadata]:
    return sorted(runs, key=lambda run: run.started, reverse=True)
