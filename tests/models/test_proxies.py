"""SOCKS proxies. The proxy resolves the model's host name itself, so every connection stays on loopback."""

import os
import select
import socket
import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

import engine
from engine.language.nodes import ModelSpec
from support.machines import load_test_machine
from support.model_requests import send_request
from support.model_server import ModelServer

SPEC = ModelSpec("openai:test", base_url="http://models.invalid/v1", attempts=1)


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


class SocksHandler(StreamRequestHandler):
    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])  # the authentication methods
        self.wfile.write(b"\x05\x00")
        self.server.hostnames.append(self.rfile.read(self.rfile.read(5)[4] + 2)[:-2])
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        with socket.create_connection(self.server.target_address) as target:
            peers = {self.connection: target, target: self.connection}
            while data := (source := select.select(list(peers), [], [])[0][0]).recv(65536):
                peers[source].sendall(data)


@pytest.mark.parametrize(("variable", "scheme"), [("ALL_PROXY", "socks5"), ("http_proxy", "socks5h")])
def test_socks_proxy_is_used(monkeypatch, variable, scheme):
    with ModelServer("Hello.") as server, ThreadingTCPServer(("127.0.0.1", 0), SocksHandler) as proxy:
        proxy.hostnames = []
        proxy.target_address = server.server_address
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setenv(variable, f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        result = send_request(SPEC)[-1]
    assert (result.message.text, proxy.hostnames) == ("Hello.", [b"models.invalid"])


@pytest.mark.parametrize("scheme", ["socks5", "http"])
def test_unreachable_proxy_is_named(monkeypatch, scheme):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://user:password@127.0.0.1:{closed_port.getsockname()[1]}")
        message = send_request(SPEC)[-1].message
    assert ("through the proxy in ALL_PROXY" in message, "password" in message) == (True, False)


def test_unsupported_scheme_is_reported_before_run(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks4://127.0.0.1:1")
    monkeypatch.setenv("OPENAI_BASE_URL", SPEC.base_url)
    with pytest.raises(engine.UsageError, match="unsupported proxy URL in ALL_PROXY"):
        load_test_machine("{machine: m, steps: [ask: Hi]}").run(model=SPEC.name)
