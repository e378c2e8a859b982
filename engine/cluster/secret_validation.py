"""Rejecting machines that would compute with a secret's placeholder, and so silently get a wrong result."""

from collections.abc import Iterator, Set

from jinja2 import nodes

from engine.cluster.secret_placeholders import ALLOWED_OPERATIONS_HINT
from engine.language import walk
from engine.language.errors import UsageError
from engine.language.expressions import ObjectValue, Template, Value
from engine.runtime.program import Program

_ALLOWED_FILTERS = ("quote", "tojson", "urlencode", "join", "string", "default")
_CONCATENATION_NODES = (nodes.Template, nodes.Output, nodes.Concat, nodes.Add)
_CONTAINER_NODES = (nodes.List, nodes.Tuple, nodes.Dict, nodes.Pair)
_CONTROL_FLOW_NODES = (nodes.CondExpr, nodes.If, nodes.For, nodes.And, nodes.Or)
_ALLOWED_NODES = _CONCATENATION_NODES + _CONTAINER_NODES + _CONTROL_FLOW_NODES


def validate_secret_usage(program: Program) -> None:
    """Raise `UsageError` if `program` uses a secret in a way that a placeholder cannot represent.

    Each secret is tracked into the inputs of the machines that it is passed to.
    """
    row_store = [
        (reachable, frozenset[str]()) for reachable in program.list_reachable_programs() if reachable.machine.secrets
    ]
    for caller, secret_inputs in row_store:
        machine = caller.machine
        tool_uses = [use for step in walk.iter_machine_steps(machine) for use in walk.get_tool_uses(step)]
        call_templates = dict(_iter_templates([[use.arguments for use in tool_uses], machine.mcp]))
        for template, tree in _iter_templates([machine.steps, machine.flows, machine.mcp]):
            if template in call_templates:
                if node := _find_secret_computation(tree, secret_inputs):
                    message = f"this expression computes with a secret; {ALLOWED_OPERATIONS_HINT}"
                    raise UsageError(f"{template.locate_node(node)}: {message}")
            elif node := _find_secret_reference(tree, secret_inputs):
                message = "this input receives a secret; on a cluster, it can be used only in `with` and `mcp`"
                raise UsageError(f"{template.locate_node(node)}: {message}")
        for use in tool_uses:
            if isinstance(callee := caller.callees[use.reference.value], Program):
                callee_inputs = _find_secret_inputs(callee, use.arguments, secret_inputs)
                if callee_inputs and (callee, callee_inputs) not in row_store:
                    row_store.append((callee, callee_inputs))


def _find_secret_inputs(callee: Program, arguments: Value | None, caller_secret_inputs: Set[str]) -> frozenset[str]:
    """Return the inputs of `callee` that may receive a secret from `arguments`."""
    arguments_by_name = (
        arguments.entries if isinstance(arguments, ObjectValue) else dict.fromkeys(callee.inputs.properties, arguments)
    )
    return frozenset(
        name
        for name, argument in arguments_by_name.items()
        for _, tree in _iter_templates(argument)
        if _find_secret_reference(tree, caller_secret_inputs)
    )


def _iter_templates(root: object) -> Iterator[tuple[Template, nodes.Node]]:
    return ((node, node.tree) for node in walk.iter_nodes(root) if isinstance(node, Template) and node.tree)


def _find_secret_reference(node: nodes.Node, secret_inputs: Set[str]) -> nodes.Node | None:
    """Return the first node that reads `secrets` or one of `secret_inputs`."""
    match node:
        case nodes.Getattr(node=nodes.Name(name="input")):
            return node if node.attr in secret_inputs else None
        case nodes.Name():
            return node if node.name == "secrets" or (node.name == "input" and secret_inputs) else None
    references = (_find_secret_reference(child, secret_inputs) for child in node.iter_child_nodes())
    return next(filter(None, references), None)


def _find_secret_computation(node: nodes.Node, secret_inputs: Set[str]) -> nodes.Node | None:
    """Return the first secret reference that is an operand of anything but an allowed node or filter."""
    base = node.node if isinstance(node, nodes.Getattr | nodes.Getitem) else node
    if isinstance(base, nodes.Name):
        return None
    if isinstance(node, _ALLOWED_NODES) or (isinstance(node, nodes.Filter) and node.name in _ALLOWED_FILTERS):
        references = (_find_secret_computation(child, secret_inputs) for child in node.iter_child_nodes())
        return next(filter(None, references), None)
    return _find_secret_reference(node, secret_inputs)
