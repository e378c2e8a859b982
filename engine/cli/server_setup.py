"""The options, environment and startup that the commands which serve machines share."""

import argparse
import asyncio
import logging
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

lazy from starlette.routing import Route

from engine.cli.discovery import find_machine_files, load_machines
from engine.cli.environment import apply_dotenv, require_same_dotenv
from engine.cli.run_options import add_run_options, write_event
from engine.cli.terminal.output import print_message, reserve_stdout
from engine.execution.options import RunOptions
from engine.language.errors import UsageError
lazy from engine.serve.catalog import ServedMachine, build_catalog
lazy from engine.serve.executor import logger
lazy from engine.serve.middleware import AccessPolicy
lazy from engine.serve.scheduler import RunScheduler
lazy from engine.serve.server import HttpServer, create_application, create_listening_socket, raise_open_file_limit
lazy from engine.serve.supervisor import RunSupervisor

TOKEN_VARIABLE = "ENGINE_TOKEN"  # not an option, because other users can read a process's command line
_DEFAULT_HOST = "127.0.0.1"


def add_server_options(parser: argparse.ArgumentParser, default_port: int) -> None:
    """Add the options of an HTTP server and of its runs."""
    add = parser.add_argument
    add("--port", type=int, default=default_port, metavar="N", help=f"0 selects a free port (default: {default_port})")
    add("--host", default=_DEFAULT_HOST, metavar="ADDRESS", help=f"the address to listen on (default: {_DEFAULT_HOST})")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another hostname to accept in requests")
    add("--concurrency", type=int, default=1000, metavar="N", help="the maximum concurrent runs (default: 1000)")
    add_run_options(parser, with_ids=False)
    parser.epilog = f"Clients need a token: the value of {TOKEN_VARIABLE}, or else one that is printed at startup."


def validate_concurrency(concurrency: int) -> None:
    """Raise `UsageError` unless `concurrency` is positive."""
    if concurrency < 1:
        raise UsageError(f"--concurrency must be 1 or more, not {concurrency}")


@contextmanager
def open_environment(machine_file: Path) -> Iterator[None]:
    """Apply the `.env` of `machine_file`, and redirect the output of tools to standard error."""
    with apply_dotenv(machine_file), reserve_stdout():
        yield


def find_served_files(paths: Sequence[Path]) -> list[Path]:
    """Return the machine files in `paths`. Raises `UsageError` if there are none or their `.env` files differ."""
    files = find_machine_files(paths)
    for file in files:
        require_same_dotenv(files[0], file)
    return files


def load_catalog(files: Sequence[Path], options: RunOptions) -> dict[str, ServedMachine]:
    """Load the machines in `files`, by their served names. Raises `InvalidMachine` if any has errors."""
    return build_catalog(load_machines(files), options)


async def print_preflight_warnings(catalog: Mapping[str, ServedMachine]) -> None:
    """Warn about each machine in `catalog` that cannot run, for example because an API key is missing."""
    for served_machine in catalog.values():
        if error := await served_machine.get_preflight_error():
            print_message(f"warning: `{served_machine.name}` cannot run: {error}", "magenta")


def create_supervisor(
    name: str, arguments: argparse.Namespace, options: RunOptions, reference_file: Path
) -> RunSupervisor:
    """Return the supervisor `name`, logging to the terminal, for machines with the same `.env` as `reference_file`."""
    validate_concurrency(arguments.concurrency)
    logger.handlers = [_TerminalLogHandler()]
    logger.propagate = False
    logger.setLevel(logging.WARNING if arguments.quiet or arguments.events else logging.INFO)
    validate_machine_file = partial(require_same_dotenv, reference_file)
    on_event = write_event if arguments.events else None
    return RunSupervisor(name, options, arguments.concurrency, validate_machine_file, on_event)


def serve_http(
    arguments: argparse.Namespace,
    supervisor: RunSupervisor,
    catalog: Mapping[str, ServedMachine] | None,
    list_machines: Callable[[], Collection[ServedMachine]],
    routes: Sequence[Route],
    on_ready: Callable[[str, str | None], None],
    public_paths: Collection[str] = (),
) -> None:
    """Recover the runs of the machines in `catalog`, or of every machine if it is None, and serve until a signal.

    `list_machines` returns the machines whose due and scheduled runs the server executes.
    `on_ready` receives the server's URL, and its token if that was generated. `public_paths` need no token.
    """
    host = arguments.host or _DEFAULT_HOST
    configured_token = _get_configured_token()
    token = configured_token or secrets.token_urlsafe(24)
    hostnames = [re.sub(r"^([^:]*):\d+$", r"\1", name.lower()) for name in (host, *arguments.allow_host)]
    server = HttpServer(create_application(routes, AccessPolicy(token, hostnames), public_paths), supervisor)
    machine_files = {str(served.program.machine.path) for served in catalog.values()} if catalog else None

    async def start_server() -> None:
        await print_preflight_warnings(catalog or {})
        await supervisor.recover_runs(machine_files)
        address, port = listening_socket.getsockname()[:2]
        if not re.fullmatch(r"127\..*|::1", address):
            print_message(
                "warning: other hosts can reach this server, and it has no TLS; use a reverse proxy", "magenta"
            )
        url_host = f"[{address}]" if ":" in address else address
        on_ready(f"http://{url_host}:{port}", None if configured_token else token)
        polling = asyncio.create_task(RunScheduler(supervisor, list_machines).poll_forever())
        try:
            await server.serve([listening_socket])
        finally:
            polling.cancel()

    raise_open_file_limit()
    with create_listening_socket(host, arguments.port) as listening_socket:
        asyncio.run(start_server())


def _get_configured_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError(f"{TOKEN_VARIABLE} is sent in an HTTP header, so it must be ASCII with no spaces")
    return token


class _TerminalLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(self.format(record), "magenta" if record.levelno > logging.INFO else "dim")
