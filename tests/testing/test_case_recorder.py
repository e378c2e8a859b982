"""A case recorded from a real run passes as a test."""

import asyncio
from pathlib import Path
from textwrap import dedent, indent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import EngineError, Error, Message, ToolCall, Usage
from engine.language.document import parse_data
from engine.language.nodes import ModelSpec
from engine.language.values import json_equals
from engine.models.custom_client import CustomClientAdapter
from engine.runtime import budget
from engine.runtime.interpreter import interpret_program
from engine.runtime.live_handler import LiveHandler
from engine.runtime.model_resolver import ModelResolver
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.scope import MachineFrame, RunContext
from engine.testing import case_writer
from engine.testing.case_recorder import CaseRecorder
from support.commands import run_cli
from support.machines import FakeModel, load_test_machine, write_test_file

DELAY_TOOL_SOURCE = """
import asyncio
async def delay(seconds: float, fail: bool = False) -> dict:
    await asyncio.sleep(seconds)
    if fail:
        raise ValueError("requested failure")
    return {"slept": seconds}
"""
SCORER = "steps: [{id: judge, ask: Rate., returns: {score: integer}, ensure: [{that: output.score > 0}]}]"
AGENT = "steps: [{id: agent, ask: Look., tools: [std/read_file, std/glob]}]"


class DenyingPrompter:
    async def approve(self, tool, arguments):
        return False

    async def answer(self, prompt, returns):
        return {"text": "no"}


def build_tool_call_message(*calls):
    return Message("assistant", tool_calls=tuple(ToolCall(f"c{n}", *call) for n, call in enumerate(calls)))


def record_case(text, *replies):
    program = load_test_machine(text).linked_program.program
    redactor = Redactor({})

    async def run_and_record():
        backend = CustomClientAdapter(FakeModel(*replies, usage=Usage(60, 40)))
        live_handler = LiveHandler(
            backend, Path.cwd(), Path.cwd() / ".engine", frozenset(), redactor, prompter=DenyingPrompter()
        )
        recorder = CaseRecorder(live_handler)
        context = RunContext(recorder, redactor, {})
        frame = MachineFrame.create_root(context, program, ModelResolver(ModelSpec("openai:x")), ())
        tracker = budget.BudgetTracker(budget.merge_budgets(budget.DEFAULT_BUDGET, program.machine.budget))
        try:
            return recorder.format_case("recorded run", {}, await interpret_program(frame, {}, tracker), None)
        except EngineError as error:
            return recorder.format_case("recorded run", {}, None, error)

    return asyncio.run(run_and_record())


def assert_case_passes(text, case):
    result = run_cli("test", write_test_file(f"{text}\nverifies:\n{indent(case, '  ')}"))
    assert result.code == 0, result.out + result.err + case
    return parse_data(case, "case")[0]


@pytest.fixture(autouse=True)
def write_dependencies(isolate_environment):
    write_test_file(DELAY_TOOL_SOURCE, "delays.py")
    write_test_file("the notes", "notes.md")
    Path("dot.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(20))
    write_test_file(SCORER, "inner.yaml")
    write_test_file("steps: [{ask: Hi}]", "anonymous.yaml")


RUNS = {
    "repairs": (
        SCORER,
        ["prose", {"score": 0}, {"score": 2}],
        {"judge": [{"$text": "prose"}, {"score": 0}, {"score": 2}]},
    ),
    "no valid answer": (SCORER, [{"score": 0}] * 3, {"judge": {"score": 0}}),
    "a failing model": (SCORER, [Error("overloaded")], {"judge": {"$error": "overloaded"}}),
    "tool turns": (
        AGENT,
        [
            build_tool_call_message(("read_file", {"path": "notes.md"}), ("read_file", {"path": "gone"}), ("nope", {})),
            "",
            "Done.",
        ],
        None,
    ),
    "malformed arguments": (AGENT, [build_tool_call_message(("glob", {}, "{oops")), "Done."], None),
    "a denied path": (AGENT, [build_tool_call_message(("read_file", {"path": ".env"})), "Done."], None),
    "a prompt that is too long": (
        AGENT,
        [
            *[build_tool_call_message(("glob", {"pattern": letter * 900})) for letter in "abc"],
            Error("long", too_long=True),
            "S",
            "Done.",
        ],
        None,
    ),
    "a user prompt": ("steps: [{id: ok, ask_person: Fine?}]", [], {"ok": {"text": "no"}}),
    "a denial": ("steps: [{id: sh, call: std/shell, with: {command: ls}, on_error: continue}]", [], None),
    "an exit code": (
        "permissions: {shell: allow}\nsteps: [{call: std/shell, with: {command: exit 3}, on_error: continue}]",
        [],
        {"shell": {"stdout": "", "stderr": "", "exit_code": 3}},
    ),
    "a called machine": ("steps: [{id: outer, call: ./inner.yaml}]", [{"score": 1}], {"outer.judge": {"score": 1}}),
    "a called machine with a step that has no id": (
        "steps: [{call: ./anonymous.yaml}]",
        ["Yo"],
        {"anonymous": {"text": "Yo"}},
    ),
    "a machine with the same name as a step": (
        "steps: [{id: inner, ask: Hi}, {id: outer, call: ./inner.yaml}]",
        ["Yo", {"score": 1}],
        {"inner": {"text": "Yo"}, "outer": {"score": 1}},
    ),
    "branches that finish in reverse order": (
        "steps: [{for_each: '[0.02, 0]', concurrency: 2, do: ["
        "&delay {call: './delays.py:delay', with: {seconds: '{{ item }}'}}, *delay]}]",
        [],
        {"delay": [{"slept": 0.02}, {"slept": 0.02}, {"slept": 0}, {"slept": 0}]},
    ),
    "a later branch that fails first": (
        "steps: [{parallel: [{id: a, call: './delays.py:delay', with: {seconds: 60}},"
        " {id: b, call: './delays.py:delay', with: {seconds: 0, fail: true}}]}]",
        [],
        None,
    ),
    "a timeout": (
        "steps: [{id: a, call: './delays.py:delay', with: {seconds: 60}, timeout: 0.01, retry: 2}]",
        [],
        None,
    ),
    "a timer": ("steps: [{call: std/sleep, with: {seconds: 60}, timeout: 0.01, on_error: continue}]", [], {}),
    "a budget": (
        "budget: {tokens: 150}\nsteps: [{for_each: range(5), do: {id: say, ask: Hi}}]",
        ["a", "a"],
        {"say": {"text": "a", "$usage": {"tokens": 100}}},
    ),
    "an attachment": ("steps: [{id: see, ask: What?, attach: dot.png}]", ["A dot."], None),
    "no result": ("steps: [{compute: 1, if: 1 > 2}]", [], {}),
}


@pytest.mark.parametrize(("text", "replies", "expected_stubs"), RUNS.values(), ids=RUNS)
def test_recorded_case_passes(text, replies, expected_stubs):
    case = assert_case_passes(text, record_case(text, *replies))
    assert expected_stubs is None or case.get("assuming", {}) == expected_stubs


def test_comment_suggests_id_for_step_without_one():
    case = record_case("steps: [{ask: Hi}]", "Yo")
    assert case.startswith("# First give the step at case.yaml:2 `id: step_2_9`.\n")
    assert_case_passes("steps: [{id: step_2_9, ask: Hi}]", case)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
AMBIGUOUS_STRINGS = st.sampled_from(
    ["no", "1e3", "0o7", "{{ x }}", "<<", "a: b", "a #b", "a ", "\x85", "null", "-", "a\r\nb"]
)


@given(
    st.recursive(
        SCALARS | AMBIGUOUS_STRINGS,
        lambda inner: st.lists(inner) | st.dictionaries(st.text() | AMBIGUOUS_STRINGS, inner),
    )
)
def test_any_value_round_trips_through_case_writer(value):
    assert json_equals(
        parse_data(case_writer.format_case("x", {"v": value}, {}, {}, []), "case")[0]["given"]["v"], value
    )


def test_case_from_stored_run_keeps_output_of_failed_command():
    text = "steps: [{id: sh, call: std/shell, with: {command: exit 2}, on_error: continue}]"
    run_cli("run", write_test_file(text), "--allow", "shell", "--run-id", "one")
    case = assert_case_passes(text, dedent(run_cli("show", "one", "--as-test").out))
    assert case["expect"]["error"]["output"]["exit_code"] == 2
