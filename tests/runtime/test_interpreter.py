"""The verbs that do not loop, the keys of every step, scope, and a machine's inputs and result."""

import pytest

from support.machines import FakeModel
from support.run_cases import ExpectedError, assert_run_result, parametrize_cases


@parametrize_cases(
    {
        "the last step gives the result": ("- compute: 1\n- compute: [2]", [2]),
        "a lone expression keeps its type": ("- compute: ['{{ 1 + 1 }}', '{{ 1 }}{{ 1 }}', '3']", [2, "11", "3"]),
        "do gives its last step": ("- do: [{compute: 1}, {compute: 2}]", 2),
        "return ends the machine": ("- do: {return: early}\n- {call: @note, with: {value: late}}", "early", []),
        "return leaves loops": ("- {for_each: '[1, 2]', do: {return: '{{ item }}'}}\n- compute: 0", 1),
        "return leaves a flow": ("steps: [{run: f}, {compute: 0}]\nflows: {f: {return: 1}}", 1),
        "return is not caught or retried": ("- {do: {return: 1}, on_error: {compute: 2}, retry: 2}\n- compute: 3", 1),
        "fail renders its message": ("- {id: stop, fail: 'no {{ 1 + 1 }}'}", ExpectedError("failed", "no 2", "stop")),
        "a skipped step is null": ("- compute: 1\n- {if: 1 > 2, call: @note, with: {value: 1}}", None, []),
        "if accepts template braces": ("- {if: '{{ 2 > 1 }}', compute: ran}", "ran"),
        "if is evaluated before let": ("- {if: 1 > 2, let: {x: '{{ 1 // 0 }}'}, compute: 1}", None),
        "let bindings are evaluated in order": ("- {let: {a: 2, b: '{{ a * 3 }}'}, compute: '{{ [a, b] }}'}", [2, 6]),
        "an inner let shadows for its own step": (
            """
            - let: {a: outer}
              do:
                - {id: inner, let: {a: inner}, compute: "{{ a }}"}
                - compute: "{{ steps.inner }} {{ a }}"
            """,
            "inner outer",
        ),
    }
)
def test_verbs_and_keys(case):
    assert_run_result(*case)


@pytest.mark.parametrize(
    ("value", "arm"),
    [(True, "true"), (1, "one"), (1.0, "one"), ("1", "text"), (None, "null"), (False, "other"), ([1], "other")],
)
def test_match_compares_as_json(value, arm):
    machine = """
        inputs: {value: any}
        steps:
          - match: input.value
            when: {true: {compute: "true"}, 1: {compute: one}, "1": {compute: text}, null: {compute: "null"}}
            otherwise: {compute: other}
    """
    assert_run_result(machine, arm, inputs={"value": value})


def test_match_without_matching_arm_raises_expression_error():
    machine = "inputs: {x: string}\nsteps: [{id: pick, match: input.x, when: {a: {compute: 1}}}]"
    assert_run_result(machine, ExpectedError("expression", 'no arm for "b"', "pick"), inputs={"x": "b"})


@parametrize_cases(
    {
        "steps inside do stay visible": ("- do: {id: a, compute: 1}\n- compute: '{{ steps.a }}'", 1),
        "a skipped step's fields are null": (
            "- {id: a, if: 1 > 2, compute: {x: 1}}\n- compute: '{{ [steps.a, steps.a.x, steps.a.error] }}'",
            [None, None, None],
        ),
        "fields of an unselected arm are null": (
            """
            - {match: 1 + 1, when: {2: {id: a, compute: {x: 1}}}, otherwise: {id: b, compute: {x: 2}}}
            - compute: "{{ [steps.a.x, steps.b.x] }}"
            """,
            [1, None],
        ),
        "error is null after success, and is not in the value": (
            "- {id: a, compute: {x: 1}}\n- compute: '{{ [steps.a.error, steps.a] }}'",
            [None, {"x": 1}],
        ),
        "a missing field of a step that ran is an error": (
            "- {id: a, call: @note, with: {value: 1}}\n- compute: '{{ steps.a.nope }}'",
            ExpectedError("expression", "value"),
        ),
        "a flow inherits the calling scope": (
            """
            steps:
              - {id: base, compute: 10}
              - {for_each: "[1, 2]", do: {let: {extra: 100}, run: add}}
            flows:
              add: {compute: "{{ steps.base + item + extra }}"}
            """,
            [111, 112],
        ),
        "each run of a flow has its own steps": (
            """
            steps:
              - {id: one, let: {go: true}, run: f}
              - {id: two, let: {go: false}, run: f}
              - compute: "{{ [steps.one, steps.two] }}"
            flows:
              f:
                - {match: go, when: {true: {id: maybe, compute: {x: 1}}}, otherwise: {compute: 0}}
                - compute: "{{ steps.maybe.x }}"
            """,
            [1, None],
        ),
    }
)
def test_scope(case):
    assert_run_result(*case)


@parametrize_cases(
    {
        "pruned and completed with defaults": ("compute: {n: 1, extra: 2}", {"n": 1, "note": None}),
        "after return too": ("return: {n: 1, extra: 2}", {"n": 1, "note": None}),
        "a wrong type": ("call: @note, with: {value: 1}", ExpectedError("output", "`n` is required")),
    }
)
def test_outputs(case):
    assert_run_result(f"outputs: {{n: integer, note?: string}}\nsteps: [{{{case[0]}}}]", case[1])


@parametrize_cases(
    {
        "defaults, nulls and the environment": ({"a": "x"}, ["x", None, 3, 7]),
        "explicit input overrides the environment": ({"a": "x", "d": 1}, ["x", None, 3, 1]),
        "data is never evaluated": ({"a": "{{ 7*7 }}", "b": None}, ["{{ 7*7 }}", None, 3, 7]),
        "missing": ({}, ExpectedError("input", "`a` is required")),
        "mistyped": ({"a": 1}, ExpectedError("input", "`a` must be string")),
        "undeclared": ({"a": "x", "e": 1}, ExpectedError("input", "`e` is unknown")),
    }
)
def test_inputs(case, monkeypatch):
    monkeypatch.setenv("DAYS", "7")
    machine = """
        inputs: {a: string, b?: string, c: {type: integer, default: 3}, d: {type: integer, env: DAYS}}
        steps: [{compute: "{{ [input.a, input.b, input.c, input.d] }}"}]
    """
    assert_run_result(machine, case[1], inputs=case[0])


@parametrize_cases(
    {
        "valid first answer": ([{"n": 2}], {"n": 2}, "pick"),
        "after returns failures": (["two", {"n": "2"}, {"n": 2}], {"n": 2}, "`n` must be integer"),
        "after an ensure failure": ([{"n": 1}, {"n": 2}], {"n": 2}, "1 is odd"),
        "no valid answer": ([{"n": 1}] * 3, ExpectedError("model", "1 is odd"), "1 is odd"),
    }
)
def test_answer_is_repaired_at_most_twice(case):
    replies, expected, expected_text = case
    model = FakeModel(*replies)
    step = "- {ask: pick, returns: {n: integer}, ensure: [{that: output.n is even, else: '{{ output.n }} is odd'}]}"
    assert_run_result(step, expected, model=model)
    assert len(model.requests) == len(replies)
    assert expected_text in model.requests[-1].messages[-1].text


def test_templated_enum_constrains_answer():
    machine = """
        - {id: found, compute: [a, b]}
        - {ask: pick, returns: {path: {enum: "{{ steps.found }}"}}}
    """
    assert_run_result(machine, {"path": "b"}, model=FakeModel({"path": "c"}, {"path": "b"}))


def test_answer_that_violates_format_is_rejected():
    model = FakeModel({"due": "next Tuesday"}, {"due": "2027-02-30"}, {"due": "2027-02-03", "note": "a"})
    returns = "{due: {type: string, format: date}, note: {type: string, format: our-own}}"
    assert_run_result(f"- {{ask: When, returns: {returns}}}", {"due": "2027-02-03", "note": "a"}, model=model)
    assert '"next Tuesday" is not a "date"' in model.requests[1].messages[-1].text
