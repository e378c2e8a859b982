"""A graph of the data dependencies between a machine's steps. It ignores conditions and the fields of an output."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from jinja2 import nodes as jinja

from engine.language import nodes
from engine.language.expressions import Template
from engine.language.expressions.paths import get_literal_path
from engine.language.walk import get_child_bodies, get_tool_uses, iter_nodes

type Vertex = tuple[str, Hashable]  # a namespace, and a name or a step's key in it


def get_context_vertex(step: nodes.Step) -> Vertex:
    """Return the vertex for the data that `step` receives. For an `ask`, that is what its model sees."""
    return "context", step.key


def get_output_vertex(step: nodes.Step) -> Vertex:
    """Return the vertex for the output of `step`."""
    return "output", step.key


def iter_references(root: object) -> Iterator[tuple[str, str | int | None]]:
    """Yield each variable that the templates in `root` read, with the literal key that follows it, if any."""
    for template in iter_nodes(root):
        if isinstance(template, Template) and template.tree:
            yield from iter_tree_references(template.tree)


def iter_tree_references(tree: jinja.Node) -> Iterator[tuple[str, str | int | None]]:
    """Like `iter_references`, for one parsed template or expression."""
    if path := get_literal_path(tree):
        yield str(path[0]), path[1] if len(path) > 1 else None
    else:
        for child in tree.iter_child_nodes():
            yield from iter_tree_references(child)


class DataFlowGraph:
    """`successors` maps each vertex of `machine` to those that can contain its text."""

    def __init__(self, machine: nodes.MachineDefinition) -> None:
        self.successors: defaultdict[Vertex, list[Vertex]] = defaultdict(list)
        self._add_body(machine.steps, {}, ("result", None))
        for name, flow in machine.flows.items():
            self._add_body(flow.value, {}, ("flow", name))

    def _add_body(self, body: nodes.Body, variables: Mapping[str, Vertex], output: Vertex) -> None:
        for step in body:
            self._add_step(step, dict(variables))
        if body:
            self.successors[get_output_vertex(body[-1])].append(output)

    def _add_step(self, step: nodes.Step, variables: dict[str, Vertex]) -> None:
        context, output = get_context_vertex(step), get_output_vertex(step)
        for name, value in step.let.entries.items() if step.let else ():
            self._define_variable(step, name, value, variables)
        if isinstance(step, nodes.ForEachStep):
            self._define_variable(step, step.name, step.items, variables)
        elif isinstance(step, nodes.WhileStep | nodes.StatesStep) and step.accumulate:
            self._add_reads(step.accumulate, variables, output)
            self.successors[output] += [("loop", name) for name in step.accumulate.entries]
        elif isinstance(step, nodes.RunStep):
            self.successors["flow", step.flow.value].append(output)
            for name, vertex in variables.items():
                self.successors[vertex].append(("variable", name))
        elif not isinstance(step, nodes.MatchStep | nodes.WhileStep):
            self._add_reads([step.values, [use.arguments for use in get_tool_uses(step)]], variables, context)
        if isinstance(step, nodes.AskStep):
            self._share_context(step)
        if not has_closed_output(step):
            self.successors[context].append(output)
        if step.id:
            self.successors[output].append(("steps", step.id))
        for body in get_child_bodies(step):
            self._add_body(body, variables, output)

    def _define_variable(self, step: nodes.Step, name: str, value: object, variables: dict[str, Vertex]) -> None:
        vertex = ("variable", (step.key, name))
        self._add_reads(value, variables, vertex)
        variables[name] = vertex

    def _add_reads(self, root: object, variables: Mapping[str, Vertex], target: Vertex) -> None:
        for name, key in iter_references(root):
            source = (name, key) if name in ("steps", "loop") else variables.get(name, ("variable", name))
            self.successors[source].append(target)

    def _share_context(self, step: nodes.AskStep) -> None:
        """Connect `step` in both directions to its conversation and to the other agents of its hand-off group."""
        peers = [get_context_vertex(target) for target in step.targets]
        if step.conversation:
            peers.append(("conversation", step.conversation.value))
        for peer in peers:
            self.successors[peer].append(get_context_vertex(step))
            self.successors[get_context_vertex(step)].append(peer)


def has_closed_output(step: nodes.Step) -> bool:
    """Return whether `step` is an `ask` whose `returns` has only enums, numbers and booleans, so no free text."""
    if not (isinstance(step, nodes.AskStep) and step.returns):
        return False
    return all(
        isinstance(schema, dict) and ("enum" in schema or schema.get("type") in ("integer", "number", "boolean"))
        for schema in step.returns.validator.properties.values()
    )
