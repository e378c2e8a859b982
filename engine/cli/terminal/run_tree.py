"""Printing a stored run as an indented tree."""

import sys

from msgspec.structs import replace

from engine.cli.terminal.formatting import format_duration, format_duration_and_usage, format_timestamp, format_usage
from engine.cli.terminal.output import apply_style, escape_control_characters, escape_invisible_characters
from engine.execution.stored_run import RecordedRun
from engine.inspection.run_tree import EffectNode, StepNode, TreeNode, iter_effects
from engine.inspection.timeline import format_attempt
from engine.language.sources import shorten_path
from engine.language.text import ELLIPSIS, truncate
from engine.language.values import Json, to_json, to_text
from engine.ledger.records import LedgerRecord

# Limits on one text, without --full.
_MAX_LINE_COUNT = 8
_MAX_LINE_LENGTH = 200

_PENDING_LABELS = frozendict(
    started="started, and not known to have finished; it may still take effect", waiting="waiting for a person"
)
_INVALIDATION_LABELS = frozendict(
    retried="to be tried again",
    approved="approved to run again",
    edited="discarded after an edit",
    retracted="to be answered again",
)


def print_run_tree(run: RecordedRun, root: StepNode, full: bool) -> None:
    """Print a header, the tree under `root`, the result and the remaining records. `full` disables truncation."""
    printer = _TreePrinter(full)
    printer.print_header(run)
    printer.print_value(0, "input", run.inputs)
    printer.print_children(0, root)
    end_record = run.history.end_record
    if end_record and end_record.error:
        printer.print_value(0, f"{end_record.error['kind']} error", end_record.error["message"], "red")
    elif end_record and end_record.status == "done":
        printer.print_value(0, "output", end_record.output, "green")
    printer.print_other_records(_list_other_records(run, root))


def truncate_model_request(effect: EffectNode) -> EffectNode:
    """Keep only what the tree shows without --full, because every prompt of a loop may contain its whole history."""
    if not effect.model_request:
        return effect
    truncated = {
        "system": None,
        "messages": [replace(message, text=_truncate_lines(message.text)) for message in effect.new_messages],
    }
    system_prompt = effect.system_prompt and _truncate_lines(effect.system_prompt)
    return replace(effect, request=effect.request | truncated, model_request=None, system_prompt=system_prompt)


class _TreePrinter:
    def __init__(self, full: bool) -> None:
        self._full = full
        self._last_system_prompts: dict[str | None, str] = {}  # by step id

    def print_header(self, run: RecordedRun) -> None:
        call_usages = run.history.list_call_usages()
        usage_labels = format_usage(run.history.usage, call_usages) if call_usages else []
        labels = [run.summary.machine, run.summary.status, format_duration(run.history.seconds), *usage_labels]
        self._print_line(0, " · ".join(labels), "bold")
        start_time = format_timestamp(run.summary.started)
        self._print_line(0, f"run {run.run_id} of {shorten_path(run.config.file)}, started {start_time}", "dim")

    def print_value(self, depth: int, label: str, value: Json, style: str | None = None) -> None:
        text = to_text(value)
        lines = escape_control_characters(text.strip() if self._full else _truncate_lines(text)).split("\n")
        if len(lines) == 1:
            self._print_line(depth, f"{label}: {lines[0]}" if lines[0] else label, style)
        else:
            self._print_line(depth, f"{label}:", style)
            for line in lines:
                self._print_line(depth, f"│ {line}", style)

    def print_children(self, depth: int, step: StepNode) -> None:
        previous_heading = ""
        for child in step.children:
            heading = _format_heading(*step.locate_child(child))
            if heading != previous_heading:
                self._print_line(depth, heading, "dim")
                previous_heading = heading
            child_depth = depth + 1 if heading else depth
            if isinstance(child, StepNode):
                self._print_step(child_depth, child)
            else:
                self._print_effect(child_depth, child, step.is_cancelled)

    def print_other_records(self, records: list[LedgerRecord]) -> None:
        if records:
            self._print_line(0, "\nalso in the ledger", "bold")
        for record in records:
            label = f"{format_timestamp(record.timestamp)} {_describe_record(record)}"
            self.print_value(1, label, None if record.outcome == "noted" else record.decode_json())

    def _print_line(self, depth: int, text: str, style: str | None = None, note: str = "") -> None:
        suffix = apply_style(f"  {note}", "dim", sys.stdout) if note else ""
        print("  " * depth + apply_style(escape_invisible_characters(text), style, sys.stdout) + suffix)

    def _print_step(self, depth: int, step: StepNode) -> None:
        self._print_line(depth, step.step or step.verb, "bold", note=step.verb if step.step else "")
        if step.is_queued:
            self._print_line(depth + 1, "queued", "dim")
            return
        self.print_children(depth + 1, step)
        if step.is_cancelled:
            self._print_line(depth + 1, "cancelled", "dim")
        if error := step.handled_error:
            self.print_value(depth + 1, f"handled {error['kind']} error", error["message"], "yellow")
        if step.error and not (step.children and _has_failed(step.children[-1])):
            self.print_value(depth + 1, f"✗ {step.error['kind']} error", step.error["message"], "red")
        elif step.finished and not step.children and step.output is not None:
            self.print_value(depth + 1, "gives", step.output)

    def _print_effect(self, depth: int, effect: EffectNode, is_cancelled: bool) -> None:
        record = effect.record
        stats = format_duration_and_usage(record.seconds, effect.usage)
        match record.kind:
            case "model":
                self._print_line(depth, effect.model_label or "model", "cyan", stats)
                self._print_model_call(depth + 1, effect)
            case "tool" | "action":
                self._print_line(depth, f"→ {effect.tool_name}", "cyan", stats)
                self.print_value(depth + 1, "with", effect.arguments)
            case "question":
                self.print_value(depth, "asks", effect.question, "cyan")
            case "approval" if effect.is_answered:
                decision_time = format_timestamp(record.timestamp)
                self._print_line(
                    depth, f"{effect.tool_name} {record.describe_decision()} at {decision_time}", "magenta"
                )
                return
            case "signal" | "deadline":
                self._print_wait(depth, effect)
                return
            case _ if effect.is_answered:
                return
            case _:
                self.print_value(depth, record.kind, effect.tool_name or effect.request, "cyan")
        if is_cancelled and record.outcome == "waiting":
            return
        if not record.is_final:
            self._print_line(depth + 1, _PENDING_LABELS[record.outcome], "magenta")
        elif error := effect.error:
            self.print_value(depth + 1, f"✗ {error.kind} error", error.message, "red")
        elif record.kind != "model":
            self.print_value(depth + 1, "gives", record.decode_json(), "yellow")

    def _print_wait(self, depth: int, effect: EffectNode) -> None:
        record = effect.record
        subject = f"signal {effect.request['signal']}" if record.kind == "signal" and effect.request else record.kind
        if error := effect.error:
            self.print_value(depth, f"✗ {error.kind} error", error.message, "red")
        elif not record.is_final:
            self._print_line(depth, f"{subject} awaited since {format_timestamp(record.timestamp)}", "magenta")
        elif record.has_signal:
            signal = record.decode_signal()
            self._print_line(depth, f"{subject} received at {format_timestamp(signal.received_at)}", "magenta")
            self.print_value(depth + 1, "gives", signal.payload, "yellow")
        elif record.kind == "deadline":
            self._print_line(depth, f"waited until {format_timestamp(record.timestamp)}", "magenta")

    def _print_model_call(self, depth: int, effect: EffectNode) -> None:
        system_prompt = effect.system_prompt
        if system_prompt and self._last_system_prompts.get(effect.step) != system_prompt:
            self._last_system_prompts[effect.step] = system_prompt
            self.print_value(depth, "system", system_prompt, "dim")
        for message in effect.new_messages:
            if message.role == "user":
                self.print_value(depth, "prompt", message.text)
                for attachment in message.attachments:
                    self.print_value(depth, "attached", attachment.name)
            elif message.failed:  # a successful tool result has been printed under its call
                self.print_value(depth, "told", message.text, "yellow")
        if len(effect.attempts) > 1:
            for number, attempt in enumerate(effect.attempts, 1):
                self.print_value(depth, f"request {number}", format_attempt(attempt), "dim")
        if not effect.is_answered:
            return
        response = effect.record.decode_message()
        if response.reasoning:
            self.print_value(depth, "reasoning", response.reasoning, "dim")
        if response.text:
            self.print_value(depth, "answer", response.text, "green")
        for tool_call in response.tool_calls:
            arguments = tool_call.malformed or to_json(tool_call.arguments)
            self.print_value(depth, "calls", f"{tool_call.name} {arguments}", "green")


def _format_heading(attempt_number: int | None, index: int | None) -> str:
    labels = []
    if attempt_number is not None:
        labels.append(f"attempt {attempt_number}")
    if index is not None:
        labels.append(f"[{index}]")
    return " ".join(labels)


def _has_failed(node: TreeNode) -> bool:
    return bool(node.error) if isinstance(node, StepNode) else node.record.outcome == "failed"


def _truncate_lines(text: str) -> str:
    lines = text.strip().replace("\r\n", "\n").split("\n")
    if len(lines) > _MAX_LINE_COUNT + 1:
        marker = f"{ELLIPSIS} {len(lines) - _MAX_LINE_COUNT:,} lines (--full shows them)"
        lines[_MAX_LINE_COUNT // 2 : -_MAX_LINE_COUNT // 2] = [marker]
    return "\n".join(truncate(line, _MAX_LINE_LENGTH) for line in lines)


def _list_other_records(run: RecordedRun, root: StepNode) -> list[LedgerRecord]:
    """Return the lifecycle records and the final effect records that the tree does not show."""
    shown_seqs = {effect.record.seq for effect in iter_effects(root.children)}
    return [
        record
        for record in run.history.records[2:-1]  # the header and the result cover the first two records and the last
        if record.seq not in shown_seqs
        and (
            record.outcome == "noted"
            or (record.is_final and record.kind not in ("permission", "timer", "fork", "clock"))
        )
    ]


def _describe_record(record: LedgerRecord) -> str:
    match record.kind:
        case "setup":
            return "resumed"
        case "abort":
            return f"{record.address} cancelled"
        case "reuse":
            return f"{record.address} reused an earlier attempt's result"
        case "end":
            return record.decode_end().status
        case "void":
            invalidation = record.decode_invalidation()
            first_address, *other_addresses = invalidation.addresses
            suffix = f" and {len(other_addresses):,} more" if other_addresses else ""
            return f"{first_address}{suffix} {_INVALIDATION_LABELS[invalidation.reason]}"
    return f"{record.address} {record.outcome}"
