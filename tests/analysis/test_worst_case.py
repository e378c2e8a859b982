import pytest

import engine
from engine.analysis.worst_case import compute_worst_case
from support.machines import FakeModel, load_test_machine, run_cli_subprocess, write_test_file

INPUTS = "inputs: {any?: [string], few?: {type: array, maxItems: 4}, n: {type: integer, default: 1, maximum: 6}}\n"
COUNTER_LOOP = "accumulate: {n: 0}, do: [{ask: '{{ loop.n }}'}, {compute: {n: '{{ loop.n + 1 }}'}%s}]"


def analyze_machine(text):
    return compute_worst_case(load_test_machine(text).linked_program.program)


@pytest.mark.parametrize(
    ("steps", "call_count"),
    [
        ("{compute: 1}, {ask_person: Well.}", 0),
        ("{ask: A}, {ask: B, if: input.n}", 6),
        ("{ask: A, retry: 4, on_error: {ask: B}}", 15),
        ("{ask: A, retry: 4, budget: {model_calls: 5}, on_error: {ask: B}}", 8),
        ("{ask: A, tools: [std/clock], max_turns: 5}", 8),
        ("{ask: A, model: {extra: {tools: [{type: web_search}]}}}", 13),
        ("{match: input.n, when: {1: {ask: A}, 2: [{ask: B}, {ask: C}]}}", 6),
        ("{parallel: [{id: a, ask: A}, {id: b, ask: B}]}", 6),
        ("{for_each: '[1, 2]', do: {for_each: input.few | sort, do: {ask: A}}}", 24),
        ("{for_each: 'input.any[:5]', do: {ask: A}}", 15),
        ("{for_each: 'input.any[-2:]', do: {ask: A}}", 6),
        ("{for_each: 'range(2, input.n)', do: {ask: A}}", 12),
        ("{for_each: input.any, do: {compute: 1}}", 0),
        ("{for_each: input.any, do: {ask: A}, budget: {model_calls: 7}}", 7),
        (f"{{while: loop.n < 5, {COUNTER_LOOP % ''}}}", 15),
        (f"{{while: input.any and loop.n <= input.n, {COUNTER_LOOP % ''}}}", 21),
        (f"{{while: loop.n < 5 or input.any, max_iterations: 9, {COUNTER_LOOP % ''}}}", 27),
        (f"{{while: loop.n < 5, {COUNTER_LOOP % ', if: input.any'}}}", 300),
        ("{states: {a: {do: {ask: A}, next: b}, b: {do: {ask: B}}}}", 6),
        ("{max_iterations: 5, states: {a: {do: {ask: A}, next: b}, b: {next: [{if: input.n, to: a}, c]}, c: {}}}", 9),
    ],
)
def test_model_call_bound_follows_from_the_control_flow(steps, call_count):
    worst_case = analyze_machine(f"{INPUTS}steps: [{steps}]")
    assert (worst_case.model_calls, worst_case.is_capped_by_budget) == (call_count, False)


@pytest.mark.parametrize(
    "steps",
    [
        "{for_each: input.any, do: {ask: A}}",
        "{for_each: input.few + input.any, do: {ask: A}}",
        "{ask: A, tools: [./helper.yaml]}",
        "{ask: A}, {call: ./case.yaml, if: input.n}",
        "{max_iterations: 999999999, states: {a: {do: {ask: A}, next: [{if: input.n, to: a}, b]}, b: {}}}",
    ],
)
def test_unbounded_control_flow_is_capped_by_the_budget(steps):
    write_test_file("steps: [{ask: Help.}]", "helper.yaml")
    assert analyze_machine(f"{INPUTS}steps: [{steps}]").model_calls == 1_000
    worst_case = analyze_machine(f"{INPUTS}budget: {{model_calls: 40}}\nsteps: [{steps}]")
    assert (worst_case.model_calls, worst_case.is_capped_by_budget) == (40, True)


def test_flows_and_called_machines_are_counted_per_call():
    write_test_file("budget: {model_calls: 2}\nsteps: [{ask: Help.}]", "helper.yaml")
    flows = "flows: {twice: [{run: once}, {run: once}], once: [{ask: A}, {call: ./helper.yaml}], idle: {ask: B}}"
    assert analyze_machine(f"steps: [{{run: twice}}, {{run: once}}]\n{flows}").model_calls == 15


def test_exponential_chain_of_flows_is_capped_by_the_budget():
    flows = ", ".join(f"f{n}: [{{run: f{n + 1}}}, {{run: f{n + 1}}}]" for n in range(1_200))
    assert analyze_machine(f"steps: [{{run: f0}}]\nflows: {{{flows}, f1200: {{ask: A}}}}").is_capped_by_budget


def test_worst_case_run_reaches_the_bound_exactly():
    machine = load_test_machine("""
        steps:
          - for_each: range(2)
            do:
              do: {ask: A, tools: [std/calculate], max_turns: 2, protocol: native, returns: {n: integer}}
              ensure: [{that: output.n > 0}]
              retry: 2
              on_error: {ask: B, returns: {n: integer}, on_error: continue}
    """)
    tool_calls = [engine.ToolCall(f"call{n}", "calculate", {"expression": f"{n} + 1"}) for n in range(2)]
    attempt = [*(engine.Message("assistant", "", tool_calls=(call,)) for call in tool_calls), "no", "no", {"n": 0}]
    model = FakeModel(*(attempt * 2 + ["no"] * 3) * 2)
    assert (
        machine.run(model=model).usage.model_calls
        == compute_worst_case(machine.linked_program.program).model_calls
        == 26
    )


def test_only_reachable_and_permitted_capabilities_are_listed():
    write_test_file("def double(n: int) -> int:\n    return 2 * n\n", "tool.py")
    write_test_file(
        "permissions: {shell: deny}\nsteps: [{ask: A, tools: [std/shell, std/http, './tool.py:double']}]", "b.yaml"
    )
    write_test_file("""
        permissions: {http: [example.com], shell: allow}
        mcp: {shop: {command: serve}}
        steps: [{call: ./b.yaml}, {ask: A, attach: a.png, tools: [mcp/shop]}]
        flows: {idle: {call: std/write_file, with: {path: a, content: b}}}
    """)
    expected_summary = "reaches read, http (`example.com`), mcp (asks first), Python code"
    assert f"case.yaml: at most 46 model calls; {expected_summary}\n" in run_cli_subprocess("check", "case.yaml").stdout
