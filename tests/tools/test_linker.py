"""Resolution of tool references."""

import pytest

import engine
from support.machines import write_test_file
from support.run_cases import assert_run_result


@pytest.mark.parametrize(
    ("reference", "message", "hint"),
    [
        ("std/read_fil", "unknown standard tool", "read_file"),
        ("read_file", "invalid tool reference", "std/read_file"),
        ("./iner.yaml", "iner.yaml", "inner.yaml"),
        ("./nowhere.py:f", "does not exist", "relative"),
        ("./tools.py:prize", "no function `prize`", "price"),
        ("./tools.py:RATE", "no function `RATE`", "price"),
        ("./tools.py:ordered", "positional-only", "annotate its parameters"),
        ("./tools.py:opaque", "not JSON-serializable", "annotate its parameters"),
        ("./tools.py:misspelt", "Strng", "annotate its parameters"),
        ("./tools.py:missing_attribute", "AttributeError", "annotate its parameters"),
        ("./tools.py:RATE.prize", "no function `RATE.prize`", "functions"),
        ("./panics.py:f", "BaseException: panic", "must be importable"),
        ("./broken.py:f", "SyntaxError", "must be importable"),
        ("./exits.py:f", "SystemExit", "must be importable"),
        ("no_such_package.module:f", "ModuleNotFoundError", "must be importable"),
    ],
)
def test_unresolved_reference_is_reported_with_hint(reference, message, hint):
    write_test_file("steps: [{compute: 1}]", "inner.yaml")
    write_test_file("def f(:", "broken.py")
    write_test_file("raise SystemExit", "exits.py")
    write_test_file("raise BaseException('panic')", "panics.py")
    tools = """
        import os
        def missing_attribute(a: os.Pth): ...
        RATE = 1
        class Socket: ...
        def price(): ...
        def ordered(a, /): ...
        def opaque(a: Socket): ...
        def misspelt(a: "Strng"): ...
    """
    write_test_file(tools, "tools.py")
    [diagnostic] = engine.check(write_test_file(f"steps:\n  - call: {reference}"))
    assert (diagnostic.code, diagnostic.position.line) == ("unknown-tool", 3)
    assert message in diagnostic.message
    assert hint in diagnostic.hint


def test_references_are_relative_to_their_own_file():
    for directory in ("a", "b"):
        write_test_file(f"def f(): return '{directory}'", f"{directory}/tools.py")
    write_test_file(
        "steps: [{id: local, call: './tools.py:f'}, {compute: {name: '{{ steps.local.result }}'}}]", "b/leaf.yaml"
    )
    branch = "steps: [{parallel: [{id: here, call: './tools.py:f'}, {id: there, call: ../b/leaf.yaml}]}]"
    write_test_file(branch, "a/branch.yaml")
    assert_run_result("- call: ./a/branch.yaml", {"here": {"result": "a"}, "there": {"name": "b"}})


def test_tool_file_can_import_sibling_modules():
    write_test_file("RATE = 21", "lib/linker_test_rates.py")
    write_test_file("from linker_test_rates import RATE\ndef f(): return RATE", "lib/tools.py")
    assert_run_result("- call: ./lib/tools.py:f", {"result": 21})


def test_installed_module_function_is_callable():
    assert_run_result("- {call: 'textwrap:dedent', with: {text: '  a'}}", {"result": "a"})


def test_check_does_not_call_tools(tmp_path):
    write_test_file("def f(): open('called', 'w')", "tools.py")
    assert engine.check(write_test_file("steps: [{call: './tools.py:f'}]")) == []
    assert not (tmp_path / "called").exists()


def test_error_in_called_machine_is_reported_once_in_its_own_file():
    write_test_file("steps: [{call: std/nothing}]", "inner.yaml")
    [diagnostic] = engine.check(write_test_file("steps: [{call: ./inner.yaml}, {call: ./x/../inner.yaml}]"))
    assert "inner.yaml:2:" in str(diagnostic)


def test_mutually_recursive_machines_link():
    write_test_file("steps: [{if: 1 > 2, call: ./case.yaml}, {compute: {reached: true}}]", "inner.yaml")
    assert_run_result("- call: ./inner.yaml", {"reached": True})
