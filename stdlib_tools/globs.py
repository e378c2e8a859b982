"""Glob patterns, matched one path segment at a time, so that a directory walk can prune subtrees."""

import fnmatch
import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache, reduce
from itertools import islice

from engine.language import limits
from engine.language.errors import EngineError

type _Segments = tuple[str, ...]  # a pattern split at its slashes
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")


class GlobMatcher:
    """The remainder of a set of patterns inside one directory. It is falsy if nothing below can match."""

    def __init__(self, patterns: frozenset[_Segments], skip_hidden: bool) -> None:
        # `**` also matches zero directories.
        self._patterns = patterns | {segments[1:] for segments in patterns if segments[0] == "**"}
        self._skip_hidden = skip_hidden

    @staticmethod
    def from_patterns(patterns: Iterable[str], *, skip_hidden: bool) -> GlobMatcher:
        """Compile `patterns`. With `skip_hidden`, only a segment that starts with a dot matches a hidden directory."""
        return _get_matcher(frozenset(map(_split_pattern, patterns)), skip_hidden)

    def __bool__(self) -> bool:
        return bool(self._patterns)

    @property
    def matches_everything(self) -> bool:
        """Whether every file at any depth matches."""
        return ("**", "*") in self._patterns and not self._skip_hidden

    @cached_property
    def filename_regex(self) -> re.Pattern[str]:
        """A regular expression for the names of the matching files in this directory."""
        regexes = [_compile_segment(segments[0]).pattern for segments in self._patterns if len(segments) == 1]
        return re.compile("|".join(regexes) or "(?!)")

    def enter_directory(self, directory: str, *, literal_only: bool = False) -> GlobMatcher:
        """Return the matcher inside `directory`. With `literal_only`, wildcards do not match `directory`."""
        is_hidden = self._skip_hidden and directory.startswith(".")
        remaining = frozenset(
            segments if segments[0] == "**" else segments[1:]
            for segments in self._patterns
            if len(segments) > 1
            and (segments[0].startswith(".") or not is_hidden)
            and (segments[0] == directory != "**" if literal_only else _compile_segment(segments[0]).match(directory))
        )
        return _get_matcher(remaining, self._skip_hidden)

    def enter_path(self, directories: Iterable[str]) -> GlobMatcher:
        """Return the matcher inside the nested `directories`."""
        return reduce(GlobMatcher.enter_directory, directories, self)


def expand_braces(pattern: str) -> list[str]:
    """Expand each `{a,b}` in `pattern`. Raises a `tool` error if it is too long or has too many alternatives."""
    if len(pattern) <= limits.GLOB_LENGTH:
        expanded = list(islice(_iter_expansions(pattern), limits.GLOB_ALTERNATIVES + 1))
        if len(expanded) <= limits.GLOB_ALTERNATIVES:
            return expanded
    limit = f"{limits.GLOB_LENGTH} characters and {limits.GLOB_ALTERNATIVES} alternatives"
    raise EngineError("tool", f"the glob pattern is past the limit of {limit}; use a simpler one")


def _iter_expansions(pattern: str) -> Iterator[str]:
    if braces := _BRACES.search(pattern):
        for alternative in braces[1].split(","):
            yield from _iter_expansions(pattern[: braces.start()] + alternative + pattern[braces.end() :])
    else:
        yield pattern


def _split_pattern(pattern: str) -> _Segments:
    """Split `pattern` so that the last segment matches files: `src/` and `src/**` both become `src/**/*`."""
    segments: list[str] = []
    for segment in posixpath.normpath(pattern + "**" if pattern.endswith("/") else pattern).split("/"):
        if segment != "**" or segments[-1:] != ["**"]:
            segments.append(segment)
    return (*segments, "*") if segments[-1] == "**" else tuple(segments)


@lru_cache(maxsize=1024)
def _compile_segment(segment: str) -> re.Pattern[str]:
    # A segment also matches itself literally, for directories such as `[id]`.
    return re.compile(rf"{fnmatch.translate(segment)}|{re.escape(segment)}\Z")


_get_matcher = lru_cache(maxsize=1024)(GlobMatcher)
