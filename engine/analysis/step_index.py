"""An index of a machine's steps: their nesting, their visibility, and the call graph of flows."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from engine.analysis.scope import WILDCARD, Symbol, TypeScope
from engine.language import nodes
from engine.language.walk import get_child_bodies, iter_machine_steps, iter_steps

_LOOP_STEPS = (nodes.WhileStep, nodes.ForEachStep, nodes.StatesStep)
_ACCUMULATOR_HINT = "store its value in an accumulator, and read that as `loop.x`"


def iter_visible_steps(body: nodes.Body) -> Iterator[nodes.Step]:
    """Yield the steps of `body` at any depth, except those local to a nested loop."""
    for step in body:
        yield step
        for child_body in get_child_bodies(step):
            if not isinstance(step, _LOOP_STEPS) or child_body is step.on_error:
                yield from iter_visible_steps(child_body)


def build_transition_graph(step: nodes.StatesStep) -> dict[str, list[str]]:
    """Return the successors of each state, omitting transitions that follow an unconditional one."""
    edges: dict[str, list[str]] = {name: [] for name in step.states}
    for name, state in step.states.items():
        for transition in state.transitions:
            edges[name].append(transition.target.value)
            if transition.condition is None:
                break
    return edges


class StepIndex:
    """Answers structural queries about `machine`."""

    def __init__(self, machine: nodes.MachineDefinition) -> None:
        self.machine = machine
        self.steps = list(iter_machine_steps(machine))
        self.run_steps_by_flow = {
            name: [step for step in iter_steps(flow.value) if isinstance(step, nodes.RunStep)]
            for name, flow in machine.flows.items()
        }
        self._flows_by_step_class: dict[type[nodes.Step], set[str]] = {}

    @cached_property
    def steps_by_id(self) -> dict[str, nodes.Step]:
        """The steps that have an `id`."""
        return {step.id: step for step in self.steps if step.id}

    def iter_symbols(self) -> Iterator[Symbol]:
        """Yield every symbol that any step defines."""
        yield "variable", "error"
        yield "variable", "output"
        for step in self.steps:
            if step.id:
                yield "step", step.id
            if isinstance(step, nodes.InvalidStep):
                yield "variable", WILDCARD
                yield "finished_loop", WILDCARD
            if step.let:
                yield from (("variable", name) for name in step.let.entries)
            if isinstance(step, nodes.ForEachStep):
                yield from (("variable", name) for name in (step.name, step.index_name) if name)
            if isinstance(step, nodes.WhileStep | nodes.StatesStep) and step.accumulate:
                yield from (("finished_loop", name) for name in step.accumulate.entries)

    def list_flows_roots_first(self) -> list[str]:
        """Return the flows that no other flow runs, then the rest."""
        return sorted(self.machine.flows, key=lambda name: name in self._callers_by_flow)

    def can_reach(self, body: nodes.Body, step_class: type[nodes.Step]) -> bool:
        """Return whether `body` contains a step of `step_class`, directly or through flows."""
        flows = self.find_flows_reaching(step_class)
        return any(
            isinstance(step, step_class) or (isinstance(step, nodes.RunStep) and step.flow.value in flows)
            for step in iter_steps(body)
        )

    def iter_reachable_steps(self, body: nodes.Body) -> Iterator[nodes.Step]:
        """Yield the steps of `body`, and of each flow that it can run."""
        queue = [body]
        visited_flows: set[str] = set()
        for current_body in queue:
            for step in iter_steps(current_body):
                yield step
                if isinstance(step, nodes.RunStep):
                    queue.append(self._visit_flow(step.flow.value, visited_flows))

    def iter_unconditional_steps(self, body: nodes.Body, visited_flows: set[str]) -> Iterator[nodes.Step]:
        """Yield the steps that no condition, loop or handler encloses, entering the flows not in `visited_flows`."""
        queue = list(body)
        for step in queue:
            if step.condition or step.on_error:
                continue
            yield step
            if isinstance(step, nodes.DoStep | nodes.ParallelStep):
                queue += chain(*step.bodies)
            elif isinstance(step, nodes.RunStep):
                queue += self._visit_flow(step.flow.value, visited_flows)

    def _visit_flow(self, name: str, visited_flows: set[str]) -> nodes.Body:
        """Return the body of the flow `name` on the first visit, and otherwise an empty one."""
        if name in visited_flows or name not in self.machine.flows:
            return ()
        visited_flows.add(name)
        return self.machine.flows[name].value

    def find_flows_reaching(self, step_class: type[nodes.Step]) -> set[str]:
        """Return the flows that contain a step of `step_class`, directly or through other flows."""
        if step_class not in self._flows_by_step_class:
            queue = [
                name
                for name, flow in self.machine.flows.items()
                if any(isinstance(step, step_class) for step in iter_steps(flow.value))
            ]
            visited = set(queue)
            for name in queue:
                callers = self._callers_by_flow.get(name, set()) - visited
                queue += callers
                visited |= callers
            self._flows_by_step_class[step_class] = visited
        return self._flows_by_step_class[step_class]

    def explain_out_of_scope(self, step_id: str, scope: TypeScope) -> tuple[str, str]:
        """Return the reason that the existing step `step_id` is not visible in `scope`, and a hint."""
        target = self.steps_by_id[step_id]
        enclosing_steps = [level.step for level in scope.iter_chain() if level.step]
        enclosing_ids = {id(step) for step in enclosing_steps}
        if id(target) in enclosing_ids:
            return "has not finished here", "its `ensure` reads `output`, its `on_error` `error`, and its body `loop`"
        active_flows = {step.flow.value for step in enclosing_steps if isinstance(step, nodes.RunStep)}
        for ancestor in self._iter_ancestors(target):
            if isinstance(ancestor, str):
                if ancestor not in active_flows:
                    return f"is local to flow `{ancestor}`", "add an id to the `run` step, and read the flow's output"
            elif id(ancestor) not in enclosing_ids:
                if isinstance(ancestor, nodes.ForEachStep):
                    return "is local to a `for_each` loop", "add an id to the loop: its output lists each item's result"
                if isinstance(ancestor, _LOOP_STEPS):
                    return f"is local to a `{ancestor.verb}` loop", _ACCUMULATOR_HINT
            elif isinstance(ancestor, nodes.ParallelStep):
                if any(id(branch) in enclosing_ids for branch in self._list_sibling_branches(target, ancestor)):
                    return "is in a sibling branch, which runs concurrently", "read it after the `parallel` step"
            elif isinstance(ancestor, nodes.WhileStep):
                return "runs later in the loop's body", _ACCUMULATOR_HINT
        return f"runs later, on line {target.position.line}", "a step can read only the steps before it"

    def _list_sibling_branches(self, target: nodes.Step, parallel: nodes.ParallelStep) -> list[nodes.Step]:
        lineage_ids = {id(target), *map(id, self._iter_ancestors(target))}
        return [branch for branch in parallel.branches if id(branch) not in lineage_ids]

    def _iter_ancestors(self, step: nodes.Step) -> Iterator[nodes.Step | str]:
        """Yield the steps that enclose `step`, innermost first, then the name of its flow if it is in one."""
        ancestor = self._parents.get(id(step))
        while ancestor:
            yield ancestor
            ancestor = self._parents.get(id(ancestor))

    @cached_property
    def _parents(self) -> dict[int, nodes.Step | str]:
        flow_names = {id(step): name for name, flow in self.machine.flows.items() for step in flow.value}
        parent_steps = {id(child): step for step in self.steps for body in get_child_bodies(step) for child in body}
        return {**flow_names, **parent_steps}

    @cached_property
    def _callers_by_flow(self) -> dict[str, set[str]]:
        callers: dict[str, set[str]] = {}
        for name, run_steps in self.run_steps_by_flow.items():
            for step in run_steps:
                callers.setdefault(step.flow.value, set()).add(name)
        return callers
