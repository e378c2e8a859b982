"""Checking that a run has the `deps` that its tools require, and loading `deps` from a reference."""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

from engine.language.errors import UsageError
from engine.language.values import Json
from engine.runtime.program import Program
from engine.runtime.tool import Tool
from engine.tools.context import find_deps_class, format_missing_deps, is_deps_required
from engine.tools.references import UnresolvedToolError, describe_error, import_object


def iter_context_tools(program: Program) -> Iterator[Tool]:
    """Yield the tools that take an `engine.Context`, in `program` and the machines that it calls."""
    for reachable in program.list_reachable_programs():
        yield from (tool for tool in reachable.callees.values() if type(tool) is Tool and tool.metadata.deps_type)


def require_deps(
    program: Program, deps: object, hint: str = "pass `deps=` in Python, or `--deps FILE.py:NAME` to the command"
) -> None:
    """Raise `UsageError` if `deps` is None and a tool that `program` can call requires it."""
    if deps is None:
        for tool in iter_context_tools(program):
            if is_deps_required(tool.metadata.deps_type):
                raise UsageError(f"{format_missing_deps(tool.name, tool.metadata.deps_type)}; {hint}")


def load_deps(reference: str, directory: Path) -> object:
    """Return the object at `reference`, or the result of calling it if it is a function or a class.

    Raises `UsageError` if it cannot be imported, is asynchronous, or raises.
    """
    if ":" not in reference:
        raise UsageError(f"invalid `deps` reference `{reference}`: expected `./file.py:NAME` or `package.module:NAME`")
    try:
        target = import_object(reference, directory, set(), "attribute")
    except UnresolvedToolError as error:
        raise UsageError(f"cannot load `deps`: {error.message}; {error.hint}") from None
    if not (inspect.isroutine(target) or inspect.isclass(target)):
        return target
    if inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target) or inspect.isgeneratorfunction(target):
        raise UsageError(f"cannot load `deps`: `{reference}` must be a synchronous function that returns them")
    try:
        return target()
    except Exception as error:
        raise UsageError(f"cannot load `deps`: `{reference}` raised {describe_error(error)}") from None


def construct_deps(program: Program, keyword_arguments: dict[str, Json]) -> object:
    """Call the `deps` type of the tools of `program` with `keyword_arguments`. Raises `UsageError` if that fails."""
    deps_types = (tool.metadata.deps_type for tool in iter_context_tools(program))
    deps_class = next(filter(None, map(find_deps_class, deps_types)), dict)
    try:
        return deps_class(**deepcopy(keyword_arguments))
    except Exception as error:
        raise UsageError(f"cannot create `deps`: `{deps_class.__name__}` raised {describe_error(error)}") from None
