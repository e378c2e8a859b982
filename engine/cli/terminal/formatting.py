"""Human-readable durations, timestamps, token counts and costs."""

import time

from engine.cli.terminal.output import format_count
from engine.runtime.model import Usage


def format_cost(cost: float) -> str:
    """Return `cost` in dollars, with more decimals for small amounts."""
    if cost >= 1 or not cost:
        return f"${cost:,.2f}"
    return f"${cost:.4f}" if cost >= 0.001 else f"${cost:.6f}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in milliseconds, seconds or minutes, depending on its magnitude."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"


def format_timestamp(unix_time: float) -> str:
    """Return `unix_time` as a local date and time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def format_duration_and_usage(seconds: float, usage: Usage) -> str:
    """Return the duration, token count and cost on one line, omitting unknown values."""
    parts = [format_duration(seconds)]
    if usage.tokens is not None:
        parts.append(format_count(usage.tokens, "token"))
    if usage.cost is not None:
        parts.append(format_cost(usage.cost))
    return " · ".join(parts)


def format_usage(total: Usage, call_usages: list[Usage]) -> list[str]:
    """Return the token count and the cost of `total`, each marked as a lower bound unless every call reported it."""
    has_missing_calls = len(call_usages) < total.model_calls
    tokens = None if total.tokens is None else format_count(total.tokens, "token")
    cost = None if total.cost is None else format_cost(total.cost)
    return [
        _format_amount(tokens, "tokens", has_missing_calls or any(usage.tokens is None for usage in call_usages)),
        _format_amount(cost, "cost", has_missing_calls or any(usage.cost is None for usage in call_usages)),
    ]


def _format_amount(amount: str | None, name: str, is_lower_bound: bool) -> str:
    if amount is None:
        return f"{name} unknown"
    return f"at least {amount}" if is_lower_bound else amount
