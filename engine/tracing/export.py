"""Export of spans and metrics as configured by the `OTEL_*` variables, for a process that has no global providers."""

import atexit
import logging
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from threading import Event, Thread
from typing import Any, ClassVar

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExporter, MetricExportResult, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from engine.tracing.settings import Signal, get_setting

_DEFAULT_FLUSH_TIMEOUT_MS = 2000  # at exit, since the last successful export
_DEFAULT_QUEUE_SIZE = 65_536  # spans; a fast loop overflows the SDK's default of 2,048
_OTLP_ENTRY_POINTS = frozendict({"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"})

_logger = logging.getLogger("engine")


def create_tracer_provider(exporter_names: Collection[str]) -> TracerProvider:
    """Return a provider that sends spans to each of `exporter_names`, and flushes them at exit.

    Raise `ImportError` if an OTLP exporter is not installed, and `ValueError` for an invalid setting.
    """
    provider = TracerProvider(resource=_create_resource(), shutdown_on_exit=False)
    flush_timeout = _read_flush_timeout()
    exporters = [_create_exporter("TRACES", name) for name in sorted(exporter_names)]  # before any thread is started
    queue_size = None if get_setting("OTEL_BSP_MAX_QUEUE_SIZE") else _DEFAULT_QUEUE_SIZE
    for exporter in exporters:
        monitor = _ExportMonitor("spans", flush_timeout, should_warn=True)
        processor = BatchSpanProcessor(_MonitoredSpanExporter(exporter, monitor), max_queue_size=queue_size)
        monitor.flush_at_exit(processor.shutdown)
        provider.add_span_processor(processor)
    return provider


def create_meter_provider(exporter_names: Collection[str]) -> MeterProvider:
    """Like `create_tracer_provider`, for metrics."""
    # Many backends behind the general endpoint accept only spans, which is no reason for a warning.
    should_warn = bool(get_setting("OTEL_METRICS_EXPORTER", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"))
    monitor = _ExportMonitor("metrics", _read_flush_timeout(), should_warn)
    exporters = [_create_exporter("METRICS", name) for name in sorted(exporter_names)]
    readers = [PeriodicExportingMetricReader(_MonitoredMetricExporter(exporter, monitor)) for exporter in exporters]
    provider = MeterProvider(readers, _create_resource(), shutdown_on_exit=False)
    monitor.flush_at_exit(provider.shutdown)
    return provider


def _read_flush_timeout() -> float:
    timeout_ms = get_setting("OTEL_BSP_EXPORT_TIMEOUT") or str(_DEFAULT_FLUSH_TIMEOUT_MS)
    if not timeout_ms.isdecimal():
        raise ValueError(f"OTEL_BSP_EXPORT_TIMEOUT must be a non-negative integer of milliseconds, not {timeout_ms!r}")
    return int(timeout_ms) / 1000


def _create_resource() -> Resource:
    resource = Resource.create()
    is_unnamed = str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
    return resource.merge(Resource({SERVICE_NAME: "engine"})) if is_unnamed else resource


def _create_exporter(signal: Signal, name: str) -> Any:
    if name == "otlp":
        protocol = (
            get_setting(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
        )
        if protocol not in _OTLP_ENTRY_POINTS:
            raise ValueError(f"the OTLP protocol must be `http/protobuf` or `grpc`, not {protocol!r}")
        name = _OTLP_ENTRY_POINTS[protocol]
    options = {"out": sys.__stderr__} if name == "console" else {}  # standard output is reserved for the result
    for entry_point in entry_points(group=f"opentelemetry_{signal.lower()}_exporter", name=name):
        return entry_point.load()(**options)
    if name in _OTLP_ENTRY_POINTS.values():
        raise ImportError(name)
    raise ValueError(f"OTEL_{signal}_EXPORTER contains {name!r}, but no such exporter is installed")


class _LastMessageHandler(logging.Handler):
    """Captures the exporters' log line for each retry, and retains the last one for a single warning."""

    last_message = "no response"

    def emit(self, record: logging.LogRecord) -> None:
        self.last_message = record.getMessage()


class _ExportMonitor:
    """Warns once about failed exports. At exit it waits until none has succeeded for `flush_timeout` seconds."""

    # Shared, so that all exporters flush concurrently.
    _exit_event: ClassVar[Event] = Event()
    _exit_time: ClassVar[float] = 0

    def __init__(self, subject: str, flush_timeout: float, should_warn: bool) -> None:
        self._subject = subject
        self._flush_timeout = flush_timeout
        self._should_warn = should_warn
        self._last_success_time = 0.0
        self._log_handler = _LastMessageHandler(logging.WARNING)
        logging.getLogger("opentelemetry.exporter").addHandler(self._log_handler)

    def record_export(self, succeeded: bool) -> None:
        if succeeded:
            self._last_success_time = time.monotonic()
        elif self._should_warn:
            self._should_warn = False
            message = self._log_handler.last_message
            _logger.warning("cannot export %s to the OpenTelemetry collector: %r", self._subject, message)

    def flush_at_exit(self, shut_down: Callable[[], object]) -> None:
        # The SDK's `shutdown` has no timeout, so a thread calls it. None can be started during interpreter shutdown.
        thread = Thread(target=lambda: self._exit_event.wait() and shut_down(), name="engine-tracing", daemon=True)
        thread.start()
        atexit.register(self._wait_for_flush, thread)

    def _wait_for_flush(self, thread: Thread) -> None:
        _ExportMonitor._exit_time = self._exit_time or time.monotonic()
        self._exit_event.set()
        with suppress(KeyboardInterrupt):
            while thread.is_alive() and (remaining_seconds := self._get_remaining_seconds()) > 0:
                thread.join(remaining_seconds)
        if thread.is_alive():
            self.record_export(succeeded=False)

    def _get_remaining_seconds(self) -> float:
        return max(self._last_success_time, self._exit_time) + self._flush_timeout - time.monotonic()


class _MonitoredSpanExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter, monitor: _ExportMonitor) -> None:
        self._exporter = exporter
        self._monitor = monitor

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export(spans)
        self._monitor.record_export(result is SpanExportResult.SUCCESS)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _MonitoredMetricExporter(MetricExporter):
    def __init__(self, exporter: MetricExporter, monitor: _ExportMonitor) -> None:
        super().__init__(exporter._preferred_temporality, exporter._preferred_aggregation)
        self._exporter = exporter
        self._monitor = monitor

    def export(self, *arguments: Any, **options: Any) -> MetricExportResult:
        result = self._exporter.export(*arguments, **options)
        self._monitor.record_export(result is MetricExportResult.SUCCESS)
        return result

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return self._exporter.force_flush(timeout_millis)

    def shutdown(self, *arguments: Any, **options: Any) -> None:
        self._exporter.shutdown(*arguments, **options)
