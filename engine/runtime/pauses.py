"""The pending requests of a paused run, and the replies that resume it."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from engine.language.validation import Schema
from engine.language.values import Json


class Reply(Struct, frozen=True):
    """A user's reply to a `Request`."""

    verdict: Literal["approve", "deny", "answer"]
    value: Json = None  # the answer, or the edited arguments of an approval
    request: str | None = None  # the request's id; required only if several are pending
    run_id: str | None = None  # of the target run, because request ids are unique only within a run


class Request(Struct, frozen=True):
    """What a paused run waits for: a user's reply, a signal or a timer."""

    id: str
    # A `doubt` is a non-idempotent call that may or may not have run.
    kind: Literal["approval", "question", "doubt", "signal", "timer"]
    address: str
    step: str | None
    prompt: str
    tool: str | None = None
    arguments: Json = None
    returns: Schema | None = None  # the schema of an answer, a signal's payload, or an approval's editable arguments
    run_id: str | None = None
    deadline: float | None = None  # the Unix time at which the wait ends
    signal: str | None = None  # the awaited signal's name

    def approve(self, arguments: Mapping[str, Json] | None = None) -> Reply:
        """Return a reply that approves this request, with new values for any of its editable `arguments`."""
        return Reply("approve", dict(arguments) if arguments else None, self.id, self.run_id)

    def deny(self) -> Reply:
        """Return a reply that denies this request."""
        return Reply("deny", None, self.id, self.run_id)

    def answer(self, value: Json) -> Reply:
        """Return a reply that answers this request with `value`."""
        return Reply("answer", value, self.id, self.run_id)
