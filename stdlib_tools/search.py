"""The `glob`, `grep` and `list_dir` tools."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath

from engine.language.diagnostics import find_closest_match
from engine.language.errors import EngineError
from engine.language.values import Json
from engine.runtime.tool import Arguments, ToolContext, ToolMetadata, define_standard_tool

from .documents import DocumentReader, get_document_format
from .gitignore import GITIGNORE_FILENAME, IgnoreRules
from .globs import GlobMatcher, expand_braces
from .line_search import LineSearch
from .output_limits import check_output_size, replace_surrogates
from .private_files import PrivateFileIndex
from .workspace import Workspace, WorkspacePath, translate_os_errors

_JSON_OVERHEAD_BYTES = 32  # per match or entry
_MAX_SUGGESTION_CANDIDATES = 5_000


def _check_glob_permission(context: ToolContext, arguments: Arguments) -> GlobMatcher:
    return _compile_glob(context, arguments["pattern"])


def check_grep_permission(context: ToolContext, arguments: Arguments) -> GlobMatcher:
    """Compile the `glob` argument. Raises a `permission` error if it leads outside the workspace."""
    return compile_grep_glob(context, arguments.get("glob"))


def _check_list_permission(context: ToolContext, arguments: Arguments) -> WorkspacePath:
    return Workspace(context, "read").resolve_directory(arguments.get("path") or ".")


@define_standard_tool(ToolMetadata("read", _check_glob_permission, read_only=True, hermetic=True))
def glob(context: ToolContext, pattern: str) -> Json:
    paths = []
    size = 0
    for path, _ in walk_files(context, _compile_glob(context, pattern)):
        paths.append(path)
        size += len(path.encode())
        check_output_size(size, "the list of paths", "use a narrower pattern")
    return {"paths": sorted(paths)}


@define_standard_tool(ToolMetadata("read", check_grep_permission, read_only=True, hermetic=True))
def grep(context: ToolContext, pattern: str, glob: str | None) -> Json:
    search = LineSearch(pattern)
    private_files = PrivateFileIndex(context)
    matches: list[Json] = []
    document_matches: list[Json] = []  # separate, because `read_file` and `edit_file` cannot use their positions
    skipped: list[Json] = []
    size = 0
    with DocumentReader() as reader:
        for path, real_path in sorted(walk_files(context, compile_grep_glob(context, glob))):
            if private_files.contains_file(real_path):
                continue
            if (document_format := get_document_format(path)) and document_format != "html":
                output = document_matches
                file_matches = _grep_document(search, reader, real_path, path, document_format, skipped)
            else:
                output = matches
                file_matches = _grep_text_file(search, real_path, path, skipped)
            for match in file_matches:
                output.append(match)
                size += len(path) + len(match["text"].encode()) + _JSON_OVERHEAD_BYTES
                check_output_size(size, "the list of matches", "use a narrower `pattern` or `glob`")
    optional_outputs = {"document_matches": document_matches, "skipped": skipped}
    return {"matches": matches} | {name: items for name, items in optional_outputs.items() if items}


def _grep_text_file(search: LineSearch, real_path: str, path: str, skipped: list[Json]) -> Iterator[Json]:
    try:
        for line, text in search.search_file(real_path, path):
            yield {"path": path, "line": line, "text": text}
    except OSError as error:
        skipped.append({"path": path, "reason": f"`{path}` cannot be read: {error.strerror}"})


def _grep_document(
    search: LineSearch, reader: DocumentReader, real_path: str, path: str, document_format: str, skipped: list[Json]
) -> Iterator[Json]:
    try:
        pages = reader.read_pages(real_path, path, document_format)
    except EngineError as error:
        skipped.append({"path": path, "reason": error.message})
        return
    for page in pages:
        for line, text in search.search_text(page.text, path):
            yield {"path": path, "line": line, "text": text, "page": page.number}


@define_standard_tool(ToolMetadata("read", _check_list_permission, read_only=True, hermetic=True))
def list_dir(context: ToolContext, path: str | None) -> Json:
    workspace = Workspace(context, "read")
    target = workspace.resolve_directory(path or ".")
    entries = []
    size = 0
    with translate_os_errors(target):
        if not target.path.exists():
            raise build_not_found_error(context, target)
        for entry in workspace.scan_directory(target.parts):
            with suppress(FileNotFoundError):  # removed since it was listed
                entries.append(_describe_entry(entry))
            size += len(entry.name) + _JSON_OVERHEAD_BYTES
            check_output_size(size, "the listing", "use `glob` instead")
    return {"entries": sorted(entries, key=lambda entry: entry["name"])}


def build_not_found_error(context: ToolContext, target: WorkspacePath) -> EngineError:
    """Return the error for a missing `target`. It suggests a similar path only if the machine may list that path."""
    closest_match = None
    if "deny" not in context.permissions.rules["read"] and not context.permissions.requires_approval("read"):
        closest_match = _suggest_path(context, target)
    return EngineError(
        "tool", f"`{target}` does not exist" + (f"; did you mean `{closest_match}`?" if closest_match else "")
    )


def _suggest_path(context: ToolContext, target: WorkspacePath) -> str | None:
    paths = sorted(
        path for path, _ in islice(walk_files(context, _compile_glob(context, "**")), _MAX_SUGGESTION_CANDIDATES)
    )
    name = target.path.name.casefold()
    same_name_paths = (path for path in paths if path.rpartition("/")[2].casefold() == name)
    return next(same_name_paths, None) or _suggest_sibling(context, target) or find_closest_match(str(target), paths)


def _suggest_sibling(context: ToolContext, target: WorkspacePath) -> str | None:
    workspace = Workspace(context, "read")
    with suppress(EngineError, OSError):
        entries = islice(
            workspace.scan_directory(workspace.resolve_directory(str(target.path.parent)).parts),
            _MAX_SUGGESTION_CANDIDATES,
        )
        if name := find_closest_match(target.path.name, sorted(entry.name for entry in entries)):
            return replace_surrogates("/".join((*target.parts[:-1], name)))
    return None


def _describe_entry(entry: os.DirEntry[str]) -> dict[str, Json]:
    entry_type = "file" if entry.is_file() else "directory" if entry.is_dir() else "other"
    return {
        "name": replace_surrogates(entry.name),
        "type": entry_type,
        "size": entry.stat().st_size if entry_type == "file" else 0,
    }


def _compile_glob(context: ToolContext, pattern: str) -> GlobMatcher:
    root = context.workspace.as_posix().rstrip("/") + "/"
    patterns = [alternative.removeprefix(root) for alternative in expand_braces(pattern.replace(os.sep, "/"))]
    if any(
        PurePath(alternative).anchor or PurePath(os.path.normpath(alternative)).parts[:1] == ("..",)
        for alternative in patterns
    ):
        raise EngineError("permission", "the pattern leads outside the workspace; use a relative one, like `src/*.py`")
    return GlobMatcher.from_patterns(patterns, skip_hidden=True)


def compile_grep_glob(context: ToolContext, glob: str | None) -> GlobMatcher:
    """Follow grep conventions: a pattern without a slash matches at any depth, and a directory matches its contents."""
    glob = glob or "."
    if os.path.isdir(context.workspace / glob):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return _compile_glob(context, f"{glob}/**")
    return _compile_glob(context, glob if "/" in glob else f"**/{glob}")


def walk_files(
    context: ToolContext, root_matcher: GlobMatcher, *, use_gitignore: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield the workspace-relative path and the absolute path of each readable file that matches."""
    workspace = Workspace(context, "read")
    pending: list[tuple[str, tuple[str, ...], GlobMatcher, IgnoreRules]] = [("", (), root_matcher, IgnoreRules())]
    while pending:
        prefix, parts, matcher, rules = pending.pop()
        with suppress(OSError, EngineError):  # skip a directory that is unreadable or changed concurrently
            entries: Iterable[os.DirEntry[str]] = workspace.scan_directory(parts)
            if use_gitignore:
                # The file is not taken from `entries`, because it applies even if the `read` list hides it.
                rules = rules.add_file(prefix, "/".join((str(context.workspace), *parts, GITIGNORE_FILENAME)))
                entries = rules.filter_entries(prefix, entries)
            for entry in entries:
                if entry.is_file():
                    if matcher.filename_regex.match(entry.name):
                        yield replace_surrogates(prefix + entry.name), entry.path
                # Wildcards do not follow directory symlinks, which could form a cycle.
                elif entry.is_dir() and (
                    child_matcher := matcher.enter_directory(entry.name, literal_only=entry.is_symlink())
                ):
                    real_parts = (
                        workspace.resolve_directory(entry.path).parts if entry.is_symlink() else (*parts, entry.name)
                    )
                    pending.append((f"{prefix}{entry.name}/", real_parts, child_matcher, rules))
