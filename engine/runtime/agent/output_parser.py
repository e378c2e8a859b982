"""Parsing a step's output from a model's text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json, is_too_deep

# The output of a step that has no `returns`.
TEXT_OUTPUT_VALIDATOR = SchemaValidator(
    {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
)
_OBJECT_START = re.compile(r'\{\s*["}]')
_CODE_FENCE = re.compile(r"```\w*+(.*)```", re.DOTALL)
_MAX_CANDIDATES = 100
_LENIENT_DECODER = json.JSONDecoder(strict=False)  # models write unescaped newlines inside strings


def parse_output(text: str, returns: SchemaValidator | None) -> Json:
    """Return the object in `text` that matches `returns`, or `{text}` if `returns` is None.

    Raises `ValidationError` with reasons that can be sent to the model.
    """
    if returns is None:
        return {"text": text}
    first_error = None
    # Last to first, because a model that reasons in its text writes drafts before the answer.
    for candidate in reversed(extract_json_objects(text)):
        try:
            return returns.validate_and_prune(candidate)
        except ValidationError as error:
            first_error = first_error or error
            if candidate.keys() & returns.properties.keys():
                raise
    raise first_error or ValidationError(["the reply holds no valid JSON object"])


def extract_json_objects(text: str) -> list[dict[str, Json]]:
    """Return the JSON object that is all of `text` or of its outer code fence, or else the objects embedded in it."""
    only_object = _decode_object(text)
    if only_object is None and (fence := _CODE_FENCE.search(text)):
        only_object = _decode_object(fence[1])
    if only_object is not None:
        return [only_object]
    return [candidate for candidate in islice(_scan_objects(text), _MAX_CANDIDATES) if candidate is not None]


def _decode_object(text: str | bytes) -> dict[str, Json] | None:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        if type(value := msgspec.json.decode(text)) is dict and not is_too_deep(value):
            return value
    return None


def _scan_objects(text: str) -> Iterator[dict[str, Json] | None]:
    """Yield each object that is embedded in `text`, and None for each malformed one."""
    offset = 0
    while match := _OBJECT_START.search(text, offset):
        try:
            value, offset = _LENIENT_DECODER.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            # Skip the part that parsed, so that an object nested in a malformed one is not mistaken for the answer.
            offset = max(error.pos, match.end())
            yield None
        except RecursionError, ValueError:
            return
        else:
            yield _decode_object(json.dumps(value))  # the strict decoder rejects NaN and lone surrogates
