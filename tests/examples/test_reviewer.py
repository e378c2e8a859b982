"""The reviewer on a real repository, posting to a fake GitHub API on loopback."""

import json
import subprocess
from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer, StubResponse, make_error_response
from support.sandbox import requires_sandbox

pytestmark = requires_sandbox

TOKEN = "token-of-the-test-4711"
COMMENT_CREATED_RESPONSE = StubResponse(
    [b'{"html_url": "https://example.com/7"}'], 201, (("Content-Type", "application/json"),)
)
RUN_COMMAND = "run machines/reviewer.yaml --workspace shop -i repository=example/shop -i pull_request=7 --run-id review"


def commit_files(files):
    for name, text in files.items():
        write_test_file(text, f"shop/{name}")
    run_git("add", "--all")
    run_git("commit", "--message", "Change")


def run_git(*arguments):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "-C", "shop", *settings, *arguments], check=True, capture_output=True)


@pytest.fixture(autouse=True)
def create_repository(monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    Path("shop").mkdir()
    run_git("init", "--initial-branch", "main")
    commit_files({"tax.py": "rate = 1\n", "old.py": "gone = True\n"})
    run_git("switch", "--create", "change")
    Path("shop/old.py").unlink()
    commit_files({"tax.py": "rate = 1 / 0\n", "café menu.py": "import os\n", "*.py": "plain = '{{ 7 * 7 }}'\n"})


def configure_api_url(github):
    """Replace the machine's API URL and allowed host, as for a self-hosted server."""
    machine = Path("machines/reviewer.yaml")
    text = machine.read_text().replace("https://api.github.com", github.url).replace("[api.github.com]", "[127.0.0.1]")
    assert "github.com" not in text
    machine.write_text(text)


def review_diff(request):
    diff = request.body["messages"][-1]["content"]
    assert diff.count("diff --git") == 1
    findings_by_line = {"+rate = 1 / 0": ("bug", "Divides by zero."), "+import os": ("style", "Unused.")}
    return {
        "findings": [
            {"line": 1, "severity": severity, "note": note}
            for line, (severity, note) in findings_by_line.items()
            if line in diff
        ]
    }


def test_all_findings_are_posted_in_one_comment_without_leaking_token(start_model_server):
    model_server = start_model_server(review_diff)
    with ModelServer(COMMENT_CREATED_RESPONSE) as github:
        configure_api_url(github)
        result = run_cli(*RUN_COMMAND.split())
    assert result.json["comment"] == "https://example.com/7"
    assert len(model_server.requests) == 3
    (comment_request,) = github.requests
    assert comment_request.path.endswith("/repos/example/shop/issues/7/comments")
    assert comment_request.headers["authorization"] == f"Bearer {TOKEN}"
    assert comment_request.body == {
        "body": "- **bug** `tax.py:1` Divides by zero.\n- **style** `café menu.py:1` Unused.\n"
    }
    assert "{{ 7 * 7 }}" in (prompts := json.dumps([request.body for request in model_server.requests]))
    assert TOKEN not in result.out + result.err + prompts + run_cli("show", "review", "--format", "json").out
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path(".engine").rglob("*") if file.is_file())


def test_resume_after_rejected_token_posts_without_new_model_calls(start_model_server, monkeypatch):
    model_server = start_model_server(review_diff)
    with ModelServer(make_error_response(401, "Bad credentials"), COMMENT_CREATED_RESPONSE) as github:
        configure_api_url(github)
        unauthorized_result = run_cli(*RUN_COMMAND.split())
        assert unauthorized_result.code == 1 and "401" in unauthorized_result.err
        monkeypatch.setenv("GITHUB_TOKEN", "a-token-that-works")
        assert len(run_cli("resume", "review").json["findings"]) == 2
    assert github.requests[1].headers["authorization"] == "Bearer a-token-that-works"
    assert len(model_server.requests) == 3


def test_error_names_missing_base_branch(start_model_server):
    model_server = start_model_server(review_diff)
    with ModelServer(COMMENT_CREATED_RESPONSE) as github:
        configure_api_url(github)
        result = run_cli(*RUN_COMMAND.split(), "-i", "base=trunk")
    assert result.code == 1 and "trunk" in result.err
    assert github.requests == model_server.requests == []
