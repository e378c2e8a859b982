"""Comparing variants with each other and with a baseline, and the gates that decide the exit code."""

from collections.abc import Iterator, Mapping, Sequence

from engine.evaluation import statistics
from engine.evaluation.dataset import EvalRow
from engine.evaluation.report import Comparison, Gate, Report, ScoredRow, VariantResult
from engine.language.diagnostics import format_names
from engine.language.errors import UsageError
from engine.language.values import Json, to_json

BASELINE_LABEL = "baseline"
COMPLETION_GATE = "completed"
_TOLERANCE = 1e-9  # for rounding in a mean

type VariantPair = tuple[VariantResult, VariantResult]  # the reference, and the variant that is compared with it


def pair_rows(reference: VariantResult, variant: VariantResult) -> list[tuple[ScoredRow, ScoredRow]]:
    """Return the rows that both variants have, as pairs of the reference's and the variant's."""
    reference_rows = {row.key: row for row in reference.rows}
    return [(reference_rows[row.key], row) for row in variant.rows if row.key in reference_rows]


def compare_pairs(pairs: Sequence[VariantPair], reference_label: str | None = None) -> list[Comparison]:
    """Compare every score that a pair shares. The p-values are corrected as one family."""
    tests = []
    for reference, variant in pairs:
        rows = pair_rows(reference, variant)
        for name in (name for name in variant.scores if rows and name in reference.scores):
            before = [old.get_values(name) for old, _ in rows]
            after = [new.get_values(name) for _, new in rows]
            tests.append((reference, variant, name, len(rows), statistics.compare_paired(before, after)))
    p_values = statistics.adjust_p_values([difference.p_value for *_, difference in tests])
    return [
        Comparison(
            variant.eval_name,
            variant.label,
            reference_label or reference.label,
            name,
            row_count,
            difference.estimate,
            difference.better_count,
            difference.worse_count,
            p_value,
            p_value < statistics.SIGNIFICANCE_LEVEL,
        )
        for (reference, variant, name, row_count, difference), p_value in zip(tests, p_values, strict=True)
    ]


def compare_variants(variants: Sequence[VariantResult]) -> list[Comparison]:
    """Compare each variant with the first one of its eval."""
    first_variants = {variant.eval_name: variant for variant in reversed(variants)}
    pairs = [(first_variants[variant.eval_name], variant) for variant in variants]
    return compare_pairs([(first, variant) for first, variant in pairs if first is not variant])


def check_completion(variants: Sequence[VariantResult]) -> Iterator[Gate]:
    """Yield a failed gate for each variant that is unfinished, or that measured nothing because every run failed."""
    for variant in variants:
        run_count = variant.row_count * variant.repeat_count
        if variant.unfinished_count:
            message = f"{variant.unfinished_count:,} runs are unfinished, and score 0 for now"
            yield Gate(variant.eval_name, variant.label, COMPLETION_GATE, False, message)
        elif variant.error_count == run_count:
            yield Gate(variant.eval_name, variant.label, COMPLETION_GATE, False, f"all {run_count:,} runs failed")


def check_minimums(variants: Sequence[VariantResult], minimums: Mapping[str, float]) -> Iterator[Gate]:
    """Yield a gate for each variant's score that has a minimum."""
    for variant in variants:
        for name, minimum in minimums.items():
            if summary := variant.scores.get(name):
                passed = summary.mean >= minimum - _TOLERANCE
                message = f"`{name}` is {summary.mean:.4g}, {'at least' if passed else 'below'} the minimum {minimum:g}"
                yield Gate(variant.eval_name, variant.label, f"{name} >= {minimum:g}", passed, message)


class Baseline:
    """An earlier report, which variants are compared with row by row."""

    def __init__(self, report: Report[VariantResult], file_name: str) -> None:
        self._report = report
        self._file_name = file_name

    def validate_variant(
        self, eval_name: str, settings: Mapping[str, Json], rows: Sequence[EvalRow], score_names: Sequence[str]
    ) -> None:
        """Raise `UsageError` if a planned variant has nothing to be compared with, so that its gate could not fail."""
        reference = self._find_variant(eval_name, settings)
        if {row.key for row in reference.rows}.isdisjoint(row.key for row in rows):
            raise UsageError(
                f"the baseline {self._file_name} is over other rows: none of its {reference.row_count:,} is among "
                f"the {len(rows):,} of `{eval_name}`; save a new baseline"
            )
        if reference.scores.keys().isdisjoint(score_names):
            names = format_names(reference.scores)
            raise UsageError(f"the baseline {self._file_name} shares no score with `{eval_name}`: it has {names}")
        if reference.unfinished_count:
            raise UsageError(
                f"the baseline {self._file_name} has {reference.unfinished_count:,} unfinished runs; save it again"
            )

    def compare_variants(self, variants: Sequence[VariantResult]) -> tuple[list[Comparison], list[Gate], list[str]]:
        """Return the comparisons, a gate for each that fails on a significant drop, and notes on what differs."""
        pairs = [(self._find_variant(variant.eval_name, variant.settings), variant) for variant in variants]
        comparisons = compare_pairs(pairs, BASELINE_LABEL)
        notes = dict.fromkeys(note for pair in pairs for note in _describe_mismatches(*pair))
        return comparisons, list(map(_create_baseline_gate, comparisons)), list(notes)

    def _find_variant(self, eval_name: str, settings: Mapping[str, Json]) -> VariantResult:
        """Return the eval's variant with `settings`, or else its only one."""
        candidates = [variant for variant in self._report.variants if variant.eval_name == eval_name]
        if not candidates:
            names = format_names(dict.fromkeys(variant.eval_name for variant in self._report.variants))
            raise UsageError(f"the baseline {self._file_name} has no eval `{eval_name}`: it has {names}")
        matches = [variant for variant in candidates if variant.settings == settings] or candidates
        if len(matches) > 1:
            raise UsageError(
                f"the baseline {self._file_name} has no variant with the settings {to_json(dict(settings))}: "
                f"it has {format_names(variant.label for variant in candidates)}; pass the same --matrix"
            )
        return matches[0]


def _create_baseline_gate(comparison: Comparison) -> Gate:
    change = comparison.difference.mean
    has_dropped = comparison.is_significant and change < 0
    verdict = "a significant drop" if has_dropped else "no significant drop"
    message = (
        f"`{comparison.score}` changed by {change:+.3f} from the baseline, {verdict} (p={comparison.p_value:.2g}; "
        f"{comparison.worse_count:,} rows worse, {comparison.better_count:,} better)"
    )
    return Gate(comparison.eval_name, comparison.variant, f"{comparison.score} >= baseline", not has_dropped, message)


def _describe_mismatches(reference: VariantResult, variant: VariantResult) -> Iterator[str]:
    subject = f"the baseline of `{variant.eval_name}`"
    rows = pair_rows(reference, variant)
    if len(rows) < max(reference.row_count, variant.row_count):
        yield (
            f"{subject} is over other rows: it has {reference.row_count:,} and this evaluation "
            f"{variant.row_count:,}; only the {len(rows):,} in both are compared"
        )
    if edited_count := sum(old.digest != new.digest for old, new in rows):
        yield f"{subject} is over other data: {edited_count:,} rows have the same inputs but other columns differ"
    if new_names := [name for name in variant.scores if name not in reference.scores]:
        yield f"{subject} has no score {format_names(new_names)}"
    if reference.repeat_count != variant.repeat_count:
        count = min(reference.repeat_count, variant.repeat_count)
        yield f"{subject} has --repeat {reference.repeat_count}; only the first {count} of each row are compared"
