"""Hints that match the intent of common mistakes."""

import pytest

from support.checking import assert_error, assert_warning
from support.commands import run_cli
from support.machines import write_test_file


@pytest.mark.parametrize(
    ("machine", "code", "expected_hint"),
    [
        ("inputs: {a: [{§name: string}]}\nsteps: [{compute: 1}]", "unknown-key", "`[{fields: {name: string}}]`"),
        (
            "steps: [{ask: Go., returns: {a: [{title: string, §items_sold: [integer]}]}}]",
            "unknown-key",
            "`[{fields: {title: string, items_sold: ...}}]`",
        ),
        (
            "inputs: {a: {type: integer, default: §'{{ 1 }}'}}\nsteps: [{compute: 1}]",
            "bad-type",
            "`input.a | default(...)`",
        ),
        ("steps: [{call: std/sleep, with: {seconds: §2d}}]", "wrong-type", "172800, or use the step `wait: 2d`"),
        ("steps: [{wait: {§seconds: 2d}}]", "unknown-key", "write `wait: 2d`"),
        ("steps: [{wait: {§minutes: 5}}]", "unknown-key", "write `wait: 5m`"),
        ("budget: {§seconds: 2d}\nsteps: [{compute: 1}]", "unknown-key", "did you mean `time`?"),
        ("models: {a: local}\nsteps: [{ask: Go., model: §openai/gpt-5}]", "unknown-model", "`openai:gpt-5`"),
        ("steps: [{compute: '{{ [1] | §pluck }}'}]", "unknown-filter", "map(attribute='name')"),
        ("steps: [{compute: '{{ [1] | §size }}'}]", "unknown-filter", "`value | length`"),
        ("steps: [{compute: '{{ 1 | §frobnicate }}'}]", "unknown-filter", "`wordwrap`"),
    ],
)
def test_error_hint(machine, code, expected_hint):
    assert_error(machine, code, expected_hint)


def test_template_in_a_string_default_is_a_warning():
    machine = "inputs: {a: {type: string, default: §'{{ input.b }}'}}\nsteps: [{compute: 1}]"
    assert_warning(machine, "literal-default", "`input.a | default(...)`")


@pytest.mark.parametrize("command", ["check", "run"])
def test_slash_in_a_model_name_suggests_a_colon(command):
    result = run_cli(command, write_test_file("model: anthropic/claude-x\nsteps: [{ask: Go.}]"))
    assert "did you mean `anthropic:claude-x`?" in result.out + result.err
