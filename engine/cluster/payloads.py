"""Payload conversion. Values are plain JSON, and a large one is a reference to files on the shared drive."""

import os
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct
from temporalio import converter
from temporalio.api.common.v1 import Payload

from engine.language import limits
from engine.language.errors import UsageError
from engine.ledger.records import encode_json
from engine.runtime.data_directory import ensure_data_directory

MAX_PAYLOAD_BYTES = 2 * limits.MIB - 64 * limits.KIB  # Temporal's limit, less a margin for its envelope
MAX_INLINE_RESULT_BYTES = 128 * limits.KIB  # a history holds many results, but only one command and one state
# A ledger only grows, so its successive versions share all chunks but the first and the last.
_CHUNK_BYTES = limits.MIB
_REFERENCE_KEY = "engine-offloaded"


class PayloadLocation(Struct, frozen=True):
    """Where the large payloads of `owner`, a run or a session, are stored."""

    data_directory: str
    owner: str

    @property
    def directory(self) -> Path:
        return Path(self.data_directory, "payloads", f"{quote(self.owner, safe='')[:220]}.d")


class Offloadable(NamedTuple):
    """Marks `value` to be stored at `location` if it exceeds `max_inline_bytes`. The receiver gets `value` itself."""

    value: object
    location: PayloadLocation
    max_inline_bytes: int = MAX_PAYLOAD_BYTES


class _PayloadReference(Struct, frozen=True):
    directory: str
    chunk_hashes: list[str]


def _write_chunks(content: bytes, location: PayloadLocation) -> _PayloadReference:
    """Chunks are named by their hash, so a replay or a retry writes nothing again."""
    directory = location.directory
    ensure_data_directory(Path(location.data_directory))
    chunk_hashes = []
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for offset in range(0, len(content), _CHUNK_BYTES):
            chunk = content[offset : offset + _CHUNK_BYTES]
            chunk_hashes.append(sha256(chunk).hexdigest())
            if not (path := directory / chunk_hashes[-1]).exists():
                _write_atomically(path, chunk)
    except OSError as error:
        raise UsageError(f"cannot write a large payload to {directory}: {error.strerror}") from None
    return _PayloadReference(str(directory), chunk_hashes)


def _write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_suffix(f".{token_hex(4)}")
    with temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def _read_chunk(directory: str, chunk_hash: str) -> bytes:
    path = Path(directory, chunk_hash)
    try:
        chunk = path.read_bytes()
    except OSError as error:
        hint = "the command's ENGINE_HOME must be at the same path on every host"
        raise UsageError(f"cannot read the large payload {path}: {error.strerror}; {hint}") from None
    if sha256(chunk).hexdigest() != chunk_hash:
        raise UsageError(f"the large payload {path} is modified or corrupt")
    return chunk


class _MsgspecJsonConverter(converter.EncodingPayloadConverter):
    """Encodes payloads as plain JSON, so that Temporal's own tools can display them."""

    @property
    def encoding(self) -> str:
        return "json/plain"

    def to_payload(self, value: Any) -> Payload:
        metadata = {"encoding": self.encoding.encode()}
        if not isinstance(value, Offloadable):
            return Payload(metadata=metadata, data=encode_json(value))
        content = encode_json(value.value)
        if len(content) <= value.max_inline_bytes:
            return Payload(metadata=metadata, data=content)
        reference = _write_chunks(content, value.location)
        return Payload(metadata=metadata | {_REFERENCE_KEY: b"true"}, data=encode_json(reference))

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        content = payload.data
        if _REFERENCE_KEY in payload.metadata:
            reference = msgspec.json.decode(content, type=_PayloadReference)
            content = b"".join(_read_chunk(reference.directory, chunk_hash) for chunk_hash in reference.chunk_hashes)
        return msgspec.json.decode(content, type=type_hint or Any)


class _PayloadConverter(converter.CompositePayloadConverter):
    def __init__(self) -> None:
        super().__init__(
            converter.BinaryNullPayloadConverter(), converter.BinaryPlainPayloadConverter(), _MsgspecJsonConverter()
        )


DATA_CONVERTER = replace(converter.DataConverter.default, payload_converter_class=_PayloadConverter)


def decode_payload[T](payload: Payload, value_type: type[T]) -> T | None:
    """Return the value of `payload`. Raises `UsageError` if it was offloaded and its files cannot be read."""
    value: T | None = DATA_CONVERTER.payload_converter.from_payloads([payload], [value_type])[0]
    return value
