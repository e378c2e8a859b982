"""Measures `std/search`: its ranking on questions about Python's standard library, and its speed on 10,000 files.

    python benchmarks/retrieval.py quality [--split tuning|held-out] [--model local:ORG/REPO]
    python benchmarks/retrieval.py speed [--files 10000] [--model none]

The questions are model-labelled. A passage is relevant if it is in the labelled file and contains the labelled anchor.
Each anchor, usually an identifier, is also a keyword query.
"""

import argparse
import csv
import os
import re
import statistics
import sysconfig
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import engine
from engine.stdlib_tools import vector_index

STDLIB_DIRECTORY = Path(sysconfig.get_path("stdlib"))
MACHINE_SOURCE = """
machine: find
inputs: {query: string, limit: integer, embeddings: string}
steps: [{call: std/search, with: "{{ input }}"}]
"""
RRF_CONSTANT = 60
FILE_LENGTH = 8_000


def read_questions():
    with Path(__file__).with_name("retrieval_questions.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def create_search(directory, files):
    """Write `files` to a workspace in `directory`, and return a function that runs a search on it."""
    for name, text in files:
        path = directory / "workspace" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    (directory / "workspace/.gitignore").write_text("*.log\nbuild/\n")
    (directory / "find.yaml").write_text(MACHINE_SOURCE)
    os.environ["ENGINE_HOME"] = str(directory / "store")
    machine = engine.load(directory / "find.yaml")
    time.sleep(2)  # each search reads a newer file again

    def search(query, model, limit=5):
        inputs = {"query": query, "limit": limit, "embeddings": model}
        return machine.run(inputs, workspace=directory / "workspace").output["passages"]

    return search


def fuse_by_rank(*rankings):
    scores = Counter()
    for ranking in rankings:
        for rank, passage in enumerate(ranking, 1):
            scores[passage["path"], passage["text"]] += 1 / (RRF_CONSTANT + rank)
    return [{"path": path, "text": text} for (path, text), _ in scores.most_common()]


def format_quality(questions, rankings):
    ranks = []
    for question, ranking in zip(questions, rankings, strict=True):
        hits = [passage["path"] == question["path"] and question["anchor"] in passage["text"] for passage in ranking]
        ranks.append(hits.index(True) + 1 if any(hits[:10]) else float("inf"))
    return f"{sum(rank <= 5 for rank in ranks)} | {statistics.mean(1 / rank for rank in ranks):.2f}"


def rank_by_each_method(search, queries, model):
    rankings = {"BM25": [search(query, "none", 100) for query in queries]}
    for weight in (0.3, 0.5, 0.7, 1):
        vector_index.SIMILARITY_WEIGHT = weight
        rankings[f"Similarity weight {weight}"] = [search(query, model, 100) for query in queries]
    rankings["Reciprocal rank fusion"] = list(
        map(fuse_by_rank, rankings["BM25"], rankings["Similarity weight 1"], strict=True)
    )
    return rankings


def measure_quality(directory, arguments):
    questions = read_questions()
    packages = {question["path"].partition("/")[0] for question in questions}
    paths = [path for package in sorted(packages) for path in sorted((STDLIB_DIRECTORY / package).rglob("*.py"))]
    files = {path.relative_to(STDLIB_DIRECTORY).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    assert not (stale := [row for row in questions if row["anchor"] not in files[row["path"]]]), stale
    questions = questions[arguments.split == "held-out" :: 2]
    search = create_search(directory, files.items())
    print(f"{len(questions)} questions, {len(files)} files")
    print("| Ranking | Questions: top 5 | MRR@10 | Keywords: top 5 | MRR@10 |\n|---|---|---|---|---|")
    keywords = [re.sub(r"^(def|class) ", "", row["anchor"]) for row in questions]
    question_rankings = rank_by_each_method(search, [row["question"] for row in questions], arguments.model)
    for method, keyword_rankings in rank_by_each_method(search, keywords, arguments.model).items():
        cells = [format_quality(questions, rankings) for rankings in (question_rankings[method], keyword_rankings)]
        print(f"| {method} | {' | '.join(cells)} |")


def iter_source_slices():
    for path in sorted(STDLIB_DIRECTORY.rglob("*.py")):
        text = path.read_text(encoding="utf-8", errors="replace")
        yield from (text[start : start + FILE_LENGTH] for start in range(0, len(text), FILE_LENGTH))


def measure_speed(directory, arguments):
    texts = list(islice(cycle(iter_source_slices()), arguments.files))
    search = create_search(
        directory, ((f"package{index // 20}/module{index}.py", text) for index, text in enumerate(texts))
    )

    def time_search(query):
        start, cpu_start = time.perf_counter(), time.process_time()
        assert search(query, arguments.model)
        return time.perf_counter() - start, time.process_time() - cpu_start

    print(f"{len(texts):,} files, {sum(map(len, texts)) / 1e6:.0f} MB")
    print("first search: {:.1f} s ({:.1f} s of CPU)".format(*time_search("socket timeout")))
    seconds, cpu_seconds = zip(*(time_search(row["question"]) for row in read_questions()), strict=True)
    print(f"later searches: median {statistics.median(seconds):.3f} s ({statistics.median(cpu_seconds):.3f} s of CPU)")
    (directory / "workspace/package0/module0.py").write_text("def changed(): ...")
    print("after one edit: {:.3f} s ({:.3f} s of CPU)".format(*time_search("changed")))
    print(f"index: {sum(path.stat().st_size for path in directory.glob('store/search-*')) / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["quality", "speed"])
    parser.add_argument("--split", choices=["tuning", "held-out"], default="tuning")
    parser.add_argument("--model", default="local")
    parser.add_argument("--files", type=int, default=10_000)
    parsed_arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure = measure_quality if parsed_arguments.benchmark == "quality" else measure_speed
        measure(Path(temporary_directory).resolve(), parsed_arguments)
