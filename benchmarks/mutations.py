"""Measures how many mutations of the example machines `check` detects, and how many false positives it reports.

A machine's own tests, run with the check skipped, determine whether an edit broke it.
"""

import argparse
import asyncio
import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from edits import MachineEdit, iter_mutations, iter_refactorings, replace_word
from msgspec import Struct

from engine import api
from engine.language.diagnostics import DiagnosticReport
from engine.language.document import parse_data
from engine.language.sources import SourceCache
from engine.language.values import Json
from engine.testing.cases import TestConfig, run_test_case
from engine.tools.linker import Linker

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "machines"

type TestStatus = Literal["passed", "failed", "unloadable"]


class EditTrial(Struct, frozen=True):
    """The results of testing and checking one edited machine."""

    file_name: str
    edit: MachineEdit
    is_mutation: bool
    test_status: TestStatus
    severity: str | None  # the highest that `check` reported


def run_trials(path: Path) -> Iterator[EditTrial]:
    """Test and check each edit of the machine at `path`, which is overwritten during iteration and then restored."""
    original_text = path.read_text(encoding="utf-8")
    machine = parse_data(original_text, path.name)
    if run_tests(machine, path) != "passed":
        raise SystemExit(f"the tests of {path.name} must exist and pass before it is edited")
    for is_mutation, edits in ((True, iter_mutations(machine)), (False, iter_refactorings(machine))):
        for edit in edits:
            yield EditTrial(path.name, edit, is_mutation, classify_edit(edit, path), run_check(edit.machine, path))
    path.write_text(original_text, encoding="utf-8")


def classify_edit(edit: MachineEdit, path: Path) -> TestStatus:
    """Run the tests. If they fail after a rename, retry with the new name, in case only the tests used the old one."""
    status = run_tests(edit.machine, path)
    if status != "failed" or edit.rename is None:
        return status
    with_renamed_tests = edit.machine | {"verifies": replace_word(edit.machine["verifies"], *edit.rename)}
    return "passed" if run_tests(with_renamed_tests, path) == "passed" else "failed"


def write_machine(machine: Json, path: Path) -> None:
    """Write `machine` as JSON, with integer and boolean keys unquoted so that `match` arms keep their type."""
    text = re.sub(r'(?m)^( *)"(\d+|true|false)":', r"\1\2:", json.dumps(machine, indent=1))
    path.write_text(text, encoding="utf-8")


def run_tests(machine: Json, path: Path) -> TestStatus:
    write_machine(machine, path)
    report = DiagnosticReport()
    linked = Linker(SourceCache(), report).link(path)
    if linked is None or report.has_errors:
        return "unloadable"
    cases = linked.program.machine.cases
    try:
        has_failures = any(asyncio.run(run_test_case(linked, case, TestConfig())).failures for case in cases)
    except Exception:  # the interpreter assumes a checked machine, so an unchecked one can raise anything
        return "failed"
    return "passed" if cases and not has_failures else "failed"


def run_check(machine: Json, path: Path) -> str | None:
    """Return the highest severity that `check` reports, or None."""
    write_machine(machine, path)
    return min((diagnostic.severity for diagnostic in api.check(path)), default=None)  # "error" sorts first


def print_report(trials: list[EditTrial], verbose: bool) -> None:
    failed, unloadable, survived = (
        [trial for trial in trials if trial.is_mutation and trial.test_status == status]
        for status in ("failed", "unloadable", "passed")
    )
    refactorings = [trial for trial in trials if not trial.is_mutation and trial.test_status != "failed"]
    print_table(
        {
            "Mutations that fail the tests": failed,
            "Mutations that do not load": unloadable,
            "Mutations that pass the tests": survived,
            "Valid refactorings": refactorings,
        }
    )
    missed = [trial for trial in failed if not trial.severity]
    false_positives = [trial for trial in refactorings if trial.severity]
    for label, total in (("that break a machine", len(failed + unloadable)), ("that load and then fail", len(failed))):
        print(f"detected {total - len(missed)} of the {total} mutations {label}: {1 - len(missed) / max(total, 1):.1%}")
    print(f"{len(false_positives)} false positives in {len(refactorings)} valid refactorings")
    if verbose:
        print_trials("missed", missed)
        print_trials("false positive", false_positives)
        print_trials("passes, with a diagnostic", [trial for trial in survived if trial.severity])


def print_table(groups: dict[str, list[EditTrial]]) -> None:
    print(f"{'':30}{'edits':>8}{'error':>8}{'warning':>8}{'none':>8}")
    for title, trials in groups.items():
        print_row(title, trials)
        for kind in dict.fromkeys(trial.edit.kind for trial in trials):
            print_row(f"  {kind}", [trial for trial in trials if trial.edit.kind == kind])


def print_row(title: str, trials: list[EditTrial]) -> None:
    counts = Counter(trial.severity for trial in trials)
    print(f"{title:30}{len(trials):8}{counts['error']:8}{counts['warning']:8}{counts[None]:8}")


def print_trials(label: str, trials: list[EditTrial]) -> None:
    for trial in trials:
        print(f"{label}: {trial.file_name}: {trial.edit.kind}: {trial.edit.description}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="files in the directory (default: all of its machines)")
    parser.add_argument("--directory", type=Path, default=EXAMPLES_DIRECTORY, help="the directory of machines")
    parser.add_argument("--verbose", action="store_true", help="list each miss and false positive")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        working_copy = shutil.copytree(options.directory, Path(temporary_directory).resolve() / "machines")
        paths = [working_copy / name for name in options.names] or sorted(working_copy.rglob("*.yaml"))
        print_report([trial for path in paths for trial in run_trials(path)], options.verbose)


if __name__ == "__main__":
    main()
