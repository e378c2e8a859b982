"""Execute runs for a Temporal cluster until stopped. Only the machines in PATH are executed."""

import argparse
import asyncio
import os
import signal
from pathlib import Path

from engine.cli import EXIT_INTERRUPTED, EXIT_SUCCESS
from engine.cli.discovery import load_machines
from engine.cli.extras import require_extra
from engine.cli.run_options import add_deps_option, add_temporal_option, parse_deps_option
from engine.cli.server_setup import find_served_files, open_environment, validate_concurrency
from engine.cli.terminal.output import format_count, print_message
lazy from engine.cluster.connection import connect_client, get_task_queue_name
lazy from engine.cluster.worker import SHUTDOWN_GRACE_SECONDS, run_worker

_DEFAULT_ADDRESS = "127.0.0.1:7233"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine worker` to `parser`."""
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="machine files and directories")
    add_temporal_option(parser, f"the Temporal server (default: {_DEFAULT_ADDRESS})", _DEFAULT_ADDRESS)
    add_deps_option(parser)
    add("--concurrency", type=int, default=100, metavar="N", help="the maximum concurrent calls (default: 100)")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine worker`, and return its exit code."""
    validate_concurrency(arguments.concurrency)
    files = find_served_files(arguments.paths)
    with open_environment(files[0]):
        load_machines(files)  # rejects an invalid machine before connecting
        require_extra("temporal")
        asyncio.run(_run_until_stopped(arguments.temporal, files, arguments.concurrency, parse_deps_option(arguments)))
    return EXIT_SUCCESS


async def _run_until_stopped(address: str, files: list[Path], concurrency: int, deps: object) -> None:
    stop_requested = asyncio.Event()

    def handle_interrupt() -> None:
        if stop_requested.is_set():
            os._exit(EXIT_INTERRUPTED)  # the cluster recovers from this as from any worker crash
        stop_requested.set()

    async with run_worker(await connect_client(address), files, concurrency, deps):
        # `main` converts SIGTERM and SIGHUP to SIGINT.
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, handle_interrupt)
        machines = format_count(len(files), "machine")
        print_message(f"working for {address}, on the queue `{get_task_queue_name()}`, with {machines}", "green")
        await stop_requested.wait()
        print_message(
            f"stopping: active calls have {SHUTDOWN_GRACE_SECONDS} s to finish; Ctrl-C again exits immediately"
        )
