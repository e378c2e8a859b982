"""The manual that ships in the package, and the Agent Skill and `llms.txt` that are generated from it."""

import re
import shutil
from importlib.resources import files
from pathlib import Path

from engine.language.diagnostics import suggest_name
from engine.language.errors import UsageError
from engine.language.version import VERSION

_PACKAGE_ROOT = Path(str(files("engine.schemas"))).parent  # has the same layout in a checkout and in a wheel
_DOCS_DIRECTORY = _PACKAGE_ROOT / "docs"
_SKILL_TOPIC = "authoring"
_SUMMARY = "LLM agents as YAML machines: checked before they run, tested offline, resumable after a kill."
_SKILL_MARKER = "generator: engine docs"
_SKILL_HEADER = f"""---
name: engine
description: Write, check, test and debug engine machines, which are YAML workflows and LLM agents with the top-level \
keys `machine` and `steps`. Use when creating or editing such a file, or when running the `engine` command.
metadata:
  {_SKILL_MARKER}
  version: "{VERSION}"
---
"""
_CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
_PAGE_LINK_START = re.compile(r"\]\((?=[\w-]+\.md)")


def list_topics() -> list[str]:
    """Return the sorted names of the pages."""
    return sorted(path.stem for path in _DOCS_DIRECTORY.glob("*.md"))


def read_page(topic: str) -> str:
    """Return the Markdown of the page `topic`, which may end in `.md`. Raises `UsageError` if there is none."""
    name = topic.removesuffix(".md")
    if name not in (topics := list_topics()):
        raise UsageError(f"there is no topic `{topic}`: {suggest_name(name, topics, 'topics')}")
    return (_DOCS_DIRECTORY / f"{name}.md").read_text(encoding="utf-8")


def list_headings(topic: str) -> list[str]:
    """Return the title of the page `topic`, followed by the headings of its sections."""
    return re.findall(r"^##? (.+)", _CODE_BLOCK.sub("", read_page(topic)), re.MULTILINE)


def render_llms_txt() -> str:
    """Return an index in the llms.txt format, with links that are relative to the directory of the pages."""
    return f"# engine\n\n> {_SUMMARY}\n\n`engine docs TOPIC` prints the page TOPIC.md.\n\n## Docs\n\n{_render_index()}"


def write_skill(directory: Path) -> None:
    """Write the Agent Skill to `directory`. Raises `UsageError` if it has other content than an earlier such skill."""
    skill_file = directory / "SKILL.md"
    is_generated = skill_file.is_file() and _SKILL_MARKER.encode() in skill_file.read_bytes()
    if not is_generated and directory.exists() and any(directory.iterdir()):
        raise UsageError(f"{directory} is not empty; pass a new directory, such as .claude/skills/engine")
    directory.mkdir(parents=True, exist_ok=True)
    body = _PAGE_LINK_START.sub("](references/", f"{read_page(_SKILL_TOPIC)}\n## Reference\n\n{_render_index()}")
    skill_file.write_text(f"{_SKILL_HEADER}\n{body.replace('](../', '](')}", encoding="utf-8")
    ignore = shutil.ignore_patterns(".*", "__pycache__")
    for source, target in (("docs", "references"), ("machines", "machines")):  # the pages link to `../machines`
        shutil.copytree(
            _PACKAGE_ROOT / source, directory / target, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
    (directory / "references" / "llms.txt").write_text(render_llms_txt(), encoding="utf-8")


def _render_index() -> str:
    lines = []
    for topic in list_topics():
        title, *sections = list_headings(topic)
        lines.append(f"- [{title}]({topic}.md){': ' if sections else ''}{'; '.join(sections)}\n")
    return "".join(lines)
