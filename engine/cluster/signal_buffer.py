"""The signals of a run on a cluster, and when they or a deadline make the run due."""

import math
from collections.abc import Sequence
from typing import Self

from msgspec import Struct, field

from engine.language.values import Json
from engine.ledger.history import RunHistory
from engine.ledger.records import LedgerRecord
from engine.runtime.pauses import Request
from engine.runtime.signals import Signal


class _BufferedSignal(Struct):
    name: str
    signal_id: str | None
    signal: Signal
    consumer_address: str | None = None  # of the step that received it


class SignalBuffer(Struct):
    """A `WaitStore` that is part of the workflow's state. A signal's number is its index plus 1."""

    entries: list[_BufferedSignal] = field(default_factory=list)
    searched_count: int = 0  # the signals that had arrived when the latest segment started

    def has_signal(self, signal_id: str | None) -> bool:
        """Return whether the run has been sent a signal with `signal_id`, even one that it has consumed."""
        return signal_id is not None and any(entry.signal_id == signal_id for entry in self.entries)

    def add_signal(self, name: str, payload: Json, signal_id: str | None, received_at: float) -> None:
        """Buffer a signal, unless the run has one with `signal_id`."""
        if not self.has_signal(signal_id):
            self.entries.append(_BufferedSignal(name, signal_id, Signal(len(self.entries) + 1, received_at, payload)))

    def merge_signals(self, later: SignalBuffer) -> Self:
        """Add the signals of `later`, which arrived while this buffer was being fetched, and return this buffer."""
        for entry in later.entries:
            self.add_signal(entry.name, entry.signal.payload, entry.signal_id, entry.signal.received_at)
        return self

    def find_signal(self, name: str, after_number: int) -> Signal | None:
        later_entries = self.entries[after_number:]
        return next(
            (entry.signal for entry in later_entries if entry.name == name and not entry.consumer_address), None
        )

    def schedule_wakeup(self, deadline: float) -> None:
        """Do nothing: a workflow that blocks until `deadline` does so on a durable timer."""

    def consume_signal(self, record: LedgerRecord) -> None:
        """Remove the signal in `record` from the buffer."""
        self.entries[record.decode_signal().number - 1].consumer_address = record.address

    def begin_segment(self, history: RunHistory) -> None:
        """Buffer again the signals whose records a staged edit discards, because no sender would repeat them."""
        self.searched_count = len(self.entries)
        for record in history.records[history.persisted_count :]:
            if record.kind == "void" and (invalidation := record.decode_invalidation()).reason == "edited":
                addresses = set(invalidation.addresses)
                for entry in self.entries:
                    if entry.consumer_address in addresses:
                        entry.consumer_address = None

    def get_due_time(self, requests: Sequence[Request]) -> float:
        """Return the Unix time at which the first of `requests` can continue without a reply, or infinity."""
        if any(request.signal and self.find_signal(request.signal, self.searched_count) for request in requests):
            return 0
        return min((request.deadline for request in requests if request.deadline is not None), default=math.inf)
