"""Conversion of Python values to JSON that represents them faithfully. Plain data does not import pydantic."""

import dataclasses
import math
import sys
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec
lazy import pydantic
lazy import pydantic_core

from engine.language import limits
from engine.language.values import Json, to_text

_MSGSPEC_SCALARS = (bytes, bytearray, memoryview, date, time, timedelta, Decimal, UUID)
_SECRET_MASK = "**********"
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def serialize_value(value: object) -> tuple[Json, int]:
    """Return a copy of `value` as plain JSON data, and the size of its encoding in bytes.

    Raises `TypeError` or `ValueError` if a part of it has no faithful JSON form, and `RecursionError` for a cycle.
    """
    if type(value) in (dict, list, str):
        with suppress(TypeError):
            encoded = _encode(value)
            if (copy := _decode(encoded)) == value:  # the round trip lost nothing
                return copy, len(encoded)
    converted = _convert_value(value)
    return converted, len(_encode(converted))


def _convert_value(value: Any) -> Json:
    if value is None or type(value) in (str, int, bool):
        return value
    match value:
        case Enum():
            return _convert_value(value.value)
        case float():
            if not math.isfinite(value):
                raise ValueError(f"the number `{value}` has no JSON form")
            return float(value)
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case PurePath() | UserString():
            return str(value)
        case _ if isinstance(value, _MSGSPEC_SCALARS):
            return msgspec.to_builtins(value, enc_hook=pydantic_core.to_jsonable_python)
        case _ if _is_secret(value):  # it has a pydantic serializer too
            raise TypeError(f"a `{type(value).__name__}` would become a mask; omit it, or use `get_secret_value()`")
        case _ if hasattr(type(value), "__pydantic_serializer__"):
            return dump_with_pydantic(type(value).__pydantic_serializer__.to_python, value)
        case Mapping():
            return _convert_mapping(value)
        case Set():
            items = list(map(_convert_value, value))
            try:
                return sorted(items)  # iteration order differs between processes
            except TypeError:
                return sorted(items, key=_encode)
        case Sequence() | ValuesView() | Iterator():
            max_count = limits.TOOL_OUTPUT_BYTES // 2  # an item and its comma take two bytes or more
            items = list(map(_convert_value, islice(value, max_count + 1)))
            if len(items) > max_count:
                raise ValueError(f"a `{type(value).__name__}` has more than the limit of {max_count:,} items")
            return items
    return _convert_value(_unpack_object(value))


def _convert_mapping(mapping: Mapping[Any, Any]) -> Json:
    converted = {}
    for key, item in mapping.items():
        json_key = _convert_value(key)
        if json_key is None or type(json_key) in (list, dict):
            raise TypeError(f"a mapping key of type `{type(key).__name__}` has no JSON form")
        if (name := to_text(json_key)) in converted:
            raise ValueError(f"two keys of a mapping have the same JSON form, `{name}`")
        converted[name] = _convert_value(item)
    return converted


def dump_with_pydantic(dump: Callable[..., Any], value: object) -> Json:
    """Return `value` as the pydantic serializer `dump` writes it. Raises as `serialize_value` does."""
    converted = _convert_value(dump(value, mode="json", by_alias=True, warnings=False, fallback=_convert_value))
    encoded = _encode(converted)
    # pydantic writes a non-finite number in an untyped field as null, and a secret as a mask.
    if b"null" in encoded or _SECRET_MASK.encode() in encoded:
        _reject_replaced_values(dump(value, by_alias=True, warnings=False), converted)
    return converted


def _reject_replaced_values(original: Any, converted: Json) -> None:
    if (isinstance(original, float) and converted is None) or (_is_secret(original) and converted == _SECRET_MASK):
        _convert_value(original)
    elif isinstance(original, dict) and type(converted) is dict:
        _reject_replaced_values(list(original.values()), list(converted.values()))
    elif isinstance(original, list | tuple) and type(converted) is list:
        for original_item, converted_item in zip(original, converted, strict=False):
            _reject_replaced_values(original_item, converted_item)


def _is_secret(value: object) -> bool:
    return "pydantic" in sys.modules and isinstance(value, pydantic.Secret | pydantic.SecretStr | pydantic.SecretBytes)


def _unpack_object(value: Any) -> object:
    """Return the built-in value that holds the same data as `value`. Raises `TypeError` if there is none."""
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct) or hasattr(type(value), "__attrs_attrs__"):
        return msgspec.to_builtins(value, enc_hook=_convert_value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return (value.astype(str) if value.dtype.kind in "mM" else value).tolist()  # times would become bare integers
    try:
        return pydantic_core.to_jsonable_python(value)
    except pydantic_core.PydanticSerializationError:
        raise TypeError(f"a `{type(value).__name__}` has no JSON form; convert it to lists and dicts") from None
