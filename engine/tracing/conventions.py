"""Conversion of events to span names and attributes, following the GenAI semantic conventions."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from engine.language.values import Json, to_json
from engine.runtime.events import (
    Event,
    ModelAnswered,
    ModelCalled,
    Notice,
    Observation,
    RunStarted,
    StepStarted,
    ToolCalled,
)
from engine.runtime.model import Message, ModelRequest, ResponseMetadata, Usage

type AttributeValue = str | bool | int | float | tuple[str, ...]
type Attributes = dict[str, AttributeValue | None]  # an attribute whose value is None is omitted
type StartEvent = RunStarted | StepStarted | ModelCalled | ToolCalled

# The other names are the same as ours.
_PROVIDER_NAMES = frozendict(
    azure="azure.ai.openai",
    bedrock="aws.bedrock",
    gemini="gcp.gemini",
    mistral="mistral_ai",
    vertex="gcp.vertex_ai",
    xai="x_ai",
)


def describe_span(event: StartEvent) -> tuple[str, Attributes]:
    """Return the name and initial attributes of the span that `event` starts."""
    match event:
        case RunStarted():
            return _describe_operation("invoke_workflow", "gen_ai.workflow.name", event.machine)
        case StepStarted():
            return _format_span_name(event.verb, event.step), {"engine.step.verb": event.verb}
        case ToolCalled():
            return _describe_operation("execute_tool", "gen_ai.tool.name", event.tool, {"gen_ai.tool.type": "function"})
        case ModelCalled(request=request):
            provider, model = _split_model_name(request.model.name or "")
            request_attributes: Attributes = {
                "gen_ai.provider.name": provider,
                "gen_ai.request.temperature": request.model.temperature,
                "gen_ai.request.max_tokens": request.model.max_tokens,
                "gen_ai.output.type": "json" if request.schema else None,
            }
            return _describe_operation("chat", "gen_ai.request.model", model, request_attributes)


def describe_agent_span(step_id: str | None) -> tuple[str, Attributes]:
    """Return the name and additional attributes of the span of an `ask` step that has tools."""
    return _describe_operation("invoke_agent", "gen_ai.agent.name", step_id)


def get_response_attributes(event: ModelAnswered) -> Attributes:
    """Return the token usage and the responding model, which may be a fallback. A server may report a version."""
    provider, model = _split_model_name(origin) if (origin := event.message.origin) else (None, None)
    return {"gen_ai.provider.name": provider, "gen_ai.response.model": model} | get_usage_attributes(event.usage)


def get_metadata_attributes(metadata: ResponseMetadata | None) -> Attributes:
    """Return what the server reported about a response, and the server's address."""
    if metadata is None:
        return {}
    url = urlsplit(metadata.server_url or "")
    return {
        "gen_ai.response.id": metadata.response_id,
        "gen_ai.response.model": metadata.model,
        "gen_ai.response.finish_reasons": (metadata.finish_reason,) if metadata.finish_reason else None,
        "gen_ai.usage.cache_creation.input_tokens": metadata.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": metadata.reasoning_tokens,
        "server.address": url.hostname,
        "server.port": url.port or {"http": 80, "https": 443}.get(url.scheme),
    }


def drop_none(attributes: Attributes) -> dict[str, AttributeValue]:
    """Return the `attributes` that have a value."""
    return {name: value for name, value in attributes.items() if value is not None}


def get_usage_attributes(usage: Usage) -> Attributes:
    """Return the token counts and the cost of `usage`."""
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "engine.cost": usage.cost,
    }


def get_content_attributes(event: Event) -> Attributes:
    """Return the user, model and tool content of `event`, which is exported only if content capture is enabled."""
    match event:
        case ModelCalled():
            return _get_request_content(event.request)
        case ModelAnswered(message=message):
            finish_reason = "tool_call" if message.tool_calls else "stop"
            return {"gen_ai.output.messages": to_json([_convert_message(message) | {"finish_reason": finish_reason}])}
        case ToolCalled():
            return {"gen_ai.tool.call.arguments": to_json(event.arguments)}
        case Observation(error=None):
            return {"gen_ai.tool.call.result": to_json(event.output)}
        case Notice():
            return {"engine.notice.message": event.message}
    return {}


def _describe_operation(
    operation: str, subject_key: str, subject: str | None, extra_attributes: Attributes | None = None
) -> tuple[str, Attributes]:
    attributes = {"gen_ai.operation.name": operation, subject_key: subject, **(extra_attributes or {})}
    return _format_span_name(operation, subject), attributes


def _format_span_name(operation: str, subject: str | None) -> str:
    return f"{operation} {subject}" if subject else operation


def _split_model_name(name: str) -> tuple[str, str]:
    provider, _, model = name.partition(":")
    return _PROVIDER_NAMES.get(provider, provider), model or provider


def _get_request_content(request: ModelRequest) -> Attributes:
    tools = [
        {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in request.tools
    ]
    return {
        "gen_ai.system_instructions": to_json([_make_part("text", request.system)]) if request.system else None,
        "gen_ai.input.messages": to_json(list(map(_convert_message, request.messages))),
        "gen_ai.tool.definitions": to_json(tools) if tools else None,
    }


def _convert_message(message: Message) -> dict[str, Json]:
    return {"role": message.role, "parts": list(_iter_message_parts(message))}


def _iter_message_parts(message: Message) -> Iterator[Json]:
    if message.reasoning:
        yield _make_part("reasoning", message.reasoning)
    if message.role == "tool":
        yield {"type": "tool_call_response", "id": message.call_id, "response": message.text}
    elif message.text:
        yield _make_part("text", message.text)
    for call in message.tool_calls:
        yield {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.malformed or call.arguments}
    for attachment in message.attachments:  # without its bytes, which are too large for a collector
        yield {"type": "attachment", "name": attachment.name, "mime_type": attachment.media_type}


def _make_part(part_type: str, text: str) -> Json:
    return {"type": part_type, "content": text}
