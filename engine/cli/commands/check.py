"""Report the errors, warnings and worst case of each machine without running it. Warnings alone exit with 0."""

import argparse
import sys
from pathlib import Path

from msgspec.structs import asdict

from engine.analysis.models import find_undefined_aliases
from engine.analysis.worst_case import WorstCase, compute_worst_case
from engine.cli import EXIT_SUCCESS, EXIT_USAGE
from engine.cli.discovery import find_machine_files
from engine.cli.environment import apply_dotenv
from engine.cli.terminal.output import (
    format_count,
    print_diagnostics,
    print_json,
    print_message,
    reserve_stdout,
)
from engine.execution.loader import load_machine
from engine.language.diagnostics import Diagnostic, Position, format_names
from engine.language.errors import UsageError
from engine.language.nodes import Capability, PermissionRule, SandboxGrant
from engine.language.sources import shorten_path
from engine.language.values import Json
from engine.runtime.program import Program
lazy from engine.evaluation.suite import check_suites


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine check` to `parser`."""
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="machine files and directories (default: the current directory)",
    )
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="output format; json lists only the diagnostics"
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine check`, and return its exit code."""
    files = find_machine_files(arguments.paths)
    with reserve_stdout():  # a Python tool may print at import time
        checked = {file: _check_file(file) for file in files}
    programs = {file: program for file, (program, _) in checked.items() if program}
    unique_diagnostics = {diagnostic for _, file_diagnostics in checked.values() for diagnostic in file_diagnostics}
    if len(programs) == len(files):  # otherwise an invalid machine may be the caller that defines an alias
        unique_diagnostics.update(find_undefined_aliases(programs.values()))
    diagnostics = sorted(unique_diagnostics)
    error_count = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
    if arguments.format == "json":
        print_json(list(map(_serialize_diagnostic, diagnostics)))
    else:
        print_diagnostics(diagnostics, sys.stdout)
        for file, program in programs.items():
            print_message(f"{shorten_path(file)}: {_format_worst_case(compute_worst_case(program))}", stream=sys.stdout)
        machines = format_count(len(files), "machine")
        counts = f"{format_count(error_count, 'error')}, {format_count(len(diagnostics) - error_count, 'warning')}"
        print_message(f"checked {machines}: {counts}", "red" if error_count else "green", sys.stdout)
    return EXIT_USAGE if error_count else EXIT_SUCCESS


def _check_file(file: Path) -> tuple[Program | None, list[Diagnostic]]:
    """Return the program, or None if it has errors, and its diagnostics."""
    try:
        with apply_dotenv(file):
            result = load_machine(file)
    except UsageError as error:
        start = Position(str(file), 1, 1)
        return None, [Diagnostic(start, "error", "unreadable", error.message, "specify a UTF-8 machine file")]
    if result.has_errors:
        return None, result.diagnostics
    program = result.require_program().program
    if not program.machine.evals:
        return program, result.diagnostics
    with apply_dotenv(file):
        return program, [*result.diagnostics, *check_suites(program)]


def _format_worst_case(worst_case: WorstCase) -> str:
    calls = (
        f"at most {format_count(worst_case.model_calls, 'model call')}" if worst_case.model_calls else "no model calls"
    )
    capabilities = [_format_capability(capability, rule) for capability, rule in worst_case.capabilities.items()]
    if "shell" in worst_case.capabilities and worst_case.sandbox:
        capabilities += _format_sandbox_grant(worst_case.sandbox)
    if worst_case.calls_python:
        capabilities.append("Python code")
    limit = " (bounded only by its budget)" if worst_case.is_capped_by_budget else ""
    return f"{calls}{limit}; reaches {', '.join(capabilities) or 'no capability'}"


def _format_capability(capability: Capability, rule: PermissionRule) -> str:
    if isinstance(rule, tuple):
        return f"{capability} ({format_names(rule)})"
    return capability + {"ask": " (asks first)", "sandbox": " (sandboxed)"}.get(rule, "")


def _format_sandbox_grant(grant: SandboxGrant) -> list[str]:
    paths_by_access = {"read": grant.read, "write": grant.write}
    parts = [f"sandbox {access} ({format_names(paths)})" for access, paths in paths_by_access.items() if paths]
    return [*parts, "sandbox network"] if grant.network else parts


def _serialize_diagnostic(diagnostic: Diagnostic) -> Json:
    fields = asdict(diagnostic)
    return asdict(fields.pop("position")) | {"file": shorten_path(diagnostic.position.file)} | fields
