"""The record of the request features that one model has rejected."""

import re

from engine.language.validation import Schema
from engine.language.values import to_json

# Matches the errors that concern one schema or image, rather than the feature as a whole.
_CONTENT_ERROR_PATTERN = re.compile(
    r"invalid (json )?schema|format\.schema|too (complex|large|many)|recursi|circular"
    r"|could not process|invalid.image|image exceeds|dimensions|media.type",
    re.IGNORECASE,
)
_SCHEMA_FEATURES = ("json_schema", "json_object", "string lengths")
_MAX_SCHEMA_COUNT = 1024  # a dynamic `enum` produces a new schema for each request


class RejectionCache:
    """Remembers the features that one model rejects in all requests, and those that it rejects for one schema."""

    def __init__(self) -> None:
        self._features: set[str] = set()
        self._features_by_schema: dict[int, set[str]] = {}  # by the hash of the schema's JSON text
        self._reported_features: set[str] = set()

    def get_features(self, schema: Schema | None) -> set[str]:
        """Return a new set of the features to omit from a request whose response schema is `schema`."""
        if not self._features_by_schema:
            return set(self._features)
        return self._features.union(self._features_by_schema.get(hash(to_json(schema)), ()))

    def add_feature(self, name: str, server_message: str, schema: Schema | None) -> None:
        """Record that the server rejected the feature `name` with `server_message`, in a request with `schema`."""
        if not _CONTENT_ERROR_PATTERN.search(server_message):
            self._features.add(name)
        elif name in _SCHEMA_FEATURES:
            self._features_by_schema.setdefault(hash(to_json(schema)), set()).add(name)
            if len(self._features_by_schema) > _MAX_SCHEMA_COUNT:
                del self._features_by_schema[next(iter(self._features_by_schema))]

    def mark_reported(self, name: str) -> bool:
        """Record that the user is warned about the feature `name`, and return whether this is the first time."""
        is_first_report = name not in self._reported_features
        self._reported_features.add(name)
        return is_first_report
