"""A Chat Completions server on loopback that sends stub responses and records the requests.

    with ModelServer("Hello.", {"a": 1}, make_error_response(429, "slow down")) as server:
        ...  # OPENAI_BASE_URL=server.url with any `openai:NAME`, or `server.make_spec()`
    server.requests[0].body["messages"]

Each request consumes the next stub, and the last stub repeats. A stub is a string, a mapping or list (sent as JSON
text), a `StubResponse`, or a function from the `RecordedRequest` to one of these. `support.wire_formats` builds
responses in the other wire formats.

A request that violates a rule of `support.provider_rules` gets HTTP 400 and consumes no stub. Its error message is
appended to `server.violations`.
"""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from engine.language.nodes import ModelSpec
from support.provider_rules import find_violation

DONE = b"data: [DONE]\n\n"
STALL = object()  # as a part: send nothing more until the client disconnects
RESET = object()  # as a part: drop the connection
USAGE = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


class RecordedRequest(NamedTuple):
    path: str
    headers: dict  # names in lower case
    body: dict
    port: int  # the client's port, which identifies the connection


class StubResponse(NamedTuple):
    parts: object  # an iterable of mappings (events), bytes (sent verbatim), numbers (delays in seconds), STALL, RESET
    status: int = 200
    headers: tuple = (("Content-Type", "text/event-stream"),)


def make_chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def make_stream(*parts):
    return StubResponse(parts)


def make_text_response(text, finish="stop"):
    chunks = [make_chunk(content=text[start : start + 8]) for start in range(0, len(text), 8)]
    return make_stream(*chunks, make_chunk(finish), USAGE, DONE)


def make_tool_call_response(*calls):
    """Return one turn of tool calls, each given as a (name, arguments) pair."""
    deltas = [
        {"index": index, "id": f"call_{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return make_stream(make_chunk(tool_calls=deltas), make_chunk("tool_calls"), USAGE, DONE)


def make_error_response(status, message, headers=None, **details):
    body = json.dumps({"error": {"message": message, **details}}).encode()
    return StubResponse([body], status, (("Content-Type", "application/json"), *(headers or {}).items()))


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, *stubs):
        super().__init__(("127.0.0.1", 0), _StubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.violations = []
        self.client_disconnected = threading.Event()  # set when a client disconnects from a stalled response
        self._stubs = stubs
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def make_spec(self, name="openai:test", **settings):
        return ModelSpec(name, base_url=self.url, **settings)

    def get_response(self, request):
        if violation := find_violation(request.path, request.body):
            self.violations.append(violation)
            return make_error_response(400, violation, type="invalid_request_error")
        with self._lock:
            stub = self._stubs[min(len(self.requests), len(self._stubs) - 1)]
            self.requests.append(request)
        stub = stub(request) if callable(stub) else stub
        if isinstance(stub, StubResponse):
            return stub
        return make_text_response(stub if isinstance(stub, str) else json.dumps(stub))


class _StubRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.get_response(RecordedRequest(self.path, headers, body, self.client_address[1]))
        self.send_response(response.status)
        for name, value in (*response.headers, ("Transfer-Encoding", "chunked")):
            self.send_header(name, value)
        self.end_headers()
        for part in response.parts:
            if part is STALL or part is RESET:
                return self._disconnect(wait_for_client=part is STALL)
            self._send_part(part)
        self.wfile.write(b"0\r\n\r\n")

    def _send_part(self, part):
        if isinstance(part, int | float):
            time.sleep(part)
        elif data := part if isinstance(part, bytes) else f"data: {json.dumps(part)}\n\n".encode():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _disconnect(self, wait_for_client):
        self.close_connection = True
        if wait_for_client:
            with suppress(ConnectionError):
                self.rfile.read(1)
            self.server.client_disconnected.set()

    def log_message(self, *_):
        pass
