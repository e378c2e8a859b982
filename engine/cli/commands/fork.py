"""Start a new run at a step of a stored run. Earlier results are copied, and the stored run is unchanged."""

import argparse

from engine import api
from engine.cli.environment import apply_dotenv
from engine.cli.run_options import add_run_options, attach_terminal, hint_on_interrupt
from engine.cli.terminal.output import print_message
from engine.cli.terminal.run_result import report_result
from engine.execution.local_runner import LocalRunner
from engine.execution.options import resolve_run_id
from engine.execution.stored_run import StoredRun
from engine.execution.sync import run_sync


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine fork` to `parser`."""
    add = parser.add_argument
    add("name", metavar="RUN", help="the run's id, a unique prefix or suffix of it, or `last`")
    add("file", nargs="?", metavar="FILE", help="an edited machine (default: the run's snapshot of its machine)")
    step_help = "the first step to execute again: its id, or an address such as 'explore[3]/reason'"
    add("--from", dest="step", required=True, metavar="STEP", help=step_help)
    add_run_options(parser, with_ids=False)
    add("--run-id", metavar="ID", help="the new run's id (default: generated)")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine fork`, and return its exit code."""
    source = StoredRun(arguments.name)
    with apply_dotenv(arguments.file or source.config.file), attach_terminal(arguments) as options:
        edited = api.load(arguments.file).linked_program if arguments.file else None
        run_id = options["run_id"] = resolve_run_id(options)
        if not (arguments.quiet or arguments.events):
            if not edited and source.has_been_edited():
                message = "warning: the machine has been edited; the fork uses the run's snapshot unless you pass FILE"
                print_message(message, "magenta")
            print_message(f"forking run {source.run_id} as {run_id}", "dim")
        with hint_on_interrupt(run_id):
            result = run_sync(LocalRunner().fork_stored_run(source, arguments.step, edited, options))
    return report_result(result, arguments.events, None)
