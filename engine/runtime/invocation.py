"""Calling a tool or a machine: validate the arguments, check permissions, then execute."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from engine.language import nodes
from engine.language.diagnostics import suggest_name
from engine.language.errors import EngineError
from engine.language.values import Json, to_json
from engine.runtime.address import (
    APPROVAL_SUFFIX,
    CALL_DEADLINE_SUFFIX,
    REPEAT_SUFFIX,
    format_attachment_suffix,
)
from engine.runtime.approvals import CallApprover
from engine.runtime.call_origin import CallOrigin, compute_idempotency_key
from engine.runtime.effects import (
    CallTool,
    CheckDeadline,
    CheckRepeat,
    EffectHandler,
    EffectLocation,
    InDoubtError,
    ListTools,
    ToolInvocation,
)
from engine.runtime.events import Notice, Observation, ToolCalled
from engine.runtime.inputs import resolve_inputs
from engine.runtime.mcp_tool import create_mcp_tool
from engine.runtime.mcp_types import McpServerConfig, McpToolReference
from engine.runtime.model import Attachment, ToolCall
from engine.runtime.program import ATTACH_TOOL_REFERENCE, Program
from engine.runtime.retry_state import CompletedCall
from engine.runtime.scope import MachineFrame, RunContext, StepScope
from engine.runtime.tool import Arguments, OutcomeUnknownError, Tool, UnconfirmedCallError
from engine.runtime.waits import compute_deadline

# Executes a called machine. It is passed as an argument because the interpreter imports this module.
type MachineExecutor = Callable[[MachineFrame, Arguments, EffectLocation], Awaitable[Json]]


async def invoke_callee(
    frame: MachineFrame,
    location: EffectLocation,
    tool_use: nodes.ToolUse,
    name: str,
    callee: Tool | Program,
    inputs: Json,
    execute_machine: MachineExecutor,
    approver: CallApprover,
    inside_ask: bool = False,
) -> Json:
    """Call `callee` under `name` with `inputs`, emit `ToolCalled` and `Observation`, and return the output.

    Raises an `input` error, a `permission` error, or the callee's own error.
    """
    run = frame.run
    if run.emit:
        run.emit(ToolCalled(name, inputs, address=location.address, step=location.step))
    try:
        arguments = resolve_inputs(callee, inputs, run.environment)
        invocation = ToolInvocation(name, tool_use.reference.value, callee, arguments, frame.permissions, inside_ask)
        if location.budget_tracker.has_time_limit:
            await run.handler.handle_effect(CheckDeadline(location.with_suffix(CALL_DEADLINE_SUFFIX)))
        if isinstance(callee, Tool) and _is_idempotent(tool_use, callee, arguments):
            if approver.is_needed(invocation):
                invocation = await _obtain_approval(run, location, invocation, approver)
            wake_time = None
            if delay_parameter := callee.metadata.delay_parameter:
                wake_time = await compute_deadline(run.handler, location, invocation.arguments[delay_parameter])
            output = await run.handler.handle_effect(
                _build_call(run, location, invocation, idempotent=True, wake_time=wake_time)
            )
        elif isinstance(callee, Tool):
            output = await _call_at_most_once(frame, _build_call(run, location, invocation, idempotent=False), approver)
        else:
            invocation = await _obtain_approval(run, location, invocation, approver)
            label = location.step if location.step and not inside_ask else frame.step_prefix + name
            operation = partial(execute_machine, frame.create_child(callee, label), invocation.arguments, location)
            output = await run.handler.call_machine(location, invocation, operation)
    except EngineError as error:
        if location.address + APPROVAL_SUFFIX in error.cause_addresses:
            error.cause_addresses += approver.edit_addresses
        if run.emit:
            run.emit(Observation(name, error=error.to_json(), address=location.address, step=location.step))
        raise
    if run.emit:
        run.emit(Observation(name, output, address=location.address, step=location.step))
    return output


def report_rejected_call(frame: MachineFrame, location: EffectLocation, call: ToolCall, message: str) -> EngineError:
    """Emit the events for a model's `call` that was rejected before it reached a tool, and return its `input` error."""
    error = EngineError("input", message)
    if emit := frame.run.emit:
        emit(ToolCalled(call.name, call.arguments, address=location.address, step=location.step))
        emit(Observation(call.name, error=error.to_json(), address=location.address, step=location.step))
    return error


async def resolve_callees(
    target: Tool | Program | McpToolReference, scope: StepScope, location: EffectLocation
) -> Sequence[Tool | Program]:
    """Return the callees that `target` refers to. Only an MCP reference needs an effect, to list its server's tools.

    Raises a `permission` error if `mcp` is denied, and a `tool` error if the server lacks the named tool.
    """
    if not isinstance(target, McpToolReference):
        return [target]
    frame = scope.frame
    machine = frame.program.machine
    frame.permissions.check_not_denied("mcp")
    entry = machine.mcp[target.server].evaluate(scope.variables)
    server = McpServerConfig.from_entry(target.server, machine.path.parent, entry)
    specs = await frame.run.handler.handle_effect(ListTools(location, server))
    tools = [create_mcp_tool(server, spec) for spec in specs if target.tool in (None, spec.name)]
    if target.tool and not tools:
        hint = suggest_name(target.tool, [spec.name for spec in specs], "tools")
        message = f"the MCP server `{target.server}` has no tool `{target.tool}`: {hint}"
        raise EngineError("tool", message, cause_address=location.address)
    return tools


async def read_attachments(
    step: nodes.AskStep, scope: StepScope, execute_machine: MachineExecutor
) -> tuple[Attachment, ...]:
    """Read the files that `step.attach` names.

    Each is read by a tool call, so that the `read` rules apply and a resumed run sends the same bytes.
    """
    paths = step.attach.evaluate(scope.variables) if step.attach else None
    tool = scope.frame.program.callees[ATTACH_TOOL_REFERENCE]
    assert isinstance(tool, Tool)
    tool_use = nodes.ToolUse(nodes.Located(ATTACH_TOOL_REFERENCE, step.position))
    frame = replace(scope.frame, run=replace(scope.frame.run, emit=None))  # file contents do not belong in events
    attachments = []
    for index, path in enumerate(paths if type(paths) is list else [paths]):
        if path is not None:
            location = scope.get_location(step, format_attachment_suffix(index))
            output = await invoke_callee(
                frame,
                location,
                tool_use,
                tool.name,
                tool,
                {"path": path},
                execute_machine,
                CallApprover(tool_use, {}),
                inside_ask=True,
            )
            attachments.append(Attachment(**output))
    return tuple(attachments)


def _build_call(
    run: RunContext,
    location: EffectLocation,
    invocation: ToolInvocation,
    *,
    idempotent: bool,
    wake_time: float | None = None,
) -> CallTool:
    origin = None
    if type(tool := invocation.callee) is Tool and tool.metadata.deps_type:
        arguments = run.redactor.redact(invocation.arguments)
        key = compute_idempotency_key(run.run_id, location.address, tool.name, arguments)
        origin = CallOrigin(run.run_id, run.session, run.inputs, key)
    return CallTool(location, invocation, idempotent, wake_time, origin)


async def _call_at_most_once(frame: MachineFrame, call: CallTool, approver: CallApprover) -> Json:
    """Make the non-idempotent `call`, unless an earlier attempt of an enclosing step has, or may have, made it."""
    run = frame.run
    location = call.location
    invocation = call.invocation
    if not (retry_state := frame.retry_state):
        if approver.is_needed(invocation):
            call = replace(call, invocation=await _obtain_approval(run, location, invocation, approver))
        return await _execute_non_idempotent(run.handler, call)
    site = retry_state.get_call_site(location.address)
    check = CheckRepeat(location.with_suffix(REPEAT_SUFFIX), location.address)
    completed_call = site.find_completed_call(invocation.arguments)
    if completed_call and not await run.handler.handle_effect(replace(check, has_reusable_result=True)):
        if run.emit:
            message = f"`{invocation.name}` is not idempotent, so its result from an earlier attempt is reused"
            run.emit(Notice(message, address=location.address, step=location.step))
        return completed_call.output
    call = replace(call, invocation=await _obtain_approval(run, location, invocation, approver))
    fingerprint = retry_state.compute_fingerprint(invocation.callee.name, invocation.arguments)
    if reason := retry_state.log.get_doubt_reason(site, invocation.callee.name, fingerprint, location.address):
        await run.handler.handle_effect(replace(check, doubt=InDoubtError("tool", [call], reason)))
    site.is_unconfirmed = True  # stays set if the call is cancelled or the run is suspended
    retry_state.log.add_called_tool(invocation.callee.name)
    has_reported_failure = False
    try:
        output = await _execute_non_idempotent(run.handler, call)
    except EngineError as error:
        site.is_unconfirmed = isinstance(error, UnconfirmedCallError) or error.kind == "timeout"
        has_reported_failure = not site.is_unconfirmed
        raise
    finally:
        if not has_reported_failure:
            retry_state.log.add_caller(fingerprint, retry_state.get_key(location.address))
    site.is_unconfirmed = False
    site.completed_calls.append(CompletedCall(invocation.arguments, output))
    return output


async def _execute_non_idempotent(handler: EffectHandler, call: CallTool) -> Json:
    try:
        return await handler.handle_effect(call)
    except OutcomeUnknownError as error:  # a stored run has paused instead
        raise InDoubtError("tool", [call], error.message) from None


async def _obtain_approval(
    run: RunContext, location: EffectLocation, invocation: ToolInvocation, approver: CallApprover
) -> ToolInvocation:
    if approver.is_needed(invocation):
        invocation = await approver.approve_call(run, location, invocation)
    if approver.edits and run.emit:
        message = f"the user edited the call of `{invocation.name}`: {to_json(approver.edits)}"
        run.emit(Notice(message, address=location.address, step=location.step))
    return invocation


def _is_idempotent(tool_use: nodes.ToolUse, tool: Tool, arguments: Arguments) -> bool:
    if tool_use.idempotent is not None:
        return tool_use.idempotent
    idempotent = tool.metadata.idempotent
    if callable(idempotent) and tool_use.approve and tool_use.approve.editable:
        return False  # an edit could change the answer, as by turning a GET into a POST
    return tool.metadata.read_only or (idempotent if isinstance(idempotent, bool) else idempotent(arguments))
