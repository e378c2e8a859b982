"""Patches, which replace the values that successive events of one step repeat."""

import copy
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.runtime.event_patches import MIN_BASE_BYTES, EventPatcher
from engine.runtime.events import StepFinished
from support.commands import run_cli
from support.machines import write_test_file
from support.serving import ServerProcess

MACHINE = """
    inputs: {count: integer}
    steps:
      - while: loop.n < input.count
        max_iterations: 1000
        accumulate: {n: 0, items: [], reversed: [], text: ""}
        do:
          compute:
            n: "{{ loop.n + 1 }}"
            items: "{{ loop['items'] + ['x' * 100] }}"
            reversed: "{{ [loop.n] + loop.reversed }}"
            text: "{{ loop.text ~ 'y' * 100 }}"
"""
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.0, "", "a", "ab", "ba"]),
    lambda items: st.lists(items, max_size=4) | st.dictionaries(st.sampled_from("abc"), items),
)


def apply_patch(value, operations):
    root = [copy.deepcopy(value)]
    for operation in operations:
        parent, key = root, 0
        for next_key in operation["path"]:
            parent, key = parent[key], next_key
        match operation["op"]:
            case "set":
                parent[key] = operation["value"]
            case "append":
                parent[key] += operation["value"]
            case "prepend":
                parent[key] = operation["value"] + parent[key]
            case "splice":
                parent[key][operation["start"] : operation["start"] + operation["delete_count"]] = operation["value"]
    return root[0]


def restore_outputs(lines):
    outputs = {}
    for event in map(json.loads, lines):
        if event["type"] == "step_finished":
            patch = event.get("patch")
            output = apply_patch(outputs[patch["base"]], patch["operations"]) if patch else event["output"]
            outputs[event["address"]] = output
    return list(outputs.values())


@given(st.lists(JSON_VALUES, min_size=2, max_size=5))
def test_patches_restore_every_value_exactly(values):
    outputs = [{"padding": "x" * MIN_BASE_BYTES, "value": value} for value in values]
    patcher = EventPatcher()
    events = [StepFinished(output, address=f"loop[{index}]/a") for index, output in enumerate(outputs)]
    lines = [msgspec.json.encode(patcher.compress_event(event)) for event in events]
    assert json.dumps(restore_outputs(lines)) == json.dumps(outputs)
    assert all(b'"patch"' in line for line in lines[1:])


@pytest.mark.parametrize(
    "outputs", [["a", "ab"], ["a" * MIN_BASE_BYTES, "b" * MIN_BASE_BYTES], ["a" * MIN_BASE_BYTES, 1]]
)
def test_small_or_unrelated_value_is_sent_in_full(outputs):
    patcher = EventPatcher()
    events = [StepFinished(output, address=f"loop[{index}]/a") for index, output in enumerate(outputs)]
    assert list(map(patcher.compress_event, events)) == events


def read_command_events(count):
    return run_cli("run", "case.yaml", "-i", f"count={count}", "--events").err.splitlines()


def read_http_events(count):
    with ServerProcess("serve", "case.yaml") as server:
        run_id = server.start_run("case", {"count": count}, wait=True)
        lines = server.http.get(f"/runs/{run_id}/events").text.splitlines()
    return [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]


@pytest.mark.parametrize("read_events", [read_command_events, read_http_events])
def test_stream_of_growing_accumulator_is_linear(read_events):
    write_test_file(MACHINE)
    lines = read_events(300)
    *_, last_iteration, loop_output = restore_outputs(lines)
    assert (last_iteration, len(loop_output["text"])) == (loop_output, 30_000)
    assert sum(map(len, lines)) < 300 * 1500
