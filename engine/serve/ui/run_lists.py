"""The endpoints of the page's two lists: the runs, and the inbox of pending requests."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.language.errors import UsageError
from engine.language.values import Json
from engine.ledger.status import get_current_usage
from engine.ledger.store import RunMetadata
from engine.runtime import pauses
from engine.serve.endpoints import HttpApi
from engine.serve.http import create_json_response, parse_query
from engine.serve.schemas import ListRunsQuery
from engine.serve.supervisor import RunSupervisor
from engine.serve.ui.run_view import format_summary

_INBOX_PAGE_SIZE = 50  # in runs, each of which is read from the store


class InboxQuery(Struct, frozen=True):
    """The query string of a request for the inbox."""

    offset: Annotated[int, Meta(ge=0, le=2**31)] = 0


class RunListApi:
    """Lists the runs of `supervisor`, with the filters of `http_api`."""

    def __init__(self, supervisor: RunSupervisor, http_api: HttpApi) -> None:
        self._supervisor = supervisor
        self._http_api = http_api
        self._inbox_cache: dict[tuple[str, bytes | None], list[Json]] = {}  # by run id and last chain hash

    def build_routes(self) -> list[Route]:
        """Return these endpoints' routes."""
        return [Route("/ui/runs", self._list_runs), Route("/ui/inbox", self._list_inbox)]

    async def _list_runs(self, request: Request) -> Response:
        runs = self._http_api.select_runs(parse_query(request, ListRunsQuery))
        return create_json_response(list(map(self._describe_run, runs)))

    def _describe_run(self, metadata: RunMetadata) -> Json:
        store = self._supervisor.store
        summary = self._supervisor.summarize_run(metadata, get_current_usage(store, metadata))
        inputs = error = None
        for record in store.read_records(metadata.run_id, limit=1):
            inputs = record.decode_inputs().value["inputs"]
        if summary.status == "failed" and (end := store.read_last_record(metadata.run_id)) and end.kind == "end":
            error = (end.decode_end().error or {}).get("message")
        return asdict(summary) | {
            "input_summary": format_summary(inputs or None),
            "error_summary": format_summary(error),
        }

    async def _list_inbox(self, request: Request) -> Response:
        offset = parse_query(request, InboxQuery).offset
        end_index = offset + _INBOX_PAGE_SIZE
        store = self._supervisor.store
        # A running run can have a branch that waits.
        runs = [run for status in ("running", "paused") for run in store.list_runs(status, None, end_index + 1)]
        cache = {}
        for metadata in runs[offset:end_index]:
            last_record = store.read_last_record(metadata.run_id)
            key = metadata.run_id, last_record.chain_hash if last_record else None
            cache[key] = self._inbox_cache[key] if key in self._inbox_cache else await self._load_entries(metadata)
        self._inbox_cache = cache
        entries = [entry for run_entries in cache.values() for entry in run_entries]
        return create_json_response({"entries": entries, "next_offset": end_index if runs[end_index:] else None})

    async def _load_entries(self, metadata: RunMetadata) -> list[Json]:
        try:
            requests = await self._supervisor.get_unanswered_requests(self._supervisor.load_run(metadata.run_id))
        except UsageError as error:  # one unreadable run must not hide the others
            return [{"run_id": metadata.run_id, "machine": metadata.machine, "kind": "error", "summary": error.message}]
        return [_describe_entry(metadata, request) for request in requests if request.kind != "timer"]


def _describe_entry(metadata: RunMetadata, request: pauses.Request) -> Json:
    summary = f"{request.tool} {format_summary(request.arguments)}" if request.tool else format_summary(request.prompt)
    return {
        "run_id": metadata.run_id,
        "machine": metadata.machine,
        "id": request.id,
        "kind": request.kind,
        "step": request.step,
        "summary": summary,
        "deadline": request.deadline,
    }
