"""The statistics agree with SciPy, and hold their error rates in seeded simulations."""

import random

import pytest
from scipy import stats

from engine.evaluation import statistics

TRIAL_COUNT = 1_000


def to_rows(values):
    return [[value] for value in values]


def draw_rows(generator, pass_rates, repeat_count):
    return [[float(generator.random() < rate) for _ in range(repeat_count)] for rate in pass_rates]


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 30, 199, 2_000, 2_001, 50_000])
def test_t_distribution_matches_scipy(degrees):
    assert statistics.compute_t_critical_value(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), abs=1e-6)
    for t in (0, 0.3, 2, 4.5):
        assert statistics.compute_t_p_value(t, degrees) == pytest.approx(2 * stats.t.sf(t, degrees), abs=1e-6)


@pytest.mark.parametrize(("successes", "count"), [(0, 10), (10, 10), (1, 1), (7, 20), (950, 1_000)])
@pytest.mark.parametrize("repeat_count", [1, 5])
def test_binary_interval_is_wilson_and_identical_repeats_do_not_narrow_it(successes, count, repeat_count):
    estimate = statistics.estimate_mean([[float(index < successes)] * repeat_count for index in range(count)])
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx((expected.low, expected.high))


def test_numeric_interval_is_student_over_row_means():
    estimate = statistics.estimate_mean([[1, 3], [4, 4], [2, 5], [0.5, 1]])
    expected = stats.ttest_1samp([2, 4, 3.5, 0.75], 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx((expected.low, expected.high))
    assert statistics.estimate_mean([[2.5]]) == statistics.Estimate(2.5, None, None)


def test_pass_rate_needs_every_repeat():
    assert statistics.estimate_pass_rate([[1, 1], [1, 0], [0, 0], [1, 1]]).mean == 0.5


@pytest.mark.parametrize(("better", "worse"), [(0, 6), (3, 3), (1, 9), (480, 560)])
def test_binary_comparison_is_the_exact_sign_test(better, worse):
    before = to_rows([0] * better + [1] * worse + [1] * 20)
    after = to_rows([1] * better + [0] * worse + [1] * 20)
    expected = stats.binomtest(better, better + worse).pvalue
    assert statistics.compare_paired(before, after).p_value == pytest.approx(expected)


def test_numeric_comparison_is_the_paired_t_test():
    generator = random.Random(1)
    before = [generator.gauss(3, 1) for _ in range(40)]
    after = [value + generator.gauss(-0.1, 0.3) for value in before]
    difference = statistics.compare_paired(to_rows(before), to_rows(after))
    expected = stats.ttest_rel(after, before)
    assert difference.p_value == pytest.approx(expected.pvalue)
    assert difference.estimate.low == pytest.approx(expected.confidence_interval().low)
    assert statistics.compare_paired(to_rows(before), to_rows(before)).p_value == 1


def test_holm_correction():
    assert statistics.adjust_p_values([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.parametrize(
    ("alpha", "beta", "row_count", "repeat_count"),
    [(7, 3, 50, 1), (0.7, 0.3, 50, 5), (70, 30, 50, 5), (0.9, 0.1, 30, 10), (1.9, 0.1, 100, 3), (1, 1, 10, 4)],
)
def test_binary_interval_covers_the_true_mean(alpha, beta, row_count, repeat_count, record_property):
    """Each row has its own pass rate. The smaller `alpha + beta` is, the more its repeats depend on each other."""
    generator = random.Random(0)
    covered_count = 0
    for _ in range(TRIAL_COUNT):
        pass_rates = [generator.betavariate(alpha, beta) for _ in range(row_count)]
        estimate = statistics.estimate_mean(draw_rows(generator, pass_rates, repeat_count))
        covered_count += estimate.low <= alpha / (alpha + beta) <= estimate.high
    record_property("coverage", covered_count / TRIAL_COUNT)
    assert 0.93 <= covered_count / TRIAL_COUNT <= 0.985


def test_numeric_interval_covers_the_true_mean(record_property):
    generator = random.Random(0)
    covered_count = 0
    for _ in range(TRIAL_COUNT):
        row_means = [generator.gauss(3, 1) for _ in range(20)]
        estimate = statistics.estimate_mean([[generator.gauss(mean, 0.3) for _ in range(4)] for mean in row_means])
        covered_count += estimate.low <= 3 <= estimate.high
    record_property("coverage", covered_count / TRIAL_COUNT)
    assert 0.93 <= covered_count / TRIAL_COUNT <= 0.97


def measure_alarm_rate(alpha, beta, repeat_counts, score_count=1, drop=0):
    generator = random.Random(0)
    alarm_count = 0
    for _ in range(TRIAL_COUNT):
        differences = []
        for _ in range(score_count):
            pass_rates = [generator.betavariate(alpha, beta) for _ in range(50)]
            before = draw_rows(generator, pass_rates, repeat_counts[0])
            after = draw_rows(generator, [rate - drop for rate in pass_rates], repeat_counts[1])
            differences.append(statistics.compare_paired(before, after))
        p_values = statistics.adjust_p_values([difference.p_value for difference in differences])
        alarm_count += any(
            p_value < statistics.SIGNIFICANCE_LEVEL and difference.estimate.mean < 0
            for p_value, difference in zip(p_values, differences, strict=True)
        )
    return alarm_count / TRIAL_COUNT


@pytest.mark.parametrize(
    ("alpha", "beta", "repeat_counts", "score_count"),
    [(7, 3, (1, 1), 1), (7, 3, (3, 3), 1), (0.7, 0.3, (5, 5), 1), (97, 3, (1, 5), 1), (7, 3, (2, 2), 4)],
)
def test_gate_rarely_fails_an_unchanged_noisy_machine(alpha, beta, repeat_counts, score_count, record_property):
    rate = measure_alarm_rate(alpha, beta, repeat_counts, score_count)
    record_property("false_alarm_rate", rate)
    assert rate <= 0.05


def test_gate_detects_a_real_drop(record_property):
    rate = measure_alarm_rate(7, 3, (3, 3), drop=0.2)
    record_property("detection_rate", rate)
    assert rate >= 0.9
