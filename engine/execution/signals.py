"""Validation of a signal before it is stored."""

from collections.abc import Sequence

from engine.execution.options import normalize_json
from engine.execution.stored_run import RecordedRun
from engine.language import nodes, walk
from engine.language.errors import UsageError
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json, format_preview
from engine.runtime.pauses import Request
from engine.runtime.program import Program
from engine.runtime.signals import validate_payload

_MAX_SIGNAL_ID_LENGTH = 1_000


def normalize_signal(name: str, payload: Json, signal_id: str | None) -> Json:
    """Return `payload` as plain JSON, or `{}` for None. Raises `UsageError` for an invalid argument."""
    if not nodes.SIGNAL_NAME_PATTERN.fullmatch(name):
        raise UsageError(f"invalid signal name {format_preview(ascii(name)[1:-1])}: {nodes.SIGNAL_NAME_HINT}")
    if signal_id is not None and not 0 < len(signal_id) <= _MAX_SIGNAL_ID_LENGTH:
        raise UsageError(f"the signal id has {len(signal_id):,} characters; expected 1 to {_MAX_SIGNAL_ID_LENGTH:,}")
    return {} if payload is None else normalize_json(payload, "the signal's payload is")


def prepare_payload(run: RecordedRun, name: str, payload: Json, signal_id: str | None) -> Json:
    """Return `payload` as it is stored with `run`. Raises `UsageError` if the signal is invalid for that run."""
    payload = run.redact_secrets(normalize_signal(name, payload, signal_id))
    end_record = run.history.end_record
    validate_signal(run.snapshot_program.program, end_record.requests if end_record else (), name, payload)
    return payload


def list_signal_steps(program: Program) -> list[tuple[nodes.WaitStep, nodes.MachineDefinition]]:
    """Return each step that waits for a signal, with its machine, in `program` and the machines that it calls."""
    machines = (reachable.machine for reachable in program.list_reachable_programs())
    return [
        (step, machine)
        for machine in machines
        for step in walk.iter_machine_steps(machine)
        if isinstance(step, nodes.WaitStep) and step.signal
    ]


def list_inbox_names(program: Program) -> list[str]:
    """Return the `inbox` of each step that has one, in `program` and the machines that it calls."""
    machines = (reachable.machine for reachable in program.list_reachable_programs())
    steps = (step for machine in machines for step in walk.iter_machine_steps(machine))
    return [step.inbox for step in steps if isinstance(step, nodes.AskStep) and step.inbox]


def validate_signal(program: Program, pending_requests: Sequence[Request], name: str, payload: Json) -> None:
    """Raise `UsageError` if `payload` matches none of the pending waits for `name`.

    If none is pending, it must match one of the steps that may yet wait for `name`, if `program` has any.
    """
    receivers = [
        (step.returns.validator if step.returns else None, machine.unknown_fields == "ignore")
        for step, machine in list_signal_steps(program)
        if step.signal == name
    ]
    if name in list_inbox_names(program):
        receivers.append((None, False))
    if schemas := [request.returns for request in pending_requests if request.signal == name]:
        ignore_unknown_fields = any(ignores for _, ignores in receivers)
        receivers = [
            (SchemaValidator(schema, validate_formats=True) if schema else None, ignore_unknown_fields)
            for schema in schemas
        ]
    errors = []
    for returns, ignore_unknown_fields in receivers:
        try:
            validate_payload(payload, returns, ignore_unknown_fields)
        except ValidationError as error:
            errors.append(error)
        else:
            return
    if errors:
        raise UsageError(f"the payload of the signal `{name}` is invalid: {errors[0]}")
