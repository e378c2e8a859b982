"""Deciding whether a call may proceed: the permission rules, the `approve` condition, and a user's edits."""

from collections.abc import Collection
from itertools import count

from msgspec.structs import replace

from engine.language import nodes
from engine.language.diagnostics import format_names
from engine.language.errors import EngineError, RunStoppedError
from engine.language.expressions import Variables
from engine.language.validation import Schema, SchemaValidator, ValidationError
from engine.language.values import Json, json_equals
from engine.runtime.address import format_approval_suffix, format_authorization_suffix
from engine.runtime.effects import AuthorizeCall, EffectLocation, RequestApproval, ToolInvocation
from engine.runtime.events import Notice
from engine.runtime.inputs import parse_typed_text, resolve_inputs
from engine.runtime.scope import RunContext
from engine.runtime.tool import Arguments, Tool
from engine.runtime.waits import compute_deadline, track_expiry


class CallApprover:
    """Obtains permission for one call. Afterwards `edits` holds the arguments that the user changed."""

    __slots__ = ("_fixed_inputs", "_tool_use", "_variables", "edit_addresses", "edits")

    def __init__(self, tool_use: nodes.ToolUse, variables: Variables, fixed_inputs: Collection[str] = ()) -> None:
        """`variables` are in scope for the condition. `fixed_inputs` cannot be edited even if they are listed."""
        self._tool_use = tool_use
        self._variables = variables
        self._fixed_inputs = fixed_inputs
        self.edits: Arguments = {}
        self.edit_addresses: list[str] = []  # of the effects after the first approval, which a retry must repeat too

    def is_needed(self, invocation: ToolInvocation) -> bool:
        """Return whether any rule or approval could apply to `invocation`."""
        callee = invocation.callee
        return self._tool_use.approve is not None or (type(callee) is Tool and callee.metadata.capability is not None)

    async def approve_call(
        self, run: RunContext, location: EffectLocation, invocation: ToolInvocation
    ) -> ToolInvocation:
        """Return `invocation` with the user's edits. Raises a `permission` or `timeout` error if it is not approved."""
        handler = run.handler
        spec = self._tool_use.approve or nodes.ApprovalSpec()
        authorization = AuthorizeCall(location.with_suffix(format_authorization_suffix(0)), invocation)
        needs_approval = await handler.handle_effect(authorization)
        is_required = self._tool_use.approve is not None and self._evaluate_condition(spec, invocation)
        if not (needs_approval or is_required):
            return invocation
        if warning := needs_approval if isinstance(needs_approval, str) else None:
            is_required = True  # `--allow` does not waive the sandbox
            invocation = replace(invocation, permissions=replace(invocation.permissions, is_sandbox_waived=True))
            if run.emit:
                run.emit(Notice(warning, address=location.address, step=location.step))
        first_location = location.with_suffix(format_approval_suffix(0))
        deadline = await compute_deadline(handler, first_location, spec.timeout) if spec.timeout else None
        request = RequestApproval(
            first_location, invocation, is_required, deadline, self._build_schema(spec, invocation), warning=warning
        )
        for edit_number in count(1):
            with track_expiry(run, request.location, self._tool_use.reference.position):
                decision = await handler.handle_effect(request)
            if decision is True:
                break
            if decision is False:
                message = f"the call of `{invocation.name}` was denied by the user"
                raise EngineError("permission", message, cause_address=request.location.address)
            try:
                return await self._apply_edits(run, location, invocation, decision, edit_number)
            except RunStoppedError:
                raise
            except EngineError as error:  # the request stays pending, as it does after an invalid value
                next_location = location.with_suffix(format_approval_suffix(edit_number))
                self.edit_addresses.append(next_location.address)
                request = replace(request, location=next_location, approval_required=True, rejection=error.message)
        return invocation

    def _evaluate_condition(self, spec: nodes.ApprovalSpec, invocation: ToolInvocation) -> bool:
        if spec.condition is None:
            return True
        return bool(spec.condition.evaluate(self._variables | {"arguments": invocation.arguments}))

    def _build_schema(self, spec: nodes.ApprovalSpec, invocation: ToolInvocation) -> Schema | None:
        """Return the schema of the edits that the user may make, or None if there are none."""
        inputs = invocation.callee.inputs
        names = [name.value for name in spec.editable if name.value not in self._fixed_inputs]
        if not (properties := {name: inputs.properties[name] for name in names if name in inputs.properties}):
            return None
        definitions: Schema = {key: inputs.schema[key] for key in ("$defs", "definitions") if key in inputs.schema}
        return {"type": "object", "properties": properties, "additionalProperties": False, **definitions}

    async def _apply_edits(
        self, run: RunContext, location: EffectLocation, invocation: ToolInvocation, edits: Arguments, edit_number: int
    ) -> ToolInvocation:
        arguments = resolve_inputs(invocation.callee, invocation.arguments | edits, run.environment)
        edited = replace(invocation, arguments=arguments)
        authorization_location = location.with_suffix(format_authorization_suffix(edit_number))
        self.edit_addresses.append(authorization_location.address)
        await run.handler.handle_effect(AuthorizeCall(authorization_location, edited, tuple(edits)))
        self.edits = {
            name: arguments[name] for name in edits if not json_equals(arguments[name], invocation.arguments.get(name))
        }
        return edited


def validate_edits(edits: Json, schema: Schema | None) -> Arguments:
    """Return `edits`, with text parsed as the types in the `schema` of an approval. Raises `ValidationError`."""
    properties = schema["properties"] if schema else {}
    if not isinstance(edits, dict):
        raise ValidationError(["the edits must be an object of arguments"])
    if forbidden_names := [name for name in edits if name not in properties]:
        hint = f"the editable arguments are {format_names(properties)}" if properties else "no argument is editable"
        raise ValidationError([f"{format_names(forbidden_names)} cannot be edited; {hint}"])
    parsed = {
        name: parse_typed_text(value, properties[name]) if isinstance(value, str) else value
        for name, value in edits.items()
    }
    validated = SchemaValidator(schema or {}).validate(parsed)
    return {name: validated[name] for name in edits}  # without the defaults of the arguments that are not edited
