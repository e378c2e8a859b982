"""Print a page of the manual as Markdown, list the pages, or export them for a coding assistant."""

import argparse
from pathlib import Path

from engine.cli import EXIT_SUCCESS, manual
from engine.language.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine docs` to `parser`."""
    add = parser.add_argument
    add("topic", nargs="?", metavar="TOPIC", help="the page to print (default: list the pages)")
    add("--skill", type=Path, metavar="DIRECTORY", help="write an Agent Skill, such as to .claude/skills/engine")
    add("--llms-txt", action="store_true", help="print an index of the pages in the llms.txt format")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine docs`, and return its exit code."""
    if sum(map(bool, (arguments.topic, arguments.skill, arguments.llms_txt))) > 1:
        raise UsageError("specify only one of TOPIC, --skill and --llms-txt")
    if arguments.skill:
        manual.write_skill(arguments.skill)
        print(f"wrote {arguments.skill / 'SKILL.md'}")
    elif arguments.llms_txt:
        print(manual.render_llms_txt(), end="")
    elif arguments.topic:
        print(manual.read_page(arguments.topic), end="")
    else:
        for topic in manual.list_topics():
            print(f"{topic:14}{manual.list_headings(topic)[0]}")
        print("\n`engine docs TOPIC` prints a page. Start with `tutorial` or `authoring`.")
    return EXIT_SUCCESS
