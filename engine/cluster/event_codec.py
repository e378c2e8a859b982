"""Encoding a run's events. Only the last few are written to the history; a client queries the others."""

import msgspec

from engine.cluster.payloads import MAX_PAYLOAD_BYTES
from engine.execution.event_buffer import EventBuffer
from engine.language import limits
from engine.language.values import Json
from engine.ledger.records import encode_json
from engine.runtime import events

_MAX_EVENT_BYTES = MAX_PAYLOAD_BYTES // 4
_FULL_PAGE_BYTES = 2 * _MAX_EVENT_BYTES
_MAX_FINAL_EVENTS = 200
_MAX_FINAL_EVENT_BYTES = 32 * limits.KIB  # in total

# A worker returns each model response complete, so a workflow emits no deltas.
_WorkflowEvent = (
    events.RunStarted
    | events.RunFinished
    | events.StepStarted
    | events.StepFinished
    | events.ModelCalled
    | events.ModelAnswered
    | events.ToolCalled
    | events.Observation
    | events.Notice
)


def encode_events(buffer: EventBuffer, start_index: int) -> tuple[list[Json], int]:
    """Return as many events from `start_index` on as fit in one payload, and the index of the next event.

    Events that `buffer` has dropped, and events over `_MAX_EVENT_BYTES`, are skipped.
    """
    encoded_events: list[Json] = []
    byte_count = 0
    next_index = max(start_index, buffer.first_index)
    for event in buffer.iter_events(next_index):
        next_index += 1
        content = encode_json(event)
        if len(content) <= _MAX_EVENT_BYTES:
            encoded_events.append(msgspec.Raw(content))
            byte_count += len(content)
            if byte_count > _FULL_PAGE_BYTES:
                break
    return encoded_events, next_index


def encode_final_events(buffer: EventBuffer) -> list[Json]:
    """Return the latest events, as many as are worth storing with a result."""
    encoded_events: list[Json] = []
    byte_count = 0
    start_index = max(buffer.first_index, buffer.event_count - _MAX_FINAL_EVENTS)
    for event in reversed(list(buffer.iter_events(start_index))):
        content = encode_json(event)
        byte_count += len(content)
        if byte_count > _MAX_FINAL_EVENT_BYTES:
            break
        encoded_events.append(msgspec.Raw(content))
    return encoded_events[::-1]


def decode_event(fields: dict[str, Json]) -> events.Event:
    """Return the event that the JSON object `fields` encodes."""
    event: events.Event = msgspec.convert(fields, _WorkflowEvent)
    return event
