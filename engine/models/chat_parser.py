"""The response parser for the Chat Completions API, including the variants of compatible servers."""

import msgspec
from msgspec import Struct

from engine.language.values import Json, to_text
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import make_incomplete_response_error, parse_stream_error
from engine.models.response_parser import (
    CONTENT_FILTER_MESSAGE,
    CONTEXT_LIMIT_MESSAGE,
    TOKEN_LIMIT_MESSAGE,
    RawToolCall,
    ResponseParser,
    decode_event,
    get_reported_cost,
    get_token_count,
)
from engine.models.thinking import ThinkTagParser, split_at_unmatched_close_tag
from engine.runtime.events import Notice, ReasoningDelta, TextDelta
from engine.runtime.model import Message, ModelRequest, Usage
from engine.runtime.model_client import StreamEvent

_TOKEN_LIMIT_REASONS = {"length", "max_tokens", "model_length"}
_ABORT_REASONS = {"error", "abort", "network_error", "insufficient_system_resource"}


class _FunctionDelta(Struct):
    name: str | None = None
    arguments: Json = None


class _ToolCallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None
    extra_content: Json = None


class _ChatContentPart(Struct):
    text: str | None = None
    thinking: str | list[_ChatContentPart] | None = None


class _ChatDelta(Struct):
    content: str | list[_ChatContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Json]] | None = None
    refusal: str | None = None
    annotations: list[dict[str, Json]] | None = None
    tool_calls: list[_ToolCallDelta] | None = None
    extra_content: Json = None


class _ChatChoice(Struct):
    index: int | None = None
    delta: _ChatDelta | None = None
    message: _ChatDelta | None = None  # from a server that does not stream
    finish_reason: str | None = None
    error: Json = None


class _ChatChunk(Struct):
    id: Json = None
    model: Json = None
    choices: list[_ChatChoice] | None = None
    usage: dict[str, Json] | None = None
    error: Json = None
    object: Json = None
    message: Json = None
    citations: Json = None  # Perplexity's list of URLs


_CHUNK_DECODER = msgspec.json.Decoder(_ChatChunk, strict=False)


class ChatResponseParser(ResponseParser):
    """Parses the response to a `/chat/completions` request."""

    def __init__(self, endpoint: ModelEndpoint, request: ModelRequest) -> None:
        super().__init__(endpoint, request)
        self._tag_parser = ThinkTagParser()
        self._call_assembler = _ToolCallAssembler()
        self._details_assembler = _ReasoningDetailsAssembler()
        self._extra_content: Json = None
        self._finish_reason = ""

    def _flush_buffers(self) -> list[StreamEvent]:
        if self._finish_reason in _ABORT_REASONS:
            raise make_incomplete_response_error()
        buffered_deltas = self._tag_parser.finish()
        self._deltas += buffered_deltas
        self._raw_calls = [*self._call_assembler.calls]
        return [*buffered_deltas, *self._reclassify_leading_reasoning()]

    def _reclassify_leading_reasoning(self) -> list[StreamEvent]:
        """Restart the stream if an unmatched `</think>` shows that text already emitted was reasoning."""
        message = self._build_message()
        if not (parts := split_at_unmatched_close_tag(message.text)):
            return []
        reasoning, answer = parts
        if message.reasoning and reasoning:
            return []
        self._deltas = [ReasoningDelta(message.reasoning or reasoning), TextDelta(answer)]
        warning = f"`{self._endpoint.name}` sent `</think>` without `<think>`; treating the preceding text as reasoning"
        return [Notice(warning, restart=True), *self._deltas]

    def _handle_end_of_stream(self) -> None:
        self.is_complete = self.is_closed = True  # some servers send no `finish_reason`

    def _parse_event(self, data: bytes) -> None:
        chunk = decode_event(_CHUNK_DECODER, data)
        if chunk.error or chunk.object == "error":
            raise parse_stream_error(chunk.error or chunk.message)
        self._response_id = chunk.id or self._response_id
        self._response_model = chunk.model or self._response_model
        if chunk.usage:
            self._parse_usage(chunk.usage)
        for url in chunk.citations if isinstance(chunk.citations, list) else ():
            self._add_citation({"url": url})
        for choice in chunk.choices or ():
            if not choice.index:
                self._parse_choice(choice)

    def _parse_usage(self, usage: dict[str, Json]) -> None:
        input_tokens = get_token_count(usage, "prompt_tokens")
        output_tokens = get_token_count(usage, "completion_tokens")
        total_tokens = get_token_count(usage, "total_tokens")
        if input_tokens is not None and total_tokens is not None:
            # xAI and Gemini count reasoning tokens only in the total.
            output_tokens = max(output_tokens or 0, total_tokens - input_tokens)
        details = usage.get("prompt_tokens_details")
        cached_tokens = get_token_count(details, "cached_tokens")
        self.usage = Usage(input_tokens, output_tokens, cached_tokens, get_reported_cost(usage))
        self._reasoning_tokens = get_token_count(usage, "completion_tokens_details", "reasoning_tokens")
        self._cache_writes = {"cache_write_tokens": get_token_count(details, "cache_write_tokens")}

    def _parse_choice(self, choice: _ChatChoice) -> None:
        if choice.error:
            raise parse_stream_error(choice.error)
        if delta := choice.delta or choice.message:
            self._parse_delta(delta)
            self.has_started = True
        if choice.finish_reason or (choice.message and not choice.delta):
            self._finish_reason = (choice.finish_reason or "").lower()
            self.has_started = self.is_complete = True

    def _parse_delta(self, delta: _ChatDelta) -> None:
        # Some servers repeat the same reasoning in several fields.
        details_text = self._add_reasoning_details(delta.reasoning_details) if delta.reasoning_details else ""
        self._add_reasoning(delta.reasoning_content or delta.reasoning or details_text)
        if isinstance(delta.content, list):
            for part in delta.content:
                self._add_reasoning(_flatten_thinking(part.thinking))
                self._add_text(part.text)
        else:
            self._add_text(delta.content)
        for call_delta in delta.tool_calls or ():
            self._track_size(self._call_assembler.add_delta(call_delta))
        for annotation in delta.annotations or ():
            self._add_citation(annotation.get("url_citation"))
        self._add_refusal(delta.refusal)
        self._extra_content = delta.extra_content or self._extra_content

    def _add_text(self, text: str | None) -> None:
        if text:
            self._track_size(len(text))
            self._deltas += self._tag_parser.feed(text)

    def _add_reasoning_details(self, fragments: list[dict[str, Json]]) -> str:
        previous_size = self._details_assembler.size
        text = "".join(map(self._details_assembler.add_fragment, fragments))
        self._track_size(self._details_assembler.size - previous_size)
        return text

    def _get_finish_reason(self) -> str:
        return self._finish_reason

    def _get_stop_error(self) -> str | None:
        if self._finish_reason in _TOKEN_LIMIT_REASONS:
            return TOKEN_LIMIT_MESSAGE
        if self._finish_reason == "model_context_window_exceeded":
            return CONTEXT_LIMIT_MESSAGE
        return CONTENT_FILTER_MESSAGE if "filter" in self._finish_reason else None

    def _build_provider_data(self, message: Message) -> Json:
        fields = {
            "reasoning_details": self._details_assembler.build_blocks(),
            "extra_content": self._extra_content,
            "calls": {call.id: call.extra_content for call in self._call_assembler.calls if call.extra_content},
        }
        return {name: value for name, value in fields.items() if value} or None


class _ChatToolCall(RawToolCall):
    extra_content: Json = None


class _ToolCallAssembler:
    """Assembles tool calls from their deltas."""

    def __init__(self) -> None:
        self.calls: list[_ChatToolCall] = []
        self._latest_by_index: dict[int | None, _ChatToolCall] = {}
        self._by_index_and_id: dict[tuple[int | None, str], _ChatToolCall] = {}

    def add_delta(self, delta: _ToolCallDelta) -> int:
        """Merge `delta` into its call, and return approximately how much it adds to the response size."""
        function = delta.function or _FunctionDelta()
        fragment = to_text(function.arguments)
        if not (delta.id or function.name or fragment or delta.extra_content):
            return 0
        call = self._find_call(delta, function.name, fragment) or self._start_call(delta)
        self._latest_by_index[delta.index] = self._latest_by_index[None] = call
        call.name = call.name or function.name or ""
        call.extra_content = delta.extra_content or call.extra_content
        if fragment:
            call.argument_fragments.append(fragment)
        return len(fragment) + len(function.name or "") + len(delta.id or "") + len(to_text(delta.extra_content))

    def _find_call(self, delta: _ToolCallDelta, name: str | None, fragment: str) -> _ChatToolCall | None:
        """Return the call that `delta` continues, or None if it starts a new one."""
        if delta.id:
            return self._by_index_and_id.get((delta.index, delta.id))
        call = self._latest_by_index.get(delta.index)
        if call and name and call.name and (name != call.name or _starts_new_object(call, fragment)):
            return None
        return call

    def _start_call(self, delta: _ToolCallDelta) -> _ChatToolCall:
        call = _ChatToolCall(delta.id or "")
        self._by_index_and_id[delta.index, call.id] = call
        self.calls.append(call)
        return call


class _ReasoningDetailsAssembler:
    """Assembles the blocks of `reasoning_details` from fragments. They must be sent back complete and in order."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: list[tuple[dict[str, Json], list[str]]] = []

    def add_fragment(self, fragment: dict[str, Json]) -> str:
        """Merge `fragment` into its block, and return its plain text."""
        if not self._continues_last_block(fragment):
            self._blocks.append((dict(fragment), []))
            self.size += len(to_text(fragment))
        block, texts = self._blocks[-1]
        block.update((name, value) for name, value in fragment.items() if value)
        if text := to_text(fragment.get(_get_text_field(fragment))):
            texts.append(text)
            self.size += len(text)
        return text

    def build_blocks(self) -> list[Json]:
        return [block | {_get_text_field(block): "".join(texts)} if texts else block for block, texts in self._blocks]

    def _continues_last_block(self, fragment: dict[str, Json]) -> bool:
        if not self._blocks or "data" in fragment:  # an encrypted block is never fragmented
            return False
        block = self._blocks[-1][0]
        return all(block.get(name) == fragment.get(name) for name in ("type", "index"))


def _get_text_field(block: dict[str, Json]) -> str:
    return "summary" if block.get("type") == "reasoning.summary" else "text"


def _flatten_thinking(thinking: str | list[_ChatContentPart] | None) -> str | None:
    return "".join(part.text or "" for part in thinking) if isinstance(thinking, list) else thinking


def _starts_new_object(call: _ChatToolCall, fragment: str) -> bool:
    """Detect a second JSON object, which is the only sign of a second call of the same tool if there are no IDs."""
    return fragment.startswith("{") and bool(call.argument_fragments) and call.argument_fragments[-1].endswith("}")
