"""The error that fails a test."""

from engine.language.diagnostics import Position
from engine.language.errors import BaseError


class TestFailureError(BaseError):
    """One reason why a test failed. It is not an `EngineError`, so `on_error` cannot catch it."""

    def __init__(self, position: Position, message: str, detail: str = "") -> None:
        super().__init__(f"{position}: {message}")
        self.position = position
        self.message = message
        self.detail = detail

    def format_with_detail(self) -> str:
        """Return the position and message, followed by `detail` on the next lines."""
        return f"{self}\n{self.detail}".strip()
