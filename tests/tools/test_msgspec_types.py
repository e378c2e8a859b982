"""Tools whose annotations use msgspec or attrs."""

import pytest

import engine

HEADER = """
from dataclasses import dataclass
from typing import Annotated
import attrs, msgspec, pydantic

Small = Annotated[int, msgspec.Meta(ge=1, le=9)]

class Line(msgspec.Struct, rename="camel"):
    item_count: Small = 1

    def __post_init__(self):
        if self.item_count == 7:
            raise ValueError("not seven")

@attrs.define
class Point:
    x: int = attrs.field(validator=attrs.validators.gt(0))

@dataclass
class Box:
    size: Small

class Mixed(pydantic.BaseModel):
    size: Small

class Tree(msgspec.Struct):
    children: list[Tree]
"""


def load_tool(directory, definition):
    (directory / "tools.py").write_text(f"{HEADER}\n{definition}")
    steps = "[{call: ./tools.py:tool, with: {value: '{{ input.value }}'}}]"
    (directory / "m.yaml").write_text(f"machine: m\ninputs: {{value: any}}\nsteps: {steps}")
    return engine.load(directory / "m.yaml")


@pytest.mark.parametrize(
    ("annotation", "valid", "expected", "invalid"),
    [
        ("Small", 3, "3", 10),
        ("Small = None", None, "None", 0),
        ("list[Small]", [1], "[1]", [1, 0]),
        ("dict[int, Small]", {"1": 2}, "{1: 2}", {"1": 0}),
        ("Line", {"itemCount": 2}, "Line(item_count=2)", {"itemCount": 7}),
        ("Point | None", {"x": 1}, "Point(x=1)", {"x": 0}),
        ("Box", {"size": 1}, "Box(size=1)", {"size": 10}),
    ],
)
def test_arguments_are_converted_and_constrained(tmp_path, annotation, valid, expected, invalid):
    machine = load_tool(tmp_path, f"def tool(value: {annotation}) -> str: return repr(value)")
    assert machine.run({"value": valid}, store=None).output == {"result": expected}
    with pytest.raises(engine.EngineError, match="bad input for `tool`"):
        machine.run({"value": invalid}, store=None)


def test_results_are_constrained(tmp_path):
    machine = load_tool(tmp_path, "def tool(value: int) -> Line: return Line(value)")
    assert machine.run({"value": 2}, store=None).output == {"itemCount": 2}
    with pytest.raises(engine.EngineError, match="returned something other than it declares"):
        machine.run({"value": 10}, store=None)


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [("Mixed", "combines msgspec"), ("Annotated[Small, pydantic.Field(gt=2)]", "combines"), ("Tree", "recursive")],
)
def test_unenforceable_annotations_fail_check(tmp_path, annotation, expected):
    with pytest.raises(engine.InvalidMachine, match=f"the parameter `value`.* {expected}"):
        load_tool(tmp_path, f"def tool(value: {annotation}): ...")
