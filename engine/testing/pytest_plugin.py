"""A pytest plugin that collects the `verifies` blocks of machine files.

pytest imports this in every project that has engine installed, so the engine is imported only once a machine is found.
"""

import re
from pathlib import Path

import pytest

from engine.language import limits

_SUFFIXES = (".yaml", ".yml")
# The CLI treats a file with either key as a machine. The plugin runs in unrelated projects, so it requires both.
_REQUIRED_KEY_PATTERNS = [rb"""(?m)^["']?%b["']?[ \t]*:""" % key for key in (b"machine", b"verifies")]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Return a collector if `file_path` is a machine file with tests."""
    if file_path.suffix.lower() not in _SUFFIXES or not _has_tests(file_path):
        return None
    # Not a `lazy` import: pytest reads every attribute of a plugin module, which would resolve it.
    from engine.testing.pytest_items import MachineFile

    return MachineFile.from_parent(parent, path=file_path)


def _has_tests(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            content = file.read(limits.FILE_BYTES).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return False
    return b"verifies" in content and all(re.search(pattern, content) for pattern in _REQUIRED_KEY_PATTERNS)
