"""Iteration bounds for loops with a counter, as in `while: not loop.done and loop.count < 5`."""

from collections.abc import Iterator

from jinja2 import nodes as jinja

from engine.analysis.schemas import get_declared_type
from engine.analysis.types import ANY
from engine.language import nodes
from engine.language.expressions import Constant, ObjectValue, Template
from engine.language.expressions.paths import get_literal_path


def compute_max_iterations(step: nodes.WhileStep, machine: nodes.MachineDefinition) -> int:
    """Return `step.max_iterations`, or the smaller limit that a counter in its condition guarantees."""
    seeds = step.accumulate.entries if step.accumulate else {}
    max_iterations = step.max_iterations
    for name, stop in _iter_counter_limits(step.test.tree, machine):
        seed = seeds.get(name)
        if isinstance(seed, Constant) and type(seed.value) is int and _is_incremented(name, step.body, machine):
            max_iterations = min(max_iterations, max(stop - seed.value, 0))
    return max_iterations


def _iter_counter_limits(condition: jinja.Node | None, machine: nodes.MachineDefinition) -> Iterator[tuple[str, int]]:
    """Yield accumulator names, each with a value at which `condition` is definitely false."""
    match condition:
        case jinja.And():
            yield from _iter_counter_limits(condition.left, machine)
            yield from _iter_counter_limits(condition.right, machine)
        case jinja.Compare(
            expr=jinja.Getattr(node=jinja.Name(name="loop"), attr=name), ops=[jinja.Operand(op="lt" | "lteq") as limit]
        ) if (upper_bound := _get_upper_bound(limit.expr, machine)) is not None:
            yield name, upper_bound + 1 if limit.op == "lteq" else upper_bound


def _get_upper_bound(node: jinja.Node, machine: nodes.MachineDefinition) -> int | None:
    match node:
        case jinja.Const(value=int(value)):
            return value
        case jinja.Getattr(node=jinja.Name(name="input"), attr=name):
            return (get_declared_type(machine.inputs.validator).get_field(name) or ANY).upper_bound
    return None


def _is_incremented(name: str, body: nodes.Body, machine: nodes.MachineDefinition) -> bool:
    """Return whether the last step of `body` always increments the accumulator `name`."""
    last = body[-1]
    while isinstance(last, nodes.DoStep | nodes.RunStep) and not (last.condition or last.on_error):
        last = (last.body if isinstance(last, nodes.DoStep) else machine.flows[last.flow.value].value)[-1]
    if last.condition or last.on_error:
        return False
    if not (isinstance(last, nodes.ComputeStep) and isinstance(last.value, ObjectValue)):
        return False
    match last.value.entries.get(name):
        case Template(tree=jinja.Add(left=counter, right=jinja.Const(value=int(increment)))):
            return increment > 0 and get_literal_path(counter) == ["loop", name]
    return False
