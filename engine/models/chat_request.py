"""The request builder for the Chat Completions API."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from engine.language.nodes import ReasoningEffort
from engine.language.values import Json
from engine.models.reasoning import build_chat_effort_fields
from engine.models.request_builder import (
    CACHE_BREAKPOINT,
    COMMON_FEATURES,
    OptionalFeature,
    RequestBuilder,
    encode_arguments,
    is_image,
    to_data_url,
)
from engine.models.tool_names import sanitize_tool_name
from engine.runtime.model import Attachment, Message, ToolCall, ToolSpec
from engine.runtime.tool_schemas import flatten_root_schema

_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")
_REQUIRED_FIELD_PATTERN = re.compile(r"missing|must be passed", re.IGNORECASE)


class ChatRequestBuilder(RequestBuilder):
    """Builds the body of a `/chat/completions` request."""

    features = COMMON_FEATURES | {
        **{name: OptionalFeature(name) for name in _REASONING_FIELDS},
        "cache_control": OptionalFeature("cache_control"),
        # A gateway relays this error from Anthropic.
        "earlier reasoning": OptionalFeature("invalid .?signature", persistent=False),
        "stream_options": OptionalFeature("stream_options|include_usage"),
        "max_tokens": OptionalFeature("max_tokens", "sending `max_completion_tokens` instead"),
        "system": OptionalFeature("system|developer instructions?", "moving the system prompt into the first message"),
    }

    def find_rejected_feature(self, server_message: str) -> str | None:
        if _REQUIRED_FIELD_PATTERN.search(server_message):  # the server requires reasoning, rather than rejecting it
            self._used_features.difference_update(_REASONING_FIELDS)
        return super().find_rejected_feature(server_message)

    def _build_fields(self) -> dict[str, Json]:
        spec = self._request.model
        use_max_tokens = spec.max_tokens is None or self._try_use("max_tokens")
        return {
            "model": self._endpoint.model,
            "messages": self._add_cache_breakpoints(self._build_messages()),
            "stream_options": {"include_usage": True},
            "temperature": spec.temperature,
            "max_tokens" if use_max_tokens else "max_completion_tokens": spec.max_tokens,
            "tools": [_build_tool(tool) for tool in self._request.tools] or None,
            "response_format": self._build_response_format(),
        }

    def _build_effort_fields(self, effort: ReasoningEffort) -> dict[str, Json]:
        return build_chat_effort_fields(self._endpoint, effort)

    def _build_response_format(self) -> Json:
        response_format = self._build_openai_format()
        if response_format and "schema" in response_format:
            format_type = response_format.pop("type")
            return {"type": format_type, "json_schema": response_format}
        return response_format

    def _build_messages(self) -> list[Json]:
        messages = list(_move_tool_images(self._iter_history()))
        system_prompt = self._build_system_prompt()
        if system_prompt is None:
            prefix = []
        elif self._try_use("system"):
            prefix = [{"role": "system", "content": system_prompt}]
        elif messages and messages[0].role == "user":
            first_message = messages.pop(0)
            prefix = [_build_user_message(f"{system_prompt}\n\n{first_message.text}", first_message.attachments)]
        else:
            prefix = [_build_user_message(system_prompt, ())]
        return [*prefix, *map(self._build_message, messages)]

    def _add_cache_breakpoints(self, messages: list[Json]) -> list[Json]:
        """Mark the system prompt and the end of a history for Claude on OpenRouter, which caches nothing otherwise."""
        endpoint = self._endpoint
        if "claude" not in endpoint.model or not (
            endpoint.name.startswith("openrouter:") or endpoint.host == "openrouter.ai"
        ):
            return messages
        marked_messages = [message for message in messages[:1] if message["role"] == "system"]
        if self._request.tools or len(self._request.messages) > 1:
            marked_messages += messages[-1:]
        for message in marked_messages:
            if (content := message["content"]) and self._try_use_cache_breakpoint():
                parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
                message["content"] = [*parts[:-1], parts[-1] | CACHE_BREAKPOINT]
        return messages

    def _build_message(self, message: Message) -> Json:
        if message.role == "user":
            return _build_user_message(message.text, message.attachments)
        if message.role == "tool":
            return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
        turn: dict[str, Json] = {"role": "assistant", "content": message.text}
        if message.tool_calls:
            profile = self._endpoint.profile
            calls = [_build_tool_call(call) for call in message.tool_calls]
            calls[0] |= profile.call_defaults
            turn |= {"content": message.text or None, "tool_calls": calls, **profile.turn_defaults}
        has_own_reasoning = (message.reasoning or message.provider_data) and message.origin == self._endpoint.name
        if has_own_reasoning and self._try_use("earlier reasoning"):
            self._add_reasoning(message, turn)
        return turn

    def _add_reasoning(self, message: Message, turn: Json) -> None:
        provider_data = message.provider_data or {}
        for name in ("reasoning_details", "extra_content"):
            if name in provider_data and self._try_use(name):
                turn[name] = provider_data[name]
        field = self._endpoint.profile.reasoning_field
        if message.reasoning and field and "reasoning_details" not in turn and self._try_use(field):
            turn[field] = message.reasoning
        for call in turn.get("tool_calls", ()):
            if call["id"] in provider_data.get("calls", ()) and self._try_use("extra_content"):
                call["extra_content"] = provider_data["calls"][call["id"]]


def _move_tool_images(messages: Iterable[Message]) -> Iterator[Message]:
    """Yield `messages`, with each turn's tool results followed by their images: a tool message holds only text."""
    for role, group in groupby(messages, key=lambda message: message.role):
        turn = list(group)
        yield from turn
        for result in turn if role == "tool" else ():
            if result.attachments:
                text = f"The tool call {result.call_id} returned these images."
                yield Message("user", text, attachments=result.attachments)


def _build_tool(tool: ToolSpec) -> Json:
    parameters = flatten_root_schema(tool.parameters)
    function = {"name": sanitize_tool_name(tool.name), "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _build_tool_call(call: ToolCall) -> Json:
    function = {"name": sanitize_tool_name(call.name), "arguments": encode_arguments(call)}
    return {"id": call.id, "type": "function", "function": function}


def _build_user_message(text: str, attachments: tuple[Attachment, ...]) -> Json:
    content = [*map(_build_attachment, attachments), {"type": "text", "text": text}] if attachments else text
    return {"role": "user", "content": content}


def _build_attachment(attachment: Attachment) -> Json:
    if is_image(attachment):
        return {"type": "image_url", "image_url": {"url": to_data_url(attachment)}}
    return {"type": "file", "file": {"filename": attachment.name, "file_data": to_data_url(attachment)}}
