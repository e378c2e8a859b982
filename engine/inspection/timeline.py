"""A run's tree flattened into rows: steps, the iterations of loops, and an agent's model and tool calls."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct

from engine.inspection.run_tree import EffectNode, Iteration, StepNode, TreeNode
from engine.runtime.model_attempts import ModelAttempt

_STANDARD_TOOL_PREFIX = "engine.stdlib_tools."
_PRIMARY_KINDS = ("model", "tool", "action", "question")

_INDEX_LABELS = frozendict(for_each="item", ask="agent")


class TimelineRow(Struct, frozen=True):
    """A step, a single effect, or the heading of an attempt or iteration."""

    key: str  # unique in the run, and stable as the run progresses
    depth: int
    title: str
    address: str
    step: StepNode | None = None
    effects: Sequence[EffectNode] = ()  # those shown when the row is expanded
    iteration: Iteration | None = None  # the one that the row heads or belongs to
    nodes: Sequence[TreeNode] = ()  # all that the row spans

    @property
    def kind(self) -> str:
        if self.step:
            return self.step.verb
        if not self.effects:
            return "iteration"
        kind = self.effects[0].record.kind
        return "tool" if kind == "action" else kind


def build_timeline(root: StepNode) -> list[TimelineRow]:
    """Return the rows for the descendants of `root`, in execution order."""
    return list(_iter_rows(_select_visible(root, root.children), 0, None))


def format_effect_title(effect: EffectNode) -> str:
    """Return the name of the effect's tool or model, or else its record kind."""
    subject = effect.tool_name or effect.model_label
    return f"approve {subject}" if effect.record.kind == "approval" else subject or effect.record.kind


def format_attempt(attempt: ModelAttempt) -> str:
    """Return the model and server of `attempt`, the features that it omitted, and its error."""
    omissions = f", without {', '.join(attempt.omitted_features)}" if attempt.omitted_features else ""
    failure = f"; failed: {attempt.error}" if attempt.error else ""
    return f"{attempt.model} at {attempt.url}{omissions}{failure}"


def _iter_rows(nodes: Sequence[TreeNode], depth: int, iteration: Iteration | None) -> Iterator[TimelineRow]:
    for node in nodes:
        if isinstance(node, StepNode):
            yield from _iter_step_rows(node, depth, iteration)
        else:
            title = format_effect_title(node)
            yield TimelineRow(f"effect {node.key}", depth, title, node.address, None, [node], iteration, [node])


def _iter_step_rows(step: StepNode, depth: int, iteration: Iteration | None) -> Iterator[TimelineRow]:
    children = _select_visible(step, step.children)
    effects = [child for child in children if isinstance(child, EffectNode)]
    # A step with at most one primary effect shows its effects in its own row.
    merged_effects = effects if sum(effect.record.kind in _PRIMARY_KINDS for effect in effects) <= 1 else []
    title = step.step or step.verb
    yield TimelineRow(f"step {step.address}", depth, title, step.address, step, merged_effects, iteration, [step])
    if len(children) > len(merged_effects):
        yield from _iter_child_rows(step, depth + 1, iteration, skip_effects=bool(merged_effects))


def _iter_child_rows(
    step: StepNode, depth: int, outer_iteration: Iteration | None, skip_effects: bool
) -> Iterator[TimelineRow]:
    """Yield the rows of the children of `step`, under a heading for each attempt and iteration."""
    iterations_by_child_count = {iteration.child_count: iteration for iteration in reversed(step.iterations)}
    child_count = 0
    for (attempt_number, index), group in groupby(step.children, step.locate_child):
        children = list(group)
        child_count += len(children)
        visible = _select_visible(step, children)
        if skip_effects:
            visible = [child for child in visible if isinstance(child, StepNode)]
        if not visible or (attempt_number is None and index is None):
            yield from _iter_rows(visible, depth, outer_iteration)
            continue
        iteration = None if index is None else iterations_by_child_count.get(child_count)
        title = _format_heading(step, attempt_number, index, iteration)
        yield TimelineRow(f"iteration {children[0].address}", depth, title, step.address, None, (), iteration, children)
        yield from _iter_rows(visible, depth + 1, iteration if step.verb in ("while", "states") else outer_iteration)


def _format_heading(step: StepNode, attempt_number: int | None, index: int | None, iteration: Iteration | None) -> str:
    labels = []
    if attempt_number is not None:
        labels.append(f"attempt {attempt_number}")
    if index is not None:
        labels.append(f"{_INDEX_LABELS.get(step.verb, 'iteration')} {index + 1}")
    heading = ", ".join(labels)
    return f"{heading}: {iteration.state}" if iteration and iteration.state else heading


def _select_visible(parent: StepNode, children: Sequence[TreeNode]) -> list[TreeNode]:
    """Omit auxiliary effects that succeeded, and inline the step of a standard tool, which would repeat its caller."""
    visible: list[TreeNode] = []
    for child in children:
        if isinstance(child, EffectNode):
            if child.record.kind in (*_PRIMARY_KINDS, "approval") or not child.is_answered:
                visible.append(child)
        elif parent.verb in ("call", "ask") and _is_standard_tool_step(child):
            visible += _select_visible(child, child.children)
        else:
            visible.append(child)
    return visible


def _is_standard_tool_step(step: StepNode) -> bool:
    return any(
        isinstance(child, EffectNode) and child.request.get("call", "").startswith(_STANDARD_TOOL_PREFIX)
        for child in step.children
    )
