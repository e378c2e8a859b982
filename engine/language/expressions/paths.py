"""Variable lookups, and the keys and indexes that follow them. Most evaluation time is spent here."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from jinja2 import nodes

from engine.language.diagnostics import suggest_name
from engine.language.expressions.errors import UndefinedError
from engine.language.expressions.operators import get_item, get_slice
from engine.language.values import Json

type Variables = dict[str, Json]
type CompiledExpression = Callable[[Variables], Json]

# The interpreter mutates these objects, so an expression that evaluates to one of them returns a copy.
MUTABLE_VARIABLES = ("steps", "loop")

# The variable that holds `(items, index)` for the innermost `{% for %}`. No identifier can refer to it.
FOR_STATE_KEY = "for state"


def _get_adjacent_item(items: list[Json], index: int) -> Json:
    if not 0 <= index < len(items):
        raise UndefinedError(f"there is no item {'before the first' if index < 0 else 'after the last'}")
    return items[index]


LOOP_FIELDS: dict[str, Callable[[list[Json], int], Json]] = {
    "index": lambda items, index: index + 1,
    "index0": lambda items, index: index,
    "revindex": lambda items, index: len(items) - index,
    "revindex0": lambda items, index: len(items) - index - 1,
    "first": lambda items, index: index == 0,
    "last": lambda items, index: index == len(items) - 1,
    "length": lambda items, index: len(items),
    "previtem": lambda items, index: _get_adjacent_item(items, index - 1),
    "nextitem": lambda items, index: _get_adjacent_item(items, index + 1),
    "depth": lambda items, index: 1,
    "depth0": lambda items, index: 0,
}


def capture_for_loop(variables: Variables) -> Json:
    """Return `loop` as a value inside `{% for %}`: the accumulators, and the `LOOP_FIELDS` of this iteration."""
    loop = dict(variables.get("loop", {}))
    for name, get_field in LOOP_FIELDS.items():
        with suppress(UndefinedError):  # no `previtem` or `nextitem`
            loop[name] = get_field(*variables[FOR_STATE_KEY])
    return loop


class _UnknownVariableError(UndefinedError):
    """Takes the unknown name and the variables in scope, and formats its message on demand."""

    def __str__(self) -> str:
        name, variables = self.args
        return f"unknown name `{name}`; {suggest_name(name, filter(str.isidentifier, variables), 'names')}"


def compile_variable(name: str) -> CompiledExpression:
    """Return a closure that reads the variable `name`, or raises `UndefinedError`."""

    def read_variable(variables: Variables) -> Json:
        try:
            return variables[name]
        except KeyError:
            raise _UnknownVariableError(name, variables) from None

    return read_variable


def get_literal_key(node: nodes.Node) -> str | int | None:
    """Return the key that `a.b`, `a['b']` or `a[0]` reads, or None for any other node."""
    if isinstance(node, nodes.Getattr):
        return node.attr
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const) and type(node.arg.value) in (str, int):
        key: str | int = node.arg.value
        return key
    return None


def get_literal_path(node: nodes.Node) -> list[str | int] | None:
    """Return the variable name and the literal keys of a node such as `a.b[0]`, or None for any other node."""
    if isinstance(node, nodes.Name):
        return [node.name]
    if isinstance(node, nodes.Getattr | nodes.Getitem) and (key := get_literal_key(node)) is not None:
        return [*path, key] if (path := get_literal_path(node.node)) else None
    return None


def _format_path(path: Sequence[str | int]) -> str:
    return str(path[0]) + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in path[1:])


def create_subscript_reader(container_node: nodes.Node) -> Callable[[Json, Json], Json]:
    """Return a function that reads a key or a slice from the value of `container_node`.

    Reads from `steps` and `steps.ID` are lenient: they return null for a step that has no output.
    """
    path = get_literal_path(container_node)
    path_text = _format_path(path) if path else None

    def read_strictly(container: Json, key: Json) -> Json:
        return get_slice(container, key) if isinstance(key, slice) else get_item(container, key, path_text)

    def read_step_output(steps: Json, key: Json) -> Json:
        return steps.get(key) if isinstance(key, str) else read_strictly(steps, key)

    def read_output_field(output: Json, key: Json) -> Json:
        if key == "error":
            return output.get(key) if isinstance(output, dict) else None
        has_failed = isinstance(output, dict) and len(output) == 1 and "error" in output
        return None if output is None or has_failed else read_strictly(output, key)

    if path == ["steps"]:
        return read_step_output
    if isinstance(container_node, nodes.Getattr | nodes.Getitem) and get_literal_path(container_node.node) == ["steps"]:
        return read_output_field
    return read_strictly


def compile_fast_path(path: Sequence[Json], slow_path: CompiledExpression) -> CompiledExpression:
    """Return a closure that reads the literal `path` by direct indexing.

    If indexing fails, the closure calls `slow_path`, which returns the lenient result or raises a descriptive error.
    """
    if len(path) == 2:
        name, key = path

        def read_one_key(variables: Variables) -> Json:
            try:
                return variables[name][key]
            except LookupError, TypeError:
                return slow_path(variables)

        return read_one_key

    if len(path) == 3:
        name, outer_key, inner_key = path

        def read_two_keys(variables: Variables) -> Json:
            try:
                return variables[name][outer_key][inner_key]
            except LookupError, TypeError:
                return slow_path(variables)

        return read_two_keys

    def read_many_keys(variables: Variables) -> Json:
        value = variables
        try:
            for key in path:
                value = value[key]
        except LookupError, TypeError:
            return slow_path(variables)
        return value

    return read_many_keys
