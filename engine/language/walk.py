"""Traversal of the syntax tree."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import astuple

from engine.language import nodes
from engine.language.diagnostics import Position
from engine.language.expressions import Template


def get_child_bodies(step: nodes.Step) -> tuple[nodes.Body, ...]:
    """Return the bodies directly inside `step`, including its `on_error` handler."""
    return (*step.bodies, step.on_error) if isinstance(step.on_error, tuple) else step.bodies


def iter_steps(body: nodes.Body) -> Iterator[nodes.Step]:
    """Yield every step in `body`, recursively, in source order."""
    for step in body:
        yield step
        for child_body in get_child_bodies(step):
            yield from iter_steps(child_body)


def iter_machine_steps(machine: nodes.MachineDefinition) -> Iterator[nodes.Step]:
    """Yield every step in `machine`, including those of its flows."""
    yield from iter_steps(machine.steps)
    for flow in machine.flows.values():
        yield from iter_steps(flow.value)


def iter_nodes(root: object) -> Iterator[object]:
    """Yield every node and template in `root`, which is a node or a container of nodes."""
    match root:
        case Template():
            yield root
        case Struct():
            yield root
            yield from iter_nodes(astuple(root))
        case dict():
            yield from iter_nodes(list(root.values()))
        case list() | tuple():
            for item in root:
                yield from iter_nodes(item)


def get_tool_uses(step: nodes.Step) -> tuple[nodes.ToolUse, ...]:
    """Return the tools that `step` itself calls or offers to a model."""
    if isinstance(step, nodes.AskStep):
        return step.tools
    return (step.tool,) if isinstance(step, nodes.CallStep) else ()


def iter_model_specs(machine: nodes.MachineDefinition) -> Iterator[tuple[nodes.ModelSpec, Position]]:
    """Yield every model in `machine`, including fallbacks, with the position of its `model` value."""
    step_models = (step.model for step in iter_machine_steps(machine) if isinstance(step, nodes.AskStep))
    for model in filter(None, (machine.model, *machine.models.values(), *step_models)):
        yield from ((spec, model.position) for spec in flatten_fallbacks(model.value))


def flatten_fallbacks(model: nodes.ModelSpec) -> list[nodes.ModelSpec]:
    """Return `model` and its fallbacks, recursively, in the order in which they are tried."""
    return [model, *(spec for fallback in model.fallback for spec in flatten_fallbacks(fallback))]


def iter_model_names(machine: nodes.MachineDefinition) -> Iterator[tuple[str, Position]]:
    """Yield every model name or alias that `machine` uses, with its position."""
    return ((spec.name, position) for spec, position in iter_model_specs(machine) if spec.name)
