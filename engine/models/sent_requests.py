"""Rebuilding what a provider was sent, from a model request and a recorded attempt."""

from engine.language.nodes import ModelSpec
from engine.language.walk import flatten_fallbacks
from engine.models import schemas
from engine.models.profiles import find_profile
from engine.runtime.model import ModelRequest
from engine.runtime.model_attempts import ModelAttempt


def find_attempted_model(spec: ModelSpec, attempt: ModelAttempt) -> ModelSpec:
    """Return `spec` or the fallback of it that `attempt` used."""
    candidates = [model for model in flatten_fallbacks(spec) if model.name == attempt.model]
    same_server = (
        model for model in candidates if model.base_url and attempt.url.startswith(model.base_url.rstrip("/"))
    )
    default_server = (model for model in candidates if not model.base_url)
    return next(same_server, None) or next(default_server, ModelSpec(attempt.model))


def rebuild_system_prompt(request: ModelRequest, attempt: ModelAttempt | None) -> str | None:
    """Return the system prompt as it was sent. A custom client gets the schema separately, and no instruction."""
    if not (settings := attempt or find_profile(request.model.name or "")):
        return request.system
    return schemas.build_system_prompt(request, abbreviate=settings.abbreviates_schemas)
