"""Locates the cursor in the outline of a machine, completing the syntax of a half-written line."""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from engine.language.diagnostics import DiagnosticReport, Position
from engine.lsp.outline import OutlineEntry, parse_outline

MARKER = "__cursor__"  # an identifier, so that it is valid in a key, a value and an expression

_KEY_PREFIX = re.compile(r"(?:^[\s-]*|[{,]\s*)[\w$?]*$")
# A quote opens a scalar only at the start of a value. An unclosed one extends to the end of the line.
_FLOW_TOKEN = re.compile(r"""(?<![^\s\[{,])(?:"(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+'|(?P<open>["']).*)|[\[\]{}]""")
_CLOSING_BRACKETS = frozendict({"[": "]", "{": "}"})


class Cursor(Struct, frozen=True):
    """The machine `text` with `MARKER` at the cursor, which is in the key or the value of `entry`."""

    text: str
    root: OutlineEntry
    entry: OutlineEntry

    @property
    def is_in_key(self) -> bool:
        return self.entry.key is not None and MARKER in self.entry.name


def locate_cursor(path: Path, lines: list[str], position: Position) -> Cursor | None:
    """Return the cursor at `position` in the repair of `lines` with the fewest syntax errors, or None in a comment."""
    best: tuple[int, Cursor] | None = None
    for text in _iter_repairs(lines, position):
        report = DiagnosticReport()
        root = parse_outline(text, str(path), report)
        entries = root.iter_descendants() if root else ()
        entry = next((entry for entry in entries if MARKER in entry.text or (entry.key and MARKER in entry.name)), None)
        if root and entry and (best is None or len(report.diagnostics) < best[0]):
            best = len(report.diagnostics), Cursor(text, root, entry)
        if root and not report.diagnostics:
            break
    return best[1] if best else None


def _iter_repairs(lines: list[str], position: Position) -> Iterator[str]:
    line = lines[position.line - 1]
    prefix = line[: position.column - 1]
    suffix = line[position.column - 1 :]
    closing = _get_closing_text(prefix)
    colons = ["", ": "] if _KEY_PREFIX.search(prefix) else [""]
    repairs = [f"{prefix}{MARKER}{colon}{tail}" for tail in dict.fromkeys([suffix, closing]) for colon in colons]
    for following_lines in (lines[position.line :], []):
        for repair in repairs:
            yield "\n".join([*lines[: position.line - 1], repair, *following_lines])


def _get_closing_text(prefix: str) -> str:
    """Return the quote and the brackets that `prefix` leaves open."""
    stack = []
    for token in _FLOW_TOKEN.finditer(prefix):
        if closing := token["open"] or _CLOSING_BRACKETS.get(token[0]):
            stack.append(closing)
        elif stack[-1:] == [token[0]]:
            stack.pop()
    return "".join(reversed(stack))
