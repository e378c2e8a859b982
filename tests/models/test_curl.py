import os
import shutil
import subprocess
from pathlib import Path

import pytest

from engine.language.nodes import ModelSpec
from engine.models.curl import build_curl_command
from support.model_requests import SCHEMA, make_request, send_requests
from support.model_server import ModelServer, make_error_response

HOSTILE_PROMPT = 'it\'s "$HOME" `touch a` $(touch b) \\ é 😀 \x00\x1b[31m\x9b\u202e\U000e0041\nBODY\ntouch c\n'
requires_curl = pytest.mark.skipif(not (shutil.which("curl") and shutil.which("bash")), reason="runs curl in bash")


def run_script(command, **variables):
    Path("send.sh").write_text(command, encoding="utf-8")
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(["bash", "send.sh"], env=env, capture_output=True, text=True, check=True).stdout


@requires_curl
@pytest.mark.parametrize(("name", "api"), [("openai:x", None), ("openai:x", "responses"), ("anthropic:x", None)])
def test_command_sends_same_request_as_client(monkeypatch, name, api):
    with ModelServer(make_error_response(404, "received")) as server:
        request = make_request(
            server.make_spec(name, api=api, api_key_env="MY_KEY"), HOSTILE_PROMPT + "x" * 200_000, schema=SCHEMA
        )
        command = build_curl_command(request)
        assert "received" in run_script(command, MY_KEY="private")
        monkeypatch.setenv("MY_KEY", "private")
        assert build_curl_command(request) == command
        send_requests(request)
    curl_request, client_request = server.requests
    assert (curl_request.path, curl_request.body) == (client_request.path, client_request.body)
    for header in ("authorization", "content-type", "anthropic-version"):
        assert curl_request.headers.get(header) == client_request.headers.get(header)
    assert command.replace("\n", "").isprintable()
    assert [path.name for path in Path().iterdir()] == ["send.sh"]


@requires_curl
def test_shell_metacharacters_in_url_and_variable_name_are_quoted():
    variable = "a'\"$(touch a)"
    with ModelServer("ok") as server:
        run_script(
            build_curl_command(
                make_request(ModelSpec("openai:x", base_url=f"{server.url}/';$x{{1,2}}", api_key_env=variable))
            ),
            **{variable: "k"},
        )
    assert [(recorded.path, recorded.headers["authorization"]) for recorded in server.requests] == [
        ("/v1/';$x{1,2}/chat/completions", "Bearer k")
    ]
    assert not Path("a").exists()


def test_api_key_is_a_variable_and_only_for_provider_host():
    command = build_curl_command(make_request(ModelSpec("openai:x")))
    assert "https://api.openai.com/v1/responses" in command
    assert '"Authorization: Bearer $OPENAI_API_KEY"' in command
    assert "Authorization" not in build_curl_command(
        make_request(ModelSpec("openai:x", base_url="http://localhost:8000/v1"))
    )


@pytest.mark.parametrize("name", ["local", "local:a/b", "mine:x", None])
def test_non_provider_models_have_no_command(name):
    assert build_curl_command(make_request(ModelSpec(name))) is None
