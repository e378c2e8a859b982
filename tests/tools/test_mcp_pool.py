"""Connections to real MCP servers, both conforming and faulty."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from contextlib import aclosing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from engine import EngineError
from engine.language import limits
from engine.language.validation import SchemaValidator, ValidationError
from engine.runtime.mcp_types import McpServerConfig
from engine.runtime.subprocesses import build_subprocess_environment
from engine.tools.mcp import transports
from engine.tools.mcp.pool import McpConnectionPool
from support.polling import await_until

SERVERS_DIRECTORY = str(Path(__file__).parent / "servers")


@pytest.fixture(autouse=True)
def assert_no_output_or_leaked_process(capfd, monkeypatch):
    """Assert that no server writes to the terminal or outlives `aclose`."""
    monkeypatch.setattr(transports, "_GRACE_SECONDS", 0.3)
    yield
    assert capfd.readouterr() == ("", "")
    for pid in read_pids():
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
        assert state[:1] in ("", "Z")  # an orphan is a zombie until init reaps it


def read_pids():
    return Path("pids").read_text().split() if Path("pids").exists() else []


def make_raw_config(mode="normal", *args, **env):
    return McpServerConfig("raw", SERVERS_DIRECTORY, sys.executable, ["./raw.py", mode, *args], env)


def run_with_pool(server, scenario):
    """Run `scenario(call, list_tools)` against `server` with a new connection pool."""

    async def main():
        async with aclosing(McpConnectionPool()) as pool, asyncio.timeout(60):
            return await scenario(
                lambda tool, **arguments: pool.call_tool(server, Path.cwd(), tool, arguments),
                lambda: pool.list_tools(server, Path.cwd()),
            )

    return asyncio.run(main())


async def expect_tool_error(pending_call):
    with pytest.raises(EngineError) as exc_info:
        await pending_call
    assert exc_info.value.kind == "tool"
    return exc_info.value.message


def get_call_error(server, tool="get_info"):
    return run_with_pool(server, lambda call, _: expect_tool_error(call(tool)))


@contextmanager
def serve_static_response(status, headers, body=b""):
    """Run an HTTP server with one fixed response. Yield its URL and a list of the headers of each request."""
    request_headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_headers.append(self.headers)
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.handle_error = lambda *_: None  # the client may disconnect first
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http_server.server_port}/mcp", request_headers
        finally:
            http_server.shutdown()


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_sdk_server_lists_and_calls_tools(transport, shop_url):
    async def scenario(call, list_tools):
        first, second = await asyncio.gather(call("wait_for_peer"), call("wait_for_peer"))
        assert first == second
        price, order, *_ = await list_tools()
        assert (price.description, price.parameters["required"]) == ("What an item costs.", ["item"])
        assert (price.read_only, order.read_only) == (True, False)
        assert (await call("price", item="tea", count=2))["data"] == {"total": 6}
        assert await call("order", item="thé") == {
            "text": "ordered thé\n[image 1: image/png]",
            "data": None,
            "images": [{"media_type": "image/png", "data": "cmVjZWlwdA=="}],
        }
        assert "no gin here" in await expect_tool_error(call("price", item="gin"))
        assert "did you mean `price`" in await expect_tool_error(call("prise"))
        assert len((await call("filler", size=2 * limits.MIB))["text"]) == 2 * limits.MIB
        assert "limit" in await expect_tool_error(call("filler", size=limits.TOOL_OUTPUT_BYTES))

    stdio = McpServerConfig("shop", SERVERS_DIRECTORY, sys.executable, ["./shop.py"])
    run_with_pool(stdio if transport == "stdio" else McpServerConfig("shop", SERVERS_DIRECTORY, url=shop_url), scenario)


def test_subprocess_runs_in_workspace_with_restricted_environment(monkeypatch):
    for name in ("OPENAI_API_KEY", "USER", "TERM"):
        monkeypatch.setenv(name, "private")
    info = run_with_pool(make_raw_config("normal", "../x", ".", "x/y", EXTRA="1"), lambda call, _: call("get_info"))[
        "data"
    ]
    assert info["args"] == ["normal", f"{SERVERS_DIRECTORY}/../x", ".", "x/y"]
    assert info["cwd"] == str(Path.cwd())
    added_by_python = ("LC_CTYPE", "__CF_USER_TEXT_ENCODING")
    assert {
        name: value for name, value in info["env"].items() if name not in added_by_python
    } == build_subprocess_environment({"EXTRA": "1"})


def test_command_is_relative_to_machine_directory():
    server = McpServerConfig(
        "raw", SERVERS_DIRECTORY, os.path.relpath(sys.executable, SERVERS_DIRECTORY), ["./raw.py", "normal"]
    )
    assert run_with_pool(server, lambda call, _: call("echo", a=1)) == {"text": '{"a": 1}', "data": {"a": 1}}


def test_all_pages_are_listed_with_usable_schemas():
    tools = {
        tool.name: SchemaValidator(tool.parameters)
        for tool in run_with_pool(make_raw_config(), lambda _, list_tools: list_tools())
    }
    assert len(tools) == 11
    assert tools["invalid_schema"].validate({"a": 1}) == {"a": 1}
    with pytest.raises(ValidationError, match=r"pair\[1\]"):
        tools["echo"].validate({"pair": [1, 2]})


def test_null_argument_with_null_default_is_omitted():
    assert run_with_pool(make_raw_config(), lambda call, _: call("echo", note=None, other=None))["data"] == {
        "other": None
    }


@pytest.mark.parametrize(
    ("mode", "tool", "expected_parts", "process_count"),
    [
        ("normal", "rpc_error", ["not today"], 1),
        ("normal", "invalid_schema", ["invalid input schema", "text"], 1),
        ("normal", "dangling_ref", ["invalid input schema", "nothing"], 1),
        ("normal", "invalid_output", ["'total' is a required property"], 1),
        ("normal", "invalid_content", ["not valid MCP", "content"], 1),
        ("normal", "hang", ["silent for 0.05s"], 1),
        ("normal", "crash", ["exit code 3", "the disk is full"], 2),
        ("spawn_child", "crash", ["exit code 3"], 4),
        ("normal", "invalid_json", ["other than MCP", "<html>"], 2),
        ("normal", "oversized", ["limit of 16 MiB"], 2),
    ],
)
def test_failed_call_is_reported_and_next_call_succeeds(mode, tool, expected_parts, process_count, monkeypatch):
    async def scenario(call, _):
        with monkeypatch.context() as patch:
            patch.setattr(limits, "MCP_IDLE_SECONDS", 0.05 if tool == "hang" else 30)
            message = await expect_tool_error(call(tool))
        assert (await call("echo", a=1))["data"] == {"a": 1}
        return message

    message = run_with_pool(make_raw_config(mode), scenario)
    assert [
        expected_part for expected_part in ["`raw`", f"`{tool}`", *expected_parts] if expected_part not in message
    ] == [], message
    assert len(message) < 2500
    assert len(read_pids()) == process_count


@pytest.mark.parametrize(
    ("server", "expected_part"),
    [
        (McpServerConfig("raw", SERVERS_DIRECTORY, "no-such-program"), "`no-such-program` cannot start"),
        (make_raw_config("exit_on_start"), "exit code 1; it last printed:\nraw server, ready\nthe token None is wrong"),
        (make_raw_config("endless_pages"), "1000 pages"),
        (McpServerConfig("web", SERVERS_DIRECTORY, url="no url"), "protocol"),
    ],
)
def test_unavailable_server_is_a_tool_error(server, expected_part):
    assert expected_part in get_call_error(server)


def test_startup_times_out(monkeypatch):
    monkeypatch.setattr(limits, "MCP_START_SECONDS", 0.1)
    assert "did not answer within 0.1s" in get_call_error(make_raw_config("unresponsive"))


def test_cancelled_call_does_not_stop_shared_server():
    async def scenario(call, _):
        pending_call = asyncio.create_task(call("hang"))
        await asyncio.sleep(0)
        pending_call.cancel()  # this call started the connection
        await call("echo")
        pending_call = asyncio.create_task(call("hang"))
        await await_until(Path("waiting").exists)
        pending_call.cancel()
        await call("echo")

    run_with_pool(make_raw_config(), scenario)
    assert len(read_pids()) == 1


@pytest.mark.parametrize(
    ("mode", "filename"), [("unresponsive", "pids"), ("spawn_child", "waiting"), ("ignore_sigterm", "waiting")]
)
@pytest.mark.parametrize("close_explicitly", [True, False], ids=["aclose", "cancelled"])
def test_shutdown_terminates_server_and_its_children(mode, filename, close_explicitly):
    async def main():
        pool = McpConnectionPool()
        pending_call = asyncio.create_task(pool.call_tool(make_raw_config(mode), Path.cwd(), "hang", {}))
        await await_until(Path(filename).exists)
        if close_explicitly:
            await pool.aclose()
            await expect_tool_error(pending_call)

    asyncio.run(main())  # cancels the remaining tasks


def test_unreachable_http_server_is_a_tool_error():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        assert "connection attempts failed" in get_call_error(McpServerConfig("web", SERVERS_DIRECTORY, url=url))


@pytest.mark.parametrize(
    ("status", "content_type", "body", "expected_part"),
    [
        (401, "text/plain", b"", "HTTP 401 Unauthorized"),
        (404, "text/plain", b"", "HTTP 404"),
        (200, "text/html", b"<html>", "text/html"),
        (200, "application/json", b"{", "Failed to parse"),
        (200, "application/json", b" " * 2000, "past the limit"),
        (200, "text/event-stream", b"", "ended without a response"),
        (200, "text/event-stream", b"data: " + b"x" * 2000, "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_http_response_is_a_tool_error(status, content_type, body, expected_part, monkeypatch):
    monkeypatch.setattr(limits, "TOOL_OUTPUT_BYTES", 1000)
    with serve_static_response(status, {"content-type": content_type}, body) as (url, _):
        assert expected_part in get_call_error(McpServerConfig("web", SERVERS_DIRECTORY, url=url))


def test_headers_are_not_sent_to_cross_origin_redirect():
    with (
        serve_static_response(200, {}) as (other_url, leaked_headers),
        serve_static_response(307, {"location": other_url}) as (url, received_headers),
    ):
        assert "not followed" in get_call_error(
            McpServerConfig("web", SERVERS_DIRECTORY, url=url, headers={"X-Key": "private"})
        )
    assert received_headers[0]["x-key"] == "private"
    assert leaked_headers == []


def test_missing_extra_error_has_install_hint(monkeypatch):
    monkeypatch.delitem(sys.modules, "engine.tools.mcp.connection", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert 'pip install ".[mcp]"' in get_call_error(make_raw_config())


def test_sdk_is_not_imported_until_a_server_is_used():
    code = "import sys, engine.tools.mcp.pool as pool; pool.McpConnectionPool(); sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
