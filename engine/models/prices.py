"""Cost calculation from the price lists bundled with `genai-prices`, without network access."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from msgspec.structs import replace
lazy import genai_prices

from engine.language.nodes import ModelPrice
from engine.models.endpoints import ModelEndpoint
from engine.runtime.model import Usage


def is_priced(endpoint: ModelEndpoint) -> bool:
    """Return whether the cost of a response from `endpoint` can be determined."""
    return endpoint.profile.is_free or endpoint.profile.reports_cost or _get_price_list_id(endpoint) is not None


def add_cost(endpoint: ModelEndpoint, usage: Usage, cache_writes: Mapping[str, int | None]) -> Usage:
    """Return `usage` with its cost, or unchanged if that cannot be determined. Only `price` overrides a reported cost.

    `cache_writes` holds additional token counts, keyed by the field names of `genai_prices.Usage`.
    """
    if endpoint.price:
        return _apply_price(usage, endpoint.price)
    if usage.cost is not None:
        return usage
    if endpoint.profile.is_free:
        return replace(usage, cost=0.0)
    if usage.input_tokens is None or usage.output_tokens is None or not (price_list_id := _get_price_list_id(endpoint)):
        return usage
    cache_counts = {"cache_read_tokens": usage.cached_tokens, **cache_writes}
    counts = genai_prices.Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, **cache_counts)
    try:
        price = genai_prices.calc_price(counts, _get_listed_name(endpoint), provider_id=price_list_id)
    except ValueError:  # the token counts are inconsistent
        return usage
    return replace(usage, cost=float(price.total_price))


def _apply_price(usage: Usage, price: ModelPrice) -> Usage:
    """Return `usage` with its cost at the model's own `price`, or unchanged if a token count is unknown."""
    if usage.input_tokens is None or usage.output_tokens is None:
        return usage
    cached_tokens = min(usage.cached_tokens or 0, usage.input_tokens)
    cached_price = price.input if price.cached_input is None else price.cached_input
    input_cost = (usage.input_tokens - cached_tokens) * price.input + cached_tokens * cached_price
    return replace(usage, cost=(input_cost + usage.output_tokens * price.output) / 1_000_000)


def _get_listed_name(endpoint: ModelEndpoint) -> str:
    """Return the model's name without the publisher prefix that Vertex AI requires."""
    return endpoint.model.removeprefix("google/") if endpoint.profile.cloud == "google" else endpoint.model


def _get_price_list_id(endpoint: ModelEndpoint) -> str | None:
    profile = endpoint.profile
    default_id = profile.price_list_id if re.match(profile.priced_model_pattern, endpoint.model) else None
    return _find_price_list(endpoint.url, default_id, _get_listed_name(endpoint))


@lru_cache(maxsize=256)
def _find_price_list(url: str, default_id: str | None, model: str) -> str | None:
    """Return the ID of the price list that has `model`: that of the host of `url`, or else `default_id`.

    An unknown host is assumed to be a gateway to the provider. For a self-hosted model on plain HTTP, `genai_prices`
    is not imported.
    """
    if url.startswith("https:"):
        with suppress(LookupError):
            return genai_prices.calc_price(genai_prices.Usage(), model, provider_api_url=url).provider.id
    if default_id:
        with suppress(LookupError):
            return genai_prices.calc_price(genai_prices.Usage(), model, provider_id=default_id).provider.id
    return None
