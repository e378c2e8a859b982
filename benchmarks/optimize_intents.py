"""Measure `engine optimize` on intent classification, beside the zero-shot machine and nearest-neighbour alone.

DIRECTORY holds `train.csv` and `test.csv`, with the columns `text` and `category`, as Banking77 does. Any other
argument is passed to `engine optimize`. Needs the `search` extra.
"""

import argparse
import asyncio
import csv
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from engine.evaluation.statistics import estimate_mean
from engine.runtime.budget import DEFAULT_BUDGET, BudgetTracker
from engine.runtime.effects import EffectLocation
from engine.runtime.embeddings import DEFAULT_LOCAL_REPOSITORY, Embedder
from engine.runtime.redaction.redactor import Redactor

MACHINE = """\
machine: intents
inputs: {text: string}
steps:
  - id: classify
    system: Classify the intent of the banking customer's message.
    ask: "{{ input.text }}"
    returns: {category: {enum: CATEGORIES}}
evals:
  - {eval: intents, data: ./test.jsonl, scores: {correct: output.category == row.category}}
"""

type Rows = list[dict[str, str]]


def read_rows(path: Path, max_per_label: int | None = None) -> Rows:
    """Return the first `max_per_label` rows of each category."""
    counts: Counter[str] = Counter()
    rows = []
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            counts[row["category"]] += 1
            if max_per_label is None or counts[row["category"]] <= max_per_label:
                rows.append(row)
    return rows


async def score_nearest_neighbour(training_rows: Rows, test_rows: Rows) -> dict[str, float | None]:
    """Return the accuracy of the category of the most similar training row, with its interval."""
    embedder = Embedder(None, Redactor({}), EffectLocation("", "", None, None, BudgetTracker(DEFAULT_BUDGET)))
    model = f"local:{DEFAULT_LOCAL_REPOSITORY}"
    training_vectors = await embedder.embed_texts(model, [row["text"] for row in training_rows])
    test_vectors = await embedder.embed_texts(model, [row["text"] for row in test_rows])
    pairs = zip((test_vectors @ training_vectors.T).argmax(axis=1), test_rows, strict=True)
    estimate = estimate_mean([[float(training_rows[index]["category"] == row["category"])] for index, row in pairs])
    return {"mean": estimate.mean, "low": estimate.low, "high": estimate.high}


def run_optimize(directory: Path, training_path: Path, test_rows: Rows, options: list[str]) -> dict:
    """Write the machine to `directory`, and return the JSON report of optimizing it."""
    categories = sorted({row["category"] for row in read_rows(training_path)})
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "intents.yaml").write_text(MACHINE.replace("CATEGORIES", json.dumps(categories)), encoding="utf-8")
    (directory / "test.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in test_rows), encoding="utf-8")
    command = [sys.executable, "-m", "engine", "optimize", "intents.yaml", "--out", "optimized.yaml"]
    command += ["--train", str(training_path.resolve()), "--format", "json", *options]
    process = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, text=True)
    if not process.stdout:
        sys.exit(process.returncode)
    return json.loads(process.stdout)


def print_row(method: str, accuracy: dict, search_call_count: int, test_call_count: int) -> None:
    """Print one row of the table, with `accuracy` converted to an error rate."""
    error = f"{1 - accuracy['mean']:.1%} [{1 - accuracy['high']:.1%}, {1 - accuracy['low']:.1%}]"
    print(f"| {method} | {error} | {search_call_count} | {test_call_count} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--rows-per-label", type=int, metavar="N", help="test on the first N rows of each category")
    parser.add_argument("--output-directory", type=Path, help="keep the machines and the response cache here")
    arguments, options = parser.parse_known_args()
    training_path = arguments.directory / "train.csv"
    test_rows = read_rows(arguments.directory / "test.csv", arguments.rows_per_label)
    nearest_accuracy = asyncio.run(score_nearest_neighbour(read_rows(training_path), test_rows))
    with tempfile.TemporaryDirectory() as temporary_directory:
        report = run_optimize(
            arguments.output_directory or Path(temporary_directory), training_path, test_rows, options
        )
    print(
        f"| Method | Error on {len(test_rows)} rows | Model calls to search | Model calls to test |\n|---|---|---|---|"
    )
    print_row("nearest neighbour alone", nearest_accuracy, 0, 0)
    if not (test := report["test"]):
        sys.exit("no candidate improved on the validation rows, so no machine was tested")
    call_counts = {name: test[name]["usage"]["model_calls"] for name in ("original", "optimized")}
    search_call_count = report["usage"]["model_calls"] - sum(call_counts.values())
    print_row("zero-shot", test["original"]["scores"]["correct"], 0, call_counts["original"])
    print_row("optimized", test["optimized"]["scores"]["correct"], search_call_count, call_counts["optimized"])


if __name__ == "__main__":
    main()
