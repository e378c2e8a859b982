"""Detection of calls that permissions always deny. It evaluates the runtime's own guards, which have no side effect."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from jinja2 import nodes as jinja

from engine.analysis.findings import Findings
from engine.analysis.step_index import StepIndex
from engine.language import nodes
from engine.language.errors import EngineError
from engine.language.expressions import ArrayValue, Constant, ObjectValue, Template, Value
from engine.language.values import to_text
from engine.language.walk import get_tool_uses
from engine.runtime.mcp_tool import create_mcp_tool
from engine.runtime.mcp_types import McpServerConfig, McpToolReference, McpToolSpec
from engine.runtime.permissions import Permissions
from engine.runtime.program import Program
from engine.runtime.tool import Arguments, Tool, ToolContext

_URL_ORIGIN_PATTERN = re.compile(r"\w+://[^/?#]+[/?#]")
_SHELL_WORD_PATTERN = re.compile(r"[\w./:=@+-]+")


def check_denied_calls(program: Program, root: Program, step_index: StepIndex, findings: Findings) -> None:
    """Warn about the calls of `program` that are denied in every run.

    `root` is the machine that starts the run, and the only one that can allow a private address.
    """
    local_permissions = Permissions.from_rules(program.machine.permissions)
    inherited_permissions = Permissions.from_rules(root.machine.permissions).restrict_to(program.machine.permissions)
    reasons_by_callee: dict[Program, str | None] = {}
    for use in (use for step in step_index.steps for use in get_tool_uses(step)):
        callee = program.callees.get(use.reference.value)
        reason = None
        if not isinstance(callee, Program):
            if _find_denial_reason(use, program, local_permissions):
                reason = _find_denial_reason(use, program, inherited_permissions)
        elif program is root:
            if callee not in reasons_by_callee:
                reasons_by_callee[callee] = next(_iter_callee_denials(callee, inherited_permissions), None)
            reason = reasons_by_callee[callee]
        if reason:
            message = f"this call is always denied: {reason}"
            hint = "change the call, or the machine's `permissions`"
            findings.add_warning(use.reference.position, "denied-call", message, hint)


def _iter_callee_denials(callee: Program, caller_permissions: Permissions) -> Iterator[str]:
    """Yield why the caller denies each unconditional call of `callee`. Denying a conditional one may be intentional."""
    rules = callee.machine.permissions
    for step in StepIndex(callee.machine).iter_unconditional_steps(callee.machine.steps, set()):
        if not isinstance(step, nodes.CallStep):
            continue
        if _find_denial_reason(step.tool, callee, Permissions.from_rules(rules)):
            continue  # reported in the callee itself
        if reason := _find_denial_reason(step.tool, callee, caller_permissions.restrict_to(rules)):
            yield f"`{callee.name}` calls `{step.tool.reference.value}`, and {reason}"


def _find_denial_reason(use: nodes.ToolUse, program: Program, permissions: Permissions) -> str | None:
    callee = program.callees.get(use.reference.value)
    try:
        if isinstance(callee, McpToolReference):
            permissions.check_not_denied("mcp")
            callee = _create_placeholder_tool(callee)
        if isinstance(callee, Tool) and (capability := callee.metadata.capability):
            permissions.check_not_denied(capability)
            if (arguments := _get_static_arguments(use, capability, permissions)) is not None:
                _evaluate_guard(callee, arguments, program.machine.path, permissions)
    except EngineError as error:
        return error.message if error.kind == "permission" else None
    return None


def _create_placeholder_tool(reference: McpToolReference) -> Tool | None:
    """Return a tool with the same permission checks as the one that the server would list."""
    if reference.tool is None:
        return None
    return create_mcp_tool(McpServerConfig(reference.server, ""), McpToolSpec(reference.tool, "", {}))


def _evaluate_guard(tool: Tool, arguments: Arguments, machine_path: Path, permissions: Permissions) -> None:
    # The workspace is unknown, so `machine_path` serves as a directory in which no file exists.
    context = ToolContext(machine_path, machine_path / ".engine", frozenset(), permissions)
    # The result is inconclusive if the guard needs an argument that is unknown or has the wrong type.
    with suppress(LookupError, TypeError, AttributeError, ValueError):
        if tool.metadata.guard:
            tool.metadata.guard(context, arguments)


def _get_static_arguments(
    use: nodes.ToolUse, capability: nodes.Capability, permissions: Permissions
) -> Arguments | None:
    """Return the constant part of the arguments, or None if the dynamic part could change the decision."""
    arguments: Mapping[str, Value] = {}
    if isinstance(use.arguments, ObjectValue):
        arguments = use.arguments.entries
    elif isinstance(use.arguments, Constant) and isinstance(use.arguments.value, dict):
        arguments = {name: Constant(value, use.arguments.position) for name, value in use.arguments.value.items()}
    constants = {name: argument.value for name, argument in arguments.items() if isinstance(argument, Constant)}
    if capability == "http" and (origin := _URL_ORIGIN_PATTERN.match(_get_literal_prefix(arguments.get("url")))):
        return {"url": origin[0]}
    if capability == "shell" and "command" not in constants:
        words = _get_leading_words(arguments.get("command"))
        entries = (entry for allowlist in permissions.get_allowlists("shell") for entry in allowlist)
        may_be_allowed = any(_SHELL_WORD_PATTERN.findall(entry)[: len(words)] == words for entry in entries)
        return None if may_be_allowed else {"command": words}
    if capability in ("read", "write"):
        glob_parameter = "glob" if use.reference.value in ("std/grep", "std/search") else "pattern"
        path = constants.get("path", constants.get(glob_parameter))
        return constants if isinstance(path, str) and not Path(path).is_absolute() else None
    return constants


def _get_literal_prefix(value: Value | None) -> str:
    """Return the text before the first interpolation of a template."""
    match value:
        case Template(tree=jinja.Template(body=[jinja.Output(nodes=[jinja.TemplateData(data=prefix), *_]), *_])):
            return str(prefix)
    return ""


def _get_leading_words(command: Value | None) -> list[str]:
    if isinstance(command, ArrayValue):
        words = [to_text(item.value) if isinstance(item, Constant) else "" for item in command.items]
    else:
        words = _get_literal_prefix(command).split(" ")[:-1]
    return list(takewhile(_SHELL_WORD_PATTERN.fullmatch, words))
