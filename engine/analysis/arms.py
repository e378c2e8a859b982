"""Reachability and exhaustiveness of the arms of a `match`."""

from engine.analysis.assignability import suggest_value
from engine.analysis.findings import Findings
from engine.analysis.types import Type
from engine.language import nodes
from engine.language.diagnostics import find_closest_match, format_names
from engine.language.values import Json, format_preview, get_type_name, to_hashable, to_text


def check_arms(step: nodes.MatchStep, subject: Type, is_narrowed: bool, findings: Findings) -> None:
    """Report arms that `subject` never equals, and enum values that have no arm.

    With `is_narrowed`, an earlier condition may have excluded some values, so exhaustiveness is not required.
    """
    enum_values = {to_hashable(value) for value in subject.values or ()} if subject.enum is not None else None
    impossible_values = []
    for arm in step.arms:
        is_in_enum = enum_values is None or to_hashable(arm.value) in enum_values
        if hint := _explain_impossible_arm(arm.value, subject, is_in_enum):
            impossible_values.append(to_text(arm.value))
            source = step.subject.source.strip()
            message = f"`{source}` is never {format_preview(arm.value)}, so this arm is unreachable"
            findings.add_tentative_error(arm, arm.position, "impossible-arm", message, hint)
        else:
            findings.mark_satisfiable(arm)
    if subject.enum and step.otherwise is None and not is_narrowed:
        _check_exhaustiveness(step, subject, impossible_values, findings)


def _explain_impossible_arm(value: Json, subject: Type, is_in_enum: bool) -> str | None:
    """Return a hint if `subject` can never equal `value`."""
    if value is None:
        return None
    kind = get_type_name(value)
    comparable_kinds = ("integer", "number") if kind in ("integer", "number") else (kind,)
    if subject.cannot_be(*comparable_kinds):
        return f'it is {subject}, and a key under `when` keeps its YAML type: `1` is not `"1"`, nor `true` `"true"`'
    return None if is_in_enum else suggest_value(value, subject.values or ())


def _check_exhaustiveness(
    step: nodes.MatchStep, subject: Type, impossible_values: list[str], findings: Findings
) -> None:
    covered = {to_hashable(arm.value) for arm in step.arms}
    uncovered = [to_text(value) for value in subject.enum or () if to_hashable(value) not in covered]
    misspelt = {find_closest_match(value, uncovered) for value in impossible_values}
    if missing := [value for value in uncovered if value not in misspelt]:
        message = f"this `match` has no arm for {format_names(missing)}"
        findings.add_error(step.subject.position, "missing-arm", message, "add an arm under `when`, or add `otherwise`")
