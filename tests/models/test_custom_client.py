"""Custom model clients, including the raw HTTP client in the docs."""

import re
from pathlib import Path

import pytest

import engine
from support.machines import run_test_machine
from support.model_server import ModelServer, make_chunk, make_error_response, make_stream, make_text_response

ROOT = Path(__file__).parent.parent.parent


def load_raw_client(server):
    namespace = {}
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    exec(re.search(r"# raw_client\.py\n(.*?)```", page, re.DOTALL)[1], namespace)
    return namespace["RawClient"](server.url, "test")


def test_raw_client_runs_clerk_machine():
    with ModelServer("Action: get_price: Hoverboard", "Action: add_tax: 899", "Answer: 1087.79") as server:
        result = engine.load(ROOT / "machines/clerk.yaml").run({"question": "A board?"}, model=load_raw_client(server))
    assert result.output == {"text": "1087.79"}
    assert "1087.79" in server.requests[2].body["messages"][-1]["content"]


def test_raw_client_includes_schema_in_prompt():
    with ModelServer({"city": "Oslo"}) as server:
        assert run_test_machine("steps: [{ask: Hi., returns: {city: string}}]", model=load_raw_client(server)) == {
            "city": "Oslo"
        }
    assert '"city"' in server.requests[0].body["messages"][0]["content"]


@pytest.mark.parametrize(
    "response",
    [make_error_response(500, "down"), make_text_response("Hal", "length"), make_stream(make_chunk(content="Hal"))],
)
def test_raw_client_reports_invalid_response_as_error(response):
    with ModelServer(response) as server, pytest.raises(engine.EngineError, match="model error"):
        run_test_machine("steps: [ask: Hi.]", model=load_raw_client(server))


def test_stream_without_result_is_an_error():
    class UnterminatedClient:
        async def stream(self, request):
            yield engine.TextDelta("Hal")

    with pytest.raises(engine.EngineError, match="neither `Done` nor `Error`"):
        run_test_machine("steps: [ask: Hi.]", model=UnterminatedClient())
