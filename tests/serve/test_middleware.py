import re
import socket

import pytest

from engine.serve.http import MAX_BODY_BYTES
from engine.serve.middleware import AccessPolicy
from support.machines import run_cli_subprocess, write_test_file
from support.polling import wait_until
from support.serving import TOKEN, ServerProcess


def test_host_origin_and_token_are_checked_before_a_run_starts(server):
    for headers, status in [
        ({"Authorization": ""}, 401),
        ({"Authorization": f"Bearer {TOKEN[:-1]}"}, 401),
        ({"Authorization": f"Basic {TOKEN}"}, 401),
        ({"Authorization": b"Bearer \xe9"}, 401),
        ({"Host": "other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert server.http.post("/machines/double/runs", json={"n": 1}, headers=headers).status_code == status, headers
    assert server.http.get("/runs", headers={"Origin": server.url}).json() == []
    assert server.http.get("/openapi.json", headers={"Authorization": ""}).status_code == 401
    assert server.http.get("/health", headers={"Authorization": ""}).status_code == 200


@pytest.mark.parametrize(
    ("host", "hosts", "is_allowed"),
    [
        ("LOCALHOST:8400", [], True),
        ("[::1]:8400", [], True),
        ("localhost.other.example", [], False),
        ("other.example@localhost", [], False),
        ("localhost/x", [], False),
        ("[", [], False),
        ("", [], False),
        ("192.0.2.1", [], False),
        ("192.0.2.1:8400", ["0.0.0.0"], True),
        ("other.example", ["0.0.0.0"], False),
        ("api.example", ["api.example"], True),
    ],
)
def test_host_header_must_be_an_allowed_host(host, hosts, is_allowed):
    assert AccessPolicy(TOKEN, hosts).is_allowed_host(host) is is_allowed


def test_oversized_body_is_rejected_with_or_without_content_length(server):
    for content in (b" " * (MAX_BODY_BYTES + 1), (b" " * 2**20 for _ in range(17))):
        assert server.http.post("/machines/double/runs", content=content).status_code == 413


def test_token_is_generated_and_printed_only_if_unset(server):
    assert TOKEN not in server.log
    with ServerProcess("serve", ".", "--allow-host", "API.example:443", ENGINE_TOKEN="") as tokenless:
        token = wait_until(lambda: re.search(r"token: (\S{32})\n", tokenless.log))[1]
        assert tokenless.http.get("/runs").status_code == 401
        assert tokenless.http.get(
            "/runs", headers={"Authorization": f"Bearer {token}", "Host": "api.example"}
        ).is_success


def test_invalid_configuration_is_rejected_at_startup(machines):
    def get_startup_error(*arguments):
        result = run_cli_subprocess("serve", "--port", "0", *arguments)
        assert result.returncode == 2
        return result.stderr

    with socket.create_server(("127.0.0.1", 0)) as occupied:
        assert "cannot listen" in get_startup_error("double.yaml", "--port", occupied.getsockname()[1])
    assert "cannot listen" in get_startup_error("double.yaml", "--port", "70000")
    assert "invalid budget" in get_startup_error("double.yaml", "--budget", "coffee=1")
    assert "no model alias" in get_startup_error("double.yaml", "--model", "strong=openai:test")
    assert "both named `double`" in get_startup_error(
        "double.yaml", write_test_file("steps: [{compute: 1}]", "other/double.yaml")
    )
    write_test_file("OPENAI_BASE_URL=http://127.0.0.1:1", "other/.env")
    assert "uses other/.env" in get_startup_error("held.yaml", "other")
