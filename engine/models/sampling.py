"""The sampling parameters that the pinned version of Anthropic's API rejects for every Claude model."""

from engine.language.nodes import ModelSpec
from engine.models.profiles import find_profile

SAMPLING_PARAMETERS = ("temperature", "top_p", "top_k")


def list_unsupported_parameters(spec: ModelSpec) -> list[str]:
    """Return the sampling parameters that `spec` sets and that are never sent to its model.

    Other servers that implement the Messages API accept them, so the model name decides.
    """
    name = spec.name or ""
    profile = find_profile(name)
    if profile is None or (spec.api or profile.api) != "messages" or "claude" not in name.lower():
        return []
    settings = {"temperature": spec.temperature} | (spec.extra or {})
    return [name for name in SAMPLING_PARAMETERS if settings.get(name) is not None]
