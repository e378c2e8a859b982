"""Decoding of the binary event stream in which Bedrock wraps the events of the Messages API."""

from typing import Any

import msgspec
from botocore.eventstream import EventStreamBuffer, ParserError

from engine.models.errors import ProviderError, parse_stream_error

# Every other exception type is a transient server error.
_STATUS_BY_EXCEPTION_TYPE = frozendict(validationException=400, throttlingException=429)


class _Chunk(msgspec.Struct):
    event: bytes = msgspec.field(name="bytes")  # Base64 in JSON


class AwsEventStreamDecoder:
    """Incrementally decodes a response body into event payloads, as `SseDecoder` does for server-sent events."""

    def __init__(self) -> None:
        self._buffer = EventStreamBuffer()

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the payloads that `chunk` completes. Raises `ProviderError` for an exception or a corrupt frame."""
        self._buffer.add_data(chunk)
        try:
            return [payload for frame in self._buffer if (payload := _decode_frame(frame))]
        except (ParserError, ValueError) as error:
            raise ProviderError("transient", "sent a malformed event", str(error)) from None

    def finish(self) -> list[bytes]:
        """Return no payloads: an unterminated frame is not an event."""
        return []


def _decode_frame(frame: Any) -> bytes | None:
    if frame.headers.get(":message-type") == "event":
        is_chunk = frame.headers.get(":event-type") == "chunk"
        return msgspec.json.decode(frame.payload, type=_Chunk).event if is_chunk else None
    exception_type = frame.headers.get(":exception-type") or frame.headers.get(":error-code")
    details = msgspec.json.decode(frame.payload or b"{}", type=dict[str, Any])
    message = details.get("message") or frame.headers.get(":error-message") or exception_type
    raise parse_stream_error({"message": message, "code": _STATUS_BY_EXCEPTION_TYPE.get(exception_type, 500)})
