"""A store that release 0.2.0 wrote stays usable, and event JSON keeps its format. See `store/README.md`."""

import json
import shutil

import pytest
from formats.store.harness import FIXTURE_DIRECTORY, SECRET, mask_volatile_fields, open_project, record_events

import engine

EXPECTED_OUTPUT = {
    "n": 42,
    "echo": "key [secret FIXTURE_TOKEN]",
    "credential_length": len(f"key {SECRET}"),
    "errors": ["tool", "failed", "timeout"],
    "squares": [{"result": 1}, {"result": 4}],
}
COMMAND_RESULT = json.dumps({"stdout": "", "stderr": "", "exit_code": 0})


@pytest.fixture
def project(tmp_path):
    with open_project(tmp_path / "project") as project:
        shutil.copytree(FIXTURE_DIRECTORY / "home", project.directory / "home")
        yield project


def read_golden_file(name):
    return [json.loads(line) for line in (FIXTURE_DIRECTORY / name).read_text().splitlines()]


def test_run_list_matches_golden_file(project):
    expected = read_golden_file("runs.jsonl")
    next(run for run in expected if run["run_id"] == "cancelled")["status"] = "cancelled"  # 0.2.0 had no such status
    assert project.read_json("runs", "--format", "json") == expected


def test_show_json_matches_golden_file(project):
    shown = project.read_json("show", "retried", "--format", "json")
    records = shown.pop("records")
    assert mask_volatile_fields([shown, *records]) == read_golden_file("show.jsonl")
    assert {record["kind"] for record in records} >= {"listing", "wait", "void", "fork", "timer", "action", "session"}


@pytest.mark.parametrize(
    ("run_id", "replay_exit_code"),
    [("done", 0), ("answered", 0), ("declined", 1), ("cancelled", 3), ("edited", 3), ("interrupted", 3)],
)
def test_run_is_verified_shown_and_replayed(project, run_id, replay_exit_code):
    project.run_command("show", run_id, "--verify")
    tree = project.run_command("show", run_id).stdout
    assert all(text in tree for text in ("Six sevens?", "pixel.png", "Forty-two.", "[secret FIXTURE_TOKEN]"))
    assert SECRET not in tree
    project.run_command("replay", run_id, exit_code=replay_exit_code)


def test_request_hashes_match_when_replaying_against_the_machine_file(project):
    assert project.read_json("replay", "done", "effects.yaml") == EXPECTED_OUTPUT


@pytest.mark.parametrize(
    ("run_id", "reply"),
    [
        ("question", ["--answer", "blue"]),
        ("approval", ["--approve"]),
        ("failed", []),
        ("doubt", ["--approve"]),
        ("interrupted", ["--answer", COMMAND_RESULT]),
        ("edited", ["--answer", COMMAND_RESULT]),
    ],
)
def test_unfinished_run_resumes_without_repeating_model_calls(project, run_id, reply):
    project.set_script("true")
    assert project.read_json("resume", run_id, "--workspace", ".", *reply) == EXPECTED_OUTPUT
    assert project.model_requests == []


def test_call_fingerprint_matches_after_an_edit(project):
    source = (project.directory / "effects.yaml").read_text()
    (project.directory / "edited.yaml").write_text(source.replace("id: command", "id: renamed"))
    project.run_command("resume", "retried", "--edited", "edited.yaml", "--workspace", ".", exit_code=3)
    copy = project.read_json("runs", "--format", "json")[0]  # an edit of a finished run makes a new run
    (request,) = project.read_json("show", copy["run_id"], "--format", "json")["requests"]
    assert request["kind"] == "doubt"


def test_python_api_returns_the_result_of_a_finished_run(project):
    result = engine.resume("done", store=project.directory / "home")
    assert result.output == EXPECTED_OUTPUT
    assert result.usage == engine.Usage(input_tokens=30, output_tokens=15, model_calls=3)


def test_cancelled_run_is_served_as_cancelled(project):
    with project.serve_machine("effects.yaml") as send_request:
        assert send_request("GET", "/runs/cancelled")["status"] == "cancelled"
        assert send_request("GET", "/runs/interrupted")["status"] == "interrupted"


def test_session_and_memory_are_available_to_a_new_run(project):
    output = project.read_json("run", "follow_up.yaml", "--session", "talk")
    assert output == {"memories": [{"id": 1, "text": "Six sevens are 42."}]}
    (request,) = project.model_requests
    assert [message["role"] for message in request["messages"]] == ["user", "assistant", "tool", "assistant", "user"]
    assert "data:image/png;base64," in json.dumps(request["messages"][0])


def test_repeated_batch_reuses_its_runs(project):
    run_ids = {run["run_id"] for run in read_golden_file("runs.jsonl") if run["machine"] == "row"}
    output = project.run_command("batch", "row.yaml", "rows.csv", "--out", "-", exit_code=3).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["status"] for row in rows] == ["done", "paused", "done"]
    assert {row["run_id"] for row in rows} == run_ids
    assert project.model_requests == []


def test_event_json_matches_golden_file(project):
    expected = read_golden_file("events.jsonl")
    for request in (request for event in expected for request in event.get("requests", ())):
        request |= {"deadline": None, "signal": None}  # added after 0.2.0
    assert record_events(project) == expected
    assert {event["type"] for event in expected} == {
        *("run_started", "run_finished", "step_started", "step_finished", "model_called", "model_answered"),
        *("reasoning_delta", "text_delta", "tool_called", "observation", "notice"),
    }
