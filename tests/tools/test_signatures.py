"""Schemas, arguments and results of Python tools that use pydantic's features."""

import functools
import subprocess
import sys
import traceback
from textwrap import dedent

import pytest

import engine
from engine.language import limits
from engine.tools.python import load_python_tool
from engine.tools.signatures import ToolSignature
from support.machines import write_test_file
from support.run_cases import ExpectedError, assert_run_result, parametrize_cases

PRELUDE = """
import collections, dataclasses, datetime, decimal, functools, math, typing
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Literal, NotRequired, TypedDict, Unpack
import pydantic
from pydantic import BaseModel, Field

class Patch(BaseModel):
    name: str | None = None
    age: int = 3

class Node(BaseModel):
    title: str
    children: list[Node] = []

class Card(BaseModel):
    kind: Literal["card"]

class Bank(BaseModel):
    kind: Literal["bank"]
"""


def assert_call_result(source, arguments, expected):
    write_test_file(PRELUDE + dedent(source), "tools.py")
    machine = "inputs: {arguments: any}\nsteps: [{call: './tools.py:f', with: '{{ input.arguments }}'}]"
    assert_run_result(machine, expected, inputs={"arguments": arguments})


@parametrize_cases(
    {
        "constraint": ("def f(x: Annotated[int, Field(gt=0)]): ...", {"x": -5}, ExpectedError("input", "`x`")),
        "constraint in a default": ("def f(x: int = Field(1, gt=0)): ...", {"x": 0}, ExpectedError("input", "`x`")),
        "Field default": ("def f(x: str = Field(default='a')): return x", {}, {"result": "a"}),
        "default factory": ("def f(x: list[int] = Field(default_factory=list)): return x", {}, {"result": []}),
        "required Field": ("def f(x: str = Field(description='X')): ...", {}, ExpectedError("input", "required")),
        "default is not validated": (
            "def f(x: Annotated[str, Field(min_length=1)] = ''): return [x]",
            {},
            {"result": [""]},
        ),
        "default is not copied": ("D = []\ndef f(x: list = D): return x is D", {}, {"result": True}),
        "alias": ("def f(from_: Annotated[str, Field(alias='from')]): return from_", {"from": "a"}, {"result": "a"}),
        "reserved names": (
            "def f(_a: int, json: list, self: int): return _a",
            {"_a": 1, "json": [], "self": 2},
            {"result": 1},
        ),
        "unset fields": (
            "def f(x: Patch): return x.model_dump(exclude_unset=True)",
            {"x": {"name": "a"}},
            {"name": "a"},
        ),
        "discriminated union": (
            "def f(x: Annotated[Card | Bank, Field(discriminator='kind')]): return type(x).__name__",
            {"x": {"kind": "bank"}},
            {"result": "Bank"},
        ),
        "strict model": (
            "class M(BaseModel, strict=True):\n  day: datetime.date\ndef f(x: M): return x.day.year",
            {"x": {"day": "2027-01-02"}},
            {"result": 2027},
        ),
        "recursive model": (
            "def f(x: Node) -> list[Node]: return x.children",
            {"x": {"title": "a", "children": [{"title": "b"}]}},
            {"result": [{"title": "b", "children": []}]},
        ),
        "invalid recursive model": (
            "def f(x: Node): ...",
            {"x": {"title": "a", "children": [{}]}},
            ExpectedError("input", "required"),
        ),
        "validator that crashes": (
            "def f(x: Annotated[int, pydantic.AfterValidator(lambda x: 1 / x)]): ...",
            {"x": 0},
            ExpectedError("tool", "ZeroDivisionError"),
        ),
        "bytes are Base64": ("def f(x: bytes): return [len(x), x]", {"x": "+/8="}, {"result": [2, "+/8="]}),
        "typed keywords": ("def f(**x: datetime.date): return x['a'].year", {"a": "2027-01-02"}, {"result": 2027}),
        "unpacked keywords": (
            "class K(TypedDict):\n  a: int\n  b: NotRequired[int]\ndef f(**x: Unpack[K]): return x",
            {"a": 1},
            {"a": 1},
        ),
        "partial": ("f = functools.partial(lambda a, b, c: [a, b, c], 1, c=3)", {"b": 2}, {"result": [1, 2, 3]}),
        "keyword bound by a partial": (
            "f = functools.partial(lambda key: key, key='k')",
            {"key": "x"},
            ExpectedError("input", "unknown"),
        ),
        "async callable instance": (
            "class F:\n  async def __call__(self, x: 'Patch') -> int: return x.age\nf = F()",
            {"x": {}},
            {"result": 3},
        ),
        "decorated function": (
            "@functools.cache\ndef f(x: 'decimal.Decimal'): return x * 2",
            {"x": "0.1"},
            {"result": "0.2"},
        ),
    }
)
def test_arguments_are_validated_and_converted(case):
    assert_call_result(*case)


@parametrize_cases(
    {
        "serialization alias": (
            "class M(BaseModel):\n  a: int = Field(serialization_alias='A')\ndef f() -> M: return M(a=1)",
            {"A": 1},
        ),
        "serializer in the annotation": (
            "def f() -> Annotated[int, pydantic.PlainSerializer(hex, return_type=str)]: return 255",
            {"result": "0xff"},
        ),
        "str subclass": ("class S(str): ...\ndef f(): return S('ab')", {"result": "ab"}),
        "containers": (
            "def f(): return {1: range(2), 'b': {'y', 'x'}, 'c': collections.deque([1]), 'd': map(str, [1])}",
            {"1": [0, 1], "b": ["x", "y"], "c": [1], "d": ["1"]},
        ),
        "pydantic type": ("def f(): return pydantic.HttpUrl('http://a.example/')", {"result": "http://a.example/"}),
        "annotation for type checkers": ("def f() -> Mapping[str, int]: return {'a': 1}", {"a": 1}),
        "generator that reuses its item": (
            "def f() -> Iterator[dict]:\n  row = {}\n  for row['n'] in (1, 2): yield row",
            {"result": [{"n": 1}, {"n": 2}]},
        ),
        "bare iterator annotation": ("def f() -> typing.Iterator: yield 1", {"result": [1]}),
        "async generator": ("async def f() -> AsyncIterator[int]: yield 1", {"result": [1]}),
        "generator that raises": ("def f(): yield 1 / 0", ExpectedError("tool", "`f` raised ZeroDivisionError")),
        "infinity": ("def f(): return {'a': [math.inf]}", ExpectedError("tool", "`inf` has no JSON form")),
        "NaN in an untyped field": (
            "class M(BaseModel):\n  a: dict\ndef f(): return M(a={'b': math.nan})",
            ExpectedError("tool", "`nan`"),
        ),
        "secret": ("def f(): return pydantic.SecretStr('a')", ExpectedError("tool", "would become a mask")),
        "secret under an annotation": (
            "def f() -> list[pydantic.SecretStr]: return [pydantic.SecretStr('a')]",
            ExpectedError("tool", "would become a mask"),
        ),
        "secret field": (
            "class M(BaseModel):\n  a: pydantic.SecretBytes\ndef f() -> M: return M(a=b'a')",
            ExpectedError("tool", "would become a mask"),
        ),
        "text that equals the mask": (
            "class M(BaseModel):\n  a: str\ndef f(): return M(a='*' * 10)",
            {"a": "*" * 10},
        ),
        "colliding keys": ("def f(): return {1: 'a', '1': 'b'}", ExpectedError("tool", "same JSON form")),
        "unknown iterable": (
            "class T:\n  def __iter__(self): return iter('ab')\ndef f(): return T()",
            ExpectedError("tool", "`T` has no"),
        ),
        "BaseException": ("def f(): raise BaseException('panic')", ExpectedError("tool", "BaseException: panic")),
        "GeneratorExit": ("def f(): raise GeneratorExit", ExpectedError("tool", "GeneratorExit")),
        "async GeneratorExit": ("async def f(): raise GeneratorExit", ExpectedError("tool", "GeneratorExit")),
        "async SystemExit": ("async def f(): raise SystemExit", ExpectedError("tool", "SystemExit")),
    }
)
def test_result_is_faithful_or_an_error(case):
    assert_call_result(case[0], {}, case[1])


def test_endless_generator_stops_at_output_limit(monkeypatch):
    monkeypatch.setattr(limits, "TOOL_OUTPUT_BYTES", 100)
    assert_call_result("def f():\n  while True: yield 1", {}, ExpectedError("tool", "limit"))


def test_base_exception_fails_concurrent_branch():
    write_test_file("def f(): raise BaseException('panic')", "tools.py")
    machine = "- {for_each: range(4), concurrency: 2, do: {call: './tools.py:f'}}"
    assert_run_result(machine, ExpectedError("tool", "panic"))


def test_non_finite_input_is_rejected():
    machine = engine.load(write_test_file("inputs: {x: any}\nsteps: [{compute: 1}]"))
    with pytest.raises(engine.UsageError, match="`inf` has no JSON form"):
        machine.run({"x": float("inf")})


def test_schema_has_descriptions_and_constraints(tmp_path):
    source = '''
        def f(a: Annotated[int, Field(gt=0, description="A")], b: Annotated[str, "B"], c: Patch):
            """Do it.

            Args:
                a: Overridden.
                c: C
            """
    '''
    write_test_file(PRELUDE + dedent(source), "tools.py")
    assert load_python_tool("./tools.py:f", tmp_path).inputs.properties == {
        "a": {"type": "integer", "exclusiveMinimum": 0, "description": "A"},
        "b": {"type": "string", "description": "B"},
        "c": {
            "type": "object",
            "description": "C",
            "properties": {
                "name": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                "age": {"type": "integer", "description": "(default: 3)"},
            },
        },
    }


def test_machine_without_python_tool_does_not_import_pydantic():
    write_test_file("inputs: {x: any}\nsteps: [{call: std/glob, with: {pattern: '*'}}]", "m.yaml")
    script = "import sys, engine; engine.load('m.yaml').run({'x': (1,)}); sys.exit('pydantic_core' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("argument", "has_cause"), [("text", False), ("'other'", True)])
def test_traceback_keeps_cause_unless_it_shows_secret(argument, has_cause, monkeypatch):
    monkeypatch.setenv("TOKEN", secret := "swordfish-0123456789")
    write_test_file(f"def f(text: str): raise BaseException({argument})", "tools.py")
    machine = "secrets: [TOKEN]\nsteps: [{call: './tools.py:f', with: {text: '{{ secrets.TOKEN }}'}}]"
    with pytest.raises(engine.EngineError) as raised:
        engine.load(write_test_file(machine)).run()
    text = "".join(traceback.format_exception(raised.value))
    assert secret not in text
    assert ('tools.py", line' in text) is has_cause


def test_defaults_filled_from_release_0_2_0_schema_are_accepted():
    """A run that 0.2.0 paused fills a partial's keywords from the schema in its snapshot."""
    signature = ToolSignature(functools.partial(lambda items, rate: None, rate=25))
    assert signature.convert_arguments({"items": [1], "rate": 25}) == {"items": [1], "rate": 25}
