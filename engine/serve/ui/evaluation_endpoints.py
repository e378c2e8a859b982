"""The endpoints that serve the reports that `engine eval` stores."""

from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.evaluation.report import VariantResult, get_report_path, list_report_paths, read_report, read_report_summary
from engine.language.errors import UsageError
from engine.language.values import Json, format_preview
from engine.serve.http import create_json_response, parse_query, usage_error_as
from engine.serve.ui.evaluation_view import Direction, build_changes_page, describe_report

_LIST_PAGE_SIZE = 50
_MAX_CACHED_REPORTS = 2  # the two sides of a comparison

type Index = Annotated[int, Meta(ge=0, le=2**31)]


class ListQuery(Struct, frozen=True):
    """The query string of a request for the list of evaluations."""

    offset: Index = 0


class ChangesQuery(Struct, frozen=True):
    """The query string of a request for changed rows. `variant` and `reference` are indexes of variants."""

    score: str
    variant: Index = 0
    reference: Index = 0
    reference_id: str | None = None  # the evaluation that has `reference`; by default, the one in the path
    direction: Direction = "all"
    offset: Index = 0


class EvaluationApi:
    """Serves the evaluations in `data_directory`. The handlers are synchronous, so Starlette runs them in threads."""

    def __init__(self, data_directory: Path) -> None:
        self._data_directory = data_directory
        # The modification time is part of the key, because a resumed evaluation replaces its report.
        self._read_cached_report = lru_cache(_MAX_CACHED_REPORTS)(lambda path, _modified_ns: read_report(path))

    def build_routes(self) -> list[Route]:
        """Return these endpoints' routes."""
        return [
            Route("/ui/evaluations", self._list_evaluations),
            Route("/ui/evaluations/{report_id}", self._get_evaluation),
            Route("/ui/evaluations/{report_id}/changes", self._list_changes),
        ]

    def _list_evaluations(self, request: Request) -> Response:
        offset = parse_query(request, ListQuery).offset
        end_index = offset + _LIST_PAGE_SIZE
        paths = list_report_paths(self._data_directory)
        entries = list(map(_describe_entry, paths[offset:end_index]))
        return create_json_response({"entries": entries, "next_offset": end_index if paths[end_index:] else None})

    def _get_evaluation(self, request: Request) -> Response:
        path = self._find_report_path(request.path_params["report_id"])
        with usage_error_as(HTTPStatus.CONFLICT):
            return create_json_response(describe_report(read_report_summary(path)))

    def _list_changes(self, request: Request) -> Response:
        query = parse_query(request, ChangesQuery)
        report_id = request.path_params["report_id"]
        variant = self._load_variant(report_id, query.variant, query.score)
        reference = self._load_variant(query.reference_id or report_id, query.reference, query.score)
        return create_json_response(build_changes_page(reference, variant, query.score, query.direction, query.offset))

    def _find_report_path(self, report_id: str) -> Path:
        with usage_error_as(HTTPStatus.NOT_FOUND):
            path = get_report_path(self._data_directory, report_id)
        if not path.is_file():
            raise HTTPException(HTTPStatus.NOT_FOUND, f"the store has no evaluation {format_preview(report_id)}")
        return path

    def _load_variant(self, report_id: str, index: int, score_name: str) -> VariantResult:
        path = self._find_report_path(report_id)
        with usage_error_as(HTTPStatus.CONFLICT):
            variants = self._read_cached_report(path, path.stat().st_mtime_ns).variants
        if index >= len(variants):
            detail = f"variant index {index} is out of range: {report_id} has {len(variants)} variants"
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, detail)
        if score_name not in variants[index].scores:
            detail = f"variant {index} of {report_id} has no score {format_preview(score_name)}"
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, detail)
        return variants[index]


def _describe_entry(path: Path) -> Json:
    try:
        return describe_report(read_report_summary(path))
    except UsageError as error:  # one unreadable report must not hide the others
        return {"id": path.stem, "error": error.message}
