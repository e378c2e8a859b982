"""Serve the Language Server Protocol over standard input and output, for an editor."""

import argparse
from pathlib import Path

from engine.cli import EXIT_SUCCESS
from engine.cli.environment import apply_dotenv
from engine.cli.extras import require_extra
from engine.cli.stdio import detach_stdio
from engine.language.errors import UsageError
lazy from engine.lsp.features import create_server
lazy from engine.lsp.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine lsp` to `parser`."""
    parser.add_argument(
        "--trust",
        action="append",
        default=[],
        type=Path,
        metavar="DIRECTORY",
        help="import the Python tools of the machines in DIRECTORY, which executes their code (repeatable)",
    )
    parser.add_argument("--stdio", action="store_true", help="has no effect; some editors always pass it")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine lsp`, and return its exit code."""
    require_extra("lsp")
    trusted_directories = [directory.expanduser() for directory in arguments.trust]
    for directory in trusted_directories:
        if not directory.is_dir():
            raise UsageError(f"--trust {directory} is not a directory")
    input_stream, output_stream = detach_stdio()
    server = create_server(Workspace(trusted_directories, apply_dotenv))
    server.start_io(input_stream.buffer, output_stream.buffer)
    return EXIT_SUCCESS
