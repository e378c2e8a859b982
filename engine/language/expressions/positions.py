"""Maps the nodes of a template to their line and column in the source file."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Self

from jinja2 import nodes
from msgspec import Struct

from engine.language.diagnostics import Position

# What precedes a scalar's content: an anchor or a tag, then a quote or the header line of a block scalar.
_SCALAR_PREFIX = r"""(?:[&!]\S*\s+)*(?:(?P<quote>["'])|[|>].*)?"""
# One non-whitespace character of the content, by quote style. An escape that yields whitespace matches no group.
_CHARACTER_PATTERNS = {
    None: r"(\S)",
    "'": r"(''|\S)",
    '"': r"\\(?:[\stnvfrN_LP]|(?:x|u00|U000000)(?:0[9a-dA-D]|20|85|[aA]0))|(\\(?:x..|u.{4}|U.{8}|.)|\S)",
}


class SourceExcerpt(Struct, frozen=True):
    """The start position and the raw source text of a YAML scalar or an included file."""

    position: Position
    raw: str

    def get_position(self, offset: int) -> Position:
        """Return the position of the character at `offset` in `raw`."""
        start = self.position
        if newline_count := self.raw.count("\n", 0, offset):
            return Position(start.file, start.line + newline_count, offset - self.raw.rfind("\n", 0, offset))
        return Position(start.file, start.line, start.column + offset)


class TemplateSource:
    """The text of a template that appears verbatim in `excerpt`."""

    def __init__(self, text: str, excerpt: SourceExcerpt) -> None:
        self.text = text
        self.excerpt = excerpt

    def get_position(self, offset: int) -> Position:
        """Return the position of the character at `offset` in `text`."""
        return self.excerpt.get_position(offset)


class ScalarSource(TemplateSource):
    """The text of a template in a YAML scalar.

    Folding and indentation change only whitespace, so the nth non-whitespace character of the text corresponds to the
    nth of the raw scalar.
    """

    def get_position(self, offset: int) -> Position:
        count = min(len(self._text_offsets), len(self._raw_offsets))
        if not count:
            return self.excerpt.get_position(0)
        index = min(bisect_left(self._text_offsets, offset), count - 1)
        return self.excerpt.get_position(self._raw_offsets[index])

    @cached_property
    def _text_offsets(self) -> list[int]:
        return [match.start() for match in re.finditer(r"\S", self.text)]

    @cached_property
    def _raw_offsets(self) -> list[int]:
        prefix = re.match(_SCALAR_PREFIX, self.excerpt.raw)
        assert prefix  # every part of the pattern is optional
        pattern = re.compile(_CHARACTER_PATTERNS[prefix["quote"]])
        return [match.start() for match in pattern.finditer(self.excerpt.raw, prefix.end()) if match[1]]


class TagSpan(Struct):
    """The extent of one `{{ }}` or `{% %}` tag, or of a bare expression.

    `end` is the end of the source until the lexer reaches the closing delimiter.
    """

    source: TemplateSource
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]


class TokenLocation(int):
    """A line number that also carries the token's tag and offset. Jinja's parser copies it to each node's `lineno`."""

    tag: TagSpan
    offset: int

    @classmethod
    def from_offset(cls, line: int, tag: TagSpan, offset: int) -> Self:
        """Return the location of the token at `offset` in the source of `tag`."""
        location = cls(line)
        location.tag = tag
        location.offset = offset
        return location

    @property
    def position(self) -> Position:
        return self.tag.source.get_position(self.offset)


def find_start_location(node: nodes.Node) -> TokenLocation | None:
    """Return the location of the first token of `node`, whose `lineno` is often an operator or the following token."""
    if isinstance(node, nodes.Stmt) and isinstance(node.lineno, TokenLocation):
        return node.lineno
    candidates = [location for location in _iter_start_candidates(node) if location is not None]
    return min(candidates, key=lambda location: location.offset, default=None)


def _iter_start_candidates(node: nodes.Node) -> Iterator[TokenLocation | None]:
    if isinstance(node.lineno, TokenLocation):
        yield node.lineno
    if first_child := next(node.iter_child_nodes(), None):
        yield find_start_location(first_child)
    if isinstance(node, nodes.CondExpr):
        yield find_start_location(node.expr1)


def find_position(node: nodes.Node, word: str | None = None) -> Position | None:
    """Return the position of `word` in `node`, or the start of `node` if `word` is None or does not occur."""
    start = find_start_location(node)
    if start is None:
        return None
    if word:
        pattern = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)")
        # Search from the node's own token first, so that each `b` in `a.b.b` gets its own position.
        is_postfix = isinstance(node, nodes.Getattr | nodes.Getitem | nodes.Filter | nodes.Test)
        for location in (node.lineno, start) if is_postfix else (start,):
            if isinstance(location, TokenLocation):
                source = location.tag.source
                if match := pattern.search(source.text, location.offset, location.tag.end):
                    return source.get_position(match.start())
    return start.position
