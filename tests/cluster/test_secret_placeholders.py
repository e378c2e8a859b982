"""Substituting secrets into a call's placeholders gives the call that the secrets themselves would have produced."""

import shlex
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.cluster.secret_placeholders import PlaceholderRedactor, substitute_secrets
from engine.cluster.secret_validation import validate_secret_usage
from engine.language.errors import EngineError, UsageError
from engine.runtime.redaction.redactor import Redactor
from support.machines import load_test_machine, write_test_file

NONCE = "0123456789abcdef"
PLACEHOLDERS = PlaceholderRedactor(["KEY"], NONCE)


def load_program_using(expression):
    text = "secrets: [KEY]\nsteps:\n  - call: std/shell\n    with:\n      command: cat\n      stdin: |-\n        %s"
    return load_test_machine(text % expression).linked_program.program


@pytest.mark.parametrize(
    ("expression", "parse"),
    [
        ("Bearer {{ secrets.KEY }}", str),
        ("{{ secrets['KEY'] ~ ':' ~ secrets.KEY if true else '' }}", str),
        ("{{ secrets.KEY | urlencode }}", str),
        ("{{ {'a': secrets.KEY} | urlencode }}", str),
        ("body={{ {'a': [secrets.KEY]} }}", str),
        ("curl -H {{ ('key: ' ~ secrets.KEY) | quote }}", shlex.split),
        ("curl -d {{ {'a': secrets.KEY} | tojson | quote }}", shlex.split),
    ],
)
def test_substituted_secret_is_escaped_like_its_placeholder(expression, parse):
    validate_secret_usage(program := load_program_using(expression))
    arguments = program.machine.steps[0].tool.arguments
    with_placeholder = arguments.evaluate({"secrets": PLACEHOLDERS.secrets})
    assert NONCE not in PLACEHOLDERS.redact(with_placeholder)["stdin"]

    @given(
        st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1) | st.text("'\" \\/&$a", min_size=1)
    )
    def assert_same_arguments(secret):
        substituted = substitute_secrets(with_placeholder, NONCE, Redactor({"KEY": secret}))
        assert parse(substituted["stdin"]) == parse(arguments.evaluate({"secrets": {"KEY": secret}})["stdin"])

    assert_same_arguments()


@pytest.mark.parametrize(
    "expression",
    ["{{ secrets.KEY | upper }}", "{{ secrets.KEY[:4] }}", "n={{ secrets.KEY | length }}", "{{ secrets.KEY.strip() }}"],
)
def test_computing_with_a_secret_is_rejected(expression):
    with pytest.raises(UsageError, match=r"case.yaml:8:\d+: this expression computes with a secret"):
        validate_secret_usage(load_program_using(expression))


def load_forwarding_program(step):
    """Return a program that passes a secret through one called machine to another, which executes `step`."""
    write_test_file(f"inputs: {{key: string, name: string}}\nsteps:\n  - {step}", "inner.yaml")
    write_test_file(
        "inputs: {a: string}\nsteps: [{call: ./inner.yaml, with: {key: 'x{{ input.a }}', name: n}}]", "middle.yaml"
    )
    return load_test_machine(
        "secrets: [KEY]\nsteps: [{call: ./middle.yaml, with: {a: '{{ secrets.KEY }}'}}]"
    ).linked_program.program


@pytest.mark.parametrize(
    "step",
    [
        "{call: std/shell, with: {command: [echo, 'n={{ input.key | length }}']}}",
        "{call: std/shell, with: {command: [echo, 'n={{ input | tojson | length }}']}}",
        "{compute: {kept: '{{ input.key }}'}}",
    ],
)
def test_secret_usage_is_validated_in_called_machines(step):
    with pytest.raises(UsageError, match=r"inner.yaml:4:\d+: .* a secret"):
        validate_secret_usage(load_forwarding_program(step))
    validate_secret_usage(
        load_forwarding_program("{call: std/shell, with: {command: [echo, '{{ input.key }}{{ input.name[0] }}']}}")
    )


def test_modified_placeholder_is_rejected():
    with pytest.raises(EngineError, match="a secret was modified"):
        substitute_secrets({"a": PLACEHOLDERS.secrets["KEY"].upper()}, NONCE, Redactor({"KEY": "real"}))


def test_input_data_cannot_forge_a_placeholder():
    data = {"a": "[secret KEY]", "b": PlaceholderRedactor(["KEY"], "f" * 16).secrets["KEY"]}
    assert substitute_secrets(data, NONCE, Redactor({"KEY": "real"})) == data


def test_input_with_an_escaped_secret_reaches_its_call_unchanged():
    redactor = Redactor({"KEY": "swordfish-??>>-marlin"})
    placeholders = PlaceholderRedactor(["KEY"], NONCE)
    text = quote("me:swordfish-??>>-marlin")
    [with_placeholder] = placeholders.detokenize(redactor.tokenize([text]))
    assert substitute_secrets([with_placeholder, quote(with_placeholder)], NONCE, redactor) == [text, quote(text)]
    assert placeholders.redact(with_placeholder) == redactor.redact(text)
