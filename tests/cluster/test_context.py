"""`engine.Context`, `deps` and classes as fields on a cluster."""

import json

import pytest

from support.commands import run_cli
from support.machines import write_test_file

pytestmark = pytest.mark.cluster

APPLICATION = """
import engine, pydantic

class Order(pydantic.BaseModel):
    id: str

    @pydantic.field_validator("id")
    @classmethod
    def normalize_id(cls, value):
        return value.upper()

USER = "ann"

def describe(context: engine.Context[str]) -> dict:
    return {"user": context.deps, "run": context.run_id, "inputs": context.inputs, "key": context.idempotency_key}
"""


@pytest.fixture
def machine_file():
    write_test_file(APPLICATION, "application.py")
    return write_test_file("inputs: ./application.py:Order\nsteps: [{call: ./application.py:describe}]")


def test_a_tool_gets_the_same_context_as_in_a_local_run(cluster, machine_file):
    cluster.start_worker(".", "--deps", "application.py:USER")
    output = json.loads(cluster.run_machine(machine_file, "a1").out)
    assert (output["user"], output["run"], output["inputs"]) == ("ann", cluster.run_id, {"id": "A1"})
    local_result = run_cli("run", machine_file, "a1", "--run-id", cluster.run_id, "--deps", "application.py:USER")
    assert json.loads(local_result.out) == output


def test_deps_must_be_on_the_worker(cluster, machine_file):
    cluster.start_worker()
    result = cluster.run_machine(machine_file, "a1")
    assert (result.code, "to every worker" in result.err) == (2, True)
    assert "cannot be sent" in cluster.run_machine(machine_file, "a1", "--deps", "application.py:USER").err
