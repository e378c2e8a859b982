"""The interpreter's state: the run, the machine being executed, and the variables in scope for a step."""

from collections.abc import Collection, Mapping
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from engine.language import limits, nodes
from engine.language.diagnostics import Position
from engine.language.errors import EngineError
from engine.language.expressions import Expression, ObjectValue, Value, Variables
from engine.language.values import TOO_DEEP_MESSAGE, Json, get_type_name, iter_level_sizes, to_text
from engine.runtime.address import ROOT_ADDRESS, build_iteration_prefix
from engine.runtime.agent.turn import Transfer
from engine.runtime.budget import BudgetTracker
from engine.runtime.conversations import ConversationRegistry
from engine.runtime.effects import EffectHandler, EffectLocation
from engine.runtime.events import EventListener
from engine.runtime.model_resolver import ModelResolver
from engine.runtime.observer import CoverageKind, CoverageRecorder, RunObserver
from engine.runtime.permissions import Permissions
from engine.runtime.program import Program
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.retry_state import RetryState

_MUTABLE_VARIABLES = ("steps", "loop")
_FIRST_SIZE_CHECK_ITERATION = 16


class RunContext(Struct, frozen=True):
    """The collaborators and state that every step of a run shares."""

    handler: EffectHandler
    redactor: Redactor
    environment: Mapping[str, str]  # the variables that `env:` inputs read
    emit: EventListener | None = None
    conversations: ConversationRegistry = field(default_factory=ConversationRegistry)
    coverage_recorder: CoverageRecorder | None = None
    observer: RunObserver | None = None
    run_id: str = "test"
    session: str | None = None
    inputs: dict[str, Json] = field(default_factory=dict)  # of the root machine


class MachineFrame(Struct, frozen=True):
    """One execution of one machine: a frame on the stack of machine calls."""

    run: RunContext
    program: Program
    model_resolver: ModelResolver
    permissions: Permissions
    step_prefix: str = ""  # prepended to step ids: `outer.`
    depth: int = 0
    retry_state: RetryState | None = None  # inside a step that has `retry`
    transfer: Transfer | None = None  # between a hand-off and the `ask` that receives it

    @classmethod
    def create_root(
        cls, run: RunContext, program: Program, model_resolver: ModelResolver, allowed: Collection[nodes.Capability]
    ) -> Self:
        """Return the frame of a run's root machine. For the capabilities in `allowed`, `ask` counts as `allow`."""
        machine = program.machine
        permissions = Permissions.from_rules(machine.permissions, allowed, machine.sandbox)
        return cls(run, program, model_resolver.enter_machine(machine), permissions)

    def create_child(self, program: Program, label: str) -> MachineFrame:
        """Return the frame for a call of `program` by the step `label`. Raises a `limit` error if it is too deep."""
        if self.depth >= limits.CALL_DEPTH:
            message = f"calling `{program.name}` exceeds the limit of {limits.CALL_DEPTH} nested machine calls"
            raise EngineError("limit", message)
        model_resolver = self.model_resolver.enter_machine(program.machine)
        permissions = self.permissions.restrict_to(program.machine.permissions, program.machine.sandbox)
        return MachineFrame(
            self.run, program, model_resolver, permissions, f"{label}.", self.depth + 1, self.retry_state, self.transfer
        )


class StepScope(Struct):
    """The variables, budget and address prefix of a list of steps.

    The variables `steps` and `loop` are mutated as steps finish, so a nested scope holds its own copies of them.
    """

    frame: MachineFrame
    variables: Variables
    budget_tracker: BudgetTracker
    address_prefix: str = ROOT_ADDRESS
    enclosing_accumulators: frozenset[str] = frozenset()  # the names that the enclosing loops accumulate

    def get_step_label(self, step: nodes.Step) -> str | None:
        """Return the id of `step` qualified by the calling steps, or None if it has no id."""
        return step.id and self.frame.step_prefix + step.id

    def get_step_address(self, step: nodes.Step) -> str:
        """Return the address of `step` in this scope."""
        return self.address_prefix + step.key

    def get_location(self, step: nodes.Step, suffix: str = "") -> EffectLocation:
        """Return the location of an effect of `step`, with `suffix` appended to the step's address."""
        address = f"{self.address_prefix}{step.key}{suffix}"
        label = self.get_step_label(step)
        return EffectLocation(address, self.frame.step_prefix, label, step.position, self.budget_tracker)

    def record_coverage(self, kind: CoverageKind, position: Position) -> None:
        """Report a coverage point to the run's recorder, if it has one."""
        if recorder := self.frame.run.coverage_recorder:
            recorder(kind, position)

    def render_redacted(self, template: Value) -> str:
        """Render `template` as text for a model or a user, with secrets redacted."""
        return self.frame.run.redactor.redact(to_text(template.evaluate(self.variables)))

    def with_variables(self, variables: Variables) -> StepScope:
        """Return a scope that adds `variables` and shares `steps` and `loop` with this one."""
        return StepScope(
            self.frame,
            self.variables | variables,
            self.budget_tracker,
            self.address_prefix,
            self.enclosing_accumulators,
        )

    def with_retry_state(self, retry_state: RetryState) -> StepScope:
        """Return a scope that has `retry_state` and shares its variables with this one."""
        return replace(self, frame=replace(self.frame, retry_state=retry_state))

    def with_transfer(self, transfer: Transfer | None) -> StepScope:
        """Return a scope that has `transfer` and shares its variables with this one."""
        return replace(self, frame=replace(self.frame, transfer=transfer))

    def bind_let(self, let: ObjectValue) -> StepScope:
        """Return a scope with the bindings of `let`, each of which can use the earlier ones."""
        scope = self.with_variables({})
        for name, value in let.entries.items():
            scope.variables[name] = value.evaluate(scope.variables)
        return scope

    def create_nested(self, address_prefix: str, enclosing_accumulators: frozenset[str] | None = None) -> StepScope:
        """Return a scope whose changes to `steps` and `loop` are not visible in this one."""
        variables = self.variables.copy()
        variables["steps"] = variables["steps"].copy()
        variables["loop"] = variables["loop"].copy()
        if enclosing_accumulators is None:
            enclosing_accumulators = self.enclosing_accumulators
        return StepScope(self.frame, variables, self.budget_tracker, address_prefix, enclosing_accumulators)

    def merge_branches(self, branches: list[StepScope]) -> None:
        """Copy into this scope the changes to `steps` and `loop` that the nested scopes `branches` made."""
        for name in _MUTABLE_VARIABLES:
            current = self.variables[name]
            changes = [
                (key, value)
                for branch in branches
                for key, value in branch.variables[name].items()
                if key not in current or current[key] is not value
            ]
            current.update(changes)

    def create_snapshot(self) -> Variables:
        """Return copies of `steps` and `loop`, for `restore_snapshot`."""
        return {name: self.variables[name].copy() for name in _MUTABLE_VARIABLES}

    def restore_snapshot(self, snapshot: Variables) -> None:
        """Discard the changes to `steps` and `loop` since `snapshot` was created."""
        for name, values in snapshot.items():
            self.variables[name].clear()
            self.variables[name].update(values)


class Accumulators:
    """The `loop.*` values of one `while` or `states` step.

    As a context manager, it publishes the last values to the outer scope on exit, even if the loop fails.
    """

    def __init__(self, step: nodes.WhileStep | nodes.StatesStep, scope: StepScope) -> None:
        self.values: dict[str, Json] = dict(step.accumulate.evaluate(scope.variables)) if step.accumulate else {}
        self._outer_scope = scope
        self._step_address = scope.get_step_address(step)
        self._accumulator_names = scope.enclosing_accumulators.union(self.values)
        self._observer = scope.frame.run.observer
        self._iteration_count = 0
        self._next_size_check = _FIRST_SIZE_CHECK_ITERATION

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        scope = self._outer_scope
        scope.variables["loop"].update(
            {name: value for name, value in self.values.items() if name not in scope.enclosing_accumulators}
        )

    def create_iteration_scope(self, index: int) -> StepScope:
        """Return the scope of iteration `index`, with the current values in `loop`."""
        address_prefix = build_iteration_prefix(self._step_address, index)
        scope = self._outer_scope.create_nested(address_prefix, self._accumulator_names)
        scope.variables["loop"].update(self.values)
        return scope

    def apply_output(self, output: Json, state: str | None = None) -> None:
        """Update the accumulators that an iteration's `output` names. `state` is the state that it visited.

        Raises a `limit` error if a value has grown too deep or too large.
        """
        changes = output if type(output) is dict else {}
        if not changes.keys() <= self.values.keys():
            changes = {name: output[name] for name in self.values if name in output}
        if self._observer is not None:
            self._observer.observe_iteration(self.values.copy(), self.values | changes, state)
        self._iteration_count += 1
        if self._iteration_count == self._next_size_check:
            self._check_sizes(changes)
        self.values.update(changes)

    def _check_sizes(self, changes: dict[str, Json]) -> None:
        depth = max((_measure_depth(name, value) for name, value in changes.items()), default=0)
        # Only a value whose depth grows with the iterations can double in each, so other values are checked rarely.
        is_deepening = 2 * depth >= self._iteration_count
        self._next_size_check = self._iteration_count + 1 if is_deepening else 4 * self._iteration_count


def _measure_depth(name: str, value: Json) -> int:
    """Return the nesting depth of the accumulator `name`. Raises a `limit` error if it is too deep or too large.

    A value that contains its own earlier versions uses little memory until it is serialized.
    """
    level_sizes = list(iter_level_sizes(value))
    if len(level_sizes) > limits.NESTING_DEPTH:
        violation = TOO_DEEP_MESSAGE
    elif sum(level_sizes) > limits.LOOP_VALUES:
        violation = f"over the limit of {limits.LOOP_VALUES:,} values"
    else:
        return len(level_sizes)
    raise EngineError("limit", f"`loop.{name}` is {violation}; does each iteration nest the previous value inside it?")


def evaluate_items(expression: Expression, variables: Variables) -> list[Json]:
    """Evaluate the `expression` of a `for_each`. Raises an `expression` error if the value is not an array."""
    items = expression.evaluate(variables)
    if type(items) is not list:
        message = f"`for_each` needs an array, and `{expression.source}` is {get_type_name(items)}"
        raise EngineError("expression", message)
    return items
