"""Go to definition, references and rename."""

import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

from lsprotocol import types as lsp
from pygls.exceptions import JsonRpcException

from engine.language.diagnostics import Position
from engine.language.errors import UsageError
from engine.lsp.server import MachineServer, parse_uri
from engine.lsp.symbols import Occurrence, Symbol, SymbolIndex
from engine.lsp.workspace import Workspace
from engine.tools.linker import STANDARD_TOOLS_DIRECTORY

type _PositionParams = lsp.DefinitionParams | lsp.ReferenceParams | lsp.PrepareRenameParams | lsp.RenameParams

_NAME = re.compile(r"[^\W\d][\w-]*")
_YAML_KEYWORDS = ("null", "true", "false")


def find_definition(server: MachineServer, params: lsp.DefinitionParams) -> list[lsp.Location]:
    """Handle `textDocument/definition`."""
    if (occurrence := _find_occurrence(server.files, params)) is None:
        return []
    symbol = occurrence.symbol
    if symbol.kind == "file":
        start = lsp.Range(lsp.Position(0, 0), lsp.Position(0, 0))
        return [lsp.Location(server.files.get_uri(symbol.path), start)] if symbol.path.is_file() else []
    occurrences = _list_occurrences(server.files, symbol, [] if symbol.kind == "function" else [symbol.path])
    return _to_locations(server.files, [item for item in occurrences if item.is_definition])


def find_references(server: MachineServer, params: lsp.ReferenceParams) -> list[lsp.Location]:
    """Handle `textDocument/references`."""
    if (occurrence := _find_occurrence(server.files, params)) is None:
        return []
    occurrences = _list_occurrences(server.files, occurrence.symbol, _list_candidates(server.files, occurrence.symbol))
    include_definition = params.context.include_declaration
    return _to_locations(server.files, [item for item in occurrences if include_definition or not item.is_definition])


def prepare_rename(server: MachineServer, params: lsp.PrepareRenameParams) -> lsp.Range:
    """Handle `textDocument/prepareRename`."""
    return _to_locations(server.files, [_require_renamable(server.files, params)])[0].range


def rename_symbol(server: MachineServer, params: lsp.RenameParams) -> lsp.WorkspaceEdit:
    """Handle `textDocument/rename`. The request fails if the result would have a new error."""
    workspace = server.files
    symbol = _require_renamable(workspace, params).symbol
    new_name = params.new_name
    if new_name == symbol.name:
        return lsp.WorkspaceEdit()
    is_valid = new_name.isidentifier() if symbol.kind in ("step", "function") else _NAME.fullmatch(new_name)
    if not is_valid or new_name.lower() in _YAML_KEYWORDS:
        raise _create_error(f"`{new_name}` is not a valid {symbol.kind} name; use letters, digits and `_`")
    machine_paths = _list_candidates(workspace, symbol)
    for path in machine_paths:
        if SymbolIndex(workspace, path).root is None:
            raise _create_error(f"{path.name} mentions `{symbol.name}` and has a syntax error; correct it first")
    occurrences = _list_occurrences(workspace, symbol, machine_paths)
    texts = _apply_rename(workspace, occurrences, new_name)
    renames = []
    if symbol.kind == "file":
        new_path = symbol.path.with_stem(new_name)
        if new_path.exists(follow_symlinks=False):
            raise _create_error(f"{new_path} already exists")
        texts[new_path] = texts.get(symbol.path) or workspace.read_text(symbol.path)
        renames.append(lsp.RenameFile(workspace.get_uri(symbol.path), new_path.as_uri()))
    if symbol.kind != "file" and not any(item.is_definition for item in occurrences):
        raise _create_error(f"{symbol.path.name} does not define the {symbol.kind} `{symbol.name}`")
    if symbol.kind == "function":  # importing reads the saved file, so the result cannot be checked
        _reject_python_uses(workspace, symbol, new_name)
    else:
        _reject_new_errors(workspace, machine_paths, texts)
    edits: dict[str, list[lsp.TextEdit]] = defaultdict(list)
    for location in _to_locations(workspace, occurrences):
        edits[location.uri].append(lsp.TextEdit(location.range, new_name))
    document_edits = [
        lsp.TextDocumentEdit(lsp.OptionalVersionedTextDocumentIdentifier(uri, server.get_document_version(uri)), items)
        for uri, items in edits.items()
    ]
    return lsp.WorkspaceEdit(document_changes=[*document_edits, *renames])


def _create_error(message: str) -> JsonRpcException:
    return JsonRpcException(message, lsp.LSPErrorCodes.RequestFailed)


def _find_occurrence(workspace: Workspace, params: _PositionParams) -> Occurrence | None:
    path = parse_uri(params.text_document.uri)
    position = workspace.to_position(path, params.position)
    machine_paths = [path] if path in workspace.machine_paths else workspace.list_machine_paths()
    occurrences = (item for machine in machine_paths for item in SymbolIndex(workspace, machine).occurrences)
    return next((item for item in occurrences if item.contains_position(position)), None)


def _require_renamable(workspace: Workspace, params: _PositionParams) -> Occurrence:
    occurrence = _find_occurrence(workspace, params)
    if occurrence is None or occurrence.symbol.kind == "input":
        raise _create_error("only a step, flow, state, tool, MCP server or file can be renamed")
    symbol = occurrence.symbol
    root_directory = workspace.get_root_directory(parse_uri(params.text_document.uri))
    if symbol.path.is_relative_to(STANDARD_TOOLS_DIRECTORY.resolve()) or not symbol.path.is_relative_to(root_directory):
        raise _create_error(f"`{symbol.name}` is defined outside the workspace, in {symbol.path}")
    if symbol.kind == "file" and not (symbol.path.is_file() and symbol.path.stem == symbol.name):
        raise _create_error(f"`{symbol.name}` does not exist, or is a symbolic link")
    return occurrence


def _list_candidates(workspace: Workspace, symbol: Symbol) -> list[Path]:
    """Return the machines that may use `symbol`: those that contain its name or include a template."""
    if symbol.kind not in ("step", "tool", "file", "function"):
        return [symbol.path]
    pattern = re.compile(rf"{re.escape(symbol.name)}(?!\w)|\{{%\W*include")
    return [path for path in workspace.list_machine_paths() if any(map(pattern.search, workspace.read_lines(path)))]


def _list_occurrences(workspace: Workspace, symbol: Symbol, machine_paths: list[Path]) -> list[Occurrence]:
    occurrences = [item for path in machine_paths for item in SymbolIndex(workspace, path).occurrences]
    if symbol.kind == "function" and (position := _find_python_definition(workspace, symbol)):
        occurrences.append(Occurrence(symbol, position, is_definition=True))
    by_position = {item.position: item for item in occurrences if item.symbol == symbol}
    return [by_position[position] for position in sorted(by_position)]


def _find_python_definition(workspace: Workspace, symbol: Symbol) -> Position | None:
    """Return the position of the function or class `symbol`, whose name may be dotted, without importing it."""
    lines = workspace.read_lines(symbol.path)
    try:
        node: ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef = ast.parse("\n".join(lines))
    except SyntaxError, ValueError:
        return None
    position = None
    for name in symbol.name.split("."):
        definitions = {
            child.name: child
            for child in node.body
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        }
        if name not in definitions:
            break
        node = definitions[name]
        if match := re.search(rf"\b{name}\b", lines[node.lineno - 1]):
            position = Position(str(symbol.path), node.lineno, match.start() + 1)
    return position


def _to_locations(workspace: Workspace, occurrences: list[Occurrence]) -> list[lsp.Location]:
    lines = {file: workspace.read_lines(Path(file)) for file in {item.position.file for item in occurrences}}
    return [
        lsp.Location(
            workspace.get_uri(Path(item.position.file)),
            workspace.to_range(lines[item.position.file], item.position, len(item.symbol.name)),
        )
        for item in occurrences
    ]


def _apply_rename(workspace: Workspace, occurrences: list[Occurrence], new_name: str) -> dict[Path, str]:
    """Return the text of each file after the rename of `occurrences`, which are sorted."""
    lines = {file: workspace.read_lines(Path(file)) for file in {item.position.file for item in occurrences}}
    for occurrence in reversed(occurrences):
        position = occurrence.position
        line = lines[position.file][position.line - 1]
        name = occurrence.symbol.name
        if not line.startswith(name, position.column - 1):
            raise _create_error(f"{position}: `{name}` is written with an escape, and cannot be replaced")
        renamed_line = line[: position.column - 1] + line[position.column - 1 :].replace(name, new_name, 1)
        lines[position.file][position.line - 1] = renamed_line
    return {Path(file): "\n".join(file_lines) for file, file_lines in lines.items()}


def _reject_new_errors(workspace: Workspace, machine_paths: list[Path], texts: dict[Path, str]) -> None:
    for path in machine_paths:
        before = workspace.check_machine(path)
        if before.paths.isdisjoint(texts):
            continue
        remaining_counts = Counter((item.position.file, item.position.line, item.code) for item in before.diagnostics)
        for item in workspace.check_machine(path, texts).diagnostics:
            remaining_counts[key := (item.position.file, item.position.line, item.code)] -= 1
            if item.severity == "error" and remaining_counts[key] < 0:
                raise _create_error(f"the rename would cause an error at {item.position}: {item.message}")


def _reject_python_uses(workspace: Workspace, symbol: Symbol, new_name: str) -> None:
    """Fail unless the definition of `symbol` is its only mention in the Python files of its directory."""
    if "." in symbol.name or _find_python_definition(workspace, symbol) is None:
        raise _create_error(f"`{symbol.name}` is not a top-level function or class of {symbol.path.name}")
    try:
        sources = {path: workspace.read_text(path) for path in symbol.path.parent.glob("*.py")}
    except UsageError as error:
        raise _create_error(error.message) from None
    if re.search(rf"\b{new_name}\b", sources[symbol.path]):
        raise _create_error(f"{symbol.path.name} already contains `{new_name}`")
    if sum(len(re.findall(rf"\b{symbol.name}\b", source)) for source in sources.values()) > 1:
        raise _create_error(f"Python code also mentions `{symbol.name}`; rename it with a Python language server")
