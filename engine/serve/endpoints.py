"""The endpoints of the HTTP API."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import suppress
from http import HTTPStatus
from itertools import islice
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.execution.stored_run import StoredRun
from engine.language.diagnostics import suggest_name
from engine.language.errors import UsageError
from engine.language.values import Json, format_preview
from engine.ledger.status import get_current_usage
from engine.ledger.store import RunMetadata
from engine.ledger.waits import is_run_due
from engine.runtime.events import RunFinished
from engine.serve import openapi
from engine.serve.catalog import ServedMachine
from engine.serve.event_broadcaster import EventBatch
from engine.serve.event_replay import replay_events
from engine.serve.http import (
    convert_request_data,
    create_event_stream,
    create_json_response,
    parse_query,
    read_json_body,
)
from engine.serve.schemas import ClientKey, ListRunsQuery, ReplyBody, StartRunQuery, WaitQuery
from engine.serve.supervisor import RunSupervisor


class HttpApi:
    """The routes of `engine serve`. Clients see only runs of the machines in `catalog`, or every run if it is None."""

    def __init__(self, catalog: Mapping[str, ServedMachine] | None, supervisor: RunSupervisor) -> None:
        self._catalog = catalog or {}
        self._supervisor = supervisor
        self._visible_machines = None if catalog is None else {served.machine.name for served in catalog.values()}

    def get_routes(self) -> list[Route]:
        """Return every route of the API."""
        return [
            Route("/openapi.json", self._get_openapi_document),
            Route("/machines", self._list_machines),
            Route("/machines/{name}/runs", self._start_run, methods=["POST"]),
            *self.get_run_routes(),
        ]

    def get_run_routes(self) -> list[Route]:
        """Return the routes that need no catalog, which the web UI serves too."""
        return [
            Route("/health", self._get_health),
            Route("/runs", self._list_runs),
            Route("/runs/{run_id}", self._get_run),
            Route("/runs/{run_id}/events", self._stream_events),
            Route("/runs/{run_id}/requests/{request_id}", self._submit_reply, methods=["POST"]),
            Route("/runs/{run_id}/signals/{name}", self._send_signal, methods=["POST"]),
            Route("/runs/{run_id}/resume", self._resume_run, methods=["POST"]),
            Route("/runs/{run_id}/cancel", self._cancel_run, methods=["POST"]),
        ]

    def get_run_id(self, request: Request) -> str:
        """Return the `run_id` path parameter. Raises HTTP 404 unless it names a visible run."""
        run_id: str = request.path_params["run_id"]
        metadata = self._supervisor.store.get_run(run_id)
        if not (metadata and self._is_visible(metadata.machine)):
            raise HTTPException(HTTPStatus.NOT_FOUND, f"there is no run {format_preview(run_id)}")
        return run_id

    def load_run(self, request: Request) -> StoredRun:
        """Return the run that the `run_id` path parameter names. Raises HTTP 404 unless it is visible."""
        return self._supervisor.load_run(self.get_run_id(request))

    async def _get_health(self, _: Request) -> Response:
        return create_json_response({"status": "ok"})

    async def _get_openapi_document(self, _: Request) -> Response:
        return create_json_response(openapi.build_document(self._catalog.values()))

    async def _list_machines(self, _: Request) -> Response:
        return create_json_response([served.get_description() for served in self._catalog.values()])

    async def _start_run(self, request: Request) -> Response:
        name = request.path_params["name"]
        if not (served := self._catalog.get(name)):
            detail = f"there is no machine {format_preview(name)}: {suggest_name(name, self._catalog, 'machines')}"
            raise HTTPException(HTTPStatus.NOT_FOUND, detail)
        query = parse_query(request, StartRunQuery)
        idempotency_key = _get_idempotency_key(request)
        inputs = convert_request_data(await read_json_body(request), dict[str, Json], "inputs")
        run_id = await self._supervisor.start_run(served, inputs, query.session, idempotency_key)
        return await self._create_run_response(run_id, query.wait)

    async def _list_runs(self, request: Request) -> Response:
        supervisor = self._supervisor
        runs = self.select_runs(parse_query(request, ListRunsQuery))
        return create_json_response(
            [supervisor.summarize_run(metadata, get_current_usage(supervisor.store, metadata)) for metadata in runs]
        )

    async def _get_run(self, request: Request) -> Response:
        run_id = self.get_run_id(request)
        if parse_query(request, WaitQuery).wait:
            await self._supervisor.wait_until_stopped(run_id)
        return create_json_response(await self._supervisor.describe_run(self.load_run(request)))

    async def _submit_reply(self, request: Request) -> Response:
        query = parse_query(request, WaitQuery)
        body = convert_request_data(await read_json_body(request), ReplyBody, "reply")
        run = self.load_run(request)
        await self._supervisor.submit_replies(run, [body.to_reply(request.path_params["request_id"])])
        return await self._create_run_response(run.run_id, query.wait)

    async def _send_signal(self, request: Request) -> Response:
        query = parse_query(request, WaitQuery)
        signal_id = _get_idempotency_key(request)
        payload = await read_json_body(request)
        run = self.load_run(request)
        await self._supervisor.send_signal(run, request.path_params["name"], payload, signal_id)
        return await self._create_run_response(run.run_id, query.wait)

    async def _resume_run(self, request: Request) -> Response:
        query = parse_query(request, WaitQuery)
        run = self.load_run(request)
        await self._supervisor.resume_run(run)
        return await self._create_run_response(run.run_id, query.wait)

    async def _cancel_run(self, request: Request) -> Response:
        run = self.load_run(request)
        await self._supervisor.cancel_run(run)
        return await self._create_run_response(run.run_id, wait=False)

    async def _stream_events(self, request: Request) -> Response:
        last_event_id = request.headers.get("last-event-id", "")
        return create_event_stream(self._iter_event_batches(self.get_run_id(request), last_event_id))

    def select_runs(self, query: ListRunsQuery) -> list[RunMetadata]:
        """Return the visible runs that match `query`, newest first."""
        supervisor = self._supervisor
        machines: Collection[str] | None = self._visible_machines
        if query.machine is not None:
            machines = [query.machine] if self._is_visible(query.machine) else []
        if not query.status:
            return supervisor.store.list_runs(None, machines, query.limit, query.offset)
        # The store does not know which runs are about to resume here, so its result is filtered again.
        end_index = query.offset + query.limit
        candidates = supervisor.store.list_runs(query.status, machines, end_index + len(supervisor.active_runs))
        matches = (metadata for metadata in candidates if supervisor.get_status(metadata) == query.status)
        return list(islice(matches, query.offset, end_index))

    async def _create_run_response(self, run_id: str, wait: bool) -> Response:
        if wait:
            await self._supervisor.wait_until_stopped(run_id)
        run = await self._supervisor.describe_run(self._supervisor.load_run(run_id))
        is_due = run.status == "paused" and is_run_due(self._supervisor.store, run_id)
        status = HTTPStatus.ACCEPTED if is_due or run.status in ("running", "interrupted") else HTTPStatus.OK
        return create_json_response(run, status, {"Location": f"/runs/{quote(run_id)}"})

    async def _iter_event_batches(self, run_id: str, last_event_id: str) -> AsyncIterator[EventBatch]:
        supervisor = self._supervisor
        with suppress(UsageError):  # the run has been deleted, which ends the stream
            while True:
                if active_run := supervisor.active_runs.get(run_id):
                    batches = active_run.broadcaster.subscribe(last_event_id)
                else:
                    await supervisor.wait_until_stopped(run_id)
                    batches = replay_events(lambda: supervisor.load_run(run_id))
                async for batch in batches:
                    yield batch
                if run_id not in supervisor.active_runs:  # otherwise it has already been resumed
                    break
            run = await supervisor.describe_run(supervisor.load_run(run_id))
            yield [(None, RunFinished(run_id, run.status, run.output, run.error, run.usage, run.seconds, run.requests))]

    def _is_visible(self, machine_name: str) -> bool:
        return self._visible_machines is None or machine_name in self._visible_machines


def _get_idempotency_key(request: Request) -> str | None:
    key = request.headers.get("idempotency-key")
    return None if key is None else convert_request_data(key, ClientKey, "Idempotency-Key")
