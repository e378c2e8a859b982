"""Seed values extracted from a machine. Random generation would rarely produce a valid URL or a compared literal."""

from collections.abc import Iterable, Iterator

from jinja2 import nodes as jinja

from engine.analysis.names import NAMESPACES
from engine.language import nodes, walk
from engine.language.expressions import Template
from engine.language.validation import Schema
from engine.language.values import Json, to_hashable
from engine.runtime.program import Program
from engine.testing.stub_responses import SPECIAL_KEYS

_ATTRIBUTE_FILTERS = ("selectattr", "rejectattr", "groupby")
_ARRAY_FILTERS = (
    *_ATTRIBUTE_FILTERS,
    *("map", "select", "reject", "first", "last", "min", "max", "sum", "sort", "join", "unique"),
)


class SeedValues:
    """The literals, test values and inferred schemas of `root` and of every machine that it calls."""

    def __init__(self, root: Program) -> None:
        machines = [program.machine for program in root.list_reachable_programs()]
        cases = [case for machine in machines for case in machine.cases]
        tree_nodes = list(_iter_all_nodes([[machine.steps, machine.flows] for machine in machines]))

        self.stub_responses: dict[str, list[Json]] = {}  # by the last segment of the stub's name
        for case in cases:
            for name, stub in case.stubs.items():
                self.stub_responses.setdefault(name.rpartition(".")[2], []).extend(_iter_plain_responses(stub.value))

        self.field_values: dict[str, list[Json]] = {}  # by field name, the values in tests and in comparisons
        test_fields = _iter_fields([[list(case.inputs) for case in cases], list(self.stub_responses.values())])
        for name, value in (*test_fields, *_iter_compared_literals(tree_nodes)):
            self.field_values.setdefault(name, []).append(value)

        self.inferred_schemas = _infer_schemas(tree_nodes)
        literals = _remove_duplicates(
            node.value for node in tree_nodes if isinstance(node, jinja.Const | nodes.MatchArm)
        )
        self.strings: list[str] = [value for value in literals if type(value) is str]
        numbers = (value for value in literals if type(value) in (int, float))
        self.numbers: list[float] = _remove_duplicates(number + offset for number in numbers for offset in (0, 1, -1))


def _iter_plain_responses(stub: Json) -> Iterator[Json]:
    """Yield the responses of `stub` without `$usage`, skipping those that have any other special key."""
    for response in stub if isinstance(stub, list) else [stub]:
        if not isinstance(response, dict):
            yield response
        elif response.keys() & SPECIAL_KEYS <= {"$usage"}:
            yield {key: value for key, value in response.items() if key != "$usage"}


def _iter_fields(value: Json) -> Iterator[tuple[str, Json]]:
    """Yield the name and value of every object field in `value`, recursively."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _iter_fields(item)


def _iter_all_nodes(root: object) -> Iterator[object]:
    """Yield every node in `root`, replacing each template with the nodes of its Jinja tree."""
    for node in walk.iter_nodes(root):
        if isinstance(node, Template) and node.tree:
            yield node.tree
            yield from node.tree.find_all(jinja.Node)
        else:
            yield node


def _infer_schemas(tree_nodes: Iterable[object]) -> dict[str | None, Schema]:
    """Infer a schema for each field name from how expressions read it. The key None is for array items."""
    array_names = set()
    method_node_ids = set()
    keys_by_field: dict[str | None, list[str]] = {}
    for node in tree_nodes:
        match node:
            case jinja.Call():
                method_node_ids.add(id(node.node))
                if isinstance(node.node, jinja.Getattr) and (key := _get_field_name(node)):  # `.get(key)`
                    keys_by_field.setdefault(_get_field_name(node.node.node), []).append(key)
            case jinja.Getattr(node=jinja.Name(name=name)) if name in ("input", *NAMESPACES):
                pass
            case jinja.Getattr(attr=str(key)) | jinja.Getitem(arg=jinja.Const(value=str(key))):
                if id(node) not in method_node_ids:
                    keys_by_field.setdefault(_get_field_name(node.node), []).append(key)
            case jinja.Keyword(key="attribute", value=jinja.Const(value=str(key))):
                keys_by_field.setdefault(None, []).append(key)
            case jinja.Filter(name=name, args=[jinja.Const(value=str(key)), *_]) if name in _ATTRIBUTE_FILTERS:
                keys_by_field.setdefault(None, []).append(key)
        array_names.add(_get_field_name(_get_array_operand(node)))
    schemas: dict[str | None, Schema] = {name: {"type": "array"} for name in array_names if name}
    for field_name, keys in keys_by_field.items():
        properties = dict.fromkeys(keys, True)
        schemas[field_name] = {"type": "object", "properties": properties, "required": list(properties)}
    return schemas


def _iter_compared_literals(tree_nodes: Iterable[object]) -> Iterator[tuple[str, Json]]:
    """Yield the field name and the literal of each comparison between the two."""
    for node in tree_nodes:
        match node:
            case jinja.Compare(ops=[jinja.Operand(expr=jinja.Const(value=value))]):
                if name := _get_field_name(node.expr):
                    yield name, value


def _get_array_operand(node: object) -> jinja.Node | None:
    """Return the expression that `node` uses as an array, if any."""
    match node:
        case nodes.ForEachStep():
            return node.items.tree
        case jinja.For():
            return node.iter
        case jinja.Getitem(arg=jinja.Const(value=int()) | jinja.Slice()):
            return node.node
        case jinja.Filter() if node.name in _ARRAY_FILTERS:
            return node.node
    return None


def _get_field_name(expression: jinja.Node | None) -> str | None:
    """Return the name of the field that `expression` reads, if any."""
    match expression:
        case jinja.Getattr(attr=str(name)) | jinja.Getitem(arg=jinja.Const(value=str(name))):
            return name
        case jinja.Call(node=jinja.Getattr(attr="get"), args=[jinja.Const(value=str(name)), *_]):
            return name
        case jinja.Filter(name="default" | "d" | "lower" | "trim"):
            return _get_field_name(expression.node)
    return None


def _remove_duplicates(values: Iterator[Json]) -> list[Json]:
    return list({to_hashable(value): value for value in values}.values())
