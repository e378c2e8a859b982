"""Finding the tools that an evaluation would run for every row, although nobody has agreed to their side effects."""

from collections.abc import Collection, Iterator

from engine.language import nodes, walk
from engine.language.diagnostics import format_names
from engine.language.errors import UsageError
from engine.language.expressions import Constant, ObjectValue
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.program import Program
from engine.runtime.tool import Tool

_MAX_CALL_PATHS = 1_000

type Callee = Tool | McpToolReference


def iter_tool_uses(root: Program) -> Iterator[tuple[list[str], nodes.Step, nodes.ToolUse, Callee]]:
    """Yield each use of a tool in `root` or a machine that it calls, after the names that refer to it.

    Past `_MAX_CALL_PATHS`, a machine is visited only once more, and only the tool's own name refers to its calls.
    """
    call_paths: list[tuple[Program, str | None, tuple[Program, ...]]] = [(root, "", (root,))]
    unnamed_programs = set()
    for program, prefix, callers in call_paths:
        for step in walk.iter_machine_steps(program.machine):
            step_id = step.id if isinstance(step, nodes.CallStep) else None
            for use in walk.get_tool_uses(step):
                callee = program.callees[use.reference.value]
                name = use.name or callee.name
                if not isinstance(callee, Program):
                    paths = [] if prefix is None else [prefix + label for label in (step_id, name) if label]
                    yield list(dict.fromkeys([name, *paths])), step, use, callee
                elif prefix is not None and callee not in callers and len(call_paths) < _MAX_CALL_PATHS:
                    call_paths.append((callee, f"{prefix}{step_id or name}.", (*callers, callee)))
                elif callee not in unnamed_programs:
                    unnamed_programs.add(callee)
                    call_paths.append((callee, None, callers))


def reject_side_effects(
    program: Program, spec: nodes.EvalSpec, allowed: Collection[str], is_judge: bool = False
) -> None:
    """Raise `UsageError` if a tool with side effects is not assumed, listed as real, `allowed` or always approved."""
    real_names = {name.value for name in spec.real_names}
    assumed_names = set(spec.assumptions.entries if spec.assumptions and not is_judge else ())
    unapproved: dict[str, str | None] = {}
    for names, step, use, callee in iter_tool_uses(program):
        capability = callee.metadata.capability if isinstance(callee, Tool) else "mcp"
        is_assumed = not (assumed_names.isdisjoint(names) or (isinstance(callee, McpToolReference) and not callee.tool))
        is_always_approved = use.approve is not None and use.approve.condition is None
        if is_assumed or is_always_approved or not real_names.isdisjoint(names) or _is_read_only(step, use, callee):
            continue
        if capability == "read" or capability not in allowed:
            unapproved[names[0]] = None if capability == "read" else capability
    if not unapproved:
        return
    hint = f"add `real: [{', '.join(unapproved)}]`" + ("" if is_judge else " or an entry under `assuming`")
    if capabilities := dict.fromkeys(filter(None, unapproved.values())):
        hint += f", or pass --allow {','.join(capabilities)}"
    raise UsageError(
        f"the eval `{spec.name}` would run {format_names(unapproved)}, which may have side effects, "
        f"for every row; {hint}"
    )


def _is_read_only(step: nodes.Step, use: nodes.ToolUse, callee: Callee) -> bool:
    """A query or an HTTP request is read-only if the arguments that its author fixed make it so."""
    if not isinstance(callee, Tool):
        return False
    metadata = callee.metadata
    is_fixed = metadata.capability == "read" or (metadata.capability == "http" and isinstance(step, nodes.CallStep))
    if metadata.read_only or not (is_fixed and callable(metadata.idempotent)):
        return metadata.read_only
    if not isinstance(use.arguments, ObjectValue | None):
        return False
    arguments = {name: schema.get("default") for name, schema in callee.inputs.properties.items()}
    for name, value in use.arguments.entries.items() if use.arguments else ():
        arguments[name] = value.value if isinstance(value, Constant) else "unknown"
    return metadata.idempotent(arguments)
