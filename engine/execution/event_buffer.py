"""A bounded buffer of a run's latest events, so that a slow reader never blocks the run."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from sys import getsizeof

from engine.language.limits import MIB
from engine.language.values import Json
from engine.runtime.events import Event, ModelCalled, Observation, StepFinished, ToolCalled, ToolProgress

MIN_RETAINED_EVENTS = 200
_MAX_MEASURED_FIELDS = 20


class EventBuffer:
    """The latest events, by their index in the run's stream. It uses no clock or I/O, so a workflow can hold one."""

    def __init__(self, max_events: int = 10_000, max_bytes: int = 32 * MIB) -> None:
        """Past either limit the oldest events are dropped, though `max_bytes` leaves `MIN_RETAINED_EVENTS`."""
        self._max_events = max_events
        self._max_bytes = max_bytes
        self._entries: deque[tuple[Event, int]] = deque()  # each event with its estimated size
        self._byte_count = 0
        self.event_count = 0  # including dropped events

    @property
    def first_index(self) -> int:
        """The index of the oldest retained event."""
        return self.event_count - len(self._entries)

    def append_event(self, event: Event) -> None:
        """Add `event`, and drop the oldest events that exceed the limits."""
        size = _estimate_event_size(event)
        self._entries.append((event, size))
        self._byte_count += size
        self.event_count += 1
        while len(self._entries) > (self._max_events if self._byte_count <= self._max_bytes else MIN_RETAINED_EVENTS):
            self._byte_count -= self._entries.popleft()[1]

    def iter_events(self, start_index: int) -> Iterator[Event]:
        """Yield the events from `start_index`, which is at least `first_index`. Finish before the next append."""
        for offset in range(start_index - self.first_index, len(self._entries)):
            yield self._entries[offset][0]


def _estimate_event_size(event: Event) -> int:
    """Return the approximate size in bytes of the part of `event` that can grow between iterations."""
    match event:
        case StepFinished(output=value) | Observation(output=value) | ToolCalled(arguments=value):
            return _estimate_size(value)
        case ToolProgress():
            return getsizeof(event.text)
        case ModelCalled():
            return _estimate_size(event.request.system)
    return 0


def _estimate_size(value: Json, depth: int = 3) -> int:
    """A list's items are excluded, because successive versions of a growing list share them."""
    if type(value) is dict and depth:
        fields = islice(value.values(), _MAX_MEASURED_FIELDS)
        return getsizeof(value) + sum(_estimate_size(field, depth - 1) for field in fields)
    return getsizeof(value)
