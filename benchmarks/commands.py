"""Measures the CPU time and memory of each command as a whole process, on a small and a very large input. Linux only.

python benchmarks/commands.py [JOB...]
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import chdir, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import engine

SCRIPT_DIRECTORY = Path(__file__).parent.resolve()
STDIN_PATH = Path("stdin.txt")
STDOUT_PATH = Path("stdout.txt")


class WordStreamHandler(BaseHTTPRequestHandler):
    """Streams N words for the model `words-N`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        word_count = int(body["model"].removeprefix("words-"))
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in [json.dumps({"choices": [{"delta": {"content": "word "}}]})] * word_count + ["[DONE]"]:
            self.wfile.write(b"%x\r\ndata: %b\n\n\r\n" % (len(event) + 8, event.encode()))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


def write_machine(step, **fields):
    Path("job.yaml").write_text(json.dumps({"machine": "job", "steps": [step], **fields}))
    return "job.yaml"


# Each job prepares the working directory, and yields a title, the arguments and the expected output of each command.


def prepare_machines(machine_count):
    for index in range(machine_count):
        shutil.copy(SCRIPT_DIRECTORY.parent / "machines/file_explorer.yaml", f"explorer{index}.yaml")
    yield "`check`: machines", ["check", "."], f"explorer{machine_count - 1}.yaml"
    yield "`test`: machines", ["test", "."], f"explorer{machine_count - 1}.yaml"


def prepare_loop(iterations):
    arguments = ["run", SCRIPT_DIRECTORY / "speed/loop.yaml", "-i", f"iterations={iterations}", "--run-id", "loop"]
    last_total = str(1_000_000_000 + iterations)
    yield "`run`: iterations of a loop whose history grows", arguments, last_total
    yield "`show` of that run", ["show", "loop", "--full"], last_total
    yield "`replay` of that run", ["replay", "loop"], last_total


def prepare_chunks(chunk_count):
    arguments = ["run", write_machine({"ask": "Talk."}), "--model", f"openai:words-{chunk_count}"]
    yield "`run`: chunks of one reply", arguments, "word " * chunk_count


def prepare_branches(branch_count):
    step = {"for_each": f"range({branch_count})", "concurrency": 100, "do": {"ask": "{{ item }}"}}
    arguments = ["run", write_machine(step, budget={"model_calls": branch_count}), "--model", "openai:words-3"]
    yield "`run`: model calls, 100 at a time", arguments, "word word"


def prepare_files(file_count):
    for index in range(file_count):
        directory = Path(f"tree/{index // 100}")
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{index}.txt").write_text("Nothing to see on this line.\n" * 40 + f"number {index}.\n")
    for tool, pattern in (("glob", f"**/{file_count - 1}.txt"), ("grep", rf"number {file_count - 1}\.")):
        path = write_machine({"call": f"std/{tool}", "with": {"pattern": pattern}})
        yield f"`std/{tool}`: files", ["run", path, "--workspace", "tree"], f"/{file_count - 1}.txt"


def prepare_store(run_count):
    async def populate_store(machine):
        for index in range(run_count):
            await machine.arun(run_id=f"run{index}")

    asyncio.run(populate_store(engine.load(write_machine({"compute": {"text": "Hello"}}))))
    yield "`runs`: runs in the store", ["runs"], f"run{run_count - 1} "
    yield "`show`: runs in the store", ["show", "run0"], "Hello"
    yield "`delete`: runs in the store", ["delete", "run0"], "deleted 1 run"


def prepare_chat(turn_count):
    STDIN_PATH.write_text("Hello, this is a line of a usual length.\n" * turn_count)
    path = write_machine({"ask": "{{ input.line }}", "conversation": "main"}, inputs={"line": "string"})
    yield "`chat`: turns", ["chat", path, "--model", "openai:words-20"], ("word " * 20 + "\n") * turn_count


# Each job's function, and its small and large size.
JOBS = {
    "machines": (prepare_machines, (5, 500)),
    "loop": (prepare_loop, (10, 10_000)),
    "chunks": (prepare_chunks, (20, 20_000)),
    "branches": (prepare_branches, (10, 10_000)),
    "files": (prepare_files, (100, 100_000)),
    "store": (prepare_store, (100, 100_000)),
    "chat": (prepare_chat, (10, 1_000)),
}

# A process inherits its parent's peak memory, so each command runs under this small parent process.
MEASURE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{usage.ru_utime + usage.ru_stime:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB")
"""


def measure_command(arguments, expected_output):
    """Return the command's CPU time and peak memory as text. Its stderr is a terminal, as in interactive use."""
    master_fd, slave_fd = os.openpty()
    STDIN_PATH.touch()
    with STDIN_PATH.open() as stdin, STDOUT_PATH.open("w") as stdout:
        command = [sys.executable, "-c", MEASURE_SCRIPT, sys.executable, "-m", "engine", *arguments]
        process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=slave_fd)
    os.close(slave_fd)
    with os.fdopen(master_fd, "rb", buffering=0) as terminal, suppress(OSError):
        while terminal.read(65_536):
            pass
    assert process.wait() == 0, arguments
    output = STDOUT_PATH.read_text()
    assert expected_output in output, arguments
    return output.splitlines()[-1]


def main(selected_names):
    print("| Command | Small | CPU, memory | Large | CPU, memory |\n|---|--:|--:|--:|--:|")
    for name, (prepare_job, sizes) in JOBS.items():
        if selected_names and name not in selected_names:
            continue
        rows = {}
        for size in sizes:
            with TemporaryDirectory() as directory, chdir(directory):
                for title, arguments, expected_output in prepare_job(size):
                    rows.setdefault(title, [title]).extend([f"{size:,}", measure_command(arguments, expected_output)])
        print(*(f"| {' | '.join(row)} |" for row in rows.values()), sep="\n", flush=True)


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 1024
    with ThreadingHTTPServer(("127.0.0.1", 0), WordStreamHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}/v1"
        os.environ.update(OPENAI_BASE_URL=base_url, OPENAI_API_KEY="none", ENGINE_HOME=".engine", TERM="xterm")
        main(sys.argv[1:])
