"""`examples` on an `ask` step."""

import json
from pathlib import Path

import pytest

import engine
from support.machines import FakeModel, load_test_machine, run_cli_subprocess, write_test_file

DATA = """\
text,category
my card has not arrived,card
what is the euro rate,rate
the card is late,card
which rate applies to dollars,rate
"""
MACHINE = """
inputs: {text: string}
steps:
  - id: classify
    ask: "Classify: {{ input.text }}"
    returns: {category: {enum: [card, rate]}}
    examples: {data: ./train.csv, input: text, count: 2}
"""


@pytest.fixture(autouse=True)
def write_data(isolate_environment):
    write_test_file(DATA, "train.csv")


def list_request_texts(machine, text, reply=None):
    model = FakeModel(reply or {"category": "card"})
    load_test_machine(machine).run({"text": text}, model=model)
    return [message.text for message in model.requests[0].messages]


def test_nearest_example_is_rendered_with_the_prompt_and_comes_last():
    texts = list_request_texts(MACHINE, "euro rate today")
    assert texts[::2] == [
        "Classify: which rate applies to dollars",
        "Classify: what is the euro rate",
        "Classify: euro rate today",
    ]
    assert list(map(json.loads, texts[1::2])) == [{"category": "rate"}] * 2


@pytest.mark.parametrize("selection", ["nearest", "first"])
@pytest.mark.parametrize("prompt", ["{{ input.text }}", "{{ input | tojson }}"])
def test_row_is_never_its_own_example(selection, prompt):
    machine = MACHINE.replace("count: 2", f"count: 9, select: {selection}").replace("{{ input.text }}", prompt)
    *example_texts, _ = list_request_texts(machine, "My card  has not arrived")
    assert len(example_texts) == 6
    assert "arrived" not in str(example_texts)


@pytest.mark.parametrize("title", ["", "Tickets, March\r\n", "Text;\r\n;\r\n"])
def test_spreadsheet_export_is_read(title):
    Path("train.csv").write_text(f"{title}Text;Category\r\n\r\nlate, lost;card \r\n", encoding="utf-8-sig")
    prompt, answer, _ = list_request_texts(MACHINE, "card")
    assert (prompt, json.loads(answer)) == ("Classify: late, lost", {"category": "card"})


def test_nearest_ranks_by_embedding_if_there_is_a_model(monkeypatch):
    numpy = pytest.importorskip("numpy")

    async def embed_by_topic(_embedder, _model, texts):
        return numpy.array([[1.0, 0.0] if "euro" in text or "yen" in text else [0.0, 1.0] for text in texts])

    monkeypatch.setenv("ENGINE_EMBEDDINGS", "local")
    monkeypatch.setattr("engine.runtime.embeddings.Embedder.embed_texts", embed_by_topic)
    assert list_request_texts(MACHINE, "yen")[2] == "Classify: what is the euro rate"


def test_output_column_is_the_answer_of_a_text_step():
    write_test_file('{"question": "{{ 1 + 1 }}", "reply": "two"}\n', "rows.jsonl")
    machine = """
        inputs: {text: string}
        steps: [{ask: "{{ input.text }}", examples: {data: rows.jsonl, input: question, output: reply}}]
    """
    assert list_request_texts(machine, "2 + 2", "four") == ["{{ 1 + 1 }}", "two", "2 + 2"]


def test_examples_are_not_saved_in_the_conversation():
    model = FakeModel({"category": "card"}, "done")
    machine = load_test_machine(MACHINE + "    conversation: main\n  - {ask: Explain, conversation: main}\n")
    machine.run({"text": "card"}, model=model)
    assert [len(request.messages) for request in model.requests] == [5, 3]


def test_run_replays_after_the_data_is_deleted():
    result = load_test_machine(MACHINE).run({"text": "late card"}, model=FakeModel({"category": "card"}))
    Path("train.csv").unlink()
    assert run_cli_subprocess("replay", result.run_id).returncode == 0
    assert run_cli_subprocess("show", result.run_id).returncode == 0


def test_verifies_and_fuzzing_select_examples_offline():
    case = """
verifies:
  - test: sends an example
    given: {text: euro}
    assuming: {classify: {category: rate}}
    assert: ["'what is the euro rate' in calls.classify[0].prompt"]
"""
    process = run_cli_subprocess("test", write_test_file(MACHINE + case), "--fuzz")
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("text,category\na,card\nb,loan\n", "train.csv:3: invalid example"),
        ("text,category\na,card\n,rate\n", "train.csv:3: invalid example: `text` is empty"),
        ("text,category\na,b,card\n", "train.csv:2: invalid CSV: the row has 3 cells"),
        ('text,category\n"a,card\n', "train.csv:2: invalid CSV"),
        ("txet,category\na,card\n", "no values in a column `text`"),
        ("text,label\na,card\n", "no values in a column `category`"),
        ("text,category\n", "has no rows"),
        ("text,Category,CATEGORY\na,card,rate\n", "train.csv:2: both `Category` and `CATEGORY`"),
    ],
)
def test_check_reports_invalid_data(data, expected):
    write_test_file(data, "train.csv")
    [diagnostic] = engine.check(write_test_file(MACHINE))
    assert expected in diagnostic.message


def test_column_heading_matches_an_optional_field():
    write_test_file("Text,Category,Due Date\nlate,card,Monday\n", "train.csv")
    machine = MACHINE.replace("rate]}}", "rate]}, due_date: {type: string, default: never}}")
    assert json.loads(list_request_texts(machine, "card")[1])["due_date"] == "Monday"


@pytest.mark.parametrize("output_option", ["", ", output: amount"])
def test_ambiguous_number_in_a_semicolon_delimited_file_is_rejected(output_option):
    machine = MACHINE.replace("category: {enum: [card, rate]}", "amount: number").replace(", count: 2", output_option)
    write_test_file("text;amount\n1.234;1.5\nb;1.2340\nc;1.234\n", "train.csv")
    [diagnostic] = engine.check(write_test_file(machine))
    assert "train.csv:4: invalid example: `amount` is 1.234, which is ambiguous" in diagnostic.message
    write_test_file("text,amount\nc,1.234\n", "train.csv")
    assert json.loads(list_request_texts(machine, "card", {"amount": 1})[1]) == {"amount": 1.234}
