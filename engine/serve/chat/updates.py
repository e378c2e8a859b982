"""Reducing a run's events to the updates that a chat client may see."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from engine.language.values import Json, to_text
from engine.runtime.address import format_tool_call_suffix
from engine.runtime.agent import prompts
from engine.runtime.agent.handoff_graph import TRANSFER_TOOL_PREFIX
from engine.runtime.events import Event, ModelAnswered, ModelCalled, Notice, Observation, TextDelta
from engine.runtime.pauses import Request
from engine.serve.chat.answer_steps import AnswerSteps
from engine.serve.event_broadcaster import Gap
from engine.serve.schemas import RunDetail


class TextAppended(Struct, frozen=True):
    """Extends the open assistant message, or opens one."""

    text: str


class MessageEnded(Struct, frozen=True):
    """Closes the open message."""


class MessageDiscarded(Struct, frozen=True):
    """Invalidates the open message, because its model request was restarted and gave other text."""


class ToolRequested(Struct, frozen=True):
    """The answering agent calls a tool. `arguments` exclude those that the author fixed."""

    address: str
    name: str
    arguments: Json


class ToolReturned(Struct, frozen=True):
    """The result of the call at `address`."""

    address: str
    content: str


class TurnEnded(Struct, frozen=True):
    """The last update. `text` is the answer or a description of the pause, and None if `run` gave neither."""

    run: RunDetail
    text: str | None
    answerable_requests: Sequence[Request]


type Update = TextAppended | MessageEnded | MessageDiscarded | ToolRequested | ToolReturned | TurnEnded


class UpdateFilter:
    """Converts the events of one run. Only the steps that `answer_steps` marks as streamable produce updates."""

    def __init__(self, answer_steps: AnswerSteps) -> None:
        self._answer_steps = answer_steps
        self._request_address: str | None = None  # of the model request whose deltas are forwarded
        self._can_call_tools = False  # otherwise a response with a tool call is rejected and repaired
        self._sent_parts: list[str] = []  # of the open message
        self._leading_whitespace = ""  # withheld, because a blank answer is repaired
        self._is_suspended = False  # deltas no longer continue `_sent_parts`

    def convert_event(self, event: Event) -> Iterator[Update]:
        """Yield the updates for `event`."""
        match event:
            case TextDelta() if event.address == self._request_address and not self._is_suspended:
                yield from self._append_text(event.text)
            case ModelCalled() if self._answer_steps.is_streamable(event.address):
                is_plain_text = event.protocol == "native" and event.request.system != prompts.SUMMARISE
                self._request_address = event.address if is_plain_text else None
                self._can_call_tools = bool(event.request.tools) or event.protocol != "native"
                self._leading_whitespace = ""
            case Notice(restart=True) if event.address == self._request_address:
                self._is_suspended = bool(self._sent_parts)
                self._leading_whitespace = ""
            case Gap():
                self._is_suspended = True
            case ModelAnswered() if event.message.tool_calls and self._answer_steps.is_streamable(event.address):
                if not self._can_call_tools:
                    return
                if event.address == self._request_address:
                    yield from self.complete_message(event.message.text if event.message.text.strip() else "")
                for index, call in enumerate(event.message.tool_calls):
                    if not call.name.startswith(TRANSFER_TOOL_PREFIX):
                        yield ToolRequested(event.address + format_tool_call_suffix(index), call.name, call.arguments)
            case Observation() if self._answer_steps.is_streamable(event.address):
                if not event.tool.startswith(TRANSFER_TOOL_PREFIX):  # an error's message can reveal internals
                    content = {"error": event.error["kind"]} if event.error else event.output
                    yield ToolReturned(event.address, to_text(content))

    def complete_message(self, text: str) -> Iterator[Update]:
        """Yield the updates after which the open message is closed and equals `text`."""
        sent_text = "".join(self._sent_parts)
        if not text.startswith(sent_text):
            yield MessageDiscarded()
            sent_text = ""
        if remainder := text.removeprefix(sent_text):
            yield TextAppended(remainder)
        if text:
            yield MessageEnded()
        self._sent_parts.clear()
        self._is_suspended = False

    def _append_text(self, delta: str) -> Iterator[Update]:
        if not self._sent_parts and not delta.strip():
            self._leading_whitespace += delta
        elif delta:
            self._sent_parts.append(self._leading_whitespace + delta)
            self._leading_whitespace = ""
            yield TextAppended(self._sent_parts[-1])
