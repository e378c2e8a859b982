"""The progress and the report of `engine eval`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from statistics import fmean
from typing import TextIO

lazy from rich.cells import cell_len

from engine.batch.executor import Batch
from engine.batch.row_store import RowResult
from engine.cli.terminal.formatting import format_cost, format_duration
from engine.cli.terminal.output import escape_control_characters, format_count, print_message
from engine.cli.terminal.progress_bar import BatchProgressBar
from engine.evaluation.report import Comparison, Report, Score, ScoredRow, ScoredRun, ScoreSummary, VariantResult
from engine.evaluation.statistics import Estimate
from engine.language.values import format_preview
from engine.runtime.events import Event
from engine.runtime.model import Usage

_MAX_WORST_ROWS = 5
_MAX_CONFUSIONS = 5
_MAX_DETAILED_VARIANTS = 4  # with more, only the first and the best have their rows listed
_MAX_REASON_LENGTH = 160


class EvaluationProgress(ExitStack):
    """An `EvaluationListener` that shows a progress bar for the current batch, unless `quiet` is set."""

    def __init__(self, quiet: bool) -> None:
        super().__init__()
        self._quiet = quiet
        self._bar: BatchProgressBar | None = None

    def start_batch(self, batch: Batch, title: str) -> None:
        self.close()
        self._bar = BatchProgressBar(batch, self._quiet, title, self._bar)
        self.enter_context(self._bar.show_bar())

    def handle_row_result(self, result: RowResult) -> None:
        if self._bar:
            self._bar.handle_row_result(result)

    def handle_event(self, run_id: str, event: Event) -> None:
        """Print `event` if it is a warning."""
        if self._bar:
            self._bar.handle_event(run_id, event)


def print_report(report: Report[VariantResult]) -> None:
    """Print each eval's table, comparisons, confusions and worst rows, and then the gates, to standard output."""
    for name, group in groupby(report.variants, lambda variant: variant.eval_name):
        variants = list(group)
        first = variants[0]
        repeats = f", {first.repeat_count} repeats each" if first.repeat_count > 1 else ""
        _print_line(f"{name}: {format_count(first.row_count, 'row')}{repeats}; means with 95% intervals", "bold")
        _print_table([_build_table_row(variant, variants) for variant in variants])
        if comparisons := [comparison for comparison in report.comparisons if comparison.eval_name == name]:
            _print_line()
        for comparison in comparisons:
            _print_comparison(comparison)
        best = max(variants, key=lambda variant: next(iter(variant.scores.values())).mean)
        for variant in variants:
            if len(variants) <= _MAX_DETAILED_VARIANTS or variant is first or variant is best:
                _print_details(variant)
        _print_line()
    _print_line(_format_spending(report), "dim")
    print_gates(report, sys.stdout)


def print_gates(report: Report[VariantResult], stream: TextIO) -> None:
    """Print the notes and the outcome of each gate."""
    for note in report.notes:
        print_message(f"note: {note}", "yellow", stream)
    for gate in report.gates:
        status, style = ("ok  ", "green") if gate.passed else ("FAIL", "red")
        print_message(f"{status} {gate.variant}: {gate.message}", style, stream)


def _print_line(text: str = "", style: str | None = None) -> None:
    print_message(text, style, sys.stdout)


def _build_table_row(variant: VariantResult, variants: Sequence[VariantResult]) -> dict[str, str]:
    cells = {"variant": variant.label} if variant.settings else {}
    for name, summary in variant.scores.items():
        cells[f"{name} "] = format_estimate(summary)  # the space keeps a score's name distinct from other titles
        if all(other.scores[name].pass_k for other in variants) and summary.pass_k:
            cells[f"{name} pass^{variant.repeat_count}"] = format_estimate(summary.pass_k)
    cells["errors"] = f"{variant.error_count:,}"
    if any(summary.error_count for other in variants for summary in other.scores.values()):
        cells["score errors"] = f"{sum(summary.error_count for summary in variant.scores.values()):,}"
    if any(other.usage.model_calls for other in variants):
        cells["cost"] = _format_full_cost(variant.usage)
    if any(other.judge_usage.model_calls for other in variants):
        cells["judge cost"] = _format_full_cost(variant.judge_usage)
    latency = variant.latency
    cells["median"] = format_duration(latency.median) if latency else "-"
    cells["p95"] = format_duration(latency.p95) if latency else "-"
    return cells


def _print_table(rows: list[dict[str, str]]) -> None:
    lines = [[_format_inline(cell) for cell in cells] for cells in (rows[0], *(row.values() for row in rows))]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for index, cells in enumerate(lines):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        _print_line(f"  {'  '.join(padded)}".rstrip(), None if index else "dim")


def format_estimate(estimate: Estimate | ScoreSummary, sign: str = "") -> str:
    """Return the mean and its interval. `sign` is the sign option of a format specification."""
    interval = "" if estimate.low is None else f" [{estimate.low:{sign}.3f}, {estimate.high:{sign}.3f}]"
    return f"{estimate.mean:{sign}.3f}{interval}"


def _format_full_cost(usage: Usage) -> str:
    """Include what the cache saved, so that variants are comparable. An unpriced model's cost is its token count."""
    if cost := usage.get_amount("cost", with_cache_hits=True):
        return format_cost(cost)
    if usage.tokens is None:
        return "unknown" if usage.model_calls else "-"
    return format_count(round(usage.get_amount("tokens", with_cache_hits=True)), "token")


def _format_spending(report: Report[VariantResult]) -> str:
    usage = sum((variant.usage + variant.judge_usage for variant in report.variants), Usage())
    parts = [report.id, f"{format_count(usage.model_calls, 'model call')}, {usage.cache_hits:,} from the cache"]
    if usage.cost is not None:
        parts.append(f"{format_cost(usage.cost)} spent")
    return " · ".join(parts)


def _print_comparison(comparison: Comparison) -> None:
    verdict, style = "within noise", None
    if comparison.is_significant:
        verdict, style = ("higher", "green") if comparison.difference.mean > 0 else ("lower", "red")
    counts = f"{format_count(comparison.better_count, 'row')} up, {comparison.worse_count:,} down"
    _print_line(
        f"  {comparison.score}: {comparison.variant} vs {comparison.reference}: "
        f"{format_estimate(comparison.difference, '+')}, {verdict} (p={comparison.p_value:.2g}; {counts})",
        style,
    )


def _print_details(variant: VariantResult) -> None:
    suffix = f" of {variant.label}" if variant.settings else ""
    for name, summary in variant.scores.items():
        if summary.confusions:
            _print_line(f"\n  commonest confusions in `{name}`{suffix} (expected -> actual)", "dim")
        for confusion in summary.confusions[:_MAX_CONFUSIONS]:
            _print_line(
                f"  {confusion.count:5,}  {format_preview(confusion.expected)} -> {format_preview(confusion.actual)}"
            )
    targets = {name: _find_target(variant, name) for name in variant.scores}
    if worst_rows := _select_worst_rows(variant, targets):
        _print_line(f"\n  worst rows{suffix} (`engine show RUN` opens one)", "dim")
    for row, run in worst_rows:
        _print_line(f"    line {row.line}: {format_preview(row.inputs, 100)}")
        for detail in _describe_run(run, targets):
            _print_line(f"      {_format_inline(detail)}")
        if run.run_id:
            _print_line(f"      {run.run_id}", "dim")


def _find_target(variant: VariantResult, name: str) -> float:
    """Return the value below which a score is a shortfall: the highest one seen, or 1 if that is higher."""
    return max(1, *(max(row.get_values(name)) for row in variant.rows))


def _select_worst_rows(variant: VariantResult, targets: dict[str, float]) -> list[tuple[ScoredRow, ScoredRun]]:
    def compute_shortfall(run: ScoredRun) -> float:
        return sum(1 - run.scores[name].value / target for name, target in targets.items())

    ranked = sorted(variant.rows, key=lambda row: fmean(map(compute_shortfall, row.runs)), reverse=True)
    worst_runs = [(row, max(row.runs, key=compute_shortfall)) for row in ranked[:_MAX_WORST_ROWS]]
    return [(row, run) for row, run in worst_runs if compute_shortfall(run) > 0]


def _describe_run(run: ScoredRun, targets: dict[str, float]) -> Iterator[str]:
    if run.error:
        yield run.error[: 2 * _MAX_REASON_LENGTH]
        return
    for name, score in run.scores.items():
        if score.value < targets[name]:
            yield f"{name} = {score.value:.3g}{_explain_score(score)}"


def _explain_score(score: Score) -> str:
    if score.error:
        return f": cannot be scored: {score.error[: 2 * _MAX_REASON_LENGTH]}"
    if score.reason:
        return f": {score.reason[:_MAX_REASON_LENGTH]}"
    if score.expected is None and score.actual is None:
        return ""
    return f": expected {format_preview(score.expected)}, got {format_preview(score.actual)}"


def _format_inline(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))
