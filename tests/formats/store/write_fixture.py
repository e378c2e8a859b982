"""The script that wrote `home/` and the golden files. See README.md before running it."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from formats.store.harness import FIXTURE_DIRECTORY, SECRET, mask_volatile_fields, open_project, record_events


def build_run_arguments(run_id, ending):
    return ["run", "effects.yaml", "--run-id", run_id, "-i", f"ending={ending}", "-i", f"credential=key {SECRET}"]


def kill_during_command(project, run_id):
    project.set_script(f"touch {run_id}.started; sleep 5")
    with project.start_command(*build_run_arguments(run_id, "command")) as process:
        while not (project.directory / f"{run_id}.started").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.kill()


def write_runs(project):
    project.run_command(*build_run_arguments("done", "done"), "--session", "talk", "--budget", "time=1h")
    for run_id in ("question", "answered", "declined", "cancelled"):
        project.run_command(*build_run_arguments(run_id, "question"), exit_code=3)
    project.run_command("resume", "answered", "--answer", "blue")
    project.run_command("resume", "declined", "--deny", exit_code=1)
    with project.serve_machine("effects.yaml") as send_request:
        send_request("POST", "/runs/cancelled/cancel")
    project.run_command(*build_run_arguments("approval", "approval"), "--allow", "http", exit_code=3)

    project.set_script("exit 1")
    for run_id in ("failed", "retried"):
        project.run_command(*build_run_arguments(run_id, "command"), exit_code=1)
    project.set_script("true")
    project.run_command("resume", "retried")

    # Renaming the step changes its address, so the command that has already run becomes an in-doubt call.
    project.run_command(*build_run_arguments("edited", "command"))
    source = (project.directory / "effects.yaml").read_text()
    (project.directory / "edited.yaml").write_text(source.replace("id: command", "id: renamed"))
    project.run_command("resume", "edited", "--edited", "edited.yaml", exit_code=3)

    for run_id in ("interrupted", "doubt"):
        kill_during_command(project, run_id)
    project.run_command("resume", "doubt", exit_code=3)
    project.run_command("batch", "row.yaml", "rows.csv", "--out", "results.jsonl", exit_code=3)


def write_golden_file(name, values):
    """Write one JSON value per line."""
    (FIXTURE_DIRECTORY / name).write_text("".join(json.dumps(value) + "\n" for value in values))


def main():
    with open_project(Path("/tmp/engine-fixture")) as project:
        write_runs(project)
        write_golden_file("runs.jsonl", project.read_json("runs", "--format", "json"))
        shown = project.read_json("show", "retried", "--format", "json")
        records = shown.pop("records")
        write_golden_file("show.jsonl", mask_volatile_fields([shown, *records]))
        (FIXTURE_DIRECTORY / "home").mkdir()
        for name in ("runs.db", "memory.db"):
            with closing(sqlite3.connect(project.directory / "home" / name)) as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            shutil.copyfile(project.directory / "home" / name, FIXTURE_DIRECTORY / "home" / name)
        write_golden_file("events.jsonl", record_events(project))
    shutil.rmtree(project.directory)


if __name__ == "__main__":
    main()
