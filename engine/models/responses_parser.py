"""The response parser for OpenAI's Responses API."""

import msgspec
from msgspec import Struct

from engine.language.values import Json, to_text
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import make_incomplete_response_error, parse_stream_error
from engine.models.response_parser import (
    CONTENT_FILTER_MESSAGE,
    TOKEN_LIMIT_MESSAGE,
    RawToolCall,
    ResponseParser,
    convert_payload,
    decode_event,
    get_reported_cost,
    get_token_count,
)
from engine.runtime.model import Message, ModelRequest, Usage

_STOP_ERRORS = frozendict(max_output_tokens=TOKEN_LIMIT_MESSAGE, content_filter=CONTENT_FILTER_MESSAGE)
_TERMINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


class _OutputPart(Struct):
    text: str | None = None
    refusal: str | None = None
    annotations: list[Json] | None = None


class _OutputItem(Struct):
    type: str = ""
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    content: list[_OutputPart] | None = None
    summary: list[_OutputPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Json = None


class _IncompleteDetails(Struct):
    reason: str | None = None


class _ResponseObject(Struct):
    id: Json = None
    model: Json = None
    status: str | None = None
    output: list[dict[str, Json]] | None = None
    incomplete_details: _IncompleteDetails | None = None
    usage: dict[str, Json] | None = None
    error: Json = None


class _ResponsesEvent(Struct):
    type: str = ""
    delta: Json = None
    summary_index: int | None = None
    item: dict[str, Json] | None = None
    response: _ResponseObject | None = None
    error: Json = None
    object: Json = None


_EVENT_DECODER = msgspec.json.Decoder(_ResponsesEvent)
_RESPONSE_DECODER = msgspec.json.Decoder(_ResponseObject)
_UNTYPED_DECODER = msgspec.json.Decoder()


class ResponsesResponseParser(ResponseParser):
    """Parses the response to a `/responses` request."""

    def __init__(self, endpoint: ModelEndpoint, request: ModelRequest) -> None:
        super().__init__(endpoint, request)
        self._items: list[_OutputItem] = []
        self._native_parts: list[Json] = []
        self._started_item_count = 0
        self._in_commentary = False  # the current item is intermediate commentary, not part of the answer
        self._streamed_item_types: set[str] = set()  # the item types whose text arrived as deltas
        self._incomplete_reason: str | None = None

    def _parse_event(self, data: bytes) -> None:
        event = decode_event(_EVENT_DECODER, data)
        if event.object == "response":  # from a server that does not stream
            self._parse_final_response(decode_event(_RESPONSE_DECODER, data), "completed")
        elif event.type == "error" or event.error:
            raise parse_stream_error(event.error or decode_event(_UNTYPED_DECODER, data))
        elif event.type in _TERMINAL_EVENT_TYPES:
            self._parse_final_response(event.response or _ResponseObject(), event.type.removeprefix("response."))
        elif event.item and event.type == "response.output_item.done":
            self._track_size(len(data))
            self._add_item(event.item)
        elif event.item:
            self._started_item_count += 1
            self._in_commentary = event.item.get("phase") == "commentary"
        elif event.type == "response.reasoning_summary_part.added" and event.summary_index:
            self._add_reasoning("\n\n")
        elif isinstance(event.delta, str):
            self._parse_delta(event.type, event.delta)

    def _parse_delta(self, event_type: str, text: str) -> None:
        self.has_started = True
        if event_type == "response.output_text.delta":
            self._streamed_item_types.add("message")
            add_delta = self._add_reasoning if self._in_commentary else self._add_text
            add_delta(text)
        elif event_type in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self._streamed_item_types.add("reasoning")
            self._add_reasoning(text)

    def _add_item(self, fields: dict[str, Json]) -> None:
        """Add a finished item. Until an item is finished, its arguments and encrypted content may be partial."""
        self.has_started = True
        item = convert_payload(fields, _OutputItem)
        self._items.append(item)
        if item.type:
            self._native_parts.append(_to_native_part(item) or fields)
        if item.type == "function_call":
            self._raw_calls.append(RawToolCall(item.call_id or "", item.name or "", [to_text(item.arguments)]))
        add_delta = self._add_text if _is_answer(item) else self._add_reasoning
        for part in item.content or item.summary or ():
            self._add_refusal(part.refusal)
            for annotation in part.annotations or ():
                self._add_citation(annotation)
            if item.type not in self._streamed_item_types:
                add_delta(part.text)

    def _parse_final_response(self, response: _ResponseObject, event_status: str) -> None:
        status = (response.status or event_status) if event_status == "completed" else event_status
        if response.error:
            raise parse_stream_error(response.error)
        if status == "failed":
            raise make_incomplete_response_error()
        for item in (response.output or [])[len(self._items) :]:
            self._add_item(item)
        if status != "completed" or any(item.status == "incomplete" for item in self._items):
            self._incomplete_reason = (response.incomplete_details or _IncompleteDetails()).reason or "incomplete"
            self.has_started = True
        elif len(self._items) < self._started_item_count or self._has_only_commentary():
            raise make_incomplete_response_error()
        self._response_id = response.id
        self._response_model = response.model
        self._parse_usage(response.usage or {})
        self.is_complete = self.is_closed = True

    def _has_only_commentary(self) -> bool:
        has_commentary = any(item.phase == "commentary" for item in self._items)
        return has_commentary and not self._raw_calls and not any(map(_is_answer, self._items))

    def _parse_usage(self, usage: dict[str, Json]) -> None:
        details = usage.get("input_tokens_details")
        self.usage = Usage(
            get_token_count(usage, "input_tokens"),
            get_token_count(usage, "output_tokens"),
            get_token_count(details, "cached_tokens"),
            get_reported_cost(usage),
        )
        self._reasoning_tokens = get_token_count(usage, "output_tokens_details", "reasoning_tokens")
        self._cache_writes = {"cache_write_tokens": get_token_count(details, "cache_write_tokens")}

    def _get_finish_reason(self) -> str:
        return self._incomplete_reason or ("tool_calls" if self._raw_calls else "stop")

    def _get_stop_error(self) -> str | None:
        if reason := self._incomplete_reason:
            return _STOP_ERRORS.get(reason) or self._format_unknown_stop(reason)
        # llama.cpp reports the status `completed` even if it truncated the response at `max_tokens`.
        max_tokens = self._request.model.max_tokens
        return TOKEN_LIMIT_MESSAGE if max_tokens and self.usage.output_tokens == max_tokens else None

    def _build_provider_data(self, message: Message) -> Json:
        reasoning_items = [item for item in self._items if item.type == "reasoning"]
        if not all(item.encrypted_content or item.content for item in reasoning_items):
            return None  # an ID without content would refer to an item that the server never stored
        if not reasoning_items and not any(item.phase for item in self._items):
            return None
        return self._pack_native_turn(message, self._native_parts)


def _is_answer(item: _OutputItem) -> bool:
    return item.type == "message" and item.phase != "commentary"


def _to_native_part(item: _OutputItem) -> Json:
    """Return `item` in the form that later requests send back, or None if they send it back unchanged."""
    fields: dict[str, Json] = {"type": item.type, "id": item.id}
    if item.type == "reasoning":
        fields["summary"] = _build_text_parts(item.summary, "summary_text")
        fields["content"] = _build_text_parts(item.content, "reasoning_text") or None
        fields["encrypted_content"] = item.encrypted_content
    elif item.type == "message":
        fields["content"] = [part | {"annotations": []} for part in _build_text_parts(item.content, "output_text")]
        fields |= {"role": "assistant", "status": "completed", "phase": item.phase}
    elif item.type != "function_call":
        return None
    return {name: value for name, value in fields.items() if value is not None}


def _build_text_parts(parts: list[_OutputPart] | None, part_type: str) -> list[dict[str, Json]]:
    return [{"type": part_type, "text": part.text or ""} for part in parts or ()]
