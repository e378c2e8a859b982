"""Diagnostics for hand-offs."""

import pytest

from support.checking import assert_error, assert_no_diagnostics, assert_warning

EXPERT = "machine: expert\ninputs: {topic: string}\nsteps: [{ask: Hi., conversation: main}]"
FILES = {"expert.yaml": EXPERT, "plain.yaml": "machine: plain\nsteps: [compute: 1]"}


@pytest.mark.parametrize(
    ("steps", "code", "expected_text"),
    [
        ("{ask: Hi., handoffs: [§biling]}, {id: billing, ask: Hi.}", "unknown-name", "`billing`"),
        ("{id: a, ask: Hi., handoffs: [§a]}", "bad-handoff", "itself"),
        ("{ask: Hi., handoffs: [§b]}, {id: b, compute: 1}", "bad-handoff", "`compute` step"),
        ("{id: b, ask: Hi.}, {ask: Hi., handoffs: [§b]}", "bad-handoff", "earlier step"),
        ("{ask: Hi., handoffs: [b, §b]}, {id: b, ask: Hi.}", "duplicate", "`b`"),
        ("{ask: Hi., handoffs: [§std/glob]}", "bad-handoff", "`std/glob`"),
        ("{ask: Hi., handoffs: [§./missing.yaml]}", "unknown-tool", "missing.yaml"),
        ("{ask: Hi., handoffs: [§./plain.yaml]}", "bad-handoff", "no top-level `ask`"),
        ("{ask: Hi., conversation: main, handoffs: [§./expert.yaml]}", "bad-handoff", "`topic`"),
        ("{ask: Hi., handoffs: [b]}, {id: b, ask: Hi., conversation: §other}", "bad-handoff", "cannot name another"),
        ("{ask: Hi., tools: {transfer_to_b: std/glob}, handoffs: [§b]}, {id: b, ask: Hi.}", "duplicate", "a tool"),
        ("{ask: Hi., conversation: main, tools: [§./expert.yaml]}", "concurrent-conversation", "`handoffs`"),
        (
            "{ask: Hi., conversation: main, handoffs: [b]}, {id: b, ask: Hi., tools: [§./expert.yaml]}",
            "concurrent-conversation",
            "`handoffs`",
        ),
        (
            "{ask: Hi., conversation: main, handoffs: [b]}, {id: b, ask: A, on_error: {ask: B, conversation: §main}}",
            "concurrent-conversation",
            "during a hand-off",
        ),
    ],
)
def test_invalid_handoff_is_reported(steps, code, expected_text):
    assert_error(f"steps: [{steps}]", code, expected_text, FILES)


def test_machine_target_takes_inputs_from_with():
    step = "{ask: Hi., conversation: main, max_turns: 2, handoffs: [{call: ./expert.yaml, with: {topic: tax}}]}"
    assert_no_diagnostics(f"steps: [{step}]", FILES)


def test_max_handoffs_without_handoffs_is_reported():
    assert_warning("steps: [{ask: Hi., §max_handoffs: 2}]", "no-effect", "`handoffs`")
