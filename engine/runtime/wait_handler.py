"""Timers and signals in a live run."""

from msgspec.structs import replace

from engine.language.validation import ValidationError
from engine.runtime.clock import Clock
from engine.runtime.concurrency import TimeoutManager
from engine.runtime.effects import ReadClock, ReadInbox, ReceiveSignal, Sleep, WaitUntil
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.signals import Signal, WaitStore, validate_payload
from engine.runtime.user_handler import InputRequiredError
from engine.runtime.waits import create_deadline_error

MAX_BLOCKING_WAIT_SECONDS = 60


class WaitHandler:
    """Waits on `clock`, and receives from `wait_store`. Without that, the run cannot pause, so timers block."""

    def __init__(
        self, clock: Clock, wait_store: WaitStore | None, redactor: Redactor, timeouts: TimeoutManager
    ) -> None:
        self._clock = clock
        self._wait_store = wait_store
        self._redactor = redactor
        self._timeouts = timeouts

    async def read_clock(self, _: ReadClock) -> float:
        """Return the current Unix time."""
        return self._clock.get_time()

    async def sleep(self, effect: Sleep) -> None:
        """Block until the deadline of `effect`."""
        await self._clock.sleep_until(effect.deadline)

    async def wait_until(self, effect: WaitUntil) -> None:
        """Return at the deadline. Raises `InputRequiredError` if over `MAX_BLOCKING_WAIT_SECONDS` remain."""
        while (remaining := effect.deadline - self._clock.get_time()) > 0:  # repeats if the clock was set back
            if self._wait_store and remaining > MAX_BLOCKING_WAIT_SECONDS:
                raise InputRequiredError("timeout", "the timer has not expired")
            if self._wait_store:
                self._wait_store.schedule_wakeup(effect.deadline)
            with self._timeouts.suspend_timeouts(branch_only=True):
                await self._clock.sleep_until(effect.deadline)

    async def read_inbox(self, effect: ReadInbox) -> Signal | None:
        """Return the oldest buffered signal, or None."""
        signal = self._wait_store.find_signal(effect.name, 0) if self._wait_store else None
        return signal and replace(signal, payload=self._redactor.redact(signal.payload))

    async def receive_signal(self, effect: ReceiveSignal) -> Signal:
        """Return the oldest valid signal that arrived before the deadline, even if that has passed since.

        If there is none, raises a `timeout` error after the deadline, and `InputRequiredError` before it.
        """
        now = self._clock.get_time()  # read first, so that a signal that arrives during the search is not skipped
        number = 0
        while self._wait_store and (signal := self._wait_store.find_signal(effect.name, number)):
            number = signal.number
            if effect.deadline is not None and signal.received_at >= effect.deadline:
                continue
            try:
                payload = validate_payload(signal.payload, effect.returns, effect.ignore_unknown_fields)
            except ValidationError:  # it stays buffered for a step whose `returns` it matches
                continue
            return replace(signal, payload=self._redactor.redact(payload))
        if effect.deadline is not None and now >= effect.deadline:
            raise create_deadline_error(effect)
        raise InputRequiredError("permission", f"waiting for the signal `{effect.name}` requires a run store")
