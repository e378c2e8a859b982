"""The histograms of the GenAI semantic conventions."""

from functools import cache

from opentelemetry.metrics import Histogram, MeterProvider

from engine.tracing.conventions import Attributes, drop_none

_CALL_SECONDS_BUCKETS = [0.01 * 2**exponent for exponent in range(14)]
_RUN_SECONDS_BUCKETS = [1, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200]
_TOKEN_BUCKETS = [4**exponent for exponent in range(14)]

# The other span attributes, such as ids, would create a time series per run.
_DIMENSIONS = (
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.response.model",
    "gen_ai.tool.name",
    "gen_ai.workflow.name",
    "server.address",
    "server.port",
    "error.type",
)


class OperationMetrics:
    """Records the duration and token usage of model calls, and the duration of tool calls and runs."""

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("engine")

        def create_histogram(name: str, unit: str, buckets: list[float] | list[int]) -> Histogram:
            return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=buckets)

        self._durations = {
            "chat": create_histogram("gen_ai.client.operation.duration", "s", _CALL_SECONDS_BUCKETS),
            "execute_tool": create_histogram("gen_ai.execute_tool.duration", "s", _CALL_SECONDS_BUCKETS),
            "invoke_workflow": create_histogram("gen_ai.invoke_workflow.duration", "s", _RUN_SECONDS_BUCKETS),
        }
        self._first_chunk = create_histogram("gen_ai.client.operation.time_to_first_chunk", "s", _CALL_SECONDS_BUCKETS)
        self._token_usage = create_histogram("gen_ai.client.token.usage", "{token}", _TOKEN_BUCKETS)

    def record_operation(self, attributes: Attributes, seconds: float) -> None:
        """Record an operation that took `seconds`, given the final `attributes` of its span."""
        if not (duration := self._durations.get(str(attributes.get("gen_ai.operation.name")))):
            return
        dimensions = drop_none({name: attributes.get(name) for name in _DIMENSIONS})
        duration.record(seconds, dimensions)
        if isinstance(first_chunk_seconds := attributes.get("gen_ai.response.time_to_first_chunk"), float):
            self._first_chunk.record(first_chunk_seconds, dimensions)
        for token_type in ("input", "output"):
            if isinstance(token_count := attributes.get(f"gen_ai.usage.{token_type}_tokens"), int):
                self._token_usage.record(token_count, dimensions | {"gen_ai.token.type": token_type})


@cache
def get_operation_metrics(provider: MeterProvider) -> OperationMetrics:
    """Return the instruments on `provider`, which all runs share."""
    return OperationMetrics(provider)
