"""An `engine serve` or `engine ui` subprocess on a free loopback port, and a client for it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2

from support.machines import write_test_file
from support.polling import wait_until

TOKEN = "a-token-for-tests"
GATE_TOOL_SOURCE = '''
import asyncio
from pathlib import Path

async def hold(name: str) -> str:
    """Record the call, and return when the file `name` exists."""
    with Path(f"{name}.calls").open("a") as calls:
        calls.write(".")
    while not Path(name).exists():
        await asyncio.sleep(0.02)
    return name
'''


def write_gate_tool():
    write_test_file(GATE_TOOL_SOURCE, "gate.py")


def count_gate_calls(gate):
    path = Path(f"{gate}.calls")
    return len(path.read_text()) if path.exists() else 0


class ServerProcess:
    """Runs `engine` with `arguments`. On exit it stops the server and asserts that its log has no traceback."""

    def __init__(self, *arguments, cwd=None, **environment):
        self._log_file = tempfile.NamedTemporaryFile("a+", encoding="utf-8")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", "engine", *map(str, arguments), "--port", "0"],
            stdin=subprocess.DEVNULL,
            stdout=self._log_file,
            stderr=self._log_file,
            env=os.environ | {"ENGINE_TOKEN": TOKEN} | environment,
            cwd=cwd,
        )
        wait_until(lambda: "http://127.0.0.1" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.log)[0]
        self.http = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {TOKEN}"},
            timeout=60,
            trust_env=False,
            limits=httpx2.Limits(max_connections=None),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        log = self.log
        self.http.close()
        self._log_file.close()
        assert "Traceback" not in log, log

    @property
    def log(self):
        return Path(self._log_file.name).read_text(encoding="utf-8")

    def stop(self, kill=False):
        """Terminate or `kill` the server, and return its exit code."""
        if kill:
            self.process.kill()
        else:
            self.process.terminate()
        return self.process.wait(60)

    def post_run(self, machine, inputs=None, key=None, **query):
        headers = {"Idempotency-Key": key} if key else {}
        return self.http.post(f"/machines/{machine}/runs", json=inputs or {}, params=query, headers=headers)

    def start_run(self, machine, inputs=None, **query):
        """Start a run, assert that it was accepted, and return its id."""
        response = self.post_run(machine, inputs, **query)
        assert response.is_success, response.text
        return response.json()["run_id"]

    def get_run(self, run_id, **query):
        return self.http.get(f"/runs/{run_id}", params=query).json()

    def post_reply(self, run_id, request_id, verdict, value=None, **query):
        return self.http.post(
            f"/runs/{run_id}/requests/{request_id}", json={"verdict": verdict, "value": value}, params=query
        )

    def post_signal(self, run_id, name, payload, key=None, **query):
        headers = {"Idempotency-Key": key} if key else {}
        return self.http.post(f"/runs/{run_id}/signals/{name}", json=payload, params=query, headers=headers)

    def stream_events(self, run_id, **headers):
        """Yield the data of each Server-Sent Event, with its `id` added."""
        with self.http.stream("GET", f"/runs/{run_id}/events", headers=headers) as response:
            fields = {}
            for line in response.iter_lines():
                name, _, value = line.partition(": ")
                fields[name] = value
                if not line and "data" in fields:
                    yield json.loads(fields["data"]) | {"id": fields.get("id")}
                    fields = {}
