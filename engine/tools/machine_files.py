"""Distinguishes machines from other YAML files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
lazy import difflib

from engine.language import limits
from engine.tools.linker import MACHINE_SUFFIXES

# Either key identifies a machine, so that a typo in one of them cannot hide the file from `check` and `test`.
_MACHINE_KEY = re.compile(
    rb"""^(\xef\xbb\xbf)?(\{\s*)?["']?(machine|verifies)["']?\s*:""", re.MULTILINE | re.IGNORECASE
)
_TOP_LEVEL_KEY = re.compile(rb"^(\w+) *:", re.MULTILINE)
_EXCLUDED_DIRECTORIES = ("node_modules", "__pycache__", "site-packages", "build")


def iter_machine_files(root: Path) -> Iterator[Path]:
    """Yield the machine files below `root`, except those in hidden and generated directories."""
    for parent, directories, filenames in os.walk(root):
        directories[:] = sorted(name for name in directories if name[0] != "." and name not in _EXCLUDED_DIRECTORIES)
        files = (Path(parent, name) for name in sorted(filenames) if name.lower().endswith(MACHINE_SUFFIXES))
        yield from (file for file in files if file.is_file() and _is_machine_file(file))


def _is_machine_file(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            content = stream.read(limits.FILE_BYTES)
    except OSError:
        return True  # loading it reports the error
    return is_machine_source(content)


def is_machine_source(content: bytes) -> bool:
    """Return whether the YAML file with `content` is a machine."""
    # A UTF-16 file matches too, so that loading it reports the encoding error.
    content = content.replace(b"\0", b"").removeprefix(b"\xff\xfe")
    return bool(_MACHINE_KEY.search(content)) or _has_misspelled_machine_key(content)


def _has_misspelled_machine_key(content: bytes) -> bool:
    """`steps` alone identifies no machine, because CI configurations have that key too."""
    keys = [key.decode() for key in _TOP_LEVEL_KEY.findall(content)]
    return "steps" in keys and bool(difflib.get_close_matches("machine", keys, cutoff=0.8))
