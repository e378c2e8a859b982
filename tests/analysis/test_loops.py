import pytest

from support.checking import assert_error, assert_no_diagnostics, assert_warning


def test_accumulator_types_are_inferred_from_the_body():
    machine = """
        steps:
          - while: loop.seen | length < 3
            accumulate: {seen: [], best: null}
            do:
              - {id: rate, ask: "{{ loop.seen[-1].§scroe }} {{ loop.best.score }}", returns: {score: integer}}
              - compute: {seen: "{{ loop.seen + [steps.rate] }}", best: "{{ steps.rate }}"}
          - compute: "{{ loop.seen[0].score }} {{ loop.seen[0].§scroe }}"
    """
    assert_error(machine, "unknown-field", "`score`")


def test_slowly_converging_types_cause_no_false_positive():
    shifts = ", ".join(f"a{n}: '{{{{ loop.a{n + 1} }}}}'" for n in range(8))
    assert_no_diagnostics(f"""
        steps:
          - while: not loop.a0
            accumulate: {{{", ".join(f"a{n}: 0" for n in range(9))}}}
            do: {{compute: {{{shifts}, a8: {{x: 1}}, peek: "{{{{ loop.a0 and loop.a0.x }}}}"}}}}
    """)


def test_innermost_of_deeply_nested_loops_is_checked():
    step = "{ask: '{{ loop.§cuont }}'}"
    for _ in range(20):
        count = "{compute: {count: '{{ loop.count + 1 }}'}}"
        step = f"{{while: loop.count < 2, accumulate: {{count: 0}}, do: [{step}, {count}]}}"
    assert_error(f"steps: [{step}]", "unknown-accumulator", "`count`")


def test_accumulator_is_visible_after_a_flow_but_not_after_an_enclosing_loop():
    machine = """
        steps:
          - {for_each: "[1]", do: {run: count}}
          - compute: "{{ loop.§n }}"
          - run: count
          - compute: "{{ loop.n }}"
        flows: {count: {while: loop.n < 1, accumulate: {n: 0}, do: {compute: {n: 1}}}}
    """
    assert_error(machine, "unknown-accumulator")


@pytest.mark.parametrize(
    ("loop", "expected_text"),
    [
        ("while: §not loop.done, accumulate: {done: false, n: 0}, do: {compute: {n: 1}}", "`done`"),
        ("while: §not loop.done, accumulate: {done: false}, do: [{compute: {done: true}}, {ask: Hi}]", "last step"),
        ("while: §true, do: {ask: Hi}", "accumulate"),
    ],
)
def test_invariant_condition_is_an_error(loop, expected_text):
    assert_error(f"steps: [{{{loop}}}]", "endless-loop", expected_text)


@pytest.mark.parametrize(
    "loop",
    [
        "while: 'true', do: {run: leave}",
        "while: 'true', do: {call: std/clock}, on_error: continue",
        "while: not loop.done, accumulate: {done: false}, do: {compute: '{{ input.data }}'}",
        "while: not loop.done, accumulate: {done: false}, do: {ask: Hi, on_error: {compute: {done: true}}}",
        "while: 'loop[input.data.key]', accumulate: {go: true}, do: {compute: {go: null}}",
    ],
)
def test_loop_that_can_terminate_has_no_diagnostics(loop):
    flows = "flows: {leave: {return: 1}}" if "leave" in loop else ""
    assert_no_diagnostics(f"inputs: {{data: object}}\nsteps: [{{{loop}}}]\n{flows}")


def test_misspelt_accumulator_is_one_error():
    machine = """
        steps: [{while: not loop.done, accumulate: {done: false}, do: {run: f}}]
        flows: {f: {match: "1", when: {1: {compute: {§doen: true}}}, otherwise: {compute: {}}}}
    """
    assert_error(machine, "misspelt-accumulator", "`done`")


def test_similar_key_is_a_warning_if_another_state_sets_the_accumulator():
    machine = """
        steps:
          - accumulate: {notes: []}
            states: {a: {do: {%s: x}}, next: b}, b: {do: {compute: {notes: [x]}}}}
    """
    assert_warning(machine % "compute: {§note", "lost-update", "`notes`")
    assert_no_diagnostics(machine % "id: readable, compute: {note")


@pytest.mark.parametrize(
    ("seed", "update", "code"),
    [
        ("§x: []", "", "unset-accumulator"),
        ("§x: null", "", "unset-accumulator"),
        ("§x: []", "x: '{{ loop.x[1:] }}'", "unset-accumulator"),
        ("x: §'false'", "x: true", "quoted-seed"),
        ("x: null", "x: {a: 1}, y: '{{ loop.x.§b }}'", "unknown-field"),
        ("x: null", "x: text, y: '{{ loop.x §- 1 }}'", "wrong-type"),
        ("x: 5", "", None),
        ("x: []", "x: '{{ loop.x + [loop.n] }}'", None),
        ("x: null", "x: '{{ {\"a\": 1} if loop.n else \"text\" }}', y: '{{ loop.x.a }}'", None),
    ],
)
def test_seed_inconsistent_with_its_updates_is_a_warning(seed, update, code):
    body = f"{{compute: {{n: '{{{{ loop.n + 1 }}}}', {update}}}}}"
    machine = f"steps: [{{while: loop.n < 3, accumulate: {{n: 0, {seed}}}, do: {body}}}]"
    if code:
        assert_warning(machine, code)
    else:
        assert_no_diagnostics(machine)


def test_wrong_seed_type_is_not_masked_by_its_update():
    machine = "steps: [{while: not loop.all, accumulate: {all: ''}, do: {compute: {all: '{{ loop.all §+ [1] }}'}}}]"
    assert_error(machine, "wrong-type")


def test_state_output_is_an_enum_of_the_final_states():
    machine = "steps: [{id: s, states: {a: {next: b}, b: {}}}, {if: steps.s.state == '§a', ask: Hi}]"
    assert_error(machine, "impossible-comparison", "`b`")


def test_for_each_requires_an_array():
    assert_error("steps: [{id: a, ask: Hi}, {for_each: §steps.a, do: {ask: '{{ item.x }}'}}]", "wrong-type")
