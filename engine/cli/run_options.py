"""The options, the runner and the terminal session that the commands which execute machines share."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import cast

import msgspec

from engine.cli.extras import require_extra
from engine.cli.terminal.output import escape_control_characters, reserve_stdout
from engine.execution.options import RunOptions, get_data_directory
from engine.execution.runner import Runner
from engine.language.errors import UsageError
from engine.language.nodes import Capability
from engine.runtime.budget import BudgetTracker
from engine.runtime.event_patches import EventPatcher
from engine.runtime.events import Event, EventListener, RunFinished, strip_request_messages
from engine.runtime.inputs import parse_typed_text
from engine.runtime.permissions import DEFAULT_RULES
from engine.tools.deps import load_deps
lazy from engine.cli.terminal.progress import ProgressReporter
lazy from engine.cli.terminal.prompts import TerminalPrompter
lazy from engine.cli.terminal.run_result import format_resume_command
lazy from engine.cli.terminal.screen import open_screen
lazy from engine.cluster.runner import TemporalRunner
lazy from engine.execution.local_runner import LocalRunner
lazy from engine.ledger.store import RunStore

_EVENT_PATCHERS: defaultdict[str | None, EventPatcher] = defaultdict(EventPatcher)  # of standard error, by run id


def add_model_option(parser: argparse.ArgumentParser) -> None:
    """Add `--model`."""
    help_text = "the default model, such as openai:gpt-5 or local; ALIAS=NAME overrides an alias under `models`"
    parser.add_argument("--model", action="append", default=[], metavar="NAME", help=help_text)


def add_deps_option(parser: argparse.ArgumentParser) -> None:
    """Add `--deps`."""
    help_text = "the `deps` of Python tools: an object, or a function that returns it"
    parser.add_argument("--deps", metavar="FILE.py:NAME", help=help_text)


def parse_deps_option(arguments: argparse.Namespace) -> object:
    """Return the object that `--deps` names, or None. It is loaded once per command. Raises `UsageError`."""
    if arguments.deps is not None and not hasattr(arguments, "loaded_deps"):
        with redirect_stdout(sys.stderr):  # standard output is reserved for the result
            arguments.loaded_deps = load_deps(arguments.deps, Path.cwd())
    return getattr(arguments, "loaded_deps", None)


def add_run_options(parser: argparse.ArgumentParser, *, with_ids: bool = True) -> None:
    """Add the options that `parse_run_options` reads. `with_ids` includes `--session` and `--run-id`."""
    add_model_option(parser)
    add_deps_option(parser)
    add = parser.add_argument
    add("--workspace", type=Path, metavar="DIRECTORY", help="the tools' working directory (default: the current one)")
    allow_help = f"turn `ask` into `allow`: {', '.join(DEFAULT_RULES)}"
    add("--allow", action="append", default=[], metavar="CAPABILITY", help=allow_help)
    budget_help = "set a limit: model_calls, tokens, cost, time, steps"
    add("--budget", action="append", default=[], metavar="KEY=VALUE", help=budget_help)
    parser.set_defaults(session=None, run_id=None)
    if with_ids:
        add("--session", metavar="ID", help="share conversations with the other runs that use this session id")
        add("--run-id", metavar="ID", help="the run's id (default: generated)")
    add("--quiet", "-q", action="store_true", help="disable progress output")
    add("--events", action="store_true", help="write events to standard error, as JSON Lines")


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    """Add `--cache`, which `parse_run_options` reads."""
    parser.add_argument("--cache", action="store_true", help="reuse the stored responses to identical model requests")


def add_input_option(parser: argparse.ArgumentParser) -> None:
    """Add `--input`."""
    forms = "NAME=VALUE, NAME=@FILE, a JSON object, @FILE.json, @FILE.yaml or - (standard input)"
    parser.add_argument("--input", "-i", action="append", default=[], help=f"{forms}; later values take precedence")


def add_temporal_option(parser: argparse.ArgumentParser, help_text: str, default: str | None = None) -> None:
    """Add `--temporal`."""
    parser.add_argument("--temporal", default=default, metavar="ADDRESS", help=help_text)


def parse_model_options(values: Sequence[str]) -> RunOptions:
    """Return the default model and the alias overrides in the `--model` `values`."""
    default_model = None
    overrides = {}
    for value in values:
        alias, separator, name = value.partition("=")
        if separator and ":" not in alias:
            overrides[alias] = name
        else:
            default_model = value
    return {"model": default_model, "models": overrides}


def parse_allow_options(values: Sequence[str]) -> list[Capability]:
    """Return the capabilities in the `--allow` `values`, which may be comma-separated. The run validates them."""
    return [cast(Capability, name.strip()) for value in values for name in value.split(",")]


def parse_run_options(arguments: argparse.Namespace) -> RunOptions:
    """Return the run options in `arguments`, with no listener or prompter. Raises `UsageError` for a bad `--budget`."""
    if arguments.deps is not None and getattr(arguments, "temporal", None) is not None:
        raise UsageError("`deps` cannot be sent to a cluster; pass `--deps` to `engine worker`")
    options: RunOptions = {
        **parse_model_options(arguments.model),
        "deps": parse_deps_option(arguments),
        "workspace": arguments.workspace,
        "session": arguments.session,
        "run_id": arguments.run_id,
        "allow": parse_allow_options(arguments.allow),
        "budget": dict(map(_parse_budget_option, arguments.budget)),
    }
    return {**options, "cache": True} if getattr(arguments, "cache", False) else options


def _parse_budget_option(option: str) -> tuple[str, object]:
    key, separator, value = option.partition("=")
    if not separator:
        raise UsageError(f"invalid --budget {option!r}: expected KEY=VALUE, such as model_calls=50 or time=10m")
    return key.strip(), parse_typed_text(value, {"type": "number"})


def is_interactive() -> bool:
    """Return whether standard input and standard error are terminals."""
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


@contextmanager
def attach_terminal(arguments: argparse.Namespace, show_headings: bool = True) -> Iterator[RunOptions]:
    """Yield the run options with the terminal's listener and prompter, and reserve standard output for the result."""
    with reserve_stdout(), _open_listener_and_prompter(arguments, show_headings) as (listener, prompter):
        yield {**parse_run_options(arguments), "on_event": listener, "person": prompter if is_interactive() else None}


@contextmanager
def _open_listener_and_prompter(
    arguments: argparse.Namespace, show_headings: bool
) -> Iterator[tuple[EventListener | None, TerminalPrompter]]:
    if arguments.events or arguments.quiet:
        yield write_event if arguments.events else None, TerminalPrompter()
        return
    with open_screen() as screen:
        reporter = ProgressReporter(screen, show_headings)
        yield reporter, TerminalPrompter(reporter.suspend_output)


def write_event(event: Event, run_id: str | None = None) -> None:
    """Write `event` to standard error as a line of JSON. `run_id` distinguishes the events of concurrent runs."""
    event = strip_request_messages(event)
    payload = _EVENT_PATCHERS[run_id].compress_event(event)
    if isinstance(event, RunFinished):
        del _EVENT_PATCHERS[run_id]
    if run_id:
        payload = msgspec.to_builtins(payload) | {"run_id": run_id}
    print(escape_control_characters(msgspec.json.encode(payload).decode()), file=sys.stderr)


async def create_runner(temporal_address: str | None, batch_tracker: BudgetTracker | None = None) -> Runner:
    """Return the runner for the cluster at `temporal_address`, or the local runner if that is None.

    With `batch_tracker`, every run is also charged to it, and local runs wait for rate limits.
    """
    if temporal_address is None:
        return LocalRunner(batch_tracker, wait_for_rate_limits=batch_tracker is not None)
    return await connect_cluster(temporal_address, batch_tracker)


async def connect_cluster(address: str, batch_tracker: BudgetTracker | None = None) -> TemporalRunner:
    """Connect to `address`. Raises `UsageError` if it is unreachable or the `temporal` extra is not installed."""
    require_extra("temporal")
    return await TemporalRunner.connect(address, batch_tracker)


@contextmanager
def hint_on_interrupt(run_id: str, temporal_address: str | None = None) -> Iterator[None]:
    """Add the command that resumes `run_id` to a `KeyboardInterrupt`, unless a local run was never stored."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        command = format_resume_command(run_id, temporal_address)
        if temporal_address is not None:
            interrupt.add_note(f"the run continues on the cluster; to follow it: {command}")
        elif (store := RunStore.open_existing(get_data_directory({}))) and store.get_run(run_id):
            interrupt.add_note(f"to resume: {command}")
        raise
