"""Run a machine once for each row of a data file. Repeating the command resumes the batch."""

import argparse
import gc
import sys
import time
from itertools import islice
from pathlib import Path

from engine import api
from engine.batch.executor import DEFAULT_CONCURRENCY, Batch
from engine.batch.reader import STANDARD_STREAM, DataReader
from engine.batch.writer import ResultWriter
from engine.cli import EXIT_FAILURE, EXIT_PAUSED, EXIT_SUCCESS
from engine.cli.environment import apply_dotenv
from engine.cli.inputs import read_inputs
from engine.cli.run_options import (
    add_cache_option,
    add_input_option,
    add_run_options,
    add_temporal_option,
    create_runner,
    parse_run_options,
    write_event,
)
from engine.cli.terminal.formatting import format_duration
from engine.cli.terminal.output import format_count, print_diagnostics, print_message, reserve_stdout
from engine.cli.terminal.progress_bar import BatchProgressBar, format_row_error
from engine.cli.terminal.run_result import print_pending_requests
from engine.execution.options import get_data_directory
from engine.execution.sync import run_sync
from engine.language.diagnostics import format_names
from engine.language.errors import UsageError
from engine.language.parser.evals import DECIMAL_MARKS
from engine.runtime.events import Event
from engine.runtime.program import LinkedProgram

_MAX_CONCURRENCY = 1_000
_MAX_PRINTED_PAUSES = 3  # for paused rows, and for the requests of each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine batch` to `parser`."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the machine file")
    add("data", type=Path, metavar="DATA", help="a CSV, Excel, JSON or JSON Lines file, or - for standard input")
    add("--out", type=Path, required=True, metavar="FILE", help="the results file: .csv, .tsv, or else JSON Lines")
    add_concurrency_option(parser)
    add_cache_option(parser)
    add("--sheet", metavar="NAME", help="the sheet of a workbook (default: the one with the inputs' columns)")
    add("--encoding", metavar="NAME", help="the encoding of DATA, such as cp1252 (default: utf-8)")
    add("--decimal", choices=DECIMAL_MARKS, help="the decimal separator of DATA, for numbers such as 1,234")
    add_input_option(parser)
    add_run_options(parser)
    add_temporal_option(parser, "execute the rows on the workers of this Temporal server")
    parser.epilog = "--budget limits all rows together, --input sets what a row omits, and --run-id names the batch."


def add_concurrency_option(parser: argparse.ArgumentParser) -> None:
    """Add `--concurrency`, which `resolve_concurrency` reads."""
    help_text = f"the maximum concurrent rows (default: {DEFAULT_CONCURRENCY}; 1 in a session)"
    parser.add_argument("--concurrency", type=int, metavar="N", help=help_text)


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine batch`, and return its exit code."""
    concurrency = resolve_concurrency(arguments)
    if arguments.data == STANDARD_STREAM and "-" in arguments.input:
        raise UsageError("standard input can supply DATA or an --input, but not both")
    start_time = time.monotonic()
    quiet = arguments.quiet or arguments.events
    with apply_dotenv(arguments.file):
        machine = api.load(arguments.file)
        linked_program = machine.linked_program
        program = linked_program.program
        reader = DataReader(arguments.data, arguments.encoding, DECIMAL_MARKS.get(arguments.decimal), arguments.sheet)
        shared_inputs = read_inputs(program.inputs, None, arguments.input)
        writer = ResultWriter(arguments.out, [reader.path, *linked_program.source_files], get_data_directory({}))
        batch = Batch(
            linked_program, reader, shared_inputs, parse_run_options(arguments), local=arguments.temporal is None
        )
        progress_bar = BatchProgressBar(batch, quiet)
        with batch.open_rows():
            if not quiet:
                _print_warnings(machine, reader)
            _execute_batch(linked_program, batch, concurrency, progress_bar, arguments)
            writer.write_results(batch.row_store, program.outputs.properties if program.outputs else ())
            if not arguments.events:
                _report_paused_rows(batch, arguments.temporal)
                _report_failed_rows(batch)
    if not quiet:
        duration = format_duration(time.monotonic() - start_time)
        destination = "" if writer.path == STANDARD_STREAM else f" · results in {writer.path}"
        print_message(f"{progress_bar.format_status()} · {duration}{destination}", "dim")
    if batch.status_counts["failed"]:
        return EXIT_FAILURE
    return EXIT_PAUSED if batch.status_counts["paused"] else EXIT_SUCCESS


def resolve_concurrency(arguments: argparse.Namespace) -> int:
    """Return `--concurrency` or its default. Raises `UsageError` if it is out of range."""
    concurrency: int | None = arguments.concurrency
    if concurrency is None:  # in a session, each row continues the conversation of the previous row
        return 1 if arguments.session else DEFAULT_CONCURRENCY
    if not 1 <= concurrency <= _MAX_CONCURRENCY:
        raise UsageError(f"--concurrency must be from 1 to {_MAX_CONCURRENCY:,}, not {concurrency}")
    return concurrency


def _print_warnings(machine: api.Machine, reader: DataReader) -> None:
    print_diagnostics(machine.warnings, sys.stderr)
    if reader.ignored_columns:
        print_message(f"ignoring {format_names(reader.ignored_columns)}: the machine has no such input", "dim")


def _execute_batch(
    linked_program: LinkedProgram,
    batch: Batch,
    concurrency: int,
    progress_bar: BatchProgressBar,
    arguments: argparse.Namespace,
) -> None:
    # The progress bar needs only warnings, which do not justify polling a cluster for every row's events.
    progress_listener = progress_bar.handle_event if arguments.temporal is None else None
    on_event = write_row_event if arguments.events else progress_listener

    async def execute_rows() -> None:
        runner = await create_runner(arguments.temporal, batch.budget_tracker)
        await runner.preflight(linked_program, batch.row_options)
        if not arguments.events and (change := batch.identity.describe_change()):
            hint = "" if arguments.cache else "; with --cache, only changed requests are paid for"
            print_message(f"{change} since this batch last ran, so every row runs again{hint}", "yellow")
        await batch.execute_rows(runner, concurrency, progress_bar.handle_row_result, on_event)

    gc.set_threshold(50_000)  # startup defers garbage collection, but here garbage grows with the row count
    try:
        with reserve_stdout(), progress_bar.show_bar():
            run_sync(execute_rows())
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"{progress_bar.format_status()}; repeat the command to resume")
        raise


def write_row_event(run_id: str, event: Event) -> None:
    """Write an event of one of several concurrent runs to standard error."""
    write_event(event, run_id)


def _report_paused_rows(batch: Batch, temporal_address: str | None) -> None:
    if not (paused_count := batch.status_counts["paused"]):
        return
    for result in islice((result for result in batch.row_store if result.requests), _MAX_PRINTED_PAUSES):
        print_message(f"\nrow {result.row} is paused")
        print_pending_requests(
            str(result.run_id), result.requests or (), _MAX_PRINTED_PAUSES, temporal_address=temporal_address
        )
    rows = format_count(paused_count, "row")
    print_message(f"\n{rows} paused; after replying, repeat the command to collect the results", "cyan")


def _report_failed_rows(batch: Batch) -> None:
    if not (first_failure := next((result for result in batch.row_store if result.error), None)):
        return
    rows = format_count(batch.status_counts["failed"], "row")
    print_message(f"{rows} failed, starting with {format_row_error(first_failure)}", "red")
    if budget_error := batch.get_budget_error():
        print_message(f"{budget_error.message}; to resume, repeat the command with a larger --budget", "cyan")
    else:
        print_message("repeat the command to run only the unfinished rows, including corrected ones", "cyan")
