"""The response parser for Anthropic's Messages API."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.language.values import Json, to_text
from engine.models import prices
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import make_incomplete_response_error, parse_stream_error
from engine.models.response_parser import (
    CONTEXT_LIMIT_MESSAGE,
    TOKEN_LIMIT_MESSAGE,
    RawToolCall,
    ResponseParser,
    convert_payload,
    decode_event,
    get_reported_cost,
    get_token_count,
    parse_tool_call,
)
from engine.runtime.events import Notice
from engine.runtime.model import Done, Error, Message, ModelRequest, Usage
from engine.runtime.model_client import StreamEvent

_PAUSE_REASONS = ("pause_turn", "compaction")
_SCHEMA_FAILURE_REASON = "schema_enforcement_failed"
_NORMAL_STOP_REASONS = ("end_turn", "tool_use", "stop_sequence", *_PAUSE_REASONS, _SCHEMA_FAILURE_REASON)
_STOP_ERRORS = frozendict(
    max_tokens=TOKEN_LIMIT_MESSAGE, model_context_window_exceeded=CONTEXT_LIMIT_MESSAGE, refusal="refused to answer"
)


class _StopDetails(Struct):
    explanation: str | None = None


class _MessagesPayload(Struct):
    """A content block, a content block delta or a message delta."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json = None
    partial_json: str | None = None
    citation: Json = None
    citations: Json = None
    content: Json = None
    encrypted_content: Json = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _MessagesEvent(_MessagesPayload):
    index: int = 0
    model: Json = None
    message: _MessagesEvent | str | None = None
    content_block: dict[str, Json] | None = None
    delta: _MessagesPayload | None = None
    content: list[dict[str, Json]] | None = None  # from a server that does not stream
    usage: dict[str, Json] | None = None
    error: Json = None


class _ContentBlock(Struct):
    start: _MessagesPayload
    fields: dict[str, Json]  # `start` with the fields that only the provider interprets
    citations: list[Json] = []
    fragments: list[str] = []
    signature: str = ""


_EVENT_DECODER = msgspec.json.Decoder(_MessagesEvent)


class MessagesResponseParser(ResponseParser):
    """Parses the response to a `/messages` request."""

    def __init__(self, endpoint: ModelEndpoint, request: ModelRequest) -> None:
        super().__init__(endpoint, request)
        self._blocks: list[_ContentBlock] = []
        self._blocks_by_index: dict[int, _ContentBlock] = {}
        self._usage_totals: dict[str, Json] = {}
        self._stop_reason = ""

    def finish(self) -> tuple[list[StreamEvent], Done | Error]:
        events, result = super().finish()
        if isinstance(result, Done) and self._stop_reason == _SCHEMA_FAILURE_REASON:
            warning = f"`{self._endpoint.name}` failed to enforce the response schema: discarding the response"
            empty_message = Message("assistant", origin=self._endpoint.name, unfinished=True)
            return [Notice(warning, restart=True)], replace(result, message=empty_message)
        if isinstance(result, Done) and self._stop_reason in _PAUSE_REASONS and not self._raw_calls:
            return events, replace(result, message=replace(result.message, unfinished=True))
        return events, result

    def _parse_event(self, data: bytes) -> None:
        event = decode_event(_EVENT_DECODER, data)
        if event.error or event.type == "error":
            raise parse_stream_error(event.error or event.message)
        if event.type == "content_block_delta" and event.delta:
            self._extend_block(event.index, event.delta)
        elif event.type == "content_block_start" and event.content_block:
            self._track_size(len(data))
            self._start_block(event.index, event.content_block)
        elif event.type == "message_start" and isinstance(event.message, _MessagesEvent):
            self._start_message(event.message)
        elif event.type in ("message_delta", "message"):
            for index, block in enumerate(event.content or ()):
                self._start_block(index, block)
            self._response_id = event.id or self._response_id
            self._response_model = event.model or self._response_model
            self._parse_message_delta(event.delta or event, event.usage)
        self.is_closed = event.type in ("message_stop", "message")

    def _start_message(self, message: _MessagesEvent) -> None:
        if self.has_started:  # a gateway restarted the response, and the two parts cannot be combined
            raise make_incomplete_response_error()
        self._response_id = message.id
        self._response_model = message.model
        self._parse_usage(message.usage)

    def _start_block(self, index: int, fields: dict[str, Json]) -> None:
        self.has_started = True
        start = convert_payload(fields, _MessagesPayload)
        block = _ContentBlock(start, fields)
        self._blocks.append(block)
        self._blocks_by_index[index] = block
        self._extend_block(index, start)

    def _extend_block(self, index: int, delta: _MessagesPayload) -> None:
        if (block := self._blocks_by_index.get(index)) is None:
            raise make_incomplete_response_error()
        self._add_text(delta.text)
        self._add_reasoning(delta.thinking)
        self._track_size(len(delta.partial_json or ""))
        for citation in delta.citations if isinstance(delta.citations, list) else filter(None, [delta.citation]):
            self._track_size(len(to_text(citation)))
            self._add_citation(citation)
            block.citations.append(citation)
        if delta.type == "compaction_delta":  # replaces the block's content, rather than extending it
            block.fields["content"] = delta.content
            if delta.encrypted_content:
                block.fields["encrypted_content"] = delta.encrypted_content
        block.signature = delta.signature or block.signature
        if fragment := delta.text or delta.thinking or delta.partial_json:
            block.fragments.append(fragment)

    def _parse_message_delta(self, delta: _MessagesPayload, usage: dict[str, Json] | None) -> None:
        self._parse_usage(usage)
        if delta.stop_reason:
            self._stop_reason = delta.stop_reason
            self._raw_calls = [_to_raw_call(block) for block in self._blocks if block.start.type == "tool_use"]
            self.has_started = self.is_complete = True
        if delta.stop_reason == "refusal" and delta.stop_details:
            self._add_refusal(delta.stop_details.explanation)

    def _parse_usage(self, usage: dict[str, Json] | None) -> None:
        # The counts are cumulative, and an omitted count keeps its previous value.
        self._usage_totals |= {name: count for name, count in (usage or {}).items() if count is not None}
        self.usage, self._cache_writes = _convert_usage(self._usage_totals)
        self._reasoning_tokens = get_token_count(self._usage_totals, "output_tokens_details", "thinking_tokens")

    def _compute_priced_usage(self) -> Usage:
        """Sum `usage.iterations` if it is present, because the top-level counts exclude compaction and other models."""
        iterations = self._usage_totals.get("iterations")
        if not (iterations and isinstance(iterations, list) and all(isinstance(item, dict) for item in iterations)):
            return super()._compute_priced_usage()
        total = sum(map(self._price_iteration, iterations), Usage())
        cost = total.cost if self.usage.cost is None else self.usage.cost
        return replace(
            self.usage,
            input_tokens=total.input_tokens,
            output_tokens=total.output_tokens,
            cached_tokens=total.cached_tokens,
            cost=cost,
        )

    def _price_iteration(self, iteration: dict[str, Json]) -> Usage:
        """Price `iteration` as its own model, or as the requested model if its own has no price."""
        usage, cache_writes = _convert_usage(iteration)
        if isinstance(model := iteration.get("model"), str):
            usage = prices.add_cost(replace(self._endpoint, model=model), usage, cache_writes)
        return prices.add_cost(self._endpoint, usage, cache_writes)

    def _get_finish_reason(self) -> str:
        return self._stop_reason

    def _get_stop_error(self) -> str | None:
        if self._stop_reason in _NORMAL_STOP_REASONS:
            return None
        return _STOP_ERRORS.get(self._stop_reason) or self._format_unknown_stop(self._stop_reason)

    def _build_provider_data(self, message: Message) -> Json:
        parts = [part for block in self._blocks if (part := _to_native_part(block))]
        has_opaque_parts = any(part["type"] not in ("text", "tool_use") for part in parts)
        has_all_calls = sum(part["type"] == "tool_use" for part in parts) == len(message.tool_calls)
        return self._pack_native_turn(message, parts) if has_opaque_parts and has_all_calls else None


def _convert_usage(counts: dict[str, Json]) -> tuple[Usage, dict[str, int | None]]:
    """Return the usage in `counts`, and its cache writes by the field names of `genai_prices.Usage`."""
    uncached_tokens = get_token_count(counts, "input_tokens")
    cache_read_tokens = get_token_count(counts, "cache_read_input_tokens")
    cache_write_tokens = get_token_count(counts, "cache_creation_input_tokens")
    cache_tokens = (cache_read_tokens or 0) + (cache_write_tokens or 0)
    input_tokens = None if uncached_tokens is None else uncached_tokens + cache_tokens
    output_tokens = get_token_count(counts, "output_tokens")
    cache_writes = {
        "cache_write_tokens": cache_write_tokens,
        "cache_write_1h_tokens": get_token_count(counts, "cache_creation", "ephemeral_1h_input_tokens"),
    }
    return Usage(input_tokens, output_tokens, cache_read_tokens, get_reported_cost(counts)), cache_writes


def _to_raw_call(block: _ContentBlock) -> RawToolCall:
    return RawToolCall(block.start.id or "", block.start.name or "", block.fragments or [to_text(block.start.input)])


def _to_native_part(block: _ContentBlock) -> Json:
    """Return `block` in the form that later requests send back, or None if they must omit it."""
    match block_type := block.start.type:
        case "thinking" if block.signature:
            return {"type": block_type, "thinking": "".join(block.fragments), "signature": block.signature}
        case "redacted_thinking":
            return {"type": block_type, "data": block.start.data}
        case "text" if (text := "".join(block.fragments)).strip():
            return {"type": block_type, "text": text} | ({"citations": block.citations} if block.citations else {})
        case "tool_use":
            return {"type": block_type}
        case "thinking" | "text" | "":
            return None
    # A compaction summary, or a call or result of a provider-side tool.
    fields = block.fields | ({"signature": block.signature} if block.signature else {})
    if block.fragments and "input" in fields:
        return fields | {"input": parse_tool_call(_to_raw_call(block), block_type).arguments}
    return fields
