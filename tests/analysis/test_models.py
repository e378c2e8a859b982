"""Model names that would make a live run fail."""

import pytest

from support.checking import assert_error, assert_no_diagnostics, assert_warning
from support.commands import run_cli
from support.machines import write_test_file

MACHINE_WITH_TEST = (
    "steps: [{id: say, ask: Hi, model: %s}]\nverifies: [{test: it, assuming: {say: {text: a}}, expect: {text: a}}]"
)


@pytest.mark.parametrize(
    ("model", "expected_text"),
    [("'opnai:gpt-5'", "`openai`"), ("'openai:'", "no model"), ("{fallback: 'antropic:big'}", "`anthropic`")],
)
def test_malformed_provider_is_an_error(model, expected_text):
    assert_error(f"steps: [{{ask: Hi, model: §{model}}}]", "unknown-model", expected_text)


def test_unknown_provider_with_no_close_match_is_a_warning():
    assert_warning("model: §inhouse:big\nsteps: [{ask: Hi}]", "unset-model", "`ollama`")
    assert_no_diagnostics("model: {name: 'ollama:qwen3:8b', fallback: [local, 'local:a.gguf']}\nsteps: [{ask: Hi}]")


@pytest.mark.parametrize(
    "machine",
    [
        "model: §{name: 'anthropic:claude-x', temperature: 0}\nsteps: [{ask: Hi}, {ask: Bye, model: {max_tokens: 9}}]",
        "model: anthropic:claude-x\nsteps: [{ask: Hi, model: §{temperature: 0}}]",
        "models: {a: 'anthropic:claude-x'}\nsteps: [{ask: Hi, model: §{name: a, extra: {temperature: 1}}}]",
    ],
)
def test_temperature_for_claude_is_a_warning(machine):
    assert_warning(machine, "no-effect", "does not support `temperature`")
    assert_no_diagnostics(machine.replace("§", "").replace("anthropic:", "openrouter:anthropic/"))


def test_citations_require_provider_tools():
    steps = "steps: [{id: a, ask: Hi}, {compute: {sources: '{{ steps.a.§citations }}'}}]"
    assert_error(steps, "unknown-field", "citations")
    assert_no_diagnostics("model: {name: 'openai:x', extra: {tools: [{type: web_search}]}}\n" + steps.replace("§", ""))


def test_circular_aliases_are_an_error():
    machine = "models: {a: §b, b: §{name: local, fallback: a}, c: a}\nsteps: [{ask: Hi, model: c}]"
    assert_error(machine, "unknown-model", "is circular")


@pytest.mark.parametrize("command", ["check", "test"])
def test_alias_is_a_warning_until_a_caller_defines_it(command):
    def get_command_output():
        result = run_cli(command)
        assert result.code == 0
        return result.out + result.err

    write_test_file(MACHINE_WITH_TEST % "cheap")
    assert "warning[unset-model]" in get_command_output() and "--model cheap=NAME" in get_command_output()
    write_test_file("models: {chaep: local}\nsteps: [call: ./case.yaml]", "caller.yaml")
    assert "did you mean `chaep`?" in get_command_output()
    write_test_file("models: {cheap: local}\nsteps: [call: ./case.yaml]", "caller.yaml")
    assert "unset-model" not in get_command_output()
