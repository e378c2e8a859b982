"""Times one `true` command through the Python API, with and without the sandbox, on workspaces of two sizes."""

import json
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import engine

FILE_COUNTS = (20, 50_000)
FILES_PER_DIRECTORY = 10
COMMAND_COUNT = 10
PERMISSIONS = (
    {"shell": "allow"},
    {"shell": "sandbox", "write": "deny"},
    {"shell": "sandbox", "write": ["package0/**"]},
    {"shell": "sandbox"},
)


def create_workspace(workspace: Path, file_count: int) -> None:
    """Create `file_count` empty files, two directory levels deep, and a `.env`."""
    for index in range(file_count // FILES_PER_DIRECTORY):
        directory = workspace / f"package{index // 100}" / f"module{index}"
        directory.mkdir(parents=True)
        for number in range(FILES_PER_DIRECTORY):
            (directory / f"file{number}.py").touch()
    (workspace / ".env").touch()


def measure_command(workspace: Path, permissions: object) -> str:
    """Return the mean wall-clock and CPU time of a command, after a warm-up run."""
    step = {"for_each": f"range({COMMAND_COUNT})", "do": {"call": "std/shell", "with": {"command": ["true"]}}}
    machine_file = workspace.parent / "machine.yaml"
    machine_file.write_text(json.dumps({"machine": "commands", "permissions": permissions, "steps": [step]}))
    machine = engine.load(machine_file)
    machine.run({}, workspace=workspace)
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    result = machine.run({}, workspace=workspace)
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[:4]) - cpu_start
    assert result.status == "done", result
    return f"{seconds * 1000 / COMMAND_COUNT:.0f} ms, {cpu_seconds * 1000 / COMMAND_COUNT:.0f} ms of CPU"


if __name__ == "__main__":
    for file_count in FILE_COUNTS:
        with TemporaryDirectory() as directory:
            os.environ["ENGINE_HOME"] = str(Path(directory, "store"))
            workspace = Path(directory, "workspace")
            create_workspace(workspace, file_count)
            for permissions in PERMISSIONS:
                print(f"{file_count:,} files, {permissions}: {measure_command(workspace, permissions)}")
