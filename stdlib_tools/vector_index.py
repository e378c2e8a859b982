"""The embeddings of an index's passages, and the fusion of their ranking with that of BM25."""

import sqlite3
from collections.abc import Sequence
from heapq import nlargest

lazy import numpy as np
lazy from numpy.typing import NDArray

from engine.language.errors import EngineError
from engine.runtime.embeddings import Vectors

from .text_index import ScoredId

SIMILARITY_WEIGHT = 0.3  # chosen with benchmarks/retrieval.py
_UPDATE_VERSION_SQL = "BEGIN UPDATE vector_version SET version = random(); END"
VECTOR_SCHEMA_STATEMENTS = (
    "CREATE TABLE vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL)",
    "CREATE TRIGGER passage_deleted AFTER DELETE ON passages BEGIN DELETE FROM vectors WHERE id = old.id; END",
    "CREATE TABLE vector_version AS SELECT random() AS version",
    f"CREATE TRIGGER vector_inserted AFTER INSERT ON vectors {_UPDATE_VERSION_SQL}",
    f"CREATE TRIGGER vector_deleted AFTER DELETE ON vectors {_UPDATE_VERSION_SQL}",
)


class VectorIndex:
    """The tables that `VECTOR_SCHEMA_STATEMENTS` created in `database`. Passages are embedded in id order."""

    _cached_matrix: tuple[int, NDArray[np.int64], Vectors] | None = None  # the last one used, with its version and ids

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def list_unembedded_passages(self, limit: int) -> list[tuple[int, str, str]]:
        """Return the id, path and text of the next `limit` passages that have no vector."""
        sql = """
            SELECT id, path, text FROM passages WHERE id > (SELECT coalesce(max(id), 0) FROM vectors)
            ORDER BY id LIMIT ?
        """
        return self._database.execute(sql, (limit,)).fetchall()

    def add_vectors(self, passage_ids: Sequence[int], vectors: Vectors) -> None:
        """Store `vectors`, except for passages that another process has removed or embedded meanwhile."""
        self._validate_dimension(vectors.shape[1])
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            self._database.executemany(
                "INSERT OR IGNORE INTO vectors SELECT id, ? FROM passages WHERE id = ?",
                zip(map(np.ndarray.tobytes, vectors), passage_ids, strict=True),
            )

    def fuse_ranking(
        self, word_ranking: list[ScoredId], query_vector: Vectors, limit: int, passage_ids: list[int] | None
    ) -> list[ScoredId]:
        """Return the best passages, out of `passage_ids` or else out of all, by a weighted sum of two scores.

        They are the BM25 score in `word_ranking` and the cosine similarity, each relative to the best passage's.
        """
        self._validate_dimension(len(query_vector))
        ids, matrix = self._load_matrix()
        if not len(ids):
            return word_ranking[:limit]
        similarities = np.einsum("ij,j->i", matrix, query_vector)  # `@` would start BLAS threads, which spin
        if passage_ids is not None:
            is_allowed = np.isin(ids, passage_ids)
            ids, similarities = ids[is_allowed], similarities[is_allowed]
        scores = SIMILARITY_WEIGHT * similarities / similarities.max(initial=1e-6)
        word_scores = {id_: (1 - SIMILARITY_WEIGHT) * score / word_ranking[0][1] for id_, score in word_ranking}
        is_candidate = np.isin(ids, list(word_scores))
        is_candidate[np.argpartition(-scores, limit)[:limit] if len(ids) > limit else slice(None)] = True
        fused_scores = dict(word_scores)
        for passage_id, score in zip(ids[is_candidate].tolist(), scores[is_candidate].tolist(), strict=True):
            fused_scores[passage_id] = word_scores.get(passage_id, 0) + max(score, 0)
        return nlargest(limit, (item for item in fused_scores.items() if item[1] > 0), key=lambda item: item[1])

    def _validate_dimension(self, dimension: int) -> None:
        for (stored_dimension,) in self._database.execute("SELECT length(vector) / 4 FROM vectors LIMIT 1"):
            if stored_dimension != dimension:
                raise EngineError(
                    "model",
                    f"the embedding model returned {dimension} dimensions, but the index has {stored_dimension};"
                    " delete `search-*.db` in the run store",
                )

    def _load_matrix(self) -> tuple[NDArray[np.int64], Vectors]:
        (version,) = self._database.execute("SELECT version FROM vector_version").fetchone()
        if not (cached := VectorIndex._cached_matrix) or cached[0] != version:
            ids = []
            data = bytearray()
            for passage_id, vector in self._database.execute("SELECT id, vector FROM vectors"):
                ids.append(passage_id)
                data += vector
            matrix = np.frombuffer(data, np.float32).reshape((len(ids), -1) if ids else (0, 0))
            cached = VectorIndex._cached_matrix = (version, np.array(ids, np.int64), matrix)
        return cached[1:]
