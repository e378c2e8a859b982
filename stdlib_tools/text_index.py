"""A full-text index in SQLite, ranked by BM25. `search` and `recall` each keep one beside their own table of texts."""

import re
import sqlite3
from collections.abc import Iterable, Sequence

type ScoredId = tuple[int, float]

# Combining marks are token characters, or words in scripts such as Devanagari would be split. U+FE0F (emoji) is not.
_TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M* Co' separators '\ufe0f'"
# The table stores no text, and its row ids are those of the owner's table.
CREATE_INDEX_SQL = f"""CREATE VIRTUAL TABLE words USING fts5(text, title, content='', tokenize="{_TOKENIZER}")"""

_CASE_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_MIXED_CASE_PATTERN = re.compile(
    r"(?<![A-Za-z0-9])(?=[A-Za-z0-9]+?[A-Z][a-z]|[A-Z0-9]*+[a-z][a-z0-9]*+[A-Z])[A-Za-z0-9]+"
)
_UNSPACED_PATTERN = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]+")  # Chinese and Japanese
_QUERY_WORD_PATTERN = re.compile(
    r"[^\s\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f\u2010-\u206f\u3000-\u3004\uff01-\uff0f]+"
)
_MAX_QUERY_TERMS = 256


def split_identifiers(text: str) -> str:
    """Return `text` with the words of each `camelCase` or `snake_case` identifier separated by spaces."""
    return _MIXED_CASE_PATTERN.sub(lambda match: _CASE_BOUNDARY_PATTERN.sub(" ", match[0]), text).replace("_", " ")


def parse_query(query: str) -> list[str]:
    """Return the distinct terms of `query`. An identifier yields itself, a phrase of its words, and each word."""
    terms = []
    for run in _UNSPACED_PATTERN.findall(query):
        terms += [" ".join(run[index : index + 2]) for index in range(max(len(run) - 1, 1))]
    for word in _QUERY_WORD_PATTERN.findall(_UNSPACED_PATTERN.sub(" ", query)):
        parts = split_identifiers(word).split()
        terms += [word, " ".join(parts), *parts] if "_" not in word else [" ".join(parts), *parts]
    return list(dict.fromkeys(term.lower() for term in terms if term))[:_MAX_QUERY_TERMS]


class TextIndex:
    """The table that `CREATE_INDEX_SQL` created in `database`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add_texts(self, rows: Iterable[tuple[int, str]], title: str = "") -> None:
        """Index each `(id, text)` of `rows`. A match in `title` counts for every one of them."""
        self._write_rows("INSERT INTO words (rowid, text, title) VALUES (?, ?, ?)", rows, title)

    def remove_texts(self, rows: Iterable[tuple[int, str]], title: str = "") -> None:
        """Undo `add_texts`, which must have been called with the same values."""
        self._write_rows("INSERT INTO words (words, rowid, text, title) VALUES ('delete', ?, ?, ?)", rows, title)

    def count_matches(self, term: str, limit: int) -> int:
        """Return the number of texts that contain `term`, or `limit` if that is lower."""
        sql = "SELECT count(*) FROM (SELECT 1 FROM words WHERE words MATCH ? LIMIT ?)"
        return int(self._database.execute(sql, (f'"{term}"', limit)).fetchone()[0])

    def rank_texts(
        self, terms: Sequence[str], limit: int, condition: str = "1", parameters: Sequence[object] = ()
    ) -> list[ScoredId]:
        """Return the best `limit` texts that contain one of `terms`, with the highest id first on a tie.

        `condition` is SQL that filters on `words.rowid`, and `parameters` are bound to it.
        """
        sql = f"""
            SELECT rowid, -bm25(words) AS score FROM words WHERE words MATCH ? AND {condition}
            ORDER BY score DESC, rowid DESC LIMIT ?
        """
        match_query = " OR ".join(f'"{term}"' for term in terms) or '""'  # `parse_query` yields no term with a quote
        return self._database.execute(sql, (match_query, *parameters, limit)).fetchall()

    def _write_rows(self, sql: str, rows: Iterable[tuple[int, str]], title: str) -> None:
        title = _expand_text(title)
        self._database.executemany(sql, [(row_id, _expand_text(text), title) for row_id, text in rows])


def _expand_text(text: str) -> str:
    """Add the words of each mixed-case identifier, and make each Chinese or Japanese character a token."""
    if identifiers := _MIXED_CASE_PATTERN.findall(text):
        text += "\n" + _CASE_BOUNDARY_PATTERN.sub(" ", " ".join(identifiers))
    return text if text.isascii() else _UNSPACED_PATTERN.sub(lambda match: f" {' '.join(match[0])} ", text)
