"""Bedrock, Vertex AI and Entra ID, with the real credential libraries and loopback servers."""

import os
import socket
import sys
from pathlib import Path

import pytest

import engine
from engine.language.nodes import ModelSpec
from engine.models.endpoints import resolve_endpoint
from support.cloud import TokenServer, convert_to_aws_stream, encode_aws_frame, make_aws_stream, write_service_account
from support.machines import load_test_machine
from support.model_requests import get_notices, make_request, send_request, send_requests
from support.model_server import ModelServer, make_error_response
from support.wire_formats import make_message_item, make_messages_stream, make_responses_stream, make_text_block

CLAUDE_RESPONSE = make_messages_stream(make_text_block("Hello."))
BEDROCK_RESPONSE = convert_to_aws_stream(CLAUDE_RESPONSE)
BEDROCK_MODEL = "bedrock:us.anthropic.claude-sonnet-4-6"
SESSION_TOKEN = "fake-session-token"


@pytest.fixture(autouse=True)
def set_variables(monkeypatch, tmp_path):
    """Hide the developer's credentials, refuse all but loopback hosts, and return a setter for variables."""

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    def resolve_loopback(host, *arguments, resolve=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"unexpected connection to {host}")
        return resolve(host, *arguments, **options)

    prefixes = ("AWS_", "AZURE_", "GOOGLE_", "CLOUD", "ANTHROPIC_")
    for name in [name for name in os.environ if name.startswith(prefixes) or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    set_all(HOME=str(tmp_path), AWS_CONFIG_FILE=str(tmp_path / "aws_config"), AWS_EC2_METADATA_DISABLED="true")
    set_all(GOOGLE_APPLICATION_CREDENTIALS=str(tmp_path / "missing.json"))
    return set_all


@pytest.fixture
def use_bedrock(set_variables):
    set_variables(AWS_REGION="us-east-1", AWS_ACCESS_KEY_ID="AKIAFAKE", AWS_SECRET_ACCESS_KEY="fake-secret-key")
    set_variables(AWS_SESSION_TOKEN=SESSION_TOKEN)
    return lambda server: set_variables(ANTHROPIC_BEDROCK_BASE_URL=server.url.removesuffix("/v1"))


@pytest.fixture
def use_vertex(set_variables):
    def configure(server, token_server):
        set_variables(GOOGLE_CLOUD_PROJECT="demo", GOOGLE_CLOUD_LOCATION="global")
        set_variables(GOOGLE_APPLICATION_CREDENTIALS=write_service_account(token_server.url))
        set_variables(GOOGLE_VERTEX_BASE_URL=server.url, ANTHROPIC_VERTEX_BASE_URL=server.url)

    return configure


@pytest.fixture
def use_entra(set_variables):
    def configure(server, token_server):
        # For the tenant `adfs`, the library does not validate the authority with Microsoft.
        set_variables(AZURE_TOKEN_CREDENTIALS="EnvironmentCredential", AZURE_TENANT_ID="adfs")
        set_variables(AZURE_CLIENT_ID="fake-client", AZURE_CLIENT_SECRET="fake-client-secret")
        set_variables(AZURE_AUTHORITY_HOST=token_server.url, REQUESTS_CA_BUNDLE=str(Path("ca.pem").resolve()))
        set_variables(AZURE_OPENAI_ENDPOINT=server.url.removesuffix("/v1"))

    return configure


def run_machine(model):
    return load_test_machine("{machine: m, steps: [ask: Hi]}").run(model=model, store="store")


def list_authorizations(server):
    return [request.headers.get("authorization") for request in server.requests]


def test_bedrock_request_is_signed_and_priced(use_bedrock, set_variables):
    set_variables(
        ANTHROPIC_API_KEY="anthropic-key", ANTHROPIC_CUSTOM_HEADERS="X-Private: 1", AWS_BEARER_TOKEN_BEDROCK=""
    )
    with ModelServer(BEDROCK_RESPONSE) as server:
        use_bedrock(server)
        result = run_machine(BEDROCK_MODEL)
    (request,) = server.requests
    assert (result.output, result.usage.cost > 0) == ({"text": "Hello."}, True)
    assert request.path == "/model/us.anthropic.claude-sonnet-4-6/invoke-with-response-stream"
    assert request.headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=AKIAFAKE/")
    assert "/us-east-1/bedrock/aws4_request" in request.headers["authorization"]
    assert request.headers["x-amz-security-token"] == SESSION_TOKEN
    assert not [name for name in request.headers if name.startswith(("x-stainless", "x-private", "x-api-key"))]
    assert request.body.keys() & {"model", "stream", "anthropic_version"} == {"anthropic_version"}


def test_bedrock_api_key_replaces_signature(use_bedrock, set_variables):
    set_variables(AWS_BEARER_TOKEN_BEDROCK="fake-bedrock-key")
    with ModelServer(BEDROCK_RESPONSE) as server:
        use_bedrock(server)
        run_machine(BEDROCK_MODEL)
    assert list_authorizations(server) == ["Bearer fake-bedrock-key"]


@pytest.mark.parametrize(
    ("frame", "expected_text"),
    [
        (encode_aws_frame({"message": "Slow"}, message_type="exception", exception_type="throttlingException"), "Slow"),
        (b"\xff" * 40, "malformed event"),
    ],
)
def test_bedrock_stream_failure_is_retried(use_bedrock, frame, expected_text):
    with ModelServer(make_aws_stream(frame), BEDROCK_RESPONSE) as server:
        use_bedrock(server)
        events = send_request(ModelSpec(BEDROCK_MODEL))
    assert expected_text in get_notices(events)[0].message
    assert events[-1].message.text == "Hello."


def test_echoed_token_reaches_neither_error_nor_store(use_vertex):
    def echo_token(request):
        return make_error_response(403, f"Denied: {request.headers['authorization']}")

    with ModelServer(echo_token) as server, TokenServer() as token_server:
        use_vertex(server, token_server)
        with pytest.raises(engine.EngineError, match=r"Denied: Bearer \*\*\*"):
            run_machine("vertex:gemini-2.5-flash")
    assert not any(b"access-token" in path.read_bytes() for path in Path("store").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("model", "response", "expected_path", "expected_model"),
    [
        ("claude-sonnet-4-6", CLAUDE_RESPONSE, "publishers/anthropic/models/claude-sonnet-4-6:streamRawPredict", None),
        ("gemini-2.5-flash", "Hello.", "endpoints/openapi/chat/completions", "google/gemini-2.5-flash"),
    ],
)
def test_vertex_request_has_token_and_project_path(use_vertex, model, response, expected_path, expected_model):
    with ModelServer(response) as server, TokenServer() as token_server:
        use_vertex(server, token_server)
        result = run_machine(f"vertex:{model}")
    (request,) = server.requests
    assert (result.output, result.usage.cost > 0) == ({"text": "Hello."}, True)
    assert request.path == f"/v1/projects/demo/locations/global/{expected_path}"
    assert request.body.get("model") == expected_model
    assert list_authorizations(server) == ["Bearer access-token-1"]


@pytest.mark.parametrize(("lifetime_seconds", "expected_numbers"), [(3600, [1, 1]), (20, [1, 2])])
@pytest.mark.parametrize("provider", ["azure", "vertex"])
def test_token_is_refreshed_only_near_expiry(use_entra, use_vertex, provider, lifetime_seconds, expected_numbers):
    response = make_responses_stream(make_message_item("Hello.")) if provider == "azure" else "Hello."
    ca_file = "ca.pem" if provider == "azure" else None
    request = make_request(ModelSpec(f"{provider}:test", api="responses" if provider == "azure" else None))
    with ModelServer(response) as server, TokenServer(lifetime_seconds, ca_file=ca_file) as token_server:
        (use_entra if provider == "azure" else use_vertex)(server, token_server)
        results = send_requests(request, request)
    assert [events[-1].message.text for events in results] == ["Hello."] * 2
    assert list_authorizations(server) == [f"Bearer access-token-{number}" for number in expected_numbers]


def test_entra_token_is_not_sent_to_another_host(use_entra):
    with ModelServer("") as server, ModelServer("Hi") as other_server, TokenServer(ca_file="ca.pem") as token_server:
        use_entra(server, token_server)
        send_request(other_server.make_spec("azure:test", api="chat"))
    assert (list_authorizations(other_server), token_server.grants) == ([None], [])


def test_bedrock_rejects_base_url_on_another_host(use_bedrock):
    with ModelServer(BEDROCK_RESPONSE) as server:
        (error,) = send_request(server.make_spec(BEDROCK_MODEL))
    assert ("is not sent your cloud credentials" in error.message, server.requests) == (True, [])


def test_rejected_credentials_are_reported_before_run(use_entra):
    with ModelServer("") as server, TokenServer(status=400, ca_file="ca.pem") as token_server:
        use_entra(server, token_server)
        with pytest.raises(engine.UsageError, match=r"no valid cloud credentials.*account is disabled.*az login"):
            run_machine("azure:test")
    assert server.requests == []


VERTEX_VARIABLES = {"GOOGLE_CLOUD_PROJECT": "demo", "GOOGLE_CLOUD_LOCATION": "global"}


@pytest.mark.parametrize(
    ("model", "variables", "expected_pattern"),
    [
        (BEDROCK_MODEL, {}, "requires a region: set AWS_REGION"),
        (BEDROCK_MODEL, {"AWS_REGION": "example.invalid/"}, "invalid region .* check AWS_REGION"),
        (BEDROCK_MODEL, {"AWS_PROFILE": "absent"}, r"profile \(absent\) could not be found"),
        (BEDROCK_MODEL, {"AWS_REGION": "us-east-1"}, "found no credentials. Set AWS_BEARER_TOKEN_BEDROCK"),
        ("vertex:gemini", {}, "requires a project: set GOOGLE_CLOUD_PROJECT"),
        ("vertex:claude", {"GOOGLE_CLOUD_PROJECT": "demo"}, "requires a region: set GOOGLE_CLOUD_LOCATION"),
        ("vertex:gemini", VERTEX_VARIABLES, "missing.json was not found. Set GOOGLE_APPLICATION_CREDENTIALS"),
        ("azure:test", {"AZURE_OPENAI_ENDPOINT": "http://127.0.0.1:1"}, "AZURE_OPENAI_API_KEY.*Entra ID"),
        ("mistral:test", {}, "set MISTRAL_API_KEY"),
        ("xai:test", {}, "set XAI_API_KEY"),
    ],
)
def test_missing_setting_is_reported_before_run(set_variables, model, variables, expected_pattern):
    set_variables(**variables)
    with pytest.raises(engine.UsageError, match=expected_pattern):
        run_machine(model)
    assert not Path("store").exists()


@pytest.mark.parametrize(("model", "module"), [(BEDROCK_MODEL, "boto3"), ("vertex:gemini", "google.auth")])
def test_missing_extra_is_named(monkeypatch, set_variables, model, module):
    set_variables(**VERTEX_VARIABLES)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(engine.UsageError, match=f"requires the `{model.partition(':')[0]}` extra"):
        run_machine(model)


def test_default_hosts_follow_region(set_variables):
    Path("aws_config").write_text("[default]\nregion = eu-west-1\n")
    set_variables(GOOGLE_CLOUD_PROJECT="demo", GOOGLE_CLOUD_LOCATION="europe-west4")
    assert resolve_endpoint(ModelSpec(BEDROCK_MODEL)).host == "bedrock-runtime.eu-west-1.amazonaws.com"
    assert resolve_endpoint(ModelSpec("vertex:claude")).host == "europe-west4-aiplatform.googleapis.com"


def test_cloud_secret_in_prompt_is_redacted(use_bedrock):
    with ModelServer("Hi") as server:
        model = f"{{name: 'openai:test', base_url: '{server.url}'}}"
        load_test_machine(f"model: {model}\ninputs: {{text: string}}\nsteps: [ask: '{{{{ input.text }}}}']").run(
            {"text": SESSION_TOKEN}
        )
    assert server.requests[0].body["messages"][-1]["content"] == "[secret AWS_SESSION_TOKEN]"
