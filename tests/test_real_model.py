"""End-to-end tests on a real model. It is too small to be reliable, so they rely on the machine's type constraints."""

import json
from pathlib import Path

import pytest

from support.machines import run_cli_subprocess, write_test_file

pytestmark = pytest.mark.model
MACHINES = Path(__file__).parent.parent / "machines"
MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"


def test_guided_explorer_reads_file_with_real_model():
    write_test_file("The harbour opens at nine.", "notes/harbour.md")
    write_test_file("Apples are red.", "notes/fruit.md")
    question = "When does the harbour open?"
    process = run_cli_subprocess(
        "run", MACHINES / "guided_explorer.yaml", question, "--model", MODEL, "--workspace", "notes"
    )
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert result["source"] == "harbour.md"
    assert "nine" in result["answer"]
