"""OpenTelemetry spans and metrics of runs. OpenTelemetry is imported only if the standard variables enable one."""

import logging
import os
from functools import cache
from typing import Any

lazy from opentelemetry import metrics as otel_metrics
lazy from opentelemetry import trace

from engine.language.errors import format_install_hint
from engine.ledger.history import RunHistory
from engine.tracing.settings import Signal, get_exporter_names, is_content_capture_enabled
lazy from engine.tracing.export import create_meter_provider, create_tracer_provider
lazy from engine.tracing.metrics import OperationMetrics, get_operation_metrics
lazy from engine.tracing.spans import RunTracer

_logger = logging.getLogger("engine")


def create_run_tracer(history: RunHistory, session: str | None) -> RunTracer | None:
    """Return a tracer for the run with this `history` and `session`, or None if spans and metrics are disabled."""
    instruments = get_instruments()
    return RunTracer(*instruments, history, session, is_content_capture_enabled()) if instruments else None


def get_instruments() -> tuple[trace.Tracer, OperationMetrics | None] | None:
    """Return the OpenTelemetry tracer and the metrics, or None if both are disabled.

    A configuration error logs a warning and disables them; it never fails the run.
    """
    tracer_provider: trace.TracerProvider | None = _find_provider("TRACES")
    tracer = tracer_provider.get_tracer("engine") if tracer_provider else None
    if not tracer and get_exporter_names("TRACES"):  # metrics would repeat the warning about the configuration
        return None
    meter_provider = _find_provider("METRICS")
    if not (tracer or meter_provider):
        return None
    metrics = get_operation_metrics(meter_provider) if meter_provider else None
    return tracer or trace.NoOpTracer(), metrics


def _find_provider(signal: Signal) -> Any:
    if not (exporter_names := get_exporter_names(signal)):
        return None
    settings = frozenset((name, value) for name, value in os.environ.items() if name.startswith("OTEL_"))
    return _get_global_provider(signal) or _get_private_provider(signal, exporter_names, settings)


def _get_global_provider(signal: Signal) -> object:
    """Return the provider that the host application has set, if any."""
    try:
        provider = trace.get_tracer_provider() if signal == "TRACES" else otel_metrics.get_meter_provider()
    except ImportError:  # from the lazy import
        return None
    return None if "Proxy" in type(provider).__name__ else provider  # the class of the metrics proxy is private


@cache
def _get_private_provider(signal: Signal, exporter_names: frozenset[str], _settings: object) -> object:
    """Return a provider that is not registered globally, since that is left to the host application.

    `_settings` is part of the cache key, because each machine may have its own `.env` file.
    """
    subject = "tracing" if signal == "TRACES" else "the export of metrics"
    try:
        return create_tracer_provider(exporter_names) if signal == "TRACES" else create_meter_provider(exporter_names)
    except ImportError:
        hint = format_install_hint("otel")
        _logger.warning("%s is disabled: the OTEL_* variables require the `otel` extra; %s", subject, hint)
    except Exception as error:  # the SDK and its exporters raise many exception types for an invalid setting
        _logger.warning("%s is disabled: invalid OTEL_* variable: %s", subject, error)
    return None
