"""Planning a fork: a new run that starts with the results that a stored run had before one of its steps."""

from engine.execution.options import RunOptions, resolve_run_id
from engine.execution.plan import RunPlan
from engine.execution.resume import discard_unused_records
from engine.execution.stored_run import RecordedRun
from engine.language.diagnostics import suggest_name
from engine.language.errors import UsageError
from engine.ledger.history import RunHistory
from engine.ledger.history_copy import copy_history
from engine.ledger.records import Invalidation
from engine.ledger.replay import ReplayMismatch, RunSuspended
from engine.runtime.effects import EffectLocation
from engine.runtime.events import Event, StepStarted
from engine.runtime.program import LinkedProgram


async def plan_fork(
    source: RecordedRun, step: str, edited: LinkedProgram | None, options: RunOptions
) -> tuple[RunPlan, RunHistory]:
    """Return the plan and the staged history of a fork of `source` at `step`, which is a step's id or address.

    The results to keep are those that a replay reads when it stops at `step`, so timing does not affect them.
    Raises `UsageError` if the run did not reach `step`.
    """
    run_id = resolve_run_id(options)
    history = source.history
    started_steps = await _list_started_steps(source)
    step_addresses = [event.address for event in started_steps if step in (event.step, event.address)]
    # A fork at a `wait` step needs a new signal. Unlike `edited`, this reason does not buffer the old one again.
    records = filter(None, map(history.current_records.get, step_addresses))
    history.stage_invalidation(Invalidation("retried", [item.address for item in records if item.kind == "signal"]))
    plan = await source.plan_resume((), edited, {**options, "run_id": None}, run_id)

    def suspend_at_step(event: Event) -> None:
        if isinstance(event, StepStarted) and step in (event.step, event.address):
            step_addresses.append(event.address)
            position = plan.linked_program.program.machine.position
            location = EffectLocation(event.address, "", event.step, position, plan.create_budget_tracker())
            raise RunSuspended(mismatches=[ReplayMismatch(location, None, has_record=False)])

    result = await source.replay(edited, suspend_at_step, run_id=run_id)
    if not step_addresses:
        names = dict.fromkeys(event.step or event.address for event in started_steps)
        hint = suggest_name(step, names, "steps that it reached")
        raise UsageError(f"run {source.run_id} did not reach a step `{step}`: {hint}")
    discard_unused_records(history, result)
    return plan, copy_history(history, source.run_id, run_id)


async def _list_started_steps(run: RecordedRun) -> list[StepStarted]:
    started_steps: list[StepStarted] = []

    def collect_step(event: Event) -> None:
        if isinstance(event, StepStarted):
            started_steps.append(event)

    await run.replay(listener=collect_step)
    return started_steps
