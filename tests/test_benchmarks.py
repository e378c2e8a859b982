"""The engine's speed benchmarks run and verify their results. No timing is asserted."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

BENCHMARKS_DIRECTORY = Path(__file__).parent.parent / "benchmarks"
COMPARE_SCRIPT = BENCHMARKS_DIRECTORY / "speed/compare.py"


def test_every_workload_runs_on_engine():
    command = [sys.executable, COMPARE_SCRIPT, "--no-peers", "--repeat", "1", "--shrink", "50", "--chart", "chart.svg"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert len([row for row in process.stdout.splitlines()[2:] if row.startswith("|")]) == 10
    assert len(ElementTree.parse("chart.svg").findall("{*}rect")) == 6


def test_profile_attributes_time_to_engine_and_sdk():
    command = [sys.executable, COMPARE_SCRIPT, "--profile", "--workload", "process", "--repeat", "1"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    assert [all(cell.strip() != "0%" for cell in row.split("|")[2:4]) for row in rows] == [True, True]


def test_language_server_benchmark_reports_every_shape():
    command = [sys.executable, BENCHMARKS_DIRECTORY / "language_server.py", "2"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.count(" ms |\n") == 4


def test_command_benchmark_reports_both_sizes():
    command = [sys.executable, BENCHMARKS_DIRECTORY / "commands.py", "chunks"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.count("MiB") == 2


def test_waiting_runs_benchmark_wakes_and_signals_runs():
    command = [sys.executable, BENCHMARKS_DIRECTORY / "waiting_runs.py", "10"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "wake latency" in output
    assert "a signal" in output
