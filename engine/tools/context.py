"""`engine.Context`, which gives a Python tool the run's identity and the application's dependencies."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

from engine.language.errors import RunStoppedError
from engine.language.values import Json
from engine.runtime.tool import ToolContext

_OPTIONAL_TYPES = (NoneType, None, Any, object)


@dataclass(frozen=True)
class Context[DepsT = Any]:
    """The run that calls a tool. A parameter with this annotation is injected, and hidden from the model.

    A tool that takes `Context[T]` requires the run's `deps` option, unless `T` allows None.
    """

    deps: DepsT = field(repr=False)
    run_id: str = "test"
    session: str | None = None
    inputs: Mapping[str, Json] = field(default_factory=dict, repr=False)  # of the run, not of a called machine
    workspace: Path = field(default_factory=Path.cwd)
    idempotency_key: str = ""  # equal whenever one call is repeated
    on_progress: Callable[[str], object] | None = field(default=None, repr=False)

    def report_progress(self, text: str) -> None:
        """Emit `text` as a `ToolProgress` event. It can be called from any thread."""
        if self.on_progress:
            self.on_progress(text)


def find_deps_type(annotation: Any) -> Any:
    """Return `T` if `annotation` is `Context[T]`, also when optional or aliased, and otherwise None."""
    for member in _list_union_members(annotation):
        if member is Context:
            return Any
        if get_origin(member) is Context:
            return get_args(member)[0] or NoneType
    return None


def is_deps_required(deps_type: Any) -> bool:
    """Return whether `deps_type` excludes None, which is the `deps` of a run that was given none."""
    return not any(member in _OPTIONAL_TYPES for member in _list_union_members(deps_type))


def find_deps_class(deps_type: Any) -> type | None:
    """Return the first class that `deps_type` names, if it is more specific than `object`."""
    members = (get_origin(member) or member for member in _list_union_members(deps_type))
    return next((member for member in members if isinstance(member, type) and member not in _OPTIONAL_TYPES), None)


def _list_union_members(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _list_union_members(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return _list_union_members(get_args(annotation)[0])
    if get_origin(annotation) is Union:
        return [member for argument in get_args(annotation) for member in _list_union_members(argument)]
    return [annotation]


def format_missing_deps(tool_name: str, deps_type: Any) -> str:
    """Return the start of the error message for a tool whose required `deps` were not given."""
    type_name = deps_type.__name__ if isinstance(deps_type, type) else deps_type
    return f"the tool `{tool_name}` requires `deps` of type `{type_name}`"


def create_context(tool_name: str, deps_type: Any, tool_context: ToolContext) -> Context:
    """Return the `Context` of a call. Raises `RunStoppedError`, which `on_error` does not handle, if there is none."""
    if (origin := tool_context.origin) is None:
        message = f"`{tool_name}` did not take an `engine.Context` when the run started; resume it with --edited"
        raise RunStoppedError("failed", message)
    if tool_context.deps is None and is_deps_required(deps_type):
        hint = "add `deps` to the test, or pass `--deps FILE.py:NAME` to `engine worker`"
        raise RunStoppedError("failed", f"{format_missing_deps(tool_name, deps_type)}; {hint}")
    return Context(
        tool_context.deps,
        origin.run_id,
        origin.session,
        deepcopy(origin.inputs),  # a tool that mutated the originals would make the run differ from its replay
        tool_context.workspace,
        origin.idempotency_key,
        tool_context.report_progress,
    )
