"""Extracts the reasoning and the answer from a streamed model response, omitting the tool protocol's syntax."""

import json
import re
from collections.abc import Iterator

from engine.language.nodes import ToolProtocol
from engine.language.validation import ValidationError
from engine.runtime.agent.tool_protocols import TOOL_PROTOCOLS
from engine.runtime.model import Message

THOUGHT_STYLE = "dim"
ANSWER_STYLE = "green"

type StyledText = tuple[str, str]  # (style, text)

_JSON_ANSWER_PREFIX = re.compile(
    r'\s*(?:```\w*\s*)?\{\s*(?:"action"\s*:\s*\{\s*)?'
    r'(?:"tool"\s*:\s*"final_answer"\s*,\s*"arguments"\s*:\s*\{\s*)?"answer"\s*:\s*"'
)
_MAX_PREFIX_LENGTH = 200
# Matches only complete characters: a chunk may end inside an escape sequence or a surrogate pair.
_JSON_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:d[89ab][\da-f]{2}\\u[\da-f]{4}|(?!d[89ab])[\da-f]{4}))*+'
)
_MAX_ESCAPE_LENGTH = 12
_MARKER = re.compile(
    r"[ \t*#]*(thought|action|observation|final answer|answer)\**[ \t]*:(?:\*\*)?[ \t]*", re.IGNORECASE
)
_MAX_MARKER_LENGTH = 24


class _NativeExtractor:
    """Streams all text as the answer, because the `native` protocol adds no syntax."""

    def feed_text(self, text: str) -> Iterator[StyledText]:
        yield ANSWER_STYLE, text

    def flush_buffer(self) -> Iterator[StyledText]:
        yield from ()


class _JsonExtractor(_NativeExtractor):
    """Streams the string under `answer`. Tool calls and non-string answers are printed once they are complete."""

    def __init__(self) -> None:
        self._buffer = ""
        self._in_answer = self._is_finished = False

    def feed_text(self, text: str) -> Iterator[StyledText]:
        if self._is_finished:
            return
        self._buffer += text
        if not self._in_answer and (prefix := _JSON_ANSWER_PREFIX.match(self._buffer)):
            self._in_answer = True
            self._buffer = self._buffer[prefix.end() :]
        if self._in_answer and (decodable := _JSON_CHARACTERS.match(self._buffer)):
            self._buffer = self._buffer[decodable.end() :]
            self._is_finished = self._buffer.startswith('"') or len(self._buffer) > _MAX_ESCAPE_LENGTH
            yield ANSWER_STYLE, json.loads(f'"{decodable[0]}"', strict=False)
        else:
            self._is_finished = len(self._buffer) > _MAX_PREFIX_LENGTH


class _TextExtractor(_NativeExtractor):
    """Streams the text after `Thought:` and `Final Answer:`. Text after an action is hallucinated, and omitted."""

    def __init__(self) -> None:
        self._style: str | None = None
        self._ignores_markers = False  # set once an action or the answer starts
        self._line_prefix: str | None = ""  # buffered while it may still become a marker

    def feed_text(self, text: str) -> Iterator[StyledText]:
        for part in text.splitlines(keepends=True):
            if self._line_prefix is None:
                yield from self._emit_if_visible(part)
            else:
                self._line_prefix += part
            if part.endswith("\n") or len(self._line_prefix or "") > _MAX_MARKER_LENGTH:
                yield from self.flush_buffer()
            if part.endswith("\n") and not self._ignores_markers:
                self._line_prefix = ""

    def flush_buffer(self) -> Iterator[StyledText]:
        line_prefix = self._line_prefix or ""
        self._line_prefix = None
        if marker := _MARKER.match(line_prefix):
            name = marker[1].lower()
            line_prefix = line_prefix[marker.end() :]
            self._style = THOUGHT_STYLE if name == "thought" else ANSWER_STYLE if name.endswith("answer") else None
            self._ignores_markers = name != "thought"
        yield from self._emit_if_visible(line_prefix)

    def _emit_if_visible(self, text: str) -> Iterator[StyledText]:
        if self._style:
            yield self._style, text


_EXTRACTORS = frozendict(native=_NativeExtractor, json=_JsonExtractor, text=_TextExtractor)


class ResponseStreamParser:
    """Converts one response in `protocol` to styled fragments, trimmed, with a newline at each change of style."""

    def __init__(self, protocol: ToolProtocol) -> None:
        self.protocol = protocol
        self.answer_parts: list[str] = []
        self._extractor = _EXTRACTORS[protocol]()
        self._style: str | None = None
        self._pending_whitespace: list[str] = []
        self._has_reasoning = False

    def feed_reasoning(self, text: str) -> Iterator[StyledText]:
        """Return the fragments for a chunk of reasoning."""
        self._has_reasoning = True
        return self._emit_trimmed(THOUGHT_STYLE, text)

    def feed_text(self, text: str) -> Iterator[StyledText]:
        """Yield the fragments for a chunk of response text."""
        for fragment in self._extractor.feed_text(text):
            yield from self._emit_trimmed(*fragment)

    def finish_response(self, message: Message) -> Iterator[StyledText]:
        """Yield the parts of `message` that were not streamed, which is all of it for a non-streaming client."""
        if not self._has_reasoning and not self.answer_parts:
            yield from self.feed_reasoning(message.reasoning)
        for fragment in self._extractor.flush_buffer():
            yield from self._emit_trimmed(*fragment)
        if not self.answer_parts and (self.protocol == "native" or not message.tool_calls):
            yield from self._emit_trimmed(*self._parse_complete_message(message))

    def _parse_complete_message(self, message: Message) -> StyledText:
        try:
            return ANSWER_STYLE, TOOL_PROTOCOLS[self.protocol]((), None).parse_output(message)["text"]
        except ValidationError:
            return THOUGHT_STYLE, "" if self.protocol == "text" else message.text  # `text` has streamed its thoughts

    def _emit_trimmed(self, style: str, text: str) -> Iterator[StyledText]:
        if body := text.rstrip():
            visible_text = "".join(self._pending_whitespace) + body if style == self._style else body.lstrip()
            yield style, f"\n{visible_text}" if self._style not in (None, style) else visible_text
            self._style = style
            self._pending_whitespace = []
            if style == ANSWER_STYLE:
                self.answer_parts.append(visible_text)
        self._pending_whitespace.append(text[len(body) :])
