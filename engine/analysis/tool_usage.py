"""Checks of the tools, MCP servers and attachments that steps use."""

from engine.analysis.assignability import AssignabilityChecker, TypedValue
from engine.analysis.findings import Findings
from engine.analysis.types import ARRAY, OBJECT, STRING, Type, make_object_type
from engine.language import nodes
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.program import Program

_SERVER_SETTINGS_TYPE = make_object_type(
    {"command": STRING, "args": ARRAY, "env": OBJECT, "url": STRING, "headers": OBJECT}, required=()
)


def check_server_settings(name: str, settings: TypedValue, findings: Findings) -> None:
    """Check the types of the `settings` of the MCP server `name`."""
    AssignabilityChecker(f"server `{name}`", "setting", _SERVER_SETTINGS_TYPE, findings).check_value(settings)


def check_attachments(paths: TypedValue, findings: Findings) -> None:
    """Report an `attach` value that can be neither a string nor an array of strings."""
    if _cannot_be_paths(paths.type):
        message = f"`attach` must be a path or an array of paths, not {paths.type}"
        findings.add_error(paths.position, "wrong-type", message, "pass each file's workspace path as a string")


def _cannot_be_paths(actual: Type) -> bool:
    return actual.cannot_be("string") and (actual.cannot_be("array") or actual.item_type.cannot_be("string"))


def check_call_target(use: nodes.ToolUse, program: Program, findings: Findings) -> None:
    """Report a `call` that references an MCP server instead of one of its tools."""
    callee = program.callees.get(use.reference.value)
    if isinstance(callee, McpToolReference) and callee.tool is None:
        message = f"`call` takes one tool, but `{use.reference.value}` is a whole server"
        findings.add_error(use.reference.position, "unknown-tool", message, f"write `mcp/{callee.server}/TOOL`")


def check_tool_names(step: nodes.AskStep, program: Program, findings: Findings) -> None:
    """Report duplicate tool names. Tools of different MCP servers may share one, since the runtime qualifies them."""
    seen = set()
    for use in step.tools:
        if (callee := program.callees.get(use.reference.value)) is None:
            continue
        name = use.name or callee.name
        key = (name, callee if isinstance(callee, McpToolReference) else None)
        if key in seen:
            hint = "remove one, or write `tools` as a mapping with a distinct name for each"
            findings.add_error(use.reference.position, "duplicate", f"two tools here are named `{name}`", hint)
        seen.add(key)
