"""Derives what a sandboxed command may access from the machine's permissions."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from engine.language.errors import EngineError
from engine.runtime.data_directory import is_private_name
from engine.runtime.tool import ToolContext

from ..globs import GlobMatcher, expand_braces
from ..workspace import compile_allowlist

# The patterns that a file must match, one matcher per allowlist. Empty allows every file, and None allows none.
type PathRule = tuple[GlobMatcher, ...] | None


class SandboxPolicy(Struct, frozen=True):
    """The rules at the workspace's root, and what `permissions.sandbox` adds. Paths are absolute and resolved."""

    read_rule: PathRule
    write_rule: PathRule
    read_paths: frozenset[Path]
    write_paths: frozenset[Path]
    aliases: dict[Path, Path]  # each granted path that passes through a symlink, and its target
    has_network: bool


def derive_policy(context: ToolContext) -> SandboxPolicy:
    """Return the policy for a call in `context`. Raises a `permission` error if a granted path is not safe."""
    grants = context.permissions.sandbox_grants
    names = {name for grant in grants for name in (*grant.read, *grant.write)}
    paths = {name: Path(os.path.normpath(context.workspace / Path(name).expanduser())) for name in names}
    writable_roots = [context.workspace, *(paths[name].resolve() for grant in grants for name in grant.write)]
    targets = {name: _resolve_granted_path(name, path, writable_roots, context) for name, path in paths.items()}
    return SandboxPolicy(
        None if context.permissions.requires_approval("read") else _compile_rule(context, "read"),
        _compile_rule(context, "write"),
        _intersect_paths([[targets[name] for name in (*grant.read, *grant.write)] for grant in grants]),
        _intersect_paths([[targets[name] for name in grant.write] for grant in grants]),
        {paths[name]: target for name, target in targets.items() if paths[name] != target},
        bool(grants) and all(grant.network for grant in grants),
    )


def enter_directory(rule: PathRule, name: str) -> PathRule:
    """Return the remainder of `rule` inside the directory `name`."""
    return rule and _simplify_rule([matcher.enter_directory(name) for matcher in rule])


def allows_file(rule: PathRule, name: str) -> bool:
    """Return whether `rule` allows the file `name` in its own directory."""
    return rule is not None and all(matcher.filename_regex.match(name) for matcher in rule)


def create_output_directories(context: ToolContext, policy: SandboxPolicy) -> None:
    """Create each missing directory that is writable by name, such as `out` for `out/**`: a mount needs a source."""
    directories = set(policy.write_paths)
    entries = (entry for allowlist in context.permissions.get_allowlists("write") for entry in allowlist)
    for pattern in (pattern for entry in entries for pattern in expand_braces(entry)):
        prefix = Path(pattern.removesuffix("/**/*").removesuffix("/**"))
        rule = policy.write_rule
        for name in prefix.parts:
            rule = enter_directory(rule, name)
        if rule == () and set(str(prefix)).isdisjoint("*?[") and not prefix.is_absolute():
            directories.add(context.workspace / prefix)
    for directory in directories:
        names = directory.relative_to(context.workspace, walk_up=True).parts
        if directory.resolve() == directory and not any(name == ".git" or is_private_name(name) for name in names):
            with suppress(OSError):  # it is a file, or the command's own write will report the cause
                directory.mkdir(parents=True, exist_ok=True)


def _compile_rule(context: ToolContext, capability: Literal["read", "write"]) -> PathRule:
    if "deny" in context.permissions.rules[capability] or context.workspace == context.data_directory:
        return None
    return _simplify_rule(list(map(compile_allowlist, context.permissions.get_allowlists(capability))))


def _simplify_rule(matchers: list[GlobMatcher]) -> PathRule:
    return tuple(matcher for matcher in matchers if not matcher.matches_everything) if all(matchers) else None


def _resolve_granted_path(name: str, path: Path, writable_roots: list[Path], context: ToolContext) -> Path:
    for link in filter(Path.is_symlink, (path, *path.parents)):
        if any(map(link.parent.resolve().is_relative_to, writable_roots)):
            reason = "passes through a symlink that a command could redirect; name its target instead"
            raise EngineError("permission", f"`{name}` in `permissions.sandbox` {reason}")
    target = path.resolve()
    parts = target.relative_to(context.workspace, walk_up=True).parts
    if target.is_relative_to(context.data_directory) or any(map(is_private_name, parts)):
        reason = "is private: no tool touches `.env*` or the run store"
        raise EngineError("permission", f"`{name}` in `permissions.sandbox` {reason}")
    return target


def _intersect_paths(path_lists: list[list[Path]]) -> frozenset[Path]:
    """Return the paths that are at or below a path of every list."""
    return frozenset(
        path
        for paths in path_lists
        for path in paths
        if all(any(map(path.is_relative_to, other_paths)) for other_paths in path_lists)
    )
