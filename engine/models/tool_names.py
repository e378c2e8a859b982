"""Conversion of tool names to the form that providers accept."""

import re
from functools import lru_cache
from zlib import crc32

_MAX_NAME_LENGTH = 64


@lru_cache(maxsize=4096)
def sanitize_tool_name(name: str) -> str:
    """Return `name` as 1 to 64 characters of `[A-Za-z0-9_-]`, with a checksum suffix if it had to change.

    The result does not depend on the other tools of a request, so it also matches earlier calls in a history.
    """
    sanitized_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if sanitized_name == name and 0 < len(name) <= _MAX_NAME_LENGTH:
        return name
    checksum = f"_{crc32(name.encode()):08x}"
    return sanitized_name[len(checksum) - _MAX_NAME_LENGTH :] + checksum
