"""`engine docs`, and the files that it generates."""

import re
from pathlib import Path

import yaml

from support.commands import run_cli
from support.pages import PROJECT_ROOT


def test_every_page_is_listed_printed_and_indexed():
    listing, index = run_cli("docs").out, run_cli("docs", "--llms-txt").out
    assert index.startswith("# engine\n\n> ")
    for page in (PROJECT_ROOT / "docs").glob("*.md"):
        assert re.search(rf"^{page.stem} ", listing, re.MULTILINE)
        assert f"]({page.name})" in index
        assert run_cli("docs", page.stem).out == page.read_text(encoding="utf-8")


def test_unknown_topic_gets_a_suggestion():
    result = run_cli("docs", "langauge")
    assert (result.code, "did you mean `language`?" in result.err) == (2, True)
    assert run_cli("docs", "../README").code == 2


def test_skill_has_front_matter_and_valid_links_and_can_be_regenerated():
    directory = Path("skills/engine")
    assert [run_cli("docs", "--skill", directory).code for _ in range(2)] == [0, 0]
    _, header, body = (directory / "SKILL.md").read_text(encoding="utf-8").split("---\n", 2)
    assert yaml.safe_load(header)["name"] == "engine"
    targets = re.findall(r"\]\(([^)#]+)", body)
    assert "references/language.md" in targets
    assert [target for target in targets if not (directory / target).exists()] == []
    assert (directory / "references/llms.txt").read_text(encoding="utf-8") == run_cli("docs", "--llms-txt").out


def test_skill_does_not_overwrite_other_files():
    Path("SKILL.md").write_text("mine")
    result = run_cli("docs", "--skill", ".")
    assert (result.code, "is not empty" in result.err, Path("SKILL.md").read_text()) == (2, True, "mine")
