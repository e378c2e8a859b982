"""The coordinator and its specialists on the sample notes."""

from pathlib import Path

from support.commands import run_cli
from support.model_server import make_error_response, make_tool_call_response

NOTES_DIRECTORY = Path("machines/research/notes")
RUN_ARGUMENTS = ["run", "machines/research/research.yaml", "Should we buy the van?", "--workspace", NOTES_DIRECTORY]
PRICE_TASK = {"specialist": "librarian", "question": "What does the van cost?"}
PAYBACK_TASK = {"specialist": "analyst", "question": "When does it pay off?"}
READ_FILE_RESPONSE = make_tool_call_response(("read_file", {"path": "van.md"}))


def get_last_message(request):
    return request.body["messages"][-1]["content"]


def test_each_step_uses_its_model_alias(start_model_server):
    calculate_response = make_tool_call_response(("calculate", {"expression": "24000 / (8000 - 2000)"}))
    server = start_model_server(
        {"tasks": [PRICE_TASK, PAYBACK_TASK]},
        READ_FILE_RESPONSE,
        {"answer": "24000"},
        calculate_response,
        {"answer": "In 4 years."},
        "Buy it.",
    )
    assert run_cli(*RUN_ARGUMENTS, "--model", "cheap=openai:small").json == {"report": "Buy it.", "unanswered": []}
    assert [request.body["model"] for request in server.requests] == ["gpt-5", *["small"] * 4, "gpt-5"]
    assert "costs 24000" in get_last_message(server.requests[2]) and get_last_message(server.requests[4]) == "4"
    assert (NOTES_DIRECTORY / "report.md").read_text() == "Buy it."


def test_report_is_written_when_research_budget_is_exhausted(start_model_server):
    tasks = [PRICE_TASK | {"question": f"Question {number}?"} for number in range(5)]
    task_responses = [
        make_tool_call_response(("glob", {"pattern": "*"})),
        READ_FILE_RESPONSE,
        make_tool_call_response(("grep", {"pattern": "van"})),
        {"answer": "Found."},
    ]
    server = start_model_server({"tasks": tasks}, *task_responses * 3, "A partial report.")
    assert run_cli(*RUN_ARGUMENTS).json["unanswered"] == ["Question 3?", "Question 4?"]
    assert len(server.requests) == 1 + 12 + 1
    assert "- Question 2? Found.\n- Question 3? (not researched)" in get_last_message(server.requests[-1])
    assert (NOTES_DIRECTORY / "report.md").read_text() == "A partial report."


def test_model_error_is_not_handled_as_budget_error(start_model_server):
    start_model_server(
        {"tasks": [PRICE_TASK]}, make_error_response(401, "the key has expired"), {"answer": "24000"}, "Buy it."
    )
    assert run_cli(*RUN_ARGUMENTS, "--run-id", "study").code == 1
    assert run_cli("resume", "study").json == {"report": "Buy it.", "unanswered": []}


def test_specialist_runs_standalone(start_model_server):
    server = start_model_server(READ_FILE_RESPONSE, {"answer": "24000"})
    run_arguments = ["run", "machines/research/librarian.yaml", PRICE_TASK["question"], "--workspace", NOTES_DIRECTORY]
    assert run_cli(*run_arguments, "--model", "cheap=openai:small").json == {"answer": "24000"}
    assert server.requests[0].body["model"] == "small"
