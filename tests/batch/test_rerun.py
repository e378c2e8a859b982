"""Repeating a batch command."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support.batches import COMMAND, ECHO, get_prompt, pop_prompts, read_answers, read_results, run_batch, write_rows
from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import STALL, make_error_response, make_stream


def spawn_batch(*options):
    return subprocess.Popen([sys.executable, "-m", "engine", *COMMAND, *options], stderr=subprocess.PIPE, text=True)


def test_finished_rows_are_skipped_and_duplicate_rows_get_separate_runs(start_model_server):
    server = start_model_server()
    write_rows("a", "b", "a")
    assert (run_batch().code, read_answers(), pop_prompts(server)) == (0, ["a", "b", "a"], ["a", "a", "b"])
    first = read_results()
    assert [(line["row"], *line) for line in first] == [(row, "row", "run_id", "status", "output") for row in (1, 2, 3)]
    assert len({line["run_id"] for line in first}) == 3
    assert (run_batch("--concurrency", 1).code, read_results(), pop_prompts(server)) == (0, first, [])


def test_failed_row_resumes_from_the_failed_step(start_model_server):
    failing_prompts = {"b!"}
    server = start_model_server(
        lambda request: (
            make_error_response(403, "no") if get_prompt(request) in failing_prompts else get_prompt(request)
        )
    )
    write_test_file(ECHO + '  - ask: "{{ steps.say.text }}!"\n')
    write_rows("a", "b")
    result = run_batch()
    assert (result.code, read_answers(), read_results()[1]["error"]["kind"]) == (1, ["a!", "failed"], "model")
    assert "1 row failed, starting with row 2: model error" in result.err
    failing_prompts.clear()
    pop_prompts(server)
    assert (run_batch().code, read_answers(), pop_prompts(server)) == (0, ["a!", "b!"], ["b!"])


def test_only_new_rows_run_after_the_data_is_edited(start_model_server):
    server = start_model_server()
    write_rows("a", "b", "c")
    run_batch()
    pop_prompts(server)
    write_test_file("id,TEXT\n1,new\n2,c\n3,a\n4,a\n", "rows.csv")
    assert (run_batch().code, read_answers(), pop_prompts(server)) == (0, ["new", "c", "a", "a"], ["a", "new"])


def test_changed_shared_input_reruns_only_affected_rows(start_model_server):
    server = start_model_server()
    write_test_file("text,mark\na,\nb,?\n", "rows.csv")
    run_batch()
    pop_prompts(server)
    assert (run_batch("-i", "mark=!").code, read_answers(), pop_prompts(server)) == (0, ["a!", "b?"], ["a!"])


def test_edited_machine_or_changed_model_reruns_all_rows_with_a_notice(start_model_server):
    server = start_model_server()
    write_rows("a")
    assert "since this batch last ran" not in run_batch().err + run_batch("--model", "openai:test").err
    assert "the model, workspace" in run_batch("--model", "openai:other").err
    assert [request.body["model"] for request in server.requests] == ["test", "other"]
    write_test_file(ECHO.replace('ask: "', 'ask: "Dear '))
    assert ("the machine has been edited" in run_batch("--quiet").err, read_answers()) == (True, ["Dear a"])
    write_test_file(ECHO)
    pop_prompts(server)
    assert (run_batch().code, read_answers(), pop_prompts(server)) == (0, ["a"], [])


def test_different_data_file_is_a_different_batch_unless_run_id_is_set(start_model_server):
    server = start_model_server()
    for options, calls in (((), ["a", "a"]), (("--run-id", "may"), ["a"])):
        for name in ("monday.csv", "tuesday.csv"):
            assert (
                run_cli("batch", "case.yaml", write_test_file("text\na\n", name), "--out", "out.jsonl", *options).code
                == 0
            )
        assert pop_prompts(server) == calls


def test_paused_row_does_not_block_others_and_is_collected_after_a_reply():
    write_test_file("""
        inputs: {text: string}
        steps:
          - {if: input.text != 'b', return: {text: plain}}
          - ask_person: Which?
    """)
    write_rows("a", "b", "c")
    result = run_batch()
    assert (result.code, read_answers()) == (3, ["plain", "paused", "plain"])
    run_id, (request,) = read_results()[1]["run_id"], read_results()[1]["requests"]
    assert f"engine resume {run_id} --answer TEXT --request {request['id']}" in result.err
    assert run_batch().code == 3
    assert run_cli("resume", run_id, "--answer", "mine").code == 0
    assert (run_batch().code, read_answers()) == (0, ["plain", "mine", "plain"])


def test_allow_option_resumes_all_rows_awaiting_that_approval():
    write_test_file(
        "inputs: {text: string}\nsteps: [{call: std/write_file, with: {path: '{{ input.text }}.txt', content: x}}]"
    )
    write_rows("a", "b")
    assert (run_batch().code, Path("a.txt").exists()) == (3, False)
    assert (run_batch("--allow", "write").code, Path("b.txt").read_text()) == (0, "x")


def test_batch_killed_twice_writes_every_row_once_in_order(start_model_server):
    def respond(request):
        if get_prompt(request) in ("100", "200") and get_prompt(request) not in killed_at:
            killed_at.append(get_prompt(request))
            process.kill()
        return get_prompt(request)

    server = start_model_server(respond)
    killed_at = []
    texts = [str(number) for number in range(300)]
    write_rows(*texts)
    for code in (-signal.SIGKILL, -signal.SIGKILL, 0):
        assert not Path("out.jsonl").exists()
        with spawn_batch("--concurrency", "4") as process:
            assert process.wait(120) == code
    assert read_answers() == texts
    assert len(server.requests) <= len(texts) + 2 * 4  # only calls in flight are repeated


def test_row_killed_during_a_non_idempotent_call_pauses_in_doubt():
    tool = """
        import os

        def send(text: str) -> dict:
            with open("sent", "a") as file:
                file.write(text)
            if text == "b":
                os.kill(os.getpid(), 9)
            return {"text": text}
    """
    write_test_file(tool, "mail.py")
    write_test_file("inputs: {text: string}\nsteps: [{call: './mail.py:send', with: {text: '{{ input.text }}'}}]")
    write_rows("a", "b", "c")
    for code in (-signal.SIGKILL, 3):
        with spawn_batch("--concurrency", "1") as process:
            assert process.wait(120) == code
    assert (read_answers(), Path("sent").read_text()) == (["a", "paused", "c"], "abc")
    assert read_results()[1]["requests"][0]["kind"] == "doubt"


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_running_batch_rejects_a_second_process_and_keeps_previous_results_on_interrupt(start_model_server):
    stalled = threading.Event()
    server = start_model_server(get_prompt, lambda _: stalled.set() or make_stream(STALL), get_prompt)
    write_rows("a", "b")
    write_test_file("earlier", "out.jsonl")
    with spawn_batch("--concurrency", "1") as process:
        assert stalled.wait(120)
        second = run_batch()
        process.send_signal(signal.SIGINT)
        assert "1 of 2 rows done" in process.communicate(timeout=120)[1]
    assert (second.code, "already running" in second.err, process.returncode) == (2, True, 130)
    assert Path("out.jsonl").read_text() == "earlier"
    assert (run_batch().code, read_answers(), pop_prompts(server)) == (0, ["a", "b"], ["a", "b", "b"])


def test_batch_identity_survives_moving_its_directory(start_model_server, tmp_path, tmp_path_factory, monkeypatch):
    server = start_model_server()
    write_rows("a", "b")
    run_batch()
    pop_prompts(server)
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "here"))
    assert (run_batch().code, read_answers(), pop_prompts(server)) == (0, ["a", "b"], [])
