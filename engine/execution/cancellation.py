"""Cancelling a stored run, which another process may be executing."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from engine.execution.result import Result
from engine.language.errors import EngineError, UsageError
from engine.ledger.journal import Journal, RunCancelledError, RunConflictError
from engine.ledger.sessions import StoredSession
from engine.ledger.status import record_cancellation, request_cancellation
from engine.ledger.store import RunStore

_POLL_SECONDS = 0.5
_STOP_POLL_SECONDS = 0.05
_STOP_TIMEOUT_SECONDS = 10


async def cancel_stored_run(store: RunStore, run_id: str) -> None:
    """Cancel the run, and wait up to `_STOP_TIMEOUT_SECONDS` for a process that is executing it to stop.

    Raises `UsageError` if the run is done.
    """
    loop = asyncio.get_running_loop()
    stop_deadline = loop.time() + _STOP_TIMEOUT_SECONDS
    while (metadata := store.find_run(run_id)).status != "cancelled":
        if metadata.status == "done":
            raise UsageError(f"run {run_id} is done, so it cannot be cancelled")
        if metadata.status != "running":
            with suppress(RunConflictError):
                record_cancellation(store, metadata, store.read_history(run_id))
                break
        elif request_cancellation(store, run_id) and loop.time() > stop_deadline:
            return  # the request is stored, so the run starts no further non-idempotent call
        await asyncio.sleep(_STOP_POLL_SECONDS)
    if metadata.session:
        StoredSession(store, metadata.session, run_id).stop_paused_turns()


async def run_until_cancelled(segment: Awaitable[Result], journal: Journal) -> Result:
    """Await `segment`, and interrupt it when its cancellation is requested. Raises `RunCancelledError` then."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def poll_cancellation() -> None:
        nonlocal timer
        timer = loop.call_later(_POLL_SECONDS, poll_cancellation)
        with suppress(UsageError):  # the run's next write reports a store failure
            if journal.is_cancellation_requested():
                timer.cancel()
                cancel_scope.reschedule(0)

    timer = loop.call_later(_POLL_SECONDS, poll_cancellation)
    try:
        async with asyncio.timeout(None) as cancel_scope:
            result = await segment
    except TimeoutError:
        if not cancel_scope.expired():
            raise
        raise RunCancelledError(journal.run_id) from None
    except EngineError:
        if not journal.is_cancelled:
            raise
        raise RunCancelledError(journal.run_id) from None
    finally:
        timer.cancel()
    if journal.is_cancelled:  # requested just before the run paused
        raise RunCancelledError(journal.run_id)
    return result
