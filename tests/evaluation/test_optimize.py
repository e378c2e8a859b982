"""`engine optimize` against a loopback model server."""

import json
from pathlib import Path

import pytest
import yaml

from engine.evaluation.optimization.yaml_editor import set_step_key
from engine.language.diagnostics import Position
from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer

MACHINE = """\
machine: intents  # the name
model: openai:test
inputs: {text: string}
steps:
  # classifies one message
  - id: classify
    system: Classify it.  # keep this short
    ask: "Message: {{ input.text }}"
    returns: {category: {enum: [card, rate, loan]}}

evals:
  - eval: intents
    data: ./rows.csv
    scores: {correct: output.category == row.category}
"""
CATEGORIES = ("card", "rate", "loan")


@pytest.fixture(autouse=True)
def write_data(isolate_environment):
    rows = [f"{category} question {category[0]}{index},{category}\n" for index in range(15) for category in CATEGORIES]
    write_test_file("text,category\n" + "".join(rows), "rows.csv")


@pytest.fixture
def run_optimize(monkeypatch):
    def run_with_model(respond, *arguments, machine=MACHINE):
        write_test_file(machine, "intents.yaml")
        with ModelServer(respond) as server:
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_KEY", "test-api-key")
            result = run_cli("optimize", "intents.yaml", "--out", "better.yaml", *arguments)
        return result, [request.body for request in server.requests]

    return run_with_model


def copy_last_example(request):
    answers = [message["content"] for message in request.body["messages"] if message["role"] == "assistant"]
    return answers[-1] if answers else {"category": "card"}


def answer_correctly(request):
    return {"category": next(name for name in CATEGORIES if name in request.body["messages"][-1]["content"])}


def test_examples_are_added_and_the_gain_is_measured_on_unseen_rows(run_optimize):
    result, requests = run_optimize(copy_last_example, "--format", "json")
    assert result.code == 0, result.err
    assert result.json["row_counts"] == {"training": 15, "validation": 15, "test": 15}
    assert result.json["test"]["optimized"]["scores"]["correct"]["mean"] == 1
    assert result.json["test"]["gain"]["low"] > 0
    line = "    examples: {data: ./better.classify.jsonl, input: text, count: 1, select: nearest}\n"
    assert Path("better.yaml").read_text() == MACHINE.replace("\n\nevals", f"\n{line}\nevals")
    test_prompts = {request["messages"][-1]["content"] for request in requests[-30:]}
    search_texts = {message["content"] for request in requests[:-30] for message in request["messages"]}
    assert len(test_prompts) == 15
    assert test_prompts.isdisjoint(search_texts)
    assert run_cli("check", "better.yaml").code == 0


def test_nothing_is_written_without_a_gain(run_optimize):
    result, _ = run_optimize({"category": "card"}, "--examples", "1")
    assert result.code == 1
    assert "no gain" in result.out
    assert not list(Path().glob("better*"))


def test_candidate_that_fails_a_test_is_rejected(run_optimize):
    case = """
verifies:
  - test: sends only the message
    given: {text: hello}
    assuming: {classify: {category: card}}
    assert: ["'question' not in calls.classify[0].prompt"]
"""
    result, _ = run_optimize(copy_last_example, machine=MACHINE + case)
    assert result.code == 1
    assert "it fails the test `sends only the message`" in result.err


def test_teacher_instructions_are_text_and_comments_are_kept(run_optimize):
    def respond(request):
        if request.body["model"] == "teacher":
            assert "question" in request.body["messages"][-1]["content"]
            return {"instructions": "Copy the first word.\nNot {{ input.text }}."}
        return answer_correctly(request) if "first word" in str(request.body) else {"category": "card"}

    result, requests = run_optimize(respond, "--examples", "0", "--teacher", "openai:teacher")
    assert result.code == 0, result.err
    assert "a significant gain" in result.out
    assert "# keep this short" in Path("better.yaml").read_text()
    assert "Not { { input.text }}." in requests[-1]["messages"][0]["content"]


def test_step_without_labels_gets_bootstrapped_examples(run_optimize):
    machine = MACHINE.replace("  # classifies", "  - {id: clean, compute: '{{ input.text }}'}\n  # classifies")

    def respond(request):
        messages = request.body["messages"]
        has_examples = any(message["role"] == "assistant" for message in messages)
        return answer_correctly(request) if has_examples else {"category": "card"}

    result, _ = run_optimize(respond, machine=machine.replace("Message: {{ input.text }}", "{{ steps.clean }}"))
    assert result.code == 0, result.err
    rows = map(json.loads, Path("better.classify.jsonl").read_text().splitlines())
    assert {(row["example_prompt"][:4], row["example_answer"]) for row in rows} == {("card", "card")}


def test_cheapest_model_that_holds_the_score_is_selected(run_optimize):
    prices = {"large": 9, "medium": 3, "small": 2, "tiny": 1}
    aliases = "".join(
        f"  {name}: {{name: 'openai:{name}', price: {{input: {n}, output: {n}}}}}\n" for name, n in prices.items()
    )
    machine = MACHINE.replace("model: openai:test\n", f"model: large\nmodels:\n{aliases}")

    def respond(request):
        return {"category": "card"} if request.body["model"] == "tiny" else answer_correctly(request)

    result, _ = run_optimize(respond, "--examples", "0", "--models", "tiny,small,medium", machine=machine)
    assert result.code == 0, result.err
    assert "at a lower cost" in result.out
    assert "    model: small\n" in Path("better.yaml").read_text()


def test_search_reserves_budget_for_the_test(run_optimize):
    result, requests = run_optimize(copy_last_example, "--budget", "model_calls=70")
    assert result.code == 0, result.err
    assert "over budget" in result.err
    assert len(requests) == 60


def test_budget_too_small_for_the_test_fails_early(run_optimize):
    result, requests = run_optimize(copy_last_example, "--budget", "model_calls=20")
    assert "larger --budget" in result.err
    assert len(requests) == 3


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--out", "intents.yaml"], "would overwrite"),
        (["--out", "other/better.yaml"], "relative paths"),
        (["--score", "corect"], "did you mean `correct`"),
        (["--examples", "many"], "invalid --examples"),
        (["--models", "opnai:small"], "invalid --models"),
        (["--model", "fast=openai:small"], "no model alias `fast`"),
        (["--train", "rows.csv"], "too few rows"),
    ],
)
def test_invalid_option_is_rejected_before_any_request(run_optimize, arguments, expected):
    result, requests = run_optimize(copy_last_example, *arguments)
    assert (result.code, requests) == (2, [])
    assert expected in result.err


@pytest.mark.parametrize("value", ["Two\n\n# lines: here", "no", " é\x85\U0001f600", {"name": "a:b", "count": 2}])
@pytest.mark.parametrize(
    "step",
    [
        "{ask: a} # one\n# two",
        "{ask: a, system: 'b # text'} # one\n  # two",
        "ask: | # one\n    a\n\n  # two\n",
        "ask: a # one\n        # two\n",
        "system: > # one\n    b # text\n  ask: a # two\n",
        "ask: a\n  system: b # one\n          # two\n",
        "ask: a\n  system: # one\n    c: d # two\n  id: e\n",
    ],
)
def test_edit_changes_only_its_key_and_keeps_comments(step, value):
    text = f"steps:\n- {step}\n- ask: z\n"
    edited = set_step_key(text, Position("a.yaml", 2, 3), "system", value)
    expected = yaml.safe_load(text)
    expected["steps"][0]["system"] = value
    assert yaml.safe_load(edited) == expected
    assert [edited.count(comment) for comment in ("# one", "# two", "# text")] == [1, 1, 0]
