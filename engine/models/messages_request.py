"""The request builder for Anthropic's Messages API."""

from collections.abc import Set
from itertools import groupby

lazy from anthropic import transform_schema

from engine.language.nodes import ReasoningEffort
from engine.language.values import Json
from engine.models import schemas
from engine.models.endpoints import ModelEndpoint
from engine.models.reasoning import build_adaptive_thinking_fields, build_thinking_budget_fields
from engine.models.request_builder import CACHE_BREAKPOINT, COMMON_FEATURES, OptionalFeature, RequestBuilder, is_image
from engine.models.sampling import list_unsupported_parameters
from engine.models.tool_names import sanitize_tool_name
from engine.runtime.model import Attachment, Message, ModelRequest, ToolCall, ToolSpec
from engine.runtime.tool_schemas import flatten_root_schema

_DEFAULT_MAX_TOKENS = 32_000  # the API requires `max_tokens`
_LEGACY_MAX_TOKENS = 4096


class MessagesRequestBuilder(RequestBuilder):
    """Builds the body of a `/messages` request."""

    features = COMMON_FEATURES | {
        "max_tokens": OptionalFeature(r"max_tokens: \d+ > \d+", f"lowering it to {_LEGACY_MAX_TOKENS:,}"),
        "json_schema": OptionalFeature(
            f"{COMMON_FEATURES['json_schema'].error_pattern}|output.format|output_config(?!.effort)",
            COMMON_FEATURES["json_object"].workaround,
        ),
        "adaptive thinking": OptionalFeature("adaptive|effort", "using a thinking budget", takes_precedence=True),
        "cache_control": OptionalFeature("cache_control"),
        # A signature can be bound to the preceding prompt, which a new system prompt or a summary changes.
        "earlier reasoning": OptionalFeature("signature|cannot be modified", persistent=False),
        "thinking": OptionalFeature(
            "expected .?thinking", "omitting it while continuing another model's turn", persistent=False
        ),
    }

    def __init__(self, endpoint: ModelEndpoint, request: ModelRequest, rejected_features: Set[str]) -> None:
        # The API always rejects calls of tools that the request does not declare.
        super().__init__(endpoint, request, rejected_features | {"tool history"})

    def _build_fields(self) -> dict[str, Json]:
        request = self._request
        return {
            "model": self._endpoint.model,
            "max_tokens": request.model.max_tokens or self._get_default_max_tokens(),
            "system": self._add_cache_breakpoint(_build_text_blocks(self._build_system_prompt() or "")) or None,
            "messages": self._build_messages(),
            "temperature": request.model.temperature,
            "tools": [_build_tool(tool) for tool in request.tools] or None,
            "output_config": self._build_output_config(),
        }

    def _build_effort_fields(self, effort: ReasoningEffort) -> dict[str, Json]:
        if effort == "none" or self._try_use("adaptive thinking"):
            return build_adaptive_thinking_fields(effort)
        return build_thinking_budget_fields(effort, self._request.model.max_tokens or self._get_default_max_tokens())

    def _merge_extra_fields(self, fields: dict[str, Json]) -> dict[str, Json]:
        fields = super()._merge_extra_fields(fields)
        for name in list_unsupported_parameters(self._request.model):
            fields.pop(name, None)
        return {name: value for name, value in fields.items() if name != "thinking" or self._try_use(name)}

    def _get_default_max_tokens(self) -> int:
        return _DEFAULT_MAX_TOKENS if self._try_use("max_tokens") else _LEGACY_MAX_TOKENS

    def _build_output_config(self) -> Json:
        schema = self._get_response_schema()
        strict_schema = None if schema is None else schemas.to_strict_schema(schema)
        if strict_schema is None or not self._try_use("json_schema"):
            return None
        # `transform_schema` moves the constraints that the API does not support into descriptions.
        return {"format": {"type": "json_schema", "schema": transform_schema(strict_schema)}}

    def _build_messages(self) -> list[Json]:
        blocks = [
            (_get_role(message), block) for message in self._iter_history() for block in self._build_blocks(message)
        ]
        turns: list[Json] = [
            {"role": role, "content": [block for _, block in group]}
            for role, group in groupby(blocks, key=lambda pair: pair[0])
        ]
        _drop_unpaired_server_blocks(turns)
        # Cache writes cost extra, so a single-turn request, which no later request extends, is not cached.
        if turns and (self._request.tools or len(turns) > 1):
            turns[-1]["content"] = self._add_cache_breakpoint(turns[-1]["content"])
        return turns

    def _build_blocks(self, message: Message) -> list[Json]:
        if message.role == "tool":
            result = {"type": "tool_result", "tool_use_id": message.call_id, "is_error": message.failed}
            if message.attachments:
                return [result | {"content": _build_user_blocks(message)}]
            return [result | {"content": message.text if message.text.strip() else "(empty)"}]
        if message.role == "user":
            return _build_user_blocks(message)
        native_blocks = self._restore_native_turn(message, "tool_use", _build_tool_call)
        return native_blocks or [*_build_text_blocks(message.text), *map(_build_tool_call, message.tool_calls)]

    def _add_cache_breakpoint(self, blocks: list[Json]) -> list[Json]:
        """Return `blocks` with a cache breakpoint on the last one. A thinking block cannot have one."""
        if not blocks or "thinking" in blocks[-1]["type"] or not self._try_use_cache_breakpoint():
            return blocks
        return [*blocks[:-1], blocks[-1] | CACHE_BREAKPOINT]


def _drop_unpaired_server_blocks(turns: list[Json]) -> None:
    """Remove the calls of provider-side tools that have no result, and the results that have no call.

    A pause puts the two in separate messages, of which one may be summarized or rendered as text. A call in the last
    assistant turn is still pending, unless a new user prompt follows it.
    """
    assistant_turns = [turn for turn in turns if turn["role"] == "assistant"]
    blocks = [block for turn in assistant_turns for block in turn["content"]]
    if not (server_blocks := [block for block in blocks if _get_server_call_id(block)]):
        return
    call_ids = {block["id"] for block in server_blocks if "tool_use_id" not in block}
    paired_ids = call_ids & {block.get("tool_use_id") for block in server_blocks}
    if turns[-1]["role"] == "assistant" or turns[-1]["content"][-1]["type"] == "tool_result":
        paired_ids |= call_ids & {block.get("id") for block in assistant_turns[-1]["content"]}
    for turn in assistant_turns:
        retained_blocks = [
            block for block in turn["content"] if not (call_id := _get_server_call_id(block)) or call_id in paired_ids
        ]
        turn["content"] = retained_blocks or _build_text_blocks("(empty)")


def _get_server_call_id(block: Json) -> Json:
    return block.get("id") if block["type"].endswith("_tool_use") else block.get("tool_use_id")


def _build_user_blocks(message: Message) -> list[Json]:
    blocks = [*map(_build_attachment, message.attachments), *_build_text_blocks(message.text)]
    return blocks or _build_text_blocks("(empty)")


def _get_role(message: Message) -> str:
    return "assistant" if message.role == "assistant" else "user"


def _build_text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []  # the API rejects a blank block


def _build_tool(tool: ToolSpec) -> Json:
    schema = flatten_root_schema(tool.parameters)
    return {"name": sanitize_tool_name(tool.name), "description": tool.description, "input_schema": schema}


def _build_tool_call(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": sanitize_tool_name(call.name), "input": call.arguments}


def _build_attachment(attachment: Attachment) -> Json:
    source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.data}
    if is_image(attachment):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": attachment.name}
