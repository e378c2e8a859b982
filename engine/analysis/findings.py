"""The diagnostics collected for one machine."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from engine.language.diagnostics import Diagnostic, DiagnosticReport, Position


class Findings:
    """Collects diagnostics and deduplicates them, since a flow is checked once for each scope that runs it."""

    def __init__(self) -> None:
        self.is_suppressed = False
        self._definite: dict[tuple[Position, str], Diagnostic] = {}
        self._tentative: dict[int, Diagnostic | None] = {}  # by node id; None once the node is satisfiable

    def add_error(self, position: Position, code: str, message: str, hint: str) -> None:
        """Record an error, unless `position` already has a diagnostic with this `code`."""
        if not self.is_suppressed:
            self._definite.setdefault((position, code), Diagnostic(position, "error", code, message, hint))

    def add_warning(self, position: Position, code: str, message: str, hint: str) -> None:
        """Record a warning, unless `position` already has a diagnostic with this `code`."""
        if not self.is_suppressed:
            self._definite.setdefault((position, code), Diagnostic(position, "warning", code, message, hint))

    def add_tentative_error(self, node: object, position: Position, code: str, message: str, hint: str) -> None:
        """Record that the comparison `node` is unsatisfiable in this scope. `mark_satisfiable` retracts the error."""
        if not self.is_suppressed:
            self._tentative.setdefault(id(node), Diagnostic(position, "error", code, message, hint))

    def mark_satisfiable(self, node: object) -> None:
        """Discard past and future tentative errors for `node`, which can be true in some `run` of its flow."""
        if not self.is_suppressed:
            self._tentative[id(node)] = None

    def merge_as_warnings(self, other: Findings, codes: Container[str]) -> None:
        """Copy the definite diagnostics of `other` that have one of `codes`, as warnings."""
        for diagnostic in other._definite.values():
            if diagnostic.code in codes:
                self.add_warning(diagnostic.position, diagnostic.code, diagnostic.message, diagnostic.hint)

    @contextmanager
    def suppress_diagnostics(self) -> Iterator[None]:
        """Record nothing inside the block, for a pass that only infers types."""
        was_suppressed = self.is_suppressed
        self.is_suppressed = True
        try:
            yield
        finally:
            self.is_suppressed = was_suppressed

    def add_to_report(self, report: DiagnosticReport, errors_only: bool) -> None:
        """Copy the diagnostics to `report`. Errors hide warnings, since one typo often causes both."""
        diagnostics = list(filter(None, [*self._definite.values(), *self._tentative.values()]))
        errors = [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]
        for diagnostic in errors if errors or errors_only else diagnostics:
            add_diagnostic = report.add_error if diagnostic.severity == "error" else report.add_warning
            add_diagnostic(diagnostic.position, diagnostic.code, diagnostic.message, diagnostic.hint)
