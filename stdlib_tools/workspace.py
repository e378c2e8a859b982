"""Path resolution and access control for the file tools."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from engine.language.diagnostics import format_names
from engine.language.errors import EngineError
from engine.runtime.data_directory import is_private_name
from engine.runtime.tool import ToolContext

from .globs import GlobMatcher, expand_braces
from .output_limits import replace_surrogates
from .private_files import PrivateFileIndex
from .python_environment import get_module_source, get_protection_reason

_MAX_QUOTED_LENGTH = 200


class WorkspacePath(Struct, frozen=True):
    """A file or directory in the workspace, which need not exist."""

    path: Path  # absolute, with symlinks resolved
    parts: tuple[str, ...]  # relative to the workspace

    def __str__(self) -> str:
        return replace_surrogates("/".join(self.parts)) or "."


class Workspace:
    """The workspace of `context`, restricted by the rules for `capability`."""

    def __init__(self, context: ToolContext, capability: Literal["read", "write"]) -> None:
        self._context = context
        self._capability = capability
        self._allowlists = context.permissions.get_allowlists(capability)
        self._data_directory_key = (
            _to_comparison_key(context.data_directory)
            if context.data_directory.is_relative_to(context.workspace)
            else None
        )
        self._matchers = [compile_allowlist(allowlist) for allowlist in self._allowlists]

    def resolve_file(self, raw_path: str) -> WorkspacePath:
        """Resolve `raw_path` as a file. Raises a `permission` error if access to it is not allowed."""
        target = self._resolve_in_workspace(raw_path)
        if PrivateFileIndex(self._context).contains_file(target.path):
            raise EngineError("permission", f"`{target}` is private: it is a hard link to `.env*` or the run store")
        if self._capability == "write":
            self._reject_protected_path(target)
        *directories, name = target.parts or (".",)
        for allowlist, matcher in zip(self._allowlists, self._matchers, strict=True):
            if not matcher.enter_path(directories).filename_regex.match(name):
                raise self._build_allowlist_error(target, allowlist)
        return target

    def resolve_directory(self, raw_path: str) -> WorkspacePath:
        """Resolve `raw_path` as a directory. Raises a `permission` error if the allowlists match nothing inside it."""
        target = self._resolve_in_workspace(raw_path)
        for allowlist, matcher in zip(self._allowlists, self._matchers, strict=True):
            if not matcher.enter_path(target.parts):
                raise self._build_allowlist_error(target, allowlist)
        return target

    def scan_directory(self, parts: tuple[str, ...]) -> Iterator[os.DirEntry[str]]:
        """Yield the visible entries of the directory at `parts`, which must itself be allowed."""
        matchers = [matcher.enter_path(parts) for matcher in self._matchers]
        with os.scandir(self._context.workspace.joinpath(*parts)) as entries:
            yield from (
                entry for entry in entries if not is_private_name(entry.name) and self._is_visible(entry, matchers)
            )

    def _is_visible(self, entry: os.DirEntry[str], matchers: list[GlobMatcher]) -> bool:
        if entry.is_symlink() or (os.name == "nt" and entry.is_dir()):  # a Windows junction is not a symlink
            with suppress(EngineError, OSError):
                return (self.resolve_directory if entry.is_dir() else self.resolve_file)(entry.path).path.exists()
            return False
        if entry.is_dir():
            is_data_directory = _to_comparison_key(entry.path) == self._data_directory_key
            return not is_data_directory and all(matcher.enter_directory(entry.name) for matcher in matchers)
        return not matchers or all(matcher.filename_regex.match(entry.name) for matcher in matchers)

    def _resolve_in_workspace(self, raw_path: str) -> WorkspacePath:
        root = self._context.workspace
        try:
            path = _resolve_symlinks(root / raw_path)
        except OSError, ValueError:
            raise EngineError("tool", f"{_quote_path(raw_path)} is not a valid path") from None
        if not path.is_relative_to(root):
            raise EngineError(
                "permission", f"{_quote_path(raw_path)} is outside the workspace; use a relative path inside it"
            )
        target = WorkspacePath(path, path.relative_to(root).parts)
        unresolved_parts = Path(raw_path).parts[len(root.parts) if Path(raw_path).is_absolute() else 0 :]
        in_data_directory = self._data_directory_key and _to_comparison_key(path).startswith(self._data_directory_key)
        if in_data_directory or any(map(is_private_name, (*unresolved_parts, *target.parts))):
            raise EngineError(
                "permission", f"{_quote_path(raw_path)} is private: no tool touches `.env*` or the run store"
            )
        return target

    def _reject_protected_path(self, target: WorkspacePath) -> None:
        for directory in (".git", "__pycache__"):  # Git hooks, and the bytecode of Python tools
            if directory in map(str.casefold, target.parts):
                raise EngineError("permission", f"`{target}` is protected: no tool writes `{directory}`")
        source_keys = set(map(_to_comparison_key, self._context.source_files))
        if not source_keys.isdisjoint(map(_to_comparison_key, (target.path, get_module_source(target.path)))):
            reason = "was loaded from it" if target.path.exists() else "would import it"
            raise EngineError("permission", f"`{target}` is protected: the running machine {reason}")
        if protection_reason := get_protection_reason(target.path, self._context.workspace):
            raise EngineError("permission", f"`{target}` is protected: {protection_reason}")

    def _build_allowlist_error(self, target: WorkspacePath, allowlist: tuple[str, ...]) -> EngineError:
        allowed = format_names(allowlist) or "nothing"
        return EngineError("permission", f"`{target}` is not in the `{self._capability}` list, which allows {allowed}")


@contextmanager
def translate_os_errors(target: WorkspacePath) -> Iterator[None]:
    """Convert an `OSError`, whose message has an absolute path, to a `tool` error that names `target`."""
    try:
        yield
    except OSError as error:
        raise EngineError("tool", f"`{target}`: {error.strerror}") from None


def compile_allowlist(allowlist: tuple[str, ...]) -> GlobMatcher:
    """Return the matcher for a `read` or `write` list, at the workspace's root."""
    patterns = [pattern for entry in allowlist for pattern in expand_braces(entry)]
    return GlobMatcher.from_patterns(patterns, skip_hidden=False)


def _resolve_symlinks(path: Path) -> Path:
    # At a symlink loop `realpath` stops resolving, yet still applies `..`, which can leave a symlink in its result.
    real_path = os.path.realpath(path)
    if ".." in path.parts and os.path.realpath(real_path) != real_path:
        raise OSError("symlink loop")
    return Path(real_path)


def _to_comparison_key(path: Path | str) -> str:
    """Return a key for comparing complete path segments on file systems that may be case-insensitive."""
    return f"{path}{os.sep}".casefold()


def _quote_path(raw_path: str) -> str:
    if Path(raw_path).is_absolute():
        return "the path"
    ellipsis = "…" if len(raw_path) > _MAX_QUOTED_LENGTH else ""
    return f"`{replace_surrogates(raw_path[:_MAX_QUOTED_LENGTH])}{ellipsis}`"
