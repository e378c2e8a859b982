"""Resolving `./file.py:NAME`, `package.module:NAME` and `pkg:PACKAGE/path.yaml`."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from engine.language.diagnostics import suggest_name
from engine.language.errors import BaseError, UsageError
from engine.tools.modules import import_tool_file, import_tool_module

PACKAGE_PREFIX = "pkg:"
IMPORT_DISABLED_HINT = "trust the workspace to check its arguments and results; importing executes its code"

type _ObjectKind = Literal["function", "class", "attribute"]

_MISSING = object()
_are_imports_disabled = ContextVar("are_imports_disabled", default=False)


class _ObjectKindRule(NamedTuple):
    is_expected: Callable[[Any], bool]
    is_suggested: Callable[[Any], bool] | None  # after a misspelling
    plural: str


_OBJECT_KINDS = frozendict(
    {
        "function": _ObjectKindRule(callable, inspect.isfunction, "functions"),
        "class": _ObjectKindRule(inspect.isclass, inspect.isclass, "classes"),
        "attribute": _ObjectKindRule(lambda target: target is not _MISSING, None, "attributes"),
    }
)


class UnresolvedToolError(BaseError):
    """A reference whose target does not exist or cannot be loaded."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


@contextmanager
def disable_imports() -> Iterator[None]:
    """Make every Python reference unresolvable in this context, except those of the standard tools."""
    with _are_imports_disabled.set(True):
        yield


def import_object(reference: str, directory: Path, code_files: set[Path], kind: _ObjectKind) -> Any:
    """Return the target of `./file.py:NAME`, relative to `directory`, or of `package.module:NAME`.

    `NAME` may be a dotted path. The local files that the module can import are added to `code_files`. Raises
    `UnresolvedToolError` if the target cannot be imported or is not of this `kind`.
    """
    module_reference, _, attribute_path = reference.rpartition(":")
    module = _import_module(module_reference, directory, code_files)
    *owner_names, name = attribute_path.split(".")
    owner: object = module
    try:
        for owner_name in owner_names:
            owner = getattr(owner, owner_name, None)
        target = getattr(owner, name, _MISSING)
    except Exception as error:  # a property executes the user's code
        message = f"reading `{attribute_path}` raised {describe_error(error)}"
        raise UnresolvedToolError(message, f"each part of `{attribute_path}` must be a readable attribute") from None
    is_expected, is_suggested, plural = _OBJECT_KINDS[kind]
    if not is_expected(target):
        names = [key for key, _ in inspect.getmembers_static(owner or module, is_suggested) if key[0] != "_"]
        message = f"`{module_reference}` has no {kind} `{attribute_path}`"
        raise UnresolvedToolError(message, suggest_name(name, names, plural))
    return target


def _import_module(module_reference: str, directory: Path, code_files: set[Path]) -> ModuleType:
    path = (directory / module_reference).resolve() if module_reference.endswith(".py") else None
    if path and not path.is_file():
        raise UnresolvedToolError(
            f"the file `{module_reference}` does not exist", f"the path is relative to the directory {directory}"
        )
    if _are_imports_disabled.get() and (path or not module_reference.startswith("engine.stdlib_tools.")):
        raise UnresolvedToolError(f"`{module_reference}` is not imported", IMPORT_DISABLED_HINT)
    try:
        if path:
            return import_tool_file(path, code_files)
        return import_tool_module(module_reference, directory, code_files)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        message = f"importing `{module_reference}` raised {describe_error(error)}"
        raise UnresolvedToolError(
            message, "the module must be importable in the environment that engine runs in"
        ) from None


def find_package_file(reference: str) -> Path:
    """Return the path that `pkg:PACKAGE/path` names, without importing the package. Raises `UnresolvedToolError`."""
    package, _, relative_path = reference.removeprefix(PACKAGE_PREFIX).partition("/")
    top_level, *subpackages = package.split(".")
    normalized_path = Path(os.path.normpath(relative_path))
    if not all(map(str.isidentifier, package.split("."))) or normalized_path.anchor or ".." in normalized_path.parts:
        hint = "expected `pkg:PACKAGE/path.yaml`, with the package's import name and a path inside it"
        raise UnresolvedToolError(f"invalid package reference `{reference}`", hint)
    try:
        spec = find_spec(top_level)
    except ValueError:  # a module without a spec, such as `__main__`
        spec = None
    if not (spec and spec.submodule_search_locations):
        hint = "install it in the environment that engine runs in, and use its import name"
        raise UnresolvedToolError(f"the package `{top_level}` is not installed", hint)
    paths = [Path(root, *subpackages, normalized_path).resolve() for root in spec.submodule_search_locations]
    if path := next(filter(os.path.exists, paths), None):
        return path
    names = [other.name for path in paths for other in path.parent.glob("*.y*ml")]
    hint = suggest_name(normalized_path.name, names, "machines") if names else "is it included as package data?"
    raise UnresolvedToolError(f"the package `{package}` has no file `{relative_path}`", hint)


def resolve_machine_path(path: str | os.PathLike[str]) -> Path:
    """Return `path`, or the file that it names if it starts with `pkg:`. Raises `UsageError`."""
    reference = Path(path).as_posix()
    try:
        return find_package_file(reference) if reference.startswith(PACKAGE_PREFIX) else Path(path)
    except UnresolvedToolError as error:
        raise UsageError(f"{error.message}; {error.hint}") from None


def describe_error(error: BaseException) -> str:
    """Return the type and the message of an exception from the user's code, as valid text."""
    try:
        return f"{type(error).__name__}: {error}".encode(errors="replace").decode()
    except Exception:  # a broken `__str__`
        return type(error).__name__
