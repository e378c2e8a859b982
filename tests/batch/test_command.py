import csv
import json
import os
import threading
from pathlib import Path

import pytest

from engine.batch import writer
from support.batches import COMMAND, ECHO, get_prompt, pop_prompts, read_answers, read_results, run_batch, write_rows
from support.commands import run_cli
from support.machines import run_cli_subprocess, write_test_file
from support.terminal import PseudoTerminal

COPY = "inputs: {text: any}\nsteps: [{return: '{{ input.text }}'}]"


def write_outputs_as_table(*outputs):
    write_test_file(COPY)
    write_test_file("".join(json.dumps({"text": output}) + "\n" for output in outputs), "rows.jsonl")
    run_cli("batch", "case.yaml", "rows.jsonl", "--out", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        return [cells[2:] for cells in csv.reader(file)]


def test_invalid_row_fails_alone_with_its_line_number():
    write_test_file("inputs: {text: string, n: integer}\nsteps: [{compute: {text: '{{ input.text * input.n }}'}}]")
    write_test_file("Title\ntext,n,id\n\na,2,1\nb,many,2\n,1,3\nd,1,4\n", "rows.csv")
    result = run_batch()
    assert (result.code, result.out, read_answers()) == (1, "", ["aa", "failed", "failed", "d"])
    assert (read_results()[1]["run_id"], read_results()[1]["error"]["kind"]) == (None, "input")
    assert read_results()[1]["error"]["message"].startswith("rows.csv:5: bad input for `case`: `n` must be integer")
    assert "ignoring `id`" in result.err


def test_row_exceeding_the_nesting_limit_fails_alone():
    write_test_file(COPY)
    write_test_file("".join(f'{{"text": {"[" * depth}{"]" * depth}}}\n' for depth in (101, 99)), "rows.csv")
    assert (run_batch().code, [line["status"] for line in read_results()]) == (1, ["failed", "done"])


def test_slow_row_does_not_block_others_and_keeps_its_position(start_model_server):
    last_row_received = threading.Event()

    def respond(request):
        if get_prompt(request) == "39":
            last_row_received.set()
        return get_prompt(request) if get_prompt(request) != "0" or last_row_received.wait(60) else "blocked"

    start_model_server(respond)
    write_rows(*range(40))
    assert (run_batch("--concurrency", 2).code, read_answers()) == (0, [str(number) for number in range(40)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--out", "rows.csv"), "would overwrite rows.csv"),
        (("--out", "link.csv"), "would overwrite rows.csv"),
        (("--out", "case.yaml"), "would overwrite"),
        (("--out", ".engine/runs.db"), "the run store"),
        (("--out", "."), "is a directory"),
        (("--out", "rows.csv/out.jsonl"), "cannot write"),
        (("--concurrency", "0"), "--concurrency must be"),
        (("--encoding", "klingon"), "unknown encoding"),
        (("-i", "mrak=!"), "did you mean `mark`"),
        (("--model", "gpt"), "names no provider"),
        (("--model", "anthropic:x"), "ANTHROPIC_API_KEY"),
        (("--budget", "cost=1"), "no known price"),
    ],
)
def test_invalid_options_are_rejected_before_any_row_runs(start_model_server, options, message):
    server = start_model_server()
    write_rows("a")
    os.link("rows.csv", "link.csv")
    write_test_file("earlier", "out.jsonl")
    result = run_batch(*options)
    assert (result.code, pop_prompts(server), Path("out.jsonl").read_text()) == (2, [], "earlier")
    assert message in result.err


def test_header_without_rows_gives_empty_results(start_model_server):
    start_model_server()
    write_rows()
    assert (run_batch().code, read_results()) == (0, [])


def test_failed_write_preserves_previous_results(monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    write_test_file(COPY)
    write_rows("a")
    write_test_file("earlier", "out.jsonl")
    monkeypatch.setattr(writer.os, "fsync", raise_disk_full)
    assert "No space left" in run_batch().err
    assert (Path("out.jsonl").read_text(), list(Path().glob("*.part"))) == ("earlier", [])


def test_results_file_keeps_its_symlink_and_mode():
    write_test_file(COPY)
    write_rows("a")
    write_test_file("earlier", "private.jsonl").chmod(0o600)
    Path("out.jsonl").symlink_to("private.jsonl")
    run_batch()
    assert (Path("out.jsonl").is_symlink(), Path("out.jsonl").stat().st_mode & 0o777) == (True, 0o600)
    assert read_results()[0]["output"] == "a"


def test_standard_streams_work_and_line_separators_are_escaped():
    write_test_file(COPY)
    process = run_cli_subprocess(
        "batch", "case.yaml", "-", "--out", "-", stdin='{"text": "a\u2028b\x85"}\n{"text": null}\n'
    )
    assert [json.loads(line)["output"] for line in process.stdout.splitlines()] == ["a\u2028b\x85", None]


def test_csv_results_have_a_column_per_output_field():
    assert write_outputs_as_table({"n": -1.5, "status": True}, {"tags": ["é"], "n": None}) == [
        ["status", "n", "output.status", "tags", "error", "waits_for"],
        ["done", "-1.5", "true", "", "", ""],
        ["done", "", "", '["é"]', "", ""],
    ]


def test_csv_results_escape_formulas():
    formulas = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", " =1"]
    assert [cells[1] for cells in write_outputs_as_table(*formulas, "a=b")] == [
        "output",
        *(f"'{text}" for text in formulas),
        "a=b",
    ]
    assert write_outputs_as_table({"=name": 1})[0][1] == "'=name"


def test_secrets_are_redacted_in_results(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    write_test_file("secrets: [TOKEN]\ninputs: {text: integer}\nsteps: [{compute: {}}]")
    write_rows("hunter2-hunter2")
    assert "hunter2" not in run_batch().err + Path("out.jsonl").read_text()
    assert "[secret TOKEN]" in read_results()[0]["error"]["message"]


def test_events_include_the_run_id(start_model_server):
    start_model_server()
    write_rows("a", "b")
    events = map(json.loads, run_batch("--events").err.splitlines())
    text_by_run_id = {event["run_id"]: event["text"] for event in events if event["type"] == "text_delta"}
    assert text_by_run_id == {line["run_id"]: line["output"]["text"] for line in read_results()}


def test_terminal_shows_a_progress_bar_and_never_prompts(start_model_server):
    bar_shown = threading.Event()
    start_model_server(lambda request: get_prompt(request) if get_prompt(request) == "a" or bar_shown.wait(60) else "")
    write_test_file(ECHO + "  - {if: input.text == 'a', return: {text: fine}}\n  - ask_person: Sure?\n")
    write_rows("a", "b")
    with PseudoTerminal(*COMMAND, "--model", "openai:gpt-5-mini") as terminal:
        terminal.wait_for_text("━ 1 of 2 rows done · 0 failed · 15 tokens · $0.0000")
        bar_shown.set()
        assert terminal.wait_for_exit() == 3
    assert read_answers() == ["fine", "paused"]


def test_rows_in_a_session_run_sequentially(start_model_server):
    start_model_server(lambda request: str(len(request.body["messages"])))
    write_test_file("inputs: {text: string}\nsteps: [{ask: '{{ input.text }}', conversation: chat}]")
    write_rows("a", "b", "c")
    assert (run_batch("--session", "s").code, read_answers()) == (0, ["1", "3", "5"])
