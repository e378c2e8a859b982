"""The base class of response parsers, which turn server-sent events into stream events and a result."""

import os
from abc import ABC, abstractmethod

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.language.limits import REPLY_BYTES
from engine.language.values import Json, to_json
from engine.models import history, prices
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import (
    ProviderError,
    make_incomplete_response_error,
    make_size_limit_error,
    sanitize_server_message,
)
from engine.models.surrogates import SurrogateJoiner
from engine.models.tool_names import sanitize_tool_name
from engine.runtime.events import ReasoningDelta, TextDelta
from engine.runtime.model import (
    CHARACTERS_PER_TOKEN,
    Citation,
    Done,
    Error,
    Message,
    ModelRequest,
    ResponseMetadata,
    ToolCall,
    Usage,
)
from engine.runtime.model_client import StreamEvent

# Each message follows the model's name.
TOKEN_LIMIT_MESSAGE = "was truncated at its token limit: increase the model's `max_tokens`, or request a shorter answer"
CONTENT_FILTER_MESSAGE = "was stopped by the provider's content filter"
CONTEXT_LIMIT_MESSAGE = "was truncated because its context window is full"

_END_OF_STREAM = b"[DONE]"


class RawToolCall(Struct):
    """A tool call as it was streamed, before its arguments are parsed."""

    id: str
    name: str = ""
    argument_fragments: list[str] = []


class ResponseParser(ABC):
    """Incrementally parses the response to one attempt at `request`."""

    def __init__(self, endpoint: ModelEndpoint, request: ModelRequest) -> None:
        self.has_started = False
        self.is_complete = False  # the message is complete; its usage may still follow
        self.is_closed = False  # no further event follows
        self.usage = Usage()
        self._cache_writes: dict[str, int | None] = {}  # keyed by the field names of `genai_prices.Usage`
        self._response_id: Json = None
        self._response_model: Json = None
        self._reasoning_tokens: int | None = None
        self._endpoint = endpoint
        self._request = request
        self._deltas: list[TextDelta | ReasoningDelta] = []
        self._raw_calls: list[RawToolCall] = []
        self._refusal_fragments: list[str] = []
        self._citations: dict[Citation, None] = {}
        self._pending_error: ProviderError | None = None
        self._size = 0
        self._surrogate_joiner = SurrogateJoiner()

    def parse_events(self, events: list[bytes]) -> list[StreamEvent]:
        """Parse the `data` payloads in `events` and return their deltas.

        An error is deferred to `raise_pending_error`, so that the deltas that precede it are not lost.
        """
        start_index = len(self._deltas)
        try:
            for data in events:
                if data == _END_OF_STREAM:
                    self._handle_end_of_stream()
                elif not self.is_closed:
                    self._parse_event(self._surrogate_joiner.repair_event(data))
        except ProviderError as error:
            self._pending_error = error
        return [*self._deltas[start_index:]]

    def raise_pending_error(self) -> None:
        """Raise the `ProviderError` that `parse_events` deferred, if there is one."""
        if self._pending_error:
            raise self._pending_error

    def finish(self) -> tuple[list[StreamEvent], Done | Error]:
        """Return the buffered events and the result. Raises `ProviderError` if the response is incomplete or empty."""
        buffered_events = self._flush_buffers()
        return buffered_events, self._build_result()

    def estimate_usage(self) -> Usage:
        """Return the usage of a response that broke off. Providers bill it, but report the counts only at the end."""
        if not self.has_started:
            return Usage()
        usage = replace(
            self.usage,
            input_tokens=self.usage.input_tokens or self._request.estimate_tokens(),
            output_tokens=max(self.usage.output_tokens or 0, self._size // CHARACTERS_PER_TOKEN),
        )
        return prices.add_cost(self._endpoint, usage, self._cache_writes)

    @abstractmethod
    def _parse_event(self, data: bytes) -> None: ...

    @abstractmethod
    def _get_finish_reason(self) -> str:
        """Return why the model stopped, in the vocabulary of the wire format."""

    @abstractmethod
    def _get_stop_error(self) -> str | None:
        """Return why a fully received response is unusable, or None if the model stopped normally."""

    @abstractmethod
    def _build_provider_data(self, message: Message) -> Json:
        """Return the data that later requests must send back with `message`, such as signatures."""

    def _flush_buffers(self) -> list[StreamEvent]:
        """Process the data that the wire format buffers until the stream ends, and return the resulting events."""
        return []

    def _compute_priced_usage(self) -> Usage:
        return prices.add_cost(self._endpoint, self.usage, self._cache_writes)

    def _handle_end_of_stream(self) -> None:
        self.is_closed = True

    def _build_result(self) -> Done | Error:
        if not self.is_complete:
            raise make_incomplete_response_error()
        if not self.has_started:
            raise ProviderError("transient", "sent an empty response")
        usage = self._compute_priced_usage()
        if reason := self._format_refusal() or self._get_stop_error():
            too_long = reason == CONTEXT_LIMIT_MESSAGE
            return Error(
                f"`{self._endpoint.name}` {reason}", self._build_message(), usage, too_long, self._build_metadata()
            )
        message = self._build_message(self._build_tool_calls())
        return Done(replace(message, provider_data=self._build_provider_data(message)), usage, self._build_metadata())

    def _build_metadata(self) -> ResponseMetadata:
        response_id, model, finish_reason = (
            sanitize_server_message(value, self._endpoint) if value and isinstance(value, str) else None
            for value in (self._response_id, self._response_model, self._get_finish_reason())
        )
        cache_write_tokens = self._cache_writes.get("cache_write_tokens")
        url = self._endpoint.url
        return ResponseMetadata(url, response_id, model, finish_reason, self._reasoning_tokens, cache_write_tokens)

    def _add_text(self, text: str | None) -> None:
        if text:
            self._track_size(len(text))
            self._deltas.append(TextDelta(text))

    def _add_reasoning(self, text: str | None) -> None:
        if text:
            self._track_size(len(text))
            self._deltas.append(ReasoningDelta(text))

    def _add_refusal(self, text: str | None) -> None:
        if text:
            self._track_size(len(text))
            self._refusal_fragments.append(text)

    def _add_citation(self, source: Json) -> None:
        """Add the citation that `source` describes in the field names of any wire format."""
        citation = Citation(
            _get_first_string(source, "url", "source"),
            _get_first_string(source, "title", "document_title", "filename"),
            _get_first_string(source, "cited_text", "content"),
        )
        if citation != Citation() and citation not in self._citations:
            self._track_size(len(to_json(source)))
            self._citations[citation] = None

    def _track_size(self, added_size: int) -> None:
        self._size += added_size
        if self._size > REPLY_BYTES:
            raise make_size_limit_error()

    def _format_refusal(self) -> str | None:
        if not self._refusal_fragments:
            return None
        return f"refused to answer: {sanitize_server_message(''.join(self._refusal_fragments), self._endpoint)}"

    def _format_unknown_stop(self, stop_reason: str) -> str:
        return f"stopped before the end of its answer (reason: {sanitize_server_message(stop_reason, self._endpoint)})"

    def _pack_native_turn(self, message: Message, parts: list[Json]) -> Json:
        """Return provider data from which a `RequestBuilder` restores `parts`, provided that `message` is unedited."""
        return {self._endpoint.api: parts, "of": history.compute_checksum(message)}

    def _build_message(self, tool_calls: tuple[ToolCall, ...] = ()) -> Message:
        return Message(
            "assistant",
            "".join([delta.text for delta in self._deltas if type(delta) is TextDelta]),
            tool_calls,
            reasoning="".join([delta.text for delta in self._deltas if type(delta) is ReasoningDelta]),
            origin=self._endpoint.name,
            citations=tuple(self._citations),
        )

    def _build_tool_calls(self) -> tuple[ToolCall, ...]:
        if not self._raw_calls:
            return ()
        original_names = {sanitize_tool_name(tool.name): tool.name for tool in self._request.tools}
        used_ids: set[str] = set()
        for call in self._raw_calls:
            if not call.id or call.id in used_ids:
                call.id = f"call_{os.urandom(8).hex()}"
            used_ids.add(call.id)
        return tuple(parse_tool_call(call, original_names.get(call.name, call.name)) for call in self._raw_calls)


def decode_event[T](decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    """Decode the event payload `data`. Raises a transient `ProviderError` if it is malformed."""
    try:
        return decoder.decode(data)
    except ValueError, RecursionError:
        raise ProviderError("transient", "sent a malformed event", data.decode(errors="replace")) from None


def convert_payload[T](payload: Json, payload_type: type[T]) -> T:
    """Convert the decoded `payload` to `payload_type`. Raises a transient `ProviderError` if it is malformed."""
    try:
        return msgspec.convert(payload, payload_type)
    except ValueError as error:
        raise ProviderError("transient", "sent a malformed event", str(error)) from None


def get_token_count(usage: Json, *path: str) -> int | None:
    """Return the token count at the key `path` in `usage`, or None if it is absent or invalid."""
    value = usage
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) is int and 0 <= value < 2**53 else None


def get_reported_cost(usage: dict[str, Json]) -> float | None:
    """Return the total cost that `usage` reports, or None if it is absent or invalid.

    With the user's own upstream key, `cost` is only the gateway's fee. Otherwise it includes the upstream cost.
    """
    cost = _get_amount(usage, "cost")
    if not usage.get("is_byok", cost == 0):
        return cost
    upstream_cost = _get_amount(usage.get("cost_details"), "upstream_inference_cost")
    return cost if upstream_cost is None else (cost or 0) + upstream_cost


def _get_amount(fields: Json, name: str) -> float | None:
    amount = fields.get(name) if isinstance(fields, dict) else None
    return float(amount) if isinstance(amount, int | float) and 0 <= amount < 2**53 else None


def _get_first_string(fields: Json, *names: str) -> str | None:
    values = map(fields.get, names) if isinstance(fields, dict) else ()
    return next((value for value in values if value and isinstance(value, str)), None)


def parse_tool_call(call: RawToolCall, name: str) -> ToolCall:
    """Return `call` as a call of the tool `name`, which is `malformed` unless its arguments are a JSON object."""
    raw_arguments = "".join(call.argument_fragments)
    try:
        arguments = msgspec.json.decode(raw_arguments.strip() or "{}", type=dict[str, Json] | None)
    except ValueError, RecursionError:
        return ToolCall(call.id, name, {}, malformed=raw_arguments)
    return ToolCall(call.id, name, arguments or {})
