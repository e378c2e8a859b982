"""HTTP transport through a provider's SDK, and decoding of server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress

import aiohttp
import httpx2

from engine.language.errors import BaseError
from engine.language.limits import KIB, REPLY_BYTES
from engine.models.cloud_credentials import CredentialError
from engine.models.endpoints import KEY_HEADER_NAMES, ModelEndpoint
from engine.models.errors import ProviderError, make_connection_error, make_size_limit_error, parse_http_error
from engine.models.proxies import find_proxy_variable
from engine.models.sdk_clients import SdkClientPool
from engine.models.wire_formats import WireFormat
lazy from engine.models.aws_event_stream import AwsEventStreamDecoder

_NETWORK_ERRORS = (httpx2.HTTPError, httpx2.InvalidURL, aiohttp.ClientError, OSError)
_AWS_EVENT_STREAM_TYPE = "application/vnd.amazon.eventstream"
_CLIENT_CREDENTIAL_ATTRIBUTES = ("api_key", "auth_token", "access_token", "aws_session_token")
_DRAIN_TIMEOUT_SECONDS = 0.25
_MAX_ERROR_BODY_BYTES = 64 * KIB
_MIN_CREDENTIAL_LENGTH = 8  # a shorter value is a placeholder, and redacting it would garble the message


class ModelTransport:
    """Posts request bodies through the SDK of `wire_format`, over pooled connections."""

    def __init__(self, wire_format: WireFormat) -> None:
        self._client_pool = SdkClientPool(wire_format, _raise_for_status)
        self._sdk = self._client_pool.sdk
        self._network_errors = (*_NETWORK_ERRORS, self._sdk.APIConnectionError)

    async def post_request(
        self, endpoint: ModelEndpoint, body: bytes, consume_events: Callable[[list[bytes]], bool]
    ) -> None:
        """Post `body`, and pass the event payloads of each network read to `consume_events` until it returns True.

        A response that is not streamed is passed as one event. Raises `ProviderError` for HTTP and network errors.
        """
        response = await self._open_response(endpoint, body)
        is_aws_stream = response.headers.get("content-type") == _AWS_EVENT_STREAM_TYPE
        decoder = AwsEventStreamDecoder() if is_aws_stream and endpoint.api == "messages" else SseDecoder()
        try:
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    if consume_events(decoder.feed(chunk)):
                        return await self._drain_response(chunks)
            consume_events(decoder.finish())
        except ProviderError as error:
            raise _redact_credentials(error, endpoint, response) from None
        except (*self._network_errors, aiohttp.http.HttpProcessingError):
            raise ProviderError("transient", "lost its connection during the response") from None
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        """Close the connections, except those of the caller's own SDK clients."""
        await self._client_pool.aclose()

    async def _open_response(self, endpoint: ModelEndpoint, body: bytes) -> httpx2.Response:
        try:
            return await self._send_body(endpoint, body)
        except _HttpStatusError as error:
            provider_error = parse_http_error(endpoint, error.response.status_code, error.response.headers, error.body)
            raise _redact_credentials(provider_error, endpoint, error.response) from None
        except CredentialError as error:
            raise ProviderError("transient", "has no valid cloud credentials", str(error), hint=error.hint) from None
        except (*self._network_errors, ValueError) as error:
            provider_error = make_connection_error(endpoint, _get_root_cause(error))
            if not endpoint.sdk_client and (proxy_variable := find_proxy_variable(endpoint.url)):
                provider_error.summary += f" through the proxy in {proxy_variable}"
            raise provider_error from None

    async def _send_body(self, endpoint: ModelEndpoint, body: bytes, is_resend: bool = False) -> httpx2.Response:
        post = await self._client_pool.prepare_post(endpoint, body)
        try:
            return await post()
        except self._sdk.APIStatusError as error:  # from the caller's client, which has no response hook
            raise _HttpStatusError(error.response, error.response.content[:_MAX_ERROR_BODY_BYTES]) from None
        except self._sdk.APIConnectionError as error:
            if isinstance(cause := _get_root_cause(error), _HttpStatusError):
                raise cause from None
            if is_resend or not isinstance(cause, aiohttp.ServerDisconnectedError | ConnectionResetError):
                raise
        # The server had closed a pooled connection, which needs neither a warning nor a delay.
        return await self._send_body(endpoint, body, is_resend=True)

    async def _drain_response(self, chunks: AsyncIterator[bytes]) -> None:
        """Read the end of the body, because only a fully read connection returns to the pool."""
        with suppress(*self._network_errors):
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                await anext(chunks, None)


class SseDecoder:
    """Incrementally decodes a response body into the `data` payloads of its server-sent events."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._event_data = bytearray()  # of the unterminated event
        self._plain_body = bytearray()  # the content before the first event: the entire body, if it is not a stream
        self._is_stream = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the payloads that `chunk` completes. Raises `ProviderError` if the buffers exceed the size limit."""
        self._partial_line += chunk
        if len(self._partial_line) + len(self._event_data) + len(self._plain_body) > REPLY_BYTES:
            raise make_size_limit_error()
        if b"\n" not in chunk:
            return []
        *lines, self._partial_line = self._partial_line.split(b"\n")
        events = []
        for line in lines:
            line = line.strip().removeprefix(b"\xef\xbb\xbf")
            if line.startswith(b"data:"):
                self._event_data += line[5:]
                self._is_stream = True
            elif line.startswith(b"error:") and (payload := line[6:].strip()).startswith(b"{"):
                events.append(b'{"error":%b}' % bytes(payload))  # llama.cpp uses this field in place of `data`
                self._is_stream = True
            elif not line and self._event_data:
                events.append(bytes(self._event_data).strip())
                self._event_data.clear()
            elif not self._is_stream and not line.startswith(b":"):
                self._plain_body += line
        return events

    def finish(self) -> list[bytes]:
        """Return the remaining payloads. Raises `ProviderError` if the body is neither a stream nor a JSON object."""
        events = self.feed(b"\n\n")
        if self._is_stream or not self._plain_body:
            return events
        if not self._plain_body.startswith(b"{"):
            body = self._plain_body.decode(errors="replace")
            raise ProviderError("fatal", "returned neither an event stream nor JSON", body, hint="Check the base URL")
        return [bytes(self._plain_body)]


class _HttpStatusError(BaseError):
    def __init__(self, response: httpx2.Response, body: bytes) -> None:
        self.response = response
        self.body = body


async def _raise_for_status(response: httpx2.Response) -> None:
    """Raise `_HttpStatusError` before the SDK sees an error response, because it would read a body of any size."""
    if response.is_success:
        return
    body = b""
    with suppress(*_NETWORK_ERRORS):
        async with aclosing(response.aiter_bytes()) as chunks:
            while len(body) < _MAX_ERROR_BODY_BYTES and (chunk := await anext(chunks, None)):
                body += chunk
    raise _HttpStatusError(response, body)


def _redact_credentials(error: ProviderError, endpoint: ModelEndpoint, response: httpx2.Response) -> ProviderError:
    """Return `error` without the request's credentials, which a server may echo, as AWS does for a bad signature."""
    headers = response.request.headers
    tokens = [headers.get(name, "").removeprefix("Bearer ") for name in (*KEY_HEADER_NAMES, "x-amz-security-token")]
    # An SDK removes the credentials from the request that it attaches to its own exception.
    tokens += [getattr(endpoint.sdk_client, name, "") for name in _CLIENT_CREDENTIAL_ATTRIBUTES]
    for credential in (*tokens, *endpoint.header_secrets):
        if isinstance(credential, str) and len(credential) >= _MIN_CREDENTIAL_LENGTH:
            error.server_message = error.server_message.replace(credential, "***")
    return error


def _get_root_cause(error: BaseException) -> BaseException:
    return _get_root_cause(error.__cause__) if error.__cause__ else error
