"""A stored evaluation for tests of the web page."""

from support.batches import get_prompt
from support.commands import run_cli
from support.machines import write_test_file

MARKUP = "<img src=x>"
_MACHINE = """
inputs: {text: string, mode: {type: string, default: accurate}}
model: {name: "openai:test", price: {input: 1000, output: 1000}}
steps:
  - ask: "{{ input.text }} {{ input.mode }}"
    returns: {parity: {enum: [even, odd]}}
evals:
  - eval: numbers
    data: ./rows.csv
    scores:
      correct: output.parity == row.parity
"""


def classify_parity(request):
    """Mode `accurate` is wrong only for 0. Any other mode always answers `even`."""
    number, *_, mode = get_prompt(request).splitlines()[0].split()
    return {"parity": "odd" if mode == "accurate" and (int(number) % 2 or number == "0") else "even"}


def store_evaluation(*options, row_count=6):
    """Run `engine eval` with `options`, and return the evaluation's id."""
    rows = "".join(f"{number} {MARKUP},{'odd' if number % 2 else 'even'}\n" for number in range(row_count))
    write_test_file(f"text,parity\n{rows}", "rows.csv")
    write_test_file(_MACHINE)
    return run_cli("eval", "case.yaml", "--format", "json", *options).json["id"]
