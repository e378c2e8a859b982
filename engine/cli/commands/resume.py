"""Resume a paused, failed or killed run. Completed effects are not executed again."""

import argparse
from pathlib import Path

from engine import api
from engine.cli import EXIT_FAILURE, EXIT_SUCCESS
from engine.cli.environment import apply_dotenv
from engine.cli.inputs import read_text_option
from engine.cli.run_options import (
    add_run_options,
    add_temporal_option,
    attach_terminal,
    connect_cluster,
    hint_on_interrupt,
)
from engine.cli.terminal.output import print_message
from engine.cli.terminal.run_result import report_result
from engine.execution.local_runner import LocalRunner
from engine.execution.options import generate_run_id, get_data_directory
from engine.execution.result import Result
from engine.execution.stored_run import StoredRun
from engine.execution.sync import run_sync
from engine.language.errors import EngineError, UsageError
from engine.ledger.store import RunStore
from engine.ledger.waits import list_due_run_ids
from engine.runtime.pauses import Reply
from engine.runtime.program import LinkedProgram


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine resume` to `parser`."""
    add = parser.add_argument
    add("name", nargs="?", metavar="RUN", help="the run's id, a unique prefix or suffix of it, or `last`")
    add("--due", action="store_true", help="instead of RUN, resume every run whose deadline has passed")
    add_reply = parser.add_mutually_exclusive_group().add_argument
    add_reply("--approve", action="store_true", help="approve the pending call, or repeat an in-doubt call")
    add_reply("--deny", action="store_true", help="deny the pending call, or fail an in-doubt call")
    add_reply("--answer", metavar="VALUE", help="text, JSON or @FILE: a question's answer, or a call's result")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="with --approve, edit an argument; repeatable")
    add("--request", action="append", metavar="ID", help="the request to reply to, if several are pending; repeatable")
    edited_help = "resume with the current machine file, or with FILE; results are reused up to the first difference"
    add("--edited", nargs="?", const="", metavar="FILE", help=edited_help)
    add_run_options(parser, with_ids=False)
    add_temporal_option(parser, "the Temporal server that has the run")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine resume`, and return its exit code."""
    if arguments.due == (arguments.name is not None):
        raise UsageError("specify either RUN or --due")
    if arguments.due:
        return _resume_due_runs(arguments)
    resume_run = _resume_locally if arguments.temporal is None else _resume_on_cluster
    result = resume_run(arguments, _parse_replies(arguments))
    return report_result(result, arguments.events, arguments.temporal)


def _resume_due_runs(arguments: argparse.Namespace) -> int:
    """Print the id and the new status of each due run. One that fails does not stop the others."""
    if _parse_replies(arguments) or arguments.edited is not None or arguments.temporal is not None:
        raise UsageError("--due cannot be combined with a reply, --edited or --temporal")
    store = RunStore.open_existing(get_data_directory({}))
    exit_code = EXIT_SUCCESS
    for run_id in list_due_run_ids(store) if store else ():
        try:
            with apply_dotenv(StoredRun(run_id).config.file), attach_terminal(arguments) as options:
                result = run_sync(LocalRunner().resume_if_due(run_id, {**options, "person": None}))
        except EngineError as error:
            print_message(f"run {run_id}: {error}", "red")
            print(run_id, "not resumed" if isinstance(error, UsageError) else "failed", flush=True)
            exit_code = EXIT_FAILURE
        else:
            if result:
                print(run_id, result.status, flush=True)
    return exit_code


def _resume_locally(arguments: argparse.Namespace, replies: list[Reply]) -> Result:
    run = StoredRun(arguments.name)
    file = arguments.edited or run.config.file
    with apply_dotenv(file), attach_terminal(arguments) as options:
        edited = _load_edited_program(arguments, file)
        if not (arguments.quiet or arguments.events):
            _print_change_notices(run, arguments)
        run_id = run.run_id
        if edited and run.summary.status == "done":
            run_id = options["run_id"] = generate_run_id()
            if not (arguments.quiet or arguments.events):
                print_message(f"run {run.run_id} is done, so the edit makes the new run {run_id}", "dim")
        with hint_on_interrupt(run_id):
            return run_sync(LocalRunner().resume_stored_run(run, replies, edited, options))


def _resume_on_cluster(arguments: argparse.Namespace, replies: list[Reply]) -> Result:
    async def resume_run() -> Result:
        runner = await connect_cluster(arguments.temporal)
        # The `.env` is needed only to load an edited machine, or to redact a secret in an answer.
        if arguments.edited is None and arguments.answer is None and not arguments.set:
            return await runner.resume(arguments.name, replies, None, options)
        file = arguments.edited or await runner.get_machine_file(arguments.name)
        with apply_dotenv(file):
            return await runner.resume(arguments.name, replies, _load_edited_program(arguments, file), options)

    with attach_terminal(arguments) as options, hint_on_interrupt(arguments.name, arguments.temporal):
        return run_sync(resume_run())


def _load_edited_program(arguments: argparse.Namespace, file: str) -> LinkedProgram | None:
    return None if arguments.edited is None else api.load(file).linked_program


def _print_change_notices(run: StoredRun, arguments: argparse.Namespace) -> None:
    if arguments.edited is None and run.has_been_edited():
        print_message(
            "warning: the machine has been edited; the run uses its snapshot unless you pass --edited", "magenta"
        )
    if not arguments.workspace and Path(run.config.workspace) != Path.cwd():
        print_message(f"using the run's workspace, {run.config.workspace}; --workspace overrides it", "dim")


def _parse_edit(option: str) -> tuple[str, str]:
    name, separator, value = option.partition("=")
    if not separator:
        raise UsageError(f"invalid --set {option!r}: expected NAME=VALUE, such as amount=50")
    return name, read_text_option(value)


def _parse_replies(arguments: argparse.Namespace) -> list[Reply]:
    request_ids = arguments.request or [None]
    if arguments.set and not arguments.approve:
        raise UsageError("--set requires --approve")
    if arguments.answer is not None:
        return [Reply("answer", read_text_option(arguments.answer), request_id) for request_id in request_ids]
    if arguments.approve or arguments.deny:
        edits = dict(map(_parse_edit, arguments.set)) or None
        return [Reply("approve" if arguments.approve else "deny", edits, request_id) for request_id in request_ids]
    if arguments.request:
        raise UsageError("--request requires --approve, --deny or --answer")
    return []
