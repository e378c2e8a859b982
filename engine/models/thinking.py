"""Separation of a leading `<think>` block from the answer."""

import re
from typing import Literal

from engine.runtime.events import ReasoningDelta, TextDelta

_OPEN_TAG = "<think>"
_CLOSE_TAG = "</think>"
_CLOSE_TAG_AT_LINE_BOUNDARY = re.compile(rf"^{_CLOSE_TAG}|{_CLOSE_TAG}$", re.MULTILINE)
_MAX_BUFFERED_LENGTH = 100  # bounds the buffer if a response starts with unlimited whitespace


def split_at_unmatched_close_tag(text: str) -> tuple[str, str] | None:
    """Split `text` into reasoning and answer at a `</think>` that has no opening tag. Return None if there is none.

    This occurs if the server's chat template puts the opening tag in the prompt. A tag in the middle of a line or
    inside a code fence is literal text.
    """
    if not (match := _CLOSE_TAG_AT_LINE_BOUNDARY.search(text)):
        return None
    reasoning = text[: match.start()]
    if _OPEN_TAG in reasoning or reasoning.count("```") % 2:
        return None
    return reasoning.strip(), text[match.end() :].lstrip()


class ThinkTagParser:
    """Splits streamed text into reasoning and answer deltas, even if a tag spans several chunks.

    Only a block at the start of the response is reasoning. Later tags are literal text.
    """

    def __init__(self) -> None:
        self._state: Literal["start", "reasoning", "after_reasoning", "answer"] = "start"
        self._buffer = ""

    def feed(self, text: str) -> list[TextDelta | ReasoningDelta]:
        """Return the deltas for the next chunk, `text`. A suffix that may be the start of a tag is buffered."""
        if self._state == "answer":
            return [TextDelta(text)]
        text = self._buffer + text
        self._buffer = ""
        if self._state == "start":
            return self._parse_start(text)
        if self._state == "reasoning":
            return self._parse_reasoning(text)
        return self._start_answer(text.lstrip()) if text.strip() else []

    def finish(self) -> list[TextDelta | ReasoningDelta]:
        """Return the deltas for the text that is still buffered at the end of the stream."""
        if not self._buffer:
            return []
        return [ReasoningDelta(self._buffer) if self._state == "reasoning" else TextDelta(self._buffer)]

    def _parse_start(self, text: str) -> list[TextDelta | ReasoningDelta]:
        stripped_text = text.lstrip()
        if stripped_text.startswith(_OPEN_TAG):
            self._state = "reasoning"
            return self._parse_reasoning(stripped_text.removeprefix(_OPEN_TAG))
        if _OPEN_TAG.startswith(stripped_text) and len(text) < _MAX_BUFFERED_LENGTH:
            self._buffer = text
            return []
        return self._start_answer(text)

    def _parse_reasoning(self, text: str) -> list[TextDelta | ReasoningDelta]:
        reasoning, close_tag, remainder = text.partition(_CLOSE_TAG)
        if close_tag:
            self._state = "after_reasoning"
        elif (tag_index := text.rfind("<")) >= 0 and _CLOSE_TAG.startswith(text[tag_index:]):
            reasoning = text[:tag_index]
            self._buffer = text[tag_index:]
        deltas: list[TextDelta | ReasoningDelta] = [ReasoningDelta(reasoning)] if reasoning else []
        return deltas + self.feed(remainder) if remainder else deltas

    def _start_answer(self, text: str) -> list[TextDelta | ReasoningDelta]:
        self._state = "answer"
        return [TextDelta(text)]
