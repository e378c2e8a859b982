"""Identifies the files that no tool may access: by name, and by inode for a hard link."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from engine.runtime.data_directory import is_private_name
from engine.runtime.tool import ToolContext


def iter_external_private_paths(context: ToolContext) -> Iterator[Path]:
    """Yield the private files that may be outside the workspace: the run store's, and each machine's `.env`."""
    yield from context.data_directory.glob("*.db*")
    yield from {directory / ".env" for path in context.source_files for directory in path.parents}


class PrivateFileIndex:
    """The inodes of the run store's files, and of the private files in the workspace or at and above a machine."""

    def __init__(self, context: ToolContext) -> None:
        self._context = context

    def contains_file(self, path: Path | str) -> bool:
        """Return whether `path` is another name of a private file. Only a file with several links causes a scan."""
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
            return status.st_nlink > 1 and (status.st_dev, status.st_ino) in self._inodes
        return False

    @cached_property
    def _inodes(self) -> set[tuple[int, int]]:
        inodes = set()
        for path in self._iter_private_paths():
            with suppress(OSError):
                status = path.stat()
                inodes.add((status.st_dev, status.st_ino))
        return inodes

    def _iter_private_paths(self) -> Iterator[Path]:
        context = self._context
        yield from iter_external_private_paths(context)
        for directory, _, names in context.workspace.walk():
            is_private_directory = any(map(is_private_name, directory.parts[len(context.workspace.parts) :]))
            yield from (directory / name for name in names if is_private_directory or is_private_name(name))
