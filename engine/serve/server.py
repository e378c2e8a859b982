"""The ASGI application, its listening socket and the uvicorn server."""

import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from http import HTTPStatus
lazy import resource

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from engine.language.errors import EngineError, UsageError
from engine.serve.chat.errors import create_error_response
from engine.serve.middleware import AccessMiddleware, AccessPolicy
from engine.serve.supervisor import RunSupervisor

_OPEN_FILE_LIMIT = 10_240
# Longer than clients and proxies keep an idle connection, so that a request never races with the server closing it.
_KEEP_ALIVE_SECONDS = 120
_SHUTDOWN_GRACE_SECONDS = 3  # for open responses, after the runs have been interrupted


def create_application(routes: Sequence[Route], policy: AccessPolicy, public_paths: Collection[str] = ()) -> ASGIApp:
    """Return an application that serves `routes` under `policy`. `/health` and `public_paths` need no token."""
    return AccessMiddleware(create_router(routes), policy, {"/health", *public_paths})


def create_router(routes: Sequence[Route]) -> Starlette:
    """Return an application that serves `routes` with no access control, and converts their errors to responses."""
    handlers = dict.fromkeys((HTTPException, EngineError, ClientDisconnect), _handle_exception)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return app


def create_listening_socket(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Raises `UsageError` if it cannot be bound."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(f"cannot listen on {host}, port {port}: {reason}; choose another --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it creates
    return listener


def raise_open_file_limit() -> None:
    """Raise the soft limit, usually 1,024: each run can hold a connection to its client and one to its model."""
    with suppress(ImportError, ValueError, OSError):  # Windows has no `resource` module, and macOS may reject the value
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft_limit < _OPEN_FILE_LIMIT:
            new_limit = hard_limit if 0 <= hard_limit < _OPEN_FILE_LIMIT else _OPEN_FILE_LIMIT
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


class HttpServer(uvicorn.Server):
    """A uvicorn server that drains the runs of `supervisor` when it shuts down."""

    def __init__(self, app: ASGIApp, supervisor: RunSupervisor) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_level="error",
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
            )
        )
        self._supervisor = supervisor

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, so that clients that wait for a run receive its status.
        await self._supervisor.shut_down(is_forced=lambda: self.force_exit)
        await super().shutdown(sockets)


async def _handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_error_response(request.scope, error.status_code, error.detail, error.headers)
    return create_error_response(request.scope, HTTPStatus.SERVICE_UNAVAILABLE, str(error))
