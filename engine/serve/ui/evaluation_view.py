"""The view models of a stored evaluation: its variants, and the rows that differ between two."""

from typing import Literal

from msgspec import Struct

from engine.evaluation.comparison import pair_rows
from engine.evaluation.report import Report, ScoredRow, ScoredRun, VariantResult, VariantSummary
from engine.evaluation.statistics import compute_row_difference
from engine.language.values import Json
from engine.runtime.model import Usage
from engine.serve.ui.run_view import format_summary

CHANGES_PAGE_SIZE = 50

type Direction = Literal["all", "better", "worse"]


class RunSummary(Struct, frozen=True):
    """One repeat of a row, with the `value` of one score."""

    run_id: str | None
    value: float
    output: str
    explanation: str


class ChangedRow(Struct, frozen=True):
    """A row whose score changed by `difference` from `reference_runs` to `variant_runs`."""

    line: int
    inputs: str
    difference: float
    reference_runs: list[RunSummary]
    variant_runs: list[RunSummary]


class ChangesPage(Struct, frozen=True):
    """One page of changed rows. The counts cover all rows that both variants have."""

    shared_count: int
    edited_count: int  # of the rows with equal inputs whose other columns differ
    better_count: int
    worse_count: int
    rows: list[ChangedRow]
    next_offset: int | None


def describe_report[T: VariantSummary](report: Report[T]) -> dict[str, Json]:
    """Return `report` without its rows. A variant's `index` identifies it, because labels need not be unique."""
    return {
        "id": report.id,
        "machine": report.machine,
        "file": report.file,
        "finished": report.finished,
        "variants": [_describe_variant(variant, index) for index, variant in enumerate(report.variants)],
        "comparisons": report.comparisons,
        "gates": report.gates,
        "notes": report.notes,
    }


def build_changes_page(
    reference: VariantResult, variant: VariantResult, score_name: str, direction: Direction, offset: int
) -> ChangesPage:
    """Return the rows whose `score_name` differs: regressions first, and in each direction the largest change first."""
    pairs = pair_rows(reference, variant)
    differences = [compute_row_difference(old.get_values(score_name), new.get_values(score_name)) for old, new in pairs]
    changes = sorted(zip(differences, pairs, strict=True), key=lambda change: -abs(change[0]))
    better = [change for change in changes if change[0] > 0]
    worse = [change for change in changes if change[0] < 0]
    selected = {"all": worse + better, "better": better, "worse": worse}[direction]
    end_index = offset + CHANGES_PAGE_SIZE
    rows = [
        ChangedRow(
            new.line,
            format_summary(new.inputs),
            difference,
            _summarize_runs(old, score_name),
            _summarize_runs(new, score_name),
        )
        for difference, (old, new) in selected[offset:end_index]
    ]
    edited_count = sum(old.digest != new.digest for old, new in pairs)
    next_offset = end_index if end_index < len(selected) else None
    return ChangesPage(len(pairs), edited_count, len(better), len(worse), rows, next_offset)


def _describe_variant(variant: VariantSummary, index: int) -> Json:
    return {
        "index": index,
        "eval": variant.eval_name,
        "label": variant.label,
        "row_count": variant.row_count,
        "repeat_count": variant.repeat_count,
        "error_count": variant.error_count,
        "scores": [{"name": name, "summary": summary} for name, summary in variant.scores.items()],
        "usage": _describe_usage(variant.usage),
        "judge_usage": _describe_usage(variant.judge_usage),
        "latency": variant.latency,
    }


def _describe_usage(usage: Usage) -> Json:
    """Include what the cache saved, so that variants are comparable. An unknown amount is None, not 0."""
    is_priced = not usage.model_calls or usage.cost is not None
    tokens = usage.get_amount("tokens", with_cache_hits=True)
    return {
        "model_calls": usage.model_calls,
        "cost": usage.get_amount("cost", with_cache_hits=True) if is_priced else None,
        "tokens": tokens if tokens or not usage.model_calls else None,
    }


def _summarize_runs(row: ScoredRow, score_name: str) -> list[RunSummary]:
    return [
        RunSummary(
            run.run_id,
            run.scores[score_name].value,
            format_summary(run.output),
            format_summary(_explain_score(run, score_name)),
        )
        for run in row.runs
    ]


def _explain_score(run: ScoredRun, score_name: str) -> str | None:
    score = run.scores[score_name]
    if message := run.error or score.error or score.reason:
        return message
    return None if score.value or score.expected is None else f"expected {format_summary(score.expected)}"
