"""Shortening a history to fit a model's context. A tool call and its results are kept or removed together."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from engine.language.values import to_json
from engine.runtime.agent import prompts
from engine.runtime.model import Message

_MAX_OLD_RESULT_LENGTH = 400
_ATTACHMENT_LENGTH = 6_000  # the approximate token cost of one image, in characters
_MIN_TRANSCRIPT_LENGTH = 2_000
_TARGET_TOLERANCE = 1.25  # after one summary, a smaller excess is not worth another request


def truncate_middle(text: str, max_length: int) -> str:
    """Return `text`, or if it is longer than `max_length`, its head and tail with a truncation notice between them."""
    if len(text) <= max_length:
        return text
    part_length = max(max_length - len(prompts.TRUNCATION_NOTICE) - 10, 2) // 2
    notice = prompts.TRUNCATION_NOTICE.format(count=len(text) - 2 * part_length)
    return text[:part_length] + notice + text[-part_length:]


def format_transcript(messages: Sequence[Message], include_roles: bool = True) -> str:
    """Return the text and tool calls of `messages` as plain text, one paragraph per message."""

    def format_message(message: Message) -> str:
        role_prefix = f"{message.role}: " if include_roles else ""
        calls = (f"{call.name}({to_json(call.arguments)})" for call in message.tool_calls)
        return role_prefix + "\n".join(filter(None, (message.text, *calls)))

    return "\n\n".join(map(format_message, messages))


def count_characters(messages: Sequence[Message]) -> int:
    """Return the length of `messages`, including tool arguments and a fixed estimate per attachment."""
    return sum(
        len(message.text)
        + _ATTACHMENT_LENGTH * len(message.attachments)
        + sum(len(to_json(call.arguments)) for call in message.tool_calls)
        for message in messages
    )


async def compact_history(
    history: Sequence[Message],
    task: Message,
    target_length: int,
    max_transcript_length: int,
    summarize: Callable[[str], Awaitable[str]],
) -> list[Message]:
    """Return `history` reduced to about `target_length` characters, or as far as possible. `task` is kept verbatim.

    Old turns are replaced by the result of `summarize`, which receives at most `max_transcript_length` characters.
    Turns that do not fit are kept, or summarized in a further call together with the previous summary.
    """
    last_turn_index = max(index for index, message in enumerate(history) if message.role != "tool")
    old_turns = [
        replace(message, attachments=()) if message.role == "tool" else message for message in history[:last_turn_index]
    ]
    messages = [*_truncate_results(old_turns, _MAX_OLD_RESULT_LENGTH), *history[last_turn_index:]]
    tail_index = _find_tail_index(messages, last_turn_index, target_length // 2)
    transcript_length = max(max_transcript_length, _MIN_TRANSCRIPT_LENGTH)
    summarized: list[Message] = []  # the summary of `messages[:start]`, and `task` if it is among them
    start = 0
    max_length: float = target_length
    while start < tail_index and count_characters([*summarized, *messages[start:]]) > max_length:
        end = _find_chunk_end(messages, start, tail_index, transcript_length - len(format_transcript(summarized[:1])))
        chunk = [*summarized, *messages[start:end]]
        old_messages = [message for message in chunk if message is not task]
        if old_messages:
            summary = await summarize(truncate_middle(format_transcript(old_messages), transcript_length))
            retained_task = [task] if len(old_messages) < len(chunk) else []
            chunk = [Message("user", prompts.SUMMARY.format(summary=summary)), *retained_task]
            max_length = target_length * _TARGET_TOLERANCE
        summarized = chunk
        start = end
    messages = [*summarized, *messages[start:]]
    if count_characters(messages) > max_length:
        result_count = max(len(history) - last_turn_index - 1, 1)
        messages = _truncate_results(messages, max(target_length // (2 * result_count), _MAX_OLD_RESULT_LENGTH))
    return messages


def _truncate_results(messages: Sequence[Message], max_length: int) -> list[Message]:
    return [
        replace(message, text=truncate_middle(message.text, max_length)) if message.role == "tool" else message
        for message in messages
    ]


def _find_chunk_end(history: Sequence[Message], start: int, stop: int, max_length: int) -> int:
    """Return the end of the most turns of `history[start:stop]` whose transcript fits in `max_length`, at least one."""
    end = start
    length = 0
    for index in range(start, stop):
        length += len(format_transcript([history[index]])) + len("\n\n")
        if length > max_length and end > start:
            break
        if history[index + 1].role != "tool":
            end = index + 1
    return end


def _find_tail_index(history: Sequence[Message], last_turn_index: int, max_length: int) -> int:
    """Return the index of the earliest turn from which `history` fits in `max_length`, or else of the last turn."""
    tail_index = last_turn_index
    length = count_characters(history[last_turn_index:])
    for index in reversed(range(last_turn_index)):
        length += count_characters([history[index]])
        if length > max_length:
            break
        if history[index].role != "tool":
            tail_index = index
    return tail_index
