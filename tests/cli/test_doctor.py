import json
from pathlib import Path

import pytest

from support.commands import run_cli
from support.model_server import ModelServer, make_error_response, make_tool_call_response

API_KEY = "doctor-api-key-value"
WORKING_RESPONSES = ("Hello.", {"city": "Paris"}, make_tool_call_response(("get_weather", {"city": "Paris"})))


def run_doctor(*responses, arguments=("--model", "openai:test")):
    with ModelServer(*responses) as server:
        Path(".env").write_text(f"OPENAI_BASE_URL={server.url}\nOPENAI_API_KEY={API_KEY}\n")
        return run_cli("doctor", *arguments), server.requests


def test_report_names_keys_without_values_or_requests(monkeypatch):
    monkeypatch.delenv("XAI_API_KEY", raising=False)
    (exit_code, output, _), requests = run_doctor("Hi", arguments=())
    assert (exit_code, requests, API_KEY in output) == (0, [], False)
    assert "with the key in OPENAI_API_KEY" in output
    assert "set XAI_API_KEY" in output


def test_working_model_passes_three_probes():
    (exit_code, output, _), requests = run_doctor(*WORKING_RESPONSES)
    assert (exit_code, output.count("passed: ")) == (0, 3)
    fields = [request.body.keys() & {"response_format", "tools"} for request in requests]
    assert fields == [set(), {"response_format"}, {"tools"}]


def test_json_report_has_each_failure():
    (exit_code, output, _), _ = run_doctor("Paris.", arguments=("--model", "openai:test", "--json"))
    outcomes = {probe["name"]: probe["passed"] for probe in json.loads(output)["probes"]}
    assert (exit_code, outcomes) == (1, {"text": True, "structured": False, "tool": False})


def test_failed_text_probe_ends_test():
    (exit_code, output, _), requests = run_doctor(make_error_response(401, f"Wrong key {API_KEY}"))
    assert (exit_code, len(requests), "HTTP 401: Wrong key ***" in output) == (1, 1, True)


def test_alias_is_tested_with_its_settings():
    Path("m.yaml").write_text("{machine: m, models: {a: {name: 'openai:b', headers: {X-A: c}}}, steps: [ask: Hi]}")
    (exit_code, _, _), requests = run_doctor(*WORKING_RESPONSES, arguments=("m.yaml", "--model", "a"))
    assert (exit_code, requests[0].body["model"], requests[0].headers["x-a"]) == (0, "b", "c")


@pytest.mark.parametrize(("name", "expected_text"), [("opnai:a", "did you mean `openai`"), ("a", "invalid model name")])
def test_invalid_model_is_usage_error(name, expected_text):
    exit_code, _, errors = run_cli("doctor", "--model", name)
    assert (exit_code, expected_text in errors) == (2, True)
