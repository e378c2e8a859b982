"""The mapping of the `reasoning` setting to the request fields of each wire format."""

from engine.language.nodes import ReasoningEffort
from engine.language.values import Json
from engine.models.endpoints import ModelEndpoint

_MIN_THINKING_BUDGET = 1024  # Anthropic's minimum
_THINKING_BUDGETS = frozendict(low=_MIN_THINKING_BUDGET, medium=4096, high=16_000, max=24_000)


def build_chat_effort_fields(endpoint: ModelEndpoint, effort: ReasoningEffort) -> dict[str, Json]:
    """Return the Chat Completions fields for `effort`."""
    return endpoint.profile.effort_fields.get(effort, {"reasoning_effort": effort})


def build_responses_effort_fields(endpoint: ModelEndpoint, effort: ReasoningEffort) -> dict[str, Json]:
    """Return the Responses fields for `effort`, whose levels are those of the provider's Chat Completions."""
    fields = build_chat_effort_fields(endpoint, effort)
    return {"reasoning": fields.get("reasoning") or {"effort": fields.get("reasoning_effort", effort)}}


def build_adaptive_thinking_fields(effort: ReasoningEffort) -> dict[str, Json]:
    """Return the Messages fields for `effort`."""
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}


def build_thinking_budget_fields(effort: ReasoningEffort, max_tokens: int) -> dict[str, Json]:
    """Return the Messages fields for a model without adaptive thinking. The budget is part of `max_tokens`."""
    budget = min(_THINKING_BUDGETS.get(effort, 0), max_tokens * 3 // 4)
    return {"thinking": {"type": "enabled", "budget_tokens": budget}} if budget >= _MIN_THINKING_BUDGET else {}
