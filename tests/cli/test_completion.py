"""`engine completion`. The scripts run in each shell that is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import engine
from support.commands import run_cli
from support.machines import write_test_file

# Each prints the candidates for `engine docs lang`, then those for `engine completion `.
SHELL_COMMANDS = {
    "bash": """eval "$(engine completion bash)"; COMP_CWORD=2
        COMP_WORDS=(engine docs lang); _engine; echo "${COMPREPLY[@]}"
        COMP_WORDS=(engine completion ""); _engine; echo "${COMPREPLY[@]}" """,
    "zsh": """compdef() {}; compadd() { print ${(P)2} }; eval "$(engine completion zsh)"; CURRENT=3
        words=(engine docs lang); _engine; words=(engine completion ""); _engine""",
    "fish": "engine completion fish | source; complete -C 'engine docs lang'; complete -C 'engine completion '",
}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("res", ["resume"]),
        ("fork --fr", ["--from"]),
        ("show ", ["last", "run-1"]),
        ("fork --from step -q ru", ["run-1"]),
        ("delete last ru", ["run-1"]),
        ("fork last ", []),
        ("run --allow sh", ["shell"]),
        ("runs --format = j", ["json"]),
        ("unknown ", []),
    ],
)
def test_candidates_depend_on_the_previous_words(line, expected):
    engine.load(write_test_file("steps: [{compute: 1}]")).run(run_id="run-1")
    result = run_cli("completion", "bash", *(f"--word={word}" for word in line.split(" ")))
    assert (result.code, result.out.split()) == (0, expected)


@pytest.mark.parametrize("shell", SHELL_COMMANDS)
def test_script_completes_in_its_shell(shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HOME": str(Path.cwd())}
    process = subprocess.run([shell, "-c", SHELL_COMMANDS[shell]], env=environment, capture_output=True, text=True)
    assert sorted(process.stdout.split()) == ["bash", "fish", "language", "zsh"], process.stderr
