"""Imports point one way between packages."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"language"},
    {"runtime"},
    {"ledger", "analysis", "tools", "models", "stdlib_tools"},
    {"tracing"},
    {"execution"},
    {"api", "inspection"},
    {"testing", "batch"},
    {"evaluation"},
    {"serve", "cluster", "lsp"},
    {"cli"},
]
RANKS = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}
PACKAGE_OF_MODULE = {"__init__": "api", "__main__": "cli"}
SOURCES = sorted(path.relative_to(ROOT) for top in ("engine", "stdlib_tools") for path in (ROOT / top).rglob("*.py"))


def get_package(module):
    name = [*module.split("."), "__init__"][1]
    return PACKAGE_OF_MODULE.get(name, name)


def iter_imports(source, parent):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), parent)
            for module in (f"{base}.{alias.name}" for alias in node.names):
                yield module if get_package(module) in RANKS else base


def find_violations(source, module):
    package = get_package(module)
    assert package in RANKS, f"add `{package}` to LAYERS"
    imports = iter_imports(source, module.rpartition(".")[0])
    imported_packages = {get_package(name) for name in imports if name.split(".")[0] == "engine"}
    return {imported for imported in imported_packages - {package} if RANKS[imported] >= RANKS[package]}


def test_every_module_imports_only_from_lower_layers():
    violations = {}
    for path in SOURCES:
        module = "engine." + ".".join(path.with_suffix("").parts).removeprefix("engine.")
        violations[module] = find_violations((ROOT / path).read_text(encoding="utf-8"), module)
    assert "engine.runtime.interpreter" in violations
    assert {module: packages for module, packages in violations.items() if packages} == {}


@pytest.mark.parametrize(
    ("source", "package"),
    [
        ("import engine", "api"),
        ("from engine import load", "api"),
        ("from engine import cli", "cli"),
        ("from ..execution.plan import RunPlan", "execution"),
        ("lazy from engine.models import profiles", "models"),
        ("def import_late():\n    import engine.models.chat", "models"),
    ],
)
def test_violation_is_detected_in_every_import_form(source, package):
    assert find_violations(source, "engine.tools.python") == {package}


def test_top_level_package_has_only_the_api_modules():
    assert sorted(path.name for path in (ROOT / "engine").glob("*.py")) == ["__init__.py", "__main__.py", "api.py"]
