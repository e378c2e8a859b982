"""One run that a server is executing."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from engine.execution.event_buffer import EventBuffer
from engine.language.errors import EngineError, UsageError
from engine.runtime.effects import EffectHandler
from engine.runtime.events import Event, RunFinished, RunStarted, strip_request_messages
from engine.runtime.pauses import Reply, Request
from engine.serve.drain import DrainingHandler
from engine.serve.event_broadcaster import EventBroadcaster, RunEventListener
from engine.serve.recovery import RecoveryRecord


class ActiveRun:
    """A run that this process executes, as the task `execute(self)`, from its start or resume until it stops.

    `deps` are those of the request that activated it, if there was one.
    """

    def __init__(
        self,
        recovery_record: RecoveryRecord,
        listener: RunEventListener | None,
        execute: Callable[[ActiveRun], Coroutine[Any, Any, None]],
        deps: object = None,
    ) -> None:
        self.run_id = recovery_record.run_id
        self.recovery_record = recovery_record
        self.deps = deps
        self.broadcaster = EventBroadcaster(EventBuffer())
        self.is_cancelled = False  # by a client, as opposed to interrupted by a shutdown
        self.startup_error: EngineError | None = None
        self._listener = listener
        self._is_interrupted = False
        self._draining_handler: DrainingHandler | None = None  # of the current segment
        self._startup_finished = asyncio.Event()  # the run is in the ledger, or has a `startup_error`
        self._stopped = asyncio.Event()
        self.task = asyncio.create_task(execute(self))

    def handle_event(self, event: Event) -> None:
        """Pass `event` to the subscribers and the listener."""
        if isinstance(event, RunStarted):
            self._startup_finished.set()
        if not isinstance(event, RunFinished):  # if a reply is already queued, the run continues after this pause
            self.broadcaster.publish_event(strip_request_messages(event))
        if self._listener:
            self._listener(event, self.run_id)

    def get_queued_replies(self, pending_requests: Sequence[Request]) -> list[Reply]:
        """Return the accepted replies that answer one of `pending_requests`."""
        request_ids = {request.id for request in pending_requests}
        return [reply for reply in self.recovery_record.replies if reply.request in request_ids]

    def cancel_task(self) -> None:
        """Cancel the run at a client's request. A second call does not interrupt its cleanup."""
        self.is_cancelled = True
        self.interrupt_task()

    def interrupt_task(self) -> None:
        """Cancel the task, once."""
        if not self._is_interrupted:
            self._is_interrupted = True
            self.task.cancel()

    def wrap_handler(self, handler: EffectHandler) -> EffectHandler:
        """Return the handler for a segment, through which `drain_calls` can stop it."""
        self._draining_handler = DrainingHandler(handler, self.interrupt_task)
        return self._draining_handler

    def drain_calls(self) -> None:
        """Interrupt the run as soon as its active calls have finished."""
        if self._draining_handler:
            self._draining_handler.start_draining()
        else:
            self.interrupt_task()

    def mark_stopped(self, error: BaseException | None) -> None:
        """Wake all waiters and subscribers after the task has ended, with `error` if it raised one."""
        if not self._startup_finished.is_set():
            self.startup_error = error if isinstance(error, EngineError) else UsageError("the run could not be started")
        self._startup_finished.set()
        self._stopped.set()
        self.broadcaster.close()

    async def wait_until_started(self) -> None:
        """Return when the run is in the ledger. Raises `startup_error` if it stopped before that."""
        await self._startup_finished.wait()
        if self.startup_error:
            raise self.startup_error

    async def wait_until_stopped(self) -> None:
        """Return when the task has ended."""
        await self._stopped.wait()
