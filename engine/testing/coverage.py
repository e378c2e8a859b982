"""Test coverage of steps, arms, transitions, loop exits and error handlers."""

from collections.abc import Iterator

from jinja2.nodes import Const
from msgspec import Struct

from engine.language import nodes, walk
from engine.language.diagnostics import Position
from engine.language.values import format_preview
from engine.runtime.observer import CoverageKind


class CoveragePoint(Struct, frozen=True, order=True):
    """A step or branch that a test should reach."""

    position: Position
    kind: CoverageKind
    description: str


class CoverageTracker:
    """Accumulates the coverage points that runs reach."""

    def __init__(self) -> None:
        self._covered: set[tuple[CoverageKind, Position]] = set()

    def record_coverage(self, kind: CoverageKind, position: Position) -> None:
        self._covered.add((kind, position))

    def get_missed_points(self, machine: nodes.MachineDefinition) -> list[CoveragePoint]:
        """Return the coverage points of `machine` that no run has reached, in source order."""
        return [point for point in get_coverage_points(machine) if (point.kind, point.position) not in self._covered]


def get_coverage_points(machine: nodes.MachineDefinition) -> list[CoveragePoint]:
    """Return the coverage points of `machine` in source order. One that a YAML alias repeats counts once."""
    points = (point for step in walk.iter_machine_steps(machine) for point in _iter_step_points(step))
    return sorted({(point.kind, point.position): point for point in points}.values())


def _iter_step_points(step: nodes.Step) -> Iterator[CoveragePoint]:
    name = f"step `{step.id}`" if step.id else f"the `{step.verb}` step"
    yield CoveragePoint(step.position, "step", name)
    if step.on_error:
        yield CoveragePoint(step.position, "handler", f"the `on_error` of {name}")
    if step.timeout and (isinstance(step, nodes.AskPersonStep) or (isinstance(step, nodes.WaitStep) and step.signal)):
        yield CoveragePoint(step.position, "deadline", f"the `timeout` of {name}")
    for use in walk.get_tool_uses(step):
        if use.approve and use.approve.timeout:
            yield CoveragePoint(
                use.reference.position, "deadline", f"the approval `timeout` of `{use.reference.value}`"
            )
    match step:
        case nodes.AskStep():
            for handoff in step.handoffs:
                yield CoveragePoint(handoff.position, "transition", f"the hand-off from {name} to `{handoff.name}`")
        case nodes.MatchStep():
            for arm in step.arms:
                yield CoveragePoint(arm.position, "arm", f"the arm {format_preview(arm.value)}")
            if step.otherwise is not None:
                yield CoveragePoint(step.position, "otherwise", f"the `otherwise` of {name}")
        case nodes.WhileStep():
            is_always_true = isinstance(step.test.tree, Const) and step.test.tree.value
            if not is_always_true:
                yield CoveragePoint(step.test.position, "exit", f"the exit of {name}")
        case nodes.StatesStep():
            for state_name, state in step.states.items():
                yield from _iter_state_points(state_name, state)


def _iter_state_points(name: str, state: nodes.State) -> Iterator[CoveragePoint]:
    if not state.transitions:
        yield CoveragePoint(state.position, "exit", f"the exit by state `{name}`")
    for transition in state.transitions:
        target = transition.target
        yield CoveragePoint(target.position, "transition", f"the transition from `{name}` to `{target.value}`")
