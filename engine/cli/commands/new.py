"""Create a starter machine with passing tests, and the JSON Schema that editors use for completion."""

import argparse
import re
import shlex
import sys
from importlib.resources import files
from pathlib import Path

from engine.cli import EXIT_SUCCESS
from engine.cli.terminal.output import (
    print_message,
    write_file,
)
from engine.language.errors import UsageError
from engine.language.values import to_json
from engine.tools.linker import MACHINE_SUFFIXES

_SCHEMA_FILENAME = "machine.schema.json"
_SCHEMA_DIRECTORY = Path(str(files("engine.schemas")))  # `machines` is its sibling, in a checkout and in a wheel
_YAML_KEYWORDS = ("null", "true", "false")  # not strings, unless quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine new` to `parser`."""
    parser.add_argument("name", metavar="NAME", help="the machine's name or path; .yaml is added")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine new`, and return its exit code."""
    path = Path(arguments.name if arguments.name.lower().endswith(MACHINE_SUFFIXES) else f"{arguments.name}.yaml")
    if not re.match(r"\w", path.name):
        raise UsageError(f"{arguments.name!r} is not a valid machine name; use one such as `triage`")
    if path.exists():
        raise UsageError(f"{path} already exists; choose another name")
    name = path.stem if path.stem.isidentifier() and path.stem.lower() not in _YAML_KEYWORDS else to_json(path.stem)
    starter = (_SCHEMA_DIRECTORY.with_name("machines") / "starter.yaml").read_text(encoding="utf-8")
    body = starter.partition("machine: starter\n")[2]
    write_file(path, f"# yaml-language-server: $schema={_SCHEMA_FILENAME}\nmachine: {name}\n{body}")
    write_file(path.with_name(_SCHEMA_FILENAME), (_SCHEMA_DIRECTORY / _SCHEMA_FILENAME).read_text(encoding="utf-8"))
    quoted_path = shlex.quote(str(path))
    next_steps = f'  engine test {quoted_path}\n  engine run {quoted_path} "I was charged twice."'
    print_message(f"Wrote {path}. Next:\n{next_steps}", stream=sys.stdout)
    return EXIT_SUCCESS
