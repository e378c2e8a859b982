"""Loading a machine with everything that it calls, and caching the result until one of its files changes."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from engine import analysis
from engine.language.diagnostics import Diagnostic, DiagnosticReport
from engine.language.errors import InvalidMachine
from engine.language.sources import SourceCache
from engine.models.profiles import PROFILES
from engine.models.sampling import list_unsupported_parameters
from engine.runtime.program import LinkedProgram
from engine.tools.linker import Linker
from engine.tools.modules import FileVersion, get_file_version
from engine.tools.references import resolve_machine_path


def link_and_check(
    path: str | os.PathLike[str], sources: SourceCache, report: DiagnosticReport | None = None
) -> tuple[LinkedProgram | None, DiagnosticReport]:
    """Return the linked program, or None if it cannot be parsed, and `report` with its diagnostics.

    Raises `UsageError` if `path` cannot be read.
    """
    report = report or DiagnosticReport()
    linked_program = Linker(sources, report).link(Path(os.path.realpath(resolve_machine_path(path))))
    if linked_program:
        analysis.check_program(linked_program.program, [*PROFILES, "local"], list_unsupported_parameters, report)
    return linked_program, report


class LoadResult(Struct, frozen=True):
    """A machine file's program, if it could be parsed, and its diagnostics."""

    linked_program: LinkedProgram | None
    diagnostics: list[Diagnostic]
    has_errors: bool

    def require_program(self) -> LinkedProgram:
        """Return the program. Raises `InvalidMachine` if it has errors."""
        if self.linked_program is None or self.has_errors:
            raise InvalidMachine(self.diagnostics)
        return self.linked_program


def load_machine(path: str | os.PathLike[str]) -> LoadResult:
    """Read, link and check the machine at `path`. Raises `UsageError` if it cannot be read."""
    linked_program, report = link_and_check(path, SourceCache())
    return LoadResult(linked_program, report.diagnostics, report.has_errors)


class MachineLoader:
    """A cache of machines for a long-running process, which follows edits to their files."""

    def __init__(self) -> None:
        self._cache: dict[Path, tuple[LoadResult, Sequence[FileVersion]]] = {}

    def load_machine(self, path: Path) -> LoadResult:
        """Return the same result for as long as it has no errors and none of its files changes."""
        if path in self._cache:
            result, file_versions = self._cache[path]
            if file_versions == _get_file_versions(result.require_program()):
                return result
            self._cache.pop(path, None)
        result = load_machine(path)
        if result.linked_program and not result.has_errors:
            self._cache[path] = result, _get_file_versions(result.linked_program)
        return result


def _get_file_versions(linked_program: LinkedProgram) -> list[FileVersion]:
    return [get_file_version(path) for path in linked_program.source_files]
