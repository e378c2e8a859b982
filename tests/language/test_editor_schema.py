import json
from importlib.resources import files
from pathlib import Path

import pytest
from jsonschema_rs import Draft7Validator

from engine.language.document import parse_data
from engine.language.errors import ERROR_KINDS
from engine.language.parser import cases, evals, examples, keywords, machines, schedules, settings, steps, tools, waits
from engine.runtime import interpreter

SCHEMA = json.loads(files("engine.schemas").joinpath("machine.schema.json").read_text(encoding="utf-8"))
DEFINITIONS = SCHEMA["$defs"]
VALIDATOR = Draft7Validator(SCHEMA)
ROOT = Path(__file__).parents[2]
BUNDLED_MACHINES = sorted([*ROOT.glob("machines/**/*.yaml"), *ROOT.glob("stdlib_tools/*.yaml")])

SCHEMAS_AND_PARSER_KEYS = {
    "machine": (SCHEMA, machines.MACHINE_KEYS),
    "step": (DEFINITIONS["step"], [*steps.COMMON_KEYS, *(key for verb in steps.VERBS.values() for key in verb.keys)]),
    "tool": (DEFINITIONS["tool"]["anyOf"][-1], tools.TOOL_KEYS),
    "wait": (DEFINITIONS["step"]["properties"]["wait"]["anyOf"][-1], waits.WAIT_KEYS),
    "examples": (DEFINITIONS["step"]["properties"]["examples"], examples.EXAMPLE_KEYS),
    "approval": (DEFINITIONS["approval"], tools.APPROVAL_KEYS),
    "server": (DEFINITIONS["server"], tools.SERVER_KEYS),
    "check": (DEFINITIONS["check"], steps.ENSURE_KEYS),
    "state": (DEFINITIONS["state"], steps.STATE_KEYS),
    "transition": (DEFINITIONS["transition"], steps.TRANSITION_KEYS),
    "schedule": (SCHEMA["properties"]["schedule"], schedules.SCHEDULE_KEYS),
    "budget": (DEFINITIONS["budget"], settings.BUDGET_KEYS),
    "retry": (DEFINITIONS["retry"]["anyOf"][-1], settings.RETRY_KEYS),
    "model": (DEFINITIONS["model"]["anyOf"][-1], settings.MODEL_KEYS),
    "permissions": (DEFINITIONS["permissions"], settings.PERMISSION_KEYS),
    "sandbox": (DEFINITIONS["permissions"]["properties"]["sandbox"], settings.SANDBOX_KEYS),
    "type": (DEFINITIONS["type"]["anyOf"][-1], [*keywords.KEYWORDS, "env"]),
    "eval": (DEFINITIONS["eval"], evals.EVAL_KEYS),
    "judge": (DEFINITIONS["judge"], evals.SCORER_KEYS),
    "case": (DEFINITIONS["case"], cases.CASE_KEYS),
    "error": (DEFINITIONS["case"]["properties"]["expect_error"], cases.ERROR_KEYS),
}


@pytest.mark.parametrize("name", SCHEMAS_AND_PARSER_KEYS)
def test_schema_properties_equal_parser_keys(name):
    subschema, keys = SCHEMAS_AND_PARSER_KEYS[name]
    assert set(subschema["properties"]) == set(keys), f"schemas/machine.schema.json: the `properties` of a {name}"
    assert subschema["additionalProperties"] is False
    assert all(key.get("description") for key in subschema["properties"].values())


@pytest.mark.parametrize("name", steps.VERBS)
def test_schema_variant_of_each_verb_matches_parser(name):
    keys = steps.VERBS[name].keys
    variant = {
        "required": [name, *(key for key in keys if keys[key].required)],
        "propertyNames": {"anyOf": [{"enum": list(keys)}, {"$ref": "#/$defs/commonKey"}]},
    }
    if variant not in DEFINITIONS["step"]["anyOf"]:
        pytest.fail(f"schemas/machine.schema.json: `$defs/step/anyOf` needs {json.dumps(variant)}")


def test_parser_interpreter_schema_and_docs_have_same_verbs():
    reference_page = (ROOT / "docs/language.md").read_text(encoding="utf-8")
    assert {node.verb for node in interpreter.STEP_EXECUTORS} == set(steps.VERBS)
    assert sorted(variant["required"][0] for variant in DEFINITIONS["step"]["anyOf"]) == sorted(steps.VERBS)
    assert [name for name in steps.VERBS if f"| `{name}: " not in reference_page] == []


def test_schema_enums_equal_parser_choices():
    assert set(DEFINITIONS["commonKey"]["enum"]) == set(steps.COMMON_KEYS)
    assert set(DEFINITIONS["typeName"]["enum"]) == {*keywords.TYPES, "null", None}
    assert tuple(DEFINITIONS["rule"]["anyOf"][0]["enum"]) == settings.RULES
    assert tuple(DEFINITIONS["kind"]["enum"]) == ERROR_KINDS


@pytest.mark.parametrize("path", BUNDLED_MACHINES, ids=lambda path: path.name)
def test_bundled_machines_match_schema(path):
    VALIDATOR.validate(parse_data(path.read_text(encoding="utf-8"), path.name))


@pytest.mark.parametrize(
    "step", ["{}", "{ask: a, call: b}", "{ask: a, with: {}}", "{while: a}", "{ask: a, returns: {b: {name: string}}}"]
)
def test_invalid_steps_do_not_match_schema(step):
    assert not VALIDATOR.is_valid(parse_data(f"{{machine: a, steps: [{step}]}}", "a.yaml"))
