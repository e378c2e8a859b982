"""Send a signal to a run. The run continues if it is waiting for that signal, and otherwise the signal is buffered."""

import argparse

from engine.cli import EXIT_SUCCESS
from engine.cli.environment import apply_dotenv
from engine.cli.inputs import read_text_option
from engine.cli.run_lookup import open_run
from engine.cli.run_options import (
    add_run_options,
    add_temporal_option,
    attach_terminal,
    create_runner,
    hint_on_interrupt,
)
from engine.cli.terminal.output import print_message
from engine.cli.terminal.run_result import report_result
from engine.execution.options import RunOptions
from engine.execution.result import Result
from engine.execution.signals import list_inbox_names, list_signal_steps
from engine.execution.stored_run import RecordedRun
from engine.execution.sync import run_sync
from engine.language.diagnostics import suggest_name
from engine.language.values import Json, to_json
from engine.runtime.inputs import parse_typed_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine signal` to `parser`."""
    add = parser.add_argument
    add("name", metavar="RUN", help="the run's id, a unique prefix or suffix of it, or `last`")
    add("signal", metavar="NAME", help="the signal's name")
    add("value", nargs="?", metavar="VALUE", help="text, JSON or @FILE: the payload (default: {})")
    add("--id", metavar="ID", help="a unique id for this signal, so that sending it again has no effect")
    add_run_options(parser, with_ids=False)
    add_temporal_option(parser, "the Temporal server that has the run")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine signal`, and return its exit code."""
    payload = None if arguments.value is None else _parse_payload(read_text_option(arguments.value))
    run = open_run(arguments.name, arguments.temporal)
    is_duplicate = run.has_signal(arguments.id)

    async def send_signal(options: RunOptions) -> Result | None:
        runner = await create_runner(arguments.temporal)
        return await runner.send_signal(run.run_id, arguments.signal, payload, arguments.id, options)

    with apply_dotenv(run.config.file):
        with attach_terminal(arguments) as options, hint_on_interrupt(run.run_id, arguments.temporal):
            result = run_sync(send_signal(options))
        if result:
            return report_result(result, arguments.events, arguments.temporal)
        if is_duplicate and not arguments.events:
            print_message(f"run {run.run_id} already has a signal with the id {to_json(arguments.id)}")
        elif not arguments.events:
            _print_buffered_notice(run, arguments.signal)
    return EXIT_SUCCESS


def _parse_payload(text: str) -> Json:
    """Parse JSON, but keep as text a number that parsing would change, such as the version `1.10`."""
    value = parse_typed_text(text, {})
    return text if isinstance(value, int | float) and to_json(value) != text.strip() else value


def _print_buffered_notice(run: RecordedRun, name: str) -> None:
    print_message(f"buffered the signal `{name}` for run {run.run_id}")
    program = run.snapshot_program.program
    names = sorted(
        {*list_inbox_names(program), *(step.signal for step, _ in list_signal_steps(program) if step.signal)}
    )
    if names and name not in names:
        print_message(f"warning: no `wait` step receives `{name}`: {suggest_name(name, names, 'signals')}", "magenta")
