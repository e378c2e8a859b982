"""Encoding a turn's updates as AG-UI events."""

from collections.abc import AsyncIterator, Iterator
from uuid import uuid4

from ag_ui import core as ag_ui
from starlette.exceptions import HTTPException

from engine.language.values import to_json
from engine.runtime.address import is_within
from engine.serve.chat.errors import format_error_code
from engine.serve.chat.interrupts import build_interrupt
from engine.serve.chat.service import describe_failure
from engine.serve.chat.updates import (
    MessageDiscarded,
    MessageEnded,
    TextAppended,
    ToolRequested,
    ToolReturned,
    TurnEnded,
    Update,
)


class AgUiEncoder:
    """Encodes the response to `run_input`, which started or resumed the stored run `run_id`."""

    def __init__(self, run_input: ag_ui.RunAgentInput, run_id: str) -> None:
        self._input = run_input
        self._run_id = run_id
        self._messages = list(run_input.messages)  # the client's complete messages, for a snapshot
        self._message_id: str | None = None  # of the open message
        self._text_parts: list[str] = []
        self._open_call_addresses: set[str] = set()

    async def encode_stream(self, batches: AsyncIterator[list[Update]]) -> AsyncIterator[list[bytes]]:
        """Yield the JSON of the events for each of `batches`, after `RUN_STARTED`."""
        metadata = {"engineRunId": self._run_id}
        started = ag_ui.RunStartedEvent(thread_id=self._input.thread_id, run_id=self._input.run_id, metadata=metadata)
        yield [_encode_event(started)]
        async for batch in batches:
            yield [_encode_event(event) for update in batch for event in self._convert_update(update)]

    def _convert_update(self, update: Update) -> Iterator[ag_ui.BaseEvent]:
        match update:
            case TextAppended():
                yield from self._append_text(update.text)
            case MessageEnded():
                yield from self._end_message()
            case MessageDiscarded():
                yield from self._end_message()
                self._messages.pop()
                yield ag_ui.MessagesSnapshotEvent(messages=self._messages)
            case ToolRequested():
                yield from self._send_tool_call(update)
            case ToolReturned():
                self._open_call_addresses.discard(update.address)
                call_id = self._format_call_id(update.address)
                message = ag_ui.ToolMessage(id=str(uuid4()), tool_call_id=call_id, content=update.content)
                self._messages.append(message)
                yield ag_ui.ToolCallResultEvent(message_id=message.id, tool_call_id=call_id, content=update.content)
            case TurnEnded():
                yield from self._end_message()
                yield from self._end_run(update)

    def _append_text(self, text: str) -> Iterator[ag_ui.BaseEvent]:
        if self._message_id is None:
            self._message_id = str(uuid4())
            yield ag_ui.TextMessageStartEvent(message_id=self._message_id, role="assistant")
        self._text_parts.append(text)
        yield ag_ui.TextMessageContentEvent(message_id=self._message_id, delta=text)

    def _end_message(self) -> Iterator[ag_ui.BaseEvent]:
        if self._message_id:
            yield ag_ui.TextMessageEndEvent(message_id=self._message_id)
            self._messages.append(ag_ui.AssistantMessage(id=self._message_id, content="".join(self._text_parts)))
            self._message_id = None
            self._text_parts.clear()

    def _send_tool_call(self, call: ToolRequested) -> Iterator[ag_ui.BaseEvent]:
        call_id = self._format_call_id(call.address)
        function = ag_ui.FunctionCall(name=call.name, arguments=to_json(call.arguments))
        message = ag_ui.AssistantMessage(id=str(uuid4()), tool_calls=[ag_ui.ToolCall(id=call_id, function=function)])
        self._messages.append(message)
        self._open_call_addresses.add(call.address)
        yield ag_ui.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=call.name, parent_message_id=message.id)
        yield ag_ui.ToolCallArgsEvent(tool_call_id=call_id, delta=function.arguments)
        yield ag_ui.ToolCallEndEvent(tool_call_id=call_id)

    def _end_run(self, end: TurnEnded) -> Iterator[ag_ui.BaseEvent]:
        if end.text is None:
            code, message = describe_failure(end.run)
            yield ag_ui.RunErrorEvent(message=message, code=code)
            return
        outcome: ag_ui.RunFinishedOutcome = ag_ui.RunFinishedSuccessOutcome(pending_tool_call_ids=[])
        if end.answerable_requests:
            interrupts = [
                build_interrupt(self._run_id, request, self._find_call_id(request.address) if request.tool else None)
                for request in end.answerable_requests
            ]
            outcome = ag_ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif end.run.requests:
            yield from self._append_text(end.text)
            yield from self._end_message()
        yield ag_ui.RunFinishedEvent(
            thread_id=self._input.thread_id, run_id=self._input.run_id, result=end.run.output, outcome=outcome
        )

    def _find_call_id(self, request_address: str) -> str | None:
        addresses = (address for address in self._open_call_addresses if is_within(request_address, address))
        return next(map(self._format_call_id, addresses), None)

    def _format_call_id(self, address: str) -> str:
        """Return an id that is unique in the thread and stable across resumes, which a model's own ids are not."""
        return f"{self._run_id}:{address}"


def encode_rejection(run_input: ag_ui.RunAgentInput, error: HTTPException) -> list[bytes]:
    """Return the JSON of the events that reject `run_input`."""
    return [
        _encode_event(ag_ui.RunStartedEvent(thread_id=run_input.thread_id, run_id=run_input.run_id)),
        _encode_event(ag_ui.RunErrorEvent(message=error.detail, code=format_error_code(error.status_code))),
    ]


def _encode_event(event: ag_ui.BaseEvent) -> bytes:
    return event.model_dump_json(by_alias=True).encode()
