"""Run the `verifies` blocks of machines. By default no model, API key or network is used."""

import argparse
import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from engine.analysis.models import find_undefined_aliases
from engine.cli import EXIT_FAILURE, EXIT_SUCCESS, run_options
from engine.cli.discovery import load_machines
from engine.cli.environment import apply_dotenv
from engine.cli.terminal.output import (
    print_diagnostics,
    write_file,
)
from engine.cli.terminal.test_report import TestReporter
from engine.language.errors import UsageError
from engine.language.nodes import TestCase
from engine.runtime.program import LinkedProgram
from engine.testing.cases import TestConfig, TestResult
from engine.testing.coverage import CoverageTracker
from engine.testing.repetition import RepeatedTestResult, check_models, repeat_test_case
lazy from engine.testing.fuzz.search import fuzz_machine
lazy from engine.testing.junit import format_junit_xml

type _SelectedCases = dict[LinkedProgram, list[TestCase]]
_DEFAULT_FUZZ_RUNS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine test` to `parser`."""
    add = parser.add_argument
    parse_count = _build_range_parser(int, 1, 1_000_000)
    parse_percent = _build_range_parser(float, 0, 100)
    add(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="machine files and directories (default: the current directory)",
    )
    add("-k", default="", metavar="TEXT", help="only the tests whose name or machine name contains TEXT")
    add("--line", type=parse_count, metavar="N", help="only the test that starts on line N")
    add("--junit", type=Path, metavar="FILE", help="also write the results as JUnit XML")
    add("--coverage", action="store_true", help="list the steps and branches that no test covers")
    add(
        "--min-coverage", type=parse_percent, metavar="PERCENT", help="report coverage, and fail if it is below PERCENT"
    )
    add("--fuzz", action="store_true", help="also search for inputs and responses that make a machine fail")
    add("--seed", type=int, metavar="N", help="with --fuzz, the random seed (default: 0)")
    add(
        "--fuzz-runs",
        type=parse_count,
        metavar="N",
        help=f"with --fuzz, the maximum runs per machine (default: {_DEFAULT_FUZZ_RUNS})",
    )
    add("--live", action="store_true", help="call the real model instead of its `assuming` stubs")
    add("--repeat", type=parse_count, default=1, metavar="N", help="run each test N times to measure its pass rate")
    add(
        "--min-pass",
        type=parse_percent,
        default=100,
        metavar="PERCENT",
        help="the minimum pass rate of a test (default: 100)",
    )
    run_options.add_model_option(parser)
    help_text = "with --live, let the model's output reach `real` tools that need approval: shell, http, mcp"
    add("--allow", action="append", default=[], metavar="CAPABILITY", help=help_text)


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine test`, and return its exit code."""
    _reject_ineffective_options(arguments)
    start_time = time.perf_counter()
    reporter = TestReporter(sys.stdout)
    coverage = CoverageTracker() if arguments.coverage or arguments.min_coverage is not None else None
    with redirect_stdout(sys.stderr):
        machines = load_machines(arguments.paths)
        warnings = {warning for machine in machines for warning in machine.warnings}
        programs = [machine.linked_program for machine in machines]
        if not arguments.model:
            warnings.update(find_undefined_aliases(linked_program.program for linked_program in programs))
        print_diagnostics(sorted(warnings), sys.stderr)
        selected = _select_cases(programs, arguments.k, arguments.line, arguments.fuzz)
        repeated_results = asyncio.run(_run_cases(selected, arguments, coverage, reporter))
        results = [repeated.aggregate_results(arguments.min_pass) for repeated in repeated_results]
        if arguments.fuzz:
            results += _fuzz_machines(selected, arguments, reporter)
    has_min_coverage = not coverage or reporter.report_coverage(
        coverage, [linked_program.program.machine for linked_program in selected], arguments.min_coverage or 0
    )
    reporter.print_summary(results, repeated_results, time.perf_counter() - start_time)
    if arguments.junit:
        write_file(arguments.junit, format_junit_xml(results))
    return EXIT_SUCCESS if has_min_coverage and not any(result.failures for result in results) else EXIT_FAILURE


def _build_range_parser(number_type: Callable[[str], float], minimum: int, maximum: int) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        try:
            if minimum <= (number := number_type(text.removesuffix("%"))) <= maximum:
                return number
        except ValueError:
            pass
        expected = "an integer" if number_type is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected} from {minimum} to {maximum:,}")

    return parse_number


def _reject_ineffective_options(arguments: argparse.Namespace) -> None:
    if not arguments.fuzz and (arguments.seed is not None or arguments.fuzz_runs):
        raise UsageError("--seed and --fuzz-runs require --fuzz")
    if arguments.allow and not arguments.live:
        raise UsageError("--allow requires --live, because a test approves every call")


def _select_cases(programs: Sequence[LinkedProgram], name_filter: str, line: int | None, fuzz: bool) -> _SelectedCases:
    """Select the cases that match `name_filter` and `line`. A machine without cases is included, for fuzzing."""
    selected: _SelectedCases = {}
    for linked_program in programs:
        machine = linked_program.program.machine
        cases = [case for case in machine.cases if name_filter.casefold() in f"{machine.name} {case.name}".casefold()]
        cases = [case for case in cases if line in (None, case.position.line)]
        if cases or name_filter.casefold() in machine.name.casefold():
            selected[linked_program] = cases
    if any(selected.values()) or (selected and fuzz):
        return selected
    if line:
        raise UsageError(f"no test starts on line {line}")
    raise UsageError(
        f"no test name contains {name_filter!r}" if name_filter else "there are no tests; add some under `verifies`"
    )


async def _run_cases(
    selected: _SelectedCases, arguments: argparse.Namespace, coverage: CoverageTracker | None, reporter: TestReporter
) -> list[RepeatedTestResult]:
    options = run_options.parse_model_options(arguments.model)
    options["allow"] = run_options.parse_allow_options(arguments.allow)
    config = TestConfig(options, arguments.live, coverage.record_coverage if coverage else None)
    programs_with_cases = [linked_program for linked_program, cases in selected.items() if cases]
    if arguments.live:
        for linked_program in programs_with_cases:
            with apply_dotenv(linked_program.program.machine.path):
                await check_models(linked_program, config)
    repeated_results = []
    for linked_program in programs_with_cases:
        reporter.print_machine_heading(linked_program.program.machine)
        with apply_dotenv(linked_program.program.machine.path):
            for case in selected[linked_program]:
                repeated_results.append(await repeat_test_case(linked_program, case, config, arguments.repeat))
                reporter.print_test_result(repeated_results[-1], arguments.min_pass)
    return repeated_results


def _fuzz_machines(selected: _SelectedCases, arguments: argparse.Namespace, reporter: TestReporter) -> list[TestResult]:
    seed = arguments.seed or 0
    results = []
    reporter.print_section_heading(f"Fuzzing, with seed {seed}")
    for linked_program in selected:
        fuzz_result = fuzz_machine(linked_program, seed, arguments.fuzz_runs or _DEFAULT_FUZZ_RUNS)
        reporter.print_fuzz_result(fuzz_result)
        results.append(fuzz_result.test_result)
    return results
