"""The identity on whose behalf a chat request executes."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Struct, field
from starlette.requests import Request

from engine.language.values import Json


class User[DepsT = Any](Struct, frozen=True):
    """An authenticated user of a `ChatApp`, who can access only the runs that were started under the same `id`.

    `deps` go to the tools, and `inputs` to the machines that declare them. Without `can_approve`, the user can answer
    `ask_person` steps, but not approvals or in-doubt calls.
    """

    id: str
    deps: DepsT | None = None
    inputs: Mapping[str, Json] = field(default_factory=dict)
    can_approve: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id:
            raise ValueError(f"`id` must be a non-empty string, not {self.id!r}")


# The result is None for the holder of the token of `engine serve`, who can access every run.
type UserResolver = Callable[[Request], Awaitable[User | None]]


def can_answer_request(user: User | None, request_kind: str) -> bool:
    """Return whether `user` may reply to a pending request of `request_kind` in a run that they can access."""
    if request_kind in ("approval", "doubt"):
        return user is None or user.can_approve
    return request_kind == "question"
