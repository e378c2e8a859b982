"""Line input from the terminal, with editing and history."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from engine.cli.terminal.output import escape_control_characters


def read_message(prompt: str, history: History) -> str:
    """Read a chat message between runs. Raises `EOFError` on Ctrl-D and `KeyboardInterrupt` on Ctrl-C."""
    with _use_stderr_output():
        return _replace_invalid_bytes(PromptSession[str](_format_prompt(prompt), history=history).prompt())


async def read_answer(prompt: str) -> str:
    """Read a line during a run. Ctrl-C raises SIGINT as usual, and cancellation stops reading keys."""
    key_bindings = KeyBindings()
    key_bindings.add("c-c")(lambda _: signal.raise_signal(signal.SIGINT))
    with _use_stderr_output():
        session = PromptSession[str](_format_prompt(prompt), key_bindings=key_bindings)
        return _replace_invalid_bytes(await session.prompt_async(handle_sigint=False, set_exception_handler=False))


@contextmanager
def _use_stderr_output() -> Iterator[None]:
    output = create_output(sys.stderr)
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # only menus need cursor position reports, which some terminals lack
    with create_app_session(output=output):
        yield


def _format_prompt(prompt: str) -> FormattedText:
    return FormattedText([("bold", escape_control_characters(prompt))])


def _replace_invalid_bytes(line: str) -> str:
    """Replace the lone surrogates that stand for invalid UTF-8, because they cannot be stored or sent."""
    return line.encode(errors="replace").decode()
