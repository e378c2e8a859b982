"""Properties of the `machines/` directory as a whole."""

import re
import tomllib
from fnmatch import fnmatch
from pathlib import Path

from support.commands import run_cli

PYPROJECT_PATH = Path(__file__).parents[2] / "pyproject.toml"


def test_readme_links_every_machine_and_only_existing_files():
    readme = Path("machines/README.md").read_text(encoding="utf-8")
    linked_paths = {Path("machines", target) for target in re.findall(r"\]\(([\w/]+\.yaml)\)", readme)}
    assert linked_paths == {
        *Path("machines").glob("*.yaml"),
        *(path for path in Path("machines").glob("*/*.yaml") if path.stem == path.parent.name),
    }
    assert [path for path in re.findall(r"machines/[\w/.]+", readme) if not Path(path).exists()] == []


def test_examples_have_full_coverage_and_no_fuzz_findings():
    result = run_cli("test", "machines", "--min-coverage", "100", "--fuzz", "--fuzz-runs", "40")
    assert result.code == 0, result.out


def test_every_example_file_is_package_data():
    package_data = tomllib.loads(PYPROJECT_PATH.read_text(encoding="utf-8"))["tool"]["setuptools"]["package-data"]
    patterns = [pattern.removeprefix("**/") for pattern in package_data["*"] + package_data["engine.machines"]]
    files = [path for path in Path("machines").rglob("*") if path.is_file()]
    assert [path for path in files if not any(fnmatch(path.name, pattern) for pattern in patterns)] == []
