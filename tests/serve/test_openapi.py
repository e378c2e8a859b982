import json
import subprocess
import sys

from jsonschema_rs import Draft202012Validator

from support.machines import write_test_file
from support.serving import TOKEN, ServerProcess

TREE_SCHEMA = {"type": "object", "properties": {"parts": {"type": "array", "items": {"$ref": "#"}}}}


def write_tree_machine():
    write_test_file(json.dumps(TREE_SCHEMA), "tree.json")
    write_test_file("""
        machine: a tree/é
        inputs: {tree: {$ref: ./tree.json}, region: {type: string, env: REGION}, size: {enum: [s, m], default: s}}
        steps: [{compute: "{{ input }}"}]
    """)


def test_each_machine_has_an_operation_with_its_own_schemas(machines):
    write_tree_machine()
    with ServerProcess("serve", ".", REGION="north") as server:
        document = server.http.get("/openapi.json").json()
        name = server.http.get("/machines").json()[1]["name"]
        assert server.post_run(name, {"tree": {}}, wait=True).json()["output"]["region"] == "north"
    assert document["paths"]["/machines/double/runs"]["post"]["description"] == "Doubles a number."
    assert document["components"]["schemas"]["double.outputs"]["properties"] == {"doubled": {"type": "integer"}}
    body = document["paths"][f"/machines/{name}/runs"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    inputs = Draft202012Validator(body | {"components": document["components"]}, offline=True)
    assert inputs.is_valid({"tree": {"parts": [{"parts": [{}]}]}})
    assert not inputs.is_valid({"tree": {"parts": [{"parts": [1]}]}})


def test_schemathesis_finds_no_server_error_or_undocumented_response(machines):
    write_tree_machine()
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with ServerProcess("serve", "double.yaml", "note.yaml", "case.yaml") as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks", checks]
        command += ["--header", f"Authorization: Bearer {TOKEN}", "--max-examples", "10", "--seed", "1"]
        result = subprocess.run([*command, "--phases", "coverage,fuzzing"], capture_output=True, text=True, timeout=600)
        assert server.http.get("/runs").json()
    assert result.returncode == 0, result.stdout + result.stderr
