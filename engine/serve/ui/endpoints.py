"""The page's static files, and the endpoints that it uses in addition to the HTTP API's run routes."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.execution.stored_run import StoredRun
from engine.language.diagnostics import Diagnostic
from engine.language.sources import shorten_path
from engine.language.validation import Schema
from engine.language.values import Json, format_preview, to_text
from engine.models.curl import build_recorded_command
from engine.runtime import pauses
from engine.runtime.events import ModelAnswered, ReasoningDelta, StepFinished, TextDelta
from engine.runtime.program import LinkedProgram
from engine.serve.active_run import ActiveRun
from engine.serve.endpoints import HttpApi
from engine.serve.event_broadcaster import EventBatch
from engine.serve.event_replay import run_coroutine_in_thread
from engine.serve.http import (
    convert_request_data,
    create_conflict_error,
    create_event_stream,
    create_json_response,
    parse_query,
    read_json_body,
    usage_error_as,
)
from engine.serve.supervisor import RunSupervisor
from engine.serve.ui.detail_view import format_values
from engine.serve.ui.evaluation_endpoints import EvaluationApi
from engine.serve.ui.forms import FormField, build_form, parse_form
from engine.serve.ui.machine_index import MachineEntry, MachineIndex
from engine.serve.ui.run_lists import RunListApi
from engine.serve.ui.run_view import RowFilter, RunView, build_displayable_diagram
from engine.serve.ui.write_preview import build_write_preview
from engine.tools.thread_pool import run_in_thread

_MEDIA_TYPES = frozendict({".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"})
_MAX_CACHED_VIEWS = 4
_MAX_SHOWN_REQUESTS = 20
_ANY_RESULT_SCHEMA = {"properties": {"result": {}}, "required": ["result"]}
_ANY_PAYLOAD_SCHEMA: Schema = {"properties": {"payload": {}}}


class TimelineQuery(Struct, frozen=True):
    """The query string of a request for timeline rows."""

    offset: Annotated[int, Meta(ge=0)] = 0
    filter: RowFilter = "all"
    node: str | None = None


class FormSubmission(Struct, frozen=True):
    """The body of a request that starts a run, replies to a pending request or sends a signal."""

    fields: dict[str, str] = {}
    verdict: Literal["approve", "deny", "answer"] = "answer"


class ForkBody(Struct, frozen=True):
    """The body of a request that forks a run at the step with `address`."""

    address: str
    edited: bool = False  # whether to execute the machine's current file instead of the run's snapshot


def build_static_routes() -> list[Route]:
    """Return a route for each file of the page."""
    directory = files("engine.serve.ui") / "page"
    files_by_url = {
        f"/page/{file.name}": file for file in directory.iterdir() if Path(file.name).suffix in _MEDIA_TYPES
    }
    files_by_url |= {"/": directory / "index.html", "/page/vendor/dagre.js": directory / "vendor" / "dagre.js"}
    return [Route(url, partial(_serve_file, file)) for url, file in files_by_url.items()]


class UiApi:
    """The endpoints under `/ui`. `format_as_test` converts a run to the YAML of a `verifies` case."""

    def __init__(
        self, machine_index: MachineIndex, supervisor: RunSupervisor, format_as_test: Callable[[StoredRun], str]
    ) -> None:
        self._machine_index = machine_index
        self._supervisor = supervisor
        self._format_as_test = format_as_test
        self._http_api = HttpApi(None, supervisor)
        # By run id, oldest first, each with the run's version. Replaying a long run is slow.
        self._cached_views: dict[str, tuple[str, asyncio.Future[RunView]]] = {}

    def build_routes(self) -> list[Route]:
        """Return these endpoints' routes and the HTTP API's run routes."""
        return [
            *self._http_api.get_run_routes(),
            *RunListApi(self._supervisor, self._http_api).build_routes(),
            *EvaluationApi(self._supervisor.store.data_directory).build_routes(),
            Route("/ui/machines", self._list_machines),
            Route("/ui/machine", self._get_machine),
            Route("/ui/machine/runs", self._start_run, methods=["POST"]),
            Route("/ui/machine-names", self._list_machine_names),
            Route("/ui/runs/{run_id}", self._get_run),
            Route("/ui/runs/{run_id}/version", self._get_version),
            Route("/ui/runs/{run_id}/deltas", self._stream_deltas),
            Route("/ui/runs/{run_id}/rows", self._list_rows),
            Route("/ui/runs/{run_id}/cards", self._list_cards),
            Route("/ui/runs/{run_id}/inputs", self._get_form_values),
            Route("/ui/runs/{run_id}/resume-edited", self._resume_edited, methods=["POST"]),
            Route("/ui/runs/{run_id}/forks", self._fork_run, methods=["POST"]),
            Route("/ui/runs/{run_id}/test", self._get_test_case),
            Route("/ui/runs/{run_id}/curl/{seq:int}", self._get_curl_command),
            Route("/ui/runs/{run_id}/requests/{request_id}", self._submit_reply, methods=["POST"]),
            Route("/ui/runs/{run_id}/signals/{request_id}", self._send_signal, methods=["POST"]),
        ]

    # Machines

    async def _list_machines(self, _: Request) -> Response:
        return create_json_response(list(map(_describe_machine, self._machine_index.list_entries())))

    async def _get_machine(self, request: Request) -> Response:
        entry = self._get_entry(request.query_params.get("file", ""))
        body = _describe_machine(entry)
        if machine := entry.served_machine:
            body["diagram"] = build_displayable_diagram(machine.program.machine)
            body["form"] = build_form(machine.input_schema)
            body["preflight_error"] = await self._supervisor.get_preflight_error(machine)
        return create_json_response(body)

    async def _start_run(self, request: Request) -> Response:
        submission = await _read_submission(request)
        if not (machine := self._get_entry(request.query_params.get("file", "")).served_machine):
            raise create_conflict_error("the machine now has errors")
        inputs = parse_form(machine.input_schema, submission.fields)
        return create_json_response({"run_id": await self._supervisor.start_run(machine, inputs, None, None)})

    def _get_entry(self, file: str) -> MachineEntry:
        if not (entry := self._machine_index.find_entry(file)):
            raise HTTPException(HTTPStatus.NOT_FOUND, f"file={file!r} is not among the machines of this `engine ui`")
        return entry

    # Runs

    async def _list_machine_names(self, _: Request) -> Response:
        return create_json_response(self._supervisor.store.list_machine_names())

    async def _get_version(self, request: Request) -> Response:
        return create_json_response(self._compute_version(self._http_api.get_run_id(request)))

    async def _get_run(self, request: Request) -> Response:
        version = self._compute_version(self._http_api.get_run_id(request))
        view = await self._load_view(request)
        run = await self._supervisor.describe_run(view.run)
        page_fields = {
            "version": version,
            # The time of a running run advances without new records, so that of the cached view is stale.
            "seconds": self._supervisor.store.find_run(run.run_id).seconds,
            "incomplete_totals": view.incomplete_totals,
            "file": view.run.config.file,
            "is_local": run.run_id in self._supervisor.active_runs,
            "inputs": format_values(run.inputs),
            "output": format_values(run.output),
            "error": run.error and run.error | {"output": None},
            "requests": await run_in_thread(self._describe_requests, view, run.requests[:_MAX_SHOWN_REQUESTS]),
            "abandoned_calls": view.list_abandoned_calls(),
            "omitted_request_count": max(0, len(run.requests) - _MAX_SHOWN_REQUESTS),
            "diagram": view.run.redact_value(view.diagram),
            "path": view.path,
            "load_error": view.load_error,
        }
        return create_json_response(asdict(run) | page_fields)

    def _describe_requests(self, view: RunView, requests: Sequence[pauses.Request]) -> list[Json]:
        directories = Path(view.run.config.workspace), self._supervisor.store.data_directory

        def build_preview(request: pauses.Request) -> Json:
            if request.kind != "approval" or not view.is_file_write(request.address):
                return None
            return build_write_preview(request.arguments, *directories, view.run.redact_value)

        return [_describe_request(request) | {"write_preview": build_preview(request)} for request in requests]

    async def _stream_deltas(self, request: Request) -> Response:
        active_run = self._supervisor.active_runs.get(self._http_api.get_run_id(request))
        return create_event_stream(_iter_delta_batches(active_run))

    async def _list_rows(self, request: Request) -> Response:
        query = parse_query(request, TimelineQuery)
        view = await self._load_view(request)
        return create_json_response(view.get_page(query.offset, query.filter, query.node))

    async def _list_cards(self, request: Request) -> Response:
        view = await self._load_view(request)
        row_key = request.query_params.get("key", "")
        return create_json_response(await run_coroutine_in_thread(lambda: view.load_cards(row_key)))

    async def _get_form_values(self, request: Request) -> Response:
        inputs = self._http_api.load_run(request).inputs
        return create_json_response({name: to_text(value) for name, value in inputs.items()})

    async def _resume_edited(self, request: Request) -> Response:
        run = self._http_api.load_run(request)
        await self._supervisor.resume_run(run, edited=self._load_current_program(run))
        return create_json_response(None)

    async def _fork_run(self, request: Request) -> Response:
        body = convert_request_data(await read_json_body(request), ForkBody, "body")
        run = self._http_api.load_run(request)
        edited = self._load_current_program(run) if body.edited else None
        with usage_error_as(HTTPStatus.CONFLICT):
            return create_json_response({"run_id": await self._supervisor.fork_run(run, body.address, edited)})

    def _load_current_program(self, run: StoredRun) -> LinkedProgram:
        entry = self._get_entry(os.path.realpath(run.config.file))
        if not entry.served_machine:
            raise create_conflict_error(f"{shorten_path(entry.file)} has errors; open the machine to see them")
        return entry.served_machine.machine.linked_program

    async def _get_test_case(self, request: Request) -> Response:
        with usage_error_as(HTTPStatus.CONFLICT):
            return create_json_response(await run_in_thread(self._format_as_test, self._http_api.load_run(request)))

    async def _get_curl_command(self, request: Request) -> Response:
        view = await self._load_view(request)
        effect = await run_coroutine_in_thread(lambda: view.load_effect(request.path_params["seq"]))
        if not (effect and effect.model_request):
            raise create_conflict_error(f"record {request.path_params['seq']} is not a model call")
        if not effect.last_attempt:
            # The URL can come from the machine's `.env` file, which must be the one that this process loaded.
            self._supervisor.validate_machine_file(Path(view.run.config.file))
        if not (command := build_recorded_command(effect.model_request, effect.last_attempt)):
            raise create_conflict_error("this model has no HTTP API")
        return create_json_response(command)

    async def _submit_reply(self, request: Request) -> Response:
        submission = await _read_submission(request)
        request_id = request.path_params["request_id"]
        run = self._http_api.load_run(request)
        pending_requests = await self._supervisor.get_unanswered_requests(run)
        schema = next((_get_form_schema(pending) for pending in pending_requests if pending.id == request_id), None)
        value = parse_form(schema, submission.fields) if schema else submission.fields.get("result")
        value = value if submission.verdict == "answer" else value or None  # an approval's fields are its edits
        await self._supervisor.submit_replies(run, [pauses.Reply(submission.verdict, value, request_id)])
        return create_json_response(None)

    async def _send_signal(self, request: Request) -> Response:
        submission = await _read_submission(request)
        request_id = request.path_params["request_id"]
        run = self._http_api.load_run(request)
        pending_requests = await self._supervisor.get_unanswered_requests(run)
        pending = next((pending for pending in pending_requests if pending.id == request_id), None)
        if not (pending and pending.signal):
            raise create_conflict_error(f"request {format_preview(request_id)} is not a pending wait for a signal")
        schema = _get_form_schema(pending)
        values = parse_form(schema or _ANY_PAYLOAD_SCHEMA, submission.fields)
        payload = values if schema else values.get("payload")
        # The id makes a repeated submission a no-op, which would otherwise be buffered for a later step.
        await self._supervisor.send_signal(run, pending.signal, payload, f"ui-request-{request_id}")
        return create_json_response(None)

    def _compute_version(self, run_id: str) -> str:
        """Return a string that changes whenever the page must refresh, even if another process executes the run."""
        store = self._supervisor.store
        active_run = self._supervisor.active_runs.get(run_id)
        last_record = store.read_last_record(run_id)
        chain_hash = last_record and last_record.chain_hash.hex()
        reply_count = active_run and len(active_run.recovery_record.replies)
        return f"{chain_hash} {store.find_run(run_id).status} {reply_count}"

    def _load_view(self, request: Request) -> Awaitable[RunView]:
        run_id = self._http_api.get_run_id(request)
        version = self._compute_version(run_id)
        if run_id not in self._cached_views or self._cached_views[run_id][0] != version:
            self._cached_views.pop(run_id, None)
            view = run_coroutine_in_thread(lambda: RunView.from_replay(self._supervisor.load_run(run_id)))
            self._cached_views[run_id] = version, view
            if len(self._cached_views) > _MAX_CACHED_VIEWS:
                del self._cached_views[next(iter(self._cached_views))]
        return asyncio.shield(self._cached_views[run_id][1])


async def _serve_file(file: Traversable, _: Request) -> Response:
    return Response(file.read_bytes(), media_type=_MEDIA_TYPES[Path(file.name).suffix])


async def _read_submission(request: Request) -> FormSubmission:
    return convert_request_data(await read_json_body(request), FormSubmission, "form")


async def _iter_delta_batches(active_run: ActiveRun | None) -> AsyncIterator[EventBatch]:
    """Yield text deltas, and an empty `StepFinished` when a response or step ends. Outputs can be too large to send."""
    if not active_run:
        return
    async for batch in active_run.broadcaster.subscribe():
        yield [
            (event_id, event if isinstance(event, TextDelta | ReasoningDelta) else StepFinished(address=event.address))
            for event_id, event in batch
            if isinstance(event, TextDelta | ReasoningDelta | ModelAnswered | StepFinished)
        ]


def _describe_machine(entry: MachineEntry) -> dict[str, Json]:
    return {
        "file": str(entry.file),
        "display_path": shorten_path(entry.file),
        "name": entry.name,
        "description": entry.description,
        "diagnostics": list(map(_describe_diagnostic, entry.diagnostics)),
    }


def _describe_diagnostic(diagnostic: Diagnostic) -> Json:
    position = diagnostic.position
    return asdict(diagnostic) | {"position": f"{shorten_path(position.file)}:{position.line}:{position.column}"}


def _describe_request(request: pauses.Request) -> Json:
    """Arguments are never truncated, because they are what the user approves."""
    arguments = {name: value for name, value in (request.arguments or {}).items() if value is not None}
    return asdict(request) | {
        "arguments": format_values(arguments, max_length=None) if arguments else [],
        "form": _build_reply_form(request),
    }


def _build_reply_form(request: pauses.Request) -> list[FormField]:
    if request.kind == "timer":
        return []
    if request.kind != "approval":
        fallback_schema = _ANY_PAYLOAD_SCHEMA if request.kind == "signal" else _ANY_RESULT_SCHEMA
        return build_form(_get_form_schema(request) or fallback_schema)
    # An empty field keeps the argument, so the current value is shown as its default.
    fields = build_form(request.returns or {})
    return [replace(field, default=to_text(request.arguments.get(field.name))) for field in fields]


def _get_form_schema(request: pauses.Request) -> Schema | None:
    """Return the schema of the expected answer if it declares any fields."""
    return request.returns if request.returns and request.returns.get("properties") else None
