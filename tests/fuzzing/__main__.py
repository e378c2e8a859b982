"""Fuzzes one target with Atheris: `PYTHONPATH=tests python -m fuzzing TARGET DIRECTORY [LIBFUZZER OPTIONS]`.

DIRECTORY stores the corpus between runs, and the first input and the traceback of each distinct failure.
"""

import os
import re
import sys
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["engine", "jinja2"]):
    from fuzzing.targets import TARGETS

TOKEN_PATTERN = re.compile(rb""""[^"\s]*"|'[^'\s]*'|\[[^][\n]*\]|\{[^{}\n]*\}|[\w$/-]+""")
# Byte-level mutation seldom produces these.
EDGE_CASE_TOKENS = [
    b"null",
    b"true",
    b"[]",
    b"{}",
    b'""',
    b"-1",
    b"0",
    b"1e999",
    b"9" * 30,
    rb'"\ud800"',
    b"[" * 300 + b"]" * 300,
]


def main(name, output_directory, *options):
    target = TARGETS[name]
    failure_labels = set()
    corpus = Path(output_directory, name).resolve()
    corpus.mkdir(parents=True, exist_ok=True)
    os.chdir(output_directory)
    for index, seed in enumerate(target.seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    tokens = [*EDGE_CASE_TOKENS, *sorted({token for seed in target.seeds for token in TOKEN_PATTERN.findall(seed)})]

    def run_target(data):
        try:
            target.test_input(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (label := f"{name}-{type(error).__name__}-{frame.name}-{frame.lineno}") not in failure_labels:
                failure_labels.add(label)
                Path(f"{label}.input").write_bytes(data)
                Path(f"{label}.txt").write_text(traceback.format_exc(), errors="replace")
                print(f"FAILURE {label}", file=sys.stderr)

    def mutate_input(data, max_size, seed):
        """For an even `seed`, replace a whole token, so that the input still parses. Otherwise, mutate bytes."""
        if seed % 2 or not (matches := list(TOKEN_PATTERN.finditer(data))):
            return atheris.Mutate(data, max_size)
        token = matches[seed // 2 % len(matches)]
        choices = EDGE_CASE_TOKENS if seed % 3 == 0 else tokens
        return (data[: token.start()] + choices[seed // 6007 % len(choices)] + data[token.end() :])[:max_size]

    atheris.Setup([name, str(corpus), "-timeout=10", *options], run_target, custom_mutator=mutate_input)
    atheris.Fuzz()


main(*sys.argv[1:])
