import pytest

import engine
from engine.serve.chat.answer_steps import AnswerSteps
from support.machines import write_test_file

GROUP = "steps: [{id: a, ask: x, handoffs: [b]}, {id: b, ask: x, description: B, handoffs: [a]%s}]"


@pytest.mark.parametrize(
    ("text", "address", "expected"),
    [
        ("steps: [{id: a, ask: x}]", "a#0", True),
        ("steps: [{id: a, ask: x, tools: [std/clock]}]", "a#1.0", True),
        ("steps: [{id: a, ask: x, tools: [std/clock]}]", "a#1.0/inner", False),
        ("steps: [{id: a, ask: x, tools: [std/clock]}]", "a#1.0/a#0", False),
        ("steps: [{id: a, ask: x, tools: [std/clock], inbox: steer}]", "a#0", False),
        ("steps: [{id: a, ask: x, returns: {text: string}}]", "a#0", False),
        ("steps: [{id: a, ask: x, on_error: {compute: Sorry.}}]", "a#0", False),
        ("steps: [{do: [{id: a, ask: x}], retry: {attempts: 2}}]", "a#0", False),
        ("outputs: {text: {type: string, maxLength: 5}}\nsteps: [{id: a, ask: x}]", "a#0", False),
        ("flows: {reply: [{id: a, ask: x}]}\nsteps: [{id: f, run: reply}]", "f/a#0", True),
        (GROUP % "", "a[1]/b#0", True),
        (GROUP % "", "a[2]/a#0", True),
        (GROUP % ", ensure: [{that: output.text, else: Empty.}]", "a[1]/b#0", False),
    ],
)
def test_only_text_that_nothing_can_replace_is_streamable(text, address, expected):
    program = engine.load(write_test_file(text)).linked_program.program
    assert AnswerSteps(program).is_streamable(address) is expected
