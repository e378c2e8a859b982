"""Three small requests that verify a model's text, structured and tool responses."""

import time
from collections.abc import AsyncIterator, Callable

import msgspec
from msgspec import Struct

from engine.language.nodes import ModelSpec
from engine.language.values import format_preview
from engine.runtime.events import Notice
from engine.runtime.model import Done, Error, Message, ModelRequest, ToolSpec, Usage
from engine.runtime.model_client import ModelBackend, StreamEvent

_CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER_TOOL = ToolSpec("get_weather", "Return the current weather in a city.", _CITY_SCHEMA)


class ProbeResult(Struct, frozen=True):
    """The outcome of one request. `warnings` are its retries and the parameters that the server rejected."""

    name: str
    passed: bool
    detail: str
    warnings: list[str]


class _CityAnswer(Struct):
    city: str


async def run_probes(backend: ModelBackend, spec: ModelSpec) -> AsyncIterator[ProbeResult]:
    """Send each probe to the model `spec`, and yield its result. They stop if the text request fails."""
    text_request = ModelRequest(spec, "Answer briefly.", [Message("user", "Say hello.")])
    yield (result := await _run_probe(backend, "text", text_request, _find_text_error))
    if not result.passed:
        return
    question = Message("user", "Which city is the capital of France?")
    structured_request = ModelRequest(spec, None, [question], schema=_CITY_SCHEMA)
    yield await _run_probe(backend, "structured", structured_request, _find_structure_error)
    instruction = Message("user", "Call get_weather for Paris.")
    yield await _run_probe(backend, "tool", ModelRequest(spec, None, [instruction], [_WEATHER_TOOL]), _find_call_error)


async def _run_probe(
    backend: ModelBackend, name: str, request: ModelRequest, find_error: Callable[[Message], str | None]
) -> ProbeResult:
    events: list[StreamEvent] = []
    start_time = time.monotonic()
    response: Done | Error = await backend.complete_request(request, events.append)
    failure = response.message if isinstance(response, Error) else find_error(response.message)
    detail = failure or f"{time.monotonic() - start_time:.1f} s, {_format_usage(response.usage)}"
    return ProbeResult(name, not failure, detail, [event.message for event in events if isinstance(event, Notice)])


def _find_text_error(message: Message) -> str | None:
    return None if message.text.strip() else "the response has no text"


def _find_structure_error(message: Message) -> str | None:
    try:
        msgspec.json.decode(message.text, type=_CityAnswer)
    except msgspec.DecodeError:
        return f"the response is not JSON that matches the schema: {format_preview(message.text)}"
    return None


def _find_call_error(message: Message) -> str | None:
    if any(call.name == _WEATHER_TOOL.name and "city" in call.arguments for call in message.tool_calls):
        return None
    return "the response has no valid tool call; agents on this model may need `protocol: json` or `protocol: text`"


def _format_usage(usage: Usage) -> str:
    tokens = "no token counts" if usage.tokens is None else f"{usage.tokens:,} tokens"
    return f"{tokens}, {'no known price' if usage.cost is None else f'${usage.cost:.6f}'}"
