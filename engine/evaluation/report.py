"""The results of an evaluation: the format of `--format json`, of `--save`, and of the files in the store."""

import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct, field

from engine.evaluation.statistics import Estimate
from engine.language.errors import UsageError
from engine.language.values import Json, to_text
from engine.runtime.model import Usage

REPORT_FORMAT = 1
_REPORT_ID = re.compile(r"eval-[0-9a-f]+")


class Score(Struct, frozen=True, omit_defaults=True):
    """One score of one run. If it has an `error`, its `value` is 0."""

    value: float
    reason: str | None = None
    error: str | None = None
    judge_run_id: str | None = None
    expected: Json = None  # with `actual`, the sides of a score of the form `output.X == row.Y`
    actual: Json = None


class ScoredRun(Struct, frozen=True, omit_defaults=True):
    """One repeat of one row. If it has an `error`, it scores 0."""

    run_id: str | None  # None if the row could not start
    scores: dict[str, Score]
    output: Json = None
    error: str | None = None
    seconds: float | None = None  # including what the cached calls originally took


class ScoredRow(Struct, frozen=True):
    """One row, with a run for each repeat."""

    line: int
    key: str  # of its inputs; it pairs the row across variants and evaluations
    digest: str  # of all its columns
    inputs: dict[str, Json]
    runs: list[ScoredRun]

    def get_values(self, score_name: str) -> list[float]:
        """Return the score `score_name` of each repeat."""
        return [run.scores[score_name].value for run in self.runs]


class Confusion(Struct, frozen=True):
    """How often the output was `actual` where the row has `expected`."""

    expected: Json
    actual: Json
    count: int


class ScoreSummary(Struct, frozen=True, omit_defaults=True):
    """A score's mean and 95% interval over all rows. `error_count` counts the finished runs that it failed to score."""

    mean: float
    low: float | None
    high: float | None
    error_count: int
    pass_k: Estimate | None = None  # for a binary score with repeats
    confusions: tuple[Confusion, ...] = ()


class Latency(Struct, frozen=True):
    """Percentiles of the runs' durations, in seconds."""

    median: float
    p95: float


class VariantSummary(Struct, frozen=True, kw_only=True):
    """The totals of one eval under one combination of `settings`."""

    eval_name: str = field(name="eval")
    settings: dict[str, Json]
    row_count: int
    repeat_count: int
    error_count: int  # of the runs that are invalid, failed or paused
    unfinished_count: int  # of the runs, including judges', that are paused or that the shared budget stopped
    scores: dict[str, ScoreSummary]
    usage: Usage
    judge_usage: Usage
    latency: Latency | None

    @property
    def label(self) -> str:
        """The settings as `KEY=VALUE` pairs, or the eval's name if there are none."""
        return " ".join(f"{key}={to_text(value)}" for key, value in self.settings.items()) or self.eval_name


class VariantResult(VariantSummary, frozen=True, kw_only=True):
    """A variant's totals and its rows."""

    rows: list[ScoredRow]


class Comparison(Struct, frozen=True):
    """The change in one score between two variants, over the rows that both have."""

    eval_name: str = field(name="eval")
    variant: str
    reference: str  # another variant's label, or `baseline`
    score: str
    row_count: int
    difference: Estimate
    better_count: int
    worse_count: int
    p_value: float  # corrected for the other comparisons of its kind
    is_significant: bool


class Gate(Struct, frozen=True):
    """The outcome of a `--min` or `--baseline` condition for one score of one variant."""

    eval_name: str = field(name="eval")
    variant: str
    name: str
    passed: bool
    message: str


class Report[VariantT: VariantSummary](Struct, frozen=True, kw_only=True):
    """One evaluation. Decoding it as `Report[VariantSummary]` skips the rows."""

    format: int = REPORT_FORMAT
    id: str  # the prefix of its runs' ids
    machine: str
    file: str
    finished: float  # Unix time
    variants: list[VariantT]
    comparisons: list[Comparison] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def strip_rows(report: Report[VariantResult]) -> Report[VariantSummary]:
    """Return `report` without its rows."""
    return msgspec.json.decode(msgspec.json.encode(report), type=Report[VariantSummary])


def write_report(path: Path, report: Report[VariantResult]) -> None:
    """Replace the file at `path` atomically. Raises `UsageError` on failure."""
    content = msgspec.json.encode(report) + b"\n"
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".engine-{os.urandom(6).hex()}.part")
    try:
        if path.exists() and not path.is_file():  # a device or a pipe
            path.write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(content)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def read_report(path: Path) -> Report[VariantResult]:
    """Return the report at `path`. Raises `UsageError` if it is unreadable or is not a complete report."""
    report = _decode_report(path, Report[VariantResult])
    for variant in report.variants:
        for row in variant.rows:
            if not row.runs or any(run.scores.keys() != variant.scores.keys() for run in row.runs):
                raise UsageError(f"{path} is incomplete: the row at line {row.line} lacks scores; save it again")
    return report


def get_report_path(data_directory: Path, report_id: str) -> Path:
    """Return the path of a report in the store. Raises `UsageError` for a malformed `report_id`."""
    if not _REPORT_ID.fullmatch(report_id):
        raise UsageError(f"invalid evaluation id `{report_id}`: expected `eval-` and hexadecimal digits")
    return data_directory / "evals" / f"{report_id}.json"


def list_report_paths(data_directory: Path) -> list[Path]:
    """Return the paths of the store's reports, most recently written first."""
    return sorted(data_directory.glob("evals/eval-*.json"), key=lambda path: path.lstat().st_mtime_ns, reverse=True)


def read_report_summary(path: Path) -> Report[VariantSummary]:
    """Return the report at `path` without its rows. Raises `UsageError` if it is unreadable."""
    return _decode_report(path, Report[VariantSummary])


def _decode_report[T: VariantSummary](path: Path, report_type: type[Report[T]]) -> Report[T]:
    try:
        report = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=report_type)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a file from `engine eval --save`: {error}") from None
    if report.format > REPORT_FORMAT:
        raise UsageError(f"{path} has format {report.format}, and this release reads up to format {REPORT_FORMAT}")
    return report
