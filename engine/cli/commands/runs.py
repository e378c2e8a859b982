"""List the stored runs, newest first."""

import argparse
from typing import get_args

from engine.cli import EXIT_SUCCESS
from engine.cli.run_options import add_temporal_option, connect_cluster
from engine.cli.terminal.formatting import format_cost, format_duration, format_timestamp
from engine.cli.terminal.output import (
    escape_control_characters,
    print_json,
    print_message,
)
from engine.execution import options
from engine.ledger.records import RunStatus
from engine.ledger.store import RunMetadata, RunStore
lazy from engine.execution.sync import run_sync

_DEFAULT_TEXT_LIMIT = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine runs` to `parser`."""
    parser.add_argument("--status", choices=get_args(RunStatus), help="only runs with this status")
    parser.add_argument("--machine", metavar="NAME", help="only runs of this machine")
    parser.add_argument(
        "--limit",
        type=int,
        metavar="N",
        help=f"the maximum number of runs (default: {_DEFAULT_TEXT_LIMIT} as text, all as JSON)",
    )
    parser.add_argument("--format", choices=("text", "json"), default="text", help="output format")
    add_temporal_option(parser, "list the runs on this Temporal server")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine runs`, and return its exit code."""
    data_directory = options.get_data_directory({})
    limit = arguments.limit or (_DEFAULT_TEXT_LIMIT if arguments.format == "text" else -1)
    if arguments.temporal is not None:
        runs = run_sync(_list_cluster_runs(arguments, limit))
    elif store := RunStore.open_existing(data_directory):
        runs = store.list_runs(arguments.status, [arguments.machine] if arguments.machine else None, limit)
    else:
        runs = []
    if arguments.format == "json":
        print_json(runs)
    elif not runs:
        location = f"at {arguments.temporal}" if arguments.temporal else f"in {data_directory}"
        print_message(f"no {'such ' if arguments.status or arguments.machine else ''}runs {location}")
    else:
        _print_table([("RUN", "MACHINE", "STATUS", "STARTED", "TIME", "TOKENS", "COST"), *map(_format_row, runs)])
        if len(runs) == limit and not arguments.limit:
            print_message(f"showing the newest {limit} runs; --limit N shows more", "dim")
    return EXIT_SUCCESS


async def _list_cluster_runs(arguments: argparse.Namespace, limit: int) -> list[RunMetadata]:
    runner = await connect_cluster(arguments.temporal)
    return await runner.reader.list_runs(arguments.status, arguments.machine, limit)


def _format_row(run: RunMetadata) -> tuple[str, ...]:
    return (
        run.run_id,
        " ".join(run.machine.split()),
        run.status,
        format_timestamp(run.started),
        format_duration(run.seconds),
        "" if run.usage.tokens is None else f"{run.usage.tokens:,}",
        "" if run.usage.cost is None else format_cost(run.usage.cost),
    )


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, "<<<<>>>", widths, strict=True))
        print(escape_control_characters("  ".join(cells).rstrip()))
