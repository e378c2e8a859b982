"""Score a machine on the data sets under its `evals`. Repeating an interrupted command resumes it."""

import argparse
import gc
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine import api
from engine.batch.executor import create_shared_tracker, find_budget_error, validate_shared_inputs
from engine.batch.writer import validate_output_path
from engine.cli import EXIT_FAILURE, EXIT_PAUSED, EXIT_SUCCESS
from engine.cli.commands.batch import add_concurrency_option, resolve_concurrency, write_row_event
from engine.cli.environment import apply_dotenv
from engine.cli.inputs import read_inputs
from engine.cli.run_options import (
    add_input_option,
    add_run_options,
    add_temporal_option,
    connect_cluster,
    create_runner,
    parse_run_options,
)
from engine.cli.terminal.eval_report import EvaluationProgress, print_gates, print_report
from engine.cli.terminal.output import (
    format_count,
    print_diagnostics,
    print_json,
    print_message,
    reserve_stdout,
    write_file,
)
from engine.evaluation.checkpoint import Checkpoint, open_checkpoint
from engine.evaluation.comparison import COMPLETION_GATE, Baseline, check_completion, check_minimums, compare_variants
from engine.evaluation.dataset import EvalRow
from engine.evaluation.evaluator import Evaluator
from engine.evaluation.junit import format_junit_xml
from engine.evaluation.matrix import Variant, parse_matrix
from engine.evaluation.report import Report, VariantResult, get_report_path, read_report, strip_rows, write_report
from engine.evaluation.suite import Suite, load_suites
from engine.execution.options import RunOptions, get_data_directory
from engine.execution.plan import read_environment
from engine.execution.sync import run_sync
from engine.language.diagnostics import suggest_name
from engine.language.errors import UsageError
from engine.language.values import Json
from engine.runtime.budget import BudgetTracker
from engine.runtime.model_resolver import list_model_aliases
from engine.runtime.program import LinkedProgram, Program

_MAX_REPEATS = 1_000


class _Task(Struct, frozen=True):
    suite: Suite
    rows: list[EvalRow]
    variant: Variant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine eval` to `parser`."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the machine file")
    add("names", nargs="*", metavar="EVAL", help="the evals to run (default: all)")
    add(
        "--matrix", action="append", default=[], metavar="KEY=A,B", help="compare values of model, an alias or an input"
    )
    add("--repeat", type=int, default=1, metavar="N", help="run each row N times")
    add("--limit", type=int, metavar="N", help="use only the first N rows")
    add("--min", action="append", default=[], metavar="SCORE=VALUE", help="exit with 1 if a mean is below VALUE")
    add("--save", type=Path, metavar="FILE", help="write the results, with every row, for --baseline")
    add("--baseline", type=Path, metavar="FILE", help="exit with 1 on a significant drop from these saved results")
    add("--no-cache", action="store_true", help="neither read nor write the response cache")
    add("--format", choices=("text", "json"), default="text", help="the format of standard output")
    add("--junit", type=Path, metavar="FILE", help="write the scores and gates as JUnit XML")
    add_concurrency_option(parser)
    add_input_option(parser)
    add_run_options(parser, with_ids=False)
    add_temporal_option(parser, "execute the rows and the judge machines on the workers of this Temporal server")
    parser.epilog = "--budget limits all rows, variants and judges together. --input overrides a column."


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine eval`, and return its exit code."""
    with apply_dotenv(arguments.file):
        with reserve_stdout():  # a Python tool may print at import time
            machine = api.load(arguments.file)
            linked_program = machine.linked_program
            suites = select_suites(linked_program.program, arguments.names)
        tasks = _plan_tasks(linked_program.program, suites, arguments)
        minimums = dict(_parse_minimum(option, suites) for option in arguments.min)
        baseline = _read_baseline(arguments.baseline, tasks) if arguments.baseline else None
        data_directory = get_data_directory({})
        programs = [linked_program, *(judge for suite in suites for judge in suite.judge_programs)]
        source_files = {path for program in programs for path in program.source_files}
        source_files |= {suite.spec.data.value for suite in suites}
        for option, path in (("--save", arguments.save), ("--junit", arguments.junit)):
            if path:
                validate_output_path(option, path, source_files, data_directory)
        if not (arguments.quiet or arguments.events):
            print_diagnostics(machine.warnings, sys.stderr)
        options: RunOptions = {**parse_run_options(arguments), "cache": not arguments.no_cache}
        tracker = create_shared_tracker(options, "the evaluation")
        with open_checkpoint(
            data_directory, source_files, _describe_settings(linked_program, tasks, arguments)
        ) as checkpoint:
            variants = _execute_tasks(linked_program, tasks, checkpoint, tracker, options, arguments)
            report = _build_report(checkpoint.evaluation_id, linked_program.program, variants, minimums, baseline)
            write_report(get_report_path(data_directory, report.id), report)
            unfinished_count = sum(variant.unfinished_count for variant in variants)
            if not unfinished_count:
                checkpoint.mark_finished()
    _write_outputs(report, arguments)
    if unfinished_count:
        return _report_unfinished_runs(unfinished_count, tracker)
    return EXIT_SUCCESS if all(gate.passed for gate in report.gates) else EXIT_FAILURE


def select_suites(program: Program, names: Sequence[str]) -> list[Suite]:
    """Return the evals called `names`, or all if that is empty. Raises `UsageError` if one does not exist."""
    suites = {suite.spec.name: suite for suite in load_suites(program)}
    if not suites:
        example = "evals: [{eval: accuracy, data: ./rows.csv, scores: {correct: output.answer == row.answer}}]"
        raise UsageError(f"{program.machine.path.name} has no `evals`; add, for example, `{example}`")
    for name in set(names) - suites.keys():
        raise UsageError(f"there is no eval `{name}`: {suggest_name(name, suites, 'evals')}")
    return [suite for name, suite in suites.items() if name in names or not names]


def _plan_tasks(program: Program, suites: Sequence[Suite], arguments: argparse.Namespace) -> list[_Task]:
    if not 1 <= arguments.repeat <= _MAX_REPEATS:
        raise UsageError(f"--repeat must be from 1 to {_MAX_REPEATS:,}, not {arguments.repeat}")
    if arguments.limit is not None and arguments.limit < 1:
        raise UsageError(f"--limit must be at least 1, not {arguments.limit}")
    inputs = read_inputs(program.inputs, None, arguments.input)
    validate_shared_inputs(program.inputs, inputs)
    variants = [replace(variant, inputs=inputs | variant.inputs) for variant in parse_matrix(program, arguments.matrix)]
    aliases = parse_run_options(arguments)["models"]
    known_aliases = [
        alias
        for candidate in (program, *(judge.program for suite in suites for judge in suite.judge_programs))
        for alias in list_model_aliases(candidate)
    ]
    for alias in aliases.keys() - known_aliases:
        raise UsageError(
            f"there is no model alias `{alias}` to replace: {suggest_name(alias, known_aliases, 'aliases')}"
        )
    tasks: list[_Task] = []
    for suite in suites:
        rows = suite.read_rows(variants[0].inputs, arguments.limit and min(arguments.limit, sys.maxsize))
        tasks += [_Task(suite, rows, variant) for variant in variants]
    return tasks


def _parse_minimum(option: str, suites: Sequence[Suite]) -> tuple[str, float]:
    name, _, text = option.rpartition("=")
    try:
        minimum = float(text)
    except ValueError:
        minimum = math.nan
    if not (name and math.isfinite(minimum)):
        raise UsageError(f"invalid --min {option!r}: expected SCORE=VALUE, such as correct=0.9")
    if name not in (names := [score for suite in suites for score in suite.scorers]):
        raise UsageError(f"--min names no score `{name}`: {suggest_name(name, names, 'scores')}")
    return name, minimum


def _read_baseline(path: Path, tasks: Sequence[_Task]) -> Baseline:
    baseline = Baseline(read_report(path), str(path))
    for task in tasks:
        baseline.validate_variant(task.suite.spec.name, task.variant.settings, task.rows, list(task.suite.scorers))
    return baseline


def _describe_settings(linked_program: LinkedProgram, tasks: Sequence[_Task], arguments: argparse.Namespace) -> Json:
    """Return what, apart from the files, makes two commands the same evaluation. A budget or a gate does not."""
    return [
        [(task.suite.spec.name, task.variant) for task in tasks],
        [arguments.repeat, arguments.limit, arguments.no_cache, arguments.temporal, arguments.model],
        [ascii(arguments.workspace), ascii(os.environ.get("ENGINE_MODEL")), ascii(read_environment(linked_program))],
    ]


def _execute_tasks(
    linked_program: LinkedProgram,
    tasks: Sequence[_Task],
    checkpoint: Checkpoint,
    tracker: BudgetTracker,
    options: RunOptions,
    arguments: argparse.Namespace,
) -> list[VariantResult]:
    concurrency = resolve_concurrency(arguments)
    quiet = arguments.quiet or arguments.events
    progress = EvaluationProgress(quiet)
    # The progress bar needs only warnings, which do not justify polling a cluster for every row's events.
    on_event = write_row_event if arguments.events else None if arguments.temporal or quiet else progress.handle_event

    async def evaluate_tasks() -> list[VariantResult]:
        cluster = await connect_cluster(arguments.temporal, tracker) if arguments.temporal else None
        runner = cluster or await create_runner(None, tracker)
        fetch_run = cluster.reader.fetch_run if cluster else None
        evaluation_id = checkpoint.evaluation_id
        evaluator = Evaluator(evaluation_id, runner, tracker, options, concurrency, fetch_run, progress, on_event)
        try:
            for task in tasks:
                await evaluator.preflight(linked_program, task.suite, task.variant)
        except UsageError:
            if not checkpoint.is_resumed:
                checkpoint.mark_finished()
            raise
        if checkpoint.is_resumed and not quiet:
            print_message(f"resuming {evaluation_id}", "dim")
        return [
            await evaluator.evaluate_rows(linked_program, task.suite, task.rows, task.variant, arguments.repeat)
            for task in tasks
        ]

    gc.set_threshold(50_000)  # startup defers garbage collection, but here garbage grows with the row count
    try:
        with reserve_stdout(), progress:
            return run_sync(evaluate_tasks())
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("repeat the command to resume")
        raise


def _build_report(
    evaluation_id: str,
    program: Program,
    variants: list[VariantResult],
    minimums: dict[str, float],
    baseline: Baseline | None,
) -> Report[VariantResult]:
    comparisons, gates, notes = baseline.compare_variants(variants) if baseline else ([], [], [])
    return Report(
        id=evaluation_id,
        machine=program.machine.name,
        file=str(program.machine.path),
        finished=time.time(),
        variants=variants,
        comparisons=[*compare_variants(variants), *comparisons],
        gates=[*check_completion(variants), *check_minimums(variants, minimums), *gates],
        notes=notes,
    )


def _write_outputs(report: Report[VariantResult], arguments: argparse.Namespace) -> None:
    if arguments.format == "json":
        print_json(strip_rows(report))
        if not arguments.events:
            print_gates(report, sys.stderr)
    else:
        print_report(report)
    if arguments.junit:
        write_file(arguments.junit, format_junit_xml(report))
    if not arguments.save:
        return
    failed_gates = [gate for gate in report.gates if not gate.passed]
    if any(gate.name == COMPLETION_GATE for gate in failed_gates):
        print_message(f"{arguments.save} was not written, because the evaluation is incomplete", "yellow")
    elif failed_gates and arguments.baseline and arguments.baseline.resolve() == arguments.save.resolve():
        print_message(f"the baseline {arguments.save} was not replaced, because a gate failed", "yellow")
    else:
        write_report(arguments.save, report)


def _report_unfinished_runs(count: int, tracker: BudgetTracker) -> int:
    runs = format_count(count, "run")
    if error := find_budget_error(tracker):
        print_message(f"{error.message}, with {runs} unfinished; repeat the command with a larger --budget", "cyan")
        return EXIT_FAILURE
    print_message(f"{runs} paused; `engine runs` lists them; after replying, repeat the command", "cyan")
    return EXIT_PAUSED
