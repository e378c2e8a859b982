"""A machine's control-flow graph, as plain data with no layout. Its labels are not escaped for any output format."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from engine.analysis.diagram import labels
from engine.language import nodes
from engine.language.walk import iter_machine_steps
from engine.runtime.address import iter_segment_keys

# A step's node id is its key, which never contains `/`. Every other id does.
START_NODE_ID = "/start"
END_NODE_ID = "/end"
_MAX_INLINE_DEPTH = 6  # in nested groups; flows can form chains of any length, so deeper ones are detached

type EdgeKind = Literal["next", "repeat", "error", "uses"]
type GroupKind = Literal["loop", "parallel", "states", "state", "flow", "block", "handler"]


class DiagramNode(Struct, frozen=True):
    """A step, or an auxiliary node such as the start or a list of tools."""

    id: str  # a step's key, `/start`, `/end`, `KEY/tools`, `KEY/state/NAME` or `KEY/next/STATE`
    kind: str  # a step's verb, or `start`, `end`, `tool`, `state` (one without steps) or `next` (a state's branch)
    title: str
    details: tuple[str, ...] = ()  # short lines under the title
    group: str | None = None


class DiagramEdge(Struct, frozen=True):
    """Connects two nodes, never groups. `repeat` is a loop's back edge, and `uses` leads to tools or a shared flow."""

    source: str
    target: str
    label: str = ""
    kind: EdgeKind = "next"


class DiagramGroup(Struct, frozen=True):
    """A subgraph, such as a loop or a flow."""

    id: str
    kind: GroupKind
    title: str  # of a state or a detached flow; any other group is identified by the step that opens it
    entry: str  # the id of its first node
    parent: str | None = None


class Diagram(Struct, frozen=True):
    """A graph with exactly one node for each step. A group precedes the groups nested in it."""

    nodes: dict[str, DiagramNode]
    edges: list[DiagramEdge]
    groups: list[DiagramGroup]

    def find_node_id(self, address: str) -> str | None:
        """Return the id of the node for a step or effect `address`. A called machine maps to its caller's node."""
        for key in iter_segment_keys(address):
            node = self.nodes.get(key)
            if node and node.kind in ("call", "ask"):
                break
        return node.id if node else None


def build_diagram(machine: nodes.MachineDefinition) -> Diagram:
    """Return the diagram of `machine`, which must have no `check` errors."""
    return _DiagramBuilder(machine).build_diagram()


class _OpenEdge(Struct, frozen=True):
    """An edge whose target is not yet known."""

    source: str
    label: str = ""


class _DiagramBuilder:
    """Each `_add_*` method adds part of the graph, and returns the open edges that leave that part."""

    def __init__(self, machine: nodes.MachineDefinition) -> None:
        self._machine = machine
        self._diagram = Diagram({}, [], [])
        self._group_stack: list[str] = []
        self._caller_counts = Counter(
            step.flow.value for step in iter_machine_steps(machine) if isinstance(step, nodes.RunStep)
        )
        self._detached_flows = [name for name in machine.flows if self._caller_counts[name] != 1]
        self._return_edges: list[_OpenEdge] = []

    def build_diagram(self) -> Diagram:
        machine = self._machine
        exits = self._add_node(START_NODE_ID, "start", machine.name, labels.format_fields(machine.inputs))
        exits = self._add_body(machine.steps, exits)
        for name in self._detached_flows:  # `_add_run` appends to this list during the loop
            self._add_flow(name, [])
        if exits := exits + self._return_edges:
            self._add_node(END_NODE_ID, "end", "result", labels.format_fields(machine.outputs))
            self._connect_edges(exits, END_NODE_ID)
        return self._diagram

    def _add_body(self, body: nodes.Body, open_edges: list[_OpenEdge]) -> list[_OpenEdge]:
        for step in body:
            self._connect_edges(open_edges, step.key)
            open_edges = self._add_step(step)
        return open_edges

    def _add_step(self, step: nodes.Step) -> list[_OpenEdge]:
        exits = self._add_verb(step)
        if step.condition and exits != [_OpenEdge(step.key)]:
            exits.append(_OpenEdge(step.key, "skipped"))
        if isinstance(step.on_error, tuple):
            handler_id = step.on_error[0].key
            label = f"on {labels.format_caught_errors(step)}"
            self._diagram.edges.append(DiagramEdge(step.key, handler_id, label, "error"))
            with self._open_group(f"{step.key}/handler", "handler", handler_id):
                exits += self._add_body(step.on_error, [])
        elif step.on_error and not exits:
            exits.append(_OpenEdge(step.key, "on error"))
        return exits

    def _add_verb(self, step: nodes.Step) -> list[_OpenEdge]:
        match step:
            case nodes.WhileStep() | nodes.ForEachStep():
                with self._open_group(f"{step.key}/loop", "loop", step.key):
                    self._connect_edges(self._add_body(step.body, self._add_step_node(step)), step.key, "repeat")
                return [_OpenEdge(step.key, "done")]
            case nodes.StatesStep():
                with self._open_group(f"{step.key}/states", "states", step.key):
                    self._connect_edges(self._add_step_node(step), _get_state_entry_id(step, step.start))
                    return [edge for name in step.states for edge in self._add_state(step, name)]
            case nodes.AskStep() if step.targets:
                return self._add_handoffs(step)
            case _ if isinstance(step, nodes.MatchStep) or not step.bodies:
                return self._add_ungrouped_verb(step)
        kind: GroupKind = "parallel" if isinstance(step, nodes.ParallelStep) else "block"
        with self._open_group(f"{step.key}/{kind}", kind, step.key):
            open_edges = self._add_step_node(step)
            return [edge for body in step.bodies for edge in self._add_body(body, open_edges)]

    def _add_ungrouped_verb(self, step: nodes.Step) -> list[_OpenEdge]:
        exits = self._add_step_node(step)
        match step:
            case nodes.MatchStep():
                arms = [(labels.format_arm_value(arm.value), arm.body) for arm in step.arms]
                if step.otherwise:
                    arms.append(("otherwise", step.otherwise))
                return [edge for label, body in arms for edge in self._add_body(body, [_OpenEdge(step.key, label)])]
            case nodes.RunStep():
                return self._add_run(step, exits)
            case nodes.AskStep() if step.tools:
                tools_id = f"{step.key}/tools"
                self._add_node(tools_id, "tool", "tools", labels.format_tools(step.tools))
                self._diagram.edges.append(DiagramEdge(step.key, tools_id, kind="uses"))
            case nodes.ReturnStep():
                self._return_edges += exits
                return []
            case nodes.FailStep():
                return []
        return exits

    def _add_handoffs(self, first: nodes.AskStep) -> list[_OpenEdge]:
        """Add the agents of a group and their hand-offs. Any of them can give the answer."""
        with self._open_group(f"{first.key}/handoffs", "block", first.key):
            exits = self._add_ungrouped_verb(first)
            for target in first.targets:
                exits += self._add_step(target)
        for step in (first, *first.targets):
            for handoff in step.handoffs if isinstance(step, nodes.AskStep) else ():
                if receiver := first.find_target(handoff):
                    self._connect_edges([_OpenEdge(step.key, "handoff")], receiver.key)
        return exits

    def _add_run(self, step: nodes.RunStep, open_edges: list[_OpenEdge]) -> list[_OpenEdge]:
        """Inline a flow that has one caller. Any other flow is added once, detached from its callers."""
        name = step.flow.value
        if self._caller_counts[name] == 1:
            if len(self._group_stack) < _MAX_INLINE_DEPTH:
                return self._add_flow(name, open_edges)
            self._detached_flows.append(name)
        self._diagram.edges.append(DiagramEdge(step.key, self._machine.flows[name].value[0].key, "runs", "uses"))
        return open_edges

    def _add_flow(self, name: str, open_edges: list[_OpenEdge]) -> list[_OpenEdge]:
        body = self._machine.flows[name].value
        with self._open_group(f"/flow/{name}", "flow", body[0].key, "" if open_edges else name):
            return self._add_body(body, open_edges)

    def _add_state(self, step: nodes.StatesStep, name: str) -> list[_OpenEdge]:
        """Add the state `name` and its transitions. Only a final state has open edges."""
        state = step.states[name]
        state_id = f"{step.key}/state/{name}"
        if state.body:
            with self._open_group(state_id, "state", state.body[0].key, name):
                exits = self._add_body(state.body, [])
                if len(exits) > 1 and len(state.transitions) > 1:  # avoids one edge per exit and transition
                    branch_id = f"{step.key}/next/{name}"
                    self._connect_edges(exits, branch_id)
                    exits = self._add_node(branch_id, "next", "next")
        else:
            exits = self._add_node(state_id, "state", name)
        for index, transition in enumerate(state.transitions):
            if transition.condition:
                condition = labels.format_label(transition.condition.source)
            else:
                condition = "otherwise" if index else ""
            labelled_exits = [
                _OpenEdge(edge.source, ", ".join(filter(None, (edge.label, condition)))) for edge in exits
            ]
            self._connect_edges(labelled_exits, _get_state_entry_id(step, transition.target.value))
        return [] if state.transitions else exits

    def _add_step_node(self, step: nodes.Step) -> list[_OpenEdge]:
        title, *details = labels.format_step(step)
        return self._add_node(step.key, step.verb, title, details)

    def _add_node(self, node_id: str, kind: str, title: str, details: Sequence[str] = ()) -> list[_OpenEdge]:
        node = DiagramNode(node_id, kind, labels.format_label(title), tuple(details), self._current_group_id)
        self._diagram.nodes[node_id] = node
        return [_OpenEdge(node_id)]

    def _connect_edges(self, open_edges: list[_OpenEdge], target: str, kind: EdgeKind = "next") -> None:
        self._diagram.edges.extend(DiagramEdge(edge.source, target, edge.label, kind) for edge in open_edges)

    @contextmanager
    def _open_group(self, group_id: str, kind: GroupKind, entry_id: str, title: str = "") -> Iterator[None]:
        group = DiagramGroup(group_id, kind, labels.format_label(title), entry_id, self._current_group_id)
        self._diagram.groups.append(group)
        self._group_stack.append(group_id)
        yield
        self._group_stack.pop()

    @property
    def _current_group_id(self) -> str | None:
        return self._group_stack[-1] if self._group_stack else None


def _get_state_entry_id(step: nodes.StatesStep, name: str) -> str:
    body = step.states[name].body
    return body[0].key if body else f"{step.key}/state/{name}"
