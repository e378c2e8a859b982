"""Measures how often a machine answers correctly, and how long it takes.

The explorers are asked about packages of Python's standard library. The questions are model-labelled: an answer is
correct if it matches the question's pattern. Odd-numbered questions are for development, and the others are held out.
"""

import argparse
import csv
import re
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tools

import engine

DIRECTORY = Path(__file__).parent.resolve()
MACHINES = {
    "guided_explorer": DIRECTORY.parents[1] / "machines/guided_explorer.yaml",
    "file_explorer": DIRECTORY.parents[1] / "machines/file_explorer.yaml",
    "two_calls": DIRECTORY / "two_calls.yaml",
}
COST_QUESTIONS = ("What do {count} {item}s cost?", "I want to buy {count} {item}s. How much is that in total?")
EXTENSION_QUESTIONS = (
    "What is the phone extension of the {item}'s supplier?",
    "Which extension reaches whoever supplies {item}s?",
)


class Question(NamedTuple):
    text: str
    answer_pattern: str
    workspace: Path = DIRECTORY


def read_package_questions():
    library = Path(sysconfig.get_path("stdlib"))
    with (DIRECTORY / "questions.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t")
        return [Question(row["question"], row["answer_pattern"], library / row["package"]) for row in rows]


def build_tool_questions():
    """Return questions whose second call needs the result of the first. Each half has its own items and wording."""
    items = list(tools.PRICES)
    questions = []
    for index, item in enumerate(items):
        count = 23 + 7 * index
        total = f"{count * tools.PRICES[item]:,}".replace(",", ",?")
        questions.append(Question(COST_QUESTIONS[index % 2].format(count=count, item=item), total))
    for index, item in enumerate(items):
        extension = tools.PHONE_EXTENSIONS[tools.SUPPLIERS[item]]
        questions.append(Question(EXTENSION_QUESTIONS[index % 2].format(item=item), str(extension)))
    return questions


def answer_question(machine, question, model, store):
    try:
        result = machine.run({"question": question.text}, model=model, workspace=question.workspace, store=store)
    except engine.EngineError as error:
        print(f"  {error}")
        return ""
    return result.output["answer"] or ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machine", choices=MACHINES)
    parser.add_argument("--held-out", action="store_true", help="ask the held-out half, not the development half")
    parser.add_argument("--model", default="local")
    parser.add_argument("--limit", type=int, help="ask only this many questions")
    options = parser.parse_args()
    questions = build_tool_questions() if options.machine == "two_calls" else read_package_questions()
    questions = questions[int(options.held_out) :: 2][: options.limit]
    machine = engine.load(MACHINES[options.machine])
    correct_count = 0
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    with tempfile.TemporaryDirectory() as store:
        for question in questions:
            answer = answer_question(machine, question, options.model, store)
            is_correct = bool(re.search(rf"(?<!\w)(?:{question.answer_pattern})(?!\d)", answer, re.IGNORECASE))
            correct_count += is_correct
            print("correct" if is_correct else "WRONG  ", question.text, repr(answer[:200]), flush=True)
    wall_seconds = (time.perf_counter() - wall_start) / len(questions)
    cpu_seconds = (time.process_time() - cpu_start) / len(questions)
    print(f"{correct_count} of {len(questions)} correct; {wall_seconds:.0f} s and {cpu_seconds:.0f} CPU s per answer")


if __name__ == "__main__":
    main()
