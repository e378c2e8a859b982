"""Cancel a run. Only `engine resume RUN` continues it: no deadline, signal, server or repeated batch does."""

import argparse

from engine.cli import EXIT_SUCCESS
from engine.cli.run_options import add_temporal_option, create_runner
from engine.execution.stored_run import StoredRun
from engine.execution.sync import run_sync


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine cancel` to `parser`."""
    parser.add_argument("name", metavar="RUN", help="the run's id, a unique prefix or suffix of it, or `last`")
    add_temporal_option(parser, "the Temporal server that has the run")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine cancel`, and return its exit code."""
    run_id = StoredRun(arguments.name).run_id if arguments.temporal is None else arguments.name

    async def cancel_run() -> bool:
        runner = await create_runner(arguments.temporal)
        await runner.cancel(run_id, {})
        return await runner.get_status(run_id, {}) == "cancelled"

    is_stopped = run_sync(cancel_run())
    print(f"cancelled run {run_id}" if is_stopped else f"cancelling run {run_id}; its process has not stopped yet")
    return EXIT_SUCCESS
