"""The request builder for OpenAI's Responses API."""

from engine.language.nodes import ReasoningEffort
from engine.language.values import Json
from engine.models.reasoning import build_responses_effort_fields
from engine.models.request_builder import (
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


class ResponsesRequestBuilder(RequestBuilder):
    """Builds the body of a `/responses` request. The server stores nothing, so each body contains the full history."""

    features = COMMON_FEATURES | {
        "include": OptionalFeature("include|encrypted content is not supported", workaround=None),
        "earlier reasoning": OptionalFeature(r"(invalid_)?encrypted.content|rs_\w+", persistent=False),
    }

    def _build_fields(self) -> dict[str, Json]:
        spec = self._request.model
        system_prompt = self._build_system_prompt()
        response_format = self._build_openai_format()
        # JSON mode requires the word "JSON" in `input` and ignores `instructions`, so the system prompt is an item.
        prefix = [{"role": "system", "content": system_prompt}] if system_prompt else []
        return {
            "model": self._endpoint.model,
            "input": prefix + [item for message in self._iter_history() for item in self._build_items(message)],
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "temperature": spec.temperature,
            "max_output_tokens": spec.max_tokens,
            "tools": [_build_tool(tool) for tool in self._request.tools] or None,
            "text": response_format and {"format": response_format},
        }

    def _build_effort_fields(self, effort: ReasoningEffort) -> dict[str, Json]:
        return build_responses_effort_fields(self._endpoint, effort)

    def _merge_extra_fields(self, fields: dict[str, Json]) -> dict[str, Json]:
        fields = super()._merge_extra_fields(fields)
        # `extra` has the Chat Completions name if the server redirected the request from that API.
        if "reasoning_effort" in fields and "reasoning" not in (self._request.model.extra or {}):
            fields["reasoning"] = fields.get("reasoning", {}) | {"effort": fields.pop("reasoning_effort")}
        return fields

    def _build_items(self, message: Message) -> list[Json]:
        if message.role == "tool":
            return [{"type": "function_call_output", "call_id": message.call_id, "output": _build_content(message)}]
        if message.role == "user":
            return [{"role": "user", "content": _build_content(message)}]
        if native_items := self._restore_native_turn(message, "function_call", _build_tool_call):
            return native_items
        text_items = [{"role": "assistant", "content": message.text}] if message.text else []
        return [*text_items, *map(_build_tool_call, message.tool_calls)]


def _build_content(message: Message) -> Json:
    if not message.attachments:
        return message.text
    return [*map(_build_attachment, message.attachments), {"type": "input_text", "text": message.text}]


def _build_tool(tool: ToolSpec) -> Json:
    return {
        "type": "function",
        "name": sanitize_tool_name(tool.name),
        "description": tool.description,
        "parameters": flatten_root_schema(tool.parameters),
        "strict": False,  # strict mode would make every argument required
    }


def _build_tool_call(call: ToolCall) -> Json:
    name = sanitize_tool_name(call.name)
    return {"type": "function_call", "call_id": call.id, "name": name, "arguments": encode_arguments(call)}


def _build_attachment(attachment: Attachment) -> Json:
    if is_image(attachment):
        return {"type": "input_image", "image_url": to_data_url(attachment), "detail": "auto"}
    return {"type": "input_file", "filename": attachment.name, "file_data": to_data_url(attachment)}
