"""The pytest plugin, run in a subprocess as in a user's project."""

import subprocess
import sys
from pathlib import Path

from support.machines import write_test_file

MACHINE = """\
machine: sums
steps: [{compute: {total: 2}}]
verifies:
  - {test: adds up, expect: {total: 2}}
  - {test: miscounts, expect: {total: 3}}
"""
IMPORT_CHECK_TEST = """
import sys
def test_heavy_modules_are_not_imported():
    assert "engine.testing.pytest_plugin" in sys.modules
    assert not {"engine.api", "jinja2", "msgspec", "yaml"} & set(sys.modules)
"""


def run_pytest(*options):
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", "-p", "no:cacheprovider", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_each_case_is_collected_as_test():
    Path("sums.YML").write_bytes(b"\xef\xbb\xbf" + MACHINE.replace("\n", "\r\n").encode())
    process = run_pytest("-v")
    assert "sums.YML::adds up PASSED" in process.stdout
    assert "1 failed, 1 passed" in process.stdout
    assert "sums.YML:5:32: `total` differs\n--- expected\n+++ actual\n-3\n+2" in process.stdout


def test_invalid_machine_is_collection_error_with_diagnostic():
    write_test_file(MACHINE.replace("{total: 2}}]", "'{{ nope }}'}]"))
    process = run_pytest()
    assert process.returncode == 2
    assert "case.yaml:2:23: error[" in process.stdout
    assert "engine/api.py" not in process.stdout


def test_unrelated_project_collects_nothing_and_imports_no_heavy_modules():
    write_test_file("machine: {image: ubuntu}\nsteps: [checkout]", "ci.yml")
    write_test_file("verifies: [a]\njob:\n  machine: big", "policy.yml")
    Path("binary.yaml").write_bytes(bytes(range(256)))
    write_test_file(IMPORT_CHECK_TEST, "test_own.py")
    process = run_pytest()
    assert (process.returncode, "collected 1 item\n" in process.stdout) == (0, True), process.stdout


def test_every_public_name_resolves_lazily():
    script = "import engine; print([name for name in engine.__all__ if not hasattr(engine, name)], engine.Reply)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "[] <class 'engine.runtime.pauses.Reply'>\n", process.stderr
