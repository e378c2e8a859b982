"""The documentation pages and their code blocks."""

import re
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
DOCUMENTATION_PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page):
    """Return the language and the content of each fenced code block in `page`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def write_data_files(page):
    """Write each CSV block in `page` to the file that is named just before it."""
    for name, text in re.findall(r"(?s)`(\w+\.csv)`:\n\n```csv\n(.*?)```", page.read_text(encoding="utf-8")):
        Path(name).write_text(text, encoding="utf-8")
