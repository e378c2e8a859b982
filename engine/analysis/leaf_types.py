"""Type inference for values, and for steps that contain no other steps."""

from functools import cached_property

from msgspec.structs import replace

from engine.analysis import injection, tool_usage
from engine.analysis.approvals import check_editable_arguments
from engine.analysis.assignability import AssignabilityChecker, TypedValue
from engine.analysis.findings import Findings
from engine.analysis.inference import TemplateAnalysis
from engine.analysis.schemas import get_declared_type
from engine.analysis.scope import TypeScope
from engine.analysis.step_index import StepIndex
from engine.analysis.types import (
    ANY,
    NOTHING,
    STRING,
    Type,
    join_types,
    make_array_type,
    make_literal_type,
    make_object_type,
)
from engine.language import nodes
from engine.language.expressions import ArrayValue, Constant, ObjectValue, Template, Value
from engine.language.fields import Fields
from engine.language.validation import SchemaValidator
from engine.language.walk import iter_model_specs
from engine.runtime.agent.citations import CITED_OUTPUT_VALIDATOR, uses_provider_tools
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.program import Program

_TEXT_OUTPUT_TYPE = replace(make_object_type({"text": STRING}), is_declared=True)


class LeafChecker:
    """Infers the types of the values and leaf steps of `program`, and adds their diagnostics to `findings`."""

    def __init__(self, program: Program, step_index: StepIndex, findings: Findings) -> None:
        self._program = program
        self._step_index = step_index
        self._findings = findings
        self._declared_types: dict[SchemaValidator | None, Type] = {}

    def get_declared_type(self, validator: SchemaValidator | None) -> Type:
        """Return the cached type of the schema of `validator`."""
        if validator not in self._declared_types:
            self._declared_types[validator] = get_declared_type(validator)
        return self._declared_types[validator]

    def analyze_template(self, template: Template, scope: TypeScope, allow_secrets: bool = False) -> TemplateAnalysis:
        """Check `template` in `scope`, and return its type and dependencies."""
        return TemplateAnalysis(template, scope, self._step_index, self._findings, allow_secrets)

    def infer_value(self, value: Value | None, scope: TypeScope, allow_secrets: bool = False) -> Type:
        """Check `value` in `scope`, and return its type."""
        match value:
            case Template():
                return self.analyze_template(value, scope, allow_secrets).type
            case ObjectValue():
                fields = {name: self.infer_value(entry, scope, allow_secrets) for name, entry in value.entries.items()}
                return make_object_type(fields)
            case ArrayValue():
                item_types = [self.infer_value(item, scope, allow_secrets) for item in value.items]
                return make_array_type(join_types(*item_types), len(item_types))
            case Constant():
                return make_literal_type(value.value)
        return NOTHING

    def infer_typed_value(self, value: Value, scope: TypeScope, allow_secrets: bool = False) -> TypedValue:
        """Check `value` in `scope`, and return its type with its position."""
        return TypedValue(self.infer_value(value, scope, allow_secrets), value.position, value)

    def infer_ask(self, step: nodes.AskStep, scope: TypeScope) -> Type:
        """Check an `ask` step, and return its output type."""
        self.infer_value(step.system, scope)
        if step.attach:
            tool_usage.check_attachments(self.infer_typed_value(step.attach, scope), self._findings)
        tool_usage.check_tool_names(step, self._program, self._findings)
        for use in step.tools:
            self.infer_tool_call(use, scope, called_by_model=True)
        response = self.infer_response(step, scope)
        if step.returns is None and self._has_provider_tools:
            return self.get_declared_type(CITED_OUTPUT_VALIDATOR)
        return response

    @cached_property
    def _has_provider_tools(self) -> bool:
        return any(uses_provider_tools(spec) for spec, _ in iter_model_specs(self._program.machine))

    def infer_response(self, step: nodes.AskStep | nodes.AskPersonStep, scope: TypeScope) -> Type:
        """Check the prompt and `returns` of `step`, and return the type of the response."""
        if not self._findings.is_suppressed:  # no type depends on the prompt
            self.infer_value(step.prompt, scope)
        return self._infer_returns(step.returns, scope) if step.returns else _TEXT_OUTPUT_TYPE

    def infer_wait(self, step: nodes.WaitStep, scope: TypeScope) -> Type:
        """Check a `wait` step, and return its output type."""
        if (value := step.duration or step.until) is None:
            return self._infer_returns(step.returns, scope) if step.returns else ANY
        actual = self.infer_value(value, scope)
        if all(map(actual.cannot_be, ("string", "number", "integer"))):
            message = f"`wait` takes a string or a number of seconds, not {actual}"
            self._findings.add_error(value.position, "wrong-type", message, "select the field that holds the time")
        return NOTHING

    def _infer_returns(self, returns: Fields, scope: TypeScope) -> Type:
        response = self.get_declared_type(returns.validator)
        for enum in returns.enums:
            choices = self.infer_value(enum.value, scope)
            if choices.cannot_be("array"):
                message = f"the `enum` of `{enum.name}` must be an array, not {choices}"
                self._findings.add_error(enum.value.position, "wrong-type", message, "pass the list of choices")
            elif enum.path == ("properties", enum.name) and choices.item_type.kinds:
                response = replace(response, fields={**response.fields, enum.name: Type(choices.item_type.kinds)})
        return response

    def infer_tool_call(self, use: nodes.ToolUse, scope: TypeScope, called_by_model: bool = False) -> Type:
        """Check the arguments of `use`, and return the callee's output type."""
        arguments = make_object_type({})
        if use.arguments:
            arguments = self.infer_value(use.arguments, scope, allow_secrets=True)
        injection.check_shell_quoting(use, self._findings)
        if url := injection.get_interpolated_argument(use, "std/http", "url"):
            segments = self.analyze_template(url, scope, allow_secrets=True).output_segments
            injection.check_url_encoding(url, segments, self._findings)
        if query := injection.get_interpolated_argument(use, "std/sql", "query"):
            segments = self.analyze_template(query, scope, allow_secrets=True).output_segments
            injection.check_sql_interpolation(query, segments, self._findings)
        callee = self._program.callees.get(use.reference.value)
        expected = self.get_declared_type(callee.inputs if callee else None)
        if use.approve and use.approve.condition:
            condition_scope = TypeScope(scope)
            condition_scope.bindings["variable"]["arguments"] = expected
            self.analyze_template(use.approve.condition, condition_scope)
        if callee is None:
            return ANY
        if not isinstance(callee, McpToolReference):
            check_editable_arguments(use, callee, called_by_model, self._findings)
        if called_by_model:  # the model supplies the arguments that `with` omits
            expected = replace(expected, required=frozenset())
        elif isinstance(callee, Program):
            expected = replace(expected, required=expected.required.difference(callee.machine.inputs.env))
        checker = AssignabilityChecker(f"`{use.reference.value}`", "argument", expected, self._findings)
        checker.check_value(TypedValue(arguments, (use.arguments or use.reference).position, use.arguments))
        return self.get_declared_type(callee.outputs)
