"""Finds and loads the machine files that the command line names."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from engine.cli.environment import apply_dotenv
from engine.language.diagnostics import Diagnostic
from engine.language.errors import InvalidMachine, UsageError
from engine.tools.machine_files import iter_machine_files
from engine.tools.references import resolve_machine_path
lazy from engine import api  # `check` does not need the runner, the ledger or the model clients


def resolve_package_arguments(arguments: argparse.Namespace) -> None:
    """Replace each `pkg:PACKAGE/path` among the paths in `arguments` by the path that it names."""
    for name, value in vars(arguments).items():
        if isinstance(value, Path):
            setattr(arguments, name, resolve_machine_path(value))
        elif isinstance(value, list):
            value[:] = [resolve_machine_path(item) if isinstance(item, Path) else item for item in value]


def find_machine_files(paths: Sequence[Path]) -> list[Path]:
    """Return the files in `paths`, and the machines below its directories. The default is the current directory.

    Raises `UsageError` if there are none.
    """
    paths = paths or [Path()]
    files = [file for path in paths for file in (iter_machine_files(path) if path.is_dir() else [path])]
    if not files:
        searched = ", ".join(str(path.resolve()) for path in paths)
        raise UsageError(f"there are no machine files in {searched}; `engine new NAME` creates one")
    return list(dict.fromkeys(files))


def load_machines(paths: Sequence[Path]) -> list[api.Machine]:
    """Load the machines in `paths`, each with its `.env`. Raises one `InvalidMachine` with all their diagnostics."""
    machines = []
    diagnostics: set[Diagnostic] = set()
    for file in find_machine_files(paths):
        try:
            with apply_dotenv(file):
                machines.append(api.load(file))
        except InvalidMachine as error:
            diagnostics.update(error.diagnostics)
    if diagnostics:
        raise InvalidMachine(sorted(diagnostics))
    return machines
