"""The `engine` command. Each subcommand is a module in `engine.cli.commands`, imported only when it is selected."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from engine.cli.terminal import output
from engine.language.diagnostics import suggest_name
from engine.language.errors import EngineError, InvalidMachine, UsageError
from engine.language.version import VERSION
lazy from engine.cli.discovery import resolve_package_arguments
lazy from engine.cli.run_lookup import resolve_last_run
lazy from engine.cli.terminal.run_result import print_resume_hint

COMMANDS = frozendict(
    run="run a machine",
    test="run the `verifies` blocks of machines, offline",
    check="report errors and warnings in machines without running them",
    graph="print a machine as a Mermaid flowchart",
    chat="chat with a machine, one run per line",
    batch="run a machine on each row of a data file",
    eval="score a machine on the data sets under `evals`",
    optimize="search for a machine that scores better on an eval",
    resume="resume a paused, failed or killed run",
    fork="start a new run at a step of a stored run",
    signal="send a signal to a run",
    cancel="cancel a run",
    runs="list the stored runs",
    show="show the steps and calls of a stored run",
    replay="replay a run from its ledger, offline",
    delete="delete stored runs",
    ui="inspect machines and runs on a local web page",
    serve="serve machines as an HTTP API",
    mcp="serve machines as MCP tools",
    lsp="serve the Language Server Protocol, for an editor",
    worker="execute runs for a Temporal cluster",
    doctor="report the installation and providers, and test a model",
    docs="print the manual, or export it for a coding assistant",
    completion="print a shell's completion script",
    new="create a starter machine with passing tests",
)

LAST_RUN_ALIAS = "last"

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_PAUSED = 3
EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments. Prints errors, and returns the exit code."""
    _prepare_process()
    try:
        exit_code = _dispatch_command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return exit_code
    except InvalidMachine as error:
        output.print_diagnostics(error.diagnostics, sys.stderr)
        return EXIT_USAGE
    except EngineError as error:
        output.print_error(error)
        if error.run_id:
            print_resume_hint(error)
        return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE
    except KeyboardInterrupt as interrupt:
        output.print_message("; ".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
        return EXIT_INTERRUPTED
    except OSError as error:
        return _report_os_error(error)


def _report_os_error(error: OSError) -> int:
    if error.filename:
        output.print_message(f"error: cannot use {error.filename}: {error.strerror}", "red")
        return EXIT_USAGE
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
    if not isinstance(error, BrokenPipeError):
        output.print_message(f"error: {error.strerror or error}", "red")
    return EXIT_FAILURE


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; `{self.prog} --help` lists the options")


def build_parser(name: str) -> argparse.ArgumentParser:
    """Import the command `name`, and return its argument parser, which raises `UsageError` on invalid arguments."""
    command = import_module(f"engine.cli.commands.{name}")
    parser = _CommandParser(f"engine {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    parser.set_defaults(run_command=command.run_command)
    return parser


def _dispatch_command(argv: list[str]) -> int:
    name = argv[0] if argv else None
    if name == "--version":
        print(f"engine {VERSION}")
        return EXIT_SUCCESS
    if name in (None, "-h", "--help", "help"):
        commands = "\n".join(f"  {command:12}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: engine COMMAND ...\n\n{commands}\n\n`engine COMMAND --help` lists a command's options.")
        return EXIT_SUCCESS if name else EXIT_USAGE
    if name not in COMMANDS:
        raise UsageError(f"there is no command `{name}`: {suggest_name(argv[0], COMMANDS, 'commands')}")
    parser = build_parser(name)
    arguments = parser.parse_intermixed_args(argv[1:])
    if LAST_RUN_ALIAS in argv:
        resolve_last_run(parser, arguments)
    if any(argument.startswith("pkg:") for argument in argv):
        resolve_package_arguments(arguments)
    exit_code: int = arguments.run_command(arguments)
    return exit_code


def _tune_garbage_collector() -> None:
    """Exclude modules from collection: they are never freed, and scanning them takes a third of a short run."""

    def freeze_after_first_collection(phase: str, details: dict[str, int]) -> None:
        if phase == "stop" and details["generation"] == 0:  # not a library's explicit collection
            gc.callbacks.remove(freeze_after_first_collection)
            gc.freeze()
            gc.set_threshold(50_000)

    gc.set_threshold(400_000)  # more objects than the imports allocate
    gc.callbacks.append(freeze_after_first_collection)
    atexit.register(gc.freeze)


def _prepare_process() -> None:
    _tune_garbage_collector()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the parent process
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # SIGTERM and SIGHUP are handled as SIGINT, which also terminates the run's subprocesses.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("SIGTERM", "SIGHUP"):
        if (signal_number := getattr(signal, name, None)) and signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, lambda *_: signal.raise_signal(signal.SIGINT))
