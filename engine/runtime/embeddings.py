"""Turning texts into vectors, with the embedded model or a provider's, under a run's budget."""

import asyncio
import logging
import os
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct
lazy import huggingface_hub
lazy import model2vec_rs
lazy import numpy as np
lazy from numpy.typing import NDArray

from engine.language.errors import EngineError, format_install_hint
from engine.language.extras import find_missing_module
from engine.runtime.model import CHARACTERS_PER_TOKEN, Usage
from engine.runtime.redaction.redactor import Redactor

if TYPE_CHECKING:  # that module imports this one
    from engine.runtime.effects import EffectLocation

type Vectors = NDArray[np.float32]  # one row per text, of unit length, so that a dot product is the cosine similarity

logger = logging.getLogger("engine")
DEFAULT_LOCAL_REPOSITORY = "minishlab/potion-base-8M"
_MODEL_FILENAMES = ("config.json", "tokenizer.json", "model.safetensors")
_LOCAL_BATCH_SIZE = 2_048
_PROVIDER_BATCH_SIZE = 96  # within every provider's limit for one request


class EmbeddingResponse(Struct, frozen=True):
    """A provider's vectors, in the order of the texts."""

    vectors: list[list[float]]
    usage: Usage


class EmbeddingBackend(Protocol):
    """Sends embedding requests to providers."""

    async def request_embeddings(self, model: str, texts: Sequence[str]) -> EmbeddingResponse:
        """Embed `texts` with `model`, which is `provider:name`. Raises a `model` error on failure."""
        ...


class Embedder:
    """Embeds texts for the effect at `location`. Without `backend`, only local models are available.

    A model is `local`, `local:ORG/REPO` or `provider:name`. A local one uses no budget. All the requests of one effect
    to a provider count as one model call, and their tokens and cost count against its budgets as each one returns.
    """

    def __init__(self, backend: EmbeddingBackend | None, redactor: Redactor, location: EffectLocation) -> None:
        self._backend = backend
        self._redactor = redactor
        self._tracker = location.budget_tracker
        self._address = location.address
        self._has_counted_call = False

    async def embed_texts(self, model: str, texts: Sequence[str]) -> Vectors:
        """Return the vectors of `texts`, which must not be empty. Raises a `model` or a `budget` error."""
        if _is_local(model):
            return await asyncio.to_thread(lambda: _load_local_model(model).encode(list(texts), normalize=True))
        rows = []
        for start in range(0, len(texts), _PROVIDER_BATCH_SIZE):
            rows += await self._request_vectors(model, texts[start : start + _PROVIDER_BATCH_SIZE])
        vectors = np.array(rows, np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors

    async def _request_vectors(self, model: str, texts: Sequence[str]) -> list[list[float]]:
        if not self._backend:
            raise EngineError("model", f"`{model}` embeddings are not available on a cluster; use `local` or `none`")
        tracker = self._tracker
        if tracker.must_wait():
            await tracker.wait_for_capacity()
        tracker.check_model_budget(is_new_call=not self._has_counted_call)
        if not self._has_counted_call:
            self._has_counted_call = True
            tracker.count_model_call()
            tracker.add_embedding_usage(self._address, model, Usage())
        estimate = Usage(sum(map(len, texts)) // CHARACTERS_PER_TOKEN, 0)
        with tracker.reserve_usage(estimate):
            response = await self._backend.request_embeddings(model, self._redactor.redact(list(texts)))
        usage = response.usage if response.usage.tokens is not None else response.usage + estimate
        tracker.add_embedding_usage(self._address, model, usage)
        if usage.cost is None and (cost_tracker := tracker.find_limiting_tracker("cost")):
            raise cost_tracker.create_error(f"{cost_tracker.owner} has a `cost` budget, but {model} has no known price")
        return response.vectors


async def resolve_embedding_model(name: str | None) -> str | None:
    """Return the model that `name` or else ENGINE_EMBEDDINGS selects, or None for `none`.

    The default is the embedded model, if it is installed and can be downloaded. Raises a `model` error if a model that
    was asked for by name needs the `search` extra.
    """
    if not (name := name or os.environ.get("ENGINE_EMBEDDINGS")):
        return await asyncio.to_thread(_find_default_model)
    if name == "none":
        return None
    if find_spec("numpy") is None or (_is_local(name) and find_missing_module("search")):
        raise EngineError("model", f"`{name}` embeddings require the `search` extra; {format_install_hint('search')}")
    return f"local:{DEFAULT_LOCAL_REPOSITORY}" if name == "local" else name


async def resolve_local_embedding_model() -> str | None:
    """Return the model of `resolve_embedding_model`, with the default model instead of a provider's."""
    model = await resolve_embedding_model(None)
    return await asyncio.to_thread(_find_default_model) if model and not _is_local(model) else model


def get_batch_size(model: str) -> int:
    """Return how many texts to pass to `embed_texts` at once, so that a failure loses no finished request."""
    return _LOCAL_BATCH_SIZE if _is_local(model) else _PROVIDER_BATCH_SIZE


def _is_local(model: str) -> bool:
    return model.partition(":")[0] == "local"


@cache
def _find_default_model() -> str | None:
    if find_missing_module("search"):
        return None
    try:
        _load_local_model(model := f"local:{DEFAULT_LOCAL_REPOSITORY}")
    except EngineError as error:
        logger.warning("%s; continuing without embeddings", error.message)
        return None
    return model


@cache
def _load_local_model(model: str) -> model2vec_rs.StaticModel:
    source = model.partition(":")[2] or DEFAULT_LOCAL_REPOSITORY
    try:
        if not (directory := Path(source)).is_dir():
            for filename in _MODEL_FILENAMES:
                directory = _fetch_file(source, filename).parent
        return model2vec_rs.StaticModel.from_pretrained(directory)
    except Exception as error:  # the hub, its HTTP client and the loader each have their own exceptions
        reason = str(error).strip().partition("\n")[0]
        raise EngineError("model", f"cannot load the Model2Vec model `{source}`: {reason}") from None


def _fetch_file(repository: str, filename: str) -> Path:
    """Return the cached file. Only the first use needs the network."""
    cached_path = huggingface_hub.try_to_load_from_cache(repository, filename)
    return Path(cached_path if isinstance(cached_path, str) else huggingface_hub.hf_hub_download(repository, filename))
