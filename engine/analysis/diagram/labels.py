"""Diagram labels: short single lines that use the machine file's own terms."""

import re
from collections.abc import Iterator, Sequence

from engine.language import nodes
from engine.language.errors import ERROR_KINDS
from engine.language.expressions import Constant, Expression, ObjectValue, Template, Value
from engine.language.fields import Fields
from engine.language.text import truncate
from engine.language.times import format_seconds
from engine.language.values import Json, to_json, to_text

_MAX_LABEL_LENGTH = 60
_MAX_LISTED_TOOLS = 12
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # including bidi controls
_BARE_STRING_PATTERN = re.compile(r"(?!(true|false|null|otherwise)$)[^\W\d][\w-]*")


def format_label(text: str) -> str:
    """Return `text` as one truncated line, with control characters escaped."""
    line = " ".join(text.split(maxsplit=_MAX_LABEL_LENGTH)[:_MAX_LABEL_LENGTH])
    line = truncate(line, _MAX_LABEL_LENGTH, rstrip=True)
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def format_arm_value(value: Json) -> str:
    """Return the label of a `match` arm. A string is unquoted only if it cannot be mistaken for another type."""
    return format_label(value if isinstance(value, str) and _BARE_STRING_PATTERN.fullmatch(value) else to_json(value))


def format_fields(fields: Fields | None) -> list[str]:
    """Return one line with the names of `fields`, or no line if there are none."""
    return [format_label(", ".join(fields.validator.properties))] if fields and fields.validator.properties else []


def format_tools(uses: Sequence[nodes.ToolUse]) -> list[str]:
    """Return one line for each of the first tools, and one that counts the rest."""
    lines = []
    for use in uses[:_MAX_LISTED_TOOLS]:
        label = format_label(f"{use.name}: {use.reference.value}" if use.name else use.reference.value)
        lines.append(f"{label} ({_format_approval(use.approve)})" if use.approve else label)
    if len(uses) > _MAX_LISTED_TOOLS:
        lines.append(f"and {len(uses) - _MAX_LISTED_TOOLS} more")
    return lines


def format_step(step: nodes.Step) -> list[str]:
    """Return the title of `step`, followed by its details."""
    lines = (step.id, *_format_verb(step), step.description, *_iter_modifiers(step))
    return [format_label(line) for line in lines if line]


def format_caught_errors(step: nodes.Step) -> str:
    """Return the error kinds that the `on_error` of `step` handles, as in `tool or timeout error`."""
    return "error" if step.catch == ERROR_KINDS else f"{' or '.join(step.catch)} error"


def _format_verb(step: nodes.Step) -> list[str | None]:
    match step:
        case nodes.AskStep(model=nodes.Located(value=nodes.ModelSpec(name=str(model)))):
            return [f"ask {model}", _get_excerpt(step, step.prompt)]
        case nodes.CallStep():
            return [f"call {step.tool.reference.value}", _format_approval(step.tool.approve)]
        case nodes.WaitStep(signal=str(signal)):
            return [f"wait for signal {signal}"]
        case nodes.WaitStep(values=[Template(source=text) | Constant(value=text)]):
            return [f"wait {'until ' if step.until else ''}{text}"]
        case nodes.ForEachStep():
            return [f"for_each {step.items.source}", f"{step.concurrency} at once" if step.concurrency > 1 else None]
        case nodes.RunStep():
            return [f"run {step.flow.value}"]
        case nodes.StatesStep():  # its only value is `accumulate`
            return [step.verb]
    match step.values:
        case [Expression(source=source), *_]:
            return [f"{step.verb} {source}"]
        case [ObjectValue(entries=entries), *_]:
            return [step.verb, ", ".join(entries)]
        case [value, *_]:
            return [step.verb, _get_excerpt(step, value)]
    return [step.verb]


def _format_approval(approval: nodes.ApprovalSpec | None) -> str | None:
    if approval is None:
        return None
    label = f"approve within {format_seconds(approval.timeout)}" if approval.timeout else "approve"
    return f"{label} if {approval.condition.source}" if approval.condition else label


def _get_excerpt(step: nodes.Step, value: Value) -> str | None:
    """Return the text of `value` if `step` has neither an id nor a description to identify it."""
    if step.id or step.description or not isinstance(value, Template | Constant):
        return None
    return value.source if isinstance(value, Template) else to_text(value.value)


def _iter_modifiers(step: nodes.Step) -> Iterator[str]:
    if step.condition:
        yield f"if {step.condition.source}"
    if isinstance(step, nodes.AskStep) and step.inbox:
        yield f"inbox {step.inbox}"
    if step.retry:
        yield f"retry {step.retry.attempts}"
    if step.timeout:
        yield f"timeout {format_seconds(step.timeout)}"
    if step.on_error == "continue":
        yield f"on {format_caught_errors(step)} continue" if step.catch != ERROR_KINDS else "on_error continue"
