"""`engine batch --temporal`."""

import json
from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer

pytestmark = pytest.mark.cluster


def run_batch(cluster, file, rows, *arguments):
    write_test_file("n\n" + "".join(f"{n}\n" for n in rows), "data.csv")
    result = run_cli("batch", file, "data.csv", "--out", "out.jsonl", *arguments, "--temporal", cluster.address)
    output_path = Path("out.jsonl")
    return result, [json.loads(line) for line in output_path.read_text().splitlines()] if output_path.exists() else None


def test_repeated_batch_retries_failed_rows_and_collects_resumed_rows(cluster):
    file = write_test_file("""
        inputs: {n: integer}
        permissions: {write: allow}
        steps:
          - {call: std/write_file, with: {path: calls, content: "{{ input.n }},", append: true}}
          - {if: input.n == 2, call: std/read_file, with: {path: needed}}
          - {if: input.n == 3, ask_person: "Go?"}
          - compute: {twice: "{{ 2 * input.n }}"}
    """)
    cluster.start_worker()
    cluster.start_worker()
    result, rows = run_batch(cluster, file, [1, 2, 3, 1])
    assert (result.code, [row["status"] for row in rows]) == (1, ["done", "failed", "paused", "done"])
    assert f"engine resume {rows[2]['run_id']} --temporal {cluster.address} --answer" in result.err
    assert run_cli("resume", rows[2]["run_id"], "--answer", "go", "--temporal", cluster.address).code == 0
    write_test_file("here", "needed")
    result, rows = run_batch(cluster, file, [1, 2, 3, 1])
    assert (result.code, [row["output"]["twice"] for row in rows]) == (0, [2, 4, 6, 2])
    assert sorted(Path("calls").read_text().split(",")) == ["", "1", "1", "2", "3"]


def test_exhausted_budget_starts_no_new_rows_and_keeps_finished_rows(cluster):
    with ModelServer("Yes.") as model_server:
        model = f"model: {{name: 'openai:m', base_url: '{model_server.url}'}}"
        cluster.start_worker(
            file := write_test_file(model + "\ninputs: {n: integer}\nsteps: [{ask: 'Is {{ input.n }} small?'}]")
        )
        for max_calls, done_count in [(3, 3), (1, 3), (9, 5)]:
            _, rows = run_batch(cluster, file, range(5), "--concurrency", 1, "--budget", f"model_calls={max_calls}")
            assert [row["status"] for row in rows] == ["done"] * done_count + ["failed"] * (5 - done_count)
            assert len(model_server.requests) == done_count


def test_concurrent_rows_share_the_budget(cluster):
    with ModelServer("Yes.") as model_server:
        model = f"model: {{name: 'openai:m', base_url: '{model_server.url}'}}"
        steps = "steps: [{for_each: range(input.n), do: {ask: 'Is {{ item }} small?'}}]"
        cluster.start_worker(file := write_test_file(f"{model}\ninputs: {{n: integer}}\n{steps}"))
        _, rows = run_batch(cluster, file, [0, 1, 5], "--concurrency", 3, "--budget", "model_calls=6")
        assert [row["status"] for row in rows] == ["done"] * 3  # the last row needs more than its first share
        run_batch(cluster, file, [6, 7, 8, 9], "--concurrency", 4, "--budget", "model_calls=6")
        assert len(model_server.requests) == 12


def test_error_common_to_all_rows_stops_the_batch(cluster):
    file = write_test_file("inputs: {n: integer}\nsecrets: [NOT_SET_ANYWHERE]\nsteps: [{compute: 1}]")
    result, rows = run_batch(cluster, file, range(20), "-q")
    assert (result.code, result.err.count("no worker is polling"), rows) == (2, 1, None)
    cluster.start_worker()
    result, rows = run_batch(cluster, file, range(20), "-q")
    assert (result.code, result.err.count("NOT_SET_ANYWHERE"), rows) == (2, 1, None)
