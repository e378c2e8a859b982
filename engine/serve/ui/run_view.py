"""The view model of a stored run: its timeline and its path through the diagram, computed from one replay."""

from typing import Literal, Self

from msgspec import Struct

from engine.analysis.diagram.builder import Diagram, build_diagram
from engine.execution.stored_run import StoredRun
from engine.inspection.collector import StepDetail, collect_run_tree, collect_step_detail
from engine.inspection.diagram_path import trace_diagram_path
from engine.inspection.run_tree import EffectNode, StepNode, iter_effects, iter_steps
from engine.inspection.timeline import TimelineRow, build_timeline, format_effect_title
from engine.language import nodes
from engine.language.errors import UsageError
from engine.language.values import Json, to_text
from engine.runtime.model import Usage
from engine.serve.ui.detail_view import DetailCard, build_cards, summarize_effect

PAGE_SIZE = 200
_MAX_DIAGRAM_NODES = 300  # a larger diagram takes seconds to lay out, and is unreadable
_MAX_SUMMARY_LENGTH = 160
_FILE_WRITE_REFERENCES = frozenset(
    prefix + name for prefix in ("std/", "engine.stdlib_tools.files:") for name in ("write_file", "edit_file")
)

type RowFilter = Literal["all", "model", "tool", "failed"]
type NodeStatus = Literal["running", "paused", "failed", "handled", "interrupted", "cancelled", "queued", "done"]


class RowSummary(Struct, frozen=True):
    """A collapsed timeline row."""

    key: str
    depth: int
    title: str
    kind: str
    status: NodeStatus
    summary: str
    span: tuple[float, float] | None  # start and end, in seconds of execution time
    usage: Usage
    fork_address: str | None  # that of the row's step, if the run can be forked there


class TimelinePage(Struct, frozen=True):
    """The rows from `offset`, of the `total` that match the filters. `seconds` is the run's execution time."""

    rows: list[RowSummary]
    offset: int
    page_size: int
    total: int
    seconds: float


class PathHighlight(Struct, frozen=True):
    """The edges that a run followed, and the visit count and status of each node that it visited."""

    edge_indexes: list[int]
    visit_counts: dict[str, int]
    statuses: dict[str, NodeStatus]


class RunView:
    """What the page shows of `run`, whose tree is `root`, as of its last record."""

    def __init__(self, run: StoredRun, root: StepNode) -> None:
        self.run = run
        self.load_error: str | None = None  # why the machine snapshot cannot be loaded
        self.diagram: Diagram | None = None
        self.path: PathHighlight | None = None
        self._rows = build_timeline(root)
        self._unfinished_effects = {
            effect.address: effect for effect in iter_effects(root.children) if not effect.record.is_final
        }
        self._cancelled_addresses = {
            child.address for step in iter_steps(root.children) if step.is_cancelled for child in step.children
        }
        try:
            machine = run.snapshot_program.program.machine
        except UsageError as error:
            self.load_error = error.message
            return
        self.diagram = build_displayable_diagram(machine)
        if self.diagram:
            path = trace_diagram_path(self.diagram, machine, root, is_done=run.summary.status == "done")
            statuses = {node_id: self._get_step_status(step) for node_id, step in path.latest_visits.items()}
            self.path = PathHighlight(sorted(path.edge_indexes), path.visit_counts, statuses)

    @classmethod
    async def from_replay(cls, run: StoredRun) -> Self:
        """Replay `run` and return its view."""
        return cls(run, await collect_run_tree(run, outline=True))

    @property
    def incomplete_totals(self) -> dict[str, bool]:
        """For `tokens` and `cost`, whether the total omits a model call whose provider did not report it."""
        usages = self.run.history.list_call_usages()
        return {
            "tokens": any(usage.tokens is None for usage in usages),
            "cost": any(usage.cost is None for usage in usages),
        }

    def list_abandoned_calls(self) -> list[str]:
        """Return the tool names of the non-idempotent calls that had not returned when the run stopped."""
        if self.run.summary.status not in ("cancelled", "failed", "done"):  # otherwise they are pending requests
            return []
        effects = self._unfinished_effects.values()
        return sorted({format_effect_title(effect) for effect in effects if effect.record.kind == "action"})

    def is_file_write(self, address: str) -> bool:
        """Return whether the pending effect at `address` is for the standard tool `write_file` or `edit_file`."""
        effect = self._unfinished_effects.get(address)
        return effect is not None and effect.request.get("call") in _FILE_WRITE_REFERENCES

    def get_page(self, offset: int, row_filter: RowFilter, node_id: str | None) -> TimelinePage:
        """Return the page of matching rows that contains `offset`, or the last page if `offset` is past the end."""
        rows = self._rows
        if node_id:
            rows = [row for row in rows if (row.step or row.effects) and self._find_node_id(row) == node_id]
        if row_filter != "all":
            rows = [row for row in rows if self._matches_filter(row, row_filter)]
        offset = min(offset, max(0, len(rows) - 1)) // PAGE_SIZE * PAGE_SIZE
        summaries = list(map(self._summarize_row, rows[offset : offset + PAGE_SIZE]))
        return TimelinePage(summaries, offset, PAGE_SIZE, len(rows), self.run.history.seconds)

    async def load_cards(self, row_key: str) -> list[DetailCard]:
        """Replay the run up to the row `row_key` and return its redacted cards. An unknown row has none."""
        row = next((row for row in self._rows if row.key == row_key), None)
        return self.run.redact_value(build_cards(await self._load_detail(row))) if row else []

    async def load_effect(self, record_seq: int) -> EffectNode | None:
        """Replay the run up to the record `record_seq` and return its complete node, or None if no row has it."""
        for row in self._rows:
            for effect in row.effects:
                if effect.record.seq == record_seq:
                    return (await self._load_detail(row)).effects[effect.key]
        return None

    async def _load_detail(self, row: TimelineRow) -> StepDetail:
        is_single_effect = row.effects and not row.step
        return await collect_step_detail(self.run, row.step, row.effects, None if is_single_effect else row.iteration)

    def _matches_filter(self, row: TimelineRow, row_filter: RowFilter) -> bool:
        if row_filter == "failed":
            has_failed_effect = any(effect.error for effect in row.effects)
            return has_failed_effect or bool(row.step and (row.step.error or row.step.handled_error))
        kinds = ("tool", "action") if row_filter == "tool" else (row_filter,)
        return any(effect.record.kind in kinds for effect in row.effects)

    def _find_node_id(self, row: TimelineRow) -> str | None:
        return self.diagram.find_node_id(row.address) if self.diagram else None

    def _summarize_row(self, row: TimelineRow) -> RowSummary:
        effects = list(iter_effects(row.nodes))
        spans = [self.run.history.get_time_span(effect.record) for effect in effects]
        return RowSummary(
            key=row.key,
            depth=row.depth,
            title=self._get_title(row),
            kind=row.kind,
            status=self._get_row_status(row),
            summary=format_summary(self.run.redact_value(self._get_summary_value(row))),
            span=(min(start for start, _ in spans), max(end for _, end in spans)) if spans else None,
            usage=sum((effect.usage for effect in effects if effect.record.kind == "model"), Usage()),
            fork_address=row.address if row.step and not row.step.is_queued else None,
        )

    def _get_title(self, row: TimelineRow) -> str:
        """A step without an id takes the title of its node, unless that node is the step that called its machine."""
        if row.step and not row.step.step and self.diagram:
            node_id = self._find_node_id(row)
            if node_id and row.address.endswith(node_id):
                return str(self.run.redact_value(self.diagram.nodes[node_id].title))
        return row.title

    def _get_summary_value(self, row: TimelineRow) -> Json:
        step = row.step
        if step and step.is_queued:
            return None
        if step and step.handled_error and not step.error:
            return step.handled_error["message"]
        if step and step.error:
            return step.error["message"]
        if step and step.finished:  # the output of a container step would repeat that of its last child
            return step.output if step.verb in ("ask", "call", "wait") or row.effects or not step.children else None
        if row.effects:
            return summarize_effect(row.effects[-1])
        if row.iteration and not step:
            return f"changed {', '.join(row.iteration.changed_accumulators) or 'nothing'}"
        return None

    def _get_row_status(self, row: TimelineRow) -> NodeStatus:
        if row.step:
            return self._get_step_status(row.step)
        match row.effects[0].record.outcome if row.effects else "answered":
            case "answered":
                return "done"
            case "waiting" | "started" if row.effects[0].address in self._cancelled_addresses:
                return "cancelled"
            case "waiting" if not self.run.is_cancelled:
                return "paused"
            case "waiting" | "started":
                return self._get_unfinished_status()
        return "failed"

    def _get_step_status(self, step: StepNode) -> NodeStatus:
        if step.is_queued:
            return "queued"
        if step.finished:
            return "failed" if step.error else "handled" if step.handled_error else "done"
        if step.is_cancelled or self.run.is_cancelled:
            return "cancelled"
        is_waiting = any(
            effect.record.outcome == "waiting" and effect.address not in self._cancelled_addresses
            for effect in iter_effects(step.children)
        )
        return "paused" if is_waiting else self._get_unfinished_status()

    def _get_unfinished_status(self) -> NodeStatus:
        status = self.run.summary.status
        return status if status in ("running", "paused", "cancelled") else "interrupted"


def build_displayable_diagram(machine: nodes.MachineDefinition) -> Diagram | None:
    """Return the diagram of `machine`, or None if it has too many nodes for the page."""
    diagram = build_diagram(machine)
    return diagram if len(diagram.nodes) <= _MAX_DIAGRAM_NODES else None


def format_summary(value: Json) -> str:
    """Return the start of `value` as one line of text."""
    return " ".join(_format_inline(value)[:_MAX_SUMMARY_LENGTH].split())


def _format_inline(value: Json) -> str:
    if type(value) is not dict or not value:
        return to_text(value)
    if value.keys() in ({"text"}, {"result"}):
        return to_text(*value.values())
    return " · ".join(f"{name}: {to_text(item)}" for name, item in value.items() if item is not None)
