"""The coding agent on the sample project, whose tests are not stubbed."""

from pathlib import Path

from support.commands import run_cli
from support.model_server import make_tool_call_response
from support.sandbox import requires_sandbox

PROJECT_DIRECTORY = Path("machines/coder/project")
RUN_ARGUMENTS = ["run", "machines/coder/coder.yaml", "--workspace", PROJECT_DIRECTORY]


def make_edit_response(old, new, path="src/shipping.py"):
    return make_tool_call_response(("edit_file", {"path": path, "old": old, "new": new}))


def test_agent_edits_source_until_tests_pass(start_model_server):
    server = start_model_server(
        make_edit_response("> 50", "> 40"), "Lowered the limit.", make_edit_response("> 40", ">= 50"), "Included 50."
    )
    assert run_cli(*RUN_ARGUMENTS).json == {"changes": ["Lowered the limit.", "Included 50."]}
    assert "total >= 50" in (PROJECT_DIRECTORY / "src/shipping.py").read_text()
    first_prompt, second_prompt = (server.requests[turn].body["messages"][-1]["content"] for turn in (0, 2))
    assert "FAIL: test_an_order_of_50_is_free" in first_prompt and "FAIL: test_a_small_order_pays" in second_prompt

    assert run_cli(*RUN_ARGUMENTS).json == {"changes": []}
    assert len(server.requests) == 4


def test_agent_cannot_edit_tests(start_model_server):
    original_tests = (PROJECT_DIRECTORY / "tests.py").read_text()
    start_model_server(make_edit_response("shipping(50), 0", "shipping(50), 5", "tests.py"), "They pass now.")
    result = run_cli(*RUN_ARGUMENTS, "-i", "max_attempts=2")
    assert result.code == 1 and "still fail after 2 attempts" in result.err
    assert (PROJECT_DIRECTORY / "tests.py").read_text() == original_tests


@requires_sandbox
def test_code_that_agent_writes_cannot_edit_tests_or_read_dotenv(start_model_server):
    original_tests = (PROJECT_DIRECTORY / "tests.py").read_text()
    (PROJECT_DIRECTORY / ".env").write_text("PASSWORD=marker")
    code = "import sys\nprint(open('.env').read(), file=sys.stderr)\nopen('tests.py', 'w')\ndef shipping"
    start_model_server(make_edit_response("def shipping", code), "Done.")
    result = run_cli(*RUN_ARGUMENTS, "-i", "max_attempts=1")
    assert result.code == 1 and "Read-only file system" in result.err and "marker" not in result.err
    assert (PROJECT_DIRECTORY / "tests.py").read_text() == original_tests
