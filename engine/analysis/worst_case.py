"""Upper bounds on a run: its number of model calls, and the capabilities that it can use."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from msgspec import Struct

from engine.analysis.checker import TypeChecker
from engine.analysis.findings import Findings
from engine.analysis.graphs import list_postorder
from engine.analysis.loop_bounds import compute_max_iterations
from engine.analysis.step_index import StepIndex, build_transition_graph
from engine.language import nodes
from engine.language.walk import get_tool_uses, iter_model_specs
from engine.runtime.agent.loop import MAX_CONTINUATIONS, MAX_REPAIR_ATTEMPTS
from engine.runtime.budget import DEFAULT_BUDGET, merge_budgets
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.permissions import DEFAULT_RULES
from engine.runtime.program import ATTACH_TOOL_REFERENCE, Program
from engine.runtime.tool import Tool

type _Callee = Tool | Program | McpToolReference

_UNBOUNDED = 10**18  # counts saturate at this value
_MAX_EXPLORED_TRANSITIONS = 100_000  # per graph; each later visit counts as its most expensive node


class WorstCase(Struct, frozen=True):
    """The result of `compute_worst_case`."""

    model_calls: int
    is_capped_by_budget: bool  # the control flow alone would allow more than `model_calls`
    capabilities: dict[nodes.Capability, nodes.PermissionRule]
    calls_python: bool  # the run can call Python functions, which no permission restricts
    sandbox: nodes.SandboxGrant | None = None


def compute_worst_case(root: Program) -> WorstCase:
    """Return the upper bounds for a run of `root`, which must have no `check` errors."""
    step_indexes = {program: StepIndex(program.machine) for program in root.list_reachable_programs()}
    callees = {program: dict(_iter_callees(program, step_index)) for program, step_index in step_indexes.items()}
    call_graph = {
        program: [callee for callee in callees[program].values() if isinstance(callee, Program)] for program in callees
    }
    postorder = list_postorder([root], call_graph)
    budget_limit = merge_budgets(DEFAULT_BUDGET, root.machine.budget).model_calls or 0
    call_count = _count_model_calls(postorder, step_indexes)
    rules = {**DEFAULT_RULES, **root.machine.permissions}
    return WorstCase(
        model_calls=min(call_count, budget_limit),
        is_capped_by_budget=call_count > budget_limit,
        capabilities={name: rule for name, rule in rules.items() if _uses_capability(name, root, callees, call_graph)},
        calls_python=any(_is_user_function(*entry) for program in postorder for entry in callees[program].items()),
        sandbox=root.machine.sandbox,
    )


def _iter_callees(program: Program, step_index: StepIndex) -> Iterator[tuple[str, _Callee]]:
    for step in step_index.iter_reachable_steps(program.machine.steps):
        references = [use.reference.value for use in get_tool_uses(step)]
        if isinstance(step, nodes.AskStep) and step.attach:
            references.append(ATTACH_TOOL_REFERENCE)
        yield from ((reference, program.callees[reference]) for reference in references)


def _uses_capability(
    capability: nodes.Capability,
    root: Program,
    callees: Mapping[Program, Mapping[str, _Callee]],
    call_graph: Mapping[Program, list[Program]],
) -> bool:
    denying_programs = {program for program in callees if program.machine.permissions.get(capability) in ("deny", ())}
    programs = list_postorder([root], call_graph, denying_programs)
    return any(_get_capability(callee) == capability for program in programs for callee in callees[program].values())


def _get_capability(callee: _Callee) -> nodes.Capability | None:
    if isinstance(callee, McpToolReference):
        return "mcp"
    return callee.metadata.capability if isinstance(callee, Tool) else None


def _is_user_function(reference: str, callee: _Callee) -> bool:
    return isinstance(callee, Tool) and not reference.startswith(("std/", "engine.stdlib_tools."))


def _count_model_calls(postorder: list[Program], step_indexes: Mapping[Program, StepIndex]) -> int:
    """Return the count for the last program, before its own budget. A call cycle with an `ask` is unbounded."""
    has_ask = any(isinstance(step, nodes.AskStep) for program in postorder for step in step_indexes[program].steps)
    counts = {program: _apply_budget(_UNBOUNDED if has_ask else 0, program.machine.budget) for program in postorder}
    # A callee inherits its caller's models, so one model that can pause applies to every `ask`.
    can_pause = any(_can_pause(spec) for program in postorder for spec, _ in iter_model_specs(program.machine))
    calls_per_ask = 1 + MAX_REPAIR_ATTEMPTS + (MAX_CONTINUATIONS if can_pause else 0)
    call_count = 0
    for program in postorder:
        call_count = _ModelCallCounter(program, step_indexes[program], counts, calls_per_ask).count_machine()
        counts[program] = _apply_budget(call_count, program.machine.budget)
    return call_count


def _can_pause(model: nodes.ModelSpec) -> bool:
    """Return whether `model` enables provider-side tools or compaction, either of which can pause a turn."""
    return not {"tools", "mcp_servers", "context_management", "compaction"}.isdisjoint(model.extra or ())


def _apply_budget(call_count: int, budget: nodes.Budget | None) -> int:
    return min(call_count, _UNBOUNDED if budget is None or budget.model_calls is None else budget.model_calls)


def _compute_max_path_cost(
    edges: Mapping[str, list[str]], costs: Mapping[str, int], starts: Iterable[str], max_visits: int
) -> int:
    """Return the cost of the most expensive path that begins at one of `starts` and has at most `max_visits` nodes."""
    path_costs = {name: costs[name] for name in starts}  # by the last node of a path of `visit_count` visits
    max_cost = max(path_costs.values())
    visit_count = 1
    transition_count = 0
    while path_costs and visit_count < max_visits and transition_count < _MAX_EXPLORED_TRANSITIONS:
        next_costs: dict[str, int] = {}
        for name, cost in path_costs.items():
            transition_count += len(edges[name])
            for target in edges[name]:
                next_costs[target] = max(next_costs.get(target, 0), cost + costs[target])
        path_costs = next_costs
        visit_count += 1
        max_cost = max([max_cost, *path_costs.values()])
    unexplored_visits = max_visits - visit_count if path_costs else 0
    return max_cost + unexplored_visits * max(costs.values())


class _ModelCallCounter:
    """Counts the model calls that the interpreter would make if it took the most expensive path at every branch."""

    def __init__(
        self, program: Program, step_index: StepIndex, counts_by_program: Mapping[Program, int], calls_per_ask: int
    ) -> None:
        self._program = program
        self._step_index = step_index
        self._counts_by_program = counts_by_program
        self._calls_per_ask = calls_per_ask  # excluding turns with tool calls
        self._counts_by_flow: dict[str, int] = {}

    def count_machine(self) -> int:
        machine = self._program.machine
        flow_graph = {
            name: [step.flow.value for step in run_steps]
            for name, run_steps in self._step_index.run_steps_by_flow.items()
        }
        for name in list_postorder(flow_graph, flow_graph):
            self._counts_by_flow[name] = self._count_body(machine.flows[name].value)
        return self._count_body(machine.steps)

    def _count_body(self, body: nodes.Body) -> int:
        return sum(map(self._count_step, body))

    def _count_step(self, step: nodes.Step) -> int:
        attempts = step.retry.attempts if step.retry else 1
        handler_count = self._count_body(step.on_error) if isinstance(step.on_error, tuple) else 0
        return _apply_budget(self._count_verb(step) * attempts, step.budget) + handler_count

    def _count_verb(self, step: nodes.Step) -> int:
        match step:
            case nodes.AskStep():
                return self._count_handoffs(step) if step.targets else self._count_agent(step)
            case nodes.CallStep():
                return self._count_callee(step.tool)
            case nodes.MatchStep():
                return max(map(self._count_body, step.bodies))
            case nodes.WhileStep():
                return compute_max_iterations(step, self._program.machine) * self._count_body(step.body)
            case nodes.ForEachStep():
                body_count = self._count_body(step.body)
                return body_count * self._max_item_counts.get(step.key, _UNBOUNDED) if body_count else 0
            case nodes.StatesStep():
                return self._count_states(step)
            case nodes.DoStep() | nodes.ParallelStep():
                return sum(map(self._count_body, step.bodies))
            case nodes.RunStep():
                return self._counts_by_flow[step.flow.value]
        return _UNBOUNDED if any(map(self._count_body, step.bodies)) else 0  # an unknown verb may repeat its bodies

    def _count_callee(self, use: nodes.ToolUse) -> int:
        callee = self._program.callees[use.reference.value]
        return self._counts_by_program[callee] if isinstance(callee, Program) else 0

    def _count_agent(self, step: nodes.AskStep) -> int:
        if any(map(self._count_callee, step.tools)):
            return _UNBOUNDED  # one turn can contain any number of tool calls
        return (step.max_turns if step.is_agent else 0) + self._calls_per_ask

    def _count_handoffs(self, first: nodes.AskStep) -> int:
        """Return the cost of the most expensive chain of hand-offs. In a session, it can start at any agent."""
        costs = {first.key: self._count_agent(first)} | {step.key: self._count_step(step) for step in first.targets}
        edges: dict[str, list[str]] = {key: [] for key in costs}
        for step in (first, *first.targets):
            if isinstance(step, nodes.AskStep):
                edges[step.key] = [target.key for target in map(first.find_target, step.handoffs) if target]
        return _compute_max_path_cost(edges, costs, costs, first.max_handoffs + 1)

    def _count_states(self, step: nodes.StatesStep) -> int:
        costs = {name: self._count_body(state.body) for name, state in step.states.items()}
        return _compute_max_path_cost(build_transition_graph(step), costs, [step.start], step.max_iterations)

    @cached_property
    def _max_item_counts(self) -> dict[str, int]:
        checker = TypeChecker(self._program, self._step_index, Findings())
        checker.check_machine()
        return {
            key: array_type.upper_bound
            for key, array_type in checker.for_each_types.items()
            if array_type.upper_bound is not None
        }
