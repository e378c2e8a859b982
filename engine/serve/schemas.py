"""The types of the HTTP API's queries, bodies and responses. The OpenAPI document is generated from them."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from engine.language.values import Json
from engine.ledger.records import RunStatus
from engine.runtime.model import Usage
from engine.runtime.pauses import Reply, Request

ClientKey = Annotated[str, Meta(min_length=1, max_length=255)]


class WaitQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """The query parameters of a request that can wait for its run."""

    wait: Annotated[bool, Meta(description="Respond only after the run has stopped.")] = False


class StartRunQuery(WaitQuery, frozen=True):
    """The query parameters of a request that starts a run."""

    session: Annotated[ClientKey | None, Meta(description="Runs in the same session share conversations.")] = None


class ListRunsQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """The filters and the page of a run listing."""

    status: RunStatus | None = None
    machine: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100
    offset: Annotated[int, Meta(ge=0, le=1_000_000_000)] = 0


class ReplyBody(Struct, frozen=True, forbid_unknown_fields=True):
    """A reply to a pending request."""

    verdict: Literal["approve", "deny", "answer"]
    value: Json = None
    arguments: Annotated[dict[str, Json] | None, Meta(description="With `approve`, the edited arguments.")] = None

    def to_reply(self, request_id: str) -> Reply:
        """Return this body as the reply to the request `request_id`."""
        return Reply(self.verdict, self.value if self.verdict == "answer" else self.arguments, request_id)


class RunSummary(Struct, frozen=True):
    """A run in a listing."""

    run_id: str
    machine: str
    status: RunStatus
    started: float
    seconds: float
    usage: Usage
    session: str | None


class RunDetail(RunSummary, frozen=True):
    """A run with its inputs, its output or error, and its pending requests."""

    inputs: Json
    output: Json
    error: Json
    requests: Sequence[Request]


class ErrorBody(Struct, frozen=True):
    """The body of every error response."""

    detail: str
