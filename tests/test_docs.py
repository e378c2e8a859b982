"""The examples in the README and the docs run, and so do the example machines."""

import re

import pytest

from engine.cli import COMMANDS, build_parser
from engine.language.document import parse_data
from support.machines import run_cli_subprocess, write_test_file
from support.pages import DOCUMENTATION_PAGES, PROJECT_ROOT, extract_code_blocks, write_data_files

each_page = pytest.mark.parametrize("page", DOCUMENTATION_PAGES, ids=lambda page: page.name)


@each_page
def test_examples_run(page):
    """A page's blocks run in order. One that starts with `# NAME.py` is a file for the machines after it."""
    write_data_files(page)
    names = {"__name__": "__main__"}
    for language, text in extract_code_blocks(page):
        if language == "python" and (file := re.match(r"# (\S+\.py)\n", text)):
            write_test_file(text, file[1])
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "yaml" and (machine := re.match(r"machine: (\w+)", text)):
            process = run_cli_subprocess(
                "test" if "\nverifies:" in text else "check", write_test_file(text, f"{machine[1]}.yaml")
            )
            assert (process.returncode, process.stderr) == (0, ""), process.stdout
        elif language == "yaml":
            assert parse_data(text, page.name)


@each_page
def test_commands_and_their_options_exist(page):
    text = page.read_text(encoding="utf-8")
    for name, rest in re.findall(r"(?:^|`)engine ([a-z]+)([^`\n#]*)", text, re.MULTILINE):
        assert name in COMMANDS
        help_text = build_parser(name).format_help()
        assert [option for option in re.findall(r"--[a-z-]+", rest) if option not in help_text] == []


@each_page
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_option_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCUMENTATION_PAGES)
    options = {option for name in COMMANDS for option in re.findall(r"--[a-z-]+", build_parser(name).format_usage())}
    assert [option for option in sorted(options) if option not in text] == []


def test_example_machines_have_no_diagnostics():
    assert (
        run_cli_subprocess(
            "check", "--format", "json", PROJECT_ROOT / "machines", PROJECT_ROOT / "stdlib_tools"
        ).stdout.strip()
        == "[]"
    )


def test_tutorial_transcripts_match_the_actual_output():
    code_blocks = extract_code_blocks(PROJECT_ROOT / "docs/tutorial.md")
    first, fixed, *_ = [text for language, text in code_blocks if text.startswith("machine:")]
    transcripts = [text.splitlines() for language, text in code_blocks if language == "console"]
    for machine, (command_line, *expected_lines) in zip(
        (first, first.replace(".result", ".reslut"), first), transcripts, strict=True
    ):
        write_test_file(machine, "sums.yaml")
        process = run_cli_subprocess(*command_line.split()[2:])
        assert ([line for line in expected_lines if line not in process.stdout], process.stderr) == ([], "")
    assert (
        run_cli_subprocess("test", write_test_file(fixed, "sums.yaml"), "--min-coverage", "100", "--fuzz").returncode
        == 0
    )
