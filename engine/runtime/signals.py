"""Signals: messages that are sent to a run, and that a `wait` step receives."""

from typing import Protocol

from msgspec import Struct

from engine.language.validation import SchemaValidator, ValidationError, get_non_null_types
from engine.language.values import Json, format_preview, to_text
from engine.runtime.inputs import parse_typed_text, prune_unknown_fields


class Signal(Struct, frozen=True):
    """A signal that a run has been sent."""

    number: int  # unique in the run, and increasing in the order of arrival
    received_at: float  # Unix time
    payload: Json


class WaitStore(Protocol):
    """The durable state of one run's waits. A signal is consumed by the ledger record that holds it."""

    def find_signal(self, name: str, after_number: int) -> Signal | None:
        """Return the oldest unconsumed signal called `name` whose number exceeds `after_number`, or None."""
        ...

    def schedule_wakeup(self, deadline: float) -> None:
        """Make the run due at the Unix time `deadline`, in case its process is killed while it blocks until then."""
        ...


def validate_payload(payload: Json, returns: SchemaValidator | None, ignore_unknown_fields: bool) -> Json:
    """Return `payload` as the output of a `wait` step that declares `returns`. Raises `ValidationError`.

    If exactly one field is expected, its bare value is accepted.
    """
    if returns is None:
        return payload
    field_names = returns.required or list(returns.properties)
    if not isinstance(payload, dict) and len(field_names) == 1:
        (name,) = field_names
        schema = returns.properties[name]
        if isinstance(payload, str):
            payload = parse_typed_text(payload, schema)
        elif isinstance(payload, int | float) and get_non_null_types(schema) == ["string"]:
            payload = to_text(payload)
        payload = {name: payload}
    if ignore_unknown_fields:
        return returns.validate(prune_unknown_fields(payload, returns.schema))
    if isinstance(payload, dict) and (unknown_names := [name for name in payload if name not in returns.properties]):
        hint = "declare it under `returns`, or set `unknown_fields: ignore` in the machine"
        raise ValidationError([f"the field {format_preview(unknown_names[0])} is unknown: {hint}"])
    return returns.validate(payload)
