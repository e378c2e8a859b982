"""Serve machines as an HTTP API: start a run, read it, stream its events, reply to its requests, or cancel it."""

import argparse
from pathlib import Path

from engine.cli import EXIT_SUCCESS
from engine.cli.extras import require_extra
from engine.cli.run_options import parse_run_options
from engine.cli.server_setup import (
    add_server_options,
    create_supervisor,
    find_served_files,
    load_catalog,
    open_environment,
    serve_http,
)
from engine.cli.terminal.output import print_message
from engine.language.diagnostics import format_names
lazy from engine.serve.chat.routes import create_chat_routes
lazy from engine.serve.chat.service import ChatService
lazy from engine.serve.endpoints import HttpApi


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine serve` to `parser`."""
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="machine files and directories")
    add_server_options(parser, default_port=8400)


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine serve`, and return its exit code."""

    def print_banner(url: str, token: str | None) -> None:
        print_message(f"serving {format_names(catalog)} at {url}, described at {url}/openapi.json", "green")
        if token:
            print_message(f"token: {token}")

    require_extra("serve")
    files = find_served_files(arguments.paths)
    with open_environment(files[0]):
        options = parse_run_options(arguments)
        catalog = load_catalog(files, options)
        supervisor = create_supervisor("serve", arguments, options, files[0])
        routes = [*HttpApi(catalog, supervisor).get_routes(), *create_chat_routes(ChatService(catalog, supervisor))]
        serve_http(arguments, supervisor, catalog, catalog.values, routes, print_banner)
    return EXIT_SUCCESS
