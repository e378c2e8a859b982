"""A sample API for `poller.yaml`. Its export is ready from the third request on, and has three pages."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlsplit

ORDERS = [{"order": number} for number in range(1, 6)]
PAGE_SIZE = 2
request_counter = count(1)


class ExportHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        is_ready = next(request_counter) >= 3
        start = int(dict(parse_qsl(urlsplit(self.path).query)).get("cursor", 0))
        end = start + PAGE_SIZE
        page = {"items": ORDERS[start:end], "next": str(end) if end < len(ORDERS) else None}
        self.send_response(200 if is_ready else 202)
        self.end_headers()
        self.wfile.write(json.dumps(page if is_ready else {}).encode())


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8765), ExportHandler) as server:
        print(f"http://127.0.0.1:{server.server_port}/export", flush=True)
        server.serve_forever()
