"""The base class of request builders, which omit the features that a server has rejected."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from typing import ClassVar

import msgspec
from msgspec import Struct

from engine.language.nodes import ReasoningEffort
from engine.language.validation import Schema, get_schema_types
from engine.language.values import Json
from engine.models import history, schemas
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import ProviderError
from engine.runtime.model import Attachment, Message, ModelRequest, ToolCall


class OptionalFeature(Struct, frozen=True):
    """A part of a request that can be omitted or replaced if the server rejects it."""

    error_pattern: str  # matches the server error messages that reject this feature
    workaround: str | None = "omitting it"  # shown in a warning; None if nothing is lost, so no warning is needed
    persistent: bool = True  # whether a rejection also applies to later requests to the model
    takes_precedence: bool = False  # over the broader features that the same error message mentions


_OPTIONAL_FIELDS = ("temperature", "top_p", "stop", "stream_options", "tool_choice", "parallel_tool_calls", "include")
_LIST_FIELDS = ("tools", "include")  # the model's `extra` appends to these
_FORMAT_FIELD_PATTERN = "response.format|text.format|output_config.format"

COMMON_FEATURES = frozendict(
    {
        **{name: OptionalFeature(name) for name in _OPTIONAL_FIELDS},
        "json_schema": OptionalFeature(
            f"json_schema|{_FORMAT_FIELD_PATTERN}|schemas?|structured outputs?|grammar",
            "using JSON mode, with the schema in the prompt",
        ),
        "json_object": OptionalFeature(
            f"json_object|{_FORMAT_FIELD_PATTERN}|json mode", "requesting JSON in the prompt only"
        ),
        "string lengths": OptionalFeature("m(in|ax)Length", "validating them locally", takes_precedence=True),
        "tool images": OptionalFeature(
            r"(input_|invalid_)?image\w*|vision|multi.?modal|content.? must be a string",
            "omitting them",
            takes_precedence=True,
        ),
        "reasoning effort": OptionalFeature(r"(reasoning.)?effort|thinking.(type|mode)|support (thinking|reasoning)"),
        "tool history": OptionalFeature(
            r"tool.?(config|use|choice|results?)|tools", "rendering earlier tool calls as text"
        ),
    }
)

CACHE_BREAKPOINT: dict[str, Json] = {"cache_control": {"type": "ephemeral"}}

_encode_json = msgspec.json.Encoder().encode


class RequestBuilder(ABC):
    """Builds the body of one attempt at `request`, without the features named in `rejected_features`."""

    features: ClassVar[frozendict[str, OptionalFeature]]

    def __init__(self, endpoint: ModelEndpoint, request: ModelRequest, rejected_features: Set[str]) -> None:
        self._endpoint = endpoint
        self._request = request
        self._rejected_features = rejected_features
        self._used_features: set[str] = set()

    def build_body(self) -> bytes:
        """Return the JSON request body. Raises `ProviderError` if the request cannot be encoded."""
        try:
            fields = self._merge_extra_fields(self._build_fields()) | {"stream": True}
            return _encode_json(
                {name: value for name, value in fields.items() if name not in _OPTIONAL_FIELDS or self._try_use(name)}
            )
        except UnicodeEncodeError:
            raise ProviderError("fatal", "cannot be sent a prompt that is not valid Unicode") from None
        except RecursionError:
            raise ProviderError("fatal", "cannot be sent a request whose nesting exceeds the recursion limit") from None

    def find_rejected_feature(self, server_message: str) -> str | None:
        """Return the first feature that `server_message` mentions, among those that `build_body` used."""
        positions = {
            name: match.start()
            for name in sorted(self._used_features)
            if (match := re.search(rf"\b({self.features[name].error_pattern})\b", server_message, re.IGNORECASE))
        }
        return min(
            positions, key=lambda name: (not self.features[name].takes_precedence, positions[name]), default=None
        )

    @abstractmethod
    def _build_fields(self) -> dict[str, Json]:
        """Return the request fields, excluding the model's `extra`. A field whose value is None is not sent."""

    @abstractmethod
    def _build_effort_fields(self, effort: ReasoningEffort) -> dict[str, Json]:
        """Return the request fields for the model's `reasoning` setting."""

    def _try_use(self, feature: str) -> bool:
        """Return whether `feature` is available, and if so record that this request uses it."""
        if feature in self._rejected_features:
            return False
        self._used_features.add(feature)
        return True

    def _merge_extra_fields(self, fields: dict[str, Json]) -> dict[str, Json]:
        fields = {name: value for name, value in fields.items() if value is not None}
        effort = self._request.model.reasoning
        effort_fields = self._build_effort_fields(effort) if effort and self._try_use("reasoning effort") else {}
        for name, value in (*effort_fields.items(), *(self._request.model.extra or {}).items()):
            if name in ("text", "output_config", "reasoning") and name in fields and isinstance(value, dict):
                fields[name] = fields[name] | value
            elif name in _LIST_FIELDS and name in fields and isinstance(value, list):
                fields[name] = fields[name] + [item for item in value if item not in fields[name]]
            else:
                fields[name] = value
        return fields

    def _build_system_prompt(self) -> str | None:
        return schemas.build_system_prompt(self._request, abbreviate=self._endpoint.profile.abbreviates_schemas)

    def _get_response_schema(self) -> Schema | None:
        """Return None if the request has tools, because a format silently stops some servers from calling them."""
        return None if self._request.tools else self._request.schema

    def _build_openai_format(self) -> dict[str, Json] | None:
        if (schema := self._get_response_schema()) is None:
            return None
        if self._try_use("json_schema"):
            strict_schema = schemas.to_strict_schema(schema, keep_lengths=self._try_use("string lengths"))
            is_strict = strict_schema is not None
            return {"type": "json_schema", "name": "answer", "schema": strict_schema or schema, "strict": is_strict}
        if get_schema_types(schema) in ([], ["object"]) and self._try_use("json_object"):
            return {"type": "json_object"}
        return None

    def _iter_history(self) -> Iterator[Message]:
        messages = history.drop_stale_reasoning(self._request.messages, self._endpoint.name)
        while messages and messages[-1].unfinished and not self._can_restore_turn(messages[-1]):
            messages = messages[:-1]  # only the model that paused a turn can continue it, so the turn restarts
        if any(map(history.has_tool_images, messages)) and not self._try_use("tool images"):
            messages = [history.drop_tool_images(message) for message in messages]
        has_undeclared_tools = not self._request.tools and any(message.tool_calls for message in messages)
        if has_undeclared_tools and not self._try_use("tool history"):
            return history.render_tool_calls_as_text(messages)
        return history.normalize_call_ids(messages, self._endpoint.name, self._endpoint.profile.call_id_pattern)

    def _try_use_cache_breakpoint(self) -> bool:
        """Return whether to add a cache breakpoint. A `cache_control` in the model's `extra` replaces them all."""
        return "cache_control" not in (self._request.model.extra or {}) and self._try_use("cache_control")

    def _can_restore_turn(self, message: Message) -> bool:
        provider_data = message.provider_data if message.origin == self._endpoint.name else None
        if not (provider_data and provider_data.get(self._endpoint.api)):
            return False
        return provider_data["of"] == history.compute_checksum(message) and self._try_use("earlier reasoning")

    def _restore_native_turn(
        self, message: Message, call_part_type: str, build_call: Callable[[ToolCall], Json]
    ) -> list[Json] | None:
        """Return the parts of `message` as this model produced them, including reasoning, in their original order.

        Each part of type `call_part_type` is a placeholder, which `build_call` completes from the next tool call.
        Returns None if another model produced `message`, if it was edited, or if the server rejects earlier reasoning.
        """
        if not self._can_restore_turn(message):
            return None
        parts = message.provider_data[self._endpoint.api]
        calls = map(build_call, message.tool_calls)
        return [part | next(calls) if part["type"] == call_part_type else part for part in parts]


def encode_arguments(call: ToolCall) -> str:
    """Return the arguments of `call` as JSON text."""
    return _encode_json(call.arguments).decode()


def to_data_url(attachment: Attachment) -> str:
    """Return the content of `attachment` as a Base64 `data:` URL."""
    return f"data:{attachment.media_type};base64,{attachment.data}"


def is_image(attachment: Attachment) -> bool:
    """Return whether `attachment` is an image rather than a document."""
    return attachment.media_type.startswith("image/")
