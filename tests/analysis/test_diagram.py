"""Diagram construction, and the mapping of effect addresses to nodes."""

import json

import pytest
from hypothesis import given

import engine
from engine.analysis.diagram.builder import END_NODE_ID, START_NODE_ID, build_diagram
from engine.language.walk import iter_machine_steps
from engine.runtime.events import ModelCalled, StepStarted, ToolCalled
from support import generated
from support.machines import FakeModel, load_test_machine, write_test_file


def build_test_diagram(text):
    return build_diagram(load_test_machine(text).linked_program.program.machine)


def format_edges(text):
    diagram = build_test_diagram(text)
    titles_by_id = {node_id: node.title for node_id, node in diagram.nodes.items()} | {
        START_NODE_ID: "START",
        END_NODE_ID: "END",
    }
    return {
        f"{titles_by_id[edge.source]} {edge.kind}{f'({edge.label})' if edge.label else ''} {titles_by_id[edge.target]}"
        for edge in diagram.edges
    }


def test_loop_head_has_the_back_edge_and_the_exit_edge():
    assert format_edges("""
        steps:
          - {id: count, while: loop.n < 2, accumulate: {n: 0}, do: {id: add, compute: {n: "{{ loop.n + 1 }}"}}}
    """) == {"START next count", "count next add", "add repeat count", "count next(done) END"}


def test_arm_labels_distinguish_value_types():
    assert format_edges("""
        inputs: {x: any}
        steps:
          - id: pick
            match: input.x
            when: {1: {id: a, compute: 1}, "1": {id: b, return: 2}, red: {id: c, fail: no}}
            otherwise: {id: d, compute: 4}
          - {id: last, compute: 5}
    """) == {
        *("START next pick", "pick next(1) a", 'pick next("1") b', "pick next(red) c", "pick next(otherwise) d"),
        *("a next last", "d next last", "b next END", "last next END"),
    }


def test_state_edges_follow_transitions():
    assert format_edges("""
        inputs: {x: boolean}
        steps:
          - id: all
            start: two
            states:
              one: {do: {id: a, compute: {}}, next: two}
              two:
                do: {id: b, match: input.x, when: {true: {id: c, compute: {}}, false: {id: d, compute: {}}}}
                next: [{if: input.x, to: over}, {to: one}]
              over: {}
    """) == {
        *("START next all", "all next b", "a next b", "b next(true) c", "b next(false) d", "c next next"),
        *("d next next", "next next(input.x) over", "next next(otherwise) a", "over next END"),
    }


def test_branches_handlers_tools_and_conditions_have_edges():
    assert format_edges("""
        inputs: {x: boolean}
        steps:
          - {id: early, if: input.x, return: 0}
          - id: both
            parallel:
              - {id: agent, ask: hi, tools: {find: std/glob}}
              - {id: read, call: std/read_file, with: {path: a}, on_error: {id: instead, compute: 1}}
    """) == {
        *("START next early", "early next END", "early next(skipped) both", "both next agent", "both next read"),
        *("agent uses tools", "read error(on error) instead", "agent next END", "read next END", "instead next END"),
    }


def test_single_caller_flow_is_inlined_and_shared_flow_is_detached():
    assert format_edges("""
        steps: [{id: a, run: once}, {id: b, run: twice}, {id: c, run: twice}]
        flows: {once: {id: x, compute: 1}, twice: {id: y, compute: 2}}
    """) == {"START next a", "a next x", "x next b", "b next c", "c next END", "b uses(runs) y", "c uses(runs) y"}


@pytest.mark.parametrize("caller_count", [1, 2])
def test_each_flow_of_a_long_chain_is_added_once(caller_count):
    flows = {f"f{n}": [{"run": f"f{n + 1}"}] * caller_count for n in range(12 if caller_count > 1 else 60)}
    flows[f"f{len(flows)}"] = [{"compute": 1}]
    diagram = build_test_diagram("machine: chain\nsteps: [{run: f0}]\nflows: " + json.dumps(flows))
    assert len(diagram.nodes) == 3 + sum(map(len, flows.values()))
    assert len(diagram.groups) == len(flows)


@given(generated.generate_machines())
def test_every_step_is_one_node_and_every_edge_connects_nodes(data):
    machine = generated.load_generated_machine(data).linked_program.program.machine
    diagram = build_diagram(machine)
    assert {node_id for node_id in diagram.nodes if "/" not in node_id} == {
        step.key for step in iter_machine_steps(machine)
    }
    assert {end for edge in diagram.edges for end in (edge.source, edge.target)} == diagram.nodes.keys()
    groups = [None, *(group.id for group in diagram.groups)]
    assert len(set(groups)) == len(groups)
    assert all(group.parent in groups[:index] for index, group in enumerate(diagram.groups, 1))
    assert all(node.group in groups for node in diagram.nodes.values())


def test_addresses_map_to_their_nodes():
    write_test_file(
        "steps: [{id: inner, for_each: '[1]', do: {id: pick, compute: 1}}, {id: flaky, compute: 1}]", "other.yaml"
    )
    machine = load_test_machine("""
        steps:
          - id: steps
            for_each: "['a/b#1!x~2']"
            do: {id: pick, match: item, when: {a/b#1!x~2: {call: ./other.yaml}}, otherwise: {compute: 0}}
          - id: flaky
            retry: 2
            on_error: {id: rescue, compute: 1}
            do: {id: bad, compute: 1, ensure: [{that: "false"}]}
          - {id: agent, ask: hi, tools: [./other.yaml]}
    """)
    call = engine.Message("assistant", tool_calls=(engine.ToolCall("1", "other", {}),))
    events = []
    diagram = build_diagram(machine.linked_program.program.machine)
    machine.run(model=FakeModel(call, "ok"), on_event=events.append)

    def get_node_titles(event_class):
        return [
            diagram.nodes[diagram.find_node_id(event.address)].title
            for event in events
            if isinstance(event, event_class)
        ]

    call_title = "call ./other.yaml"
    assert get_node_titles(StepStarted) == [
        "steps",
        "pick",
        *[call_title] * 4,
        "flaky",
        "bad",
        "bad",
        "rescue",
        *["agent"] * 4,
    ]
    assert get_node_titles(ToolCalled) == [call_title, "agent"]
    assert get_node_titles(ModelCalled) == ["agent", "agent"]
    assert [diagram.find_node_id(address) for address in ("", "gone", "!time")] == [None] * 3
    assert diagram.find_node_id("agent#0.1!approve") == "agent"
