"""`engine eval`, and `engine check` of `evals`."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from engine.evaluation.report import list_report_paths
from support.batches import get_prompt, pop_prompts
from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import STALL, make_error_response, make_stream
from support.polling import wait_until

CLASSIFIER = """
inputs: {text: string, mode: {type: string, default: good}}
model: {name: "openai:test", price: {input: 1000, output: 1000}}
steps:
  - id: classify
    ask: "{{ input.mode }} {{ input.text }}"
    returns: {parity: {enum: [even, odd]}}
evals:
  - eval: numbers
    data: ./rows.csv
    scores:
      correct: output.parity == row.parity
"""
AGENT = """
inputs: {text: string}
steps:
  - {id: send, call: "./tools.py:send_mail", with: {text: "{{ input.text }}"}}
evals:
  - eval: mail
    data: ./rows.csv
    scores:
      echoed: output.receipt == row.parity
      called: calls.send_mail | length == 1 and calls.send[0].with.text == row.text
"""
TOOLS = """
from pathlib import Path

def send_mail(text: str) -> dict[str, str]:
    with Path("sent").open("a") as file:
        file.write(text)
    return {"receipt": "even"}

def rate_row(output: dict, row: dict) -> float:
    return 1 / int(row["text"])
"""


def classify(request):
    mode, number = get_prompt(request).split()[:2]
    return {"parity": "odd" if mode == "good" and int(number) % 2 else "even"}


def write_case(text=CLASSIFIER, row_count=4):
    rows = "".join(f"{number},{'odd' if number % 2 else 'even'},private\n" for number in range(row_count))
    write_test_file(f"text,parity,note\n{rows}", "rows.csv")
    write_test_file(TOOLS, "tools.py")
    write_test_file(text)


def run_eval(*options):
    return run_cli("eval", "case.yaml", *options)


def get_variants(*options):
    return run_eval("--format", "json", *options).json["variants"]


def test_matrix_reports_scores_comparisons_confusions_and_worst_rows(start_model_server):
    server = start_model_server(classify)
    write_case(row_count=14)
    report = run_eval("--matrix", "mode=good,bad", "--format", "json").json
    good, bad = report["variants"]
    assert (good["eval"], good["settings"], good["row_count"], good["error_count"]) == (
        "numbers",
        {"mode": "good"},
        14,
        0,
    )
    assert (good["scores"]["correct"]["mean"], bad["scores"]["correct"]["mean"]) == (1, 0.5)
    assert good["usage"]["cost"] == pytest.approx(14 * 0.015)
    assert "private" not in json.dumps([request.body for request in server.requests])
    server.requests.clear()
    text = run_eval("--matrix", "mode=good,bad").out
    assert server.requests == []
    for expected in ("lower (p=0.016", '7  "odd" -> "even"', "$0.2100", "28 from the cache", "$0.00 spent"):
        assert expected in text
    [run_id, *_] = [line.strip() for line in text.splitlines() if line.startswith("      eval-")]
    assert "bad 1" in run_cli("show", run_id).out
    assert "within noise" in run_eval("--matrix", "mode=good,bad", "--limit", "4").out
    assert list_report_paths(Path(".engine"))[-1].stem == report["id"]


def test_repeats_are_separate_requests_and_no_cache_repeats_them(start_model_server):
    server = start_model_server({"parity": "even"}, {"parity": "odd"})
    write_case(row_count=1)
    [variant] = get_variants("--repeat", "2")
    assert (variant["scores"]["correct"]["mean"], variant["scores"]["correct"]["pass_k"]["mean"]) == (0.5, 0)
    assert get_variants("--repeat", "2")[0]["scores"] == variant["scores"]
    assert len(server.requests) == 2
    for expected_count in (3, 4):
        get_variants("--no-cache")
        assert len(server.requests) == expected_count


def test_gates_and_junit(start_model_server):
    start_model_server(classify)
    write_case(row_count=14)
    assert run_eval("--save", "base.json", "--min", "correct=1").code == 0
    assert run_eval("--baseline", "base.json").code == 0
    result = run_eval("--baseline", "base.json", "-i", "mode=bad", "--min", "correct=0.5", "--junit", "out.xml")
    assert (result.code, "a significant drop" in result.out) == (1, True)
    root = ElementTree.parse("out.xml").getroot()
    assert (root.get("tests"), root.get("failures")) == ("3", "1")
    assert run_eval("-i", "mode=bad", "--min", "correct=0.6").code == 1
    result = run_eval("--baseline", "base.json", "-i", "mode=bad", "--limit", "4")
    assert (result.code, "is over other rows" in result.out) == (0, True)
    write_test_file("text,parity\n100,even\n", "rows.csv")
    result = run_eval("--baseline", "base.json")
    assert (result.code, "is over other rows: none" in result.err) == (2, True)


def test_bad_rows_failed_runs_and_failed_judges_stay_in_the_denominator(start_model_server):
    def respond(request):
        prompt = get_prompt(request)
        if prompt in ("good 1", "judge 2"):
            return make_error_response(400, "rejected")
        return {"score": 1, "reason": "fine"} if prompt.startswith("judge") else classify(request)

    server = start_model_server(respond)
    write_case(
        CLASSIFIER
        + '      judged: {call: ./judge.yaml, with: {text: "{{ row.text }}"}}\n'
        + '      inverse: {call: "./tools.py:rate_row"}\n'
    )
    write_test_file(
        'inputs: {text: string}\nsteps: [{ask: "judge {{ input.text }}", returns: {score: number, reason: string}}]',
        "judge.yaml",
    )
    Path("rows.csv").write_text(Path("rows.csv").read_text() + "4,even,too,many\n")
    [variant] = get_variants("--matrix", "model=openai:other")
    assert (variant["row_count"], variant["error_count"]) == (5, 2)
    scores = {name: (score["mean"], score["error_count"]) for name, score in variant["scores"].items()}
    assert scores == {"correct": (0.6, 0), "judged": (0.4, 1), "inverse": (pytest.approx(1 / 6), 1)}
    assert (variant["usage"]["model_calls"], variant["judge_usage"]["model_calls"]) == (4, 3)
    assert {request.body["model"] for request in server.requests if "judge" in get_prompt(request)} == {"test"}


def test_one_budget_covers_all_variants_and_a_larger_one_resumes(start_model_server):
    server = start_model_server(classify)
    write_case()
    options = ("--matrix", "mode=good,bad", "--save", "base.json", "--budget")
    for _ in range(2):
        result = run_eval("--no-cache", *options, "model_calls=5")
        assert (result.code, len(server.requests), Path("base.json").exists()) == (1, 5, False)
    assert (run_eval("--no-cache", *options, "model_calls=8").code, len(server.requests)) == (0, 8)
    assert run_eval(*options, "model_calls=8").code == 0
    assert run_eval(*options, "model_calls=1").code == 0  # cache hits are free


def test_killed_evaluation_resumes_without_retrying_failed_rows(start_model_server):
    server = start_model_server(classify, make_error_response(400, "rejected"), make_stream(STALL), classify)
    write_case()
    options = ("--no-cache", "--concurrency", "1")
    with subprocess.Popen([sys.executable, "-m", "engine", "eval", "case.yaml", "-q", *options]) as process:
        try:
            wait_until(lambda: len(server.requests) == 3)
            assert "already running" in run_eval(*options).err
        finally:
            process.kill()
    [variant] = get_variants(*options)
    assert (variant["scores"]["correct"]["mean"], variant["error_count"]) == (0.75, 1)
    assert pop_prompts(server) == ["good 0", "good 1", "good 2", "good 2", "good 3"]


def test_side_effects_are_rejected_unless_assumed_or_real():
    write_case(AGENT)
    result = run_eval()
    assert (result.code, "would run `send_mail`" in result.err) == (2, True)
    write_case(AGENT + '    assuming: {send: {receipt: "{{ row.parity }}"}}\n')
    [variant] = get_variants()
    assert [score["mean"] for score in variant["scores"].values()] == [1, 1]
    assert not Path("sent").exists()
    write_case(AGENT + "    real: [send_mail]\n")
    assert get_variants()[0]["scores"]["echoed"]["mean"] == 0.5
    assert sorted(Path("sent").read_text()) == list("0123")


def test_assumption_outlives_a_pause_and_repeating_collects_the_reply():
    machine = AGENT.replace("steps:\n", "steps:\n  - {ask_person: 'Go?'}\n")
    write_case(machine + "    assuming: {send_mail: {receipt: even}}\n", row_count=1)
    assert run_eval().code == 3
    [run] = run_cli("runs", "--format", "json").json
    assert run_cli("resume", run["run_id"], "--answer", "yes").json == {"receipt": "even"}
    assert get_variants()[0]["scores"]["echoed"]["mean"] == 1
    assert not Path("sent").exists()


@pytest.mark.parametrize(
    ("step", "is_rejected"),
    [
        ("{call: std/http, with: {url: 'http://127.0.0.1:1/'}}", False),
        ("{call: std/http, with: {url: 'http://127.0.0.1:1/', method: POST}}", True),
        ("{call: std/sql, with: {database: a.db, query: SELECT 1}}", False),
        ("{call: std/sql, with: {database: a.db, query: SELECT 1, write: true}}", True),
        ("{call: std/write_file, with: {path: a, content: b}}", True),
    ],
)
def test_only_read_only_standard_tools_run_unasked(step, is_rejected):
    write_case(f"""
        inputs: {{text: string}}
        permissions: {{write: allow, http: allow}}
        steps: [{{if: "input.text == 'never'", do: [{step}]}}]
        evals: [{{eval: a, data: rows.csv, scores: {{ran: true}}}}]
    """)
    assert run_eval().code == (2 if is_rejected else 0)


def test_cells_take_the_type_that_a_score_compares_them_with():
    write_test_file("""
        inputs: {n: integer}
        steps: [{compute: {twice: "{{ input.n * 2 }}", is_large: "{{ input.n > 1 }}"}}]
        evals:
          - eval: a
            data: rows.csv
            scores: {exact: "output.twice == row['The answer']", flag: row.large == output.is_large}
    """)
    write_test_file("N,The answer,LARGE\n1,2,no\n2,4.0,TRUE\n3,7,1\n4,eight,1\n", "rows.csv")
    [variant] = get_variants()
    assert ([score["mean"] for score in variant["scores"].values()], variant["error_count"]) == ([0.5, 0.75], 1)


def test_cell_is_parsed_at_run_time_if_the_output_has_no_static_type():
    write_test_file("""
        inputs: {text: string}
        steps: [{compute: {value: "{{ input.text | from_json }}"}}]
        evals: [{eval: a, data: rows.csv, scores: {same: output.value == row.value}}]
    """)
    write_test_file('text,value\n3,3.0\ntrue,TRUE\n"""3""",3\n4,5\n', "rows.csv")
    assert get_variants()[0]["scores"]["same"]["mean"] == 0.75


def test_side_effect_behind_a_handoff_is_rejected():
    write_case(AGENT.replace("steps:\n", "steps:\n  - {id: greet, ask: Hello}\n"))
    Path("case.yaml").rename("mailer.yaml")
    write_test_file("""
        inputs: {text: string}
        steps: [{id: front, ask: Hello, handoffs: [{call: ./mailer.yaml, with: {text: a}}]}]
        evals: [{eval: a, data: rows.csv, scores: {ran: true}}]
    """)
    assert "would run `send_mail`" in run_eval().err


def test_failed_gate_does_not_replace_its_baseline(start_model_server):
    start_model_server(classify)
    write_case(row_count=14)
    run_eval("--save", "base.json")
    for _ in range(2):
        assert run_eval("--baseline", "base.json", "--save", "base.json", "-i", "mode=bad").code == 1


def test_run_becomes_a_row(start_model_server):
    start_model_server(classify)
    write_case(CLASSIFIER.replace("rows.csv", "rows.jsonl"))
    assert run_cli("run", "case.yaml", "3", "--run-id", "production").code == 0
    result = run_cli("show", "production", "--as-row")
    assert result.json == {"text": "3", "mode": "good", "parity": "odd"}
    Path("rows.jsonl").write_text(result.out)
    assert get_variants()[0]["scores"]["correct"]["mean"] == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("row.parity", "row.partiy", "did you mean `parity`?"),
        ("output.parity", "output.partiy", "did you mean `parity`?"),
        ("row.parity", "'evne'", "evne"),
        (" == row.parity", "", "a score must be a boolean or a number, not a string"),
        ("output.parity == row.parity", "calls.clasify | length", "did you mean `classify`?"),
        ("output.parity == row.parity", "{call: ./missing.yaml}", "cannot read"),
        ("output.parity == row.parity", "{call: ./case.yaml}", "text"),
        ("rows.csv", "missing.csv", "cannot read missing.csv"),
        ("    scores:", "    real: [nothing]\n    scores:", "`nothing` names no tool"),
        ("    scores:", "    given: {mood: 1}\n    scores:", "invalid `given`"),
    ],
)
def test_check_rejects_invalid_evals(old, new, message):
    write_case(CLASSIFIER.replace(old, new))
    result = run_cli("check", "case.yaml")
    assert (result.code, message in result.out) == (2, True), result.out
    assert run_eval().code == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--matrix mood=a", "did you mean `mode`?"),
        ("--matrix mode=a,a", "twice"),
        ("--matrix model=openai:test,nowhere:x", "unknown provider"),
        ("--min corect=1", "did you mean `correct`?"),
        ("--min correct=nan", "expected SCORE=VALUE"),
        ("--repeat 0", "--repeat must be"),
        ("--limit 0", "--limit must be"),
        ("--save rows.csv", "would overwrite"),
        ("--baseline rows.csv", "is not a file from"),
        ("--model fast=local", "no model alias"),
        ("numbrs", "did you mean `numbers`?"),
    ],
)
def test_invalid_options_are_rejected_before_any_request(options, message, start_model_server):
    server = start_model_server(classify)
    write_case()
    result = run_eval(*options.split())
    assert (result.code, message in result.err, server.requests) == (2, True, []), result.err
