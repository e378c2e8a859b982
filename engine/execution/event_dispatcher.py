"""Delivering a run's events to its listeners, redacted, and without repeating those of replayed calls."""

import logging
from collections.abc import Sequence
from functools import cached_property
from operator import is_
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from engine.execution.plan import RunPlan
from engine.ledger.history import RunHistory
from engine.runtime.address import strip_repetition_numbers
from engine.runtime.events import (
    Event,
    EventListener,
    ModelAnswered,
    ModelCalled,
    Notice,
    Observation,
    StepFinished,
    ToolCalled,
)
from engine.runtime.program import Program
from engine.runtime.redaction.redactor import Redactor

logger = logging.getLogger("engine")


class EventDispatcher:
    """Calls each listener with each event of one run. An exception in a listener is logged and ignored."""

    def __init__(self, listeners: Sequence[EventListener], plan: RunPlan, history: RunHistory) -> None:
        self._listeners = listeners
        self._plan = plan
        self._redactor = plan.redactor
        self._history = history
        self._reused_addresses = frozenset(history.reused_addresses)  # of the earlier segments
        # By event type and step: the latest event, and its redacted form.
        self._latest_events: dict[tuple[type, str], tuple[Event | None, Event | None]] = {}

    def dispatch_event(self, event: Event) -> None:
        """Redact `event` and pass it to each listener, unless it belongs to a replayed call."""
        if self._history.current_records and self._is_replayed_event(event):
            return
        # These two types carry values that grow with the run, so scanning each one in full would be quadratic.
        if not (type(event) is ModelCalled or (type(event) is StepFinished and not event.error)):
            event = self._redactor.redact(event)
        elif self._can_steps_hold_secrets:
            key = (type(event), strip_repetition_numbers(event.address))
            redacted = _redact_incrementally(self._redactor, event, *self._latest_events.get(key, (None, None)))
            self._latest_events[key] = (event, redacted)
            event = redacted
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:
                logger.exception("an event listener raised an exception; the run continues")

    @cached_property
    def _can_steps_hold_secrets(self) -> bool:
        """Results and errors are redacted on arrival, so a step gets a secret only from an input or a machine file."""
        linked_program = self._plan.linked_program
        callees = linked_program.program.callees.values()
        if linked_program.secret_names and any(isinstance(callee, Program) for callee in callees):
            return True
        sources = [self._plan.inputs, self._plan.environment, *linked_program.source_texts.values()]
        return self._redactor.redact(sources) != sources

    def _is_replayed_event(self, event: Event) -> bool:
        """Return whether `event` belongs to a call that an earlier segment completed."""
        if not isinstance(event, ModelCalled | ModelAnswered | ToolCalled | Observation | Notice):
            return False
        record = self._history.current_records.get(event.address)
        if record is None:
            return event.address in self._reused_addresses
        if type(event) is Notice and record.kind not in ("tool", "action"):
            return False  # it may reject an answer that this resume has supplied
        return record.is_final


def _redact_incrementally(redactor: Redactor, value: Any, previous: Any, previous_redacted: Any) -> Any:
    """Return `redactor.redact(value)`, scanning only the parts that `value` does not share with `previous`."""
    if value is previous:
        return previous_redacted
    if type(value) is not type(previous):
        return redactor.redact(value)
    if isinstance(value, Struct):
        fields = _redact_incrementally(redactor, asdict(value), asdict(previous), asdict(previous_redacted))
        return replace(value, **fields)
    if isinstance(value, dict) and list(value) == list(previous) == list(previous_redacted):
        return {
            key: _redact_incrementally(redactor, item, previous[key], previous_redacted[key])
            for key, item in value.items()
        }
    if isinstance(value, list | tuple) and len(value) >= len(previous) and all(map(is_, value, previous, strict=False)):
        return previous_redacted + redactor.redact(value[len(previous) :])
    return redactor.redact(value)
