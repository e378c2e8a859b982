"""Hooks for interpreter state that events do not carry."""

from collections.abc import Callable
from typing import Literal, Protocol

from engine.language.diagnostics import Position
from engine.language.values import Json

# Coverage is recorded by source position, which events do not include.
type CoverageKind = Literal["step", "arm", "otherwise", "transition", "exit", "handler", "deadline"]
type CoverageRecorder = Callable[[CoverageKind, Position], object]


class RunObserver(Protocol):
    """Receives loop accumulators, which are too large to include in events, and errors that steps handle."""

    def observe_iteration(self, before: dict[str, Json], after: dict[str, Json], state: str | None) -> None:
        """Receive the accumulators `before` and `after` a completed iteration of a `while` or `states` step.

        `state` is the name of the visited state, or None in a `while` step.
        """
        ...

    def observe_handled_error(self, error: Json) -> None:
        """Receive the `error` that the `on_error` of the current step is about to handle."""
        ...
