"""The output type of a step or a body, with the steps that produce it."""

from collections.abc import Mapping

from msgspec import Struct

from engine.analysis.assignability import TypedValue
from engine.analysis.types import Type, join_types
from engine.language.expressions import Value
from engine.language.nodes import Step


class StepType(Struct, frozen=True):
    """An output `type`. `producers` maps the key of each step that can produce the output to that step's value."""

    type: Type
    producers: Mapping[str, TypedValue] = {}


def make_step_type(step: Step, output_type: Type, node: Value | None = None) -> StepType:
    """Return the type of an output that `step` itself produces, from the value `node` if it has one."""
    return StepType(output_type, {step.key: TypedValue(output_type, (node or step).position, node)})


def join_step_types(alternatives: list[StepType]) -> StepType:
    """Return the union of `alternatives`."""
    producers = {key: value for alternative in alternatives for key, value in alternative.producers.items()}
    return StepType(join_types(*(alternative.type for alternative in alternatives)), producers)
