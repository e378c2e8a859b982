"""Lexical scopes that map names to static types."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from engine.analysis.types import EnumValues, Type
from engine.language.diagnostics import Position
from engine.language.nodes import Step

# `loop` holds the accumulators of enclosing loops, and `finished_loop` those of preceding loops.
type Namespace = Literal["variable", "step", "loop", "finished_loop"]
type Symbol = tuple[Namespace, str]
type AccessPath = tuple[str | int, ...]
type EnumGuard = tuple[EnumValues, Position]  # an enum, and the position of a condition that depends on it

WILDCARD = "?"  # bound where a step cannot be analyzed; it matches any name that the step might define


class TypeScope:
    """One level of nesting, created for `step` if that is set.

    Steps and finished loops are bound in `boundary`: the nearest scope with `is_boundary`, outside which they are not
    visible. `depth` defaults to one more than the parent's.
    """

    def __init__(
        self,
        parent: TypeScope | None = None,
        *,
        is_boundary: bool = False,
        step: Step | None = None,
        depth: int | None = None,
    ) -> None:
        if depth is None:
            depth = parent.depth + 1 if parent else 0
        self.parent = parent
        self.step = step
        self.depth: int = depth
        self.boundary: TypeScope = parent.boundary if parent and not is_boundary else self
        self.guards: frozenset[EnumGuard] = parent.guards if parent else frozenset()
        # The paths whose type or existence a condition has tested.
        self.refined_paths: frozenset[AccessPath] = parent.refined_paths if parent else frozenset()
        self.bindings: dict[Namespace, dict[str, Type]] = defaultdict(dict)

    def find_type(self, namespace: Namespace, name: str) -> Type | None:
        """Return the type of the innermost binding of `name`, or None if it is unbound."""
        local_type = self.bindings[namespace].get(name) if namespace in self.bindings else None
        return self.parent.find_type(namespace, name) if local_type is None and self.parent else local_type

    def bind_symbols(self, types: Mapping[Symbol, Type]) -> None:
        """Bind each of `types` in this scope."""
        for (namespace, name), symbol_type in types.items():
            self.bindings[namespace][name] = symbol_type

    def get_names(self, *namespaces: Namespace) -> Collection[str]:
        """Return the visible names, innermost first, as a view: a copy for each unknown name would be quadratic."""
        mappings = [scope.bindings[namespace] for scope in self.iter_chain() for namespace in namespaces]
        return ChainMap(*reversed(mappings))

    def iter_chain(self) -> Iterator[TypeScope]:
        """Yield this scope, then its ancestors."""
        scope: TypeScope | None = self
        while scope:
            yield scope
            scope = scope.parent


class FlowScope(TypeScope):
    """Records what a flow reads from its caller, so that the result can be reused for a `run` with equal types."""

    def __init__(self, parent: TypeScope) -> None:
        super().__init__(parent, is_boundary=True)
        self._caller_scope = parent
        self._free_symbols: dict[Symbol, Type | None] = {}

    def find_type(self, namespace: Namespace, name: str) -> Type | None:
        if name in self.bindings[namespace]:
            return self.bindings[namespace][name]
        caller_type = self._caller_scope.find_type(namespace, name)
        self._free_symbols[namespace, name] = caller_type
        return caller_type

    def matches_caller(self, scope: TypeScope) -> bool:
        """Return whether `scope` has the same type for every symbol that the flow read from its caller."""
        return all(scope.find_type(*symbol) == symbol_type for symbol, symbol_type in self._free_symbols.items())
