"""The SDK client, URL and headers with which a request body is posted to an endpoint."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import httpx2
import msgspec

from engine.models.cloud_credentials import CloudToken
from engine.models.endpoints import ModelEndpoint
from engine.models.proxies import is_loopback_url, read_proxy_schemes
from engine.models.wire_formats import WireFormat

type PostFunction = Callable[[], Awaitable[httpx2.Response]]
type ResponseHook = Callable[[httpx2.Response], Awaitable[None]]

_GENERIC_HEADERS = {"accept", "content-type", "user-agent"}
_TELEMETRY_HEADER_PREFIX = "x-stainless-"  # these headers describe the user's computer, and no server requires them
_PER_REQUEST_TELEMETRY_HEADERS = ("x-stainless-retry-count", "x-stainless-timeout")
_CONNECT_TIMEOUT_SECONDS = 10
_PLACEHOLDER_KEY = "set per request"  # stops an SDK from reading its provider's key from the environment
_NO_TOKEN = CloudToken()


class SdkClientPool:
    """Creates and caches the SDK clients for `wire_format`. `response_hook` sees each response before the SDK."""

    def __init__(self, wire_format: WireFormat, response_hook: ResponseHook) -> None:
        self.sdk = import_module(wire_format.sdk)
        self._wire_format = wire_format
        self._response_hook = response_hook
        self._http_clients: dict[bool, httpx2.AsyncClient] = {}  # by whether the URL is on loopback
        self._sdk_clients: dict[object, Any] = {}
        self._omitted_headers: dict[tuple[Any, bool], dict[str, object]] = {}

    async def prepare_post(self, endpoint: ModelEndpoint, body: bytes) -> PostFunction:
        """Return a function that posts `body` to `endpoint`. Raises `CredentialError` if no token can be fetched."""
        if endpoint.sdk_client:
            headers = self._merge_headers(self._wire_format.headers, endpoint.headers)
            return self._bind_relative_post(endpoint.sdk_client, body, headers)
        token = await asyncio.to_thread(endpoint.credentials.fetch_token) if endpoint.credentials else _NO_TOKEN
        client = self._get_sdk_client(endpoint, token)
        headers = self._build_headers(client, endpoint, token)
        if endpoint.is_cloud_claude:
            return self._bind_relative_post(client, body, headers)
        url = endpoint.url + self._wire_format.path
        options = {"headers": headers}
        return partial(client.post, url, cast_to=httpx2.Response, content=body, options=options, stream=True)

    async def aclose(self) -> None:
        """Close the connections of the clients that this pool created."""
        self._sdk_clients.clear()
        while self._http_clients:
            await self._http_clients.popitem()[1].aclose()

    def _bind_relative_post(self, client: Any, body: bytes, headers: dict[str, object]) -> PostFunction:
        """Pass a relative path and a decoded body, from which a cloud's client derives its own URL and fields."""
        path = ("/v1" if self._wire_format.sdk == "anthropic" else "") + self._wire_format.path
        options = {"headers": headers, "max_retries": 0, "follow_redirects": False}
        fields = msgspec.json.decode(body)
        return partial(client.post, path, cast_to=httpx2.Response, body=fields, options=options, stream=True)

    def _build_headers(self, client: Any, endpoint: ModelEndpoint, token: CloudToken) -> dict[str, object]:
        # An SDK adds headers from its provider's environment variables. Like the API key, they must not reach
        # other hosts.
        is_sdk_provider = endpoint.key_variable == f"{self._wire_format.sdk.upper()}_API_KEY"
        cache_key = (client, is_sdk_provider)
        if cache_key not in self._omitted_headers:
            self._omitted_headers[cache_key] = {
                name: self.sdk.omit
                for name in [*client.default_headers, *_PER_REQUEST_TELEMETRY_HEADERS]
                if not _is_header_allowed(name.lower(), is_sdk_provider)
            }
        return self._merge_headers(
            self._omitted_headers[cache_key],
            self._wire_format.headers,
            endpoint.profile.headers,
            {"Authorization": f"Bearer {endpoint.key}" if endpoint.key else self.sdk.omit},
            token.headers,
            endpoint.headers,
        )

    @staticmethod
    def _merge_headers(*layers: Any) -> dict[str, object]:
        """Merge the mappings `layers`. A later one overrides a header regardless of the case of its name."""
        return dict({name.lower(): (name, value) for layer in layers for name, value in layer.items()}.values())

    def _get_sdk_client(self, endpoint: ModelEndpoint, token: CloudToken) -> Any:
        is_loopback = is_loopback_url(endpoint.url)
        is_cloud_claude = endpoint.is_cloud_claude
        cache_key = (endpoint.url, endpoint.location, endpoint.key, token.aws_keys) if is_cloud_claude else is_loopback
        if cache_key not in self._sdk_clients:
            if is_loopback not in self._http_clients:
                self._http_clients[is_loopback] = self._create_http_client(is_loopback)
            self._sdk_clients[cache_key] = self._create_sdk_client(endpoint, token, self._http_clients[is_loopback])
        return self._sdk_clients[cache_key]

    def _create_http_client(self, is_loopback: bool) -> httpx2.AsyncClient:
        # aiohttp is faster, but it cannot use a SOCKS proxy.
        has_socks_proxy = not is_loopback and any(name.startswith("socks") for name in read_proxy_schemes().values())
        client_class = self.sdk.DefaultAsyncHttpxClient if has_socks_proxy else self.sdk.DefaultAioHttpClient
        http_client: httpx2.AsyncClient = client_class(
            verify=_get_ssl_context(is_loopback),
            trust_env=not is_loopback,
            follow_redirects=False,
            event_hooks={"response": [self._response_hook]},
        )
        return http_client

    def _create_sdk_client(self, endpoint: ModelEndpoint, token: CloudToken, http_client: httpx2.AsyncClient) -> Any:
        timeout = httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS)
        options: dict[str, Any] = {"http_client": http_client, "max_retries": 0, "timeout": timeout}
        direct_options = {"api_key": _PLACEHOLDER_KEY, "base_url": "https://set-per-request.invalid"}
        if self._wire_format.sdk == "openai":
            return self.sdk.AsyncOpenAI(**direct_options, **options)
        options["open_telemetry"] = False  # the run traces the call itself
        if not (location := endpoint.location):
            return self.sdk.AsyncAnthropic(**direct_options, **options)
        options["base_url"] = endpoint.url
        if endpoint.profile.cloud == "google":
            return self.sdk.AsyncAnthropicVertex(
                region=location.region, project_id=location.project, access_token=_PLACEHOLDER_KEY, **options
            )
        client = self.sdk.AsyncAnthropicBedrock(aws_region=location.region, api_key=_PLACEHOLDER_KEY, **options)
        client.api_key = endpoint.key  # with None, the client signs each request with the AWS keys
        client.aws_access_key, client.aws_secret_key, client.aws_session_token = token.aws_keys
        return client


def _is_header_allowed(lowercase_name: str, is_sdk_provider: bool) -> bool:
    if is_sdk_provider:
        return not lowercase_name.startswith(_TELEMETRY_HEADER_PREFIX)
    return lowercase_name in _GENERIC_HEADERS


@cache
def _get_ssl_context(is_loopback: bool) -> ssl.SSLContext:
    """Load certificates, which is slow, once per process, and never for plain HTTP on loopback."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_loopback else httpx2.create_ssl_context()
