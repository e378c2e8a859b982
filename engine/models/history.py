"""Conversion of a message history to what a model accepts."""

import re
from collections.abc import Iterator, Sequence
from zlib import crc32

from msgspec.structs import replace

from engine.language.values import to_json
from engine.runtime.model import Message

_REASONING_RESET_KEY = "reasoning_reset"


def normalize_call_ids(messages: Sequence[Message], model_name: str, id_pattern: str) -> Iterator[Message]:
    """Yield `messages` with other models' call IDs replaced if they are duplicates or do not match `id_pattern`."""
    if all(message.origin == model_name for message in messages if message.tool_calls):
        return iter(messages)
    return _replace_foreign_ids(messages, model_name, id_pattern)


def render_tool_calls_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield `messages` with tool calls and results rendered as text, which requires no tool declarations."""
    tool_names: dict[str | None, str] = {}
    for message in messages:
        if message.tool_calls:
            tool_names = {call.id: call.name for call in message.tool_calls}
            lines = [f"[I called {call.name} with {to_json(call.arguments)}]" for call in message.tool_calls]
            yield Message("assistant", "\n".join([message.text, *lines]).strip())
        elif message.role == "tool":
            status = "failed" if message.failed else "returned"
            text = f"[{tool_names.get(message.call_id, 'The tool')} {status}]\n{message.text}"
            yield Message("user", text, attachments=message.attachments)
        else:
            yield message


def mark_reasoning_reset(message: Message) -> Message:
    """Return `message`, marked as the response to a request from which all earlier reasoning was omitted.

    The mark is stored with the history, so it also applies after a resume and in another process.
    """
    return replace(message, provider_data=(message.provider_data or {}) | {_REASONING_RESET_KEY: True})


def drop_stale_reasoning(messages: Sequence[Message], model_name: str) -> Sequence[Message]:
    """Return `messages` without the reasoning that precedes the last reasoning reset of `model_name`."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.origin == model_name and _REASONING_RESET_KEY in (message.provider_data or ()):
            return [*(replace(old, reasoning="", provider_data=None) for old in messages[:index]), *messages[index:]]
    return messages


def drop_tool_images(message: Message) -> Message:
    """Return `message` with a notice in place of the images that a tool returned."""
    if not has_tool_images(message):
        return message
    return replace(message, text=f"{message.text}\n[The images cannot be shown to you.]", attachments=())


def has_tool_images(message: Message) -> bool:
    """Return whether the attachments of `message` are images that a tool returned."""
    return bool(message.attachments) and message.attachments[0].from_tool


def compute_checksum(message: Message) -> int:
    """Return a checksum that detects whether `message` was edited after its provider data was stored."""
    return crc32(message.text.encode(), len(message.tool_calls))


def _replace_foreign_ids(messages: Sequence[Message], model_name: str, id_pattern: str) -> Iterator[Message]:
    used_ids: set[str] = set()
    replacements: dict[str | None, str] = {}
    for message_index, message in enumerate(messages):
        if message.tool_calls:
            call_ids = [call.id for call in message.tool_calls]
            invalid_ids = [
                call_id
                for call_id in call_ids
                if message.origin != model_name and (call_id in used_ids or not re.fullmatch(id_pattern, call_id))
            ]
            replacements = {call_id: _format_call_id(message_index, index) for index, call_id in enumerate(invalid_ids)}
            used_ids.update(call_ids)
        yield _replace_ids(message, replacements) if replacements else message


def _format_call_id(message_index: int, call_index: int) -> str:
    return f"m{message_index:05x}{call_index:03x}"  # Mistral requires exactly nine alphanumeric characters


def _replace_ids(message: Message, replacements: dict[str | None, str]) -> Message:
    calls = tuple(replace(call, id=replacements.get(call.id, call.id)) for call in message.tool_calls)
    return replace(message, tool_calls=calls, call_id=replacements.get(message.call_id, message.call_id))
