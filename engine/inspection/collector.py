"""Collecting nodes from a replay. The ledger holds only results, so steps and requests are rebuilt by executing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.execution.stored_run import RecordedRun
from engine.inspection.run_tree import EffectNode, Iteration, StepNode, TreeNode, iter_effects, iter_steps
from engine.language.errors import ControlFlowSignal, EngineError, UsageError
from engine.language.nodes import ModelSpec
from engine.language.text import ELLIPSIS, truncate
from engine.language.values import Json
from engine.ledger import codec
from engine.ledger.records import LedgerRecord
from engine.ledger.replay import ReplayHandler, RunSuspended
from engine.models.sent_requests import rebuild_system_prompt
from engine.runtime.address import ROOT_ADDRESS
from engine.runtime.effects import AsyncOperation, BranchRunner, CallModel, Effect, EffectLocation, HandlerWrapper
from engine.runtime.events import Event, StepFinished, StepStarted, ToolCalled
from engine.runtime.model import Message

# Limits on a step's output in the tree.
_MAX_OUTPUT_DEPTH = 4
_MAX_OUTPUT_ITEMS = 12
_MAX_OUTPUT_STRING_LENGTH = 401

type EffectTransform = Callable[[EffectNode], EffectNode]


class StepDetail(Struct):
    """The untruncated values of one timeline row. Only `effects` are redacted."""

    step: StepNode | None
    effects: dict[str, EffectNode]  # by `EffectNode.key`
    arguments: Json = None  # of a `call` step
    accumulators_before: dict[str, Json] = {}
    accumulators_after: dict[str, Json] = {}


async def collect_run_tree(
    run: RecordedRun, *, outline: bool = False, transform_effect: EffectTransform | None = None
) -> StepNode:
    """Return the root of the run's tree. It has no children if the run's machine snapshot cannot be loaded.

    Each request can contain a whole history, so there are two ways to save memory. In an `outline`, a completed effect
    has only the name of its tool or model, and the caller must redact step outputs. `transform_effect` can reduce each
    effect to what the caller will show.
    """
    collector = _TreeCollector(run, outline, transform_effect)
    try:
        await collector.replay_run()
    except UsageError:
        return _create_root()
    return collector.root


async def collect_step_detail(
    run: RecordedRun, step: StepNode | None, effects: Iterable[EffectNode], iteration: Iteration | None
) -> StepDetail:
    """Replay `run` just far enough to get the untruncated values of some nodes of its tree.

    Values are fetched on demand, because keeping them for all nodes would take quadratic memory. If the run's machine
    snapshot cannot be loaded, the result has the values that the tree has.
    """
    detail = StepDetail(step and replace(step), {effect.key: effect for effect in effects})
    if step or detail.effects or iteration:
        with suppress(UsageError):
            await _DetailCollector(run, detail, iteration).replay_run()
    return detail


async def find_effect(run: RecordedRun, address: str) -> Effect[Any] | None:
    """Return the effect that the run's own machine requests at `address`, unredacted. The ledger has only its hash."""
    collector = _EffectFinder(run, address)
    await collector.replay_run()
    return collector.effect


class _CollectionComplete(ControlFlowSignal):
    """Ends the replay early."""


class _ForkSlots(Struct):
    """The part of a fork's `concurrency` that its earlier branches do not occupy."""

    free_count: int


class _ReplayCollector:
    """Receives a replay's effects, events and iterations. A subclass overrides the hooks that it needs."""

    def __init__(self, run: RecordedRun) -> None:
        self._run = run

    async def replay_run(self) -> None:
        with suppress(_CollectionComplete):
            await self._run.replay(None, self.handle_event, lambda handler: _CollectingHandler(handler, self), self)

    def observe_effect(self, effect: Effect[Any], is_recorded: bool) -> None:
        """Called once `effect` has been handled. `is_recorded` is whether a record matches it."""

    def observe_iteration(self, before: dict[str, Json], after: dict[str, Json], state: str | None) -> None:
        """Called after each iteration of a `while` or `states` step."""

    def observe_handled_error(self, error: Json) -> None:
        """Called before the `on_error` of the current step handles `error`."""

    def handle_event(self, event: Event) -> None:
        """Called with each event."""

    def observe_race(self) -> AbstractContextManager[object]:
        """Return a context manager that encloses a fork or a timeout."""
        return nullcontext()

    def observe_branch(self, slots: _ForkSlots) -> AbstractContextManager[object]:
        """Return a context manager that encloses one branch of the fork with `slots`."""
        return nullcontext()

    async def run_cancellable(self, operation: AsyncOperation) -> Json:
        """Run a concurrent branch or the body of a timeout, whose steps may never finish."""
        return await operation()


class _CollectingHandler(HandlerWrapper):
    def __init__(self, replay_handler: ReplayHandler, collector: _ReplayCollector) -> None:
        super().__init__(replay_handler)
        self._used_addresses = replay_handler.used_addresses
        self._collector = collector

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        try:
            return await self.inner.handle_effect(effect)
        finally:
            self._collector.observe_effect(effect, effect.location.address in self._used_addresses)

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        slots = _ForkSlots(concurrency)

        async def run_observed_branch(index: int) -> Json:
            with self._collector.observe_branch(slots):
                return await self._collector.run_cancellable(lambda: run_branch(index))

        with self._collector.observe_race():
            return await self.inner.run_branches(location, run_observed_branch, branch_count, concurrency)

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        with self._collector.observe_race():
            return await self.inner.run_with_timeout(
                location, seconds, timeout_error, lambda: self._collector.run_cancellable(operation)
            )


class _TreeCollector(_ReplayCollector):
    def __init__(self, run: RecordedRun, outline: bool, transform_effect: EffectTransform | None) -> None:
        super().__init__(run)
        self.root = _create_root()
        self._outline = outline
        self._transform_effect = transform_effect
        self._open_steps = [self.root]
        self._iteration_count = 0

    def observe_effect(self, effect: Effect[Any], is_recorded: bool) -> None:
        for node in _iter_effect_nodes(self._run, effect, is_recorded, self._outline):
            self._open_steps[-1].children.append(self._transform_effect(node) if self._transform_effect else node)

    def observe_handled_error(self, error: Json) -> None:
        self._open_steps[-1].handled_error = self._run.redact_value(error)

    @contextmanager
    def observe_race(self) -> Iterator[None]:
        children = self._open_steps[-1].children
        start = len(children)
        try:
            yield
        except EngineError:
            for step in iter_steps(children[start:]):
                step.is_cancelled = not step.finished
            raise

    @contextmanager
    def observe_branch(self, slots: _ForkSlots) -> Iterator[None]:
        """A replay enters every branch, but a live run starts them in order, each when a slot is free."""
        children = self._open_steps[-1].children
        start = len(children)
        try:
            yield
        except RunSuspended as suspension:
            if suspension.mismatches or any(map(_is_in_progress, iter_effects(children[start:]))):
                slots.free_count -= 1  # a branch that only waits for a reply releases its slot
                self._mark_if_queued(children[start:], slots.free_count + 1)
            raise
        else:
            self._mark_if_queued(children[start:], slots.free_count)

    def _mark_if_queued(self, branch: Sequence[TreeNode], free_slot_count: int) -> None:
        is_paused = self._run.summary.status == "paused"  # it has started every branch; a call in doubt has no slot
        if free_slot_count <= 0 and not is_paused and not any(iter_effects(branch)):
            for step in iter_steps(branch):
                step.is_queued = True

    def observe_iteration(self, before: dict[str, Json], after: dict[str, Json], state: str | None) -> None:
        self._iteration_count += 1
        loop = self._open_steps[-1]
        changed_names = [name for name, value in after.items() if _has_changed(before[name], value)]
        loop.iterations.append(Iteration(self._iteration_count, len(loop.children), changed_names, state))

    def handle_event(self, event: Event) -> None:
        if isinstance(event, StepStarted):
            step = StepNode(event.address, event.step, event.verb)
            self._open_steps[-1].children.append(step)
            self._open_steps.append(step)
        elif isinstance(event, StepFinished):
            step = self._open_steps.pop()
            output = _truncate_value(event.output, _MAX_OUTPUT_DEPTH)
            step.finished = True
            step.output = output if self._outline else self._run.redact_value(output)
            step.error = event.error and self._run.redact_value(event.error)

    async def run_cancellable(self, operation: AsyncOperation) -> Json:
        depth = len(self._open_steps)
        try:
            return await operation()
        finally:
            del self._open_steps[depth:]  # a step that is cancelled or paused emits no `StepFinished`


class _DetailCollector(_ReplayCollector):
    """Completes `detail`, and ends the replay when nothing is missing."""

    def __init__(self, run: RecordedRun, detail: StepDetail, iteration: Iteration | None) -> None:
        super().__init__(run)
        self._detail = detail
        self._missing_step = detail.step
        self._missing_addresses = {effect.address for effect in detail.effects.values()}
        self._remaining_iterations = iteration.number if iteration else 0
        self._is_in_step = False

    def observe_effect(self, effect: Effect[Any], is_recorded: bool) -> None:
        address = effect.location.address
        if address in self._missing_addresses:
            nodes = _iter_effect_nodes(self._run, effect, is_recorded, outline=False)
            self._detail.effects |= {node.key: node for node in nodes if node.key in self._detail.effects}
            self._missing_addresses.remove(address)
            self._stop_if_complete()

    def observe_iteration(self, before: dict[str, Json], after: dict[str, Json], state: str | None) -> None:
        self._remaining_iterations -= 1
        if self._remaining_iterations == 0:
            self._detail.accumulators_before = before
            self._detail.accumulators_after = after
            self._stop_if_complete()

    def handle_event(self, event: Event) -> None:
        if not (step := self._missing_step):
            return
        if isinstance(event, StepStarted):
            self._is_in_step = event.address == step.address
        elif isinstance(event, ToolCalled) and self._is_in_step and step.verb == "call":
            self._detail.arguments = event.arguments
        elif isinstance(event, StepFinished) and event.address == step.address:
            step.output = event.output
            self._missing_step = None
            self._stop_if_complete()

    def _stop_if_complete(self) -> None:
        if not (self._missing_step or self._missing_addresses or self._remaining_iterations > 0):
            raise _CollectionComplete


class _EffectFinder(_ReplayCollector):
    def __init__(self, run: RecordedRun, address: str) -> None:
        super().__init__(run)
        self.effect: Effect[Any] | None = None
        self._address = address

    def observe_effect(self, effect: Effect[Any], is_recorded: bool) -> None:
        if effect.location.address == self._address:
            self.effect = effect
            raise _CollectionComplete


def _create_root() -> StepNode:
    return StepNode(ROOT_ADDRESS, None, "machine")


def _is_in_progress(effect: EffectNode) -> bool:
    return effect.record.outcome == "started"


def _iter_effect_nodes(run: RecordedRun, effect: Effect[Any], is_recorded: bool, outline: bool) -> Iterator[EffectNode]:
    """Yield a node for each aborted call of `effect`, and then one for its current record."""
    address = effect.location.address
    if isinstance(effect, CallModel):
        for record in run.history.aborted_calls.get(address, ()):
            node = _build_effect_node(run, effect, replace(record, kind="model", outcome="failed"), outline)
            yield replace(node, is_aborted=True)
    if is_recorded:
        yield _build_effect_node(run, effect, run.history.current_records[address], outline)


def _build_effect_node(run: RecordedRun, effect: Effect[Any], record: LedgerRecord, outline: bool) -> EffectNode:
    step = effect.location.step
    request = codec.describe_request(effect)
    if isinstance(effect, CallModel):
        model_request = effect.request
        if (usage_record := record.usage_record) and usage_record.model != model_request.model.name:
            # The run was resumed with another model.
            model_request = replace(model_request, model=ModelSpec(usage_record.model))
        if outline:
            return EffectNode(record, step, {"model": model_request.model.name})
        request |= {"model": model_request.model.name, "messages": _get_new_messages(model_request.messages)}
        attempts = usage_record.attempts if usage_record else ()
        system_prompt = rebuild_system_prompt(model_request, attempts[-1] if attempts else None)
        return EffectNode(record, step, request, model_request, system_prompt)
    if outline and record.is_final:
        request = {key: request[key] for key in ("call", "tool") if key in request}
    return EffectNode(record, step, run.redact_value(request))


def _get_new_messages(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the messages after the last assistant message."""
    response_indexes = (index for index in reversed(range(len(messages))) if messages[index].role == "assistant")
    return messages[next(response_indexes, -1) + 1 :]


def _has_changed(old: Json, new: Json) -> bool:
    """`json_equals` also distinguishes `[1]` from `[true]`, but would traverse a growing list in every iteration."""
    return new is not old and (new != old or (type(new) is bool) != (type(old) is bool))


def _truncate_value(value: Json, max_depth: int) -> Json:
    """A value within the limits is not copied, so the iterations of a loop share it."""
    if type(value) is str:
        return truncate(value, _MAX_OUTPUT_STRING_LENGTH)
    if not value or type(value) not in (dict, list):
        return value
    if not max_depth:
        return ELLIPSIS
    omitted_count = len(value) - _MAX_OUTPUT_ITEMS
    markers = [f"{ELLIPSIS} {omitted_count:,} more"] if omitted_count > 0 else []
    truncated: Json
    if type(value) is list:
        truncated = [_truncate_value(item, max_depth - 1) for item in value[:_MAX_OUTPUT_ITEMS]] + markers
    else:
        truncated = {
            key: _truncate_value(item, max_depth - 1) for key, item in islice(value.items(), _MAX_OUTPUT_ITEMS)
        }
        truncated |= dict.fromkeys(markers, ELLIPSIS)
    return value if truncated == value else truncated
