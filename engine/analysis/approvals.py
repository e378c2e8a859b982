"""Checks of the `editable` list of an approval."""

from engine.analysis.findings import Findings
from engine.language import nodes
from engine.language.diagnostics import suggest_name
from engine.language.expressions import ObjectValue
from engine.runtime.program import Program
from engine.runtime.tool import Tool


def check_editable_arguments(
    use: nodes.ToolUse, callee: Tool | Program, called_by_model: bool, findings: Findings
) -> None:
    """Report each name under `editable` that `callee` does not take, or that the author withholds from the model."""
    fixed_names = set(callee.metadata.author_only_inputs if isinstance(callee, Tool) else callee.machine.inputs.env)
    if isinstance(use.arguments, ObjectValue):
        fixed_names.update(use.arguments.entries)
    for name in use.approve.editable if use.approve else ():
        if name.value not in callee.inputs.properties:
            hint = suggest_name(name.value, callee.inputs.properties, "inputs")
            findings.add_error(name.position, "bad-value", f"`{callee.name}` has no input `{name.value}` to edit", hint)
        elif called_by_model and name.value in fixed_names:
            message = f"`{name.value}` is set only by the machine's author, so it cannot be edited"
            findings.add_error(name.position, "bad-value", message, "remove it from `editable`, or from `with`")
