"""Python functions as tools."""

from textwrap import dedent

import pytest

from engine.language import limits
from engine.tools.python import load_python_tool
from support.machines import write_test_file
from support.run_cases import ExpectedError, assert_run_result, parametrize_cases

PRELUDE = """
import dataclasses, datetime, enum, pathlib, sys, threading, typing
import pydantic

@dataclasses.dataclass
class Point:
    x: int
    y: int = 0

class Colour(enum.Enum):
    RED = "red"

class Order(pydantic.BaseModel):
    count: int

class Row(typing.TypedDict):
    name: str
"""


def write_tools_module(source):
    return write_test_file(PRELUDE + dedent(source), "tools.py")


def assert_call_result(source, arguments, expected):
    """Call `f` in `source`. `arguments` come from an input of type `any`, so they are validated only at run time."""
    write_tools_module(source)
    machine = "inputs: {arguments: any}\nsteps: [{call: './tools.py:f', with: {%s}}]"
    names = ", ".join(f"{name}: '{{{{ input.arguments.{name} }}}}'" for name in arguments)
    assert_run_result(machine % names, expected, inputs={"arguments": arguments})


@parametrize_cases(
    {
        "mapping is unchanged": ("def f(): return {'a': 1}", {"a": 1}),
        "non-mapping is wrapped in result": ("def f(): return [1]", {"result": [1]}),
        "None": ("def f() -> None: ...", {"result": None}),
        "async": ("async def f() -> int: return 1", {"result": 1}),
        "a dataclass": ("def f() -> Point: return Point(1)", {"x": 1, "y": 0}),
        "a pydantic model": ("def f() -> Order: return Order(count=1)", {"count": 1}),
        "a generator": ("def f(): yield from (1, 2)", {"result": [1, 2]}),
        "types with a standard JSON encoding": (
            "def f(): return (Colour.RED, datetime.date(2027, 1, 2), pathlib.PurePosixPath('a/b'), {1})",
            {"result": ["red", "2027-01-02", "a/b", [1]]},
        ),
        "unserializable value": ("def f(): return object()", ExpectedError("tool", "no JSON form")),
        "circular reference": ("def f():\n  a = []; a.append(a); return a", ExpectedError("tool")),
        "return type mismatch": ("def f() -> int: return 'one'", ExpectedError("tool", "must be integer")),
        "an exception": ("def f(): raise KeyError('sku')", ExpectedError("tool", "`f` raised KeyError: 'sku'")),
        "TimeoutError from the function": ("async def f(): raise TimeoutError", ExpectedError("tool", "TimeoutError")),
        "CancelledError from an awaited task": (
            "import asyncio\nasync def f():\n  job = asyncio.create_task(asyncio.sleep(9)); job.cancel(); await job",
            ExpectedError("tool", "CancelledError"),
        ),
        "SystemExit": ("def f(): sys.exit(3)", ExpectedError("tool", "SystemExit")),
        "StopIteration": ("def f(): next(iter([]))", ExpectedError("tool", "StopIteration")),
    }
)
def test_return_value_becomes_step_output_or_error(case):
    assert_call_result(case[0], {}, case[1])


@pytest.mark.parametrize(
    ("hint", "argument", "expected_repr"),
    [
        ("int", 2.0, "2"),
        ("float", 2, "2.0"),
        ("Point", {"x": 1}, "Point(x=1, y=0)"),
        ("list[Colour]", ["red"], "[<Colour.RED: 'red'>]"),
        ("Order", {"count": 1}, "Order(count=1)"),
        ("Row", {"name": "a"}, "{'name': 'a'}"),
        ("tuple[int, str]", [1, "a"], "(1, 'a')"),
        ("datetime.date", "2027-01-02", "datetime.date(2027, 1, 2)"),
        ("pathlib.PurePosixPath", "a", "PurePosixPath('a')"),
        ("int = None", None, "None"),
        ("int", "2", ExpectedError("input", "`x` must be integer")),
        ("int", True, ExpectedError("input", "`x` must be integer")),
        ("typing.Literal['a']", "b", ExpectedError("input", "must be one of")),
        ("Point", {}, ExpectedError("input", "`x.x` is required")),
        ("datetime.date", "soon", ExpectedError("input", "date")),
    ],
)
def test_arguments_are_converted_to_hinted_types(hint, argument, expected_repr):
    expected = expected_repr if isinstance(expected_repr, ExpectedError) else {"result": expected_repr}
    assert_call_result(f"def f(x: {hint}): return repr(x)", {"x": argument}, expected)


def test_var_keyword_parameter_accepts_any_name():
    assert_call_result("def f(a=1, **rest): return rest | {'a': a}", {"b": 2}, {"b": 2, "a": 1})


def test_schema_is_derived_from_hints_and_docstring(tmp_path):
    write_tools_module('''
        def f(sku: str, count: int = 1) -> float:
            """Prices an order.

            Args:
                sku: What is ordered.
            """
    ''')
    tool = load_python_tool("./tools.py:f", tmp_path)
    assert tool.description == "Prices an order."
    assert tool.inputs.required == ["sku"]
    assert tool.inputs.properties == {
        "sku": {"type": "string", "description": "What is ordered."},
        "count": {"type": "integer", "default": 1},
    }
    assert tool.outputs.properties == {"result": {"type": "number"}}


def test_function_cannot_mutate_step_output():
    write_tools_module("def f(items): items.append(2)")
    machine = """
        - {id: a, compute: [1]}
        - {call: "./tools.py:f", with: {items: "{{ steps.a }}"}}
        - compute: "{{ steps.a }}"
    """
    assert_run_result(machine, [1])


def test_blocking_functions_run_concurrently():
    write_tools_module("barrier = threading.Barrier(50)\ndef f(): barrier.wait(30)")
    assert_run_result("- {for_each: range(50), concurrency: 50, do: {call: './tools.py:f'}}", [{"result": None}] * 50)


def test_timeout_does_not_wait_for_blocking_function():
    write_tools_module("event = threading.Event()\ndef f(): event.wait(30)\ndef release(): event.set()")
    assert_run_result(
        "- {call: './tools.py:f', timeout: 0.02, idempotent: true, on_error: {call: './tools.py:release'}}",
        {"result": None},
    )


def test_oversized_result_is_an_error(monkeypatch):
    monkeypatch.setattr(limits, "TOOL_OUTPUT_BYTES", 100)
    assert_call_result("def f(): return 'x' * 100", {}, ExpectedError("tool", "limit"))
