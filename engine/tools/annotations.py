"""Traversal of an annotation and of the fields of the classes that it names."""

import dataclasses
import typing
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAliasType, get_args, get_origin

import msgspec
from pydantic import BaseModel


def iter_annotation_parts(annotation: Any) -> Iterator[Any]:
    """Yield every type and every `Annotated` metadata item that `annotation` contains, at any depth."""
    pending = [annotation]
    visited = {}  # by id; it holds each part, so that its id is not reused
    while pending:
        part = pending.pop()
        if id(part) not in visited:
            visited[id(part)] = part
            yield part
            with suppress(NameError):  # a name that is imported only for type checkers
                pending += _list_children(part)


def is_msgspec_class(part: Any) -> bool:
    """Return whether `part` is a msgspec `Struct` or an attrs class, which msgspec converts and pydantic does not."""
    return isinstance(part, type) and (issubclass(part, msgspec.Struct) or hasattr(part, "__attrs_attrs__"))


def _list_children(part: Any) -> list[Any]:
    if origin := get_origin(part):
        return [origin, *get_args(part)]
    if isinstance(part, TypeAliasType):
        return [part.__value__]
    if not isinstance(part, type):
        return [part.__supertype__] if isinstance(part, typing.NewType) else []
    if issubclass(part, BaseModel):
        return [child for field in part.model_fields.values() for child in (field.annotation, *field.metadata)]
    if dataclasses.is_dataclass(part) or typing.is_typeddict(part) or issubclass(part, tuple) or is_msgspec_class(part):
        return list(typing.get_type_hints(part, include_extras=True).values())
    return []
