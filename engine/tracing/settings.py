"""The standard `OTEL_*` environment variables."""

import os
from typing import Literal

type Signal = Literal["TRACES", "METRICS"]  # as in the names of the variables


def get_setting(*names: str) -> str:
    """Return the first non-empty variable of `names` in lower case, as the specification requires, or else ""."""
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in names)), "")


def get_exporter_names(signal: Signal) -> frozenset[str]:
    """Return the names of the exporters for `signal`. The set is empty if it is disabled."""
    names = get_setting(f"OTEL_{signal}_EXPORTER")
    # The general endpoint implies metrics only if it also receives the spans.
    uses_general_endpoint = signal == "TRACES" or "otlp" in get_exporter_names("TRACES")
    general_endpoint = uses_general_endpoint and get_setting("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not names and (general_endpoint or get_setting(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")):
        names = "otlp"
    if not names or get_setting("OTEL_SDK_DISABLED") == "true":
        return frozenset()
    return frozenset(name.strip() for name in names.split(",")) - {"none", ""}


def is_content_capture_enabled() -> bool:
    """Return whether spans may include prompts, responses, tool data and error messages."""
    return get_setting("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT") in ("true", "span_only", "span_and_event")


def read_trace_context() -> dict[str, str]:
    """Return the W3C headers that `TRACEPARENT` and `TRACESTATE` specify."""
    return {name: value for name in ("traceparent", "tracestate") if (value := os.environ.get(name.upper()))}
