"""Search for examples, instructions and models that improve a machine's eval, and write the result as YAML."""

import argparse
import gc
import os
import sys
from pathlib import Path

from msgspec.structs import replace

from engine import api
from engine.batch.executor import create_shared_tracker
from engine.batch.writer import validate_output_path
from engine.cli import EXIT_FAILURE, EXIT_SUCCESS
from engine.cli.commands.batch import add_concurrency_option, resolve_concurrency, write_row_event
from engine.cli.commands.eval import select_suites
from engine.cli.environment import apply_dotenv
from engine.cli.run_options import add_run_options, create_runner, parse_run_options
from engine.cli.terminal.eval_report import EvaluationProgress
from engine.cli.terminal.optimize_report import build_json_report, print_outcome, print_split, print_trial_record
from engine.cli.terminal.output import print_diagnostics, print_json, reserve_stdout, write_file
from engine.evaluation.checkpoint import generate_evaluation_id
from engine.evaluation.dataset import Dataset
from engine.evaluation.evaluator import Evaluator
from engine.evaluation.optimization.candidate import Candidate
from engine.evaluation.optimization.search import HeldOutResult, Optimizer, SearchSpace, TrialRecord
from engine.evaluation.optimization.split import DataSplit, split_rows
from engine.evaluation.optimization.teacher import Teacher
from engine.evaluation.optimization.trials import TrialRunner
from engine.evaluation.suite import Suite
from engine.execution.options import get_data_directory
from engine.execution.sync import run_sync
from engine.language.diagnostics import format_names, suggest_name
from engine.language.errors import UsageError
from engine.runtime.budget import BudgetTracker
from engine.runtime.program import LinkedProgram, Program
from engine.tools.linker import MACHINE_SUFFIXES

_MAX_EXAMPLE_COUNT = 1_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine optimize` to `parser`."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the machine file")
    add("name", nargs="?", metavar="EVAL", help="the eval to improve, if there are several")
    add("--out", type=Path, required=True, metavar="FILE", help="the machine to write, in the directory of FILE")
    add("--score", metavar="NAME", help="the score to maximize (default: the eval's first)")
    add("--train", type=Path, metavar="FILE", help="the rows for the search; all the eval's rows are then test rows")
    add("--validation-rows", type=int, default=100, metavar="N", help="compare candidates on N rows (default: 100)")
    add("--examples", default="1,4,8", metavar="A,B", help="the example counts to try, or 0 (default: 1,4,8)")
    add("--teacher", metavar="MODEL", help="a stronger model, which rewrites instructions from the failures")
    add("--rewrites", type=int, default=3, metavar="N", help="the teacher's attempts per step (default: 3)")
    add("--models", default="", metavar="A,B", help="give each step the cheapest of these that holds the score")
    add("--format", choices=("text", "json"), default="text", help="the format of standard output")
    add_concurrency_option(parser)
    add_run_options(parser, with_ids=False)
    parser.epilog = "--budget limits the search and the final test together. The exit code is 1 if nothing is written."


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine optimize`, and return its exit code."""
    for option, count in (("--validation-rows", arguments.validation_rows), ("--rewrites", arguments.rewrites)):
        if count < 1:
            raise UsageError(f"{option} must be at least 1, not {count}")
    with apply_dotenv(arguments.file):
        with reserve_stdout():  # a Python tool may print at import time
            machine = api.load(arguments.file)
            program = machine.linked_program.program
            suite = _select_suite(program, arguments.name)
        split = _read_split(program, suite, arguments)
        original = _create_original(machine.linked_program, arguments)
        newline = "\r\n" if b"\r\n" in arguments.file.read_bytes() else "\n"  # or every line would differ
        if not (arguments.quiet or arguments.events):
            print_diagnostics(machine.warnings, sys.stderr)
        tracker = create_shared_tracker(parse_run_options(arguments), "the search")
        records: list[TrialRecord] = []
        gc.set_threshold(50_000)  # startup defers garbage collection, but here garbage grows with the row count
        try:
            with reserve_stdout():
                result = run_sync(_run_search(original, suite, split, tracker, records, arguments))
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("repeat the command; the responses so far are cached")
            raise
    files = result.optimized.candidate.files if result and result.is_improvement else {}
    for path, text in reversed(list(files.items())):  # the machine last, so that its example files exist
        write_file(path, text.replace("\n", newline))
    if arguments.format == "json":
        print_json(build_json_report(split, records, result, list(files), tracker.usage))
    else:
        print_outcome(result, list(files), tracker.usage)
    return EXIT_SUCCESS if files else EXIT_FAILURE


def _select_suite(program: Program, name: str | None) -> Suite:
    suites = select_suites(program, [name] if name else [])
    if len(suites) > 1:
        raise UsageError(f"name one eval after FILE: {format_names(suite.spec.name for suite in suites)}")
    return suites[0]


def _read_split(program: Program, suite: Suite, arguments: argparse.Namespace) -> DataSplit:
    training_rows = None
    if arguments.train:
        spec = replace(suite.spec, data=replace(suite.spec.data, value=arguments.train.absolute()))
        dataset = Dataset(spec, program)
        columns, _ = dataset.read_columns()
        if missing := [name for name in suite.column_schemas if name not in {*columns, *program.inputs.properties}]:
            raise UsageError(f"--train {arguments.train} has no column {format_names(missing)}, which a score reads")
        training_rows = dataset.read_rows(suite.column_schemas)
    return split_rows(suite.read_rows(), training_rows, arguments.validation_rows)


def _create_original(linked_program: LinkedProgram, arguments: argparse.Namespace) -> Candidate:
    machine = linked_program.program.machine
    output_path = Path(os.path.realpath(arguments.out))
    if output_path.parent != machine.path.parent or output_path.suffix not in MACHINE_SUFFIXES:
        raise UsageError(
            f"--out {arguments.out} must be a .yaml file in {machine.path.parent}, so that relative paths stay valid"
        )
    original = Candidate.from_original(linked_program, output_path)
    if not (steps := original.list_steps()):
        raise UsageError(f"{arguments.file} has no `ask` step of its own to optimize")
    sources = [*linked_program.source_files, *(spec.data.value for spec in machine.evals)]
    sources += [arguments.train] if arguments.train else []
    for path in (output_path, *map(original.get_examples_path, range(len(steps)))):
        validate_output_path("--out", path, sources, get_data_directory({}))
    return original


def _parse_example_counts(text: str) -> list[int]:
    valid_counts = {str(count): count for count in range(_MAX_EXAMPLE_COUNT + 1)}
    if not valid_counts.keys() >= set(items := _split_list(text)):
        raise UsageError(f"invalid --examples {text!r}: expected counts from 0 to {_MAX_EXAMPLE_COUNT}, such as 1,4,8")
    return [valid_counts[item] for item in items if valid_counts[item]]


def _split_list(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


async def _run_search(
    original: Candidate,
    suite: Suite,
    split: DataSplit,
    tracker: BudgetTracker,
    records: list[TrialRecord],
    arguments: argparse.Namespace,
) -> HeldOutResult | None:
    """Run the search, and append each change that it considers to `records`."""
    if (score_name := arguments.score or next(iter(suite.scorers))) not in suite.scorers:
        raise UsageError(f"--score names no score `{score_name}`: {suggest_name(score_name, suite.scorers, 'scores')}")
    options = parse_run_options(arguments)
    concurrency = resolve_concurrency(arguments)
    runner = await create_runner(None, tracker)
    teacher = Teacher(arguments.teacher, runner) if arguments.teacher else None
    example_counts = _parse_example_counts(arguments.examples)
    space = SearchSpace(example_counts, teacher, arguments.rewrites, _split_list(arguments.models))
    quiet = arguments.quiet or arguments.events
    progress = EvaluationProgress(quiet)
    on_event = write_row_event if arguments.events else None if quiet else progress.handle_event
    evaluator = Evaluator(generate_evaluation_id(), runner, tracker, options, concurrency, None, progress, on_event)

    def handle_record(record: TrialRecord) -> None:
        records.append(record)
        progress.close()
        if not quiet:
            print_trial_record(record)

    if not quiet:
        print_split(split, score_name)
    trial_runner = TrialRunner(evaluator, suite, score_name, tracker, concurrency)
    with progress:
        return await Optimizer(original, split, space, trial_runner, options, handle_record).optimize_machine()
