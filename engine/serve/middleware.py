"""Access control. A web page in the user's browser can reach loopback, so binding to it is not sufficient."""

import hmac
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from msgspec import Struct
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.serve.chat.errors import create_error_response

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_WILDCARD_ADDRESSES = ("0.0.0.0", "::")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_SECURITY_HEADERS = frozendict(
    {
        "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }
)


class AccessPolicy(Struct, frozen=True):
    """The bearer `token` that the server requires, and the `hosts` that it accepts in addition to loopback."""

    token: str
    hosts: Collection[str] = ()

    def is_allowed_host(self, host_header: str) -> bool:
        """Return whether `host_header` names this server."""
        with suppress(ValueError):
            url = urlsplit(f"//{host_header}")
            hostname = url.hostname or ""
            if url.netloc != host_header or "@" in host_header:
                return False
            if hostname in _LOOPBACK_HOSTS or hostname in self.hosts:
                return True
            # DNS rebinding needs a domain name, so a server on every interface can accept any IP address.
            return any(address in self.hosts for address in _WILDCARD_ADDRESSES) and bool(ip_address(hostname))
        return False

    def is_authorized(self, authorization_header: str) -> bool:
        """Return whether `authorization_header` has the bearer token. The comparison takes constant time."""
        scheme, _, token = authorization_header.partition(" ")
        return hmac.compare_digest(token.strip().encode(), self.token.encode()) and scheme.lower() == "bearer"


class AccessMiddleware:
    """Checks the Host, Origin and Authorization headers, and adds security headers to every response.

    `public_paths` need no token, so they must expose no data.
    """

    def __init__(self, app: ASGIApp, policy: AccessPolicy, public_paths: Collection[str]) -> None:
        self._app = app
        self._policy = policy
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        app = self._get_rejection(scope) or self._app
        await app(scope, receive, send_with_security_headers)

    def _get_rejection(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._policy.is_allowed_host(host):
            detail = "the Host header is not an allowed host name; add it with --allow-host"
            return create_error_response(scope, HTTPStatus.FORBIDDEN, detail)
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            detail = "the Origin header does not match the Host header; cross-origin requests are not allowed"
            return create_error_response(scope, HTTPStatus.FORBIDDEN, detail)
        if scope["path"] not in self._public_paths and not self._policy.is_authorized(headers.get("authorization", "")):
            detail = "missing or invalid token; send the server's token as `Authorization: Bearer TOKEN`"
            return create_error_response(scope, HTTPStatus.UNAUTHORIZED, detail, {"WWW-Authenticate": "Bearer"})
        return None
