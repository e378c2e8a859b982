"""The path that a run took through its machine's diagram."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec import Struct

from engine.analysis.diagram.builder import END_NODE_ID, START_NODE_ID, Diagram
from engine.inspection.run_tree import StepNode, TreeNode
from engine.language import nodes, walk
from engine.runtime.address import is_model_tool_call_address

# The ids of the nodes through which execution may leave a step, innermost first: its last descendants, then the step.
# The path continues from the first one that has a route to the next node.
type _ExitChain = tuple[str, ...]


class DiagramPath(Struct, frozen=True):
    """The edges and nodes of a diagram that a run visited."""

    edge_indexes: set[int]
    visit_counts: Counter[str]  # by node id
    latest_visits: dict[str, StepNode]  # by node id; a visit that did not finish takes precedence


def trace_diagram_path(
    diagram: Diagram, machine: nodes.MachineDefinition, root: StepNode, is_done: bool
) -> DiagramPath:
    """Return the path of the run whose tree is `root`. If the run `is_done`, the path leads to the end node."""
    tracer = _PathTracer(diagram, machine)
    exits = tracer.trace_children(root, START_NODE_ID)
    if is_done:
        for exit_chain in exits:
            tracer.connect_nodes(exit_chain, END_NODE_ID)
    return tracer.path


class _PathTracer:
    def __init__(self, diagram: Diagram, machine: nodes.MachineDefinition) -> None:
        self.path = DiagramPath(set(), Counter(), {})
        self.connect_nodes = cache(self._add_route)
        self._diagram = diagram
        # A run can pass through these nodes without executing a step: skipped steps, and the transitions of a state.
        self._pass_through_ids = {step.key for step in walk.iter_machine_steps(machine) if step.condition}
        self._pass_through_ids |= {node.id for node in diagram.nodes.values() if node.kind == "next"}
        self._outgoing_edge_indexes: defaultdict[str, list[int]] = defaultdict(list)
        for index, edge in enumerate(diagram.edges):
            self._outgoing_edge_indexes[edge.source].append(index)

    def trace_children(self, parent: StepNode, parent_id: str) -> list[_ExitChain]:
        """Add the path through the children of `parent`, and return the ways out of `parent`."""
        is_parallel = parent.verb == "parallel"
        exits: list[_ExitChain] = [()]
        branch_exits: list[_ExitChain] = []
        for node_id, step in self._iter_visited_nodes(parent, parent_id):
            for exit_chain in [()] if is_parallel else exits:
                self.connect_nodes((*exit_chain, parent_id), node_id)
            exits = self._trace_step(step, node_id) if step else [(node_id,)]
            if is_parallel:
                branch_exits += exits
        return [(*exit_chain, parent_id) for exit_chain in branch_exits or exits]

    def _iter_visited_nodes(self, parent: StepNode, parent_id: str) -> Iterator[tuple[str, StepNode | None]]:
        """Yield the child steps of `parent` in order, and between them the visited states that have no steps."""
        start = 0
        for iteration in parent.iterations:
            if iteration.state:
                yield from self._iter_step_nodes(parent.children[start : iteration.child_count])
                if (state_id := f"{parent_id}/state/{iteration.state}") in self._diagram.nodes:
                    yield state_id, None
                start = iteration.child_count
        yield from self._iter_step_nodes(parent.children[start:])

    def _iter_step_nodes(self, children: Sequence[TreeNode]) -> Iterator[tuple[str, StepNode]]:
        for child in children:
            if (
                isinstance(child, StepNode)
                and not child.is_queued
                and (node_id := self._diagram.find_node_id(child.address))
            ):
                yield node_id, child

    def _trace_step(self, step: StepNode, node_id: str) -> list[_ExitChain]:
        self.path.visit_counts[node_id] += 1
        if self.path.latest_visits.get(node_id, step).finished or not step.finished:
            self.path.latest_visits[node_id] = step
        own_children = (child for child in step.children if step.locate_child(child)[1] is None)
        if step.verb == "ask" and any(is_model_tool_call_address(child.address) for child in own_children):
            self.connect_nodes((node_id,), f"{node_id}/tools")
        child_steps = [child for child in step.children if isinstance(child, StepNode)]
        if not (child_steps or step.iterations):
            return [(node_id,)]
        if step.verb not in ("call", "ask"):
            return self.trace_children(step, node_id)
        # The steps of a called machine have no nodes, so only hand-off targets and an `on_error` handler remain.
        inner_steps: list[TreeNode] = [
            child
            for child in child_steps
            if self._diagram.find_node_id(child.address) != node_id or step.locate_child(child)[1] is not None
        ]
        return self.trace_children(StepNode(step.address, step.step, step.verb, inner_steps), node_id)

    def _add_route(self, exit_chain: _ExitChain, target_id: str) -> None:
        for source_id in exit_chain:
            if route := self._find_shortest_route(source_id, target_id):
                self.path.edge_indexes.update(route)
                return

    def _find_shortest_route(self, source_id: str, target_id: str) -> tuple[int, ...]:
        """Return the edge indexes of a route that executes no step on the way, or `()` if there is none."""
        visited_ids: set[str] = set()
        queue: deque[tuple[str, tuple[int, ...]]] = deque([(source_id, ())])
        while queue:
            node_id, route = queue.popleft()
            for index in self._outgoing_edge_indexes[node_id]:
                edge = self._diagram.edges[index]
                if edge.target == target_id:
                    return (*route, index)
                if edge.target not in visited_ids and (edge.target in self._pass_through_ids or edge.kind == "repeat"):
                    visited_ids.add(edge.target)
                    queue.append((edge.target, (*route, index)))
        return ()
