"""The type checker: a pass over a machine's steps that mirrors the interpreter, with types instead of values."""

from msgspec.structs import replace

from engine.analysis import loops, tool_usage
from engine.analysis.arms import check_arms
from engine.analysis.assignability import AssignabilityChecker, TypedValue, check_unset_outputs
from engine.analysis.findings import Findings
from engine.analysis.inference import TemplateAnalysis
from engine.analysis.leaf_types import LeafChecker
from engine.analysis.loops import LoopTypes
from engine.analysis.names import ERROR_TYPE, RUN_TYPE
from engine.analysis.result_types import StepType, join_step_types, make_step_type
from engine.analysis.scope import WILDCARD, FlowScope, Symbol, TypeScope
from engine.analysis.step_index import StepIndex, iter_visible_steps
from engine.analysis.types import (
    ANY,
    INTEGER,
    NOTHING,
    EnumValues,
    Type,
    join_types,
    make_array_type,
    make_enum_type,
    make_object_type,
)
from engine.language import nodes
from engine.language.diagnostics import Position
from engine.language.expressions import Expression, ObjectValue
from engine.runtime.program import Program

# Nested flows can multiply and deepen scopes without limit. Beyond these limits, a flow's caller is treated as unknown.
_MAX_SCOPES_PER_FLOW = 32
_MAX_SCOPE_DEPTH = 80

_CONTINUE_ON_ERROR_TYPE = StepType(replace(make_object_type({"error": ERROR_TYPE}), is_declared=True))
_ARRAY_CONVERSION_HINTS = frozendict(
    object="convert it with `.items()`, `.keys()` or `.values()`, or select the field that contains the array",
    string="convert it with `.splitlines()`, `.split()` or `| from_json`",
)


class TypeChecker:
    """Infers the types in the machine of `program`, and adds its diagnostics to `findings`.

    `null_seed_type` is the initial type of an accumulator that is seeded with null.
    """

    def __init__(self, program: Program, step_index: StepIndex, findings: Findings, null_seed_type: Type = ANY) -> None:
        self._program = program
        self._machine = program.machine
        self._step_index = step_index
        self._findings = findings
        self._null_seed_type = null_seed_type
        self._leaf_checker = LeafChecker(program, step_index, findings)
        output_type = self._leaf_checker.get_declared_type(program.outputs)
        self._output_checker = AssignabilityChecker(f"`{self._machine.name}`", "output", output_type, findings)
        self._early_exits: dict[EnumValues, set[Position]] = {}  # the tests of each enum that can divert control flow
        self._active_flows: set[str] = set()
        # Keyed by the flow's name and by whether diagnostics were suppressed.
        self._flow_cache: dict[tuple[str, bool], list[tuple[FlowScope, StepType]]] = {}
        self._readable_producers: set[str] = set()  # the keys of the steps whose output some `steps.ID` exposes
        self._return_types: list[Type] = []
        self._unknown_caller_scope = self._create_unknown_caller_scope()
        self.for_each_types: dict[str, Type] = {}  # the array that each `for_each` iterates over, by step key

    def check_machine(self) -> Type:
        """Check the machine's MCP servers, steps, flows and outputs, and return the type of its result."""
        for name, server in self._machine.mcp.items():
            settings = self._leaf_checker.infer_typed_value(server, self._create_root_scope(), allow_secrets=True)
            tool_usage.check_server_settings(name, settings, self._findings)
        result = self._check_body(self._machine.steps, self._create_root_scope())
        if self._machine.outputs and result.producers:
            producers = list(result.producers.values())
            last = producers[-1]
            self._output_checker.check_alternatives(producers, TypedValue(result.type, last.position, last.node))
        for name in self._step_index.list_flows_roots_first():
            if (name, False) not in self._flow_cache:
                self._check_flow(name, self._unknown_caller_scope)
        result_type = join_types(result.type, *self._return_types)
        if self._machine.outputs:
            check_unset_outputs(self._machine.outputs, result_type, self._findings)
        return result_type

    def _create_root_scope(self) -> TypeScope:
        scope = TypeScope()
        scope.bindings["variable"]["input"] = self._leaf_checker.get_declared_type(self._program.inputs)
        scope.bindings["variable"]["run"] = RUN_TYPE
        return scope

    def _create_unknown_caller_scope(self) -> TypeScope:
        """Return a scope that represents any caller of a flow: it binds every symbol of the machine to `ANY`."""
        scope = TypeScope(self._create_root_scope())
        scope.bind_symbols(dict.fromkeys(self._step_index.iter_symbols(), ANY))
        return scope

    def _check_condition(self, condition: Expression, scope: TypeScope) -> TemplateAnalysis:
        """Check an expression that controls whether the rest of `scope` runs, and record its tests in `scope`."""
        analysis = self._leaf_checker.analyze_template(condition, scope)
        scope.guards |= {(enum, condition.position) for enum in analysis.referenced_enums}
        scope.refined_paths = frozenset(analysis.refined_paths)
        return analysis

    def _record_early_exit(self, scope: TypeScope) -> None:
        for enum, position in scope.guards:
            self._early_exits.setdefault(enum, set()).add(position)

    def _check_body(self, body: nodes.Body, scope: TypeScope) -> StepType:
        result = StepType(NOTHING)
        for step in body:
            result = self._check_step(step, scope)
        return result

    def _check_step(self, step: nodes.Step, outer_scope: TypeScope) -> StepType:
        scope = TypeScope(outer_scope, step=step)
        if step.condition:
            self._check_condition(step.condition, scope)
        if step.let:
            for name, value in step.let.entries.items():
                scope.bindings["variable"][name] = self._leaf_checker.infer_value(value, scope)
        result = self._check_verb(step, scope)
        for postcondition in step.ensure:
            self._check_postcondition(postcondition, _create_variable_scope(scope, "output", result.type))
        if isinstance(step, nodes.AskStep) and step.targets:
            result = join_step_types([result, *self._check_handoff_targets(step, scope)])
        if isinstance(step.on_error, tuple):
            handler_result = self._check_body(step.on_error, _create_variable_scope(scope, "error", ERROR_TYPE))
            result = join_step_types([handler_result, result])
        elif step.on_error:
            result = join_step_types([result, _CONTINUE_ON_ERROR_TYPE])
        if step.id:
            outer_scope.boundary.bindings["step"][step.id] = result.type
            self._readable_producers.update(result.producers)
        return result

    def _check_handoff_targets(self, step: nodes.AskStep, scope: TypeScope) -> list[StepType]:
        """Return the type of each target of `step`. Their ids are visible after the group, not to each other."""
        results = []
        for target in step.targets:
            if isinstance(target, nodes.CallStep) and target.tool.arguments is None:  # it is given the inputs
                callee = self._program.callees.get(target.tool.reference.value)
                output_type = self._leaf_checker.get_declared_type(callee.outputs if callee else None)
                results.append(make_step_type(target, output_type))
            else:
                results.append(self._check_step(target, TypeScope(scope, is_boundary=True)))
        for target, result in zip(step.targets, results, strict=True):
            if target.id:
                scope.boundary.bindings["step"][target.id] = result.type
        return results

    def _check_postcondition(self, postcondition: nodes.Postcondition, scope: TypeScope) -> None:
        if postcondition.items:
            scope = _create_variable_scope(scope, "item", self._infer_array(postcondition.items, scope).item_type)
        self._check_condition(postcondition.condition, scope)
        self._leaf_checker.infer_value(postcondition.message, scope)
        self._record_early_exit(scope)

    def _check_verb(self, step: nodes.Step, scope: TypeScope) -> StepType:
        match step:
            case nodes.ComputeStep():
                return make_step_type(step, self._leaf_checker.infer_value(step.value, scope), step.value)
            case nodes.AskStep():
                return make_step_type(step, self._leaf_checker.infer_ask(step, scope))
            case nodes.AskPersonStep():
                return make_step_type(step, self._leaf_checker.infer_response(step, scope))
            case nodes.WaitStep():
                return make_step_type(step, self._leaf_checker.infer_wait(step, scope))
            case nodes.CallStep():
                tool_usage.check_call_target(step.tool, self._program, self._findings)
                return make_step_type(step, self._leaf_checker.infer_tool_call(step.tool, scope))
            case nodes.WhileStep():
                return make_step_type(step, self._check_while(step, scope))
            case nodes.StatesStep():
                return make_step_type(step, self._check_states(step, scope))
            case nodes.ForEachStep():
                return make_step_type(step, self._check_for_each(step, scope))
            case nodes.ParallelStep():
                return make_step_type(step, self._check_parallel(step, scope))
            case nodes.MatchStep():
                return self._check_match(step, scope)
            case nodes.DoStep():
                return self._check_body(step.body, scope)
            case nodes.RunStep():
                return self._check_run(step.flow.value, scope)
            case nodes.ReturnStep():
                return self._check_return(step, scope)
            case nodes.InvalidStep():
                return _assume_opaque_step(scope)
        self._check_generic_step(step, scope)
        return StepType(NOTHING) if isinstance(step, nodes.FailStep) else make_step_type(step, ANY)

    def _check_generic_step(self, step: nodes.Step, scope: TypeScope) -> None:
        """Check a verb with no dedicated rule, assuming that it may end the run and that its expressions are guards."""
        for value in step.values:
            if isinstance(value, Expression):
                self._check_condition(value, scope)
            else:
                self._leaf_checker.infer_value(value, scope)
        self._record_early_exit(scope)
        for body in step.bodies:
            self._check_body(body, scope)

    def _check_return(self, step: nodes.ReturnStep, scope: TypeScope) -> StepType:
        self._record_early_exit(scope)
        result = self._leaf_checker.infer_typed_value(step.value, scope)
        self._output_checker.check_value(result)
        self._return_types.append(result.type)
        return StepType(NOTHING)

    def _check_match(self, step: nodes.MatchStep, outer_scope: TypeScope) -> StepType:
        scope = TypeScope(outer_scope)
        subject = self._check_condition(step.subject, scope).type
        exit_positions = self._early_exits.get(subject.enum or (), ())
        is_narrowed = any(position != step.subject.position for position in exit_positions)
        check_arms(step, subject, is_narrowed, self._findings)
        return join_step_types([self._check_body(body, scope) for body in step.bodies])

    def _check_for_each(self, step: nodes.ForEachStep, outer_scope: TypeScope) -> Type:
        array_type = self._infer_array(step.items, outer_scope)
        if not self._findings.is_suppressed:
            self.for_each_types[step.key] = join_types(array_type, self.for_each_types.get(step.key, NOTHING))
        scope = TypeScope(outer_scope, is_boundary=True)
        scope.bindings["variable"][step.name] = array_type.item_type
        if step.index_name:
            scope.bindings["variable"][step.index_name] = INTEGER
        return make_array_type(self._check_body(step.body, scope).type, array_type.upper_bound)

    def _infer_array(self, expression: Expression, scope: TypeScope) -> Type:
        actual = self._leaf_checker.analyze_template(expression, scope).type
        if not actual.cannot_be("array"):
            return actual
        hint = _ARRAY_CONVERSION_HINTS.get(min(actual.kinds), "count up to a number with `range(n)`")
        self._findings.add_error(expression.position, "wrong-type", f"`for_each` takes an array, not {actual}", hint)
        return ANY

    def _check_parallel(self, step: nodes.ParallelStep, scope: TypeScope) -> Type:
        branch_scopes = [TypeScope(scope, is_boundary=True) for _ in step.branches]
        outputs = {
            branch.id or branch.key: self._check_step(branch, branch_scope).type
            for branch, branch_scope in zip(step.branches, branch_scopes, strict=True)
        }
        for branch_scope in branch_scopes:
            scope.boundary.bindings["step"] |= branch_scope.bindings["step"]
            _export_accumulators(branch_scope.bindings["finished_loop"], scope)
        return make_object_type(outputs)

    def _infer_seeds(self, accumulate: ObjectValue | None, scope: TypeScope) -> dict[Symbol, Type]:
        entries = accumulate.entries if accumulate else {}
        seeds = {name: self._leaf_checker.infer_value(value, scope) for name, value in entries.items()}
        return {("loop", name): seed if seed.kinds else self._null_seed_type for name, seed in seeds.items()}

    def _check_while(self, step: nodes.WhileStep, outer_scope: TypeScope) -> Type:
        seeds = self._infer_seeds(step.accumulate, outer_scope)
        names = [name for _, name in seeds]

        def check_iteration(loop_types: LoopTypes) -> LoopTypes:
            scope = _create_iteration_scope(outer_scope, loop_types)
            condition = self._check_condition(step.test, scope)
            result = self._check_body(step.body, scope)
            updates = loops.get_accumulator_updates(names, result.type)
            misspelt = self._check_accumulator_updates(step.accumulate, result)
            tested = [name for name in names if name in condition.referenced_accumulators]
            if not condition.has_errors and not any(("loop", name) in updates or name in misspelt for name in tested):
                loops.check_invariant_condition(step, tested, self._step_index, self._findings)
            return updates

        final_types = loops.infer_loop_types(seeds, check_iteration, self._findings)
        accumulators = {name: final_types["loop", name] for name in names}
        _export_accumulators(accumulators, outer_scope)
        return make_object_type(accumulators)

    def _check_states(self, step: nodes.StatesStep, outer_scope: TypeScope) -> Type:
        seeds = self._infer_seeds(step.accumulate, outer_scope)
        names = [name for _, name in seeds]
        visible_steps = (child for body in step.bodies for child in iter_visible_steps(body))
        seeds |= {("step", child.id): NOTHING for child in visible_steps if child.id}

        def check_iteration(loop_types: LoopTypes) -> LoopTypes:
            scope = _create_iteration_scope(outer_scope, loop_types)
            result = join_step_types([self._check_state(state, scope) for state in step.states.values()])
            self._check_accumulator_updates(step.accumulate, result)
            outputs: dict[Symbol, Type] = {("step", name): output for name, output in scope.bindings["step"].items()}
            return outputs | loops.get_accumulator_updates(names, result.type)

        final_types = loops.infer_loop_types(seeds, check_iteration, self._findings)
        accumulators = {name: final_types["loop", name] for name in names}
        _export_accumulators(accumulators, outer_scope)
        final_states = [name for name, state in step.states.items() if not state.transitions]
        return make_object_type({**accumulators, "state": make_enum_type(final_states, exhaustive=False)})

    def _check_accumulator_updates(self, seeds: ObjectValue | None, result: StepType) -> set[str]:
        """Check how a loop body's `result` updates `seeds`, and return the accumulators that it misspells."""
        if seeds is None or self._findings.is_suppressed:
            return set()
        unreadable = [producer for key, producer in result.producers.items() if key not in self._readable_producers]
        loops.check_seeds(seeds, result.type, self._findings)
        loops.check_lost_updates(seeds.entries, unreadable, self._findings)
        return loops.check_accumulator_spelling(seeds.entries, result.type, result.producers.values(), self._findings)

    def _check_state(self, state: nodes.State, scope: TypeScope) -> StepType:
        result = self._check_body(state.body, scope)
        transition_scope = TypeScope(scope)
        for transition in state.transitions:
            if transition.condition:
                self._check_condition(transition.condition, transition_scope)
        self._record_early_exit(transition_scope)
        return result

    def _check_run(self, name: str, scope: TypeScope) -> StepType:
        if name not in self._machine.flows or name in self._active_flows or scope.depth > _MAX_SCOPE_DEPTH:
            return _assume_opaque_step(scope)
        flow_scope, result = self._check_flow(name, scope)
        _export_accumulators(flow_scope.bindings["finished_loop"], scope)
        return result

    def _check_flow(self, name: str, scope: TypeScope) -> tuple[FlowScope, StepType]:
        cached = self._flow_cache.setdefault((name, self._findings.is_suppressed), [])
        for flow_scope, result in cached:
            if flow_scope.matches_caller(scope):
                return flow_scope, result
        if len(cached) >= _MAX_SCOPES_PER_FLOW and scope.parent is not self._unknown_caller_scope:
            return self._check_flow(name, TypeScope(self._unknown_caller_scope, depth=scope.depth))
        flow_scope = FlowScope(scope)
        self._active_flows.add(name)
        result = self._check_body(self._machine.flows[name].value, flow_scope)
        self._active_flows.remove(name)
        cached.append((flow_scope, result))
        return flow_scope, result


def _assume_opaque_step(scope: TypeScope) -> StepType:
    """Return the type of a step that cannot be analyzed, and allow any accumulator that a loop in it might define."""
    scope.boundary.bindings["finished_loop"][WILDCARD] = ANY
    return StepType(ANY)


def _create_variable_scope(parent: TypeScope, name: str, variable_type: Type) -> TypeScope:
    scope = TypeScope(parent)
    scope.bindings["variable"][name] = variable_type
    return scope


def _create_iteration_scope(parent: TypeScope, loop_types: LoopTypes) -> TypeScope:
    scope = TypeScope(parent, is_boundary=True)
    scope.bind_symbols(loop_types)
    return scope


def _export_accumulators(accumulators: dict[str, Type], scope: TypeScope) -> None:
    """Make a loop's `accumulators` visible to later steps. The loop may be skipped, so earlier types stay possible."""
    for name, accumulator_type in accumulators.items():
        previous_type = scope.find_type("finished_loop", name) or NOTHING
        scope.boundary.bindings["finished_loop"][name] = join_types(accumulator_type, previous_type)
