"""Detection of models that see untrusted content and private data, and can send data out without approval."""

import re
from collections.abc import Callable, Iterator, Sequence

from jinja2 import nodes as jinja
from msgspec import Struct

from engine.analysis.data_flow import (
    DataFlowGraph,
    Vertex,
    get_context_vertex,
    get_output_vertex,
    has_closed_output,
    iter_references,
    iter_tree_references,
)
from engine.analysis.findings import Findings
from engine.analysis.step_index import StepIndex
from engine.language import nodes
from engine.language.expressions import Constant, ObjectValue, Template, Value
from engine.language.walk import get_tool_uses, iter_machine_steps
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.permissions import Permissions
from engine.runtime.program import Program
from engine.runtime.tool import Tool

_MAX_PATH_LENGTH = 6  # a longer path is abbreviated, which also keeps the search linear
_COMPLETE_ORIGIN = re.compile(r"\w+://[^/?#]+[/?#]")
# A server's tools are unknown until it starts, so only the name shows that one takes a destination.
_SENDING_MCP_TOOL = re.compile(r"(^|[_-])(fetch|navigate|send|upload|forward)([_-]|$)|http_request", re.IGNORECASE)
_DESTINATION_ARGUMENTS = ("url", "to", "recipient", "recipients", "channel")
_APPROVAL_FIX = "set `approve: true` on this call"
_HTTP_FIX = f"list the hosts that it needs, as in `permissions: {{http: [api.example.com]}}`, or {_APPROVAL_FIX}"

type _SourcePredicate = Callable[[nodes.ToolUse, Program, Permissions], bool]


class _Sink(Struct, frozen=True):
    """An unapproved call whose destination the model of `agent` chooses."""

    agent: nodes.AskStep
    use: nodes.ToolUse
    fix: str


def check_exfiltration(program: Program, root: Program, step_index: StepIndex, findings: Findings) -> None:
    """Warn about each exfiltration path in `program`. `root` starts the run, and sets the outermost permissions."""
    permissions = Permissions.from_rules(root.machine.permissions, sandbox=root.machine.sandbox)
    permissions = permissions if program is root else _enter_program(program, permissions)
    if not (sinks := list(_iter_sinks(program, permissions, step_index, {program}))):
        return
    graph = DataFlowGraph(program.machine)
    untrusted = _trace_paths(graph, step_index.steps, _find_sources(program, permissions, step_index, _is_untrusted))
    private_sources = _find_sources(program, permissions, step_index, _is_private)
    for step in step_index.steps:
        if isinstance(step, nodes.AskStep) and step.attach:
            private_sources.setdefault(get_context_vertex(step), "attach")
    private = _trace_paths(graph, step_index.steps, private_sources)
    for sink in sinks:
        context = get_context_vertex(sink.agent)
        if (untrusted_path := untrusted.get(context)) and (private_path := private.get(context)):
            message = (
                f"the model of {_format_step(sink.agent)} sees untrusted content ({untrusted_path}) and private data "
                f"({private_path}), and can send data anywhere through `{sink.use.reference.value}` without approval"
            )
            hint = f"an instruction in that content could leak the data; {sink.fix}"
            findings.add_warning(sink.use.reference.position, "exfiltration", message, hint)


def _trace_paths(graph: DataFlowGraph, steps: Sequence[nodes.Step], sources: dict[Vertex, str]) -> dict[Vertex, str]:
    """Return the shortest path from `sources`, which maps vertices to tool references, to each vertex, as text."""
    labels = {
        vertex: _format_step(step) for step in steps for vertex in (get_context_vertex(step), get_output_vertex(step))
    }
    paths = {vertex: [f"`{reference}`", labels[vertex]] for vertex, reference in sources.items()}
    queue = list(sources)
    for vertex in queue:
        for successor in graph.successors.get(vertex, ()):
            if successor in paths:
                continue
            path = paths[vertex]
            if (label := labels.get(successor, path[-1])) != path[-1]:
                path = [*path, label] if len(path) < _MAX_PATH_LENGTH else [*path[:2], "...", *path[4:], label]
            paths[successor] = path
            queue.append(successor)
    return {vertex: " -> ".join(path) for vertex, path in paths.items()}


def _format_step(step: nodes.Step) -> str:
    return f"`{step.id}`" if step.id else f"the `{step.verb}` on line {step.position.line}"


def _enter_program(program: Program, permissions: Permissions) -> Permissions:
    return permissions.restrict_to(program.machine.permissions, program.machine.sandbox)


def _get_capability(use: nodes.ToolUse, program: Program, permissions: Permissions) -> nodes.Capability | None:
    """Return the capability that `use` needs, or None if it needs none or is always denied."""
    callee = program.callees.get(use.reference.value)
    capability = callee.metadata.capability if isinstance(callee, Tool) else None
    capability = "mcp" if isinstance(callee, McpToolReference) else capability
    return capability if capability and "deny" not in permissions.rules[capability] else None


def _get_bound_arguments(use: nodes.ToolUse) -> dict[str, Value]:
    if isinstance(use.arguments, Constant) and isinstance(use.arguments.value, dict):
        return {name: Constant(value, use.arguments.position) for name, value in use.arguments.value.items()}
    return use.arguments.entries if isinstance(use.arguments, ObjectValue) else {}


# Sources


def _is_untrusted(use: nodes.ToolUse, program: Program, permissions: Permissions) -> bool:
    return _get_capability(use, program, permissions) in ("http", "mcp")


def _is_private(use: nodes.ToolUse, program: Program, permissions: Permissions) -> bool:
    """Files, databases, command output and memories are private, and so is the response to an authenticated request."""
    capability = _get_capability(use, program, permissions)
    if capability == "http":
        return "url" in _get_bound_arguments(use) and "secrets" in dict(iter_references(use.arguments))
    return capability in ("read", "shell") or use.reference.value == "std/recall"


def _find_sources(
    program: Program, permissions: Permissions, step_index: StepIndex, is_source: _SourcePredicate
) -> dict[Vertex, str]:
    """Return the reference of a tool that satisfies `is_source`, by the context of each step that uses one."""
    sources: dict[Vertex, str] = {}
    for step in step_index.steps:
        for use in get_tool_uses(step):
            callee = program.callees.get(use.reference.value)
            if is_source(use, program, permissions) or (
                isinstance(callee, Program) and _calls_source(callee, permissions, is_source)
            ):
                sources.setdefault(get_context_vertex(step), use.reference.value)
    return sources


def _calls_source(callee: Program, permissions: Permissions, is_source: _SourcePredicate) -> bool:
    return any(
        is_source(use, program, _enter_program(program, permissions))
        for program in callee.list_reachable_programs()
        for step in iter_machine_steps(program.machine)
        for use in get_tool_uses(step)
    )


# Sinks


def _iter_sinks(
    program: Program, permissions: Permissions, step_index: StepIndex, visited: set[Program]
) -> Iterator[_Sink]:
    for step in step_index.steps:
        if isinstance(step, nodes.AskStep):
            for use in step.tools:
                if fix := _get_tool_fix(use, program, permissions, visited):
                    yield _Sink(step, use, fix)
        elif isinstance(step, nodes.CallStep):
            for name, key in _iter_host_references(step.tool, program, permissions):
                agent = step_index.steps_by_id.get(str(key)) if name == "steps" else None
                if isinstance(agent, nodes.AskStep) and not has_closed_output(agent):
                    yield _Sink(agent, step.tool, _HTTP_FIX)


def _get_tool_fix(use: nodes.ToolUse, program: Program, permissions: Permissions, visited: set[Program]) -> str | None:
    """Return the smallest fix if a model that is offered `use` can send data anywhere with it, and otherwise None."""
    if use.approve:
        return None
    callee = program.callees.get(use.reference.value)
    if isinstance(callee, Program):
        return None if callee in visited else _get_machine_fix(callee, _enter_program(callee, permissions), visited)
    capability = _get_capability(use, program, permissions)
    if not capability or permissions.requires_approval(capability):
        return None
    arguments = _get_bound_arguments(use)
    if capability == "http" and "url" not in arguments and _allows_any_host(permissions):
        return _HTTP_FIX
    if capability == "shell" and "command" not in arguments and not permissions.get_allowlists("shell"):
        if not permissions.requires_sandbox:
            return f"set `permissions: {{shell: sandbox}}`, which has no network, or {_APPROVAL_FIX}"
        if _has_network_grant(permissions):
            return f"remove `network` from `permissions.sandbox`, or {_APPROVAL_FIX}"
    is_sending_tool = isinstance(callee, McpToolReference) and _SENDING_MCP_TOOL.search(callee.tool or callee.server)
    if is_sending_tool and arguments.keys().isdisjoint(_DESTINATION_ARGUMENTS):
        return f"bind its destination under `with`, or {_APPROVAL_FIX}"
    return None


def _get_machine_fix(callee: Program, permissions: Permissions, visited: set[Program]) -> str | None:
    """A machine is a sink if it contains one, or requests a host from its inputs."""
    step_index = StepIndex(callee.machine)
    for step in step_index.steps:
        if isinstance(step, nodes.CallStep) and "input" in dict(_iter_host_references(step.tool, callee, permissions)):
            return _HTTP_FIX
    visited.add(callee)
    if sink := next(_iter_sinks(callee, permissions, step_index, visited), None):
        visited.remove(callee)  # a machine with no sink stays visited, so that it is not searched again
        return sink.fix
    return None


def _iter_host_references(
    use: nodes.ToolUse, program: Program, permissions: Permissions
) -> Iterator[tuple[str, str | int | None]]:
    """Yield the variables that select the host of `use`, if it is an unapproved request that may go to any host."""
    if use.approve or _get_capability(use, program, permissions) != "http" or not _allows_any_host(permissions):
        return
    url = _get_bound_arguments(use).get("url")
    match url.tree if isinstance(url, Template) else None:
        case jinja.Template(body=[jinja.Output(nodes=[jinja.TemplateData(data=prefix), expression, *_]), *_]):
            if not _COMPLETE_ORIGIN.match(prefix):
                yield from iter_tree_references(expression)
        case jinja.Template(body=[jinja.Output(nodes=[expression, *_]), *_]) | (jinja.Expr() as expression):
            yield from iter_tree_references(expression)


def _allows_any_host(permissions: Permissions) -> bool:
    return all(rule == "allow" or (isinstance(rule, tuple) and "*" in rule) for rule in permissions.rules["http"])


def _has_network_grant(permissions: Permissions) -> bool:
    return bool(permissions.sandbox_grants) and all(grant.network for grant in permissions.sandbox_grants)
