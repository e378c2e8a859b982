"""Forwarding a model's streamed output as events, without splitting a secret across two of them."""

from msgspec.structs import replace

from engine.runtime.effects import EffectLocation
from engine.runtime.events import EventListener, Notice, ReasoningDelta, TextDelta
from engine.runtime.model_client import StreamEvent
from engine.runtime.redaction.redactor import Redactor


class RedactingStreamFilter:
    """Buffers the end of a delta while it could be the prefix of a secret, so that `emit` can redact complete ones.

    Forwarded events carry the address and the step of `location`.
    """

    def __init__(self, emit: EventListener | None, location: EffectLocation, redactor: Redactor) -> None:
        self._emit = emit
        self._location = location
        self._redactor = redactor
        self._buffered_delta: TextDelta | ReasoningDelta | None = None

    def handle_event(self, event: StreamEvent) -> None:
        """Forward `event`, except for a suffix that may be the start of a secret."""
        if not self._emit:
            return
        if isinstance(event, Notice):
            if event.restart:
                self._buffered_delta = None
            self._forward_event(event)
            return
        if self._buffered_delta and type(self._buffered_delta) is type(event):
            event = replace(event, text=self._buffered_delta.text + event.text)
            self._buffered_delta = None
        self.flush_buffer()
        if length := self._redactor.get_partial_secret_length(event.text):
            self._buffered_delta = replace(event, text=event.text[-length:])
            event = replace(event, text=event.text[:-length])
        if event.text or not length:
            self._forward_event(event)

    def flush_buffer(self) -> None:
        """Forward the buffered text, if any."""
        if delta := self._buffered_delta:
            self._buffered_delta = None
            self._forward_event(delta)

    def _forward_event(self, event: StreamEvent) -> None:
        assert self._emit
        self._emit(replace(event, address=self._location.address, step=self._location.step))
