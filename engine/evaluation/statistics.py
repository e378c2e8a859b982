"""Intervals and paired tests. The row is the unit of sampling, because repeats of one row are not independent."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean

from msgspec import Struct

SIGNIFICANCE_LEVEL = 0.05
_Z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2)
_MAX_SERIES_DEGREES = 2_000  # above it, an expansion around the normal distribution is accurate to 1e-6
_BISECTION_STEPS = 50

type RowScores = Sequence[Sequence[float]]  # for each row, the score of each repeat


class Estimate(Struct, frozen=True):
    """A mean with its 95% interval. The bounds are None if there are too few rows to estimate a variance."""

    mean: float
    low: float | None
    high: float | None


class PairedDifference(Struct, frozen=True):
    """The mean change in a score over the same rows, and the two-sided p-value of there being none."""

    estimate: Estimate
    p_value: float
    better_count: int
    worse_count: int


def is_binary(rows: RowScores) -> bool:
    """Return whether every score is 0 or 1."""
    return all(score in (0, 1) for row in rows for score in row)


def estimate_mean(rows: RowScores) -> Estimate:
    """Return the mean of the rows' means: with Wilson's interval for binary scores, and otherwise with Student's."""
    row_means = list(map(fmean, rows))
    if is_binary(rows):
        return _estimate_proportion(fmean(row_means), _compute_effective_count(row_means, sum(map(len, rows))))
    return _estimate_with_t(row_means)


def estimate_pass_rate(rows: RowScores) -> Estimate:
    """Return pass^k: the fraction of rows that score 1 in all their k repeats."""
    return estimate_mean([[float(all(score == 1 for score in row))] for row in rows])


def compute_row_difference(before: Sequence[float], after: Sequence[float]) -> float:
    """Return the mean change of one row over the repeats that both sides have, without floating-point noise."""
    return round(fmean(new - old for old, new in zip(before, after, strict=False)), 12)


def compare_paired(before: RowScores, after: RowScores) -> PairedDifference:
    """Compare two lists of the same rows, with the exact sign test if all changes are of one size, or else a t-test.

    Each row uses as many repeats as both sides have. Unequal counts would skew the differences of an unchanged machine.
    """
    differences = [compute_row_difference(*pair) for pair in zip(before, after, strict=True)]
    better_count = sum(difference > 0 for difference in differences)
    worse_count = sum(difference < 0 for difference in differences)
    estimate = _estimate_with_t(differences)
    if len(set(map(abs, differences)) - {0}) <= 1:
        p_value = _compute_sign_p_value(better_count, worse_count)
    else:
        t = abs(estimate.mean) / _compute_standard_error(differences)
        # No sign-flipping test can do better than all changes agreeing, though a t-test of a few rows may claim to.
        p_value = max(compute_t_p_value(t, len(differences) - 1), 2.0 ** (1 - better_count - worse_count))
    return PairedDifference(estimate, p_value, better_count, worse_count)


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction, so that the significance level bounds the chance of any false alarm among the tests."""
    adjusted = [0.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, min(1.0, p_values[index] * (len(p_values) - rank)))
        adjusted[index] = running_max
    return adjusted


def compute_t_p_value(t: float, degrees: int) -> float:
    """Return the probability that Student's distribution exceeds `t` in magnitude."""
    if degrees > _MAX_SERIES_DEGREES:
        z = math.sqrt((degrees - 0.5) * math.log1p(t * t / degrees))
        return math.erfc(z / math.sqrt(2))
    # For integer degrees of freedom, the distribution function is a finite series in the cosine of this angle.
    angle = math.atan(t / math.sqrt(degrees))
    cosine = math.cos(angle)
    is_odd = degrees % 2 == 1
    term = cosine if is_odd else 1.0
    total = 0.0
    for power in range(degrees % 2, degrees - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return max(0.0, 1 - ((angle + series) * 2 / math.pi if is_odd else series))


@cache
def compute_t_critical_value(degrees: int) -> float:
    """Return the multiple of the standard error that gives a 95% interval."""
    low = _Z
    high = 13.0  # above the value for 1 degree of freedom
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if compute_t_p_value(middle, degrees) > SIGNIFICANCE_LEVEL:
            low = middle
        else:
            high = middle
    return high


def _compute_standard_error(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) * (len(values) - 1))


def _estimate_with_t(values: Sequence[float]) -> Estimate:
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None)
    margin = compute_t_critical_value(len(values) - 1) * _compute_standard_error(values)
    return Estimate(mean, mean - margin, mean + margin)


def _compute_effective_count(row_means: Sequence[float], run_count: int) -> float:
    """Return the number of independent runs that would give the observed variance, between the row and run counts."""
    row_count = len(row_means)
    mean = fmean(row_means)
    if run_count == row_count or row_count == 1 or mean in (0, 1):
        return row_count
    variance = _compute_standard_error(row_means) ** 2
    count = min(mean * (1 - mean) / variance, run_count) if variance else run_count
    return max(row_count, count * (_Z / compute_t_critical_value(row_count - 1)) ** 2)


def _estimate_proportion(mean: float, count: float) -> Estimate:
    weight = _Z * _Z / count
    center = (mean + weight / 2) / (1 + weight)
    margin = _Z * math.sqrt((mean * (1 - mean) + weight / 4) / count) / (1 + weight)
    return Estimate(mean, center - margin if mean > 0 else 0.0, center + margin if mean < 1 else 1.0)


def _compute_sign_p_value(better_count: int, worse_count: int) -> float:
    count = better_count + worse_count
    log_scale = math.lgamma(count + 1) - count * math.log(2)
    tail = math.fsum(
        math.exp(log_scale - math.lgamma(successes + 1) - math.lgamma(count - successes + 1))
        for successes in range(min(better_count, worse_count) + 1)
    )
    return min(1.0, 2 * tail)
