"""The findings of `--fuzz`, the errors that it ignores, and the cases that it generates."""

import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.language.document import parse_data
from engine.language.validation import SchemaValidator
from engine.testing.fuzz.generator import ValueGenerator
from engine.testing.fuzz.seeds import SeedValues
from support.commands import run_cli
from support.machines import load_test_machine, write_test_file

ROOT = Path(__file__).parent.parent.parent
TOOLS = """
from pathlib import Path
def prices() -> list[int]:
    Path("ran").touch()
    return [1]
def untyped():
    Path("ran").touch()
"""
FIRST_SCORE_STEPS = (
    "[{id: rate, ask: Go., returns: {scores: [integer]}}, {compute: {first: '{{ steps.rate.scores[0] }}'}}]"
)
BUGGY_MACHINES = {
    "an empty list": (f"steps: {FIRST_SCORE_STEPS}", "expression", {"assuming": {"rate": {"scores": []}}}),
    "an input": (
        "inputs: {n: integer}\nsteps: [{compute: '{{ 1 / (input.n - 7) }}'}]",
        "expression",
        {"given": {"n": 7}},
    ),
    "a literal from a condition": (
        "inputs: {word: string}\nsteps: [{if: input.word == 'xyzzy', compute: '{{ input.word | int }}'}]",
        "expression",
        {"given": {"word": "xyzzy"}},
    ),
    "a model that never ends the loop": (
        "steps: [{while: not loop.done, accumulate: {done: false}, do: {id: it, ask: '{{ loop.done }}',"
        " returns: {done: boolean}}}]",
        "limit",
        {"assuming": {"it": {"done": False}}},
    ),
    "arguments that the tool rejects": (
        "steps: [{id: pick, ask: Go., returns: {path?: string}},"
        " {call: std/read_file, with: {path: '{{ steps.pick.path }}'}}]",
        "input",
        {"assuming": {"pick": {"path": None}}},
    ),
    "a result that violates outputs": (
        "outputs: {n: {type: integer, maximum: 5}}\nsteps: [{id: pick, ask_person: Go., returns: {n: integer}}]",
        "output",
        None,
    ),
    "a file tool that fails": (
        "steps: [{id: read, call: std/read_file, with: {path: a}, on_error: continue},"
        " {compute: '{{ steps.read.content.upper() }}'}]",
        "expression",
        {"assuming": {"read": {"$error": "injected failure"}}},
    ),
    "an exit code that is not checked": (
        "steps: [{id: sh, call: std/shell, with: {command: touch ran, check: false}},"
        " {match: steps.sh.exit_code, when: {0: {compute: 1}}}]",
        "expression",
        None,
    ),
    "a Python tool's result": (
        "steps: [{id: all, call: './tools.py:prices'}, {compute: '{{ steps.all.result[0] }}'}]",
        "expression",
        {"assuming": {"all": {"result": []}}},
    ),
    "an MCP tool's data": (
        "mcp: {s: {command: touch, args: [ran]}}\n"
        "steps: [{id: get, call: mcp/s/get}, {compute: '{{ steps.get.data.price }}'}]",
        "expression",
        None,
    ),
    "a called machine": (
        "steps: [{id: outer, call: ./inner.yaml}]",
        "expression",
        {"assuming": {"outer.rate": {"scores": []}}},
    ),
    "different responses across branches": (
        "steps: [{id: all, for_each: range(2), concurrency: 2, do: {id: it, ask: Go., returns: {ok: boolean}}},"
        " {if: 'steps.all[0].ok and not steps.all[1].ok', compute: '{{ steps.all[2] }}'}]",
        "expression",
        {"assuming": {"it": [{"ok": True}, {"ok": False}]}},
    ),
    "a response after an attachment": (
        "steps: [{id: see, ask: Go., attach: a.png}, {compute: '{{ steps.see.text | int }}'}]",
        "expression",
        None,
    ),
}
CORRECT_MACHINES = {
    "fail": "steps: [{fail: no}]",
    "ensure": "inputs: {n: integer}\nsteps: [{compute: '{{ input.n }}', ensure: [{that: output > 3}]}]",
    "a caught error": f"steps: [{{do: {FIRST_SCORE_STEPS}, on_error: continue}}]",
    "an agent": "steps: [{ask: Go., tools: [std/shell, './tools.py:prices'], max_turns: 1}]",
    "a budget": "budget: {model_calls: 2}\nsteps: [{for_each: range(3), do: {ask: Go.}}]",
    "a timer": "steps: [{call: std/sleep, with: {seconds: 3600}, timeout: 1}]",
    "a write": "steps: [{call: std/write_file, with: {path: ran, content: x}}]",
    "a changing enum": "steps: [{for_each: range(3), do: [{id: it, ask: Go., returns: {n: {enum: '{{ [item] }}'}}},"
    " {compute: '{{ 1 / (1 if steps.it.n == item else 0) }}'}]}]",
    "a result from a test stub": "steps: [{id: v, call: './tools.py:untyped'}, {compute: '{{ steps.v.n + 1 }}'}]"
    "\nverifies: [{test: it, assuming: {v: {n: 1}}, expect: 2}]",
}


@pytest.fixture(autouse=True)
def write_dependencies(isolate_environment):
    write_test_file(TOOLS, "tools.py")
    write_test_file(f"steps: {FIRST_SCORE_STEPS}", "inner.yaml")
    yield
    assert not Path("ran").exists()


def parse_findings(out):
    return re.findall(r"^ {7}(\S+: \w+ error.*)\n\n((?:  .*\n)+)", out, re.MULTILINE)


@pytest.mark.parametrize(("text", "kind", "minimal_case"), BUGGY_MACHINES.values(), ids=BUGGY_MACHINES)
def test_bug_is_found_shrunk_and_reproduced(text, kind, minimal_case):
    result = run_cli("test", write_test_file(text), "--fuzz")
    ((finding, case),) = parse_findings(result.out)
    position, _, error = finding.partition(": ")
    assert result.code == 1
    assert error.startswith(f"{kind} error")
    assert minimal_case is None or minimal_case.items() <= parse_data(dedent(case), "case")[0].items()
    rerun = run_cli("test", write_test_file(f"{text}\nverifies:\n{case}"))
    assert f"{position}: the run failed unexpectedly: {error}" in rerun.out


@pytest.mark.parametrize("text", CORRECT_MACHINES.values(), ids=CORRECT_MACHINES)
def test_intended_errors_are_not_findings(text):
    result = run_cli("test", write_test_file(text), "--fuzz", "--fuzz-runs", 60)
    assert result.code == 0, result.out + result.err
    assert "stopped here" not in result.out


def test_generated_case_passes_after_bug_is_fixed():
    ((_, case),) = parse_findings(run_cli("test", "inner.yaml", "--fuzz").out)
    fixed_steps = FIRST_SCORE_STEPS.replace("[0]", "[0] | default(0)")
    assert run_cli("test", write_test_file(f"steps: {fixed_steps}\nverifies:\n{case}"), "--fuzz").code == 0


def test_findings_are_deduplicated_and_deterministic_for_seed():
    write_test_file(
        "inputs: {a: [integer], b: string}\nsteps:\n  - compute: '{{ input.a[0] }}'\n  - compute: '{{ input.b[0] }}'"
    )
    first, second = (run_cli("test", "case.yaml", "--fuzz", "--seed", 5, "--junit", "out.xml").out for _ in range(2))
    assert [finding.split(":")[1] for finding, _ in parse_findings(first)] == ["4", "5"]
    assert parse_findings(first) == parse_findings(second)
    assert ElementTree.parse("out.xml").findtext("*/testcase[@name='fuzz']/failure").count("- test:") == 2


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("steps: [{id: v, call: './tools.py:untyped'}, {compute: '{{ steps.v.n }}'}]", "`untyped` declares no result"),
        ("inputs: {n: {type: integer, minimum: 2, maximum: 1}}\nsteps: [{compute: 1}]", "no generated value matches"),
    ],
)
def test_unexplored_step_is_reported_with_reason(text, reason):
    result = run_cli("test", write_test_file(text), "--fuzz")
    assert result.code == 0
    assert f"runs stopped here: {reason}" in result.out


def test_search_generates_inferred_structure_for_untyped_json():
    machine = write_test_file("""
        inputs: {data: any}
        steps:
          - if: input.data.meta.status == 'ready'
            for_each: input.data.rows
            do: {id: unit, compute: "{{ 1 / item.count }}"}
    """)
    assert "error in step `unit`" in run_cli("test", machine, "--fuzz").out


@pytest.mark.parametrize("kind", ["input.x.kind | default('')", "input.x.get('kind')"])
def test_search_omits_field_guarded_by_another_field(kind):
    step = f"""{{id: pay, if: "{kind} == 'refund'", compute: "{{{{ input.x.amount }}}}"}}"""
    assert (
        "error in step `pay`"
        in run_cli("test", write_test_file(f"inputs: {{x: object}}\nsteps: [{step}]"), "--fuzz").out
    )


def test_effort_limit_reduces_run_count():
    text = "inputs: {n: integer}\nsteps: [{for_each: range(100000), do: {compute: 1}}]"
    out = run_cli("test", write_test_file(text), "--fuzz").out
    assert int(re.search(r"in (\d+) runs", out)[1]) < 10
    assert "raise --fuzz-runs" in out


def test_seed_option_requires_fuzz_option():
    assert run_cli("test", "inner.yaml", "--seed", 1).code == 2


def test_hypothesis_is_imported_only_for_fuzzing_and_leaves_no_files():
    script = "import sys; from engine.cli import main; main(sys.argv[1:]); print('hypothesis' in sys.modules)"
    before = set(Path().iterdir())
    for options, imported in (["--coverage"], "False"), (["--fuzz", "--fuzz-runs", "5"], "True"):
        command = [sys.executable, "-c", script, "test", ROOT / "machines/starter.yaml", *options]
        assert subprocess.run(command, capture_output=True, text=True).stdout.split()[-1] == imported
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("directory", ["machines", "stdlib_tools"])
def test_bundled_machines_have_full_coverage_and_no_findings(directory):
    result = run_cli("test", ROOT / directory, "--min-coverage", 100, "--fuzz", "--fuzz-runs", 40)
    assert result.code == 0, result.out
    assert "stopped here" not in result.out


NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
SCHEMAS = [
    {},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{4}$"},
    {"type": "string", "minLength": 30, "maxLength": 31},
    {"type": "integer", "exclusiveMinimum": 10**20, "multipleOf": 7},
    {"type": "integer", "multipleOf": 1.5, "maximum": -4},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.001},
    {"type": "array", "prefixItems": [{"const": 1}, {"type": "boolean"}], "items": False},
    {"type": "array", "items": {"type": "integer"}, "contains": {"const": 99}, "minItems": 5},
    {"type": "array", "items": {"enum": list("abcde")}, "uniqueItems": True, "minItems": 5},
    {"type": "object", "additionalProperties": {"type": "integer"}, "propertyNames": {"pattern": "^x"}},
    {"allOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, {"type": "object", "required": ["b"]}]},
    {"$ref": "#/$defs/node", "$defs": {"node": NODE | {"required": ["next"]}}},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
def test_generated_values_match_schema(schema):
    seeds = SeedValues(load_test_machine("steps: [{compute: '{{ 2.5 ~ \"x\" }}'}]").linked_program.program)
    validator = SchemaValidator(schema)

    @given(st.data())
    def validate_generated_value(data):
        validator.validate(ValueGenerator(data, seeds).generate_value(validator))

    validate_generated_value()
