"""The rules of the `.gitignore` files in a workspace."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from re import PatternError

from msgspec import Struct
lazy from pathspec import GitIgnoreSpec

GITIGNORE_FILENAME = ".gitignore"


class IgnoreRules(Struct, frozen=True, cache_hash=True):
    """The `.gitignore` files that apply in one directory, as `(directory prefix, content)`, innermost first."""

    files: tuple[tuple[str, str], ...] = ()

    def add_file(self, prefix: str, path: str) -> IgnoreRules:
        """Return these rules extended by the file at `path`. Like Git, it does not follow a symlink."""
        with suppress(OSError):
            if stat.S_ISREG(os.lstat(path).st_mode):
                return IgnoreRules(((prefix, Path(path).read_text("utf-8-sig", "replace")), *self.files))
        return self

    def filter_entries(self, prefix: str, entries: Iterable[os.DirEntry[str]]) -> Iterable[os.DirEntry[str]]:
        """Return the `entries` of the directory `prefix` that are not ignored."""
        if not self.files:
            return entries
        entries_by_name = {f"{entry.name}/" if entry.is_dir() else entry.name: entry for entry in entries}
        for name in _find_ignored_names(self, prefix, tuple(entries_by_name)):
            del entries_by_name[name]
        return entries_by_name.values()


@lru_cache(maxsize=16_384)  # matching costs more than the rest of a search
def _find_ignored_names(rules: IgnoreRules, prefix: str, names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(name for name in names if _is_ignored(rules, prefix + name))


def _is_ignored(rules: IgnoreRules, path: str) -> bool:
    for prefix, content in rules.files:
        if (is_ignored := _compile_rules(content).check_file(path.removeprefix(prefix)).include) is not None:
            return is_ignored
    return False


@lru_cache(maxsize=1024)
def _compile_rules(content: str) -> GitIgnoreSpec:
    spec = GitIgnoreSpec([])
    for line in content.splitlines():
        with suppress(ValueError, PatternError):  # Git skips an invalid pattern too
            spec += GitIgnoreSpec.from_lines([line])
    return spec
