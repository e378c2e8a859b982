import gzip
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from yarl import URL

from engine.language.errors import EngineError
from engine.runtime.permissions import Permissions
from engine.runtime.tool import OutcomeUnknownError, get_standard_tool_metadata
from engine.stdlib_tools.host_allowlist import is_public_address, validate_host
from engine.stdlib_tools.web import http


class EchoRequestHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.request_paths.append(self.path)
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        match url.path:
            case "/redirect":
                self.send_reply(int(query.get("status", 302)), b"", {"Location": query.get("to", self.path)})
            case "/missing":
                self.send_reply(404, b"no such page", {})
            case "/latin":
                self.send_reply(200, b"caf\xe9", {"Content-Type": "text/plain; charset=latin-1", "X-Name": "caf\xe9"})
            case "/punycode":
                self.send_reply(200, b"a-b", {"Content-Type": "text/plain; charset=punycode"})
            case "/gzip":
                self.send_reply(200, gzip.compress(b"x" * 100_000), {"Content-Encoding": "gzip"})
            case "/no-response":
                self.rfile.read(1)
            case "/disconnect":
                pass
            case _:
                echo = {"method": self.command, "path": self.path, "headers": dict(self.headers), "body": body}
                self.send_reply(200, json.dumps(echo).encode(), {"Content-Type": "application/json"})

    do_GET = do_POST = do_PUT = handle_request

    def send_reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def run_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoRequestHandler) as server:
        server.request_paths = []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


server = pytest.fixture(run_server, name="server")
other_server = pytest.fixture(run_server, name="other_server")


@pytest.fixture(autouse=True)
def allow_loopback(harness):
    harness.set_permissions(http=("127.0.0.1",))


@pytest.fixture
def hostname_url(server, monkeypatch):
    """A URL whose hostname looks public and resolves to the test's own server."""
    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *arguments, **options: getaddrinfo("127.0.0.1", *arguments, **options)
    )
    return f"http://app.example.test:{server.server_port}"


def test_query_is_encoded_and_json_is_parsed(harness, server):
    output = harness.call_tool(http, url=f"{server.url}/?a=1", query={"q": "x&y=é", "n": [1, True], "none": None})
    assert (output["status"], output["headers"]["content-type"]) == (200, "application/json")
    assert parse_qsl(urlsplit(output["json"]["path"]).query) == [("a", "1"), ("q", "x&y=é"), ("n", "1"), ("n", "true")]


def test_query_overrides_url_parameters(harness, server):
    output = harness.call_tool(
        http, url=f"{server.url}/?owner=you&a=1&%6Fwner=them&all=1", query={"owner": "me", "all": None}
    )
    assert output["json"]["path"] == "/?a=1&owner=me"


def test_non_charset_codec_is_rejected(harness, server):
    assert "unknown charset" in harness.assert_error(http, url=f"{server.url}/punycode").message


def test_json_and_text_bodies_set_method_and_content_type(harness, server):
    echo = harness.call_tool(http, url=server.url, json={"a": "é"})["json"]
    assert (echo["method"], echo["headers"]["Content-Type"], echo["body"]) == ("POST", "application/json", '{"a": "é"}')
    echo = harness.call_tool(http, url=server.url, method="put", body="a,b", headers={"Content-Type": "text/csv"})[
        "json"
    ]
    assert (echo["method"], echo["headers"]["Content-Type"], echo["body"]) == ("PUT", "text/csv", "a,b")
    assert "not both" in harness.assert_error(http, url=server.url, json={}, body="").message


def test_only_get_and_head_are_idempotent():
    calls = [{}, {"method": "head"}, {"method": "DELETE"}, {"json": {}}]
    assert [get_standard_tool_metadata(http).idempotent(call) for call in calls] == [True, True, False, False]


def test_response_is_decoded_with_declared_charset(harness, server):
    output = harness.call_tool(http, url=f"{server.url}/latin")
    assert (output["text"], output["json"], output["headers"]["x-name"]) == ("café", None, "caf\ufffd")


def test_error_status_includes_output(harness, server):
    error = harness.assert_error(http, url=f"{server.url}/missing")
    assert "404" in error.message
    assert error.output["text"] == "no such page"
    assert harness.call_tool(http, url=f"{server.url}/missing", check=False)["status"] == 404


def test_connection_refused_error_names_port(harness):
    harness.set_permissions(http=("127.0.0.1",))
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        port = unlistening_socket.getsockname()[1]
        assert harness.assert_error(http, url=f"http://127.0.0.1:{port}").message.endswith(f"port {port} was refused")


def test_oversized_looping_disconnected_and_slow_responses_are_errors(harness, server, small_output_limit, monkeypatch):
    assert "past the limit" in harness.assert_error(http, url=f"{server.url}/gzip").message
    assert "redirects more than" in harness.assert_error(http, url=f"{server.url}/redirect").message
    assert "failed" in harness.assert_error(http, url=f"{server.url}/disconnect").message
    monkeypatch.setattr("engine.language.limits.HTTP_SECONDS", 0.05)
    assert "did not answer" in harness.assert_error(http, url=f"{server.url}/no-response").message


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize("path", ["/disconnect", "/redirect?status=303&to=/disconnect", "/gzip"])
def test_failure_after_sending_has_an_unknown_outcome(harness, server, small_output_limit, method, path):
    assert isinstance(harness.assert_error(http, url=server.url + path, method=method), OutcomeUnknownError)
    assert server.request_paths.count(path) == 1


def test_refused_connection_and_error_status_are_reported_failures(harness, server):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{unused_socket.getsockname()[1]}", f"{server.url}/missing"):
            assert type(harness.assert_error(http, url=url, method="POST")) is EngineError


@pytest.mark.parametrize("headers", [{"A": "1\r\nB: 2"}, {"A: 1\nB": "2"}, {"host": "x"}, {"Content-Length": 0}])
def test_injected_and_framing_headers_are_rejected(harness, server, headers):
    assert "header" in harness.assert_error(http, url=server.url, headers=headers).message
    assert not server.request_paths


def test_non_http_and_malformed_urls_are_rejected(harness, server):
    harness.assert_permission_denied(http, url="file:///notes.txt")
    harness.assert_error(http, "permission", url=f"{server.url}/redirect?to=file:///notes.txt")
    for url in ("page.html", "http://", "http://[", "http://127.0.0.1:port"):
        assert "URL" in harness.assert_error(http, url=url).message


@pytest.mark.parametrize(("status", "method", "body"), [(302, "GET", ""), (303, "GET", ""), (307, "POST", "x")])
def test_redirected_post_method_depends_on_status(harness, server, status, method, body):
    echo = harness.call_tool(http, url=f"{server.url}/redirect?to=/&status={status}", body="x")["json"]
    assert (echo["method"], echo["body"]) == (method, body)


def test_cross_origin_redirect_drops_credentials(harness, server, other_server):
    headers = {"Authorization": "a", "Cookie": "b", "X-Api-Key": "c", "Accept": "d"}

    def get_forwarded_headers(to):
        received_headers = harness.call_tool(http, url=f"{server.url}/redirect", query={"to": to}, headers=headers)[
            "json"
        ]["headers"]
        return headers.keys() & received_headers.keys()

    assert get_forwarded_headers("/") == headers.keys()
    assert (
        get_forwarded_headers(other_server.url)
        == get_forwarded_headers(f"{other_server.url}/redirect?to={server.url}")
        == {"Accept"}
    )


def test_redirect_target_is_validated(harness, server, other_server):
    harness.set_permissions(http=(server.host,))
    harness.assert_error(http, "permission", url=f"{server.url}/redirect?to={other_server.url}")
    assert (len(server.request_paths), other_server.request_paths) == (1, [])


def test_approval_does_not_cover_redirect_to_another_host(harness, server, hostname_url):
    harness.set_permissions({"http": "ask"}, http=("127.0.0.1", "app.example.test"))
    assert harness.call_tool(http, url=f"{server.url}/redirect?to=/")["status"] == 200
    assert (
        "approval" in harness.assert_error(http, "permission", url=f"{server.url}/redirect?to={hostname_url}").message
    )


@pytest.mark.parametrize("rule", ["allow", "ask", ("*",)])
def test_loopback_must_be_allowlisted_by_root_machine(harness, server, rule):
    harness.set_permissions({"http": ("127.0.0.1", "localhost")}, http=rule)
    for url in (server.url, f"http://localhost:{server.server_port}"):
        assert "list it by name" in harness.assert_permission_denied(http, url=url).message
    assert not server.request_paths


def test_resolved_address_is_validated(harness, server, hostname_url):
    for rule in ("allow", ("*.example.test",)):
        harness.set_permissions(http=rule)
        assert "private address" in harness.assert_error(http, "permission", url=hostname_url).message
    assert not server.request_paths
    harness.set_permissions(http=("app.example.test",))
    assert harness.call_tool(http, url=hostname_url)["status"] == 200


@pytest.mark.parametrize(
    ("entry", "url", "allowed"),
    [
        ("Example.test", "https://EXAMPLE.test.:8443/a", True),
        ("example.test", "https://api.example.test", False),
        ("example.test", "https://example.test@other.test", False),
        ("example.test", "https://example.test.other.test", False),
        ("example.test:443", "https://example.test", True),
        ("example.test:443", "http://example.test", False),
        ("example.test/docs", "https://example.test/admin", False),
        ("*.example.test", "https://a.b.example.test", True),
        ("*.example.test", "https://example.test", False),
        ("*.example.test", "https://myexample.test", False),
        ("bücher.test", "https://xn--bcher-kva.test", True),
        ("::1", "http://[::1]:81", True),
        ("[::1]:80", "http://[::1]:81", False),
    ],
)
def test_allowlist_entry_matching(entry, url, allowed):
    permissions = Permissions.from_rules({"http": (entry,)})
    if allowed:
        validate_host(permissions, URL(url))
    else:
        with pytest.raises(EngineError, match="`http` list"):
            validate_host(permissions, URL(url))


def test_only_global_unicast_addresses_are_public():
    private = [
        "127.9.9.9",
        "0.0.0.0",
        "10.0.0.1",
        "172.16.0.1",
        "192.168.0.1",
        "169.254.0.1",
        "100.64.0.1",
        "224.0.0.1",
    ]
    private += ["::", "::1", "fe80::1%lo", "fd00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]
    public = ["11.0.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"]
    assert list(filter(is_public_address, private + public)) == public
