"""Walks the workspace and the granted paths, and finds the mounts that enforce a `SandboxPolicy`."""

# Paths are strings here, because a `Path` per entry would double the time of a scan.
# ruff: noqa: PTH101, PTH102, PTH110, PTH112, PTH114, PTH115, PTH116, PTH118, PTH120

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from engine.runtime.data_directory import is_private_name
from engine.runtime.tool import ToolContext

from ..private_files import iter_external_private_paths
from ..python_environment import PythonEnvironment, get_module_source, is_module_name
from .policy import PathRule, SandboxPolicy, allows_file, enter_directory

# A `sparse` directory has only the entries that are mounted in it. An `empty` file reads as empty, so that `git diff`
# works beside a tracked `.env.example`, and a `denied` file cannot be opened.
type MountKind = Literal["write", "read", "sparse", "empty", "denied", "symlink"]

_KERNEL_DIRECTORIES = frozenset({"/proc", "/dev", "/sys"})


class _Directory(Struct):
    path: str
    parent_kind: MountKind | None
    read_rule: PathRule
    write_rule: PathRule


class WorkspaceScanner:
    """One scan. A path gets a mount only if its access differs from that of its directory."""

    def __init__(self, context: ToolContext, policy: SandboxPolicy) -> None:
        self.mounts: dict[str, MountKind] = {}
        # The protected entries of writable directories, each with its target if it is a symlink.
        self._protected_entries: set[tuple[str, str | None]] = set()
        self._unlistable_directories: set[str] = set()
        self._context = context
        self._policy = policy
        self._workspace = str(context.workspace)
        self._data_directory = str(context.data_directory)
        self._read_paths = set(map(str, policy.read_paths))
        self._write_paths = set(map(str, policy.write_paths))
        self._entry_points = {self._workspace, *self._read_paths}
        self._entry_ancestors = {str(parent) for path in self._entry_points for parent in Path(path).parents}
        self._python = PythonEnvironment()
        self._source_keys = {str(path).casefold() for path in context.source_files}
        self._source_directories = set(map(os.path.dirname, self._source_keys))
        self._writable_directories: set[str] = set()
        self._locked_directories: set[str] = set()  # not writable, although the `write` rule allows it
        self._bytecode_directories: set[str] = set()  # those of the protected modules
        self._private_paths = list(iter_external_private_paths(context))
        self._kind_by_inode: dict[int, MountKind] = {}
        self._previous_scan: WorkspaceScanner | None = None

    @property
    def roots(self) -> list[Path]:
        """The workspace and the granted paths, except those inside another."""
        paths = set(map(Path, self._entry_points))
        return sorted(path for path in paths if paths.isdisjoint(path.parents))

    @property
    def has_writable_directory(self) -> bool:
        """Whether a command can create a file."""
        return bool(self._writable_directories)

    def find_mounts(self) -> None:
        """Fill `mounts`."""
        self._scan_roots()
        self._kind_by_inode = dict(self._iter_linked_inodes())
        if self._kind_by_inode:
            self._scan_roots()
        self._protect_bytecode()
        # A mount point cannot be renamed, so a protected path cannot be replaced by way of its directory.
        for path in [*self.mounts, *(path for path, _ in self._protected_entries)]:
            while (path := os.path.dirname(path)) not in self.mounts and path in self._writable_directories:
                self.mounts[path] = "write"

    def find_created_paths(self) -> list[Path]:
        """Scan again, and return the protected paths that have appeared since `find_mounts`."""
        scanner = WorkspaceScanner(self._context, self._policy)
        scanner._previous_scan = self
        scanner._python = self._python  # a module that was imported meanwhile is not a new file
        scanner._scan_roots()
        return sorted(Path(path) for path, _ in scanner._protected_entries - self._protected_entries)

    def _protect_bytecode(self) -> None:
        for path in self._bytecode_directories:
            if os.path.dirname(path) in self._writable_directories:
                with suppress(OSError):
                    os.mkdir(path)
            is_writable = not self._writable_directories.isdisjoint((path, os.path.dirname(path)))
            if is_writable and os.path.exists(path) and not os.path.islink(path) and self.mounts.get(path) != "sparse":
                self.mounts[path] = "read"

    def _scan_roots(self) -> None:
        pending = []
        for root in map(str, self.roots):
            if root == self._workspace or os.path.isdir(root):
                pending.append(_Directory(root, None, None, None))
            elif os.path.exists(root):
                is_writable = root in self._write_paths and not self._is_protected_source(root)
                self.mounts[root] = "write" if is_writable else "read"
        while pending:
            pending += self._scan_directory(pending.pop())

    def _scan_directory(self, directory: _Directory) -> Iterator[_Directory]:
        """Add the mounts for `directory` and its files, and yield its subdirectories."""
        path = directory.path
        read_rule, write_rule = directory.read_rule, directory.write_rule
        if path == self._workspace:
            read_rule = () if read_rule == () else self._policy.read_rule
            write_rule = () if write_rule == () else self._policy.write_rule
        if self._previous_scan and write_rule is None and not self._leads_to_entry_point(path):
            return
        entries = self._list_directory(path)
        if path in self._read_paths:
            read_rule = ()
        if write_rule is not None and self._is_locked_directory(path, entries or [], read_rule, write_rule):
            self._locked_directories.add(path)
            write_rule = None
        if path in self._write_paths:
            write_rule = ()
        kind: MountKind = "write" if write_rule == () else "read" if read_rule == () else "sparse"
        if entries is None:
            kind, write_rule = "sparse", None
        self._add_mount(path, kind, directory.parent_kind)
        if kind == "write":
            self._writable_directories.add(path)
        if read_rule is None and write_rule is None and path not in self._entry_ancestors:
            return
        has_sources = write_rule is not None and self._may_contain_sources(path)
        is_uniform = read_rule == () and not write_rule and not has_sources and not self._kind_by_inode
        is_uniform = is_uniform and path not in self._entry_ancestors
        for entry in entries or ():
            name = entry.name
            if is_uniform and name[0] != "." and entry.is_file(follow_symlinks=False):
                continue
            if is_private_name(name) or entry.path == self._data_directory:
                self._hide_private_entry(entry, kind)
                continue
            is_protected = name.casefold() == ".git" or (has_sources and self._is_protected_code(entry))
            if is_protected and kind == "write":
                self._record_protected_entry(entry)
            entry_write_rule = None if is_protected else write_rule
            if not entry.is_dir(follow_symlinks=False):
                self._scan_file(entry, kind, read_rule, entry_write_rule)
            elif entry.path not in _KERNEL_DIRECTORIES:
                rules = enter_directory(read_rule, name), enter_directory(entry_write_rule, name)
                yield _Directory(entry.path, kind, *rules)

    def _scan_file(
        self, entry: os.DirEntry[str], parent_kind: MountKind, read_rule: PathRule, write_rule: PathRule
    ) -> None:
        is_readable = entry.path in self._read_paths or allows_file(read_rule, entry.name)
        if entry.is_symlink():  # it resolves inside the sandbox, where its target has its own access
            if is_readable and parent_kind == "sparse":
                self.mounts[entry.path] = "symlink"
            return
        is_granted = entry.path in self._write_paths and not self._is_protected_source(entry.path)
        kind: MountKind = "write" if is_granted or allows_file(write_rule, entry.name) else "read"
        # A read-only mount does not stop a connection to a socket, or a write to a FIFO.
        if not is_readable or not (entry.is_file() or entry.path in self._read_paths):
            kind = "denied"
        elif self._kind_by_inode:
            kind = self._kind_by_inode.get(entry.inode(), kind)
        self._add_mount(entry.path, kind, parent_kind)

    def _add_mount(self, path: str, kind: MountKind, parent_kind: MountKind | None) -> None:
        is_omitted = parent_kind == "sparse" and kind in ("empty", "denied")
        if path == self._workspace or (kind != parent_kind and not is_omitted):
            self.mounts[path] = kind
        else:
            self.mounts.pop(path, None)  # from the scan that did not know `_kind_by_inode`

    def _hide_private_entry(self, entry: os.DirEntry[str], parent_kind: MountKind) -> None:
        if parent_kind == "write":
            self._record_protected_entry(entry)
        if entry.is_dir(follow_symlinks=False):
            self._add_mount(entry.path, "sparse", parent_kind)
            if not self._previous_scan and entry.path != self._data_directory:
                self._private_paths += (root / name for root, _, names in Path(entry).walk() for name in names)
            return
        self._private_paths.append(Path(entry))
        if not entry.is_symlink():
            self._add_mount(entry.path, "empty", parent_kind)

    def _record_protected_entry(self, entry: os.DirEntry[str]) -> None:
        self._protected_entries.add((entry.path, os.readlink(entry) if entry.is_symlink() else None))

    def _list_directory(self, path: str) -> list[os.DirEntry[str]] | None:
        """Return the entries of `path`, or None if they are unknown, in which case the directory must be hidden."""
        previous = self._previous_scan
        if previous and path not in previous._unlistable_directories and not os.access(path, os.R_OK | os.X_OK):
            with suppress(OSError):  # otherwise a command could conceal what it created
                os.chmod(path, os.stat(path).st_mode | stat.S_IRUSR | stat.S_IXUSR)
        try:
            with os.scandir(path) as iterator:
                return list(iterator)
        except OSError:
            self._unlistable_directories.add(path)
            return None

    def _leads_to_entry_point(self, path: str) -> bool:
        return path in self._entry_points or path in self._entry_ancestors

    def _is_named_as_writable(self, path: str) -> bool:
        """Return whether a `write` list names `path`, which then accepts new files even if none is readable."""
        parts = Path(path).parts[len(self._context.workspace.parts) :]
        rule = self._policy.write_rule
        for name in parts[:-1]:
            rule = enter_directory(rule, name)
        return bool(rule)

    def _is_locked_directory(
        self, path: str, entries: list[os.DirEntry[str]], read_rule: PathRule, write_rule: PathRule
    ) -> bool:
        if self._previous_scan:  # the command could write to any directory that it created
            return path in self._previous_scan._locked_directories
        if read_rule is None and write_rule == () and not self._is_named_as_writable(path):
            return True
        is_package = path != self._workspace and self._python.is_imported_package(path)
        has_marker = "pyvenv.cfg" in [entry.name for entry in entries]
        return is_package or has_marker or self._python.is_installation(path)

    def _may_contain_sources(self, directory: str) -> bool:
        return directory.casefold() in self._source_directories or self._python.may_contain_modules(directory)

    def _is_protected_source(self, path: str) -> bool:
        if not is_module_name(path):
            return path.casefold() in self._source_keys
        is_source = str(get_module_source(Path(path))).casefold() in self._source_keys
        return is_source or path.casefold() in self._source_keys or bool(self._python.get_module_reason(Path(path)))

    def _is_protected_code(self, entry: os.DirEntry[str]) -> bool:
        """Return whether `entry` is a file of the machine, or Python could load a protected module from it."""
        if entry.name == "__pycache__":
            return entry.is_symlink()  # `_protect_bytecode` handles a directory
        if entry.is_symlink() and entry.name.isidentifier():
            return self._is_protected_source(os.path.join(entry.path, "__init__.py"))
        is_protected = self._is_protected_source(entry.path)
        if is_protected and entry.name.endswith(".py"):
            self._bytecode_directories.add(os.path.join(os.path.dirname(entry.path), "__pycache__"))
        return is_protected

    def _iter_linked_inodes(self) -> Iterator[tuple[int, MountKind]]:
        """Yield the inode of each protected or private file that has another name, with the access for that name."""
        groups: list[tuple[MountKind, list[Path]]] = [
            ("read", list(self._context.source_files)),
            ("empty", self._private_paths),
        ]
        for kind, paths in groups:
            for path in paths:
                with suppress(OSError):
                    status = path.stat()
                    if stat.S_ISREG(status.st_mode) and (status.st_nlink > 1 or path.is_symlink()):
                        yield status.st_ino, kind
