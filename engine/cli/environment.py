"""Loads the `.env` file that belongs to a machine."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy from dotenv import load_dotenv
lazy from dotenv.parser import parse_stream

from engine.language.errors import UsageError
from engine.language.sources import read_text, shorten_path

_DOUBLE_QUOTED_WINDOWS_PATH = re.compile(r"""[^=#]*=\s*"[A-Za-z]:(?=\\[^\\])[^"]*\\[abfnrtv"]""")


def find_dotenv(machine_file: str | Path) -> Path | None:
    """Return the nearest `.env` in the directory of `machine_file` or above it."""
    candidates = (directory / ".env" for directory in Path(os.path.realpath(machine_file)).parents)
    return next(filter(Path.is_file, candidates), None)


@contextmanager
def apply_dotenv(machine_file: str | Path) -> Iterator[None]:
    """Set the variables of the `.env` of `machine_file` until the context exits. Existing variables take precedence.

    Raises `UsageError` if the `.env` is unreadable or malformed.
    """
    original_names = set(os.environ)
    if dotenv_file := find_dotenv(machine_file):
        _load_variables(dotenv_file)
    try:
        yield
    finally:
        # Otherwise one machine's API key could be sent to the next machine's server.
        for name in os.environ.keys() - original_names:
            del os.environ[name]


def require_same_dotenv(reference_file: Path, machine_file: Path) -> None:
    """Raise `UsageError` unless the two machine files use the same `.env`.

    A process has one environment, and one machine's API key must not be sent to another machine's server.
    """
    expected = find_dotenv(reference_file)
    actual = find_dotenv(machine_file)
    if actual != expected:
        mismatch = f"uses {_describe_dotenv(actual)}, but this server uses {_describe_dotenv(expected)}"
        raise UsageError(f"{shorten_path(machine_file)} {mismatch}; run it separately")


def _describe_dotenv(dotenv_file: Path | None) -> str:
    return shorten_path(dotenv_file) if dotenv_file else "no .env file"


def _load_variables(dotenv_file: Path) -> None:
    text = read_text(dotenv_file)
    _validate_lines(text, dotenv_file)
    try:
        load_dotenv(stream=io.StringIO(text))
    except ValueError as error:
        raise UsageError(f"cannot load {dotenv_file}: {error}; the file and the locale should both be UTF-8") from None


def _validate_lines(text: str, dotenv_file: Path) -> None:
    """Reject lines that python-dotenv would skip or misparse, such as one that routes requests to a private server.

    The error does not quote the line, because it may contain a secret.
    """
    for binding in parse_stream(io.StringIO(text)):
        source = binding.original.string
        line_number = binding.original.line + source[: -len(source.lstrip())].count("\n")
        location = f"{dotenv_file}:{line_number}"
        if _DOUBLE_QUOTED_WINDOWS_PATH.match(source):
            raise UsageError(f"{location}: in double quotes a backslash is an escape; put the path in single quotes")
        if binding.error or (binding.key and not re.fullmatch(r"[\w.-]+", binding.key)):
            raise UsageError(f"{location}: expected NAME=value, with nothing before the name and balanced quotes")
