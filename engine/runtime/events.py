"""The events that a run emits to its listeners. The runtime itself prints nothing."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from engine.language.nodes import ToolProtocol
from engine.language.values import Json, to_snake_case
from engine.runtime.model import Message, ModelRequest, Usage
from engine.runtime.pauses import Request


class Event(Struct, frozen=True, kw_only=True, tag_field="type", tag=to_snake_case):
    """The base class of events. In JSON, `type` is the class name in snake case."""

    address: str = ""
    step: str | None = None


type EventListener = Callable[[Event], object]


class RunStarted(Event, frozen=True):
    """A run started or resumed."""

    run_id: str
    machine: str
    spent: Usage  # the usage before this resume


class RunFinished(Event, frozen=True):
    """A run completed, failed, paused or was interrupted."""

    run_id: str
    status: str
    output: Json
    error: Json
    usage: Usage
    seconds: float
    requests: Sequence[Request] = ()  # the pending requests of a paused run


class StepStarted(Event, frozen=True):
    """A step started."""

    verb: str


class StepFinished(Event, frozen=True):
    """A step produced `output`, or failed with `error`."""

    output: Json = None
    error: Json = None


class ModelCalled(Event, frozen=True):
    """A request is about to be sent to a model."""

    request: ModelRequest
    protocol: ToolProtocol = "native"


class TextDelta(Event, frozen=True):
    """A streamed fragment of a model's text."""

    text: str


class ReasoningDelta(Event, frozen=True):
    """A streamed fragment of a model's reasoning."""

    text: str


class Notice(Event, frozen=True):
    """A warning for the user. With `restart`, the response starts again and its earlier deltas must be discarded."""

    message: str
    restart: bool = False


class ModelAnswered(Event, frozen=True):
    """A model returned a complete response."""

    message: Message
    usage: Usage


class ToolCalled(Event, frozen=True):
    """A tool or a machine is about to be called."""

    tool: str
    arguments: Json


class ToolProgress(Event, frozen=True):
    """A running tool reported `text`, which is one or more complete lines. It is not recorded."""

    tool: str
    text: str


class Observation(Event, frozen=True):
    """A call of a tool or a machine produced `output`, or failed with `error`."""

    tool: str
    output: Json = None
    error: Json = None


def strip_request_messages(event: Event) -> Event:
    """Return `event` without its request's messages, which would make an event stream quadratic in the turn count."""
    return replace(event, request=replace(event.request, messages=())) if isinstance(event, ModelCalled) else event
