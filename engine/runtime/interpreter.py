"""The interpreter. It is deterministic: given the same effect results, it requests the same effects."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from engine.language import nodes
from engine.language.diagnostics import format_names
from engine.language.errors import ControlFlowSignal, EngineError, RunStoppedError
from engine.language.values import Json, format_preview, json_equals, to_text
from engine.runtime.address import (
    FORK_SUFFIX,
    ITERATION_DEADLINE_SUFFIX,
    LIST_TOOLS_SUFFIX,
    RETRY_DELAY_SUFFIX,
    ROOT_ADDRESS,
    TIME_BUDGET_SUFFIX,
    TIMEOUT_SUFFIX,
    YIELD_SUFFIX,
    build_attempt_prefix,
    build_child_prefix,
    build_iteration_prefix,
)
from engine.runtime.agent.ask import Interpreter, execute_ask
from engine.runtime.agent.loop import execute_ask_person
from engine.runtime.approvals import CallApprover
from engine.runtime.budget import BudgetTracker
from engine.runtime.effects import AsyncOperation, CheckDeadline, EffectLocation, Sleep, YieldControl
from engine.runtime.events import StepFinished, StepStarted
from engine.runtime.field_validation import validate_machine_inputs, validate_machine_result
from engine.runtime.invocation import invoke_callee, resolve_callees
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.postconditions import join_reasons, list_ensure_failures
from engine.runtime.retry_state import RetryState
from engine.runtime.scope import Accumulators, MachineFrame, StepScope, evaluate_items
from engine.runtime.tool import Arguments
from engine.runtime.waits import compute_deadline, execute_wait

RETRYABLE_ERROR_KINDS = ("model", "tool", "output", "timeout")
MAX_RETRY_DELAY_SECONDS = 24 * 3600
ITERATIONS_PER_YIELD = 32
NESTED_CALLS_PER_YIELD = 4

type StepExecutor = Callable[[Any, StepScope], Awaitable[Json]]


class _ReturnSignal(ControlFlowSignal):
    """Carries the value of a `return` step to the end of its machine."""

    def __init__(self, value: Json) -> None:
        self.value = value


# Machines


async def interpret_program(frame: MachineFrame, inputs: Arguments, budget_tracker: BudgetTracker) -> Json:
    """Execute the root machine of a run with validated `inputs`, save its conversations, and return its result.

    Raises `EngineError` if the run fails.
    """
    location = EffectLocation(ROOT_ADDRESS, "", None, frame.program.machine.position, budget_tracker)
    operation = partial(_execute_machine, frame, inputs, budget_tracker, ROOT_ADDRESS)
    async with frame.run.conversations.save_on_exit(frame.run.handler, location):
        try:
            return await _enforce_time_budget(frame, location, operation)
        except RecursionError:
            raise EngineError("limit", "steps, called machines or values are nested too deeply") from None


async def _execute_called_machine(frame: MachineFrame, inputs: Arguments, location: EffectLocation) -> Json:
    machine = frame.program.machine
    address_prefix = build_child_prefix(location.address)
    if frame.depth % NESTED_CALLS_PER_YIELD == 0:
        await frame.run.handler.handle_effect(YieldControl(location.with_suffix(YIELD_SUFFIX)))
    if machine.budget is None:
        return await _execute_machine(frame, inputs, location.budget_tracker, address_prefix)
    tracker = BudgetTracker(machine.budget, location.budget_tracker, f"the machine `{machine.name}`", address_prefix)
    budget_location = replace(location, address=address_prefix, budget_tracker=tracker)
    operation = partial(_execute_machine, frame, inputs, tracker, address_prefix)
    return await _enforce_time_budget(frame, budget_location, operation)


async def _execute_machine(
    frame: MachineFrame, inputs: Arguments, budget_tracker: BudgetTracker, address_prefix: str
) -> Json:
    machine = frame.program.machine
    if machine.inputs.class_reference:
        inputs = await validate_machine_inputs(frame, inputs, budget_tracker, address_prefix)
    if frame.depth == 0:
        frame = replace(frame, run=replace(frame.run, inputs=inputs))
    secrets = {name: frame.run.redactor.secrets[name] for name in machine.secrets}
    run = {"id": frame.run.run_id, "session": frame.run.session}
    variables = {"input": inputs, "steps": {}, "loop": {}, "secrets": secrets, "run": run}
    try:
        result = await _execute_body(machine.steps, StepScope(frame, variables, budget_tracker, address_prefix))
    except _ReturnSignal as signal:
        result = signal.value
    return await validate_machine_result(frame, result, budget_tracker, address_prefix)


async def _enforce_time_budget(frame: MachineFrame, location: EffectLocation, operation: AsyncOperation) -> Json:
    """Run `operation` under the `time` limit of the innermost budget at `location`, if that sets one."""
    tracker = location.budget_tracker
    if tracker.budget.time is None:
        return await operation()
    return await frame.run.handler.run_with_timeout(
        location.with_suffix(TIME_BUDGET_SUFFIX), tracker.budget.time, tracker.create_exhausted_error("time"), operation
    )


# The keys that every step can have, outermost first


async def _execute_body(body: nodes.Body, scope: StepScope) -> Json:
    """Execute the steps of `body` in order, and return the output of the last one."""
    run = scope.frame.run
    output = None
    for step in body:
        try:
            scope.budget_tracker.count_step()
            if step.condition is None or step.condition.evaluate(scope.variables):
                if run.coverage_recorder:  # tested here to save a call per step in runs without coverage
                    scope.record_coverage("step", step.position)
                step_scope = scope if step.let is None else scope.bind_let(step.let)
                execute_step = _execute_with_events if run.emit else _select_executor(step)
                output = await execute_step(step, step_scope)
            else:
                output = None
        except EngineError as error:
            _set_error_location(error, step, scope)
            raise
        if step.id:
            scope.variables["steps"][step.id] = output
    return output


def _select_executor(step: nodes.Step) -> StepExecutor:
    """Return the executor of the step's verb, unless the step has a key that needs the wrappers below."""
    if step.on_error or step.budget or step.retry or step.timeout or step.ensure:
        return _execute_with_on_error
    return STEP_EXECUTORS[type(step)]


def _set_error_location(error: EngineError, step: nodes.Step, scope: StepScope) -> None:
    """Attribute `error` to `step`, unless an inner step has already been recorded."""
    error.step = error.step or scope.get_step_label(step)
    error.position = error.position or step.position


async def _execute_with_events(step: nodes.Step, scope: StepScope) -> Json:
    emit = scope.frame.run.emit
    assert emit
    address = scope.get_step_address(step)
    label = scope.get_step_label(step)
    emit(StepStarted(step.verb, address=address, step=label))
    try:
        output = await _select_executor(step)(step, scope)
    except EngineError as error:
        _set_error_location(error, step, scope)
        emit(StepFinished(error=error.to_json(), address=address, step=label))
        raise
    except _ReturnSignal as signal:
        emit(StepFinished(signal.value, address=address, step=label))
        raise
    emit(StepFinished(output, address=address, step=label))
    return output


async def _execute_with_on_error(step: nodes.Step, scope: StepScope) -> Json:
    try:
        return await _execute_with_budget(step, scope)
    except EngineError as error:
        if step.on_error is None or error.kind not in step.catch or isinstance(error, RunStoppedError):
            raise
        _set_error_location(error, step, scope)
        error_variables = {"error": scope.frame.run.redactor.redact(error.to_json())}
    scope.record_coverage("handler", step.position)
    if observer := scope.frame.run.observer:
        observer.observe_handled_error(error_variables["error"])
    if step.on_error == "continue":
        return error_variables
    return await _execute_body(step.on_error, scope.with_variables(error_variables))


async def _execute_with_budget(step: nodes.Step, scope: StepScope) -> Json:
    if step.budget is None:
        return await _execute_with_retry(step, scope)
    owner = f"step `{step.id}`" if step.id else "the step"
    tracker = BudgetTracker(step.budget, scope.budget_tracker, owner, scope.get_step_address(step))
    scope = replace(scope, budget_tracker=tracker)
    return await _enforce_time_budget(scope.frame, scope.get_location(step), partial(_execute_with_retry, step, scope))


async def _execute_with_retry(step: nodes.Step, scope: StepScope) -> Json:
    if step.retry is None:
        return await _execute_with_timeout(step, scope)
    snapshot = scope.create_snapshot()
    delay = step.retry.delay
    retry_state = scope.frame.retry_state or RetryState()
    attempt_scope = scope.with_retry_state(retry_state)
    for next_attempt in range(2, step.retry.attempts + 1):
        try:
            return await _execute_with_timeout(step, attempt_scope)
        except EngineError as error:
            if error.kind not in RETRYABLE_ERROR_KINDS or isinstance(error, RunStoppedError):
                raise
        scope.restore_snapshot(snapshot)
        attempt_prefix = build_attempt_prefix(scope.get_step_address(step), next_attempt)
        attempt_state = retry_state.enter_attempt(attempt_prefix, scope.address_prefix)
        attempt_scope = replace(scope, address_prefix=attempt_prefix).with_retry_state(attempt_state)
        if delay:
            location = attempt_scope.get_location(step, RETRY_DELAY_SUFFIX)
            deadline = await compute_deadline(scope.frame.run.handler, location, delay)
            await scope.frame.run.handler.handle_effect(Sleep(location, delay, deadline))
            delay = min(delay * step.retry.backoff, max(delay, MAX_RETRY_DELAY_SECONDS))
    return await _execute_with_timeout(step, attempt_scope)


async def _execute_with_timeout(step: nodes.Step, scope: StepScope) -> Json:
    # The `timeout` of a waiting step is a wall-clock deadline, which its effects carry.
    if step.timeout is None or isinstance(step, nodes.WaitStep | nodes.AskPersonStep):
        return await _execute_with_ensure(step, scope)
    location = scope.get_location(step, TIMEOUT_SUFFIX)
    timeout_error = EngineError("timeout", f"the step exceeded its timeout of {step.timeout:g}s")
    operation = partial(_execute_with_ensure, step, scope)
    return await scope.frame.run.handler.run_with_timeout(location, step.timeout, timeout_error, operation)


async def _execute_with_ensure(step: nodes.Step, scope: StepScope) -> Json:
    output = await STEP_EXECUTORS[type(step)](step, scope)
    # `ask` and `ask_person` check `ensure` themselves, so that they can prompt again with the reasons.
    if not step.ensure or isinstance(step, nodes.AskStep | nodes.AskPersonStep):
        return output
    if reasons := list_ensure_failures(step, scope, output):
        raise EngineError("output", join_reasons(reasons), output=output, cause_address=scope.get_step_address(step))
    return output


# Verbs


def _execute_ask(step: nodes.AskStep, scope: StepScope) -> Awaitable[Json]:
    return execute_ask(step, scope, Interpreter(_execute_body, _execute_called_machine))


async def _execute_call(step: nodes.CallStep, scope: StepScope) -> Json:
    tool_use = step.tool
    callee = scope.frame.program.callees[tool_use.reference.value]
    if isinstance(callee, McpToolReference):
        (callee,) = await resolve_callees(callee, scope, scope.get_location(step, LIST_TOOLS_SUFFIX))
    inputs = tool_use.arguments.evaluate(scope.variables) if tool_use.arguments else {}
    location = scope.get_location(step)
    approver = CallApprover(tool_use, scope.variables)
    return await invoke_callee(
        scope.frame, location, tool_use, callee.name, callee, inputs, _execute_called_machine, approver
    )


async def _execute_compute(step: nodes.ComputeStep, scope: StepScope) -> Json:
    return step.value.evaluate(scope.variables)


def _execute_match(step: nodes.MatchStep, scope: StepScope) -> Awaitable[Json]:
    subject = step.subject.evaluate(scope.variables)
    for arm in step.arms:
        if json_equals(arm.value, subject):
            scope.record_coverage("arm", arm.position)
            return _execute_body(arm.body, scope)
    if step.otherwise is None:
        arm_values = format_names(format_preview(arm.value) for arm in step.arms)
        message = f"no arm for {format_preview(subject)} and no `otherwise`; the arms are {arm_values}"
        raise EngineError("expression", message)
    scope.record_coverage("otherwise", step.position)
    return _execute_body(step.otherwise, scope)


def _execute_iteration(step: nodes.Step, body: nodes.Body, scope: StepScope, index: int) -> Awaitable[Json]:
    # Yield points are at fixed iterations, so that a replay can stop exactly where a timeout stopped the run.
    should_yield = (index + 1) % ITERATIONS_PER_YIELD == 0
    if not (should_yield or scope.budget_tracker.has_time_limit):
        return _execute_body(body, scope)
    return _check_and_execute_body(step, body, scope, should_yield)


async def _check_and_execute_body(step: nodes.Step, body: nodes.Body, scope: StepScope, should_yield: bool) -> Json:
    handler = scope.frame.run.handler
    if should_yield:
        await handler.handle_effect(YieldControl(scope.get_location(step, YIELD_SUFFIX)))
    if scope.budget_tracker.has_time_limit:
        await handler.handle_effect(CheckDeadline(scope.get_location(step, ITERATION_DEADLINE_SUFFIX)))
    return await _execute_body(body, scope)


async def _execute_while(step: nodes.WhileStep, scope: StepScope) -> Json:
    with Accumulators(step, scope) as accumulators:
        for index in count():
            iteration_scope = accumulators.create_iteration_scope(index)
            if not step.test.evaluate(iteration_scope.variables):
                break
            if index == step.max_iterations:
                raise EngineError("limit", f"`{step.test.source}` is still true after max_iterations={index}")
            accumulators.apply_output(await _execute_iteration(step, step.body, iteration_scope, index))
    scope.record_coverage("exit", step.test.position)
    return accumulators.values


async def _execute_states(step: nodes.StatesStep, scope: StepScope) -> Json:
    state_name = step.start
    step_outputs = scope.variables["steps"].copy()  # shared by all states
    with Accumulators(step, scope) as accumulators:
        for index in range(step.max_iterations):
            state = step.states[state_name]
            state_scope = accumulators.create_iteration_scope(index)
            state_scope.variables["steps"] = step_outputs
            if not state.transitions:  # recorded before the body, which may `fail` or `return`
                scope.record_coverage("exit", state.position)
            accumulators.apply_output(await _execute_iteration(step, state.body, state_scope, index), state_name)
            if not state.transitions:
                return accumulators.values | {"state": state_name}
            state_scope.variables["loop"].update(accumulators.values)
            state_name = _select_next_state(state_name, state, state_scope)
    message = f"no final state after max_iterations={step.max_iterations}; the next state was `{state_name}`"
    raise EngineError("limit", message)


def _select_next_state(state_name: str, state: nodes.State, scope: StepScope) -> str:
    for transition in state.transitions:
        if transition.condition is None or transition.condition.evaluate(scope.variables):
            scope.record_coverage("transition", transition.target.position)
            return transition.target.value
    message = f"no `next` condition of state `{state_name}` is true; end the list with an entry that has no `if`"
    raise EngineError("expression", message, position=state.position)


async def _execute_for_each(step: nodes.ForEachStep, scope: StepScope) -> Json:
    items = evaluate_items(step.items, scope.variables)
    step_address = scope.get_step_address(step)
    retry_state = scope.frame.retry_state
    retry_states = retry_state.enter_iterations(step_address, items) if retry_state else None

    def run_branch(index: int) -> Awaitable[Json]:
        item_scope = scope.create_nested(build_iteration_prefix(step_address, index))
        if retry_states:
            item_scope = item_scope.with_retry_state(retry_states[index])
        item_scope.variables[step.name] = items[index]
        if step.index_name:
            item_scope.variables[step.index_name] = index
        return _execute_iteration(step, step.body, item_scope, index)

    if step.concurrency == 1:
        return [await run_branch(index) for index in range(len(items))]
    location = scope.get_location(step, FORK_SUFFIX)
    return await scope.frame.run.handler.run_branches(location, run_branch, len(items), step.concurrency)


async def _execute_parallel(step: nodes.ParallelStep, scope: StepScope) -> Json:
    address_prefix = build_child_prefix(scope.get_step_address(step))
    branch_scopes = [scope.create_nested(address_prefix) for _ in step.branches]
    branch_count = len(branch_scopes)

    def run_branch(index: int) -> Awaitable[Json]:
        return _execute_body((step.branches[index],), branch_scopes[index])

    location = scope.get_location(step, FORK_SUFFIX)
    outputs = await scope.frame.run.handler.run_branches(location, run_branch, branch_count, branch_count)
    # Merged only on success: when a branch fails, the progress of the others depends on timing.
    scope.merge_branches(branch_scopes)
    return {branch.id: output for branch, output in zip(step.branches, outputs, strict=True)}


def _execute_do(step: nodes.DoStep, scope: StepScope) -> Awaitable[Json]:
    return _execute_body(step.body, scope)


def _execute_run(step: nodes.RunStep, scope: StepScope) -> Awaitable[Json]:
    flow_scope = scope.create_nested(build_child_prefix(scope.get_step_address(step)))
    flow_scope.variables["loop"] = scope.variables["loop"]
    return _execute_body(scope.frame.program.machine.flows[step.flow.value].value, flow_scope)


async def _execute_return(step: nodes.ReturnStep, scope: StepScope) -> Json:
    raise _ReturnSignal(step.value.evaluate(scope.variables))


async def _execute_fail(step: nodes.FailStep, scope: StepScope) -> Json:
    raise EngineError("failed", to_text(step.message.evaluate(scope.variables)))


STEP_EXECUTORS: dict[type[nodes.Step], StepExecutor] = {
    nodes.AskStep: _execute_ask,
    nodes.AskPersonStep: execute_ask_person,
    nodes.WaitStep: execute_wait,
    nodes.CallStep: _execute_call,
    nodes.ComputeStep: _execute_compute,
    nodes.MatchStep: _execute_match,
    nodes.WhileStep: _execute_while,
    nodes.StatesStep: _execute_states,
    nodes.ForEachStep: _execute_for_each,
    nodes.ParallelStep: _execute_parallel,
    nodes.DoStep: _execute_do,
    nodes.RunStep: _execute_run,
    nodes.ReturnStep: _execute_return,
    nodes.FailStep: _execute_fail,
}
