"""`--live` and `--repeat`, against a model server on loopback."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer, make_error_response, make_tool_call_response

CLASSIFIER = """
steps: [{id: judge, ask: Is it urgent?, returns: {urgent: boolean}, retry: 2}]
verifies:
  - {test: urgent, assuming: {judge: %s}, expect: {urgent: true}}
"""
AGENT = """
steps: [{id: agent, ask: Tidy up., tools: [std/shell, std/write_file]}]
verifies:
  - {test: tidies, assuming: {agent: {text: Done.}%s}, real: [%s], expect: {text: Done.}}
"""
YES = {"urgent": True}
NO = {"urgent": False}


@pytest.fixture
def serve_model(monkeypatch):
    @contextmanager
    def start_server(*responses):
        with ModelServer(*responses) as server:
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_KEY", "none")
            yield server

    return start_server


def run_live_test(text, *options, model="openai:test"):
    return run_cli("test", write_test_file(text), "--live", "--model", model, *options)


def test_report_includes_pass_rate_and_cost(serve_model):
    with serve_model(YES, NO, YES, YES) as server:
        result = run_live_test(CLASSIFIER % "{urgent: true}", "--repeat", 4, model="openai:gpt-4o")
    assert (result.code, len(server.requests)) == (1, 4)
    assert result.out.count("3 of 4 runs passed (75%)") == 2  # for the test, and for the total
    assert "4 model calls · 60 tokens · $0.000300" in result.out
    assert "`urgent` differs (in 1 of 4 runs)" in result.out


@pytest.mark.parametrize(("min_percent", "code"), [(50, 0), (51, 1)])
def test_min_pass_sets_exit_code(serve_model, min_percent, code):
    with serve_model(NO, YES):
        result = run_live_test(CLASSIFIER % "{urgent: true}", "--repeat", 2, "--min-pass", min_percent)
    assert result.code == code
    assert "cost unknown" in result.out


def test_real_model_may_take_more_or_fewer_turns_than_stubbed(serve_model):
    with serve_model("Hmm.", YES):
        assert run_live_test(CLASSIFIER % "[{urgent: true}]").code == 0
        assert run_live_test(CLASSIFIER % "[{$text: Hmm.}, {urgent: true}]").code == 0


def test_stubbed_error_applies_in_live_mode(serve_model):
    with serve_model(YES) as server:
        assert run_live_test(CLASSIFIER % "[{$error: overloaded}, {urgent: false}]").code == 0
        assert run_live_test(CLASSIFIER % "{$error: overloaded}").code == 1
    assert len(server.requests) == 1


def test_failed_request_counts_as_model_call(serve_model):
    with serve_model(make_error_response(400, "no such model")):
        result = run_live_test(CLASSIFIER % "{urgent: true}", "--repeat", 2)
    assert "0 of 2 runs passed" in result.out
    assert "4 model calls" in result.out


def test_missing_api_key_is_usage_error():
    result = run_live_test(CLASSIFIER % "{urgent: true}")
    assert (result.code, result.out) == (2, "")
    assert "OPENAI_API_KEY" in result.err


def test_stubbed_test_runs_once_without_live(serve_model):
    with serve_model(NO) as server:
        result = run_cli(
            "test", write_test_file(CLASSIFIER % "{urgent: true}"), "--repeat", 5, "--model", "openai:test"
        )
    assert (result.code, server.requests) == (0, [])
    assert "runs passed" not in result.out


@pytest.mark.parametrize(
    ("extra_stubs", "real", "options", "code", "is_executed"),
    [
        ("", "", [], 1, False),
        (", shell: {stdout: ''}", "", [], 0, False),
        ("", "shell", [], 1, False),
        ("", "shell", ["--allow", "shell"], 0, True),
    ],
)
def test_real_model_shell_call_requires_allow_option(serve_model, extra_stubs, real, options, code, is_executed):
    marker_file = Path("ran").resolve()
    tool_calls = make_tool_call_response(
        ("write_file", {"path": "ran", "content": ""}), ("shell", {"command": ["touch", str(marker_file)]})
    )
    with serve_model(tool_calls, "Done."):
        result = run_live_test(AGENT % (extra_stubs, real), *options)
    assert (result.code, marker_file.exists()) == (code, is_executed), result.out
