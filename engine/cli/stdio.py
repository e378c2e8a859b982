"""Reserves standard input and output for a protocol."""

import os
from typing import TextIO


def detach_stdio() -> tuple[TextIO, TextIO]:
    """Return standard input and output for the protocol. Tools then read the null device and write to stderr."""
    input_stream = os.fdopen(os.dup(0), encoding="utf-8", errors="replace")
    output_stream = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return input_stream, output_stream
