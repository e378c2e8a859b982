"""Helpers for JSON values, the only values that a machine handles."""

import re
from collections.abc import Hashable, Iterator
from functools import cache
from itertools import islice
from typing import Any

import msgspec

from engine.language import limits
from engine.language.text import truncate

# A recursive union would need a cast at every use; schema validation and the checker provide the typing instead.
type Json = Any

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
TOO_DEEP_MESSAGE = f"nested more than {limits.NESTING_DEPTH} levels deep"
_CONTAINER_TYPES = frozenset((list, dict))
_encode_json = msgspec.json.Encoder().encode


def get_type_name(value: Json) -> str:
    """Return the JSON Schema type of `value`, or its class name if it is not JSON."""
    return _TYPE_NAMES.get(type(value)) or type(value).__name__


def to_hashable(value: Json) -> Hashable:
    """Return a hashable key such that two keys are equal exactly when `json_equals` is true of their values."""
    if type(value) is int or type(value) is float:
        # Number hashes are predictable, so input could force collisions. Bytes hashes are randomized per process.
        return b"%x" % int(value) if value % 1 == 0 else b"%a" % value
    if isinstance(value, list):
        return (list, *map(to_hashable, value))
    if isinstance(value, dict):
        return frozenset((key, to_hashable(item)) for key, item in value.items())
    scalar: Hashable = value
    return scalar


def json_equals(left: Json, right: Json) -> bool:
    """Return whether two values are equal as JSON: 1 equals 1.0, but not true."""
    if left != right:
        return False
    if type(left) in _CONTAINER_TYPES:
        return to_hashable(left) == to_hashable(right)
    return (type(left) is bool) is (type(right) is bool)


def iter_level_sizes(value: Json) -> Iterator[int]:
    """Yield the total item count of the containers at each depth of `value`.

    A shared container counts once per reference, but is traversed only once per depth.
    """
    level = {id(value): (value, 1)} if type(value) in (list, dict) else {}
    while level:
        containers = level.values()
        yield sum(len(container) * reference_count for container, reference_count in containers)
        level = {}
        for container, reference_count in containers:
            for item in container.values() if type(container) is dict else container:
                if type(item) is dict or type(item) is list:
                    level[id(item)] = item, reference_count + (level[id(item)][1] if id(item) in level else 0)


def is_too_deep(value: Json) -> bool:
    """Return whether `value` is nested deeper than `limits.NESTING_DEPTH`."""
    if type(value) is dict and _CONTAINER_TYPES.isdisjoint(map(type, value.values())):  # most tool results are flat
        return False
    return next(islice(iter_level_sizes(value), limits.NESTING_DEPTH, None), None) is not None


def to_json(value: Json, indent: int = 0) -> str:
    """Serialize `value`, preserving key order and non-ASCII characters. With `indent` 0 the result is one line."""
    return msgspec.json.format(_encode_json(value), indent=indent).decode()


def to_text(value: Json) -> str:
    """Return a string unchanged, an empty string for null, and JSON for any other value."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    return "" if value is None else to_json(value)


def format_preview(value: Json, max_length: int = 80) -> str:
    """Return `value` as JSON of at most `max_length` characters, for use in a message."""
    return truncate(to_json(value), max_length)


@cache
def to_snake_case(class_name: str) -> str:
    """Convert a CamelCase name to snake_case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", class_name).lower()
