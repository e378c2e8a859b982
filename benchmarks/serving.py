"""Measures the CPU time and memory of `engine serve`, `ui` and `mcp`. Linux only.

python benchmarks/serving.py [WORKLOAD...]
"""

import asyncio
import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, chdir, closing, contextmanager
from pathlib import Path
from typing import Any

from aiohttp import ClientSession, TCPConnector, web
lazy from playwright.async_api import async_playwright

CHUNK_COUNT = 20_000
MACHINES = {
    "echo": "inputs: {text: string}\nsteps: [{compute: '{{ input.text | length }}'}]",
    "count": "inputs: {rows: [{fields: {id: integer, text: string}}]}\nsteps: [{compute: '{{ input.rows | length }}'}]",
    "sleep": "steps: [{call: std/sleep, with: {seconds: 2}}]",
    "stream": "steps: [{ask: Go on.}]",
    "fan_out": "steps: [{for_each: range(10000), do: {ask: 'Item {{ item }}'}, concurrency: 20}]\n"
    "budget: {model_calls: 10000}",
    "grow": """
steps:
  - while: loop.history | length < 10000
    accumulate: {history: []}
    max_iterations: 10000
    do: {compute: {history: "{{ loop.history + [{'seen': loop.history | length}] }}"}}
  - compute: done
""",
}


class ServerClient:
    """An HTTP client for the server in `process`."""

    def __init__(self, process: Process, url: str, session: ClientSession) -> None:
        self.process = process
        self.url = url
        self.session = session

    async def request_json(self, path: str, body: object = None) -> Any:
        async with self.session.request("GET" if body is None else "POST", path, json=body) as response:
            assert response.ok, await response.text()
            return await response.json()

    async def run_machine(self, name: str, **inputs: object) -> Any:
        run = await self.request_json(f"/machines/{name}/runs?wait=true", inputs)
        assert run["status"] == "done", run["error"]
        return run


def read_cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_peak_memory_mib(process: Process) -> float:
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def measure_usage(process: Process, label: str, operation_count: int = 1) -> Iterator[None]:
    """Print the CPU time of `process` and the wall time of the block, per operation, and the peak memory."""
    cpu_start = read_cpu_seconds(process)
    wall_start = time.monotonic()
    yield
    cpu_ms = 1000 * (read_cpu_seconds(process) - cpu_start) / operation_count
    wall_ms = 1000 * (time.monotonic() - wall_start) / operation_count
    peak_mib = read_peak_memory_mib(process)
    print(f"{label:48}{cpu_ms:9.1f} ms CPU {wall_ms:9.1f} ms wall time {peak_mib:6.0f} MiB peak", flush=True)


@asynccontextmanager
async def start_process(*arguments: str) -> AsyncIterator[Process]:
    command = [sys.executable, "-m", "engine", *arguments, "--quiet"]
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    try:
        yield process
    finally:
        process.terminate()
        await process.wait()


@asynccontextmanager
async def start_server(command: str = "serve") -> AsyncIterator[ServerClient]:
    async with start_process(command, ".", "--port=0") as process:
        assert process.stderr
        url = re.findall(r"http://[\d.:]+", (await process.stderr.readline()).decode())[0]
        headers = {"Authorization": "Bearer token"}
        async with ClientSession(url, headers=headers, connector=TCPConnector(limit=0)) as session:
            yield ServerClient(process, url, session)


async def measure_runs() -> None:
    async with start_server() as client:
        await client.run_machine("echo", text="warm-up")
        with measure_usage(client.process, "a trivial run", 500):
            for _ in range(500):
                assert (await client.run_machine("echo", text="four"))["output"] == 4
        for run_count in (200, 1000):
            with measure_usage(client.process, f"{run_count:,} concurrent runs, each", run_count):
                await asyncio.gather(*(client.run_machine("sleep") for _ in range(run_count)))
        with measure_usage(client.process, "5 MB of text as input", 5):
            for _ in range(5):
                assert (await client.run_machine("echo", text="x" * 5_000_000))["output"] == 5_000_000
        rows = [{"id": index, "text": "x" * 25} for index in range(100_000)]
        with measure_usage(client.process, "5 MB of records as input", 5):
            for _ in range(5):
                assert (await client.run_machine("count", rows=rows))["output"] == len(rows)


async def measure_events() -> None:
    async with start_server() as client:
        await client.run_machine("stream")
        with measure_usage(client.process, f"{CHUNK_COUNT:,} chunks, with no subscriber"):
            await client.run_machine("stream")
        with measure_usage(client.process, f"{CHUNK_COUNT:,} chunks, as an event stream"):
            run = await client.request_json("/machines/stream/runs", {})
            async with client.session.get(f"/runs/{run['run_id']}/events") as response:
                assert (await response.read()).count(b"event: text_delta") == CHUNK_COUNT


async def measure_listing() -> None:
    async with start_server() as client:
        await client.run_machine("echo", text="copied")
        with closing(sqlite3.connect(".engine/runs.db")) as connection, connection:
            columns = "machine, status, started, updated, seconds, usage, session, owner, head"
            copy_statement = f"INSERT INTO runs SELECT NULL, ?, {columns} FROM runs WHERE number = 1"
            connection.executemany(copy_statement, ((f"copy-{index}",) for index in range(99_999)))
        for query, expected_count in (("", 100), ("?status=failed", 0), ("?offset=99900", 100)):
            with measure_usage(client.process, f"GET /runs{query}, of 100,000", 10):
                for _ in range(10):
                    assert len(await client.request_json(f"/runs{query}")) == expected_count


async def send_rpc_request(process: Process, method: str, **params: object) -> Any:
    assert process.stdin and process.stdout
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    process.stdin.write(json.dumps(request).encode())
    process.stdin.write(b"\n")
    return json.loads(await process.stdout.readline())["result"]


async def measure_mcp() -> None:
    async with start_process("mcp", "echo.yaml") as process:
        with measure_usage(process, "MCP: start-up"):
            client_info = {"name": "benchmark", "version": "1"}
            await send_rpc_request(
                process, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client_info
            )
        for label, text, call_count in (("a trivial call", "four", 500), ("5 MB of text as input", "x" * 5_000_000, 5)):
            with measure_usage(process, f"MCP: {label}", call_count):
                for _ in range(call_count):
                    result = await send_rpc_request(process, "tools/call", name="echo", arguments={"text": text})
                    assert result["content"][0]["text"] == str(len(text))


async def measure_page() -> None:
    async with start_server() as client:
        runs = {"one step": await client.run_machine("echo", text="")}
        with measure_usage(client.process, "running 10,000 iterations with a growing history"):
            runs["10,000 iterations"] = await client.run_machine("grow")
        runs["10,000 model calls"] = await client.run_machine("fan_out")
    async with start_server("ui") as client, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        await page.goto(f"{client.url}/#token=token")
        await page.wait_for_selector("tbody tr")
        for label, run in runs.items():
            await page.goto("about:blank")
            with measure_usage(client.process, f"page: loading {label}"):
                await page.goto(f"{client.url}/#/run?id={run['run_id']}")
                await page.wait_for_selector(".line")
            if await page.locator(".pager button").count():
                await page.get_by_role("button", name="Last").click()
                await page.wait_for_selector(".pager button:last-child:disabled")
                await page.wait_for_selector(".pager button:first-child:enabled")
                with measure_usage(client.process, "page: expanding its last row"):
                    await page.locator(".line summary").last.click()
                    await page.wait_for_selector(".card")


WORKLOADS = {
    "runs": measure_runs,
    "events": measure_events,
    "listing": measure_listing,
    "mcp": measure_mcp,
    "page": measure_page,
}


async def handle_completion(request: web.Request) -> web.StreamResponse:
    chunk_count = CHUNK_COUNT if (await request.json())["messages"][-1]["content"] == "Go on." else 1
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for index in range(chunk_count):
        await response.write(b'data: {"choices": [{"delta": {"content": "word "}}]}\n\n')
        if index % 100 == 99:
            await asyncio.sleep(0.002)
    await response.write(b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n')
    return response


async def main(selected_names: list[str]) -> None:
    application = web.Application()
    application.router.add_post("/v1/chat/completions", handle_completion)
    model_server = web.AppRunner(application)
    await model_server.setup()
    await web.TCPSite(model_server, "127.0.0.1", 0).start()
    os.environ.update(
        OPENAI_BASE_URL=f"http://127.0.0.1:{model_server.addresses[0][1]}/v1",
        OPENAI_API_KEY="long-enough-to-redact",
        ENGINE_MODEL="openai:m",
        ENGINE_TOKEN="token",
        ENGINE_HOME=".engine",
    )
    for name in selected_names or WORKLOADS:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            for machine_name, text in MACHINES.items():
                Path(f"{machine_name}.yaml").write_text(f"machine: {machine_name}\n{text}")
            await WORKLOADS[name]()
    await model_server.cleanup()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
