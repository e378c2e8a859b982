"""Completion and hover."""

import re
from collections.abc import Iterable

from lsprotocol import types as lsp
from msgspec import Struct
from msgspec.structs import replace

from engine.language.diagnostics import Position
from engine.lsp.candidates import Candidate, CandidateFinder
from engine.lsp.cursor import Cursor, locate_cursor
from engine.lsp.server import MachineServer, parse_uri
from engine.lsp.symbols import SymbolIndex
from engine.lsp.workspace import Workspace
from engine.tools.linker import MACHINE_SUFFIXES

TRIGGER_CHARACTERS = (".", "/", "|")

_IDENTIFIER = re.compile(r"\w+")
_YAML_WORD = re.compile(r"[\w$./@][\w$./@-]*(?::(?=[\w.])[\w./-]*|(?<=\.py):)*")


class _WordCandidates(Struct, frozen=True):
    """The `word` at the cursor, which may be empty, and what is valid in its position."""

    word: str
    range: lsp.Range
    candidates: dict[str, Candidate]
    has_colon: bool


def complete_word(server: MachineServer, params: lsp.CompletionParams) -> list[lsp.CompletionItem]:
    """Handle `textDocument/completion`."""
    if (result := _find_candidates(server.files, params)) is None:
        return []
    return [
        lsp.CompletionItem(
            name,
            kind=candidate.kind,
            detail=candidate.detail or None,
            documentation=candidate.description or None,
            sort_text=f"{index:05}",
            text_edit=lsp.TextEdit(result.range, f"{name}: " if candidate.is_key and not result.has_colon else name),
        )
        for index, (name, candidate) in enumerate(result.candidates.items())
    ]


def describe_word(server: MachineServer, params: lsp.HoverParams) -> lsp.Hover | None:
    """Handle `textDocument/hover`."""
    result = _find_candidates(server.files, params)
    if not (result and (candidate := result.candidates.get(result.word))):
        return None
    separator = "" if candidate.detail.startswith("(") else ": "
    heading = candidate.detail if candidate.detail.startswith((f"{candidate.name}(", f"{candidate.name} ->")) else ""
    heading = heading or (f"{candidate.name}{separator}{candidate.detail}" if candidate.detail else candidate.name)
    # Plain text, because a description comes from a file, and as Markdown could load a remote image.
    text = f"{heading}\n\n{candidate.description}".strip()
    return lsp.Hover(lsp.MarkupContent(lsp.MarkupKind.PlainText, text), result.range)


def _find_candidates(workspace: Workspace, params: lsp.CompletionParams | lsp.HoverParams) -> _WordCandidates | None:
    path = parse_uri(params.text_document.uri)
    position = workspace.to_position(path, params.position)
    lines = workspace.read_lines(path)
    is_new_file = path.suffix.lower() in MACHINE_SUFFIXES and not any(":" in line for line in lines)
    candidates: Iterable[Candidate]
    if path in workspace.machine_paths or is_new_file:
        if (cursor := locate_cursor(path, lines, position)) is None:
            return None
        finder = CandidateFinder(workspace, path, cursor)
        step = finder.describe_step() if isinstance(params, lsp.HoverParams) else None
        candidates = [step] if step else finder.iter_candidates()
        pattern = _IDENTIFIER if finder.is_in_expression else _YAML_WORD
    else:
        candidates = _list_include_candidates(workspace, lines, position)
        pattern = _IDENTIFIER
    line = lines[position.line - 1]
    column = position.column - 1
    spans = (match.span() for match in pattern.finditer(line) if match.start() <= column <= match.end())
    start, end = next(spans, (column, column))
    by_name: dict[str, Candidate] = {}
    for candidate in candidates:
        by_name.setdefault(candidate.name, candidate)
    word_range = workspace.to_range(lines, replace(position, column=start + 1), end - start)
    return _WordCandidates(line[start:end], word_range, by_name, line.startswith(":", end))


def _list_include_candidates(workspace: Workspace, lines: list[str], position: Position) -> Iterable[Candidate]:
    """Return the candidates in an included template, in the scope of the first machine that includes it."""
    prefix = "\n".join([*lines[: position.line - 1], lines[position.line - 1][: position.column - 1]])
    for machine_path in workspace.list_machine_paths() if "{" in prefix else ():
        index = SymbolIndex(workspace, machine_path)
        entries = (entry for path, entry in index.including_entries.items() if str(path) == position.file)
        if index.root and (entry := next(entries, None)):
            cursor = Cursor(workspace.read_text(machine_path), index.root, entry)
            return CandidateFinder(workspace, machine_path, cursor).iter_expression_candidates(prefix, is_bare=False)
    return []
