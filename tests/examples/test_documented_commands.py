"""The commands in the documentation's `sh` blocks succeed against the tests' own loopback models and servers."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from support.cluster import find_free_port
from support.collector import OtlpCollector
from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer, StubResponse, make_tool_call_response
from support.pages import DOCUMENTATION_PAGES, PROJECT_ROOT, extract_code_blocks, write_data_files
from support.polling import wait_until

MACHINES_README = PROJECT_ROOT / "machines/README.md"
SKIPPED_PREFIXES = ("pip install", "make ", "python benchmarks/")  # covered by CI and test_benchmarks.py
SERVER_PREFIXES = ("engine serve", "engine ui", "temporal server", "uvicorn")
COMMENT_CREATED_RESPONSE = StubResponse(
    [b'{"html_url": "https://example.com/7"}'], 201, (("Content-Type", "application/json"),)
)


def extract_commands(page):
    script = "".join(text for language, text in extract_code_blocks(page) if language == "sh").replace("\\\n", "")
    lines = [re.sub(r"\s+(#.*|&)$", "", line) for line in script.splitlines()]
    table_commands = re.findall(r"\| `((?:run|chat) machines/.*)` \|", page.read_text(encoding="utf-8"))
    return [line for line in lines if not line.startswith(SKIPPED_PREFIXES)] + [
        f"engine {line}" for line in table_commands
    ]


def generate_valid_response(request):
    """Fix the sample project's bug if the prompt shows it, and otherwise return a minimal valid response."""
    messages = request.body["messages"]
    if "test_an_order_of_50_is_free" in messages[-1]["content"]:
        return make_tool_call_response(("edit_file", {"path": "src/shipping.py", "old": "> 50", "new": ">= 50"}))
    if "Answer from the passages alone" in messages[0]["content"]:
        return {"citations": [], "answer": "Unknown."}
    if "SQLite SELECT" in messages[0]["content"]:
        return {"query": "select name from products"}
    _, schema_marker, schema = messages[0]["content"].partition("this JSON Schema:\n")
    return build_valid_value(json.loads(schema)) if schema_marker else "Done."


def build_valid_value(schema):
    if "enum" in schema:
        return schema["enum"][-1]
    match schema["type"] if isinstance(schema["type"], str) else schema["type"][0]:
        case "object":
            return {name: build_valid_value(field) for name, field in schema["properties"].items()}
        case "array":
            return [build_valid_value(schema["items"])]
        case type_name:
            return {"string": "EUR", "boolean": True}.get(type_name, schema.get("minimum", 0))


class ShellSession(ExitStack):
    """Executes the commands of one page. Each server gets a free port instead of its documented one."""

    def __init__(self, monkeypatch):
        super().__init__()
        self._monkeypatch = monkeypatch
        self._port = find_free_port()
        self.collector = self.enter_context(OtlpCollector())
        self._replacements = dict.fromkeys(["127.0.0.1:8400", "127.0.0.1:7233"], f"127.0.0.1:{self._port}")
        self._replacements["http://localhost:4318"] = self.collector.url

    def prepare_environment(self, page):
        """Create the files and start the servers that `page` assumes."""
        for source in (PROJECT_ROOT / "README.md", page) if page.name != "README.md" else ():
            for name, text in re.findall(r"(?s)```yaml\n(?=machine: (\w+))(.*?)```", source.read_text("utf-8")):
                write_test_file(text, f"{name}.yaml")
        write_test_file("ticket\nThe site is down.\n", "tickets.csv")
        write_data_files(page)
        if page == MACHINES_README:
            self._prepare_examples()

    def execute_line(self, line):
        for documented, replacement in self._replacements.items():
            line = line.replace(documented, replacement)
        if assignment := re.fullmatch(r"export (\w+)=(.*)", line):
            self._monkeypatch.setenv(assignment[1], self._run_command(f"printf %s {assignment[2]}"))
        elif line.startswith(SERVER_PREFIXES):
            self._start_process(f"{line} --port {self._port}")
            wait_until(self._is_listening)
        elif line.startswith("engine worker"):
            assert any("working for" in output_line for output_line in self._start_process(f"{line} 2>&1").stdout)
        else:
            self._run_command(re.sub(r"\bRUN\b", lambda _: run_cli("runs", "--format", "json").json[0]["run_id"], line))

    def _prepare_examples(self):
        shutil.copytree(PROJECT_ROOT / "engine/language", "engine/language")
        api = self._start_process("python machines/poller/export_api.py 0")
        self._replacements["http://127.0.0.1:8765/export"] = api.stdout.readline().strip()
        github = self.enter_context(ModelServer(COMMENT_CREATED_RESPONSE))
        reviewer_path = Path("machines/reviewer.yaml")
        text = (
            reviewer_path.read_text()
            .replace("https://api.github.com", github.url)
            .replace("api.github.com", "127.0.0.1")
        )
        reviewer_path.write_text(text)
        self._monkeypatch.setenv("GITHUB_TOKEN", "token-of-the-test-4711")
        commit = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm Change"
        self._run_command(f"git init -qb main CLONE && cd CLONE && {commit} --allow-empty && git switch -qc change")
        self._run_command(f"cd CLONE && echo 'rate = 1 / 0' > tax.py && git add tax.py && {commit}")

    def _run_command(self, line):
        line = line.replace("curl ", "curl --fail --noproxy '*' ")
        process = subprocess.run(["bash", "-c", line], input="Hello.\n", capture_output=True, text=True, timeout=120)
        assert process.returncode == 0 or (process.returncode == 3 and "paused" in process.stderr), (line, process)
        return process.stdout

    def _start_process(self, line):
        process = self.enter_context(
            subprocess.Popen(["bash", "-c", f"exec {line}"], stdout=subprocess.PIPE, text=True)
        )
        self.callback(process.kill)
        return process

    def _is_listening(self):
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", self._port)):
            return True


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=str(page.relative_to(PROJECT_ROOT)), marks=[pytest.mark.cluster] if page.stem == "cluster" else []
        )
        for page in [*DOCUMENTATION_PAGES, MACHINES_README]
        if extract_commands(page)
    ],
)
def test_documented_commands_succeed(page, start_model_server, monkeypatch):
    start_model_server(generate_valid_response)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with ShellSession(monkeypatch) as session:
        session.prepare_environment(page)
        for line in extract_commands(page):
            session.execute_line(line)
    assert bool(session.collector.spans) == (page.stem == "tracing")
