"""Code actions that apply the hint of a diagnostic."""

import re
from difflib import SequenceMatcher
from itertools import product

from lsprotocol import types as lsp
from msgspec import Struct
from msgspec.structs import replace

from engine.language.diagnostics import Diagnostic, Position
from engine.language.yaml_errors import UNQUOTED_TEMPLATE
from engine.lsp.commands import TRUST_COMMAND
from engine.lsp.diagnostics import convert_diagnostic
from engine.lsp.server import MachineServer, parse_uri
from engine.lsp.workspace import UNTRUSTED_CODE

_SUGGESTION = re.compile(r"did you mean `([^`]+)`\?")
_EVALUATION_HINT = re.compile(r'write ("\{\{ (.+) \}\}") to evaluate it')
_SECRET_HINT = re.compile(r"declare it: `secrets: \[(\w+)\]`")
_BLOCK_VALUE_PREFIX = re.compile(r" *(?:- +)*(?:[\w?$./-]+: +)?")
_NAME_PATH = re.compile(r"""["']?([\w$./:-]+)""")
_MAX_NAME_PATH_LENGTH = 200
_MIN_SIMILARITY = 0.6


class _QuickFix(Struct, frozen=True):
    title: str
    position: Position
    length: int
    text: str


def list_code_actions(server: MachineServer, params: lsp.CodeActionParams) -> list[lsp.CodeAction]:
    """Handle `textDocument/codeAction`, with the fixes for the diagnostics on the selected lines."""
    server.publish_diagnostics()  # a pending edit may have moved them
    uri = params.text_document.uri
    path = parse_uri(uri)
    lines = server.files.read_lines(path)
    actions = []
    for diagnostic in server.diagnostics.get_diagnostics(path):
        if not params.range.start.line <= diagnostic.position.line - 1 <= params.range.end.line:
            continue
        action = lsp.CodeAction("", lsp.CodeActionKind.QuickFix, [convert_diagnostic(server.files, lines, diagnostic)])
        if diagnostic.code == UNTRUSTED_CODE:
            action.title = f"Trust {server.files.get_root_directory(path)} and import its Python tools"
            action.command = lsp.Command(action.title, TRUST_COMMAND, arguments=[uri])
        elif fix := _find_fix(diagnostic, lines):
            edit = lsp.TextEdit(server.files.to_range(lines, fix.position, fix.length), fix.text)
            action.title = fix.title
            action.edit = lsp.WorkspaceEdit({uri: [edit]})
            action.is_preferred = True
        else:
            continue
        actions.append(action)
    return actions


def _find_fix(diagnostic: Diagnostic, lines: list[str]) -> _QuickFix | None:
    position = diagnostic.position
    line = lines[position.line - 1]
    text = line[position.column - 1 :].rstrip()
    if suggestion := _SUGGESTION.search(diagnostic.hint):
        return _replace_name(position, text, suggestion[1])
    if (evaluation := _EVALUATION_HINT.match(diagnostic.hint)) and text.startswith(evaluation[2]):
        return _QuickFix(f"Change to {evaluation[1]}", position, len(evaluation[2]), _quote_scalar(evaluation[1][1:-1]))
    if secret := _SECRET_HINT.match(diagnostic.hint):
        return _declare_secret(position, lines, secret[1])
    if diagnostic.code == "syntax" and diagnostic.message.endswith(("needs quotes", "the end of a key")):
        if _BLOCK_VALUE_PREFIX.fullmatch(line[: position.column - 1]):
            is_template = diagnostic.message == UNQUOTED_TEMPLATE[0]
            value = re.sub(r"(?<=\}\})\s+#.*", "", text) if is_template else text
        elif template := re.match(r"\{\{.*?\}\}(?=\s*[,\]}])", text):  # in a flow collection
            value = template[0]
        else:
            return None
        return _QuickFix("Quote the value", position, len(value), _quote_scalar(value))
    return None


def _replace_name(position: Position, text: str, suggestion: str) -> _QuickFix | None:
    """Replace the part of the name at the start of `text` that `suggestion` is for, such as `glb` in `std/glb`."""
    if (path := _NAME_PATH.match(text[:_MAX_NAME_PATH_LENGTH])) is None:
        return None
    words = [word.span() for word in re.compile(r"[\w$]+").finditer(text, *path.span(1))]
    spans = [(start, end) for (start, _), (_, end) in product(words, words) if start < end]
    similarities = {
        (start, end): SequenceMatcher(None, text[start:end].casefold(), suggestion.casefold()).ratio()
        for start, end in spans
        if text[start:end] != suggestion
    }
    if not similarities:
        return None
    start, end = max(similarities, key=similarities.__getitem__)
    if similarities[start, end] < _MIN_SIMILARITY:  # a synonym, such as `prompt` for `ask`
        start, end = words[0]
    title = f"Change `{text[start:end]}` to `{suggestion}`"
    return _QuickFix(title, replace(position, column=position.column + start), end - start, suggestion)


def _declare_secret(position: Position, lines: list[str], name: str) -> _QuickFix | None:
    title = f"Declare the secret `{name}`"
    for number, line in enumerate(lines, 1):
        if line.startswith("secrets:"):
            opening = re.match(r"secrets: *\[", line)
            return opening and _QuickFix(title, Position(position.file, number, opening.end() + 1), 0, f"{name}, ")
    number = next((number for number, line in enumerate(lines, 1) if line.startswith("steps:")), 0)
    return _QuickFix(title, Position(position.file, number, 1), 0, f"secrets: [{name}]\n") if number else None


def _quote_scalar(text: str) -> str:
    return f'"{text}"' if not re.search(r'["\\]', text) else "'" + text.replace("'", "''") + "'"
