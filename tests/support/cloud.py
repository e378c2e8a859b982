"""Fake cloud credentials, loopback token endpoints, and Bedrock's binary event stream."""

import json
import ssl
import struct
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs
from zlib import crc32

import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from support.model_server import StubResponse


class TokenServer(ThreadingHTTPServer):
    """An OAuth server whose nth token is `access-token-n`. With `ca_file` it uses TLS, and writes its CA there."""

    def __init__(self, lifetime_seconds=3600, status=200, ca_file=None):
        super().__init__(("127.0.0.1", 0), _TokenRequestHandler)
        self.lifetime_seconds = lifetime_seconds
        self.status = status
        self.grants = []
        self.url = f"{'https' if ca_file else 'http'}://127.0.0.1:{self.server_port}"
        if ca_file:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(ca_file)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _TokenRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        """Respond with the OpenID configuration."""
        tenant_url = f"{self.server.url}/adfs"
        endpoints = {"authorization_endpoint": f"{tenant_url}/authorize", "token_endpoint": f"{tenant_url}/token"}
        self._send_json(200, endpoints | {"issuer": tenant_url})

    def do_POST(self):
        server = self.server
        server.grants.append(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        token = {"access_token": f"access-token-{len(server.grants)}", "expires_in": server.lifetime_seconds}
        error = {"error": "invalid_grant", "error_description": "The account is disabled"}
        self._send_json(server.status, token | {"token_type": "Bearer"} if server.status == 200 else error)

    def _send_json(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def write_service_account(token_url):
    """Write a Google service account file whose tokens come from `token_url`, and return its path."""
    private_key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "demo", "client_email": "test@demo.invalid"}
    path = Path("service_account.json").resolve()
    path.write_text(json.dumps(account | {"private_key": private_key.decode(), "token_uri": token_url}))
    return str(path)


def encode_aws_frame(payload, **headers):
    """Return one frame. A keyword such as `event_type` is the string header `:event-type`."""
    encoded_headers = b""
    for keyword, value in headers.items():
        name = ":" + keyword.replace("_", "-")
        encoded_headers += bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(encoded_headers) + len(body) + 16, len(encoded_headers))
    frame = prelude + struct.pack(">I", crc32(prelude)) + encoded_headers + body
    return frame + struct.pack(">I", crc32(frame))


def make_aws_stream(*frames):
    data = b"".join(frames)
    parts = [data[start : start + 100] for start in range(0, len(data), 100)]  # split inside frames
    return StubResponse(parts, headers=(("Content-Type", "application/vnd.amazon.eventstream"),))


def convert_to_aws_stream(messages_stream):
    """Return the events of the server-sent `messages_stream` as Bedrock sends them."""
    lines = b"".join(messages_stream.parts).splitlines()
    payloads = [{"bytes": b64encode(line[5:].strip()).decode()} for line in lines if line.startswith(b"data:")]
    return make_aws_stream(*(encode_aws_frame(item, message_type="event", event_type="chunk") for item in payloads))
