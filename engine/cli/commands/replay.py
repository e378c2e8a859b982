"""Executes a machine again from a run's ledger: offline, at no cost and without side effects."""

import argparse
import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from engine import api
from engine.cli import EXIT_FAILURE, EXIT_PAUSED, EXIT_SUCCESS
from engine.cli.environment import apply_dotenv
from engine.cli.run_lookup import open_run
from engine.cli.run_options import add_temporal_option
from engine.cli.terminal.output import print_error_at, print_json, print_message, reserve_stdout
from engine.cli.terminal.run_result import print_pending_requests
from engine.execution.resume import ReplayResult
from engine.execution.stored_run import RecordedRun
from engine.execution.sync import run_sync
from engine.inspection.collector import find_effect
from engine.language.values import Json, to_json
from engine.ledger import codec
from engine.ledger.replay import ReplayMismatch
from engine.runtime.effects import CallModel, Effect

_DIFF_STYLES = frozendict({"-": "red", "+": "green", "@": "cyan"})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine replay` to `parser`."""
    parser.add_argument("name", metavar="RUN", help="the run's id, a unique prefix or suffix of it, or `last`")
    file_help = "an edited machine (default: the run's snapshot of its machine)"
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help=file_help)
    add_temporal_option(parser, "the Temporal server that has the run")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine replay`, and return its exit code."""
    run = open_run(arguments.name, arguments.temporal)
    with apply_dotenv(arguments.file or run.config.file), reserve_stdout():
        edited = api.load(arguments.file).linked_program if arguments.file else None
        result = run_sync(run.replay(edited))
        if result.mismatches:
            _print_mismatch(run, result.mismatches[0])
            return EXIT_FAILURE
        if edited and not result.error and (address := _find_unused_address(run, result)):
            print_message(f"the run made a request at {address} that this machine does not make", "red")
            _print_request_diff(run, run_sync(find_effect(run, address)), None)
            return EXIT_FAILURE
    if result.error:
        result.error.run_id = None  # suppresses the resume hint, which does not apply to a replayed error
        raise result.error
    if result.requests:
        print_pending_requests(run.run_id, result.requests, temporal_address=arguments.temporal)
        return EXIT_PAUSED
    print_json(result.output)
    return EXIT_SUCCESS


def _print_mismatch(run: RecordedRun, mismatch: ReplayMismatch) -> None:
    location = mismatch.location
    if mismatch.effect is None:
        reason = "the recorded timeout or branch failure of this step cannot be reproduced"
    elif mismatch.has_record:
        reason = "this request differs from the recorded one"
    elif run.summary.status in ("interrupted", "cancelled", "running"):
        reason = f"the ledger ends before this request; the run is {run.summary.status}"
    else:
        reason = "the run never made this request"
    subject = f"step `{location.step}`" if location.step else "a step"
    print_error_at(location.position, f"difference in {subject}: {reason} (at {location.address})")
    if mismatch.effect:
        recorded_effect = run_sync(find_effect(run, location.address)) if mismatch.has_record else None
        _print_request_diff(run, recorded_effect, mismatch.effect)


def _find_unused_address(run: RecordedRun, result: ReplayResult) -> str | None:
    """Return the address of the first request that the run made and the replay did not."""
    for address, record in run.history.current_records.items():
        if address not in result.used_addresses and record.kind not in ("timer", "clock"):
            return address
    return None


def _print_request_diff(run: RecordedRun, recorded: Effect[Any] | None, current: Effect[Any] | None) -> None:
    recorded_lines = _format_request(run, recorded)
    current_lines = _format_request(run, current)
    for line in difflib.unified_diff(recorded_lines, current_lines, "recorded", "now", lineterm=""):
        print_message(line, _DIFF_STYLES.get(line[0]))


def _format_request(run: RecordedRun, effect: Effect[Any] | None) -> list[str]:
    if effect is None:
        return []
    request = codec.describe_request(effect)
    if isinstance(effect, CallModel):
        request = {"model": effect.request.model, **request}
    return list(_flatten_value("", run.redact_value(msgspec.to_builtins(request))))


def _flatten_value(path: str, value: Json) -> Iterator[str]:
    """Yield a line for each scalar and for each line of a string, so that a diff shows only what changed."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flatten_value(f"{path}.{key}" if path else key, item)
    elif isinstance(value, list | tuple) and value:
        for index, item in enumerate(value):
            yield from _flatten_value(f"{path}[{index}]", item)
    elif isinstance(value, str) and "\n" in value:
        yield f"{path}:"
        yield from (f"  {line}" for line in value.split("\n"))
    else:
        yield f"{path}: {to_json(value)}"
