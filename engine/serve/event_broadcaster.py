"""Delivering a run's events to any number of subscribers, none of which can block the run."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from itertools import islice

from engine.execution.event_buffer import EventBuffer
from engine.runtime.events import Event

type RunEventListener = Callable[[Event, str], None]  # receives the events of every run, each with its run id
type EventBatch = list[tuple[str | None, Event]]  # (event id, event) pairs

BATCH_SIZE = 200
_MAX_INDEX_DIGITS = 18


class Gap(Event, frozen=True):
    """Replaces the `missed` events that were dropped before a subscriber read them."""

    missed: int


class EventBroadcaster:
    """Appends events to `buffer`, from which each subscriber reads at its own pace."""

    def __init__(self, buffer: EventBuffer) -> None:
        self._buffer = buffer
        self._stream_id = os.urandom(4).hex()  # distinguishes these event ids from those of the run's other segments
        self._is_closed = False
        self._changed = asyncio.Event()

    def publish_event(self, event: Event) -> None:
        """Append `event`, and wake the subscribers."""
        self._buffer.append_event(event)
        self._changed.set()

    def close(self) -> None:
        """End each subscription once it has yielded the remaining events."""
        self._is_closed = True
        self._changed.set()

    async def subscribe(self, last_event_id: str = "") -> AsyncIterator[EventBatch]:
        """Yield the events after `last_event_id` until `close`. An id from another stream starts at the beginning."""
        buffer = self._buffer
        next_index = self._parse_event_id(last_event_id)
        while next_index < buffer.event_count or not self._is_closed:
            if next_index < buffer.first_index:
                gap = Gap(missed=buffer.first_index - next_index)
                next_index = buffer.first_index
                yield [(self._format_event_id(next_index), gap)]
            elif next_index < buffer.event_count:
                events = enumerate(islice(buffer.iter_events(next_index), BATCH_SIZE), start=next_index + 1)
                batch: EventBatch = [(self._format_event_id(number), event) for number, event in events]
                next_index += len(batch)
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()

    def _format_event_id(self, next_index: int) -> str:
        return f"{self._stream_id}-{next_index}"

    def _parse_event_id(self, event_id: str) -> int:
        """Return the index of the event that follows `event_id`."""
        stream_id, _, digits = event_id.partition("-")
        if stream_id == self._stream_id and digits.isdecimal() and len(digits) <= _MAX_INDEX_DIGITS:
            return min(int(digits), self._buffer.event_count)
        return 0
