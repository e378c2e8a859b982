"""Checking a step's output against its `ensure` conditions."""

from collections.abc import Iterator, Sequence

from engine.language import nodes
from engine.language.expressions import Variables
from engine.language.values import Json, format_preview, to_text
from engine.runtime.scope import StepScope, evaluate_items


def list_ensure_failures(step: nodes.Step, scope: StepScope, output: Json) -> list[str]:
    """Return the distinct reasons for which `output` fails the `ensure` conditions of `step`."""
    variables = scope.variables | {"output": output}
    reasons = (reason for postcondition in step.ensure for reason in _iter_failures(postcondition, variables))
    return list(dict.fromkeys(reasons))


def join_reasons(reasons: Sequence[str]) -> str:
    """Join `reasons` into one message. A reason can be a complete sentence, and can end in a newline."""
    *leading, last = (reason.strip() for reason in reasons)
    return "".join(reason + (" " if reason.endswith((".", "?", "!")) else "; ") for reason in leading) + last


def _iter_failures(postcondition: nodes.Postcondition, variables: Variables) -> Iterator[str]:
    for bindings in _iter_bindings(postcondition, variables):
        if postcondition.condition.evaluate(bindings):
            continue
        if postcondition.message:
            yield to_text(postcondition.message.evaluate(bindings))
        else:
            item_suffix = f" for {format_preview(bindings['item'])}" if postcondition.items else ""
            yield f"`{postcondition.condition.source}` does not hold{item_suffix}"


def _iter_bindings(postcondition: nodes.Postcondition, variables: Variables) -> Iterator[Variables]:
    """Yield the variables for each evaluation of the condition: one per `for_each` item, or else just one."""
    if postcondition.items:
        for item in evaluate_items(postcondition.items, variables):
            yield variables | {"item": item}
    else:
        yield variables
