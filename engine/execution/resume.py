"""Replaying a run's history, and staging the records with which it resumes."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from engine.execution.plan import RunPlan
from engine.language import nodes
from engine.language.errors import EngineError
from engine.language.values import Json
from engine.language.walk import iter_machine_steps
from engine.ledger.blocked_branches import BlockedBranches
from engine.ledger.history import RunHistory
from engine.ledger.pending_requests import stage_replies
from engine.ledger.records import Invalidation, RunConfig
from engine.ledger.replay import ReplayHandler, ReplayMismatch, RunSuspended
from engine.runtime.effects import EffectHandler
from engine.runtime.events import EventListener
from engine.runtime.observer import RunObserver
from engine.runtime.pauses import Reply, Request
from engine.runtime.program import LinkedProgram, Program
from engine.runtime.tool import Tool


class ReplayResult(Struct, frozen=True):
    """How a replay ended: with an output, an error, pending requests or mismatches."""

    used_addresses: set[str]  # of the records that the replay read
    output: Json = None
    error: EngineError | None = None
    requests: Sequence[Request] = ()
    mismatches: Sequence[ReplayMismatch] = ()

    @classmethod
    async def from_replay(
        cls,
        plan: RunPlan,
        handler: ReplayHandler,
        wrapper: EffectHandler | None = None,
        listener: EventListener | None = None,
        observer: RunObserver | None = None,
    ) -> ReplayResult:
        """Interpret `plan` with `handler`, or with a `wrapper` around it."""
        try:
            output = await plan.interpret_with(wrapper or handler, plan.create_budget_tracker(), listener, observer)
        except RunSuspended as suspension:
            return cls(handler.used_addresses, requests=suspension.requests, mismatches=suspension.mismatches)
        except EngineError as error:
            return cls(handler.used_addresses, error=error)
        return cls(handler.used_addresses, output)


# Replays a run under a configuration: on an edited program, or else on its snapshot.
type Replayer = Callable[[RunConfig, LinkedProgram | None], Awaitable[ReplayResult]]


async def prepare_resume(
    history: RunHistory, plan: RunPlan, replies: Sequence[Reply], edited: bool, replay: Replayer
) -> None:
    """Stage `replies` in `history`, and invalidate the records whose requests must be made again."""
    history.invalidate_failure()
    if replies:
        stage_replies(history, await find_pending_requests(history, replay), replies, plan.redactor)
    if edited:
        # The replay uses the previous models; otherwise selecting another model would discard all their responses.
        result = await replay(replace(history.configs[-1], budget=plan.config.budget), plan.linked_program)
        discard_unused_records(history, result)


def discard_unused_records(history: RunHistory, result: ReplayResult) -> None:
    """Stage an `edited` invalidation of the records in `history` that the replay with `result` did not read."""
    unused_addresses = [address for address in history.current_records if address not in result.used_addresses]
    history.stage_invalidation(Invalidation("edited", unused_addresses))


def find_blocked_branches(history: RunHistory, plan: RunPlan) -> BlockedBranches | None:
    """Return the branches that the segment staged in `history` can skip, or None if it must replay them all."""
    has_replies = len(history.records) > history.persisted_count + 1
    if len(history.paused_requests) < 2 or not has_replies or history.configs[-1] != history.configs[-2]:
        return None
    for program in plan.linked_program.program.list_reachable_programs():
        budget = program.machine.budget
        if (budget and budget.steps) or any(
            _shares_state(step, program) for step in iter_machine_steps(program.machine)
        ):
            return None
    return BlockedBranches(history)


def _shares_state(step: nodes.Step, program: Program) -> bool:
    """Return whether `step` has state that concurrent branches contribute to, and that only their replay rebuilds."""
    if step.budget and step.budget.steps:
        return True
    if isinstance(step, nodes.AskStep):
        return bool(step.conversation or (step.retry and step.is_agent))
    is_tool_call = isinstance(step, nodes.CallStep) and isinstance(program.callees[step.tool.reference.value], Tool)
    return bool(step.retry) and not is_tool_call


async def find_pending_requests(history: RunHistory, replay: Replayer) -> Sequence[Request]:
    """Return the requests that await a reply: from the end record, or by replay if the run was killed before one."""
    if (end := history.end_record) and end.status in ("paused", "done"):
        return end.requests
    return (await replay(history.configs[-1], None)).requests
