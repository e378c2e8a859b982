"""The `inbox` of an agent: signals that become user messages."""

from itertools import count

from engine.language.values import Json, to_text
from engine.runtime.address import format_inbox_suffix
from engine.runtime.effects import EffectHandler, EffectLocation, ReadInbox
from engine.runtime.model import Message


async def read_inbox(handler: EffectHandler, location: EffectLocation, name: str) -> list[Message]:
    """Consume the buffered signals called `name` before the request at `location`, and return them as messages."""
    messages = []
    for index in count():
        signal = await handler.handle_effect(ReadInbox(location.with_suffix(format_inbox_suffix(index)), name))
        if signal is None:
            break
        if (text := _format_payload(signal.payload)).strip():  # providers reject a blank message
            messages.append(Message("user", text))
    return messages


def _format_payload(payload: Json) -> str:
    """Return text, or the text of an object's only field, as it is, and any other value as JSON."""
    values = list(payload.values()) if isinstance(payload, dict) else [payload]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else to_text(payload)
