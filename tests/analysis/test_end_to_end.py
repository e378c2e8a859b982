"""End-to-end tests of the checker: its diagnostic codes, realistic machines, and its benchmarks."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import engine
from engine.language.values import to_json
from support.machines import run_cli_subprocess

ROOT = Path(__file__).parents[2]
MACHINES_DIRECTORY = Path(__file__).with_name("machines")
# The callables that report a diagnostic, each with the index of its `code` argument.
CODE_ARGUMENT_INDEXES = {
    "add_error": 1,
    "add_warning": 1,
    "InvalidTemplateError": 1,
    "add_tentative_error": 2,
    "Diagnostic": 2,
    "report_value_error": 0,
    "report_key_error": 0,
    "TypeCheckError": 0,
}
# The suffixes of the codes that are built in an f-string, by prefix.
CODE_SUFFIXES = {
    "unknown-": ["argument", "setting", "filter", "test", "method", "function"],
    "missing-": ["argument", "output"],
}
INDIRECTLY_PASSED_CODES = {"nesting"}


def iter_diagnostic_codes(file):
    for call in (node for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))) if isinstance(node, ast.Call)):
        index = CODE_ARGUMENT_INDEXES.get(getattr(call.func, "attr", None) or getattr(call.func, "id", None))
        match [] if index is None else call.args[index:]:
            case [ast.Constant(value=code), _, *_]:
                yield code
            case [ast.JoinedStr(values=[ast.Constant(value=prefix), _]), _, *_]:
                yield from (prefix + suffix for suffix in CODE_SUFFIXES[prefix])


def test_docs_list_exactly_the_reported_codes():
    files = [
        file for package in ("language", "analysis", "tools") for file in (ROOT / "engine" / package).rglob("*.py")
    ]
    reported = {
        code for file in (*files, ROOT / "engine/cli/commands/check.py") for code in iter_diagnostic_codes(file)
    }
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/check.md").read_text(encoding="utf-8"), re.MULTILINE)
    documented = {code for row in rows for code in re.findall(r"`([a-z-]+)`(?=,|$)", row)}
    assert documented == reported | INDIRECTLY_PASSED_CODES


def test_realistic_machines_pass_check_and_their_tests():
    assert run_cli_subprocess("check", "--format", "json", MACHINES_DIRECTORY).stdout.strip() == "[]"
    assert run_cli_subprocess("test", MACHINES_DIRECTORY).returncode == 0


def test_mutation_benchmark_has_high_detection_rate_and_no_false_positives():
    command = [sys.executable, ROOT / "benchmarks/mutations.py", "starter.yaml"]
    stdout = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    detected_count, mutation_count = map(int, re.search(r"detected (\d+) of the (\d+)", stdout).groups())
    assert detected_count >= 0.9 * mutation_count > 0
    assert re.search(r"^0 false positives in [1-9]", stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "build_machine"), runpy.run_path(str(ROOT / "benchmarks/check_speed.py"))["SHAPES"].items()
)
def test_speed_benchmark_machines_are_valid(name, build_machine):
    Path("large.yaml").write_text(to_json({"machine": "large", "inputs": {"question": "string"}} | build_machine(40)))
    assert engine.check("large.yaml") == [], name
