"""Prints a run's result, or the command that resumes it."""

from collections.abc import Sequence
from shlex import quote
from typing import TextIO

from engine.cli import EXIT_PAUSED, EXIT_SUCCESS
from engine.cli.terminal.output import print_json, print_message
from engine.cli.terminal.prompts import format_call_arguments
from engine.execution.result import Result
from engine.language.errors import EngineError, RunStoppedError
from engine.language.times import format_deadline
from engine.language.validation import Schema, get_schema_types
from engine.language.values import to_json
from engine.ledger.journal import RunCancelledError
from engine.runtime.agent.output_parser import TEXT_OUTPUT_VALIDATOR
from engine.runtime.pauses import Request

_MAX_PRINTED_REQUESTS = 20


def report_result(result: Result, events: bool = False, temporal_address: str | None = None) -> int:
    """Print the output or the pending requests of `result`, and return the exit code.

    With `events`, standard error is JSON Lines, and the last event already lists the pending requests.
    """
    if not result.requests:
        print_json(result.output)
        return EXIT_SUCCESS
    if not events:
        print_pending_requests(result.run_id, result.requests, _MAX_PRINTED_REQUESTS, temporal_address=temporal_address)
    return EXIT_PAUSED


def format_resume_command(run_id: str | None, temporal_address: str | None = None) -> str:
    """Return the command that resumes `run_id`, on the cluster at `temporal_address` if there is one."""
    command = f"engine resume {run_id}"
    return f"{command} --temporal {temporal_address}" if temporal_address else command


def print_pending_requests(
    run_id: str,
    requests: Sequence[Request],
    max_requests: int | None = None,
    stream: TextIO | None = None,
    temporal_address: str | None = None,
) -> None:
    """Print up to `max_requests` of `requests`, each with the commands that reply to it."""
    command = format_resume_command(run_id, temporal_address)
    for request in requests[:max_requests]:
        prefix = f"step `{request.step}`: " if request.step else ""
        print_message(f"\n{prefix}{request.prompt.strip()}", "bold", stream)
        for line in format_call_arguments(request.arguments or {}):
            print_message(f"  {line}", None, stream)
        if request.deadline is not None:
            print_message(f"deadline: {format_deadline(request.deadline)}; after it: {command}", "cyan", stream)
        if request.signal:
            payload = f" {_format_answer_template(request.returns)}" if request.returns else ""
            signal_command = f"engine signal {run_id} {request.signal}{payload}"
            temporal_option = f" --temporal {temporal_address}" if temporal_address else ""
            print_message(f"to send it: {signal_command}{temporal_option}", "cyan", stream)
        for option, label in _list_reply_options(request):
            # The id is always included, so that repeating the command cannot approve the next request by accident.
            print_message(f"{label}: {command} {option} --request {request.id}", "cyan", stream)
    if max_requests and len(requests) > max_requests:
        show_command = command.replace("resume", "show", 1)
        print_message(f"\n{len(requests) - max_requests:,} more pending: {show_command}", None, stream)


def print_resume_hint(error: EngineError) -> None:
    """Print how to resume the run that failed with `error`, unless the machine failed explicitly with `fail`."""
    command = format_resume_command(error.run_id, error.cluster_address)
    if isinstance(error, RunCancelledError):
        hint = f"to continue it: {command}"
    elif isinstance(error, RunStoppedError) and error.kind == "budget":
        hint = f"to resume with a larger budget: {command} --budget KEY=VALUE"
    elif error.kind == "output" and error.cause_addresses:
        hint = f"to retry, unless the call is unsafe to repeat: {command}; after fixing the machine, add --edited"
    elif error.cause_addresses or isinstance(error, RunStoppedError):
        hint = f"to retry from the failed step: {command}"
    elif error.kind != "failed":
        hint = f"to resume after fixing the machine: {command} --edited"
    else:
        return
    print_message(hint, "cyan")


def _list_reply_options(request: Request) -> list[tuple[str, str]]:
    """Return the option and the label of each possible reply to `request`."""
    if request.kind in ("signal", "timer"):
        return []
    if request.kind == "approval":
        editable = (request.returns or {}).get("properties", {})
        edit_options = [(f"--approve --set {quote(name)}=VALUE", "to approve with an edit") for name in editable]
        return [("--approve", "to approve"), *edit_options, ("--deny", "to deny")]
    answer_option = f"--answer {_format_answer_template(request.returns)}"
    if request.kind == "question":
        return [(answer_option, "to answer")]
    return [("--approve", "to run it again"), (answer_option, "to supply its result"), ("--deny", "to fail it")]


def _format_answer_template(schema: Schema | None) -> str:
    if schema == TEXT_OUTPUT_VALIDATOR.schema:
        return "TEXT"
    fields = (schema or {}).get("properties", {})
    entries = (f"{to_json(name)}: <{_format_field_type(field)}>" for name, field in fields.items())
    return quote(f"{{{', '.join(entries)}}}") if fields else "JSON"


def _format_field_type(field: Schema) -> str:
    return "|".join(map(to_json, field["enum"]) if "enum" in field else get_schema_types(field)) or "any"
