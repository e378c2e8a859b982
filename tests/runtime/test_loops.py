"""`while`, `states` and `for_each`, executed sequentially."""

import pytest

from support.run_cases import ExpectedError, assert_run_result, parametrize_cases

COUNTER_LOOP = "while: loop.n < %d, accumulate: {n: 0}, do: {compute: {n: '{{ loop.n + 1 }}'}}"


@parametrize_cases(
    {
        "zero iterations return the initial values": (f"- {{{COUNTER_LOOP % 0}}}", {"n": 0}),
        "exactly max_iterations is allowed": (f"- {{{COUNTER_LOOP % 3}, max_iterations: 3}}", {"n": 3}),
        "exceeding max_iterations fails": (
            f"- {{id: up, {COUNTER_LOOP % 4}, max_iterations: 3}}",
            ExpectedError("limit", "max_iterations=3", "up"),
        ),
        "the default allows 100": (f"- {{{COUNTER_LOOP % 100}}}", {"n": 100}),
        "the default rejects 101": (f"- {{{COUNTER_LOOP % 101}}}", ExpectedError("limit", "100")),
        "accumulators update simultaneously": (
            """
            - while: loop.b < 10
              accumulate: {a: 0, b: 1}
              do: {compute: {a: "{{ loop.b }}", b: "{{ loop.a + loop.b }}"}}
            """,
            {"a": 8, "b": 13},
        ),
        "null is set, absent keys stay, others are ignored": (
            """
            - while: not loop.done
              accumulate: {done: false, cleared: 1, kept: 2}
              do: {compute: {done: true, cleared: null, unrelated: 3}}
            """,
            {"done": True, "cleared": None, "kept": 2},
        ),
        "a null output changes nothing": (
            """
            - while: loop.n < 1
              accumulate: {n: 0}
              do:
                - {id: tried, call: @flaky, with: {failures: 2}, on_error: continue}
                - {if: not steps.tried.error, compute: {n: "{{ loop.n + 1 }}"}}
            """,
            {"n": 1},
            ["try"] * 3,
        ),
        "loop values are readable after the loop": (f"- {{{COUNTER_LOOP % 2}}}\n- compute: '{{{{ loop.n }}}}'", 2),
        "the most recent loop takes precedence": (
            f"- {{{COUNTER_LOOP % 2}}}\n- {{{COUNTER_LOOP % 3}}}\n- compute: '{{{{ loop.n }}}}'",
            3,
        ),
        "enclosing loop shadows an earlier one and is visible in an inner one": (
            """
            - while: loop.n < 2
              accumulate: {n: 0, step: 5, seen: []}
              do:
                - {id: inner, while: loop.n < 7, accumulate: {n: 0}, do: {compute: {n: "{{ loop.n + loop.step }}"}}}
                - compute: {n: "{{ loop.n + 1 }}", seen: "{{ loop.seen + [loop.n, steps.inner.n] }}"}
            """,
            {"n": 2, "step": 5, "seen": [0, 10, 1, 10]},
        ),
        "step outputs are local to one iteration": (
            """
            - while: loop.n < 2
              accumulate: {n: 0, seen: []}
              do:
                - {match: loop.n, when: {0: {id: first, compute: {x: 1}}}, otherwise: {compute: 0}}
                - compute: {n: "{{ loop.n + 1 }}", seen: "{{ loop.seen + [steps.first.x] }}"}
            """,
            {"n": 2, "seen": [1, None]},
        ),
    }
)
def test_while(case):
    assert_run_result(*case)


REVIEW_MACHINE = """
    - id: review
      accumulate: {n: 0, last: null}
      %s
      states:
        draft:
          do: {id: write, compute: {n: "{{ loop.n + 1 }}"}}
          next: judge
        judge:
          do: {compute: {last: "{{ steps.write.n }}"}}
          next:
            - {if: loop.last == 2, to: accepted}
            - {if: loop.last == 2, to: rejected}
            - to: draft
        accepted: {}
        rejected: {}
"""


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("", {"n": 2, "last": 2, "state": "accepted"}),
        ("start: rejected", {"n": 0, "last": None, "state": "rejected"}),
        ("max_iterations: 5", {"n": 2, "last": 2, "state": "accepted"}),
        ("max_iterations: 4", ExpectedError("limit", "max_iterations=4", "review")),
    ],
)
def test_states_take_first_true_transition_after_accumulator_update(option, expected):
    assert_run_result(REVIEW_MACHINE % option, expected)


@parametrize_cases(
    {
        "a final state runs its body": (
            "- {accumulate: {n: 0}, states: {only: {do: {compute: {n: 1}}}}}",
            {"n": 1, "state": "only"},
        ),
        "no transition is true": (
            "- states: {a: {next: [{if: 1 > 2, to: b}]}, b: {}}",
            ExpectedError("expression", "state `a`"),
        ),
    }
)
def test_states(case):
    assert_run_result(*case)


@parametrize_cases(
    {
        "in order": (
            "- {for_each: range(3), do: {call: @note, with: {value: '{{ item }}'}}}\n- compute: 0",
            0,
            [0, 1, 2],
        ),
        "empty array": ("- {for_each: '[]', do: {fail: never}}", []),
        "as names the item": (
            "- {for_each: '[1, 2]', as: row, do: {for_each: '[10, 20]', do: {compute: '{{ row + item }}'}}}",
            [[11, 21], [12, 22]],
        ),
        "a skipped item keeps its index": ("- {for_each: '[1, 2]', do: {if: item == 2, compute: x}}", [None, "x"]),
        "a string is rejected": (
            "- {id: a, call: @note, with: {value: abc}}\n- {for_each: steps.a.value, do: {compute: 1}}",
            ExpectedError("expression", "needs an array"),
        ),
        "an error stops the later items": (
            "- {for_each: '[1, 2]', do: [{call: @note, with: {value: '{{ item }}'}}, {fail: stop}]}",
            ExpectedError("failed"),
            [1],
        ),
    }
)
def test_for_each(case):
    assert_run_result(*case)
