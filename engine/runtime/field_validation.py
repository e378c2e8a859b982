"""Validating values against `inputs`, `outputs` and `returns`, which a Python class may declare.

The class's validators are user code, so they run as a recorded tool call, and a replay does not import them.
"""

from engine.language.errors import EngineError
from engine.language.fields import Fields
from engine.language.validation import ValidationError
from engine.language.values import Json
from engine.runtime.address import INPUTS_VALIDATION_SUFFIX, OUTPUTS_VALIDATION_SUFFIX, RETURNS_VALIDATION_SUFFIX
from engine.runtime.budget import BudgetTracker
from engine.runtime.effects import CallTool, EffectLocation, ToolInvocation
from engine.runtime.program import VALIDATOR_PREFIX
from engine.runtime.scope import MachineFrame
from engine.runtime.tool import Arguments, Tool


async def _apply_validators(fields: Fields | None, value: Json, frame: MachineFrame, location: EffectLocation) -> Json:
    """Return `value`, which matches the schema of `fields`, as their class converts it. Raises `ValidationError`."""
    if not (fields and fields.class_reference):
        return value
    reference = VALIDATOR_PREFIX + fields.class_reference
    tool = frame.program.callees[reference]
    assert isinstance(tool, Tool)
    invocation = ToolInvocation(tool.name, reference, tool, value, frame.permissions)
    result = await frame.run.handler.handle_effect(CallTool(location, invocation, idempotent=True))
    if "reasons" in result:
        raise ValidationError(result["reasons"])
    return value | result["changes"]


async def validate_machine_inputs(
    frame: MachineFrame, inputs: Arguments, budget_tracker: BudgetTracker, address_prefix: str
) -> Json:
    """Return `inputs` as the class of the machine's `inputs` converts them. Raises an `input` error."""
    fields = frame.program.machine.inputs
    address = address_prefix + INPUTS_VALIDATION_SUFFIX
    location = EffectLocation(address, frame.step_prefix, None, fields.position, budget_tracker)
    try:
        return await _apply_validators(fields, inputs, frame, location)
    except ValidationError as error:
        message = f"bad input for `{frame.program.name}`: {error}"
        raise EngineError("input", message, cause_address=address) from None


async def validate_machine_result(
    frame: MachineFrame, result: Json, budget_tracker: BudgetTracker, address_prefix: str
) -> Json:
    """Return `result` reduced to the machine's `outputs`, if it declares them. Raises an `output` error."""
    machine = frame.program.machine
    if (fields := machine.outputs) is None:
        return result
    cause_address = None
    try:
        result = fields.validator.validate_and_prune(result)
        if not fields.class_reference:
            return result
        cause_address = address_prefix + OUTPUTS_VALIDATION_SUFFIX
        location = EffectLocation(cause_address, frame.step_prefix, None, fields.position, budget_tracker)
        return await _apply_validators(fields, result, frame, location)
    except ValidationError as error:
        message = f"the result of `{machine.name}` does not match its `outputs`: {error}"
        raise EngineError("output", message, position=fields.position, cause_address=cause_address) from None


async def validate_response(fields: Fields | None, value: Json, frame: MachineFrame, location: EffectLocation) -> Json:
    """Apply the class of a step's `returns` to the response to the request at `location`. Raises `ValidationError`."""
    return await _apply_validators(fields, value, frame, location.with_suffix(RETURNS_VALIDATION_SUFFIX))
