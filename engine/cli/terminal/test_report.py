"""The output of `engine test`: results, pass rates, fuzzing findings and coverage."""

from collections.abc import Sequence
from typing import TextIO

from engine.cli.terminal.formatting import format_usage
from engine.cli.terminal.output import (
    apply_style,
    escape_control_characters,
    format_count,
    format_position,
    print_message,
)
from engine.language.nodes import MachineDefinition
from engine.language.sources import shorten_path
from engine.runtime.model import Usage
from engine.testing.cases import TestResult
from engine.testing.coverage import CoverageTracker, get_coverage_points
from engine.testing.repetition import RepeatedTestResult
lazy from engine.testing.fuzz.search import FuzzResult

_INDENT = " " * 7
_DIFF_STYLES = frozendict({"-": "red", "+": "green"})


class TestReporter:
    """Prints a test report to `stream` as results arrive."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def print_machine_heading(self, machine: MachineDefinition) -> None:
        """Print the path of the machine whose results follow."""
        self._print_line(shorten_path(machine.path), "bold")

    def print_section_heading(self, title: str) -> None:
        """Print `title` after a blank line."""
        self._print_line(f"\n{title}", "bold")

    def print_test_result(self, repeated: RepeatedTestResult, min_pass_percent: float) -> None:
        """Print a test's status and failures, and its pass rate if it was repeated or called a real model."""
        result = repeated.aggregate_results(min_pass_percent)
        self._print_status(result, result.case.name)
        if repeated.usages or len(repeated.results) > 1:
            self._print_line(_INDENT + _format_pass_rate([repeated]), "dim")
        for failure in result.failures:
            self._print_line(f"{_INDENT}{format_position(failure.position)}: {failure.message}")
            for line in filter(None, failure.detail.split("\n")):
                self._print_line(f"{_INDENT}  {line}", _DIFF_STYLES.get(line[0]))

    def print_fuzz_result(self, fuzz_result: FuzzResult) -> None:
        """Print a machine's findings, each with a test case that reproduces it."""
        result = fuzz_result.test_result
        findings = format_count(len(result.failures), "finding") if result.failures else "nothing found"
        runs = format_count(fuzz_result.run_count, "run")
        self._print_status(result, f"{shorten_path(result.machine.path)}: {findings} in {runs}")
        if fuzz_result.effort_exhausted:
            self._print_line(f"{_INDENT}the search ended early because the runs are long; raise --fuzz-runs", "yellow")
        for position, reason in sorted(fuzz_result.unexplored.items()):
            self._print_line(f"{_INDENT}{format_position(position)}: runs stopped here: {reason}", "yellow")
        for failure in result.failures:
            self._print_line(f"{_INDENT}{format_position(failure.position)}: {failure.message}\n")
            for line in failure.detail.split("\n"):
                self._print_line(line and f"  {line}", "cyan")  # indented for pasting under `verifies`

    def report_coverage(
        self, tracker: CoverageTracker, machines: Sequence[MachineDefinition], min_percent: float
    ) -> bool:
        """Print the coverage of `machines`, and return whether the total is at least `min_percent`."""
        self.print_section_heading("Coverage")
        total_covered = total_points = 0
        for machine in machines:
            point_count = len(get_coverage_points(machine))
            missed_points = tracker.get_missed_points(machine)
            covered_count = point_count - len(missed_points)
            total_covered += covered_count
            total_points += point_count
            self._print_line(f"  {_format_coverage(covered_count, point_count)}  {shorten_path(machine.path)}")
            for point in missed_points:
                location = format_position(point.position)
                self._print_line(f"{_INDENT} {location}: no test reaches {point.description}", "yellow")
        if len(machines) > 1:
            self._print_line(f"  {_format_coverage(total_covered, total_points)}  total")
        is_sufficient = total_covered * 100 >= min_percent * total_points
        if not is_sufficient:
            self._print_line(f"  coverage is below --min-coverage={min_percent:g}%", "red")
        return is_sufficient

    def print_summary(
        self, results: Sequence[TestResult], repeated_results: Sequence[RepeatedTestResult], seconds: float
    ) -> None:
        """Print the pass and fail counts, and the pass rate and usage of the tests that called a real model."""
        fail_count = sum(bool(result.failures) for result in results)
        counts = f"{len(results) - fail_count} passed, {fail_count} failed"
        self._print_line(f"\n{counts} in {seconds:.2f} s", "red" if fail_count else "green")
        if live_results := [repeated for repeated in repeated_results if repeated.usages]:
            self._print_line(f"with a real model: {_format_pass_rate(live_results)}")

    def _print_status(self, result: TestResult, title: str) -> None:
        label, style = ("FAIL", "red") if result.failures else ("ok  ", "green")
        status = apply_style(label, style, self._stream)
        print(f"  {status} {escape_control_characters(title)}", file=self._stream, flush=True)

    def _print_line(self, text: str, style: str | None = None) -> None:
        print_message(text, style, self._stream)


def _format_pass_rate(repeated_results: Sequence[RepeatedTestResult]) -> str:
    results = [result for repeated in repeated_results for result in repeated.results]
    pass_count = sum(repeated.pass_count for repeated in repeated_results)
    parts = [
        f"{pass_count} of {format_count(len(results), 'run')} passed ({pass_count * 100 // len(results)}%)",
        f"{sum(result.seconds for result in results):.1f} s",
    ]
    if usages := [usage for repeated in repeated_results for usage in repeated.usages]:
        parts += [format_count(len(usages), "model call"), *format_usage(sum(usages, Usage()), usages)]
    return " · ".join(parts)


def _format_coverage(covered_count: int, point_count: int) -> str:
    """Round the percentage down, so that 100% means complete coverage."""
    return f"{covered_count * 100 // point_count:3}%  {covered_count} of {point_count}"
