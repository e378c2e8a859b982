import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client

from support.commands import run_cli
from support.machines import run_test_machine, write_test_file
from support.polling import wait_until
from support.serving import count_gate_calls

SERVER_COMMAND = [sys.executable, "-m", "engine", "mcp", "."]
INITIALIZE_PARAMS = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


def run_with_client(use_client):
    async def main():
        with Path("log").open("w") as log:
            async with Client(
                stdio_client(StdioServerParameters(command=SERVER_COMMAND[0], args=SERVER_COMMAND[1:]), log)
            ) as client:
                await use_client(client)

    asyncio.run(main())
    assert "Traceback" not in Path("log").read_text()


def start_server_with_call(name, arguments):
    """Start the server without a client library, send it one tool call, and return its process."""
    process = subprocess.Popen(
        SERVER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    for message in (
        {"id": 1, "method": "initialize", "params": INITIALIZE_PARAMS},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": name, "arguments": arguments}},
    ):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)
    return process


def test_official_client_lists_and_calls_machines(machines):
    write_test_file("steps: [{compute: [1, 2]}]")

    async def use_client(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert (tools["double"].description, tools["double"].input_schema["required"]) == ("Doubles a number.", ["n"])
        assert tools["double"].output_schema["properties"] == {"doubled": {"type": "integer"}}
        done = await client.call_tool("double", {"n": 4})
        assert (done.is_error, done.structured_content) == (False, {"doubled": 8})
        assert json.loads((await client.call_tool("case")).content[0].text) == [1, 2]

        invalid = await client.call_tool("double", {"n": "x"})
        failed = await client.call_tool("double", {"n": 13})
        assert invalid.is_error and "`n` must be integer" in invalid.content[0].text
        assert failed.is_error and failed.content[0].text.startswith(f"Run {failed.meta['engine/run_id']} failed")
        with pytest.raises(MCPError, match="double"):
            await client.call_tool("doubel")

        paused = await client.call_tool("note")
        run_id = paused.meta["engine/run_id"]
        assert paused.is_error and "How many?" in paused.content[0].text
        assert f"engine resume {run_id}" in paused.content[0].text
        assert run_cli("resume", run_id, "--answer", "3", "--allow", "write").code == 0

    run_with_client(use_client)


def test_long_call_reports_progress_and_stops_when_cancelled(machines):
    async def use_client(client):
        reports = asyncio.Queue()
        call = client.call_tool(
            "held", {"gate": "open"}, progress_callback=lambda *arguments: reports.put(arguments[2])
        )
        task = asyncio.create_task(call)
        while "step hold" not in await reports.get():
            pass
        task.cancel()
        while not run_cli("runs", "--status", "interrupted", "--format", "json").json:
            await asyncio.sleep(0.02)
        assert not (await client.call_tool("double", {"n": 1})).is_error

    run_with_client(use_client)


def test_stdout_contains_only_protocol_messages():
    source = """
        import os
        print("imported")
        def shout() -> int:
            print("called")
            return os.system("cat; echo child")
    """
    write_test_file(source, "noisy.py")
    write_test_file("steps: [{call: ./noisy.py:shout}]")
    with start_server_with_call("case", {}) as process:
        responses = [json.loads(process.stdout.readline()) for _ in range(2)]
        remaining_stdout, log = process.communicate(timeout=60)
    assert (responses[1]["result"]["structuredContent"], remaining_stdout, process.returncode) == ({"result": 0}, "", 0)
    assert {"imported", "called", "child"} <= set(log.split())


@pytest.mark.parametrize(
    "stop_server", [lambda process: process.stdin.close(), subprocess.Popen.terminate], ids=["eof", "signal"]
)
def test_server_exits_on_eof_or_signal_and_its_run_is_resumable(machines, stop_server):
    with start_server_with_call("held", {"gate": "open"}) as process:
        wait_until(lambda: count_gate_calls("open"))
        stop_server(process)
        process.wait(20)
        assert "Traceback" not in process.stderr.read()
    Path("open").touch()
    (stopped,) = run_cli("runs", "--format", "json").json
    assert run_cli("resume", stopped["run_id"]).json == {"result": "open"}


def test_machine_calls_another_machine_over_mcp(machines):
    caller = f"""
        mcp: {{other: {{command: {json.dumps(SERVER_COMMAND[0])}, args: [-m, engine, mcp, double.yaml]}}}}
        steps: [{{call: mcp/other/double, with: {{n: 5}}}}]
    """
    assert run_test_machine(caller, allow=["mcp"])["data"] == {"doubled": 10}
