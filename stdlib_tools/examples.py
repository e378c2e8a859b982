"""Ranks the rows of an `ask` step's `examples` for `select: nearest`. This tool has no `std/` name."""

import sqlite3
import threading
from functools import lru_cache
from itertools import chain, islice

from engine.runtime.embeddings import Embedder, Vectors, resolve_local_embedding_model
from engine.runtime.tool import ToolContext, ToolMetadata, define_standard_tool

from .text_index import CREATE_INDEX_SQL, TextIndex, parse_query

_MAX_CACHED_SETS = 16


class _ExampleIndex:
    """The vectors and the full-text index of `texts`, each built on first use."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        self._texts = texts
        self._vectors_by_model: dict[str, Vectors] = {}
        self._text_index: TextIndex | None = None
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._lock = threading.Lock()  # event loops in several threads share this index

    def __del__(self) -> None:
        self._database.close()

    async def rank_by_embedding(self, embedder: Embedder, model: str, query: str, limit: int) -> list[int]:
        if model not in self._vectors_by_model:
            self._vectors_by_model[model] = await embedder.embed_texts(model, self._texts)
        similarities = self._vectors_by_model[model] @ (await embedder.embed_texts(model, [query]))[0]
        return list(map(int, (-similarities).argsort(kind="stable")[:limit]))

    def rank_by_terms(self, query: str, limit: int) -> list[int]:
        with self._lock:
            if self._text_index is None:
                self._database.execute(CREATE_INDEX_SQL)
                self._text_index = TextIndex(self._database)
                self._text_index.add_texts(enumerate(self._texts))
            return [index for index, _ in self._text_index.rank_texts(parse_query(query), limit)]


_get_index = lru_cache(_MAX_CACHED_SETS)(_ExampleIndex)


@define_standard_tool(ToolMetadata(read_only=True, hermetic=True, uses_embeddings=True))
async def rank_examples(
    context: ToolContext, texts: list[str], digest: str, query: str, count: int, excluded: list[int]
) -> dict[str, list[int]]:
    """Returns the `indexes` of the `count` texts most similar to `query`, other than `excluded`, best first.

    `digest` identifies `texts` in the hash of the recorded request.
    """
    index = _get_index(tuple(texts))
    limit = min(count + len(excluded), len(texts))
    if context.embedder and (model := await resolve_local_embedding_model()):
        ranking = await index.rank_by_embedding(context.embedder, model, query, limit)
    else:
        ranking = index.rank_by_terms(query, limit)
    excluded_indexes = set(excluded)
    candidates = dict.fromkeys(chain(ranking, range(limit)))  # a text that shares no term with `query` has no rank
    return {"indexes": list(islice((i for i in candidates if i not in excluded_indexes), min(count, limit)))}
