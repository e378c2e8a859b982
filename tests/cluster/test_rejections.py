"""A run that cannot start is rejected with one message, before any step is executed."""

import pytest

from support.cluster import find_free_port
from support.commands import run_cli
from support.machines import write_test_file

TRIVIAL_MACHINE = "steps: [{compute: 1}]"


def get_rejection_message(result):
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1), result.err
    return result.err


@pytest.mark.parametrize("command", ["run", "resume", "worker", "show", "replay"])
def test_unreachable_server_is_reported(command):
    address = f"127.0.0.1:{find_free_port()}"
    assert f"cannot reach a Temporal server at {address}" in get_rejection_message(
        run_cli(command, write_test_file(TRIVIAL_MACHINE), "--temporal", address)
    )


@pytest.mark.parametrize("address", ["", "7233", "my server"])
def test_invalid_address_is_rejected(address):
    assert "expected HOST:PORT" in get_rejection_message(
        run_cli("run", write_test_file(TRIVIAL_MACHINE), "--temporal", address)
    )


@pytest.mark.cluster
def test_missing_worker_run_or_namespace_is_rejected(cluster, monkeypatch):
    assert "engine worker PATH" in get_rejection_message(cluster.run_machine(file := write_test_file(TRIVIAL_MACHINE)))
    assert "there is no run" in get_rejection_message(cluster.resume_run())
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "elsewhere")
    assert "elsewhere" in get_rejection_message(cluster.run_machine(file))


@pytest.mark.cluster
def test_run_id_is_reusable_after_the_worker_rejects_the_run(cluster):
    write_test_file(TRIVIAL_MACHINE, "served/plain.yaml")
    write_test_file("secrets: [NOT_SET_ANYWHERE]\n" + TRIVIAL_MACHINE, "served/secret.yaml")
    write_test_file("secrets: [TOKEN]\nsteps: [{compute: open-sesame}]", "served/pasted.yaml")
    write_test_file("model: openai:gpt-5\nsteps: [{ask: Hi}]", "served/keyless.yaml")
    cluster.start_worker("served", TOKEN="open-sesame")
    assert "was not started with" in get_rejection_message(
        cluster.run_machine(write_test_file(TRIVIAL_MACHINE, "other.yaml"), "-q")
    )
    assert "was not started with" in get_rejection_message(cluster.run_machine("served/../other.yaml", "-q"))
    assert "on the worker: secret not set: NOT_SET_ANYWHERE" in get_rejection_message(
        cluster.run_machine("served/secret.yaml", "-q")
    )
    assert "contain the value of" in get_rejection_message(cluster.run_machine("served/pasted.yaml", "-q"))
    assert b"open-sesame" not in cluster.fetch_history_bytes()
    assert "OPENAI_API_KEY" in get_rejection_message(cluster.run_machine("served/keyless.yaml", "-q"))
    assert "invalid budget" in get_rejection_message(
        cluster.run_machine("served/plain.yaml", "-q", "--budget", "coins=1")
    )
    assert "never started" in get_rejection_message(cluster.resume_run("-q"))
    assert cluster.run_machine("served/plain.yaml").json == 1


@pytest.mark.cluster
def test_resume_times_out_after_the_last_worker_dies(cluster, monkeypatch):
    file = write_test_file("steps: [{ask_person: 'Go?'}]")
    worker = cluster.start_worker()
    assert cluster.run_machine(file).code == 3
    cluster.kill_worker(worker.pid)
    with monkeypatch.context() as patch:
        patch.setattr("engine.cluster.poller.QUERY_TIMEOUT_SECONDS", 2)
        without_worker = cluster.resume_run("--answer", "go")
    assert (without_worker.code, without_worker.err.count("\n")) == (1, 1)
    assert "no worker responded" in without_worker.err
    cluster.start_worker()
    assert cluster.resume_run("--answer", "go").json == {"text": "go"}
