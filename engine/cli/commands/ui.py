"""Serve a local web page that shows machines and runs: each model's requests, tool calls and cost."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from urllib.parse import quote

from engine.cli import EXIT_SUCCESS
from engine.cli.commands.show import format_as_test
from engine.cli.discovery import find_machine_files
from engine.cli.extras import require_extra
from engine.cli.run_options import parse_run_options
from engine.cli.server_setup import TOKEN_VARIABLE, add_server_options, create_supervisor, open_environment, serve_http
from engine.cli.terminal.output import print_message
from engine.language.errors import UsageError
lazy from engine.serve.ui.endpoints import UiApi, build_static_routes
lazy from engine.serve.ui.machine_index import MachineIndex


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine ui` to `parser`."""
    help_text = "machine files and directories (default: the current directory)"
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help=help_text)
    add_server_options(parser, default_port=8401)


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine ui`, and return its exit code."""
    require_extra("serve")
    for path in arguments.paths:
        if not path.exists():
            raise UsageError(f"there is no file or directory {path}")
    list_files = partial(_list_machine_files, arguments.paths)
    reference_file = next(iter(list_files()), Path("machine.yaml"))
    with open_environment(reference_file):
        options = parse_run_options(arguments)
        machine_index = MachineIndex(list_files, options)
        machine_index.list_entries()  # rejects invalid options at startup
        supervisor = create_supervisor("ui", arguments, options, reference_file)
        static_routes = build_static_routes()
        routes = [*static_routes, *UiApi(machine_index, supervisor, format_as_test).build_routes()]
        public_paths = [route.path for route in static_routes]
        serve_http(arguments, supervisor, None, machine_index.list_machines, routes, _print_banner, public_paths)
    return EXIT_SUCCESS


def _list_machine_files(paths: Sequence[Path]) -> list[Path]:
    try:
        return find_machine_files(paths)
    except UsageError:  # with no machines, the page still shows stored runs
        return []


def _print_banner(url: str, token: str | None) -> None:
    # The token is in the fragment, which the browser never sends in a request.
    message = f"open {url}/#token={quote(token)}" if token else f"open {url}/ and enter {TOKEN_VARIABLE}"
    print_message(message, "green")
