import pytest

from support.checking import assert_error, assert_no_diagnostics

FILES = {
    "greet.yaml": """machine: greet
inputs:
  name: string
  tone?: {enum: [dry, warm]}
  sizes?: [integer]
  to?: {fields: {city: string}}
  token: {type: string, env: TOKEN}
steps: [{compute: {}}]
""",
    "shop.py": "def price(item: str, count: int = 1) -> float:\n    return 1.0\n",
}


def build_call_machine(call):
    return f"inputs: {{word: string, words: [string], n: number}}\nsecrets: [TOKEN]\nsteps:\n  - {{id: c, {call}}}\n"


@pytest.mark.parametrize(
    ("call", "code", "expected_text"),
    [
        ("call: §std/glob", "missing-argument", "`pattern`"),
        ("call: std/glob, with: {§patern: x}", "unknown-argument", "`pattern`"),
        ("call: ./greet.yaml, with: {name: §1}", "wrong-type", "a string"),
        ("call: ./greet.yaml, with: {name: a, tone: §wram}", "wrong-value", "`warm`"),
        ("call: ./greet.yaml, with: {name: a, sizes: §'{{ input.words }}'}", "wrong-type", "`sizes[]`"),
        ("call: ./greet.yaml, with: {name: a, to: {§ctiy: b}}", "missing-argument", "`to.city`"),
        ("call: ./greet.yaml, with: §'{{ input.word }}'", "wrong-type", "an object"),
        ("call: ./shop.py:price, with: {item: a, count: §'1{{ input.n }}'}", "wrong-type", "lone"),
        ("call: std/shell, with: {command: 'ls {{ §input.word | quote | lower }}'}", "unquoted-shell", "quote"),
        ("call: std/shell, with: {command: 'ls {% if 1 %}{{ §input.word }}{% endif %}'}", "unquoted-shell", "quote"),
        ("call: std/glob, with: {pattern: '{{ secrets.§TOKNE }}'}", "unknown-secret", "`TOKEN`"),
        ("let: {key: '{{ secrets.§TOKEN }}'}, call: std/clock", "misplaced-secret", "`with`"),
        ("ask: '{{ §secrets | tojson }}'", "misplaced-secret", "`with`"),
        ("ask: Pick, returns: {x: {enum: §'{{ input.word }}'}}", "wrong-type", "an array"),
    ],
)
def test_invalid_call_is_an_error(call, code, expected_text):
    assert_error(build_call_machine(call), code, expected_text, FILES)


@pytest.mark.parametrize(
    "call",
    [
        "call: ./greet.yaml, with: {name: '{{ secrets.TOKEN }}', tone: '{{ input.word }}', sizes: [], to: null}",
        "call: ./shop.py:price, with: {item: a, count: '{{ input.n }}'}",
        "call: std/glob, with: '{{ input.word | from_json }}'",
        "call: std/shell, with: {command: '{{ input.word }}'}",
        "call: std/shell, with: {command: [ls, 'a{{ input.word }}']}",
        "call: std/shell, with: {command: \"ls {{ input.words | map('quote') | join(' ') }} {{ '-l' if input.n }}\"}",
    ],
)
def test_valid_call_has_no_diagnostics(call):
    assert_no_diagnostics(build_call_machine(call), FILES)


def test_machine_without_outputs_has_unknown_output_type():
    assert_no_diagnostics(
        build_call_machine("call: ./greet.yaml, with: {name: a}") + "  - ask: '{{ steps.c.any.thing }}'", FILES
    )


def test_mutually_recursive_machines_are_checked():
    files = {"other.yaml": "machine: other\nsteps: [{call: ./main.yaml}, {ask: '{{ input.§x }}'}]"}
    assert_error("steps: [{call: ./other.yaml}]", "unknown-field", files=files)


@pytest.mark.parametrize(
    ("steps", "code"),
    [
        ("[{compute: {§totl: 1}}]", "missing-output"),
        ("[§{ask: Hi}]", "missing-output"),
        ("[{compute: §text}]", "wrong-type"),
        ("[{if: 'true', return: {total: §many}}, {compute: {total: 1}}]", "wrong-type"),
        ("[{match: '1', when: {1: {compute: {total: §[]}}}, otherwise: {compute: {total: 1}}}]", "wrong-type"),
    ],
)
def test_result_not_assignable_to_outputs_is_an_error(steps, code):
    assert_error(f"outputs: {{total: integer}}\nsteps: {steps}", code)


@pytest.mark.parametrize(
    "steps",
    [
        "[{match: '1', when: {1: {compute: {}}}, otherwise: {compute: {total: 1, extra: 2}}}]",
        "[{compute: {total: 1}, on_error: continue}]",
        "[{if: 'true', return: {total: 1}}, {fail: Nothing}]",
    ],
)
def test_result_possibly_assignable_to_outputs_has_no_diagnostics(steps):
    assert_no_diagnostics(f"outputs: {{total: integer}}\nsteps: {steps}")


def test_unknown_model_alias_is_an_error():
    machine = "models: {strong: 'openai:big'}\nsteps: [{ask: Hi, model: §stonrg}, {ask: Hi, model: local}]"
    assert_error(machine, "unknown-model", "`strong`")


def test_alias_may_be_defined_by_a_caller():
    files = {"other.yaml": "machine: other\nmodels: {fast: local}\nsteps: [{ask: Hi, model: strong}]"}
    assert_no_diagnostics("models: {strong: 'openai:big'}\nsteps: [{call: ./other.yaml}]", files)
    assert_no_diagnostics("steps: [{ask: Hi, model: strong}]")
