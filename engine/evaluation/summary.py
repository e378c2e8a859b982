"""Aggregating scored rows."""

import math
from collections import Counter
from collections.abc import Sequence

from engine.evaluation import statistics
from engine.evaluation.report import Confusion, Latency, ScoredRow, ScoreSummary

_MAX_CONFUSIONS = 10


def summarize_score(rows: Sequence[ScoredRow], name: str, is_categorical: bool) -> ScoreSummary:
    """Return the summary of the score `name`. If it `is_categorical`, that includes its commonest confusions."""
    values = [row.get_values(name) for row in rows]
    scores = [run.scores[name] for row in rows for run in row.runs if not run.error]
    estimate = statistics.estimate_mean(values)
    has_pass_rate = len(values[0]) > 1 and statistics.is_binary(values)
    confusions = Counter(
        (score.expected, score.actual)
        for score in scores
        if is_categorical and not (score.value or score.error or isinstance(score.expected, list | dict))
    )
    return ScoreSummary(
        estimate.mean,
        estimate.low,
        estimate.high,
        sum(score.error is not None for score in scores),
        statistics.estimate_pass_rate(values) if has_pass_rate else None,
        tuple(Confusion(*pair, count) for pair, count in confusions.most_common(_MAX_CONFUSIONS)),
    )


def summarize_latency(rows: Sequence[ScoredRow]) -> Latency | None:
    """Return nearest-rank percentiles of the runs' durations, or None if no run started."""
    durations = sorted(run.seconds for row in rows for run in row.runs if run.seconds is not None)
    if not durations:
        return None
    return Latency(*(durations[math.ceil(fraction * len(durations)) - 1] for fraction in (0.5, 0.95)))
