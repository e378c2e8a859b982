"""A parser for YAML 1.2 with JSON types only, whose nodes carry source positions."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import yaml
from msgspec import Struct

from engine.language import limits, yaml_errors
from engine.language.diagnostics import DiagnosticReport, Position
from engine.language.errors import BaseError, UsageError
from engine.language.values import TOO_DEEP_MESSAGE, Json, is_too_deep, to_hashable


class ScalarNode(Struct, frozen=True, gc=False):
    """A string, number, boolean or null."""

    position: Position
    value: Json
    text: str  # before type resolution
    raw: str  # the source text, including quotes and escapes
    style: str  # a quote character, `|` or `>`; empty for a plain scalar
    comment: str = ""  # the comment after a plain scalar, including the `#`


class SequenceNode(Struct, frozen=True, gc=False):
    """A YAML sequence."""

    position: Position
    items: list[YamlNode]


class MappingNode(Struct, frozen=True, gc=False):
    """A YAML mapping. `pairs` has `<<` merges applied, and may have duplicate keys: see `get_unique_pairs`."""

    position: Position
    pairs: list[tuple[ScalarNode, YamlNode]]
    flow_style: bool = False


class InvalidNode(Struct, frozen=True, gc=False):
    """A placeholder for a value whose error has been reported."""

    position: Position


type YamlNode = ScalarNode | SequenceNode | MappingNode | InvalidNode
type _Pair = tuple[ScalarNode, YamlNode]

_KEYWORD_VALUES = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBER = re.compile(
    r"(?P<decimal>[-+]?[0-9]+)|(?P<prefixed>0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?P<float>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?)"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)"
)
_COMMENT = re.compile(r"[ \t]+(#.*)")
_ANCHOR = re.compile(r"&\S+\s*(?:#.*\s*)*")
_SURROGATE_PAIR = re.compile(r"\\\\|\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CHARACTERS_PER_NODE = 64  # an alias of a long string counts as several nodes
_MAX_RECOVERY_ATTEMPTS = 20
_MAX_RECOVERABLE_LENGTH = 256 * limits.KIB  # each recovery attempt parses the whole text again


def parse_document(text: str, file: str, report: DiagnosticReport) -> YamlNode | None:
    """Return the root node of the single document in `text`, or None after an unrecoverable error.

    Errors are added to `report`, with positions in `file`.
    """
    text = _normalize_source(text)
    replaced_positions: set[Position] = set()
    for _ in range(_MAX_RECOVERY_ATTEMPTS):
        try:
            return _Composer(text, file, report, replaced_positions).compose_document()
        except _DocumentLimitError:
            return None
        except yaml.YAMLError as error:
            diagnosis = yaml_errors.diagnose_error(error, text, file)
        # After a recovery, an error with no specific diagnosis may be caused by the recovery itself.
        if diagnosis.is_specific or not replaced_positions:
            report.add_error(diagnosis.position, "syntax", diagnosis.message, diagnosis.hint)
        if diagnosis.recovered_text is None or len(text) > _MAX_RECOVERABLE_LENGTH:
            return None
        text = diagnosis.recovered_text
        replaced_positions.add(diagnosis.position)
    return None


def parse_data(text: str, file: str) -> Json:
    """Parse YAML or JSON `text` into a JSON value. Raises `UsageError`, with positions in `file`."""
    # libyaml rejects or alters some valid JSON: keys over 1,024 characters, and raw characters such as U+0085.
    with suppress(ValueError, RecursionError):
        return _parse_strict_json(text.removeprefix("\ufeff"))
    report = DiagnosticReport()
    node = parse_document(text, file, report)
    data = None if node is None else node_to_json(node, report)
    if report.has_errors:
        raise UsageError("\n".join(f"{error.position}: {error.message}; {error.hint}" for error in report.diagnostics))
    return data


def node_to_json(node: YamlNode, report: DiagnosticReport) -> Json:
    """Convert `node` to a JSON value, adding duplicate keys to `report`. An `InvalidNode` becomes null."""
    if isinstance(node, ScalarNode):
        return node.value
    if isinstance(node, SequenceNode):
        return [node_to_json(item, report) for item in node.items]
    if isinstance(node, MappingNode):
        return {key.text: node_to_json(value, report) for key, value in get_unique_pairs(node, report)}
    return None


def get_unique_pairs(mapping: MappingNode, report: DiagnosticReport, *, typed: bool = False) -> list[_Pair]:
    """Return the pairs of `mapping`, reporting and omitting duplicate keys. Keys compare as text unless `typed`."""
    pairs: dict[object, _Pair] = {}
    for pair in mapping.pairs:
        key = pair[0]
        first = pairs.setdefault(to_hashable(key.value) if typed else key.text, pair)
        if first is not pair:
            hint = f"it is already on line {first[0].position.line}; keep one, or start a new list item with `- `"
            report.add_error(key.position, "duplicate", f"the key `{key.text}` is given twice", hint)
    return list(pairs.values())


def advance_position(position: Position, text: str) -> Position:
    """Return the position after `text`, which starts at `position`."""
    *lines, last_line = text.split("\n")
    return Position(position.file, position.line + len(lines), len(last_line) + (1 if lines else position.column))


def _parse_strict_json(text: str) -> Json:
    """Raise `ValueError` for any invalid input; the YAML parser then reports it with a position."""
    data = json.loads(
        text, object_pairs_hook=_build_unique_dict, parse_int=_resolve_plain_scalar, parse_float=_resolve_plain_scalar
    )
    json.dumps(data, ensure_ascii=False, allow_nan=False).encode()  # rejects NaN and lone surrogates
    if is_too_deep(data):
        raise ValueError(TOO_DEEP_MESSAGE)
    return data


def _build_unique_dict(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    if len(data := dict(pairs)) < len(pairs):
        raise ValueError("duplicate key")
    return data


def _normalize_source(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not text.lstrip().startswith(("{", "[")):
        return text
    # JSON escapes a character above U+FFFF as a surrogate pair, which libyaml rejects.
    return _SURROGATE_PAIR.sub(_decode_surrogate_pair, text)


def _decode_surrogate_pair(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1] + match[2]).decode("utf-16-be") if match[1] else match[0]


def _resolve_plain_scalar(text: str) -> Json:
    """Return the value of `text` in YAML's core schema. Raises `ValueError` for a number that JSON cannot represent."""
    if text in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text]
    number = _NUMBER.fullmatch(text)
    if number is None:
        return text
    if number.lastgroup == "float" and math.isfinite(value := float(text)):
        return value
    if number.lastgroup == "decimal" and len(text) <= limits.INTEGER_DIGITS:
        return int(text)
    if number.lastgroup == "prefixed" and len(text) <= limits.INTEGER_DIGITS * 0.8:  # a hex digit is 1.2 decimal digits
        return int(text, 0)
    raise ValueError(text)


class _DocumentLimitError(BaseError):
    """The document exceeds the depth or node limit. The error has been reported."""


class _AnchoredNode(Struct, frozen=True):
    node: YamlNode
    node_count: int
    height: int


class _Composer:
    """Builds nodes from libyaml's events, checking the depth and node limits as it goes."""

    def __init__(self, text: str, file: str, report: DiagnosticReport, replaced_positions: set[Position]) -> None:
        self._text = text
        self._file = file
        self._report = report
        self._replaced_positions = replaced_positions
        self._read_event: Callable[[], Any] = yaml.CBaseLoader(text.encode(errors="surrogatepass")).get_event
        self._anchors: dict[str, _AnchoredNode] = {}
        self._node_count = 0
        self._max_depth = 0

    def compose_document(self) -> YamlNode:
        self._read_event()  # stream start
        if type(self._read_event()) is yaml.StreamEndEvent:
            return ScalarNode(Position(self._file, 1, 1), None, "", "", "")
        root = self._compose_node(self._read_event(), 0)
        self._read_event()  # document end
        event = self._read_event()
        if type(event) is yaml.DocumentStartEvent and self._read_event().start_mark.index < len(self._text):
            hint = "a file contains one document: remove this `---`, or move what follows to a separate file"
            self._report_syntax_error(self._get_position(event), "a second YAML document starts here", hint)
        return root

    def _compose_node(self, event: Any, depth: int) -> YamlNode:
        if type(event) is yaml.AliasEvent:
            return self._resolve_alias(event, depth)
        if event.anchor is None:
            return self._compose_content(event, depth)
        outer_node_count = self._node_count
        outer_max_depth = self._max_depth
        self._max_depth = depth
        node = self._compose_content(event, depth)
        self._anchors[event.anchor] = _AnchoredNode(node, self._node_count - outer_node_count, self._max_depth - depth)
        self._max_depth = max(outer_max_depth, self._max_depth)
        return node

    def _compose_content(self, event: Any, depth: int) -> YamlNode:
        position = self._get_position(event)
        node: YamlNode
        if type(event) is yaml.ScalarEvent:
            self._count_nodes(position, 1, depth)
            node = self._compose_scalar(event, position)
        else:
            self._count_nodes(position, 1, depth + 1)
            is_sequence = type(event) is yaml.SequenceStartEvent
            items = []
            while not isinstance(child_event := self._read_event(), yaml.CollectionEndEvent):
                items.append(self._compose_node(child_event, depth + 1))
            node = SequenceNode(position, items) if is_sequence else self._compose_mapping(event, position, items)
        if event.tag is None:
            return node
        return self._report_syntax_error(
            position, "YAML tags are not supported", "put the value in quotes if it is text"
        )

    def _compose_scalar(self, event: Any, position: Position) -> YamlNode:
        if self._replaced_positions and position in self._replaced_positions:
            return InvalidNode(position)
        text = event.value
        start = event.start_mark.index
        end = event.end_mark.index
        if event.anchor and (anchor := _ANCHOR.match(self._text, start, end)):
            start = anchor.end()
            position = advance_position(position, anchor[0])
        raw = self._text[start:end]
        if event.style:
            return ScalarNode(position, text, text, raw, event.style)
        comment = _COMMENT.match(self._text, end)
        try:
            return ScalarNode(position, _resolve_plain_scalar(text), text, raw, "", comment[1] if comment else "")
        except ValueError:
            message = f"`{text[:40]}` is not a number that JSON can represent"
            return self._report_syntax_error(position, message, "quote it if it is text")

    def _compose_mapping(self, event: Any, position: Position, items: list[YamlNode]) -> YamlNode:
        if self._text.startswith("{{", event.start_mark.index):
            return self._report_syntax_error(position, *yaml_errors.UNQUOTED_TEMPLATE)
        pairs = []
        merge_values = []
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key, ScalarNode):
                if not isinstance(key, InvalidNode):
                    self._report_syntax_error(key.position, "a key must be a scalar", "put the key in quotes")
            elif key.raw == "<<":
                merge_values.append(value)
            else:
                pairs.append((key, value))
        if merge_values:
            pairs = self._get_merged_pairs(merge_values, pairs) + pairs
        return MappingNode(position, pairs, bool(event.flow_style))

    def _get_merged_pairs(self, merge_values: list[YamlNode], explicit_pairs: list[_Pair]) -> list[_Pair]:
        """Return the pairs that `<<` adds. Explicit keys take precedence, then earlier sources."""
        seen_keys = {to_hashable(key.value) for key, _ in explicit_pairs}
        pairs = []
        for value in merge_values:
            for source in value.items if isinstance(value, SequenceNode) else [value]:
                if isinstance(source, MappingNode):
                    pairs += [pair for pair in source.pairs if to_hashable(pair[0].value) not in seen_keys]
                    seen_keys |= {to_hashable(key.value) for key, _ in source.pairs}
                elif not isinstance(source, InvalidNode):
                    hint = "write `<<: *name` for a mapping `&name`"
                    self._report_syntax_error(source.position, "`<<` can only merge mappings", hint)
        return pairs

    def _resolve_alias(self, event: Any, depth: int) -> YamlNode:
        position = self._get_position(event)
        anchored = self._anchors.get(event.anchor)
        if anchored is None:
            hint = f"define `&{event.anchor}` on an earlier value, or put this one in quotes if it is text"
            return self._report_syntax_error(position, f"`*{event.anchor}` refers to an undefined anchor", hint)
        node_count = anchored.node_count + _count_characters(anchored.node) // _CHARACTERS_PER_NODE
        self._count_nodes(position, node_count, depth + anchored.height)
        return anchored.node

    def _count_nodes(self, position: Position, node_count: int, depth: int) -> None:
        self._node_count += node_count
        if depth > self._max_depth:
            self._max_depth = depth
        if depth > limits.NESTING_DEPTH:
            message, hint = yaml_errors.TOO_DEEP
        elif self._node_count > limits.YAML_NODES:
            message = f"the file contains more than {limits.YAML_NODES:,} values, with its aliases expanded"
            hint = "split it, or use fewer aliases"
        else:
            return
        self._report.add_error(position, "limit", message, hint)
        raise _DocumentLimitError

    def _get_position(self, event: Any) -> Position:
        mark = event.start_mark
        return Position(self._file, mark.line + 1, mark.column + 1)

    def _report_syntax_error(self, position: Position, message: str, hint: str) -> InvalidNode:
        self._report.add_error(position, "syntax", message, hint)
        return InvalidNode(position)


def _count_characters(node: YamlNode) -> int:
    """Return the total length of the scalars in `node`, including keys."""
    if isinstance(node, SequenceNode):
        return sum(map(_count_characters, node.items))
    if isinstance(node, MappingNode):
        return sum(len(key.text) + _count_characters(value) for key, value in node.pairs)
    return len(node.text) if isinstance(node, ScalarNode) else 0
