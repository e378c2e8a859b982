"""Runs the `engine` command in a copy of `project/`, against a stub model. It imports nothing from `engine`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

FIXTURE_DIRECTORY = Path(__file__).parent
SECRET = "fixture-token-0123456789"
SERVER_TOKEN = "fixture-server-token-0123456789"

# Fields whose values depend on the clock, or are messages that the engine is free to reword.
_VOLATILE_FIELDS = ("seconds", "message", "prompt")


class StubModelHandler(BaseHTTPRequestHandler):
    """A Chat Completions endpoint whose response depends only on the request."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if request.get("tools") and len(request["messages"]) == 2:
            function = {"name": "calculate", "arguments": '{"expression": "6 * 7"}'}
            tool_call = {"index": 0, "id": "call_1", "type": "function", "function": function}
            deltas = [{"reasoning_content": "Multiply."}, {"tool_calls": [tool_call]}]
        else:
            deltas = [{"content": '{"n": 42}' if "response_format" in request else "Forty-two."}]
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        usage = {"prompt_tokens": 10, "completion_tokens": 5}
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode())

    def log_message(self, *_):
        pass


class Project:
    """A working directory, and the environment in which commands run there."""

    def __init__(self, directory, model_server):
        self.directory = directory
        self.model_requests = model_server.requests
        self._environment = os.environ | {
            "ENGINE_HOME": str(directory / "home"),
            "ENGINE_MODEL": "openai:stub",
            "ENGINE_TOKEN": SERVER_TOKEN,
            "FIXTURE_TOKEN": SECRET,
            "OPENAI_API_KEY": "fixture-api-key-0123456789",
            "OPENAI_BASE_URL": f"http://127.0.0.1:{model_server.server_port}/v1",
        }

    def start_command(self, *arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "engine", *arguments],
            cwd=self.directory,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_command(self, *arguments, exit_code=0):
        """Assert that the command ends with `exit_code`, and return its standard output and standard error."""
        process = self.start_command(*arguments)
        stdout, stderr = process.communicate()
        assert process.returncode == exit_code, stderr
        return subprocess.CompletedProcess(arguments, exit_code, stdout, stderr)

    def read_json(self, *arguments):
        return json.loads(self.run_command(*arguments).stdout)

    def set_script(self, script):
        """Set what the step `command` of `effects.yaml` executes."""
        (self.directory / "command.sh").write_text(script)

    @contextmanager
    def serve_machine(self, file):
        """Start `engine serve`, and yield a function that sends it a request and returns the JSON response."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]

        def send_request(method, path):
            headers = {"Authorization": f"Bearer {SERVER_TOKEN}"}
            request = Request(f"http://127.0.0.1:{port}{path}", method=method, headers=headers)
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                return json.load(response)

        with self.start_command("serve", file, "--port", str(port)) as server:
            try:
                assert any(f":{port}" in line for line in server.stderr), "the server exited before it listened"
                yield send_request
            finally:
                server.terminate()


@contextmanager
def open_project(directory):
    """Copy `project/` to `directory`, and yield it as a `Project` while the stub model is listening."""
    shutil.copytree(FIXTURE_DIRECTORY / "project", directory)
    with HTTPServer(("127.0.0.1", 0), StubModelHandler) as model_server:
        model_server.requests = []
        threading.Thread(target=model_server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield Project(directory, model_server)
        finally:
            model_server.shutdown()


def record_events(project):
    """Return the events of `events.yaml` up to its pause and after its resume, with volatile values masked."""
    paused = project.run_command("run", "events.yaml", "--run-id", "events", "--events", exit_code=3)
    resumed = project.run_command("resume", "events", "--answer", "blue", "--events")
    return [mask_volatile_fields(json.loads(line)) for line in (paused.stderr + resumed.stderr).splitlines()]


def mask_volatile_fields(value):
    if isinstance(value, list):
        return [mask_volatile_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: f"<{type(item).__name__}>"
        if key in _VOLATILE_FIELDS and isinstance(item, str | float)
        else mask_volatile_fields(item)
        for key, item in value.items()
    }
