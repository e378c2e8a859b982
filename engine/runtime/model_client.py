"""The interfaces through which a run calls models."""

from collections.abc import AsyncIterator, Callable
from typing import Protocol, runtime_checkable

from engine.runtime.events import Notice, ReasoningDelta, TextDelta
from engine.runtime.model import Done, Error, ModelRequest, ToolCall

StreamEvent = TextDelta | ReasoningDelta | Notice  # not a `type` statement, so that `isinstance` accepts it
type StreamListener = Callable[[StreamEvent], object]
type ModelEvent = StreamEvent | ToolCall | Done | Error


@runtime_checkable
class ModelClient(Protocol):
    """The public interface for a custom model."""

    def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        """Yield deltas and tool calls, then `Done` with the complete message or `Error` with the partial one."""
        ...


class ModelBackend(Protocol):
    """The internal interface: the built-in providers, or an adapter around a `ModelClient`."""

    async def complete_request(self, request: ModelRequest, emit: StreamListener) -> Done | Error:
        """Send `request`, pass streamed output to `emit`, and return the final response."""
        ...
