from pathlib import Path

import pytest

from engine.language import limits, nodes, walk
from engine.language.diagnostics import DiagnosticReport
from engine.language.errors import UsageError
from engine.language.parser import parse_machine
from engine.language.sources import SourceCache
from support.loading import format_message_and_hint, get_only_diagnostic, parse_file, parse_snippet, parse_valid_machine


def parse_step(text):
    return parse_valid_machine(f"steps: [{text}]").steps[0]


def test_top_level_settings_are_parsed():
    machine = parse_valid_machine("""
        model: {name: "openai:a", temperature: 0, fallback: [local, {name: "groq:b"}], extra: {seed: 1}}
        models: {strong: "openai:c"}
        secrets: [TOKEN]
        permissions: {write: ["out/**"], shell: deny}
        budget: {model_calls: 5, cost: 0.5, time: 10m}
        steps: {compute: 1}
    """)
    fallback = (nodes.ModelSpec("local"), nodes.ModelSpec("groq:b"))
    assert machine.model.value == nodes.ModelSpec("openai:a", temperature=0, fallback=fallback, extra={"seed": 1})
    assert machine.models["strong"].value.name == "openai:c"
    assert machine.secrets == ("TOKEN",)
    assert machine.permissions == {"write": ("out/**",), "shell": "deny"}
    assert machine.budget == nodes.Budget(model_calls=5, cost=0.5, time=600)


def test_common_step_keys_are_parsed():
    step = parse_step("""{id: a, compute: 1, if: "{{ 1 > 2 }}", let: {x: 1}, on_error: continue, timeout: 1.5m,
        retry: {attempts: 3, delay: 2s, backoff: 2}, ensure: [{that: output, else: Empty}]}""")
    assert (step.id, step.on_error, step.timeout, step.retry) == ("a", "continue", 90, nodes.RetrySpec(3, 2, 2))
    assert step.condition.evaluate({}) is False
    assert step.let.evaluate({}) == {"x": 1}
    assert step.ensure[0].message.evaluate({}) == "Empty"


def test_call_step_is_parsed():
    tool = parse_step("{call: std/glob, with: {pattern: '*'}, approve: true}").tool
    assert (tool.reference.value, tool.approve, tool.idempotent) == ("std/glob", nodes.ApprovalSpec(), None)
    assert tool.arguments.evaluate({}) == {"pattern": "*"}


def test_match_arm_values_keep_their_type():
    arms = parse_step(
        "{match: 1, when: {true: {compute: 1}, 1: {compute: 1}, '1': {compute: 1}, no: {compute: 1}}}"
    ).arms
    assert [repr(arm.value) for arm in arms] == ["True", "1", "'1'", "'no'"]


def test_states_and_transitions_are_parsed():
    step = parse_step("{states: {a: {next: [{if: false, to: a}, {to: b}]}, b: {do: {compute: 1}, next: c}, c: }}")
    assert step.start == "a"
    targets = {
        name: [transition.target.value for transition in state.transitions] for name, state in step.states.items()
    }
    assert targets == {"a": ["a", "b"], "b": ["c"], "c": []}
    assert parse_step("{states: {a: {}, b: {}}, start: b}").start == "b"


@pytest.mark.parametrize(
    ("source", "value"),
    [("true", True), ("3", 3), ("[a, 1, {b: null}]", ["a", 1, {"b": None}]), ("['{{ n }}', 'x{{ n }}']", [2, "x2"])],
)
def test_yaml_values_evaluate_to_themselves_as_expressions(source, value):
    assert parse_step(f"{{for_each: {source}, do: {{compute: 1}}}}").items.evaluate({"n": 2}) == value


def test_includes_are_read_through_source_cache():
    Path("parts").mkdir()
    Path("prompt.md").write_text("Hello {{ name }}")
    Path("parts/a.yaml").write_text("""{machine: a, steps: {ask: '{% include "../prompt.md" %}'}}""")
    sources = SourceCache()
    machine = parse_machine(Path("parts/a.yaml").absolute(), sources, DiagnosticReport())
    assert machine.steps[0].prompt.evaluate({"name": "you"}) == "Hello you"
    assert Path("prompt.md").absolute() in sources.texts


def test_missing_file_raises_usage_error():
    with pytest.raises(UsageError, match="cannot read"):
        parse_machine(Path("absent.yaml").absolute(), SourceCache(), DiagnosticReport())


def test_steps_at_max_nesting_depth_are_parsed():
    depth = limits.NESTING_DEPTH - 3
    assert isinstance(parse_step("{do: " * depth + "{ask: '{{ 1 }}'}" + "}" * depth), nodes.DoStep)


def test_verifies_cases_are_parsed_without_templates():
    first, second = parse_valid_machine("""
        steps: {compute: 1}
        verifies:
          - test: full
            given: [{a: "{{ x"}, {}]
            files: {v.txt: 1.10, empty.txt: ""}
            assuming: {a: [{text: "{% if"}]}
            real: [b]
            expect: {n: null}
            expect_error: {kind: tool}
            assert: [1 < 2]
          - test: empty
    """).cases
    assert first.inputs == ({"a": "{{ x"}, {})
    assert {name: file.value for name, file in first.files.items()} == {"v.txt": "1.10", "empty.txt": ""}
    assert first.stubs["a"].value == [{"text": "{% if"}]
    assert (first.real_names[0].value, first.expect.value, first.expect_error.value) == (
        "b",
        {"n": None},
        {"kind": "tool"},
    )
    assert first.expect_positions["n"].line == 8
    assert first.assertions[0].evaluate({}) is True
    assert (second.inputs, second.expect) == (({},), None)


def test_step_keys_are_unique_and_stable_under_unrelated_edits():
    text = """
        steps:
          - id: flows
            match: 1
            on_error: {compute: 1}
            when: {EXTRA a/b: {compute: 1}, a%2Fb: {compute: 1}, 1: {compute: 1}, "1": [{compute: 1}, {run: when}]}
          - states: {a/b: {do: {compute: 1}}}
        flows: {when: {compute: 1}}
    """
    before, after = (
        [node.key for node in walk.iter_machine_steps(parse_valid_machine(text.replace("EXTRA", extra)))]
        for extra in ("", "z: {fail: x},")
    )
    assert len(set(before)) == len(before) == 10
    assert set(before) < set(after)
    assert not any("/" in key for key in before)


@pytest.mark.parametrize(
    ("source", "code", "expected_text"),
    [
        ("{ask: a, retruns: {}}", "unknown-key", "`returns`"),
        ("{Ask: a}", "unknown-key", "`ask`"),
        ("{prompt: a}", "unknown-key", "`ask`"),
        ("{call: a, args: {}}", "unknown-key", "`with`"),
        ("{whle: a, do: {ask: a}}", "unknown-key", "`while`"),
        ("{zzz: a}", "unknown-key", "`compute`"),
        ("{ask: Hello, world}", "unknown-key", "comma"),
        ("{ask: a, with: {}}", "unknown-key", "belongs to `call`"),
        ("{do: {ask: a}, accumulate: {}}", "unknown-key", "`while`"),
        ("{ask: a, call: b}", "verb", "`ask`, `call`"),
        ("{id: a}", "verb", "no verb"),
        ("think", "bad-value", "run: NAME"),
        ("{while: a}", "missing-key", "`do`"),
        ("{match: a}", "missing-key", "`when`"),
        ("{do: []}", "bad-value", "no steps"),
        ("{ask: {Question: a}}", "bad-value", "text"),
        ("{ask: }", "bad-value", "text"),
        ("{ask: a, if: }", "bad-value", "expression"),
        ("{for_each: ['{% if a %}b{% endif %}'], do: {ask: a}}", "bad-value", "`compute`"),
        ("{ask: a, id: my-step}", "bad-name", "letters"),
        ("{id: a, do: {id: a, ask: a}}", "duplicate", "twice"),
        ("{ask: a, let: {input: 1}}", "bad-name", "`input`"),
        ("{for_each: a, as: loop, do: {ask: a}}", "bad-name", "`loop`"),
        ("{for_each: a, concurrency: 0, do: {ask: a}}", "bad-value", "at least 1"),
        ("{ask: a, timeout: 5 minutes}", "bad-value", "`5m`"),
        ("{ask: a, timeout: 0}", "bad-value", "zero"),
        ("{ask: a, retry: true}", "bad-value", "an integer"),
        ("{ask: a, retry: {delay: 1s}}", "missing-key", "`attempts`"),
        ("{ask: a, on_error: ignore}", "bad-value", "continue"),
        ("{ask: a, ensure: [output.ok]}", "bad-value", "that"),
        ("{ask: a, model: '{{ input.model }}'}", "bad-value", "cannot be a template"),
        ("{ask: a, model: {temprature: 0}}", "unknown-key", "`temperature`"),
        ("{call: a, approve: yes}", "bad-value", "`true`"),
        ("{call: a, with: [b]}", "bad-value", "mapping"),
        ("{call: 'std/{{ input.tool }}'}", "bad-value", "`match`"),
        ("{match: a, when: {1: {ask: a}, 1.0: {ask: a}}}", "duplicate", "twice"),
        ("{parallel: [{ask: a}]}", "missing-key", "`id`"),
        ("{parallel: {a: {ask: a}}}", "bad-value", "list"),
        ("{states: {}}", "bad-value", "no states"),
        ("{states: {draft: {}}, start: drat}", "unknown-name", "`draft`"),
        ("{states: {draft: {next: [{to: drat}]}}}", "unknown-name", "`draft`"),
        ("{states: {draft: {next: [{if: a}]}}}", "missing-key", "`to`"),
        ("{states: {draft: {}}, accumulate: {state: 1}}", "bad-name", "`state`"),
        ("{run: thnk}", "unknown-name", "`think`"),
    ],
)
def test_invalid_step_gives_one_error(source, code, expected_text):
    diagnostic = get_only_diagnostic(f"steps:\n- {source}\nflows: {{think: {{ask: a}}}}")
    assert (diagnostic.position.line, diagnostic.severity, diagnostic.code) == (2, "error", code)
    assert expected_text in format_message_and_hint(diagnostic)


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("input: {a: string}", "`inputs`"),
        ("outputs:", "mapping"),
        ("permissions: {write: true}", "`allow`"),
        ("permissions: {htp: allow}", "`http`"),
        ("budget: {cost: $1}", "number"),
        ("secrets: [sk-123]", "variable"),
        ("model: {api: completions}", "`chat`"),
        ("verifies: [{expect: {}}]", "`test`"),
        ("verifies: [{test: t, given: []}]", "no runs"),
        ("verifies: [{test: t, files: {a.json: {b: 1}}}]", "text"),
        ("verifies: [{test: t, expect_error: tool}]", "kind"),
        ("verifies: [{test: t, expect_error: {kind: tools}}]", "did you mean `tool`"),
    ],
)
def test_invalid_top_level_key_gives_one_error(source, expected_text):
    diagnostic = get_only_diagnostic(f"steps: {{ask: a}}\n{source}")
    assert diagnostic.position.line == 2
    assert expected_text in format_message_and_hint(diagnostic)


def test_missing_required_keys_are_reported():
    machine, diagnostics = parse_file("description: Nothing yet")
    assert [diagnostic.message for diagnostic in diagnostics] == [
        "a machine needs `machine`",
        "a machine needs `steps`",
    ]
    assert isinstance(machine.steps[0], nodes.InvalidStep)


def test_invalid_flows_cause_no_unknown_flow_errors():
    assert get_only_diagnostic("steps: {run: a}\nflows: [{a: {ask: b}}]").position.line == 2


def test_all_errors_are_reported_and_ids_are_preserved():
    machine, diagnostics = parse_snippet("""
        steps:
          - {id: a, ask: x, call: y}
          - {id: b, ask: x, retruns: {n: integer}}
          - {id: c, when: {1: {id: d, ask: "{{ 1 + }}"}}}
    """)
    assert [diagnostic.position.line for diagnostic in diagnostics] == [2, 3, 4, 4]
    assert [node.id for node in walk.iter_machine_steps(machine)] == ["a", "b", "c", "d"]
    assert isinstance(machine.steps[0], nodes.InvalidStep)
    assert list(machine.steps[1].returns.validator.properties) == ["n"]
