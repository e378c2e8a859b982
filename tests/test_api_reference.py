"""The Python reference covers the public API, and that API is typed."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
from mypy import api as mypy_api

import engine
from engine.execution.options import RunOptions
from support.pages import PROJECT_ROOT


def list_undocumented(names, page="python.md"):
    text = re.sub(r"```.*?```", "", (PROJECT_ROOT / "docs" / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))
    return sorted(set(names) - documented)


def list_event_classes():
    base = engine.events.Event
    return [base, *(subclass for subclass in base.__subclasses__() if subclass.__module__ == base.__module__)]


def test_every_public_name_is_documented():
    methods = [name for name, _ in inspect.getmembers(engine.Machine, inspect.isfunction) if name[0] != "_"]
    events = [event_class.__name__ for event_class in list_event_classes()]
    assert list_undocumented([*engine.__all__, *methods, *events, *RunOptions.__optional_keys__]) == []


@pytest.mark.parametrize(
    "struct",
    [engine.Request, engine.Reply, engine.RunDetails, engine.Diagnostic, engine.Usage, *list_event_classes()],
    ids=lambda struct: struct.__name__,
)
def test_every_field_is_documented(struct):
    assert list_undocumented(struct.__struct_fields__) == []


def test_every_context_attribute_is_documented():
    assert list_undocumented([field.name for field in fields(engine.Context)], "python-tools.md") == []


def test_mypy_checks_deps(tmp_path, monkeypatch):
    monkeypatch.chdir(PROJECT_ROOT)  # shares the project's cache
    Path(tmp_path, "application.py").write_text("""import engine
class Services:
    user: str
def get_user(context: engine.Context[Services]) -> str:
    print(context.deps.name)
    return context.deps.user
machine: engine.Machine[Services] = engine.load("m.yaml")
machine.run(deps=Services())
machine.stream(deps="ann")
""")
    report, _, _ = mypy_api.run([str(tmp_path / "application.py")])
    assert re.findall(r"application.py:(\d+): error", report) == ["5", "9"], report
