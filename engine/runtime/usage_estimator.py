"""Upper bounds on the usage of model calls that have not been made yet."""

from msgspec import Struct

from engine.runtime.model import ModelRequest, Usage

DEFAULT_MAX_TOKENS = 32_768  # assumed for a model that has no `max_tokens`, until one of its responses is longer
_DEFAULT_OUTPUT_PRICE = 100 / 1_000_000  # US dollars per token, assumed until a response has a cost
_MAX_PRICE_RATIO = 10  # of an output token to an input token


class _ModelStatistics(Struct):
    """The maximums over one model's responses."""

    output_tokens: int = 0
    excess_input_tokens: int = 0  # over the request's own bound: a server can add a prompt of its own
    output_price: float | None = None


class UsageEstimator:
    """Bounds the usage of a request by its length and `max_tokens`.

    Prices are derived from earlier responses, so custom clients and Temporal workflows need no price list.
    """

    def __init__(self) -> None:
        self._statistics: dict[str | None, _ModelStatistics] = {}  # by model name

    def estimate_max_usage(self, request: ModelRequest, max_input_tokens: int) -> Usage:
        """Return the most that `request` is expected to use. The bound is wider until its model has responded."""
        statistics = self._statistics.get(request.model.name) or _ModelStatistics(0, DEFAULT_MAX_TOKENS)
        output_tokens = max(request.model.max_tokens or DEFAULT_MAX_TOKENS, statistics.output_tokens)
        usage = Usage(max_input_tokens + statistics.excess_input_tokens, output_tokens)
        price = _DEFAULT_OUTPUT_PRICE if statistics.output_price is None else statistics.output_price
        return usage + Usage(cost=price * _weigh_tokens(usage))

    def estimate_cost(self, request: ModelRequest, usage: Usage) -> float | None:
        """Return the cost of the tokens in `usage`, or None if no response of the model has had a cost."""
        statistics = self._statistics.get(request.model.name)
        if statistics is None or statistics.output_price is None:
            return None
        return statistics.output_price * _weigh_tokens(usage)

    def record_usage(self, request: ModelRequest, max_input_tokens: int, usage: Usage) -> None:
        """Update the bounds with the `usage` of the response to `request`."""
        statistics = self._statistics.setdefault(request.model.name, _ModelStatistics())
        excess_input_tokens = (usage.input_tokens or 0) - max_input_tokens
        statistics.excess_input_tokens = max(statistics.excess_input_tokens, excess_input_tokens)
        statistics.output_tokens = max(statistics.output_tokens, usage.output_tokens or 0)
        if usage.cost is not None:
            statistics.output_price = max(statistics.output_price or 0, usage.cost / max(_weigh_tokens(usage), 1))


def _weigh_tokens(usage: Usage) -> float:
    """Return the fewest output tokens that can cost as much as `usage`."""
    uncached_tokens = (usage.input_tokens or 0) - (usage.cached_tokens or 0)
    return (usage.output_tokens or 0) + uncached_tokens / _MAX_PRICE_RATIO
