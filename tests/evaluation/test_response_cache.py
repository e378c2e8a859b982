"""The response cache in `run`, `batch` and Python."""

from itertools import count
from pathlib import Path

import pytest

import engine
from support.batches import ECHO, get_prompt, pop_prompts, read_answers, run_batch, write_rows
from support.commands import run_cli
from support.machines import load_test_machine, write_test_file
from support.model_server import DONE, make_error_response, make_stream


def make_counter():
    numbers = count()
    return lambda _: str(next(numbers))


def test_batch_pays_only_for_changed_requests(start_model_server):
    server = start_model_server(get_prompt)
    write_rows("a", "b", "a")
    for suffix, expected in (("", ["a", "b"]), ("# comment\n", []), ("  - ask: '{{ input.text }}!'\n", ["a!", "b!"])):
        write_test_file(ECHO + suffix)
        assert run_batch("--cache").code == 0
        assert pop_prompts(server) == expected
    assert read_answers() == ["a!", "b!", "a!"]


def test_cache_is_opt_in_and_keyed_by_endpoint(start_model_server):
    write_test_file(ECHO)
    start_model_server(make_counter())
    outputs = [run_cli("run", "case.yaml", "a", *options).json["text"] for options in (["--cache"], ["--cache"], [])]
    assert outputs == ["0", "0", "1"]
    start_model_server("other")
    assert run_cli("run", "case.yaml", "a", "--cache").json["text"] == "other"


def test_identical_requests_in_one_run_are_separate_samples_across_a_resume(start_model_server):
    server = start_model_server(make_counter())
    machine = load_test_machine("""
        steps:
          - {id: first, ask: Vote.}
          - {ask_person: "Continue?"}
          - {id: second, ask: Vote.}
          - compute: "{{ [steps.first.text, steps.second.text] }}"
    """)
    for _ in range(2):
        paused = machine.run(cache=True)
        assert engine.resume(paused.run_id, paused.requests[0].answer("yes")).output == ["0", "1"]
    assert len(server.requests) == 2


def test_hit_counts_against_the_machines_own_budget(start_model_server):
    server = start_model_server("Yes.")
    machine = load_test_machine("budget: {tokens: 15}\nsteps: [{ask: One.}, {ask: Two.}]")
    for _ in range(2):
        with pytest.raises(engine.EngineError, match="tokens=15"):
            machine.run(cache=True)
    assert len(server.requests) == 1


def test_errors_prompts_and_secrets_are_not_stored(start_model_server, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-value-4711")
    server = start_model_server(make_error_response(400, "rejected"), "It is s3cr3t-value-4711.", "No idea.")
    machine = load_test_machine("secrets: [TOKEN]\nsteps: [{ask: What is the password}]")
    with pytest.raises(engine.EngineError, match="rejected"):
        machine.run(cache=True)
    assert [machine.run(cache=True).output["text"] for _ in range(3)] == ["It is [secret TOKEN].", *["No idea."] * 2]
    content = b"".join(path.read_bytes() for path in Path(".engine").glob("cache.db*"))
    assert (len(server.requests), b"No idea" in content) == (3, True)
    assert b"s3cr3t" not in content
    assert b"password" not in content


def test_size_limit_evicts_the_oldest_responses(start_model_server, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_MIB", "1")
    chunk = {"choices": [{"index": 0, "delta": {"content": "x" * 300_000}, "finish_reason": "stop"}]}
    server = start_model_server(make_stream(chunk, DONE))
    machine = load_test_machine(ECHO)
    for text in "abcde" + "ea":
        machine.run({"text": text}, cache=True)
    assert pop_prompts(server) == list("aabcde")
