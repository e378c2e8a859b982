"""Times `engine batch` against a loopback model with no latency: python benchmarks/batch_rows.py ROWS [KILLS]"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

MACHINE = "machine: echo\ninputs: {text: string}\nsteps:\n  - ask: '{{ input.text }}'\n"
COMMAND = [sys.executable, "-m", "engine", "batch", "echo.yaml", "rows.csv", "--out", "out.jsonl", "--concurrency=32"]


class BatchBenchmark:
    """Runs the batch in `directory` and serves its model requests."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._request_count = 0
        self._kill_at_request: int | None = None
        self._process: subprocess.Popen[bytes] | None = None

    async def handle_completion(self, request: web.Request) -> web.Response:
        delta = {"content": (await request.json())["messages"][-1]["content"]}
        self._request_count += 1
        if self._process and self._request_count == self._kill_at_request:
            self._process.kill()
        chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    async def time_command(self, label: str, port: int, kill_at_request: int | None = None) -> None:
        """Run the command, and kill it when the total request count reaches `kill_at_request`."""
        environment = os.environ | {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1",
            "OPENAI_API_KEY": "none",
            "ENGINE_MODEL": "openai:m",
            "ENGINE_HOME": str(self._directory / "store"),
        }
        self._kill_at_request = kill_at_request
        initial_request_count = self._request_count
        start_time = time.monotonic()
        self._process = subprocess.Popen([*COMMAND, "--quiet"], cwd=self._directory, env=environment)
        _, _, usage = await asyncio.to_thread(os.wait4, self._process.pid, 0)
        print(
            f"{label:8}{time.monotonic() - start_time:6.1f} s {usage.ru_utime + usage.ru_stime:6.1f} s CPU "
            f"{usage.ru_maxrss / 1024:5.0f} MiB {self._request_count - initial_request_count:7,} requests"
        )


def format_ticket(row_number: int) -> str:
    return f"Ticket {row_number}: " + "my invoice shows the wrong amount. " * 5 + "Help!"


def write_inputs(directory: Path, row_count: int) -> None:
    (directory / "echo.yaml").write_text(MACHINE)
    with (directory / "rows.csv").open("w") as file:  # streamed, because a child inherits its parent's peak memory
        file.write("text\n")
        file.writelines(f"{format_ticket(row_number)}\n" for row_number in range(1, row_count + 1))


def verify_results(directory: Path, row_count: int) -> None:
    with (directory / "out.jsonl").open() as file:
        for row_number, result in zip(range(1, row_count + 1), map(json.loads, file), strict=True):
            assert (result["row"], result["output"]) == (row_number, {"text": format_ticket(row_number)}), result
    print(f"all {row_count:,} rows appear exactly once, in order")


async def main(row_count: int, kill_count: int = 0) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_inputs(directory, row_count)
        benchmark = BatchBenchmark(directory)
        application = web.Application()
        application.router.add_post("/v1/chat/completions", benchmark.handle_completion)
        runner = web.AppRunner(application)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        port = runner.addresses[0][1]
        for kill_number in range(1, kill_count + 1):
            await benchmark.time_command("killed", port, kill_at_request=row_count * kill_number // (kill_count + 1))
        await benchmark.time_command("finished", port)
        verify_results(directory, row_count)
        await benchmark.time_command("repeated", port)
        await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
