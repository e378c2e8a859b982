"""The poller against its sample API."""

import json
import subprocess
import sys

import pytest

from support.commands import run_cli

EXPECTED_OUTPUT = {"items": [{"order": number} for number in range(1, 6)], "pages": 3}


@pytest.fixture
def export_api():
    command = [sys.executable, "machines/poller/export_api.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        server.url = server.stdout.readline().strip()
        yield server
        server.terminate()


def stop_and_get_request_paths(export_api):
    export_api.terminate()
    return [line.split()[-4] for line in export_api.stderr]


def test_poller_waits_then_collects_every_page(export_api):
    assert (
        run_cli("run", "machines/poller/poller.yaml", "-i", f"url={export_api.url}", "-i", "wait=0.01").json
        == EXPECTED_OUTPUT
    )
    assert stop_and_get_request_paths(export_api) == ["/export"] * 3 + ["/export?cursor=2", "/export?cursor=4"]


def test_resume_between_pages_repeats_no_request(export_api):
    run_arguments = [
        "run",
        "machines/poller/poller.yaml",
        "-i",
        f"url={export_api.url}",
        "-i",
        "wait=0",
        "--run-id",
        "export",
    ]
    assert run_cli(*run_arguments, "--budget", "steps=14").code == 1
    assert run_cli("resume", "export", "--budget", "steps=100").json == EXPECTED_OUTPUT
    assert len(stop_and_get_request_paths(export_api)) == 5


def test_run_killed_during_sleep_can_be_resumed(export_api):
    run_arguments = [
        "run",
        "machines/poller/poller.yaml",
        "-i",
        f"url={export_api.url}",
        "-i",
        "wait=0.5",
        "--run-id",
        "export",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "engine", *run_arguments, "--events"], stderr=subprocess.PIPE
    ) as process:
        next(event for event in map(json.loads, process.stderr) if event.get("step") == "pause")
        process.kill()
    assert run_cli("resume", "export").json == EXPECTED_OUTPUT
