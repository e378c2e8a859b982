"""The `http` tool."""

import asyncio
import codecs
import re
import socket

from msgspec import Struct
from msgspec.structs import replace
lazy import aiohttp
lazy from yarl import URL

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.expressions.conversions import parse_json
from engine.language.expressions.errors import EvaluationError
from engine.language.values import Json, format_preview, to_json, to_text
from engine.runtime.permissions import Permissions
from engine.runtime.tool import Arguments, OutcomeUnknownError, ToolContext, ToolMetadata, define_standard_tool

from .host_allowlist import validate_address, validate_host
from .output_limits import check_output_size, replace_surrogates

type _Url = URL  # defers the import of yarl, because a Struct evaluates its field annotations

_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_READ_ONLY_METHODS = ("GET", "HEAD")
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# These could route the request to a host outside the allowlist, or enable request smuggling.
_FRAMING_HEADERS = {"host", "content-length", "transfer-encoding"}
# Any other header may contain a credential.
_CROSS_ORIGIN_HEADERS = {"accept", "accept-encoding", "accept-language", "content-type", "range", "user-agent"}


class _HttpRequest(Struct, frozen=True):
    method: str
    url: _Url
    headers: dict[str, str]
    body: bytes | None


class _Delivery:
    """Tracks whether a server may have acted on a request, which makes a later failure an unknown outcome."""

    def __init__(self) -> None:
        self.may_have_changed_state = False

    def create_session(self, connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        """Return a session that reports its requests to this object."""
        trace_config = aiohttp.TraceConfig()
        trace_config.on_request_headers_sent.append(self._handle_headers_sent)
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
            trace_configs=[trace_config],
            middlewares=[self._prevent_resend],
        )

    async def _prevent_resend(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """After these two errors, aiohttp would send a PUT or DELETE request a second time."""
        try:
            return await send(request)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            if self.may_have_changed_state:
                raise aiohttp.ClientConnectionError(str(error)) from None
            raise

    async def _handle_headers_sent(
        self, session: aiohttp.ClientSession, context: object, parameters: aiohttp.TraceRequestHeadersSentParams
    ) -> None:
        if parameters.method not in _READ_ONLY_METHODS:
            self.may_have_changed_state = True

    def handle_redirect(self, next_request: _HttpRequest) -> None:
        """A redirect that keeps the method asks for the request to be sent elsewhere, so it was not executed."""
        if next_request.method not in _READ_ONLY_METHODS:
            self.may_have_changed_state = False


def _check_http_permission(context: ToolContext, arguments: Arguments) -> None:
    validate_host(context.permissions, _parse_url(arguments["url"]))


def _is_read_only(arguments: Arguments) -> bool:
    return _resolve_method(arguments.get("method"), arguments.get("json"), arguments.get("body")) in _READ_ONLY_METHODS


def _check_status(arguments: Arguments, output: Json) -> None:
    if output["status"] >= 400 and arguments["check"] is not False:
        detail = f": {format_preview(output['text'], 500)}" if output["text"] else ""
        message = f"`{_parse_url(arguments['url']).host}` answered with status {output['status']}{detail}"
        raise EngineError("tool", message, output=output)


@define_standard_tool(ToolMetadata("http", _check_http_permission, _check_status, idempotent=_is_read_only))
async def http(
    context: ToolContext,
    url: str,
    method: str | None,
    query: dict[str, Json] | None,
    headers: dict[str, Json] | None,
    json: Json,
    body: str | None,
    check: bool | None,
) -> Json:
    target = _parse_url(url)
    if query:
        # `query` overrides URL parameters, because the author may bind it while a model chooses `url`.
        target = target.without_query_params(*query).extend_query(_flatten_query(query))
    request = _HttpRequest(_resolve_method(method, json, body), target, _build_headers(headers or {}), None)
    request = _attach_body(request, json, body)
    delivery = _Delivery()
    try:
        async with asyncio.timeout(limits.HTTP_SECONDS):
            return await _follow_redirects(context.permissions, request, delivery)
    except TimeoutError:
        error = EngineError("tool", f"`{target.host}` did not answer within {limits.HTTP_SECONDS} seconds")
    except EngineError as request_error:
        error = request_error
    raise OutcomeUnknownError(error.message) if delivery.may_have_changed_state else error


def _parse_url(text: str, base: URL | None = None) -> URL:
    try:
        url = base.join(URL(text)) if base else URL(text)
    except ValueError as error:
        raise EngineError("tool", f"the URL is not valid: {error}") from None
    if url.scheme not in ("", "http", "https"):
        raise EngineError("permission", "only URLs that start with `https://` or `http://` are allowed")
    if not url.scheme or not url.raw_host:
        raise EngineError("tool", "the URL must start with `https://` or `http://` and a host")
    return url


def _resolve_method(method: str | None, json: Json, body: str | None) -> str:
    return (method or ("GET" if json is None and body is None else "POST")).upper()


def _flatten_query(query: dict[str, Json]) -> list[tuple[str, str]]:
    values_by_name = {name: value if isinstance(value, list) else [value] for name, value in query.items()}
    return [(name, to_text(value)) for name, values in values_by_name.items() for value in values if value is not None]


def _build_headers(raw_headers: dict[str, Json]) -> dict[str, str]:
    headers = {name: to_text(value) for name, value in raw_headers.items() if value is not None}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or _CONTROL_CHARACTER.search(value):
            raise EngineError(
                "tool", f"the header {format_preview(name)} has an invalid name, or a line break in its value"
            )
        if name.lower() in _FRAMING_HEADERS:
            raise EngineError("tool", f"the header `{name}` follows from the URL and the body; leave it out")
    return headers


def _attach_body(request: _HttpRequest, json: Json, body: str | None) -> _HttpRequest:
    if json is None and body is None:
        return request
    if json is not None and body is not None:
        raise EngineError("tool", "give `json` or `body`, not both")
    text, media_type = (to_json(json), "application/json") if body is None else (body, "text/plain; charset=utf-8")
    type_header = {} if "content-type" in map(str.lower, request.headers) else {"Content-Type": media_type}
    return replace(request, headers=request.headers | type_header, body=text.encode())


async def _follow_redirects(permissions: Permissions, request: _HttpRequest, delivery: _Delivery) -> Json:
    for _ in range(limits.HTTP_REDIRECTS + 1):
        result = await _send_request(permissions, request, delivery)
        if not isinstance(result, _HttpRequest):
            return result
        delivery.handle_redirect(result)
        if permissions.requires_approval("http") and result.url.raw_host != request.url.raw_host:
            message = f"`{request.url.host}` redirects to `{result.url.host}`, which the approval does not cover"
            raise EngineError("permission", f"{message}; request that host itself")
        request = result
    raise EngineError("tool", f"`{request.url.host}` redirects more than {limits.HTTP_REDIRECTS} times")


async def _send_request(
    permissions: Permissions, request: _HttpRequest, delivery: _Delivery
) -> _HttpRequest | dict[str, Json]:
    """Send `request`, and return the tool's output or, for a redirect, the next request."""
    validate_host(permissions, request.url)
    socket_factory = _ValidatingSocketFactory(permissions, request.url)
    connector = aiohttp.TCPConnector(socket_factory=socket_factory.create_socket)
    try:
        async with (
            delivery.create_session(connector) as session,
            session.request(
                request.method, request.url, headers=request.headers, data=request.body, allow_redirects=False
            ) as response,
        ):
            if response.status in _REDIRECT_STATUSES and "Location" in response.headers:
                return _build_redirect_request(request, response.status, response.headers["Location"])
            return await _read_response(response)
    except (aiohttp.ClientError, ValueError) as error:
        reason = replace_surrogates(getattr(error, "message", None) or str(error))
        if isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
            reason = f"the connection to port {request.url.port} was refused"
        raise socket_factory.permission_error or EngineError(
            "tool", f"the request to `{request.url.host}` failed: {reason}"
        ) from None


class _ValidatingSocketFactory:
    """Validates the resolved address of each socket, so that DNS rebinding cannot bypass the check."""

    def __init__(self, permissions: Permissions, url: URL) -> None:
        self._permissions = permissions
        self._url = url
        self.permission_error: EngineError | None = None

    def create_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        family, socket_type, protocol, _, address = address_info
        try:
            validate_address(self._permissions, self._url, str(address[0]))
        except EngineError as error:
            self.permission_error = error
            raise PermissionError(error.message) from None  # aiohttp expects an OSError, and tries the next address
        return socket.socket(family, socket_type, protocol)


def _build_redirect_request(request: _HttpRequest, status: int, location: str) -> _HttpRequest:
    url = _parse_url(location, request.url)
    headers = request.headers
    if (url.scheme, url.raw_host, url.port) != (request.url.scheme, request.url.raw_host, request.url.port):
        headers = {name: value for name, value in headers.items() if name.lower() in _CROSS_ORIGIN_HEADERS}
    if (status == 303 and request.method != "HEAD") or (status in (301, 302) and request.method == "POST"):
        return _HttpRequest(
            "GET", url, {name: headers[name] for name in headers if name.lower() != "content-type"}, None
        )
    return replace(request, url=url, headers=headers)


async def _read_response(response: aiohttp.ClientResponse) -> dict[str, Json]:
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        check_output_size(len(data), "the response", "ask for less")
    try:
        text = replace_surrogates(data.decode(_resolve_codec(response.charset or "utf-8"), "replace")).removeprefix(
            "\ufeff"
        )
    except LookupError:
        raise EngineError("tool", f"the response has the unknown charset {response.charset!r}") from None
    headers = {
        replace_surrogates(name).lower(): replace_surrogates(", ".join(response.headers.getall(name)))
        for name in response.headers
    }
    return {"status": response.status, "headers": headers, "text": text, "json": _try_parse_json(text)}


def _resolve_codec(charset: str) -> str:
    """Return the codec for `charset`. Non-charset codecs raise `LookupError`: some take hours on a large body."""
    name = codecs.lookup(charset).name
    if name in ("punycode", "idna", "undefined") or name.endswith("-escape"):
        raise LookupError(name)
    return name


def _try_parse_json(text: str) -> Json:
    try:
        return parse_json(text)
    except EvaluationError, RecursionError:
        return None
