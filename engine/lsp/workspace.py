"""The editor's unsaved buffers over the files on disk, the trusted directories, and loading a machine from them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from lsprotocol import types as lsp
from msgspec import Struct
from pygls.workspace import PositionCodec

from engine.execution.loader import link_and_check
from engine.language.diagnostics import Diagnostic, DiagnosticReport, Position
from engine.language.errors import UsageError
from engine.language.expressions.tree_cache import TreeCache
from engine.language.sources import SourceCache, read_text
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.program import Program
from engine.runtime.tool import Tool
from engine.tools.linker import MACHINE_SUFFIXES, Linker
from engine.tools.machine_files import is_machine_source, iter_machine_files
from engine.tools.references import IMPORT_DISABLED_HINT, UnresolvedToolError, disable_imports

type EnvironmentLoader = Callable[[Path], AbstractContextManager[None]]  # applies the `.env` of a machine file

UNTRUSTED_CODE = "untrusted"

# libyaml counts these as line breaks and editors do not, which would shift every later position.
_UNICODE_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


class CheckResult(Struct, frozen=True):
    """The diagnostics of a machine, and the real paths of the files that were read for them."""

    diagnostics: list[Diagnostic]
    paths: frozenset[Path]


class _BufferSources(SourceCache):
    """Reads each file through `workspace`, unless its real path is in `overrides`."""

    def __init__(self, workspace: Workspace, overrides: Mapping[Path, str]) -> None:
        super().__init__()
        self._workspace = workspace
        self._overrides = overrides

    def read_source(self, path: Path) -> str:
        if path not in self.texts:
            text = self._overrides.get(resolve_path(path))
            self.texts[path] = self._workspace.read_text(path) if text is None else text
        return self.texts[path]


class _EditorReport(DiagnosticReport):
    """Reports a disabled import as a warning: as an error, it would hide the machine's other warnings."""

    def add_error(self, position: Position, code: str, message: str, hint: str) -> None:
        if hint == IMPORT_DISABLED_HINT:
            self.add_warning(position, UNTRUSTED_CODE, message, hint)
        else:
            super().add_error(position, code, message, hint)


def resolve_path(path: str | Path) -> Path:
    """Return the real path of `path`, which identifies a file in the workspace."""
    return Path(os.path.realpath(path))


class Workspace:
    """The files that the editor sees. Only a machine in one of `trusted_directories` has its Python code imported."""

    def __init__(self, trusted_directories: Iterable[Path], load_environment: EnvironmentLoader) -> None:
        self.trusted_directories = set(map(resolve_path, trusted_directories))
        self.root_directories: list[Path] = []
        self.codec = PositionCodec()
        self.machine_paths: set[Path] = set()  # of the open buffers that are machines
        self._load_environment = load_environment
        self._buffers: dict[Path, str] = {}
        self._uris: dict[Path, str] = {}
        self._tree_caches: dict[Path, TreeCache] = defaultdict(TreeCache)

    def update_buffer(self, path: Path, uri: str, text: str) -> None:
        """Store the unsaved `text` of `path`. A machine stays one until it is closed, whatever its keys."""
        self._buffers[path] = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self._uris[path] = uri
        if path.suffix.lower() in MACHINE_SUFFIXES and is_machine_source(text.encode(errors="replace")):
            self.machine_paths.add(path)

    def close_buffer(self, path: Path) -> None:
        """Discard the unsaved text of `path`."""
        self._buffers.pop(path, None)
        self._tree_caches.pop(path, None)
        self.machine_paths.discard(path)

    def read_text(self, path: Path) -> str:
        """Return the buffer of `path`, or else the file. Raises `UsageError`."""
        text = self._buffers.get(resolve_path(path))
        return _UNICODE_LINE_BREAK.sub(self._replace_line_break, read_text(path) if text is None else text)

    def _replace_line_break(self, match: re.Match[str]) -> str:
        return "\xb7" if match[0] == "\x85" else "\ufffd"  # of equal length in UTF-8 and UTF-16

    def read_lines(self, path: Path) -> list[str]:
        """Return the lines of `path`, or one empty line if it is unreadable."""
        try:
            return self.read_text(path).split("\n")
        except UsageError:
            return [""]

    def is_saved(self, path: Path) -> bool:
        """Return whether the buffer of `path`, if it has one, equals the file."""
        try:
            return path not in self._buffers or self._buffers[path] == read_text(path)
        except UsageError:
            return False

    def get_uri(self, path: Path) -> str:
        """Return the URI by which the editor knows `path`."""
        return self._uris.get(path) or path.as_uri()

    def to_range(self, lines: list[str], position: Position, length: int) -> lsp.Range:
        """Return the range of `length` characters at `position` in `lines`, in the editor's encoding."""
        line = min(position.line, len(lines)) - 1
        start = self.codec.client_num_units(lines[line][: position.column - 1])
        end = self.codec.client_num_units(lines[line][: position.column - 1 + length])
        return lsp.Range(lsp.Position(line, start), lsp.Position(line, end))

    def to_position(self, path: Path, position: lsp.Position) -> Position:
        """Return the source position of the editor's `position` in `path`."""
        lines = [f"{line}\n" for line in self.read_lines(path)]
        converted = self.codec.position_from_client_units(lines, position)
        return Position(str(path), converted.line + 1, min(converted.character + 1, len(lines[converted.line])))

    def list_machine_paths(self) -> list[Path]:
        """Return the open machines, then the others below the root directories."""
        paths = (resolve_path(path) for root in self.root_directories for path in iter_machine_files(root))
        return list(dict.fromkeys([*sorted(self.machine_paths), *paths]))

    def is_trusted(self, path: Path) -> bool:
        """Return whether the real `path` is in a trusted directory."""
        return any(map(path.is_relative_to, self.trusted_directories))

    def get_root_directory(self, path: Path) -> Path:
        """Return the innermost root directory that contains `path`, or else its parent."""
        return max(filter(path.is_relative_to, self.root_directories), default=path.parent)

    def check_machine(self, path: Path, overrides: Mapping[Path, str] = frozendict()) -> CheckResult:
        """Check the machine at `path` as `engine check` does, with `overrides` as the text of some files."""
        sources = _BufferSources(self, overrides)
        report = _EditorReport()
        try:
            with self._apply_trust(path), self._tree_caches[path].reuse_trees():
                link_and_check(path, sources, report)
        except UsageError as error:
            report.add_error(Position(str(path), 1, 1), "unreadable", error.message, "correct that file")
        return CheckResult(report.diagnostics, frozenset(map(resolve_path, [path, *sources.texts])))

    def link_machine(self, path: Path, text: str) -> Program | None:
        """Return the program of `text`, as the machine at `path`, or None if it cannot be parsed."""
        try:
            with self._apply_trust(path), self._tree_caches[path].reuse_trees():
                linked_program = Linker(_BufferSources(self, {path: text}), DiagnosticReport()).link(path)
        except UsageError:
            return None
        return linked_program.program if linked_program else None

    def resolve_tool(self, reference: str, program: Program) -> Tool | Program | None:
        """Return the tool or machine that `reference` names in `program`, or None if its signature is unknown."""
        try:
            with self._apply_trust(program.machine.path):
                callee = Linker(_BufferSources(self, {}), DiagnosticReport()).resolve(reference, program.machine)
        except UnresolvedToolError, UsageError:
            return None
        return None if isinstance(callee, McpToolReference) else callee

    @contextmanager
    def _apply_trust(self, path: Path) -> Iterator[None]:
        with self._load_environment(path) if self.is_trusted(path) else disable_imports():
            yield
