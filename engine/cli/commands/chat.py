"""Chat with a machine. Each line is one run, and the runs share a session."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from shlex import quote

lazy from prompt_toolkit.history import InMemoryHistory

from engine import api
from engine.cli import EXIT_INTERRUPTED, EXIT_SUCCESS
from engine.cli.environment import apply_dotenv
from engine.cli.inputs import read_inputs
from engine.cli.run_options import add_input_option, add_run_options, attach_terminal, is_interactive
from engine.cli.terminal.output import print_diagnostics, print_error, print_message
from engine.cli.terminal.progress import ProgressReporter
from engine.cli.terminal.run_result import report_result
from engine.execution.chat_text import find_text_input, format_reply
from engine.language import limits, nodes
from engine.language.diagnostics import suggest_name
from engine.language.errors import EngineError, UsageError
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json
from engine.language.walk import iter_machine_steps
from engine.runtime.memory_store import generate_unnamed_session
lazy from engine.cli.terminal.line_editor import read_message

_SLASH_COMMANDS = frozendict({"/help": "show this help", "/clear": "start a new session", "/exit": "exit"})
_SHORTCUTS = frozendict({"Ctrl-C": "cancel the turn", "Ctrl-D": "exit", "Up": "recall a line", "//text": "send /text"})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine chat` to `parser`."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the machine file")
    add_input_option(parser)
    add_run_options(parser)


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine chat`, and return its exit code."""
    if "-" in arguments.input:
        raise UsageError("a chat reads its messages from standard input; pass the other inputs as --input @FILE.json")
    # One event loop for all the turns, so that they share connections.
    with apply_dotenv(arguments.file), asyncio.Runner() as event_loop, _watch_termination_signals() as is_terminating:
        chat = _ChatLoop(api.load(arguments.file), arguments, event_loop)
        chat.print_greeting()
        try:
            chat.process_lines(is_terminating)
        finally:
            chat.print_session_hint()
    return EXIT_INTERRUPTED if is_terminating() else EXIT_SUCCESS


class _ChatLoop:
    def __init__(self, machine: api.Machine, arguments: argparse.Namespace, event_loop: asyncio.Runner) -> None:
        self._machine = machine
        self._arguments = arguments
        self._event_loop = event_loop
        program = machine.linked_program.program
        self._message_input = find_text_input(program.inputs)
        self._message_validator = SchemaValidator(program.inputs.schema | {"required": []})
        self._inputs = read_inputs(program.inputs, None, arguments.input)
        ask_steps = [
            step
            for callee in program.list_reachable_programs()
            for step in iter_machine_steps(callee.machine)
            if isinstance(step, nodes.AskStep)
        ]
        self._has_conversation = any(step.conversation for step in ask_steps)
        self._show_headings = len(ask_steps) > 1
        self._session_id: str = arguments.session or generate_unnamed_session()
        self._is_session_saved = bool(arguments.session)
        self._turn_count = 0

    def print_greeting(self) -> None:
        if not (self._arguments.quiet or self._arguments.events):
            print_diagnostics(self._machine.warnings, sys.stderr)
        if is_interactive():
            self._print_note(self._machine.name, "bold")
            self._print_note("/help lists the commands; Ctrl-D exits")
        if not self._has_conversation:
            self._print_note(
                "warning: no `ask` here has a `conversation`, so it will not remember earlier lines", "magenta"
            )

    def process_lines(self, is_terminating: Callable[[], bool]) -> None:
        for line in _read_terminal_lines(is_terminating) if is_interactive() else _read_piped_lines():
            stripped = line.strip()
            if stripped == "/exit":
                return
            if stripped.startswith("/") and stripped[1:].isalpha():
                self._handle_slash_command(stripped)
            elif stripped:
                self._handle_message(line[1:] if line.startswith("//") else line)
            if is_terminating():
                return

    def print_session_hint(self) -> None:
        if self._has_conversation and self._is_session_saved:
            self._print_note(f"to continue: --session {quote(self._session_id)}")

    def _handle_slash_command(self, name: str) -> None:
        if name == "/help":
            print_message(
                "\n".join(f"{keys:8}{description}" for keys, description in (_SLASH_COMMANDS | _SHORTCUTS).items())
            )
        elif name == "/clear":
            suffix = f"; the old one is still --session {quote(self._session_id)}" if self._is_session_saved else ""
            self._print_note(f"started a new session{suffix}")
            self._session_id = generate_unnamed_session()
            self._is_session_saved = False
        else:
            print_message(f"there is no command `{name}`: {suggest_name(name, _SLASH_COMMANDS, 'commands')}", "red")

    def _handle_message(self, line: str) -> None:
        try:
            self._message_validator.validate({self._message_input: line})
            self._execute_turn(self._inputs | {self._message_input: line})
        except ValidationError as error:
            print_message(f"error: {error}", "red")
        except UsageError:
            raise  # the line is valid, so this is a configuration error that every line would hit
        except EngineError as error:
            print_error(error)
        except KeyboardInterrupt:
            pass

    def _execute_turn(self, inputs: dict[str, Json]) -> None:
        self._turn_count += 1
        with attach_terminal(self._arguments, self._show_headings) as options:
            options["session"] = self._session_id
            options["run_id"] = self._arguments.run_id and f"{self._arguments.run_id}-{self._turn_count}"
            result = self._event_loop.run(self._machine.arun(inputs, **options))
        self._is_session_saved = True
        if result.requests:
            report_result(result, self._arguments.events)
            return
        reply = format_reply(result.output)
        listener = options["on_event"]
        was_streamed = isinstance(listener, ProgressReporter) and listener.last_answer == reply.strip()
        if not (was_streamed and sys.stdout.isatty() and sys.stderr.isatty()):
            print_message(reply, "green", sys.stdout)
            sys.stdout.flush()

    def _print_note(self, text: str, style: str = "dim") -> None:
        if not self._arguments.events:
            print_message(text, style)


def _read_terminal_lines(is_terminating: Callable[[], bool]) -> Iterator[str]:
    history = InMemoryHistory()
    while not is_terminating():
        try:
            print_message("")
            yield read_message("> ", history)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _read_piped_lines() -> Iterator[str]:
    lines = iter(partial(sys.stdin.buffer.readline, limits.INPUT_BYTES + 1), b"") if sys.stdin else iter(())
    for line_number, line in enumerate(lines, 1):
        if len(line) > limits.INPUT_BYTES:
            raise UsageError(f"line {line_number} of standard input is longer than {limits.INPUT_BYTES:,} bytes")
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise UsageError(f"line {line_number} of standard input is not UTF-8") from None


@contextmanager
def _watch_termination_signals() -> Iterator[Callable[[], bool]]:
    """Handle SIGTERM and SIGHUP as SIGINT, and yield a predicate for whether one arrived, which ends the whole chat."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        signal.raise_signal(signal.SIGINT)

    with ExitStack() as handlers:
        for name in ("SIGTERM", "SIGHUP"):
            if (signal_number := getattr(signal, name, None)) and signal.getsignal(signal_number) != signal.SIG_IGN:
                handlers.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        yield lambda: bool(received_signals)
