import pytest

from support.checking import assert_error, assert_no_diagnostics, check_marked_machine


@pytest.mark.parametrize(
    ("machine", "expected_text"),
    [
        ("steps: [{ask: '{{ steps.§b }}'}, {id: b, ask: Hi}]", "later"),
        ("steps: [{id: a, ask: Hi, ensure: [{that: steps.§a.text}]}]", "`output`"),
        ("steps: [{for_each: '[1]', do: {id: a, ask: Hi}}, {ask: '{{ steps.§a }}'}]", "`for_each`"),
        ("steps: [{states: {only: {do: {id: a, ask: Hi}}}}, {ask: '{{ steps.§a }}'}]", "`states`"),
        ("steps: [{while: steps.§a.text, do: {id: a, ask: Hi}}]", "accumulator"),
        ("steps: [{run: f}, {ask: '{{ steps.§a }}'}]\nflows: {f: {id: a, ask: Hi}}", "flow `f`"),
        ("steps: [{parallel: [{id: a, ask: Hi}, {id: b, ask: '{{ steps.§a }}'}]}]", "sibling"),
        ("steps: [{parallel: [{id: p, do: [{ask: '{{ steps.§a }}'}, {id: a, ask: Hi}]}]}]", "later"),
    ],
)
def test_out_of_scope_error_includes_the_reason(machine, expected_text):
    assert_error(machine, "step-out-of-scope", expected_text)


def test_unknown_step_error_suggests_the_closest_id():
    assert_error("steps: [{id: draft, ask: Hi}, {ask: '{{ steps.§darft.text }}'}]", "unknown-step", "`draft`")


def test_steps_of_arms_branches_and_handlers_are_visible_later():
    assert_no_diagnostics("""
        steps:
          - {match: "1", when: {1: {id: arm, ask: Hi}}, on_error: {id: rescue, compute: "{{ error.output.x }}"}}
          - parallel: [{id: branch, do: {id: inner, ask: Hi}}]
          - {id: word, compute: text, on_error: continue}
          - ask: "{{ steps.arm.text }} {{ steps.rescue }} {{ steps.inner.text }} {{ steps.word.error.kind }}"
    """)


def test_let_binds_sequentially_after_if_and_is_local_to_its_step():
    machine = """
        steps:
          - if: §a
            let: {a: "{{ §b }}", b: 1, c: "{{ b }}"}
            do: {run: f}
            ensure: [{that: output == c}]
            on_error: {compute: "{{ c }} {{ §output }}"}
          - compute: "{{ §c }}"
        flows: {f: {compute: "{{ c }}"}}
    """
    assert_error(machine, "unknown-name")


def test_ensure_for_each_binds_the_item_type():
    step = "steps: [{ask: Hi, returns: {lines: [{fields: {n: integer}}]}, ensure: [%s]}]"
    assert_no_diagnostics(step % "{for_each: output.lines, that: item.n > 0, else: '{{ item.n }}'}")
    assert_error(step % "{for_each: output.lines, that: item.§m > 0}", "unknown-field")
    assert_error(step % "{for_each: §output, that: item.n > 0}", "wrong-type")
    assert_error(step % "{for_each: output.lines, that: item}, {that: §item}", "unknown-name")


def test_catch_requires_valid_error_kinds_and_a_handler():
    assert_error("steps: [{ask: Hi, catch: [§modle], on_error: continue}]", "bad-value", "`model`")
    assert_error("steps: [{ask: Hi, catch: §{compute: 1}, on_error: continue}]", "bad-value", "under `on_error`")
    assert_error("steps: [{ask: Hi, §catch: model}]", "missing-key", "`on_error`")


def test_step_types_are_visible_across_states():
    machine = """
        steps:
          - states:
              draft: {do: {ask: "{{ steps.judge.notes }} {{ steps.judge.§ntoes }}"}, next: critique}
              critique:
                do: {id: judge, ask: Judge, returns: {ok: boolean, notes: string}}
                next: [{if: steps.judge.§okay, to: done}, {to: draft}]
              done: {}
    """
    assert_error(machine, "unknown-field")


def test_flow_is_checked_in_the_scope_of_each_caller():
    machine = """
        steps:
          - {let: {row: {price: 1}}, run: f}
          - {let: {row: {cost: 1}}, run: f}
          - {let: {row: {sum: 1}}, run: f}
        flows: {f: {compute: "{{ row.§price }}"}}
    """
    assert_error(machine, "unknown-field", "`cost`")


def test_comparison_in_a_flow_must_be_satisfiable_for_only_one_caller():
    assert_no_diagnostics("""
        steps: [{let: {x: 1}, run: f}, {let: {x: all}, run: f}]
        flows: {f: {compute: "{{ x == 'all' }}"}}
    """)


def test_unused_flow_is_checked_with_an_unknown_caller():
    machine = """
        inputs: {word: string}
        steps: [{id: first, let: {x: 1}, ask: Hi}]
        flows:
          spare: [{id: own, ask: "{{ x.y }} {{ steps.first.any }} {{ input.§wrod }}"}, {ask: "{{ steps.own.§txet }}"}]
    """
    assert_error(machine, "unknown-field")


def test_recursive_flow_is_an_error():
    assert_error("steps: [{run: a}]\nflows: {a: {run: b}, b: {run: §a}}", "recursive-flow", "a -> b -> a")


@pytest.mark.parametrize(
    "machine",
    [
        "steps: [{parallel: [§{id: a, return: 1}, {id: b, ask: Hi}]}]",
        "steps: [{for_each: '[1]', concurrency: 2, do: {run: §a}}]\nflows: {a: {run: b}, b: {return: 1}}",
    ],
)
def test_return_in_a_concurrent_branch_is_an_error(machine):
    assert_error(machine, "concurrent-return")


def test_return_is_allowed_in_a_sequential_loop_and_in_a_handler():
    assert_no_diagnostics("""
        steps:
          - {for_each: "[1]", do: {return: 1}}
          - {parallel: [{id: a, ask: Hi}], on_error: {return: 2}}
    """)


def test_invalid_step_causes_no_cascading_error():
    diagnostics, _ = check_marked_machine("""
        outputs: {count: integer}
        steps:
          - {id: bad, while: loop.count < 3, ask: Hi, accumulate: {count: 0}, do: {id: inner, ask: Hi}}
          - compute: {count: "{{ steps.bad.count + steps.inner.x + loop.count }}"}
    """)
    assert [diagnostic.code for diagnostic in diagnostics] == ["verb"]


def test_check_terminates_for_exponentially_many_flow_scopes():
    flow_template = "  f%d: [{let: {x: {a: '{{ x }}'}}, run: f%d}, {let: {x: {b: '{{ x }}'}}, run: f%d}]\n"
    flows = "".join(flow_template % (n, n + 1, n + 1) for n in range(100))
    machine = f"steps: [{{let: {{x: 1}}, run: f0}}]\nflows:\n{flows}  f100: {{compute: '{{{{ [x, §y] }}}}'}}"
    assert_error(machine, "unknown-name")


def test_check_terminates_for_exponentially_large_types():
    step_template = "  - {id: s%d, compute: {a: '{{ steps.s%d }}', b: '{{ steps.s%d or 1 }}'}}\n"
    steps = "".join(step_template % (n + 1, n, n) for n in range(100))
    assert_error(f"steps:\n  - {{id: s0, ask: Hi}}\n{steps}  - ask: '{{{{ steps.s100.§c }}}}'", "unknown-field")


def test_suggestions_are_limited_for_thousands_of_unknown_names():
    steps = "".join(f"- {{id: step_{n}, compute: '{{{{ steps.stpe_{n - 1} }}}}'}}\n" for n in range(2000))
    diagnostics, _ = check_marked_machine(f"steps:\n{steps}")
    assert (
        len(diagnostics) == 2000
        and diagnostics[1].hint == "did you mean `step_0`?"
        and "check again" in diagnostics[-1].hint
    )
    assert_error("steps: [{id: step, compute: 1}, {compute: '{{ steps.§stpe }}'}]", "unknown-step", "`step`?")
