"""The output of `engine optimize`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from engine.cli.terminal.eval_report import format_estimate
from engine.cli.terminal.formatting import format_cost
from engine.cli.terminal.output import format_count, print_message
from engine.evaluation.optimization.search import HeldOutResult, TrialRecord
from engine.evaluation.optimization.split import DataSplit
from engine.evaluation.optimization.trials import Trial
from engine.language.sources import shorten_path
from engine.language.values import Json
from engine.runtime.model import Usage


def print_split(split: DataSplit, score_name: str) -> None:
    """Print the size of each set of rows to standard error."""
    counts = ", ".join(f"{len(rows):,} {name}" for name, rows in asdict(split).items())
    print_message(f"maximizing `{score_name}` with {counts} rows; validation scores:", "dim")


def print_trial_record(record: TrialRecord) -> None:
    """Print one change and its validation score to standard error."""
    score = "  -  " if record.score is None else f"{record.score:.3f}"
    subject = f"{record.step}: {record.change}" if record.step else record.change
    notes = "; ".join(filter(None, ["accepted" if record.is_accepted else None, record.reason]))
    print_message(f"  {score}  {subject}" + (f" ({notes})" if notes else ""), "green" if record.is_accepted else None)


def print_outcome(result: HeldOutResult | None, paths: Sequence[Path], usage: Usage) -> None:
    """Print the test result, the written `paths` and the total `usage` to standard output."""
    if result is None:
        lines = ["no gain: no change improved on the validation rows"]
    else:
        lines = [
            f"on {format_count(result.comparison.row_count, 'test row')} that the search never saw:",
            _format_trial("original ", result.original),
            _format_trial("optimized", result.optimized),
            _format_gain(result),
        ]
    lines.append(f"wrote {', '.join(map(shorten_path, paths))}" if paths else "nothing was written")
    spending = "" if usage.cost is None else f", {format_cost(usage.cost)} spent"
    lines.append(f"{format_count(usage.model_calls, 'model call')}, {usage.cache_hits:,} from the cache{spending}")
    print_message("\n".join(lines), None, sys.stdout)


def build_json_report(
    split: DataSplit, records: Sequence[TrialRecord], result: HeldOutResult | None, paths: Sequence[Path], usage: Usage
) -> Json:
    """Return the document of `--format json`."""
    test = result and {
        "original": _summarize_trial(result.original),
        "optimized": _summarize_trial(result.optimized),
        "score": result.comparison.score,
        "gain": result.comparison.difference,
        "p_value": result.comparison.p_value,
        "is_significant": result.comparison.is_significant,
    }
    row_counts = {name: len(rows) for name, rows in asdict(split).items()}
    return {"row_counts": row_counts, "trials": records, "test": test, "files": list(map(str, paths)), "usage": usage}


def _summarize_trial(trial: Trial) -> Json:
    return {"scores": trial.result.scores, "error_count": trial.result.error_count, "usage": trial.result.usage}


def _format_trial(label: str, trial: Trial) -> str:
    cells = [f"{name} {format_estimate(summary)}" for name, summary in trial.result.scores.items()]
    if trial.cost:
        cells.append(format_cost(trial.cost))
    if trial.result.error_count:
        cells.append(format_count(trial.result.error_count, "failed run"))
    return "  ".join(["", label, *cells])


def _format_gain(result: HeldOutResult) -> str:
    comparison = result.comparison
    if comparison.difference.mean <= 0:
        verdict = "no gain"
    else:
        verdict = "a significant gain" if comparison.is_significant else "no significant gain, within noise"
    change = f"`{comparison.score}` {format_estimate(comparison.difference, '+')}, p={comparison.p_value:.2g}"
    return f"{verdict}: {change}" + (", at a lower cost" if result.is_cheaper else "")
