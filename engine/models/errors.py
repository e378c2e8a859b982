"""Classification and formatting of provider errors."""

import re
import ssl
import time
from collections.abc import Mapping
from typing import Literal
lazy from email.utils import parsedate_to_datetime

import msgspec

from engine.language.errors import BaseError
from engine.language.limits import MIB, REPLY_BYTES
from engine.language.text import ELLIPSIS
from engine.language.values import Json, to_text
from engine.models.endpoints import ModelEndpoint

type ErrorCategory = Literal[
    "transient",  # the same request may succeed later
    "rejected",  # the server does not accept some part of the request
    "too_long",  # the prompt exceeds the context window
    "fatal",  # only a fallback model can help
]

_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum prompt length|request[ _]too[ _]large"
    r"|(input|prompt) token count.*exceeds|reduce the length of the messages|exceeded model token limit"
    r"|range of input length|prompt (too long|exceeds max)|maximum (allowed )?input length|max_prompt_tokens_exceeded",
    re.IGNORECASE,
)
# For a text-only model, OpenRouter returns this with HTTP 404, and llama.cpp with HTTP 500.
_IMAGE_REJECTION_PATTERN = re.compile(r"support image input|image input is not supported", re.IGNORECASE)
_MAX_SERVER_MESSAGE_LENGTH = 600

# The HTTP status that is equivalent to an error inside a stream, by the pattern of its `type` or `code`.
_STATUS_BY_ERROR_CODE = frozendict(
    {
        r"invalid_(request_error|prompt|\w*image\w*)|\w+_policy(_violation)?": 400,
        r"(authentication|billing|permission|not_found)_error|model_not_found": 403,
        r"rate_limit_(error|exceeded)": 429,
    }
)


class ProviderError(BaseError):
    """A failed attempt at a model request.

    `summary` completes a sentence that starts with the model's name. `server_message` is untrusted text from the
    server. `retry_after` is the delay in seconds that the server requested, and `status` is the HTTP status.
    """

    def __init__(
        self,
        category: ErrorCategory,
        summary: str,
        server_message: str = "",
        *,
        hint: str = "",
        retry_after: float | None = None,
        status: int = 0,
    ) -> None:
        super().__init__(summary)
        self.category = category
        self.summary = summary
        self.server_message = server_message
        self.hint = hint
        self.retry_after = retry_after
        # A single request that exceeds a tokens-per-minute limit also gets a 429, but waiting cannot fix it.
        self.is_rate_limit = status == 429 and category == "transient" and "too large" not in server_message.lower()

    def format_message(self, endpoint: ModelEndpoint, *, include_hint: bool = True) -> str:
        """Return the message for the user, with the API key of `endpoint` redacted."""
        message = f"`{endpoint.name}` {self.summary}"
        if self.server_message.strip():
            message += f": {sanitize_server_message(self.server_message, endpoint).rstrip('.')}"
        if self.hint and include_hint:
            message += f". {self.hint}"
        return message


class FailedGenerationError(ProviderError):
    """The provider validated the model's `output`, a tool call or a JSON answer, and rejected it."""

    def __init__(self, server_message: str, output: str, *, is_tool_call: bool) -> None:
        super().__init__("rejected", "generated invalid output", server_message)
        self.output = output
        self.is_tool_call = is_tool_call


def sanitize_server_message(message: str, endpoint: ModelEndpoint) -> str:
    """Return `message` as one printable line of bounded length, with the API key of `endpoint` redacted."""
    if endpoint.key:
        message = message.replace(endpoint.key, "***")
    printable = "".join(char if char.isprintable() else " " for char in message[:_MAX_SERVER_MESSAGE_LENGTH])
    line = " ".join(printable.split())
    return line + ELLIPSIS if len(message) > _MAX_SERVER_MESSAGE_LENGTH else line


def parse_http_error(endpoint: ModelEndpoint, status: int, headers: Mapping[str, str], body: bytes) -> ProviderError:
    """Return the error for an HTTP response whose `status` is not 2xx."""
    try:
        payload = msgspec.json.decode(body)
        if failed_generation := _parse_failed_generation(payload):
            return failed_generation
        server_message = _extract_message(payload)
    except ValueError, RecursionError:
        server_message = body.decode(errors="replace")
    return ProviderError(
        _classify_error(status, server_message),
        f"returned HTTP {status}",
        server_message,
        hint=_get_status_hint(endpoint, status),
        retry_after=_parse_retry_after(headers),
        status=status,
    )


def parse_stream_error(payload: Json) -> ProviderError:
    """Return the error for an error `payload` inside a response whose HTTP status is 2xx."""
    if failed_generation := _parse_failed_generation(payload):
        return failed_generation
    server_message = _extract_message(payload)
    status = _infer_status(payload if isinstance(payload, dict) else {})
    return ProviderError(_classify_error(status, server_message), "reported an error", server_message, status=status)


def make_connection_error(endpoint: ModelEndpoint, cause: BaseException) -> ProviderError:
    """Return the error for a request that failed with `cause` before any response arrived."""
    if isinstance(cause, ssl.SSLCertVerificationError):
        hint = "If a private certificate authority signed it, set SSL_CERT_FILE to that authority's certificate"
        return ProviderError("fatal", f"at {endpoint.host} has an untrusted certificate", str(cause), hint=hint)
    detail = "the connection was refused" if isinstance(cause, ConnectionRefusedError) else str(cause)
    hint = "Check the base URL, and that the server is running"
    return ProviderError("transient", f"is unreachable at {endpoint.host}", detail, hint=hint)


def make_size_limit_error() -> ProviderError:
    """Return the error for a response that exceeds the size limit."""
    return ProviderError("fatal", f"sent a response that exceeds the limit of {REPLY_BYTES // MIB} MiB")


def make_incomplete_response_error() -> ProviderError:
    """Return the error for a stream that ended before its message was complete."""
    return ProviderError("transient", "sent an incomplete response")


def _parse_failed_generation(payload: Json) -> FailedGenerationError | None:
    match payload:
        case {"error": dict() as inner}:
            return _parse_failed_generation(inner)
        case {"code": "tool_use_failed" | "json_validate_failed" as code}:
            output = to_text(payload.get("failed_generation"))
            return FailedGenerationError(
                to_text(payload.get("message")), output, is_tool_call=code == "tool_use_failed"
            )
    return None


def _infer_status(payload: dict[str, Json]) -> int:
    codes = [payload.get(key) for key in ("code", "status_code", "type")]
    for code in codes:
        if type(code) is int and 400 <= code < 600:
            return code
    for pattern, status in _STATUS_BY_ERROR_CODE.items():
        if any(isinstance(code, str) and re.fullmatch(pattern, code[:100]) for code in codes):
            return status
    return 500


def _extract_message(payload: Json) -> str:
    match payload:
        case [{"error": inner}, *_] | {"error": dict() as inner}:
            return _extract_message(inner)
        case {"message": str(message)}:
            metadata = payload.get("metadata")  # a gateway puts the upstream provider's message here
            details = [payload.get("param"), payload.get("code"), isinstance(metadata, dict) and metadata.get("raw")]
            new_details = [detail for detail in details if isinstance(detail, str) and detail not in message]
            return f"{message} ({', '.join(new_details)})" if new_details else message
        case {"error": str(message)} | {"detail": str(message)}:
            return message
    return to_text(payload)


def _classify_error(status: int, server_message: str) -> ErrorCategory:
    if status == 413 or (status != 429 and _CONTEXT_OVERFLOW_PATTERN.search(server_message[:2000])):
        return "too_long"
    if status in (400, 422) or _IMAGE_REJECTION_PATTERN.search(server_message):
        return "rejected"
    is_retryable = status in (408, 409, 429) or status >= 500
    return "transient" if is_retryable and "insufficient_quota" not in server_message else "fatal"


def _get_status_hint(endpoint: ModelEndpoint, status: int) -> str:
    if status in (401, 403) and (endpoint.credentials or endpoint.sdk_client):
        return "Check that the credentials are valid, and that their identity has access to this model"
    if status in (401, 403) and endpoint.headers and not endpoint.key:
        return "Check the credentials in the model's `headers`, or set its `api_key_env`"
    if status in (401, 403) and endpoint.key_variable:
        return f"Check the API key in {endpoint.key_variable}"
    if status in (401, 403):
        return f"No API key was sent to {endpoint.host}: set the model's `api_key_env` to the variable that holds one"
    if status == 404:
        return f"Check the model name, and that {endpoint.url} is the API's base URL"
    return "Redirects are not followed: use the final URL as the base URL" if status < 400 else ""


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) / units_per_second
    try:
        return max(0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    except ValueError, OverflowError:
        return None
