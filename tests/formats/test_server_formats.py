"""The OpenAPI document and the recovery records of `engine serve` keep the format of release 0.2.0."""

import json
from pathlib import Path

import pytest

from support.machines import write_test_file
from support.polling import wait_until
from support.serving import ServerProcess, write_gate_tool

DIRECTORY = Path(__file__).parent / "serve"
MACHINE = """
    machine: survey
    description: Asks for a name while a tool call is running.
    inputs: {gate: string, note?: string, size: {enum: [s, m], default: s}}
    outputs: {name: string}
    steps:
      - id: both
        parallel:
          - {id: who, ask_person: Who?}
          - {id: hold, call: ./gate.py:hold, with: {name: "{{ input.gate }}"}, idempotent: true}
      - compute: {name: "{{ steps.both.who.text }}"}
"""


@pytest.fixture
def server():
    write_gate_tool()
    with ServerProcess("serve", write_test_file(MACHINE)) as started:
        yield started


def remove_prose(value):
    """Return `value` without its `description` and `summary` strings. Properties with those names are kept."""
    if isinstance(value, list):
        return [remove_prose(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: remove_prose(item)
        for key, item in value.items()
        if not (key in ("description", "summary") and isinstance(item, str))
    }


def remove_additions(value, released, key=None):
    """Return `value` without the keys and the `enum` values that `released` lacks."""
    if isinstance(value, dict) and isinstance(released, dict):
        return {name: remove_additions(item, released[name], name) for name, item in value.items() if name in released}
    return [item for item in value if item in released] if key == "enum" else value


def test_openapi_document_has_only_additions(server):
    released = json.loads((DIRECTORY / "openapi.json").read_text())
    assert remove_additions(remove_prose(server.http.get("/openapi.json").json()), released) == released


def test_recovery_record_path_and_content_are_unchanged(server):
    run_id = server.post_run("survey", {"gate": "closed"}, key="example").json()["run_id"]
    [request] = wait_until(lambda: server.get_run(run_id)["requests"])
    assert server.post_reply(run_id, request["id"], "answer", "Ada").status_code == 202
    records = {
        path.relative_to(".engine").as_posix(): json.loads(path.read_text().replace(str(Path.cwd()), "/srv/demo"))
        for path in Path(".engine/duties").rglob("*.json")
    }
    assert records == json.loads((DIRECTORY / "recovery_records.json").read_text())
