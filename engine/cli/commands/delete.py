"""Delete stored runs and reclaim their space. Their session turns are deleted too, unless another run read them."""

import argparse
import re
import time
from typing import get_args

from engine.cli import EXIT_SUCCESS
from engine.cli.terminal.output import (
    format_count,
)
from engine.execution import options
from engine.language.errors import UsageError
from engine.ledger.records import RunStatus
from engine.ledger.store import RunStore

_SECONDS_PER_UNIT = frozendict(s=1, m=60, h=3600, d=86400, w=7 * 86400)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine delete` to `parser`."""
    parser.add_argument("names", nargs="*", metavar="RUN", help="the runs to delete")
    help_text = "instead, delete the runs last updated more than AGE ago, such as 30d or 12h, except paused runs"
    parser.add_argument("--older-than", metavar="AGE", help=help_text)
    parser.add_argument(
        "--status", choices=get_args(RunStatus)[1:], help="with --older-than, only runs with this status"
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine delete`, and return its exit code."""
    if bool(arguments.names) == bool(arguments.older_than) or (arguments.names and arguments.status):
        raise UsageError("specify either the runs to delete or --older-than AGE; --status requires --older-than")
    cutoff_time = time.time() - _parse_age(arguments.older_than or "0s")
    data_directory = options.get_data_directory({})
    if not (store := RunStore.open_existing(data_directory)):
        raise UsageError(f"there are no runs in {data_directory}")
    if arguments.names:
        selected_runs = [store.find_run(name) for name in arguments.names]
        if active_run := next((run for run in selected_runs if run.status == "running"), None):
            raise UsageError(f"run {active_run.run_id} is still running; nothing was deleted")
    else:
        old_runs = (run for run in store.list_runs(arguments.status) if run.updated < cutoff_time)
        selected_runs = [run for run in old_runs if arguments.status or run.status != "paused"]
    deleted_count = store.delete_runs([run.run_id for run in selected_runs])
    print(f"deleted {format_count(deleted_count, 'run')}")
    return EXIT_SUCCESS


def _parse_age(age: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", age.strip().lower())):
        raise UsageError(f"invalid --older-than {age!r}: expected a number and s, m, h, d or w, such as 30d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
