"""Checks the open machines after an edit, and converts their diagnostics for the editor."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from lsprotocol import types as lsp

from engine.language.diagnostics import Diagnostic
from engine.lsp.workspace import UNTRUSTED_CODE, CheckResult, Workspace, resolve_path

_TOKEN = re.compile(r""""[^"]*"|'[^']*'|[\w$?./-]+(?::[\w./-]+)*|\S+""")
_QUOTED_NAME = re.compile(r"`([^`]+)`")


class DiagnosticCache:
    """The latest result of each open machine. A file that several machines read has the diagnostics of all."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._results: dict[Path, CheckResult] = {}
        self._diagnostics: dict[Path, set[Diagnostic]] = {}

    def update_results(self, changed_paths: Collection[Path]) -> Iterator[tuple[Path, list[lsp.Diagnostic]]]:
        """Check the machines that read one of `changed_paths`, and yield the diagnostics of each affected file."""
        machine_paths = self._workspace.machine_paths
        self._results = {
            path: result
            if (result := self._results.get(path)) and result.paths.isdisjoint(changed_paths)
            else self._workspace.check_machine(path)
            for path in machine_paths
        }
        previous = self._diagnostics
        self._diagnostics = defaultdict(set)
        for result in self._results.values():
            for diagnostic in result.diagnostics:
                self._diagnostics[resolve_path(diagnostic.position.file)].add(diagnostic)
        for path in {*previous, *self._diagnostics, *machine_paths}:
            if path in changed_paths or previous.get(path) != self._diagnostics.get(path):
                lines = self._workspace.read_lines(path)
                yield path, [convert_diagnostic(self._workspace, lines, item) for item in self.get_diagnostics(path)]

    def get_diagnostics(self, path: Path) -> list[Diagnostic]:
        """Return the diagnostics in the file `path`, sorted by position."""
        return sorted(self._diagnostics.get(path, ()))

    def get_source_paths(self, machine_path: Path) -> frozenset[Path]:
        """Return the files that the open machine at `machine_path` reads."""
        result = self._results.get(machine_path)
        return result.paths if result else frozenset({machine_path})


def convert_diagnostic(workspace: Workspace, lines: list[str], diagnostic: Diagnostic) -> lsp.Diagnostic:
    """Return `diagnostic`, which is in `lines`, with a range over the name or the token at its position."""
    position = diagnostic.position
    text = "".join(lines[position.line - 1 : position.line])[position.column - 1 :]
    names = (name for name in _QUOTED_NAME.findall(diagnostic.message) if re.match(rf"{re.escape(name)}(?!\w)", text))
    token = _TOKEN.match(text)
    length = max(map(len, names), default=token.end() if token else 1)
    severity = lsp.DiagnosticSeverity.Error if diagnostic.severity == "error" else lsp.DiagnosticSeverity.Warning
    return lsp.Diagnostic(
        workspace.to_range(lines, position, length),
        f"{diagnostic.message}\n{diagnostic.hint}",
        severity=lsp.DiagnosticSeverity.Information if diagnostic.code == UNTRUSTED_CODE else severity,
        code=diagnostic.code,
        source="engine",
    )
