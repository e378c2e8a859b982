"""Error responses, in the format of the protocol that a request's path belongs to."""

import re
from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import Scope

from engine.language.values import Json
from engine.serve.http import create_json_response
from engine.serve.schemas import ErrorBody

_AG_UI_PATH = re.compile(r"/machines/[^/]+/ag-ui")
_OPENAI_MODEL_PATH = re.compile(r"/v1/(chat/completions|models/.+)")
_OPENAI_ERROR_CODES: Mapping[int, str] = frozendict(
    {HTTPStatus.UNAUTHORIZED: "invalid_api_key", HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_exceeded"}
)


def create_error_response(
    scope: Scope, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Return the error response to the request `scope`."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    body: object = ErrorBody(message)
    if _AG_UI_PATH.fullmatch(path):
        body = {"type": "RUN_ERROR", "message": message, "code": format_error_code(status)}
    elif path.startswith("/v1/"):
        if status == HTTPStatus.UNPROCESSABLE_ENTITY:
            status = HTTPStatus.BAD_REQUEST
        is_unknown_model = status == HTTPStatus.NOT_FOUND and _OPENAI_MODEL_PATH.fullmatch(path)
        code = "model_not_found" if is_unknown_model else _OPENAI_ERROR_CODES.get(status)
        body = build_openai_error(status, message, code)
    return create_json_response(body, status, headers)


def build_openai_error(status: int, message: str, code: str | None) -> Json:
    """Return the body of an error of the OpenAI API."""
    error_type = "invalid_request_error" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
    return {"error": {"message": message, "type": error_type, "param": None, "code": code}}


def format_error_code(status: int) -> str:
    """Return the AG-UI error code for an HTTP status, such as `not_found`."""
    return HTTPStatus(status).name.lower()
