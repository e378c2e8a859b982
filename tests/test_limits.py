"""Regression tests for input that could crash the engine, hang it or exhaust its memory."""

import json
from pathlib import Path

import pytest

import engine
from engine.language import limits
from engine.language.errors import UsageError
from engine.language.sources import read_text
from engine.language.validation import SchemaValidator, ValidationError
from engine.runtime.agent.output_parser import extract_json_objects
from support.commands import run_cli
from support.expressions import evaluate_expression, get_error_message
from support.machines import load_test_machine, run_test_machine, write_test_file

TOO_DEEP_MESSAGE = "nested more than 100 levels deep"


def build_nested_json(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    "schema", [{"type": "string"}, {"enum": [1]}, {"const": 1}, {"items": {"$ref": "#"}, "minItems": 1}]
)
def test_deeply_nested_invalid_value_raises_validation_error(schema):
    with pytest.raises(ValidationError, match=TOO_DEEP_MESSAGE):
        SchemaValidator(schema).validate(json.loads(build_nested_json(600)))


@pytest.mark.parametrize("type_name", ["any", "string"])
def test_deeply_nested_input_is_rejected(type_name):
    machine = write_test_file(f"inputs: {{a: {type_name}}}\nsteps: [compute: 1]")
    result = run_cli("run", machine, "-i", f'{{"a": {build_nested_json(600)}}}')
    assert result.code == 2 and TOO_DEEP_MESSAGE in result.err


def test_input_at_nesting_limit_is_accepted():
    assert run_test_machine("inputs: {a: any}\nsteps: [compute: 1]", {"a": json.loads(build_nested_json(99))}) == 1


@pytest.mark.parametrize("return_annotation", ["", " -> int"])
def test_deeply_nested_tool_output_raises_tool_error(return_annotation):
    write_test_file(
        f"import json\ndef deep(){return_annotation}:\n    return json.loads('{build_nested_json(600)}')", "deep.py"
    )
    with pytest.raises(engine.EngineError, match=f"tool error.*{TOO_DEEP_MESSAGE}"):
        run_test_machine("steps: [call: './deep.py:deep']")


@pytest.mark.parametrize("type_name", ["any", "integer"])
def test_deeply_nested_answer_is_rejected_and_run_stays_paused(type_name):
    paused = load_test_machine(f"steps: [{{ask_person: What, returns: {{a: {type_name}}}}}]").run()
    result = run_cli("resume", paused.run_id, "--answer", build_nested_json(600))
    assert result.code == 2 and TOO_DEEP_MESSAGE in result.err
    assert run_cli("resume", paused.run_id, "--answer", "1").json == {"a": 1}


@pytest.mark.parametrize(
    ("update", "expected_message"), [("[loop.v]", TOO_DEEP_MESSAGE), ("[loop.v, loop.v]", "67,108,864 values")]
)
def test_self_nesting_accumulator_raises_limit_error(update, expected_message):
    step = {"while": "loop.v != 0", "accumulate": {"v": None}, "do": {"compute": {"v": "{{ " + update + " }}"}}}
    with pytest.raises(engine.EngineError, match=f"limit error: `loop.v` is .*{expected_message}"):
        run_test_machine(f"steps: [{json.dumps(step | {'max_iterations': 5000})}]")


def test_validation_reasons_are_limited_for_large_value():
    with pytest.raises(ValidationError) as array_error:
        SchemaValidator({"items": {"type": "string"}}).validate([1] * 20_000)
    assert array_error.value.reasons == ["`[0]` must be string, not the integer 1"]
    with pytest.raises(ValidationError) as object_error:
        SchemaValidator({"properties": {"a": {}}, "additionalProperties": False}).validate(
            {str(n): n for n in range(1000)}
        )
    assert str(object_error.value).count("is unknown") == 10


def test_file_size_limit_counts_bytes():
    Path("wide.txt").write_text("€" * (limits.MIB // 2), encoding="utf-8")
    with pytest.raises(UsageError, match="larger than the limit"):
        read_text(Path("wide.txt"), limits.MIB)


@pytest.mark.parametrize("split_operation", [".split(',')", ".rsplit()", ".splitlines()", " | list"])
def test_splitting_text_respects_array_length_limit(split_operation):
    assert "1,000,000 items" in get_error_message(f"text{split_operation}", text="a,\n" * (limits.LIST_LENGTH + 1))


@pytest.mark.parametrize(
    "pattern",
    [
        "(" * 18 + "a" + ")+" * 18,
        "(" * 12 + "a" + "){2}" * 12,
        "(?x)(a{500}) {5 00}",
        "(?x)(a{500})#\n{5#\n00}",
        "(a{500})(?#){500}",
        "(a{500}[[:alpha:])(]){500}",
    ],
)
def test_regex_size_limit_covers_nested_and_obfuscated_repetitions(pattern):
    assert "100,000 parts" in get_error_message("'a' | regex_search(pattern)", pattern=pattern)


@pytest.mark.parametrize("pattern", [r"(?x) (\d{4}) - (\d{2})+  # a month", "[[:digit:]]{4}-(0+1){1,7}", r"(\d+-?)+"])
def test_ordinary_regex_is_within_size_limit(pattern):
    assert evaluate_expression("'2027-01' | regex_search(pattern)", pattern=pattern) == "2027-01"


def test_wordwrap_handles_very_long_word():
    assert evaluate_expression("text | wordwrap(100)", text="a" * 4_000_000) == "\n".join(["a" * 100] * 40_000)


def test_json_is_extracted_after_unclosed_fence_with_long_word():
    assert extract_json_objects("```" + "a" * limits.MIB + ' {"a": 1}') == [{"a": 1}]


def test_oversized_shell_command_is_rejected():
    machine = (
        "permissions: {shell: [echo]}\nsteps: [{call: std/shell, with: {command: \"{{ 'echo ' ~ 'a' * 200000 }}\"}}]"
    )
    with pytest.raises(engine.EngineError, match="past the limit of 131,072 characters"):
        run_test_machine(machine)
