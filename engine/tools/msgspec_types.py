"""Annotations that msgspec converts: `msgspec.Meta` constraints, `Struct` classes and attrs classes."""

from functools import partial
from typing import Annotated, Any

import msgspec
from pydantic import BaseModel, PlainValidator, WithJsonSchema
from pydantic_core import PydanticCustomError

from engine.tools.annotations import is_msgspec_class, iter_annotation_parts
from engine.tools.json_schemas import inline_references


def adapt_msgspec_annotation(annotation: Any, subject: str) -> Any:
    """Return `annotation`, or, if pydantic would ignore or reject a part of it, one that delegates to msgspec.

    Raises `TypeError`, with a message about `subject`, if neither library can enforce all of it.
    """
    parts = list(iter_annotation_parts(annotation))
    if not any(map(is_msgspec_part, parts)):
        return annotation
    if any(map(_is_pydantic_part, parts)):
        raise TypeError(f"{subject} combines msgspec or attrs with pydantic, which ignore each other's constraints")
    schema = inline_references(msgspec.json.schema(annotation))
    if "$defs" in schema:
        raise TypeError(f"{subject} has a recursive msgspec or attrs type; use a dataclass or a pydantic model")
    return Annotated[Any, PlainValidator(partial(_convert_value, annotation)), WithJsonSchema(schema)]


def is_msgspec_part(part: Any) -> bool:
    """Return whether only msgspec understands this part of an annotation."""
    return isinstance(part, msgspec.Meta) or is_msgspec_class(part)


def _is_pydantic_part(part: Any) -> bool:
    if isinstance(part, type):
        return issubclass(part, BaseModel) or hasattr(part, "__pydantic_validator__")
    return type(part).__module__.partition(".")[0] in ("pydantic", "annotated_types")


def _convert_value(annotation: Any, value: Any) -> Any:
    try:
        return msgspec.convert(value, annotation, str_keys=True)
    except msgspec.ValidationError as error:
        raise PydanticCustomError("msgspec", "{reason}", {"reason": str(error)}) from None
