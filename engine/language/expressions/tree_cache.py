"""Reuses the trees of unchanged templates between parses of a file, which an editor requests on each keystroke."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jinja2 import nodes

from engine.language.expressions.positions import TemplateSource

type _Key = tuple[str, str, bool]  # a scalar's text, its raw source, and whether it is parsed as an expression

ACTIVE_TREE_CACHE: ContextVar[TreeCache | None] = ContextVar("active_tree_cache", default=None)


class TreeCache:
    """The valid trees of the previous parse. Reusing one moves its positions, which invalidates that parse."""

    def __init__(self) -> None:
        self._unused: dict[_Key, list[tuple[TemplateSource, nodes.Node]]] = {}
        self._used: dict[_Key, list[tuple[TemplateSource, nodes.Node]]] = {}

    @contextmanager
    def reuse_trees(self) -> Iterator[None]:
        """Use this cache for one parse, in this context."""
        self._unused = self._used
        self._used = defaultdict(list)
        with ACTIVE_TREE_CACHE.set(self):
            yield

    def take_tree(self, source: TemplateSource, is_expression: bool) -> nodes.Node | None:
        """Return a tree of the same text, moved to the position of `source`, or None."""
        if not (entries := self._unused.get((source.text, source.excerpt.raw, is_expression))):
            return None
        cached_source, tree = entries.pop()
        cached_source.excerpt = source.excerpt
        self.add_tree(cached_source, is_expression, tree)
        return tree

    def add_tree(self, source: TemplateSource, is_expression: bool, tree: nodes.Node) -> None:
        """Keep `tree` for the next parse, unless it may depend on an included file."""
        if "include" not in source.text:
            self._used[source.text, source.excerpt.raw, is_expression].append((source, tree))
