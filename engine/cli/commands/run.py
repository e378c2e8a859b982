"""Run a machine. Standard output contains only the result, as one JSON document."""

import argparse
import sys
from pathlib import Path

from engine import api
from engine.cli.environment import apply_dotenv
from engine.cli.inputs import read_inputs
from engine.cli.run_options import (
    add_cache_option,
    add_input_option,
    add_run_options,
    add_temporal_option,
    attach_terminal,
    create_runner,
    hint_on_interrupt,
)
from engine.cli.terminal.output import print_diagnostics
from engine.cli.terminal.run_result import report_result
from engine.execution.options import generate_run_id
from engine.execution.result import Result
from engine.execution.sync import run_sync


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine run` to `parser`."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the machine file")
    parser.add_argument("text", nargs="?", metavar="TEXT", help="the value of the first required string input")
    add_input_option(parser)
    add_run_options(parser)
    add_cache_option(parser)
    add_temporal_option(parser, "execute the run on the workers of this Temporal server")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine run`, and return its exit code."""

    async def start_run() -> Result:
        runner = await create_runner(arguments.temporal)
        return await runner.start(linked_program, inputs, options)

    with apply_dotenv(arguments.file), attach_terminal(arguments) as options:
        machine = api.load(arguments.file)
        if not (arguments.quiet or arguments.events):
            print_diagnostics(machine.warnings, sys.stderr)
        linked_program = machine.linked_program
        inputs = read_inputs(linked_program.program.inputs, arguments.text, arguments.input)
        options["run_id"] = run_id = arguments.run_id or generate_run_id()
        with hint_on_interrupt(run_id, arguments.temporal):
            result = run_sync(start_run())
    return report_result(result, arguments.events, arguments.temporal)
