"""Source positions, diagnostics, and suggestions for misspelled names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal
lazy import difflib

from msgspec import Struct

_MAX_SUGGESTED_NAME_LENGTH = 200
_MAX_SUGGESTION_COST = 500_000  # the sum, over unknown names, of the name's length times its number of choices
_remaining_cost: ContextVar[int | None] = ContextVar("remaining_suggestion_cost", default=None)


class Position(Struct, frozen=True, order=True):
    """A position in a source file. `line` and `column` are 1-based."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Diagnostic(Struct, frozen=True, order=True):
    """An error or warning at a source position, with a stable `code` and a `hint` on how to fix it."""

    position: Position
    severity: Literal["error", "warning"]
    code: str
    message: str
    hint: str

    def __str__(self) -> str:
        return f"{self.position}: {self.severity}[{self.code}]: {self.message}"


class DiagnosticReport:
    """Collects and deduplicates diagnostics, so that one pass reports every error."""

    def __init__(self) -> None:
        self._diagnostics: set[Diagnostic] = set()

    def add_error(self, position: Position, code: str, message: str, hint: str) -> None:
        self._diagnostics.add(Diagnostic(position, "error", code, message, hint))

    def add_warning(self, position: Position, code: str, message: str, hint: str) -> None:
        self._diagnostics.add(Diagnostic(position, "warning", code, message, hint))

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The diagnostics, sorted by position."""
        return sorted(self._diagnostics)

    @property
    def has_errors(self) -> bool:
        return any(diagnostic.severity == "error" for diagnostic in self._diagnostics)


@contextmanager
def limit_suggestion_cost() -> Iterator[None]:
    """Limit the total cost of suggestions in this context, which is otherwise quadratic in the number of names."""
    token = _remaining_cost.set(_MAX_SUGGESTION_COST)
    try:
        yield
    finally:
        _remaining_cost.reset(token)


def _is_cost_limit_reached() -> bool:
    return (remaining := _remaining_cost.get()) is not None and remaining <= 0


def find_closest_match(word: str, choices: Iterable[str]) -> str | None:
    """Return the item of `choices` that `word` most likely misspells, or None if none is similar enough."""
    if _is_cost_limit_reached() or len(word) > _MAX_SUGGESTED_NAME_LENGTH:
        return None
    by_casefolded = {choice.casefold(): choice for choice in choices}
    if (remaining := _remaining_cost.get()) is not None:
        _remaining_cost.set(remaining - len(word) * len(by_casefolded))
    matches = difflib.get_close_matches(word.casefold(), by_casefolded, n=1, cutoff=0.7)
    if not matches and len(word) == 3:  # in a word this short, a transposition falls below the cutoff
        first, middle, last = map(str.casefold, word)
        matches = [swapped for swapped in (middle + first + last, first + last + middle) if swapped in by_casefolded]
    return by_casefolded[matches[0]] if matches else None


def format_names(names: Iterable[str], max_count: int = 20) -> str:
    """Return up to `max_count` names in backticks, separated by commas, and the count of the rest."""
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(f"`{name}`" for name in names[:max_count]) + suffix


def suggest_name(word: str, choices: Iterable[str], plural_noun: str) -> str:
    """Return a hint for the unknown name `word`: its closest match, or else all `choices`, called `plural_noun`."""
    if _is_cost_limit_reached():
        return "fix the other unknown names, and check again for a suggestion"
    choices = list(choices)
    if closest := find_closest_match(word, choices):
        return f"did you mean `{closest}`?"
    return f"the {plural_noun} are {format_names(choices)}" if choices else f"there are no {plural_noun}"
