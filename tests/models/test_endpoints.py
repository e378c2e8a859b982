import json
import ssl
import subprocess
import sys

import pytest
import trustme

from engine.language.errors import UsageError
from engine.language.nodes import ModelSpec
from engine.models import ProviderRouter
from engine.models.endpoints import resolve_authenticated_endpoint
from support.machines import run_cli_subprocess, write_test_file
from support.model_requests import send_request
from support.model_server import ModelServer, make_error_response


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        (ModelSpec("opnai:x"), "did you mean `openai`"),
        (ModelSpec("gpt-5"), "provider:name"),
        (ModelSpec("openai:"), "provider:name"),
        (ModelSpec("openai:x"), "set OPENAI_API_KEY"),
        (ModelSpec("openai:x", base_url="https://api.openai.com/v1/"), "set OPENAI_API_KEY"),
        (ModelSpec("anthropic:x"), "set ANTHROPIC_API_KEY"),
        (ModelSpec("azure:x"), "set AZURE_OPENAI_ENDPOINT"),
        (ModelSpec("ollama:x", fallback=(ModelSpec("groq:x"),)), "set GROQ_API_KEY"),
        (ModelSpec("ollama:x", api_key_env="UNSET_KEY"), "set UNSET_KEY"),
        (ModelSpec("openai:x", base_url="localhost:8000"), "invalid base URL"),
        (ModelSpec("openai:x", base_url="http://me:secret@localhost"), "invalid base URL"),
        (ModelSpec("openai:x", base_url="http://localhost:port"), "invalid base URL"),
    ],
)
def test_validation_error_names_the_fix(spec, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        ProviderRouter().validate_model(spec)


def test_malformed_api_key_is_rejected_and_not_shown(monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "“secret”")
    with pytest.raises(UsageError, match="GROQ_API_KEY") as exc_info:
        ProviderRouter().validate_model(ModelSpec("groq:x"))
    assert "secret" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("name", "variable", "value", "url"),
    [
        ("ollama:a:8b", "OLLAMA_HOST", "box", "http://box:11434/v1"),
        ("ollama:a:8b", "OLLAMA_HOST", "box:80", "http://box:80/v1"),
        ("ollama:a:8b", "OLLAMA_HOST", "https://box/v1/", "https://box/v1"),
        ("azure:a:8b", "AZURE_OPENAI_ENDPOINT", "https://mine.example/", "https://mine.example/openai/v1"),
        ("openai:a:8b", "OPENAI_BASE_URL", "http://box/api", "http://box/api"),
    ],
)
def test_base_url_from_environment_is_normalized(monkeypatch, name, variable, value, url):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "key")
    monkeypatch.setenv(variable, value)
    endpoint = resolve_authenticated_endpoint(ModelSpec(name))
    assert (endpoint.url, endpoint.model) == (url, "a:8b")


def test_api_key_is_sent_only_to_configured_host(monkeypatch):
    with ModelServer("ok") as provider, ModelServer("ok") as other_server:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_ADMIN_KEY", "GROQ_API_KEY"):
            monkeypatch.setenv(name, "private\n" if "API" in name else "private")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nauthorization: private")
        for name in ("openai:x", "groq:x", "ollama:x"):
            send_request(other_server.make_spec(name))
        assert ["private" in str(recorded.headers) for recorded in other_server.requests] == [False] * 3
        send_request(other_server.make_spec(api_key_env="GROQ_API_KEY"))
        send_request(ModelSpec("openai:x"))
    assert (
        other_server.requests[-1].headers["authorization"]
        == provider.requests[0].headers["authorization"]
        == "Bearer private"
    )
    assert (provider.requests[0].path, provider.requests[0].headers["x-gateway"]) == ("/v1/chat/completions", "private")


def test_telemetry_headers_are_not_sent(monkeypatch):
    with ModelServer("ok") as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        send_request(ModelSpec("openai:x"))
        send_request(provider.make_spec("groq:x"))
    assert [name for recorded in provider.requests for name in recorded.headers if name.startswith("x-")] == []


def test_echoed_api_key_is_redacted(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-private")
    with ModelServer(make_error_response(401, "Wrong key: sk-private")) as server:
        result = send_request(server.make_spec(api_key_env="MY_KEY"))[-1]
    assert result.message == "`openai:test` returned HTTP 401: Wrong key: ***. Check the API key in MY_KEY"


def test_loopback_bypasses_proxy(monkeypatch):
    with ModelServer("proxy") as proxy, ModelServer("direct") as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("NO_PROXY", "")
        assert send_request(server.make_spec())[-1].message.text == "direct"


@pytest.mark.parametrize(("trusted", "host"), [(True, "127.0.0.1"), (False, "127.0.0.1"), (True, "other.example")])
def test_https_requires_trusted_certificate_for_host(monkeypatch, trusted, host):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host).configure_cert(context)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path("trusted.pem")
    server = ModelServer("ok")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    monkeypatch.setenv("SSL_CERT_FILE", "trusted.pem")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("http:", "https:"))
    with server:
        process = run_cli_subprocess("run", write_test_file("steps: [{ask: Hi}]"), "--model", "openai:test")
    if trusted and host == "127.0.0.1":
        assert json.loads(process.stdout) == {"text": "ok"}
    else:
        assert (process.returncode, server.requests) == (1, [])
        assert "has an untrusted certificate" in process.stderr
        assert "Retrying" not in process.stderr


def test_validation_imports_no_heavy_library():
    script = """
import contextlib, sys
from engine.language.errors import UsageError
from engine.language.nodes import ModelSpec
from engine.models import ProviderRouter
with contextlib.suppress(UsageError):
    ProviderRouter().validate_model(ModelSpec("ollama:x", fallback=(ModelSpec("local"),)))
heavy = {"openai", "anthropic", "genai_prices", "aiohttp", "httpx2", "xllamacpp", "numpy", "huggingface_hub"}
print(*heavy & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
