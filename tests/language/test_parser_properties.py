"""For any input, the parser returns a syntax tree or diagnostics, and never raises."""

import copy
import json

from hypothesis import given
from hypothesis import strategies as st

from engine.language import nodes, walk
from engine.language.document import parse_data
from engine.language.parser import keywords, machines, steps
from support.loading import parse_file

MACHINE = """\
machine: sample
inputs:
  topic: {type: string, env: TOPIC, pattern: ., default: tea}
  tree?: {fields: {kids: [{$ref: "#/fields/kids"}], size: {anyOf: [integer, {enum: [big]}]}}}
outputs: {text: string}
model: {name: local, fallback: [other], extra: {seed: 1}}
models: {other: "openai:a"}
secrets: [TOKEN]
permissions: {write: ["out/**"], shell: ask}
budget: {time: 1m, cost: 1}
steps:
  - id: each
    for_each: [a, "{{ input.topic }}"]
    as: word
    do: &ask
      ask: |
        Define {{ word }}.
      returns: {pick?: {enum: "{{ [word] }}"}}
      ensure: [{that: output.pick, else: Pick one.}]
  - while: loop.n < 2
    accumulate: {n: 0}
    do: {run: pick}
  - parallel: [{id: left, <<: *ask}, {id: right, fail: No., on_error: continue}]
  - start: a
    states:
      a: {do: {call: std/glob, with: {pattern: "*"}, retry: {attempts: 2}}, next: [{if: true, to: b}]}
      b: {}
flows:
  pick:
    - {match: loop.n, let: {one: 1}, when: {0: {compute: {n: 1}}}, otherwise: {return: {text: done}}, timeout: 5s}
verifies:
  - {test: t, given: {}, files: {a: b}, assuming: {left: {}}, real: [x], expect_error: {kind: tool}, assert: [true]}
"""
MACHINE_DATA = parse_data(MACHINE, "sample.yaml")
KEYWORDS = st.sampled_from(
    [*machines.MACHINE_KEYS, *steps.VERBS, *steps.COMMON_KEYS, *keywords.KEYWORDS, *keywords.TYPES, "#", "{{ a }}", ""]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | KEYWORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=6,
)
YAML_FRAGMENTS = st.sampled_from(
    [*"{}[]:,-?&*!|>'\"#%\\\t\n ", "{{", "}}", ": ", "- ", "\n---\n", "*ask", "<<: ", "\u2028", ""]
)


def assert_parser_invariants(text):
    machine, diagnostics = parse_file(text)
    for diagnostic in diagnostics:
        assert diagnostic.message
        assert diagnostic.hint
        assert min(diagnostic.position.line, diagnostic.position.column) >= 1
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        return
    all_steps = list(walk.iter_machine_steps(machine))
    assert not any(isinstance(step, nodes.InvalidStep) for step in all_steps)
    assert len({step.key for step in all_steps}) == len(all_steps)


def iter_container_keys(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield data, key
        yield from iter_container_keys(value)


def test_sample_machine_has_no_diagnostics():
    assert parse_file(MACHINE)[1] == []


@given(st.text() | st.lists(YAML_FRAGMENTS | KEYWORDS).map("".join))
def test_invariants_hold_for_arbitrary_text(text):
    assert_parser_invariants(text)


@given(
    st.lists(st.tuples(st.sampled_from(range(len(MACHINE))), st.integers(0, 8), YAML_FRAGMENTS), min_size=1, max_size=3)
)
def test_invariants_hold_after_random_edits(edits):
    text = MACHINE
    for start, length, fragment in edits:
        text = text[:start] + fragment + text[start + length :]
    assert_parser_invariants(text)


@given(st.sampled_from(range(len(list(iter_container_keys(MACHINE_DATA))))), st.none() | KEYWORDS, VALUES)
def test_invariants_hold_after_replacing_any_value(index, other_key, value):
    data = copy.deepcopy(MACHINE_DATA)
    container, key = list(iter_container_keys(data))[index]
    container[other_key if other_key and isinstance(container, dict) else key] = value
    assert_parser_invariants(json.dumps(data, indent=1))


@given(st.dictionaries(st.sampled_from(keywords.KEYWORDS), VALUES, max_size=2))
def test_any_accepted_schema_compiles_to_validator(schema):
    text = json.dumps({"machine": "a", "inputs": {"a?": schema}, "steps": {"compute": 1}})
    machine, diagnostics = parse_file(text)
    assert diagnostics or machine.inputs.validator.validate({}).keys() == {"a"}
