"""The chat routes as an ASGI application, for mounting in Starlette or FastAPI."""

import asyncio
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, Unpack

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from engine.api import Machine, load
from engine.execution.options import RunOptions, is_stored, reject_unknown_options
from engine.language.errors import EngineError, UsageError
from engine.runtime.memory_store import get_session_owner
from engine.serve.catalog import build_catalog
from engine.serve.chat.errors import create_error_response
from engine.serve.chat.routes import create_chat_routes
from engine.serve.chat.service import ChatService
from engine.serve.chat.users import User
from engine.serve.executor import logger
from engine.serve.http import convert_request_data, create_json_response, parse_query, read_json_body
from engine.serve.scheduler import RunScheduler
from engine.serve.schemas import ReplyBody, WaitQuery
from engine.serve.server import create_router
from engine.serve.supervisor import RunSupervisor

type Hook[ArgumentT, ResultT] = Callable[[ArgumentT], ResultT | Awaitable[ResultT]]

_UNSUPPORTED_OPTIONS = ("session", "run_id", "person", "on_event")


class ChatApp[DepsT = Any]:
    """Serves `machines` over the OpenAI and AG-UI protocols, to the users that `authenticate` accepts.

    `authenticate` returns the request's `User`, or None for HTTP 401. `load_deps` returns the `deps` of a user id, for
    a run that continues without a request. `options` apply to every run, of which `concurrency` can be active.
    Raises `InvalidMachine` or `UsageError` for an invalid machine or option.
    """

    def __init__(
        self,
        *machines: Machine[DepsT] | str | os.PathLike[str],
        authenticate: Hook[Request, User[DepsT] | None],
        load_deps: Hook[str, DepsT] | None = None,
        concurrency: int = 1000,
        **options: Unpack[RunOptions[DepsT]],
    ) -> None:
        _validate_options(options)
        if concurrency < 1:
            raise UsageError(f"`concurrency` must be 1 or more, not {concurrency}")
        loaded_machines = [machine if isinstance(machine, Machine) else load(machine) for machine in machines]
        self._catalog = build_catalog(loaded_machines, options)
        self._authenticate = authenticate
        self._load_deps = load_deps
        self._supervisor = RunSupervisor("app", options, concurrency, lambda _: None, None, self._load_session_deps)
        self._service = ChatService(self._catalog, self._supervisor)
        for name in self._catalog.keys() - self._service.machines.keys():
            raise UsageError(f"the machine `{name}` has no string input for the user's message")
        self._router = create_router(
            [
                *create_chat_routes(self._service, self._resolve_user),
                Route("/runs/{run_id}", self._get_run),
                Route("/runs/{run_id}/requests/{request_id}", self._submit_reply, methods=["POST"]),
                Route("/runs/{run_id}/cancel", self._cancel_run, methods=["POST"]),
            ]
        )
        self._router.add_exception_handler(EngineError, _handle_server_error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Recover interrupted runs on entry, resume due runs while open, and drain active runs on exit."""
        await self._supervisor.recover_runs({str(served.program.machine.path) for served in self._catalog.values()})
        polling = asyncio.create_task(RunScheduler(self._supervisor, self._catalog.values).poll_forever())
        try:
            yield
        finally:
            polling.cancel()
            await self._supervisor.shut_down(is_forced=lambda: False)

    async def _resolve_user(self, request: Request) -> User:
        user = await _call_hook(self._authenticate, request)
        if user is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "the request is not authenticated")
        if not isinstance(user, User):
            raise TypeError(f"`authenticate` must return a `User` or None, not a {type(user).__name__}")
        # A cross-site form can carry the user's cookies, but this content type needs a CORS preflight.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json")
        return user

    async def _load_session_deps(self, session: str | None) -> object:
        user_id = get_session_owner(session)
        return await _call_hook(self._load_deps, user_id) if self._load_deps and user_id else None

    async def _get_run(self, request: Request) -> Response:
        user = await self._resolve_user(request)
        run = self._service.load_run(request.path_params["run_id"], user)
        return await self._create_run_response(user, run.run_id, parse_query(request, WaitQuery).wait)

    async def _submit_reply(self, request: Request) -> Response:
        user = await self._resolve_user(request)
        query = parse_query(request, WaitQuery)
        body = convert_request_data(await read_json_body(request), ReplyBody, "reply")
        run = self._service.load_run(request.path_params["run_id"], user)
        await self._service.submit_replies(run, user, [body.to_reply(request.path_params["request_id"])])
        return await self._create_run_response(user, run.run_id, query.wait)

    async def _cancel_run(self, request: Request) -> Response:
        user = await self._resolve_user(request)
        run = self._service.load_run(request.path_params["run_id"], user)
        await self._supervisor.cancel_run(run)
        return await self._create_run_response(user, run.run_id, wait=False)

    async def _create_run_response(self, user: User, run_id: str, wait: bool) -> Response:
        if wait:
            await self._supervisor.wait_until_stopped(run_id)
        return create_json_response(await self._service.describe_run(user, run_id))


def _validate_options(options: RunOptions) -> None:
    reject_unknown_options(options)
    for name in _UNSUPPORTED_OPTIONS:
        if name in options:
            raise TypeError(f"`ChatApp` does not accept the option `{name}`, which applies to a single run")
    if not is_stored(options):
        raise UsageError("`ChatApp` requires a store, so `store` cannot be None")


async def _call_hook[ArgumentT](hook: Hook[ArgumentT, object], argument: ArgumentT) -> object:
    """Await `hook`. A synchronous one runs in a thread, because it may query a database."""
    result = hook(argument) if inspect.iscoroutinefunction(hook) else await run_in_threadpool(hook, argument)
    return await result if inspect.isawaitable(result) else result


async def _handle_server_error(request: Request, error: Exception) -> Response:
    logger.error("cannot serve a chat request: %s", error)  # the message can name paths and variables
    return create_error_response(request.scope, HTTPStatus.SERVICE_UNAVAILABLE, "the server cannot execute the request")
