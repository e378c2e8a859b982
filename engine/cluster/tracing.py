"""Tracing inside a workflow. A replay recreates the same spans, and only those that end live are exported."""

from copy import copy
from random import Random
from typing import Any, cast

from opentelemetry import context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, Tracer
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Tracer as ApiTracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from temporalio import workflow

from engine.ledger.history import RunHistory
from engine.tracing.metrics import OperationMetrics
from engine.tracing.settings import is_content_capture_enabled
from engine.tracing.spans import RunTracer


def create_workflow_tracer(
    tracer: ApiTracer, metrics: OperationMetrics | None, history: RunHistory, trace_context: dict[str, str]
) -> RunTracer:
    """Return a `RunTracer` with replay-safe forms of `tracer` and `metrics`, under the span in `trace_context`."""
    context.attach(TraceContextTextMapPropagator().extract(trace_context))
    return RunTracer(
        cast(ApiTracer, _WorkflowTracer(tracer)) if isinstance(tracer, Tracer) else tracer,
        cast(OperationMetrics, _LiveMetrics(metrics)) if metrics else None,
        history,
        history.configs[-1].session,
        is_content_capture_enabled(),
    )


class _LiveMetrics:
    def __init__(self, metrics: OperationMetrics) -> None:
        self._metrics = metrics

    def record_operation(self, *arguments: Any) -> None:
        if not workflow.unsafe.is_replaying():
            self._metrics.record_operation(*arguments)


class _WorkflowTracer:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = copy(tracer)
        self._tracer.id_generator = _SeededIdGenerator(workflow.info().run_id)
        self._tracer.span_processor = cast(Any, _LiveSpanProcessor(tracer.span_processor))

    def start_span(self, *arguments: Any, **options: Any) -> Any:
        if workflow.unsafe.is_replaying():
            options["start_time"] = workflow.time_ns()
        return self._tracer.start_span(*arguments, **options)


class _SeededIdGenerator(IdGenerator):
    """A span that one worker starts and another one ends keeps its id, so its children keep their parent."""

    def __init__(self, seed: str) -> None:
        self._random = Random(seed)

    def generate_span_id(self) -> int:
        return self._random.randrange(1, 1 << 64)

    def generate_trace_id(self) -> int:
        return self._random.randrange(1, 1 << 128)


class _LiveSpanProcessor(SpanProcessor):
    def __init__(self, processor: SpanProcessor) -> None:
        self._processor = processor

    def on_start(self, span: Span, parent_context: context.Context | None = None) -> None:
        self._processor.on_start(span, parent_context)

    def on_end(self, span: ReadableSpan) -> None:
        if not workflow.unsafe.is_replaying():
            self._processor.on_end(span)
