"""Name resolution in expressions. Each `resolve_*` function returns a type, or raises `TypeCheckError`."""

from collections.abc import Collection
from itertools import chain

from msgspec.structs import replace

from engine.analysis.operations import TypeCheckError
from engine.analysis.scope import WILDCARD, TypeScope
from engine.analysis.step_index import StepIndex
from engine.analysis.types import (
    ANY,
    BOOLEAN,
    INTEGER,
    NOTHING,
    STRING,
    Type,
    join_types,
    make_enum_type,
    make_object_type,
)
from engine.language.diagnostics import find_closest_match, suggest_name
from engine.language.errors import ERROR_KINDS
from engine.language.expressions import LOOP_FIELDS

NAMESPACES = ("steps", "loop", "secrets")
ERROR_TYPE = replace(
    make_object_type(
        {"kind": make_enum_type(ERROR_KINDS, exhaustive=False), "message": STRING, "step": STRING, "output": ANY}
    ),
    is_declared=True,
)
RUN_TYPE = replace(make_object_type({"id": STRING, "session": STRING}), is_declared=True)
_CONTEXTUAL_VARIABLE_HINTS = frozendict(
    error="`error` exists only in an `on_error` body; elsewhere read `steps.ID.error`",
    output="`output` exists only in `ensure`; elsewhere read `steps.ID`",
    item="`item` exists only in the body of a `for_each` that has no `as`",
)


def resolve_variable(name: str, scope: TypeScope) -> Type:
    """Resolve the bare variable `name`."""
    if variable_type := scope.find_type("variable", name) or scope.find_type("variable", WILDCARD):
        return variable_type
    raise TypeCheckError("unknown-name", f"`{name}` is not defined here", _suggest_variable(name, scope), name)


def _suggest_variable(name: str, scope: TypeScope) -> str:
    input_type = scope.find_type("variable", "input") or NOTHING
    members = {"input": input_type.fields, "steps": scope.get_names("step"), "loop": get_accumulator_names(scope)}
    for prefix, member_names in members.items():
        if name in member_names:
            return f"did you mean `{prefix}.{name}`?"
    visible_names = chain(scope.get_names("variable"), NAMESPACES)
    return _CONTEXTUAL_VARIABLE_HINTS.get(name) or suggest_name(name, visible_names, "names")


def resolve_step(step_id: str, scope: TypeScope, step_index: StepIndex) -> Type:
    """Resolve `steps.ID`."""
    if output_type := scope.find_type("step", step_id):
        return output_type
    if step_id not in step_index.steps_by_id:
        hint = suggest_name(step_id, scope.get_names("step") or step_index.steps_by_id, "steps with an id")
        raise TypeCheckError("unknown-step", f"there is no step `{step_id}`", hint, step_id)
    reason, hint = step_index.explain_out_of_scope(step_id, scope)
    raise TypeCheckError("step-out-of-scope", f"step `{step_id}` {reason}", hint, step_id)


def get_step_error_type(output_type: Type) -> Type:
    """Return the type of `steps.ID.error`, which every step has, and which a `compute` may also set itself."""
    return join_types(ERROR_TYPE, output_type.get_field("error") or NOTHING)


def resolve_accumulator(name: str, scope: TypeScope) -> Type:
    """Resolve `loop.NAME` in an enclosing loop, or else in a preceding one."""
    accumulator_type = (
        scope.find_type("loop", name)
        or scope.find_type("finished_loop", name)
        or scope.find_type("finished_loop", WILDCARD)
    )
    if accumulator_type:
        return accumulator_type
    visible_names = get_accumulator_names(scope)
    if name in LOOP_FIELDS and not find_closest_match(name, visible_names):
        hint = f"Jinja defines `loop.{name}` only inside `{{% for %}}`; elsewhere declare it under `accumulate`"
    elif visible_names:
        hint = suggest_name(name, visible_names, "accumulators")
    else:
        hint = "declare it under `accumulate` of a `while` or `states`"
    message = f"no enclosing or preceding loop has an accumulator `{name}`"
    raise TypeCheckError("unknown-accumulator", message, hint, name)


def get_jinja_loop_field_type(name: str) -> Type:
    """Return the type of `loop.NAME` inside `{% for %}`."""
    return BOOLEAN if name in ("first", "last") else ANY if name.endswith("item") else INTEGER


def get_accumulator_names(scope: TypeScope) -> Collection[str]:
    """Return the names of the accumulators that are visible in `scope`."""
    return scope.get_names("loop", "finished_loop")


def resolve_secret(name: str | None, declared_names: tuple[str, ...], allow_secrets: bool) -> Type:
    """Resolve `secrets.NAME`, or the whole `secrets` object if `name` is None."""
    if not allow_secrets:
        message = "a secret may be used only in `with`, `mcp` and `headers`"
        hint = "pass it directly to a tool in `with`, so that it never reaches a model or a result"
        raise TypeCheckError("misplaced-secret", message, hint, name or "secrets")
    if name is None:
        return make_object_type(dict.fromkeys(declared_names, STRING))
    if name not in declared_names:
        closest = find_closest_match(name, declared_names)
        hint = f"did you mean `{closest}`?" if closest else f"declare it: `secrets: [{name}]`"
        raise TypeCheckError("unknown-secret", f"the secret `{name}` is not declared", hint, name)
    return STRING
