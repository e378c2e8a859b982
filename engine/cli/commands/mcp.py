"""Serve machines as MCP tools, over standard input and output."""

import argparse
import asyncio
from pathlib import Path

from engine.cli import EXIT_SUCCESS
from engine.cli.extras import require_extra
from engine.cli.run_options import add_run_options, parse_run_options, write_event
from engine.cli.server_setup import find_served_files, load_catalog, open_environment, print_preflight_warnings
from engine.cli.stdio import detach_stdio
lazy from engine.serve.mcp import McpToolServer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine mcp` to `parser`."""
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="machine files and directories")
    add_run_options(parser, with_ids=False)


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine mcp`, and return its exit code."""

    async def serve_tools() -> None:
        await print_preflight_warnings(catalog)
        server = McpToolServer(catalog, write_event if arguments.events else None)
        await server.serve_stdio(input_stream, output_stream)

    require_extra("mcp")
    input_stream, output_stream = detach_stdio()
    files = find_served_files(arguments.paths)
    with open_environment(files[0]):
        catalog = load_catalog(files, parse_run_options(arguments))
        asyncio.run(serve_tools())
    return EXIT_SUCCESS
