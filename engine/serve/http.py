"""Parsing HTTP requests, and creating responses and HTTP errors."""

import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus

import msgspec
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from engine.language import limits
from engine.language.errors import UsageError
from engine.language.values import Json, is_too_deep
from engine.ledger.records import encode_json
from engine.runtime.event_patches import EventPatcher
from engine.runtime.events import Event
from engine.serve.event_broadcaster import EventBatch
from engine.serve.executor import DRAIN_TIMEOUT_SECONDS

MAX_BODY_BYTES = 16 * limits.MIB
_SEND_TIMEOUT_SECONDS = 60  # a subscriber that reads nothing for this long is disconnected
_STREAM_GRACE_SECONDS = DRAIN_TIMEOUT_SECONDS + 1  # so that a shutdown does not truncate an answer
_CHUNK_BYTES = 64 * limits.KIB  # of events that are sent in one write
_UTF8_BOM = b"\xef\xbb\xbf"
_UNICODE_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # SSE does not split lines at these, but some clients do


def parse_query[T](request: Request, query_type: type[T]) -> T:
    """Return the request's query parameters as a `query_type`. Raises HTTP 422 if they are invalid."""
    return convert_request_data(dict(request.query_params), query_type, "query", strict=False)


async def read_json_body(request: Request) -> Json:
    """Parse the body as JSON regardless of Content-Type, so that a plain `curl -d` works. An empty body is `{}`.

    Raises HTTP 400 for invalid JSON, and 413 for a body over `MAX_BODY_BYTES`.
    """
    content = await _read_body(request)
    try:
        value = msgspec.json.decode(content.removeprefix(_UTF8_BOM) or b"{}")
        if not is_too_deep(value):
            return value
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"the body is not JSON in UTF-8: {error}") from None
    except RecursionError:
        pass
    raise HTTPException(HTTPStatus.BAD_REQUEST, f"the body is nested more than {limits.NESTING_DEPTH} levels deep")


def convert_request_data[T](value: Json, target_type: type[T], subject: str, strict: bool = True) -> T:
    """Return `value` as a `target_type`. Raises HTTP 422, with a message that names `subject`, if it is invalid."""
    try:
        return msgspec.convert(value, target_type, strict=strict)
    except msgspec.ValidationError as error:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, f"invalid {subject}: {error}") from None


def create_json_response(
    value: object, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None
) -> Response:
    """Return a response whose body is `value` as JSON."""
    return Response(encode_json(value), status, headers, "application/json")


def create_event_stream(batches: AsyncIterator[EventBatch]) -> Response:
    """Return a response that streams `batches` as Server-Sent Events."""
    return EventSourceResponse(_encode_chunks(batches), sep="\n", send_timeout=_SEND_TIMEOUT_SECONDS)


def create_data_stream(batches: AsyncIterator[list[bytes]]) -> Response:
    """Return a response that streams each single-line payload of `batches` as an unnamed Server-Sent Event."""
    chunks = (b"".join(map(_encode_data_event, batch)) async for batch in batches if batch)
    return EventSourceResponse(
        chunks, sep="\n", send_timeout=_SEND_TIMEOUT_SECONDS, shutdown_grace_period=_STREAM_GRACE_SECONDS
    )


def create_conflict_error(detail: str) -> HTTPException:
    """Return an HTTP 409 error."""
    return HTTPException(HTTPStatus.CONFLICT, detail)


@contextmanager
def usage_error_as(status: HTTPStatus) -> Iterator[None]:
    """Convert a `UsageError` to an HTTP error with `status`, which tells the client whether a retry can succeed."""
    try:
        yield
    except UsageError as error:
        raise HTTPException(status, error.message) from None


async def _read_body(request: Request) -> bytearray:
    detail = f"the body exceeds the limit of {MAX_BODY_BYTES // limits.MIB} MiB"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)
    return content


async def _encode_chunks(batches: AsyncIterator[EventBatch]) -> AsyncIterator[bytes]:
    patcher = EventPatcher()  # one per connection, so that a patch never refers to an event that the client missed
    async for batch in batches:
        chunk = bytearray()
        for event_id, event in batch:
            chunk += _encode_event(event_id, event, patcher)
            if len(chunk) > _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        if chunk:
            yield bytes(chunk)


def _encode_event(event_id: str | None, event: Event, patcher: EventPatcher) -> bytes:
    data = _escape_line_breaks(encode_json(patcher.compress_event(event)))
    return ServerSentEvent(data, event=str(event.__struct_config__.tag), id=event_id, sep="\n").encode()


def _encode_data_event(payload: bytes) -> bytes:
    return ServerSentEvent(_escape_line_breaks(payload), sep="\n").encode()


def _escape_line_breaks(json_text: bytes) -> str:
    return _UNICODE_LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", json_text.decode())
