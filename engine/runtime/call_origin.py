"""The identity of a tool call, for tools that take an `engine.Context`."""

import hashlib
from uuid import UUID

import msgspec
from msgspec import Struct

from engine.language.values import Json
from engine.runtime.address import get_first_attempt_address


class CallOrigin(Struct, frozen=True):
    """The run that makes a call, and the key that identifies the call in it."""

    run_id: str
    session: str | None
    inputs: dict[str, Json]
    idempotency_key: str


def compute_idempotency_key(run_id: str, address: str, tool_name: str, redacted_arguments: Json) -> str:
    """Return a UUID that is equal for one call in every attempt and resume.

    The arguments are included because a service rejects a known key with other parameters.
    """
    identity = [run_id, get_first_attempt_address(address), tool_name, redacted_arguments]
    digest = hashlib.sha256(msgspec.json.encode(identity, order="sorted")).digest()
    return str(UUID(bytes=digest[:16], version=8))
