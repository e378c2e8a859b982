"""Conversion of one run's events and effects to nested spans."""

import logging
import time
from contextvars import ContextVar
from typing import Any, Literal

from msgspec import Struct, field
from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from engine.language.errors import EngineError
from engine.language.values import Json
from engine.ledger.history import RunHistory
from engine.ledger.replay import RunSuspended
from engine.runtime import events
from engine.runtime.address import format_tool_call_suffix
from engine.runtime.effects import (
    AsyncOperation,
    BranchRunner,
    CallModel,
    CallTool,
    Effect,
    EffectHandler,
    EffectLocation,
    HandlerWrapper,
    PromptUser,
    RequestApproval,
)
from engine.runtime.model import Done, ModelCallError
from engine.tracing import conventions
from engine.tracing.conventions import Attributes, StartEvent, drop_none
from engine.tracing.metrics import OperationMetrics
from engine.tracing.settings import read_trace_context

_logger = logging.getLogger("engine")


class _SpanFrame(Struct):
    """A run, step or call that has started and not yet ended."""

    event: StartEvent
    parent: _SpanFrame | None
    start_time_ns: int = field(default_factory=time.time_ns)
    previous_context: context.Context = field(default_factory=context.get_current)
    span: Span | None = None  # None while a resumed run replays recorded effects
    has_streamed: bool = False
    late_attributes: Attributes = {}  # known only after the span has started


# A listener is called in the task that emits the event, so each concurrent branch has its own stack of frames.
_current_frame: ContextVar[_SpanFrame | None] = ContextVar("current_frame", default=None)


class RunTracer:
    """Creates the spans of one run. Register `handle_event` as a listener, and apply `wrap_handler` to the handler.

    Calls replayed from `history` get no span and no `metrics`. Content is included only with `capture_content`.
    """

    def __init__(
        self,
        tracer: Tracer,
        metrics: OperationMetrics | None,
        history: RunHistory,
        session: str | None,
        capture_content: bool,
    ) -> None:
        self._tracer = tracer
        self._metrics = metrics
        self._capture_content = capture_content
        self._is_resumed = bool(history.persisted_count)
        final_addresses = {address for address, record in history.current_records.items() if record.is_final}
        # Unpersisted records are the replies passed to this resume, which no earlier trace contains.
        reply_addresses = {record.address for record in history.records[history.persisted_count :]}
        self._pending_replays = final_addresses - reply_addresses
        self._common_attributes: Attributes = {"gen_ai.conversation.id": session}
        self._tool_call_ids: dict[str, str] = {}  # by address
        self._root_frame: _SpanFrame | None = None
        self._caller_frame: _SpanFrame | None = None  # in another run, if one of its tools started this run

    def wrap_handler(self, handler: EffectHandler) -> EffectHandler:
        """Return `handler` wrapped to trace failed model calls and interrupted steps, which emit no event."""
        return _TracingHandler(handler, self)

    def handle_event(self, event: events.Event) -> None:
        """Start, annotate or end the span that `event` belongs to."""
        frame = _current_frame.get()
        match event:
            case events.RunStarted():
                self._common_attributes["engine.run.id"] = event.run_id
                self._caller_frame = frame
                self._root_frame = self._push_frame(event, None)
                self._activate_span(self._root_frame).set_attribute("engine.run.resumed", self._is_resumed)
            case events.StepStarted() | events.ModelCalled() | events.ToolCalled():
                self._push_frame(event, frame)
            case events.StepFinished():
                self._pop_matching_frame(events.StepStarted, event, event.error)
            case events.Observation():
                self._pop_matching_frame(events.ToolCalled, event, event.error)
            case events.ModelAnswered():
                for index, call in enumerate(event.message.tool_calls):
                    self._tool_call_ids[event.address + format_tool_call_suffix(index)] = call.id
                self._pop_matching_frame(events.ModelCalled, event, None, conventions.get_response_attributes(event))
            case events.RunFinished() if self._root_frame:
                self._unwind_frames(self._root_frame, "paused" if event.status == "paused" else "cancelled")
                self._pop_frame(self._root_frame, event.error, {"engine.run.status": event.status})
                _current_frame.set(self._caller_frame)
            case events.TextDelta() | events.ReasoningDelta() if frame and frame.span and not frame.has_streamed:
                frame.has_streamed = True
                elapsed_seconds = (time.time_ns() - frame.start_time_ns) / 1e9
                frame.late_attributes["gen_ai.response.time_to_first_chunk"] = elapsed_seconds
            case events.Notice() if frame and frame.span and not self._pending_replays:
                frame.span.add_event("engine.notice", drop_none(self._get_content_attributes(event)))

    async def trace_effect(self, effect: Effect[Any], handler: EffectHandler) -> Any:
        """Pass `effect` to `handler`. A live call starts any deferred spans, and a failed model call ends its own."""
        frame = _current_frame.get()
        if effect.location.address in self._pending_replays:
            self.mark_replayed(effect.location.address)
        elif frame and isinstance(effect, CallModel | CallTool | PromptUser | RequestApproval):
            self._activate_span(frame)
        try:
            result = await handler.handle_effect(effect)
        except EngineError as error:
            if frame and isinstance(frame.event, events.ModelCalled):
                if isinstance(error, ModelCallError):
                    frame.late_attributes |= conventions.get_usage_attributes(error.usage)
                    frame.late_attributes |= conventions.get_metadata_attributes(error.metadata)
                self._pop_frame(frame, error.to_json(), {})
            raise
        if frame and isinstance(result, Done):
            frame.late_attributes |= conventions.get_metadata_attributes(result.metadata)
        return result

    async def trace_operation(self, operation: AsyncOperation) -> Json:
        """Await `operation`. If it raises, end the spans that it left open."""
        outer_frame = _current_frame.get()
        try:
            return await operation()
        except BaseException as error:
            self._unwind_frames(outer_frame, "paused" if isinstance(error, RunSuspended) else "cancelled")
            raise

    def mark_replayed(self, address: str) -> None:
        """Record that the run has reached `address`. New spans are deferred until all records have been reached."""
        self._pending_replays.discard(address)

    def _push_frame(self, event: StartEvent, parent: _SpanFrame | None) -> _SpanFrame:
        frame = _SpanFrame(event, parent)
        _current_frame.set(frame)
        if not self._pending_replays:
            self._activate_span(frame)
        return frame

    def _pop_frame(self, frame: _SpanFrame, error: Json, attributes: Attributes) -> None:
        _current_frame.set(frame.parent)
        if span := frame.span:
            final_attributes = drop_none(attributes | {"error.type": error["kind"] if error else None})
            final_attributes |= drop_none(frame.late_attributes)
            span.set_attributes(final_attributes)
            if self._metrics and not isinstance(frame.event, events.StepStarted):
                seconds = (time.time_ns() - frame.start_time_ns) / 1e9
                self._metrics.record_operation(conventions.describe_span(frame.event)[1] | final_attributes, seconds)
            if error:
                # An error message may quote a prompt, a response or a tool result.
                span.set_status(StatusCode.ERROR, error["message"] if self._capture_content else None)
            span.end()
        context.attach(frame.previous_context)

    def _pop_matching_frame(
        self, start_class: type[StartEvent], event: events.Event, error: Json, attributes: Attributes | None = None
    ) -> None:
        """Pop the current frame if an event of `start_class` pushed it at the address of `event`."""
        frame = _current_frame.get()
        if frame and isinstance(frame.event, start_class) and frame.event.address == event.address:
            self._pop_frame(frame, error, (attributes or {}) | self._get_content_attributes(event))

    def _unwind_frames(self, outer_frame: _SpanFrame | None, reason: Literal["paused", "cancelled"]) -> None:
        while (frame := _current_frame.get()) and frame is not outer_frame:
            self._pop_frame(frame, None, {"engine.stopped": reason})

    def _activate_span(self, frame: _SpanFrame) -> Span:
        """Make the span of `frame` current, so that spans created by a tool or a model client become its children."""
        span = frame.span or self._start_span(frame)
        context.attach(trace.set_span_in_context(span))
        return span

    def _start_span(self, frame: _SpanFrame) -> Span:
        event = frame.event
        name, attributes = conventions.describe_span(event)
        attributes |= self._common_attributes | self._get_content_attributes(event)
        attributes |= {"engine.address": event.address or None, "engine.step.id": event.step}
        parent_span = frame.parent and (frame.parent.span or self._start_span(frame.parent))
        kind = SpanKind.INTERNAL
        if isinstance(event, events.ToolCalled):
            attributes["gen_ai.tool.call.id"] = self._tool_call_ids.pop(event.address, None)
        elif isinstance(event, events.ModelCalled):
            kind = SpanKind.CLIENT
            if parent_span and (event.request.tools or event.protocol != "native"):
                _rename_to_agent_span(parent_span, event.step)
        parent_context = trace.set_span_in_context(parent_span) if parent_span else _get_caller_context()
        try:
            frame.span = self._tracer.start_span(
                name, parent_context, kind, drop_none(attributes), start_time=frame.start_time_ns
            )
        except Exception:  # the SDK catches exceptions from an application's processors, but not from its sampler
            _logger.exception("the tracer provider failed to start span %r; the run continues", name)
            frame.span = trace.INVALID_SPAN
        return frame.span

    def _get_content_attributes(self, event: events.Event) -> Attributes:
        return conventions.get_content_attributes(event) if self._capture_content else {}


class _TracingHandler(HandlerWrapper):
    """Routes effects, branches and timeouts through a `RunTracer`."""

    def __init__(self, inner: EffectHandler, tracer: RunTracer) -> None:
        super().__init__(inner)
        self._tracer = tracer

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        return await self._tracer.trace_effect(effect, self.inner)

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        self._tracer.mark_replayed(location.address)
        return await self.inner.run_branches(
            location, lambda index: self._tracer.trace_operation(lambda: run_branch(index)), branch_count, concurrency
        )

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        self._tracer.mark_replayed(location.address)
        return await self.inner.run_with_timeout(
            location, seconds, timeout_error, lambda: self._tracer.trace_operation(operation)
        )


def _rename_to_agent_span(ask_span: Span, step_id: str | None) -> None:
    """Rename the span of an `ask` step. Only its first model request reveals that it has tools."""
    name, attributes = conventions.describe_agent_span(step_id)
    ask_span.update_name(name)
    ask_span.set_attributes(drop_none(attributes))


def _get_caller_context() -> context.Context:
    """Return the context of the application's current span, or else the one that `TRACEPARENT` specifies."""
    current_context = context.get_current()
    if trace.get_current_span().get_span_context().is_valid:
        return current_context
    return TraceContextTextMapPropagator().extract(read_trace_context(), current_context)
