"""Worker subprocesses, and the commands that execute runs on them."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import uuid
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from engine.cluster.connection import connect_client
from support.commands import CommandResult, run_cli
from support.polling import wait_until

SLOW_TASK_WARNING = "TMPRL1104"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class ClusterHarness(ExitStack):
    """Manages the workers and commands of one run, `run_id`. On exit it kills them and checks the workers' logs."""

    def __init__(self, address, prelude=""):
        """`prelude` is Python code that runs in each worker first."""
        super().__init__()
        self._prelude = prelude
        self.address = address
        self.run_id = uuid.uuid4().hex[:12]
        self.workers = {}  # by process id
        self.background_process = None
        self._executor = self.enter_context(ThreadPoolExecutor())
        self._log_paths = []

    def __exit__(self, *exception_info):
        super().__exit__(*exception_info)
        logs = "".join(path.read_text() for path in self._log_paths)
        print(logs)
        assert "Traceback" not in logs and "TMPRL" not in logs.replace(SLOW_TASK_WARNING, "")

    def start_worker(self, *paths, prelude="", **environment):
        """Start a worker and return its process. `prelude` is Python code that runs in that process first."""
        log_path = Path(f"worker{len(self._log_paths)}.log").resolve()
        self._log_paths.append(log_path)
        script = f"{self._prelude}\n{prelude}\nimport sys, engine.cli\nsys.exit(engine.cli.main())"
        command = [sys.executable, "-c", script, "worker", *map(str, paths or ["."]), "--temporal", self.address]
        with log_path.open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        self.enter_context(process)
        self.callback(process.kill)
        self.workers[process.pid] = process
        wait_until(lambda: "working for" in log_path.read_text() or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()
        return process

    def kill_worker(self, pid):
        process = self.workers[int(pid)]
        process.kill()
        process.wait()

    def run_machine(self, file, *arguments):
        return run_cli("run", file, *arguments, "--run-id", self.run_id, "--temporal", self.address)

    def resume_run(self, *arguments):
        return self.run_command("resume", *arguments)

    def run_command(self, name, *arguments):
        """Execute the command `name` for the run."""
        return run_cli(name, self.run_id, *arguments, "--temporal", self.address)

    def run_in_background(self, file, *arguments):
        """Start `engine run` as `background_process`, and return a future of its `CommandResult`."""
        command = [sys.executable, "-m", "engine", "run", file, *arguments]
        command += ["--run-id", self.run_id, "--temporal", self.address]
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.background_process = process
        self.callback(process.kill)

        def wait_for_exit():
            stdout, stderr = process.communicate(timeout=600)
            return CommandResult(process.returncode, stdout, stderr)

        return self._executor.submit(wait_for_exit)

    def call_with_handle(self, function):
        """Return the result of awaiting `function(handle)` with the run's workflow handle."""

        async def call_function():
            client = await connect_client(self.address)
            return await function(client.get_workflow_handle(self.run_id))

        return asyncio.run(call_function())

    def fetch_events(self):
        """Return the history events of the run's latest execution, and of those that continued as it."""

        async def fetch_chain(handle):
            events = []
            while True:
                events[:0] = (await handle.fetch_history()).events
                if not (
                    execution_id := events[0].workflow_execution_started_event_attributes.continued_execution_run_id
                ):
                    return events
                handle = handle._client.get_workflow_handle(self.run_id, run_id=execution_id)

        return self.call_with_handle(fetch_chain)

    def list_event_types(self):
        return [event.WhichOneof("attributes").removesuffix("_event_attributes") for event in self.fetch_events()]

    def fetch_history_bytes(self):
        """Return the serialized events, followed by the decoded ledger records that they hold."""
        history = b"".join(event.SerializeToString() for event in self.fetch_events())
        return history + b"".join(map(b64decode, re.findall(rb'"(?:data|pins)":"([A-Za-z0-9+/=]{4,})"[,}]', history)))
