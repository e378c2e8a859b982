"""The machine files that the page lists, including those with errors."""

import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from engine.api import Machine
from engine.execution.loader import MachineLoader
from engine.execution.options import RunOptions
from engine.language.diagnostics import Diagnostic, Position
from engine.language.errors import UsageError
from engine.serve.catalog import ServedMachine

_RESCAN_INTERVAL_SECONDS = 30


class MachineEntry(Struct, frozen=True):
    """The current state of one machine file."""

    file: Path
    name: str
    description: str
    diagnostics: list[Diagnostic]
    served_machine: ServedMachine | None = None  # None if it has errors


class MachineIndex:
    """The files that `find_files` returns, reloaded when they change. No other file is ever read.

    Its methods raise `UsageError` if `options` are invalid for a machine.
    """

    def __init__(self, find_files: Callable[[], Sequence[Path]], options: RunOptions) -> None:
        self._find_files = find_files
        self._options = options
        self._loader = MachineLoader()
        self._entries: list[MachineEntry] = []
        self._known_files: list[Path] = []
        self._scan_time = -math.inf

    def list_entries(self) -> list[MachineEntry]:
        """Return an entry for each file."""
        self._scan_time = time.monotonic()
        self._entries = list(map(self._load_entry, self._list_files()))
        return self._entries

    def list_machines(self) -> list[ServedMachine]:
        """Return the machines that had no errors at the last scan, which is repeated if it is too old."""
        if time.monotonic() - self._scan_time > _RESCAN_INTERVAL_SECONDS:
            self.list_entries()
        return [entry.served_machine for entry in self._entries if entry.served_machine]

    def find_entry(self, file: str) -> MachineEntry | None:
        """Return the entry whose real path is `file`, or None."""
        return next((self._load_entry(path) for path in self._list_files() if str(path) == file), None)

    def _list_files(self) -> list[Path]:
        """A file stays listed while it exists, so that an edit that breaks its `machine` key gives a diagnostic."""
        found_files = [Path(os.path.realpath(file)) for file in self._find_files()]
        self._known_files = list(dict.fromkeys([*found_files, *filter(Path.is_file, self._known_files)]))
        return self._known_files

    def _load_entry(self, file: Path) -> MachineEntry:
        try:
            result = self._loader.load_machine(file)
        except UsageError as error:
            diagnostic = Diagnostic(Position(str(file), 1, 1), "error", "unreadable", error.message, "save it as UTF-8")
            return MachineEntry(file, file.stem, "", [diagnostic])
        if not result.linked_program:
            return MachineEntry(file, file.stem, "", result.diagnostics)
        machine = Machine(result.linked_program, result.diagnostics)
        served_machine = None if result.has_errors else ServedMachine(machine, self._options)
        return MachineEntry(file, machine.name, machine.description, result.diagnostics, served_machine)
