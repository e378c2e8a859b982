import pytest

from support.machines import write_test_file
from support.serving import ServerProcess, write_gate_tool

MACHINES = {
    "double": """
        description: Doubles a number.
        inputs: {n: integer, note?: string}
        outputs: {doubled: integer}
        steps:
          - {id: refuse, if: input.n == 13, fail: unlucky}
          - {id: times, compute: {doubled: "{{ input.n * 2 }}"}}
    """,
    "held": """
        inputs: {gate: string}
        steps:
          - {id: first, compute: 1}
          - {id: hold, call: ./gate.py:hold, with: {name: "{{ input.gate }}"}, idempotent: true}
    """,
    "note": """
        steps:
          - {id: say, ask_person: How many?, returns: {count: integer}}
          - {id: save, call: std/write_file, with: {path: note.txt, content: "{{ steps.say.count }} eggs"}}
    """,
    "both": """
        inputs: {gate: string}
        steps:
          - parallel:
              - {id: who, ask_person: Who?}
              - {id: hold, call: ./gate.py:hold, with: {name: "{{ input.gate }}"}, idempotent: true}
    """,
}


@pytest.fixture
def machines():
    write_gate_tool()
    for name, text in MACHINES.items():
        write_test_file(text, f"{name}.yaml")


@pytest.fixture
def server(machines):
    with ServerProcess("serve", ".") as process:
        yield process
