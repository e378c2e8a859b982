"""Print a machine as a Mermaid flowchart, which GitHub renders from a `mermaid` code block."""

import argparse
from pathlib import Path

from engine import api
from engine.analysis.diagram.builder import build_diagram
from engine.analysis.diagram.mermaid import MAX_CHARACTERS, MAX_EDGES, exceeds_mermaid_limits, render_mermaid
from engine.cli import EXIT_SUCCESS
from engine.cli.environment import apply_dotenv
from engine.cli.terminal.output import (
    print_message,
    reserve_stdout,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine graph` to `parser`."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the machine file")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine graph`, and return its exit code."""
    with reserve_stdout(), apply_dotenv(arguments.file):  # a Python tool may print at import time
        machine = api.load(arguments.file)
    chart = render_mermaid(build_diagram(machine.linked_program.program.machine))
    print(chart)
    if exceeds_mermaid_limits(chart):
        limits = f"{MAX_EDGES} edges or {MAX_CHARACTERS:,} characters"
        print_message(
            f"warning: Mermaid renders at most {limits}, unless `maxEdges` and `maxTextSize` are raised", "yellow"
        )
    return EXIT_SUCCESS
