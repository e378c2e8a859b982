"""Shows what a run did: its steps, prompts, responses, time, tokens and cost."""

import argparse
import re
import sys
from pathlib import Path
from textwrap import indent

from msgspec.structs import asdict, replace

from engine.cli import EXIT_FAILURE, EXIT_SUCCESS
from engine.cli.environment import apply_dotenv
from engine.cli.run_lookup import open_run
from engine.cli.run_options import add_temporal_option
from engine.cli.terminal import output
from engine.cli.terminal.run_result import print_pending_requests
from engine.cli.terminal.run_tree import print_run_tree, truncate_model_request
from engine.execution.stored_run import RecordedRun
from engine.execution.sync import run_sync
from engine.inspection.collector import collect_run_tree
from engine.inspection.run_tree import EffectNode, iter_effects
from engine.language.errors import UsageError
from engine.language.sources import read_text
from engine.language.values import Json, to_json
from engine.ledger.records import LedgerRecord
from engine.ledger.store import LedgerIntegrityError
from engine.runtime.effects import EffectHandler
lazy from engine.evaluation.dataset import build_row_from_run
lazy from engine.models.curl import build_recorded_command
lazy from engine.testing.case_recorder import CaseRecorder

_FIRST_CASE_PATTERN = re.compile(r"^verifies:.*\n(?: *(?:#.*|\r)?\n)*+( *)-", re.MULTILINE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine show` to `parser`."""
    parser.add_argument("name", metavar="RUN", help="the run's id, a unique prefix or suffix of it, or `last`")
    add_view = parser.add_mutually_exclusive_group().add_argument
    add_view("--full", action="store_true", help="do not truncate long prompts and responses")
    add_view("--format", choices=("text", "json"), help="json: all ledger records, each with its request")
    add_view("--curl", action="store_true", help="print a command for each model request, with the key as a variable")
    add_view("--as-test", action="store_true", help="print a `verifies` case that reproduces the run offline")
    add_view(
        "--as-row", action="store_true", help="print the run's inputs and output as a row of JSON Lines for `evals`"
    )
    add_view("--verify", action="store_true", help="verify the ledger's hash chain; exit with 1 if it was modified")
    add_temporal_option(parser, "the Temporal server that has the run")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine show`, and return its exit code."""
    if arguments.verify:
        return _verify_ledger(arguments.name, arguments.temporal)
    run = open_run(arguments.name, arguments.temporal)
    with apply_dotenv(run.config.file):
        if arguments.as_test:
            print(output.escape_control_characters(format_as_test(run)).rstrip())
        elif arguments.as_row:
            print(output.escape_control_characters(to_json(build_row_from_run(run))))
        elif arguments.curl:
            _print_curl_commands(run)
        elif arguments.format == "json":
            output.print_json(_describe_run(run))
        else:
            _print_tree(run, arguments.full, arguments.temporal)
    return EXIT_SUCCESS


def format_as_test(run: RecordedRun) -> str:
    """Return the YAML of a `verifies` case that reproduces `run`, indented like the cases in its machine's file.

    Raises `UsageError` if the run has not ended.
    """
    recorders: list[CaseRecorder] = []

    def wrap_handler(handler: EffectHandler) -> EffectHandler:
        recorders.append(CaseRecorder(handler))
        return recorders[0]

    result = run_sync(run.replay(None, None, wrap_handler))
    if result.requests or result.mismatches:
        raise UsageError(f"run {run.run_id} is {run.summary.status}; only a run that has ended can become a test")
    case = recorders[0].format_case(f"as run {run.run_id}", run.inputs, result.output, result.error)
    return indent(str(run.redact_value(case)), _detect_case_indentation(Path(run.config.file)))


def _detect_case_indentation(file: Path) -> str:
    try:
        match = _FIRST_CASE_PATTERN.search(read_text(file))
    except UsageError:  # the file has been moved or deleted
        match = None
    return match[1] if match else "  "


def _verify_ledger(name: str, temporal_address: str | None) -> int:
    try:
        run = open_run(name, temporal_address)
        run.verify_snapshots()
    except LedgerIntegrityError as error:
        output.print_error(error)
        return EXIT_FAILURE
    records = run.history.records
    print(f"intact: {output.format_count(len(records), 'record')}, ending in {records[-1].chain_hash.hex()}")
    return EXIT_SUCCESS


def _print_tree(run: RecordedRun, full: bool, temporal_address: str | None) -> None:
    root = run_sync(collect_run_tree(run, transform_effect=_drop_model_request if full else truncate_model_request))
    print_run_tree(run, root, full)
    end_record = run.history.end_record
    print_pending_requests(
        run.run_id, end_record.requests if end_record else (), stream=sys.stdout, temporal_address=temporal_address
    )


def _print_curl_commands(run: RecordedRun) -> None:
    effects = iter_effects(run_sync(collect_run_tree(run)).children)
    requests = [(effect, effect.model_request) for effect in effects if effect.model_request]
    for effect, request in requests:
        command = build_recorded_command(request, effect.last_attempt) or f"# {request.model.name!r} has no HTTP API"
        print(f"# {effect.address!r}\n{command}\n")
    if not requests:
        output.print_message("the run made no model request")


def _describe_run(run: RecordedRun) -> Json:
    root = run_sync(collect_run_tree(run, transform_effect=_drop_model_request))
    effects_by_seq = {effect.record.seq: effect for effect in iter_effects(root.children)}
    end_record = run.history.end_record
    return {
        **asdict(run.summary),
        "file": run.config.file,
        "inputs": run.inputs,
        "output": end_record and end_record.output,
        "error": end_record and end_record.error,
        "requests": end_record.requests if end_record else [],
        "records": [_describe_record(record, effects_by_seq.get(record.seq)) for record in run.history.records],
    }


def _describe_record(record: LedgerRecord, effect: EffectNode | None) -> Json:
    return {
        "seq": record.seq,
        "at": record.timestamp,
        "kind": record.kind,
        "outcome": record.outcome,
        "address": record.address,
        "step": effect and effect.step,
        "request": effect and effect.request,
        "data": record.raw_data,
        "spend": record.usage_record,
        "seconds": record.seconds,
        "hash": record.chain_hash.hex(),
    }


def _drop_model_request(effect: EffectNode) -> EffectNode:
    return replace(effect, model_request=None)
