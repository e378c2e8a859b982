"""Model providers: a request builder and a response parser per wire format, and a profile per provider."""

from engine.models.providers import ProviderRouter

__all__ = ["ProviderRouter"]
