"""Importing a tool's module, listing the files that it can import, and importing it again after an edit."""

import ast
import importlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from msgspec import Struct

from engine.tools import module_finder

type FileVersion = tuple[int, int] | None  # modification time and size; None if the file cannot be read


class _SourceRecord(Struct, frozen=True):
    version: FileVersion
    dependencies: set[Path]  # the files that its import statements would load, whether or not they exist
    is_reloadable: bool  # false if the host application imported it first


_source_records: dict[tuple[Path, Path], _SourceRecord] = {}  # by file and import root
_import_lock = threading.RLock()


def get_file_version(path: Path) -> FileVersion:
    """Return a value that changes when the file at `path` is edited, created or deleted."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def import_tool_file(path: Path, code_files: set[Path]) -> ModuleType:
    """Import the file at the resolved `path`, and add the files that it can import to `code_files`."""
    with _import_lock:
        module_finder.add_tool_directory(path.parent)
        root = module_finder.find_import_root(path.parent)
        # A new `__init__.py` in `root` would make it a package, and be executed.
        code_files |= _refresh_sources({path, root / "__init__.py"}, root)
        if path.stem == "__init__" and root != path.parent:
            return importlib.import_module(module_finder.qualify_name(path.parent.name, path.parent.parent))
        return module_finder.import_file(path)


def import_tool_module(name: str, directory: Path, code_files: set[Path]) -> ModuleType:
    """Like `import_tool_file`, for the module `name`, which is installed or in `directory`."""
    top_level, dot, submodule = name.partition(".")
    if top_level == "engine":
        return importlib.import_module(name)
    with _import_lock:
        directory = directory.resolve()
        module_finder.add_tool_directory(directory)
        root = module_finder.find_import_root(directory)
        directories = module_finder.list_search_directories(directory, root)
        if files := set(_iter_absolute_candidates(name, directories)):
            code_files |= _refresh_sources(files | {root / "__init__.py"}, root)
        return importlib.import_module(module_finder.resolve_name(top_level, directories) + dot + submodule)


def _refresh_sources(entry_files: set[Path], root: Path) -> set[Path]:
    """Return `entry_files` with their transitive dependencies, and unload the modules that an edit made stale."""
    files = set(entry_files)
    pending_files = list(files)
    changed_files = set()
    while pending_files:
        path = pending_files.pop()
        version = get_file_version(path)
        record = _source_records.get((path, root))
        if record is None or record.version != version:
            if record:
                changed_files.add(path)
            is_reloadable = record.is_reloadable if record else not (version and module_finder.is_host_module(path))
            dependencies = set(_iter_dependencies(path, root)) if version else set()
            record = _source_records[path, root] = _SourceRecord(version, dependencies, is_reloadable)
        pending_files += record.dependencies - files
        files |= record.dependencies
    _unload_dependents(changed_files)
    module_finder.invalidate_directories({path.parent for path in files})
    return files


def _unload_dependents(changed_files: set[Path]) -> None:
    stale_files: set[Path] = set()
    while changed_files:
        stale_files |= changed_files
        changed_files = {
            path for (path, _), record in _source_records.items() if not record.dependencies.isdisjoint(changed_files)
        } - stale_files
    if stale_files:
        for path in stale_files - {path for (path, _), record in _source_records.items() if not record.is_reloadable}:
            if module := module_finder.find_loaded_module(path.resolve()):
                _unload_module(module)


def _unload_module(module: ModuleType) -> None:
    for name in [name for name, other in sys.modules.copy().items() if other is module]:
        del sys.modules[name]
        parent_name, _, stem = name.rpartition(".")
        if getattr(sys.modules.get(parent_name), stem, None) is module:
            delattr(sys.modules[parent_name], stem)
    if module.__spec__ and module.__spec__.cached:
        with suppress(OSError):
            Path(module.__spec__.cached).unlink()


def _iter_dependencies(path: Path, root: Path) -> Iterator[Path]:
    """Yield the local files that the import statements of `path` can load, including those inside functions."""
    yield from (parent / "__init__.py" for parent in path.parents if parent != root and parent.is_relative_to(root))
    try:
        tree = ast.parse(path.read_bytes(), path)
    except OSError, SyntaxError, ValueError:  # the import reports it
        return
    directories = module_finder.list_search_directories(path.parent, root)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _iter_absolute_candidates(alias.name, directories)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:  # each may be a submodule
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                if not node.level:
                    yield from _iter_absolute_candidates(name, directories)
                elif node.level <= len(path.parents):
                    yield from _iter_candidates(name, path.parents[node.level - 1])


def _iter_absolute_candidates(name: str, directories: Sequence[Path]) -> Iterator[Path]:
    if not module_finder.is_installed(name.partition(".")[0]):
        for directory in directories:
            yield from _iter_candidates(name, directory)


def _iter_candidates(name: str, directory: Path) -> Iterator[Path]:
    for segment in name.split("."):
        yield directory / f"{segment}.py"
        directory /= segment
        yield directory / "__init__.py"
