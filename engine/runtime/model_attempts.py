"""The HTTP requests of one model call, which retries, fallbacks and rejected features can make several."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec import Struct


class ModelAttempt(Struct, omit_defaults=True, gc=False):
    """What is needed, besides the `ModelRequest`, to rebuild one HTTP request. The ledger stores these fields."""

    model: str  # `provider:name`
    url: str
    api: str
    key_variable: str | None = None
    omitted_features: tuple[str, ...] = ()
    abbreviates_schemas: bool = False
    error: str | None = None  # set when the attempt fails


_current_attempts: ContextVar[list[ModelAttempt] | None] = ContextVar("model_attempts", default=None)


@contextmanager
def collect_attempts() -> Iterator[list[ModelAttempt]]:
    """Yield the list of the attempts that start in the block. Unlike a return value, it survives a cancellation."""
    attempts: list[ModelAttempt] = []
    enclosing_attempts = _current_attempts.get()
    _current_attempts.set(attempts)
    try:
        yield attempts
    finally:
        _current_attempts.set(enclosing_attempts)  # `reset` would raise during garbage collection


def report_attempt(attempt: ModelAttempt) -> None:
    """Add `attempt` to the list of the enclosing `collect_attempts` block, if there is one."""
    if (attempts := _current_attempts.get()) is not None:
        attempts.append(attempt)
