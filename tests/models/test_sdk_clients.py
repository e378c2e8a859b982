"""The `clients` option: the caller's SDK client as a model's transport."""

import asyncio

import anthropic
import openai
import pytest

import engine
from support.cloud import convert_to_aws_stream
from support.machines import load_test_machine
from support.model_server import ModelServer, make_error_response
from support.wire_formats import make_messages_stream, make_text_block

CLAUDE_RESPONSE = make_messages_stream(make_text_block("Hello."))


def load_machine(model="openai:test", steps="[ask: Hi]"):
    return load_test_machine(f"machine: m\nmodel: {model}\nsteps: {steps}")


def create_client(server, **options):
    return openai.AsyncOpenAI(**{"base_url": server.url, "api_key": "client-api-key"} | options)


def test_client_supplies_url_headers_and_refreshed_key_across_synchronous_runs():
    keys = iter(["first-key", "second-key"])

    async def fetch_key():
        return next(keys)

    with ModelServer("Hello.") as server:
        client = create_client(server, api_key=fetch_key, default_headers={"X-Team": "a"}, default_query={"v": "1"})
        outputs = [load_machine().run(clients={"openai": client}).output for _ in range(2)]
    assert outputs == [{"text": "Hello."}] * 2
    assert [request.headers["authorization"] for request in server.requests] == [
        "Bearer first-key",
        "Bearer second-key",
    ]
    assert {(request.path, request.headers["x-team"]) for request in server.requests} == {
        ("/v1/chat/completions?v=1", "a")
    }


def test_asynchronous_runs_share_connection_and_leave_client_open():
    async def run_twice(client):
        async with client:
            for _ in range(2):
                await load_machine().arun(clients={"openai:test": client})
            return client.is_closed()

    with ModelServer("Hello.") as server:
        assert asyncio.run(run_twice(create_client(server))) is False
    assert len({request.port for request in server.requests}) == 1


def test_anthropic_and_bedrock_clients_build_their_own_paths():
    with ModelServer(CLAUDE_RESPONSE, convert_to_aws_stream(CLAUDE_RESPONSE)) as server:
        options = {"base_url": server.url.removesuffix("/v1"), "api_key": "client-api-key"}
        clients = {
            "anthropic": anthropic.AsyncAnthropic(**options),
            "bedrock": anthropic.AsyncAnthropicBedrock(aws_region="us-east-1", **options),
        }
        outputs = [load_machine(f"{provider}:claude").run(clients=clients).output for provider in clients]
    assert outputs == [{"text": "Hello."}] * 2
    assert [request.path for request in server.requests] == [
        "/v1/messages",
        "/model/claude/invoke-with-response-stream",
    ]


def test_errors_are_retried_by_run_and_redacted():
    with ModelServer(make_error_response(503, "busy client-api-key", {"retry-after": "0"})) as server:
        machine = load_machine("{name: 'openai:test', attempts: 2}")
        with pytest.raises(engine.EngineError, match=r"HTTP 503: busy \*\*\*"):
            machine.run(clients={"openai": create_client(server, max_retries=5)})
    assert len(server.requests) == 2


def test_model_with_own_base_url_ignores_provider_client():
    with ModelServer("Hi") as server, ModelServer("Hi") as own_server:
        machine = load_machine(f"{{name: 'openai:test', base_url: '{own_server.url}'}}")
        machine.run(clients={"openai": create_client(server)})
    assert (server.requests, own_server.requests[0].headers.get("authorization")) == ([], None)


def test_resume_requires_client():
    with ModelServer(make_error_response(404, "absent"), "Hello.") as server:
        clients = {"openai": create_client(server)}
        with pytest.raises(engine.EngineError, match="absent"):
            load_machine().run(clients=clients, run_id="a")
        with pytest.raises(engine.UsageError, match="uses an SDK client for openai"):
            engine.resume("a")
        assert engine.resume("a", clients=clients).output == {"text": "Hello."}


@pytest.mark.parametrize(
    ("name", "client_class", "error_class", "expected_pattern"),
    [
        ("opnai", openai.AsyncOpenAI, engine.UsageError, "did you mean `openai`"),
        ("openai", openai.OpenAI, TypeError, "must be an asynchronous SDK client"),
        ("openai", anthropic.AsyncAnthropic, engine.UsageError, "client of the `openai` SDK, not AsyncAnthropic"),
    ],
)
def test_invalid_client_is_rejected(name, client_class, error_class, expected_pattern):
    with pytest.raises(error_class, match=expected_pattern):
        load_machine().run(clients={name: client_class(api_key="key", base_url="http://127.0.0.1:1")})
