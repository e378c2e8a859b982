"""Setting one key of a step in the text of a machine. All other text, and every comment, is preserved."""

import json
import re
from collections.abc import Iterator

import yaml
from msgspec import Struct, field

from engine.language.diagnostics import Position
from engine.language.values import Json

_PLAIN_SCALAR = re.compile(r"(?!(?:null|true|false|yes|no|on|off)$)(?:[a-z_]|\./)[\w./-]*", re.IGNORECASE)
_COMMENT = re.compile(r"(?<!\S)#.*")
_LEADING_COMMENTS = re.compile(r"(?:\n *(?:#.*)?(?=\n|\Z))*")
_BLOCK_STYLES = ("|", ">")


class _Span(Struct):
    """A node's character offsets, without any comments that follow it. A mapping's children alternate key and value."""

    start: int
    end: int
    event: yaml.Event
    children: list[_Span] = field(default_factory=list)

    @property
    def is_block_scalar(self) -> bool:
        return isinstance(self.event, yaml.ScalarEvent) and self.event.style in _BLOCK_STYLES

    @property
    def is_flow_collection(self) -> bool:
        return isinstance(self.event, yaml.CollectionStartEvent) and bool(self.event.flow_style)

    def iter_spans(self) -> Iterator[_Span]:
        yield self
        for child in self.children:
            yield from child.iter_spans()

    def get_entries(self) -> dict[str, tuple[_Span, _Span]]:
        pairs = zip(self.children[::2], self.children[1::2], strict=False)
        if not isinstance(self.event, yaml.MappingStartEvent):
            return {}
        return {key.event.value: (key, value) for key, value in pairs if isinstance(key.event, yaml.ScalarEvent)}


def set_step_key(text: str, position: Position, key: str, value: Json) -> str | None:
    """Return `text` with `key` set to `value` in the `ask` step at `position`, or None if no such step is there."""
    offset = sum(len(line) + 1 for line in text.split("\n")[: position.line - 1]) + position.column - 1
    steps = [
        span
        for span in _parse_spans(text).iter_spans()
        if span.start <= offset < span.end and "ask" in span.get_entries()
    ]
    if not steps:
        return None
    step = steps[-1]
    entries = step.get_entries()
    indent = " " * (step.children[0].start - _find_line_start(text, step.children[0].start))
    header, body = _format_value(value, None if step.is_flow_collection else indent + "  ")
    if key not in entries:
        end = step.children[-1].end
        if step.is_flow_collection:
            return f"{text[:end]}, {key}: {header}{text[end:]}"
        end = _find_line_end(text, end)
        suffix = _dedent_leading_comments(text[end:], indent) if body else text[end:]
        return f"{text[:end]}\n{indent}{key}: {header}{body}{suffix}"
    key_span, value_span = entries[key]
    line_start = _find_line_start(text, key_span.start)
    end = value_span.end if step.is_flow_collection else _find_line_end(text, value_span.end)
    comments = "".join(f"{indent}{comment}\n" for comment in _list_comments(text, key_span.end, end, value_span))
    suffix = _dedent_leading_comments(text[end:], indent) if body else text[end:]
    return f"{text[:line_start]}{comments}{text[line_start : key_span.end]}: {header}{body}{suffix}"


def _dedent_leading_comments(text: str, indent: str) -> str:
    """Limit the comments that start `text` to `indent`. They would otherwise continue a preceding block scalar."""
    return _LEADING_COMMENTS.sub(lambda match: re.sub(rf"\n{indent} +", f"\n{indent}", match[0]), text, count=1)


def _parse_spans(text: str) -> _Span:
    stack = [_Span(0, len(text), yaml.StreamStartEvent())]
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark and event.end_mark
        start = event.start_mark.index
        end = event.end_mark.index
        if isinstance(event, yaml.CollectionEndEvent):
            span = stack.pop()
            span.end = end if span.is_flow_collection else span.children[-1].end
        elif isinstance(event, yaml.NodeEvent):
            span = _Span(start, start + len(text[start:end].rstrip()), event)
            stack[-1].children.append(span)
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(span)
    return stack[0]


def _list_comments(text: str, start: int, end: int, value: _Span) -> list[str]:
    """Return the comments from `start` to `end`, which enclose `value`."""
    gaps = []
    for span in value.iter_spans():
        if isinstance(span.event, yaml.ScalarEvent):
            gaps.append(text[start : _find_line_end(text, span.start) if span.is_block_scalar else span.start])
            start = span.end
    return [comment for gap in (*gaps, text[start:end]) for comment in _COMMENT.findall(gap)]


def _format_value(value: Json, block_indent: str | None) -> tuple[str, str]:
    """Return the text after the key's colon, and the lines of a block scalar, which needs a `block_indent`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_value(item, None)[0]}" for key, item in value.items()) + "}", ""
    if not isinstance(value, str):
        return json.dumps(value), ""
    if _PLAIN_SCALAR.fullmatch(value):
        return value, ""
    is_printable = value.replace("\n", "").isprintable()
    if block_indent and is_printable and " " in value and value == value.strip():
        return "|-", "".join(f"\n{block_indent}{line}" if line else "\n" for line in value.split("\n"))
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=float("inf")).strip(), ""


def _find_line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def _find_line_end(text: str, offset: int) -> int:
    index = text.find("\n", offset)
    return len(text) if index < 0 else index
