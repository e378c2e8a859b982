"""Running `engine batch` in a test's temporary directory."""

import json
from pathlib import Path

from support.commands import run_cli

ECHO = """
inputs: {text: string, mark: {type: string, default: ""}}
steps:
  - {id: say, ask: "{{ input.text }}{{ input.mark }}"}
"""
COMMAND = ("batch", "case.yaml", "rows.csv", "--out", "out.jsonl")


def get_prompt(request):
    return request.body["messages"][-1]["content"]


def pop_prompts(server):
    """Return the sorted prompts received since the previous call."""
    prompts = sorted(map(get_prompt, server.requests))
    server.requests.clear()
    return prompts


def write_rows(*texts):
    Path("rows.csv").write_text("".join(f"{text}\n" for text in ("text", *texts)), encoding="utf-8")


def run_batch(*options):
    return run_cli(*COMMAND, *options)


def read_results():
    return [json.loads(line) for line in Path("out.jsonl").read_text(encoding="utf-8").splitlines()]


def read_answers():
    """Return each row's output text, or its status if it is not done."""
    return [line["output"]["text"] if line["status"] == "done" else line["status"] for line in read_results()]
