"""Finds every definition and use of a name in one machine and in the templates that it includes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from jinja2 import TemplateSyntaxError
from jinja2.lexer import Token
from msgspec import Struct

from engine.language.diagnostics import Position
from engine.language.document import ScalarNode, YamlNode
from engine.language.errors import UsageError
from engine.language.expressions.lexer import iter_tokens
from engine.language.expressions.positions import ScalarSource, SourceExcerpt, TemplateSource, TokenLocation
from engine.lsp.outline import OutlineEntry, parse_outline
from engine.lsp.workspace import Workspace, resolve_path
from engine.runtime.agent.handoff_graph import TRANSFER_TOOL_PREFIX
from engine.tools.linker import MACHINE_SUFFIXES, STANDARD_TOOLS_DIRECTORY
from engine.tools.references import PACKAGE_PREFIX, UnresolvedToolError, find_package_file

type SymbolKind = Literal["step", "flow", "state", "tool", "server", "input", "file", "function"]

_TEST_DEFINITIONS = ("case", "eval")
_TEST_SECTIONS = ("verifies", "evals")


class Symbol(Struct, frozen=True):
    """Something named `name` in the file `path`. The name of a file is its stem."""

    kind: SymbolKind
    name: str
    path: Path
    scope: Position | None = None  # of a state: its `states` mapping


class Occurrence(Struct, frozen=True):
    """The name of `symbol` at `position`. For a file, `extent` is the start and the length of the whole reference."""

    symbol: Symbol
    position: Position
    is_definition: bool = False
    extent: tuple[Position, int] | None = None

    def contains_position(self, position: Position) -> bool:
        """Return whether the cursor at `position` is on this occurrence."""
        start, length = self.extent or (self.position, len(self.symbol.name))
        return (start.file, start.line) == (position.file, position.line) and (
            0 <= position.column - start.column <= length
        )


class SymbolIndex:
    """The `occurrences` of symbols in the machine at `path`. It executes no Python code."""

    def __init__(self, workspace: Workspace, path: Path, root: OutlineEntry | None = None) -> None:
        self.path = path
        self.occurrences: list[Occurrence] = []
        self.including_entries: dict[Path, OutlineEntry] = {}  # the first value that includes each template
        self._workspace = workspace
        self._steps: dict[str, OutlineEntry] = {}
        self._tools: dict[str, Symbol] = {}  # by the name that a model or a test uses
        self._states: dict[str, list[Symbol]] = defaultdict(list)
        with suppress(UsageError):
            root = root or parse_outline(workspace.read_text(path), str(path))
        self.root = root
        entries = list(root.iter_descendants()) if root else []
        for entry in entries:
            self._index_definition(entry)
        for entry in entries:
            self._index_key(entry)
            if isinstance(entry.node, ScalarNode) and entry.text:
                self._index_scalar(entry, _create_source(entry.node))
        self.occurrences = list(dict.fromkeys(self.occurrences))  # a YAML alias repeats its anchor's

    def list_definitions(self, *kinds: SymbolKind) -> list[Symbol]:
        """Return the symbols of `kinds` that the machine defines."""
        return [item.symbol for item in self.occurrences if item.is_definition and item.symbol.kind in kinds]

    def list_stub_names(self) -> list[str]:
        """Return the step ids and tool names that a test can stub."""
        return list(self._steps | self._tools)

    def _add_name(self, kind: SymbolKind, node: YamlNode, is_definition: bool = False) -> None:
        if isinstance(node, ScalarNode) and node.text:
            name = node.text.removesuffix("?")
            self._add_occurrence(Symbol(kind, name, self.path), _create_source(node), 0, is_definition)

    def _add_occurrence(self, symbol: Symbol, source: TemplateSource, offset: int, is_definition: bool = False) -> None:
        self.occurrences.append(Occurrence(symbol, source.get_position(offset), is_definition))

    def _index_definition(self, entry: OutlineEntry) -> None:
        parent = entry.parent
        if parent is None:
            return
        if entry.has_role("step", "id"):
            self._steps[entry.text] = parent
            self._add_name("step", entry.node, is_definition=True)
        elif entry.key and parent.has_role("step", "states"):
            symbol = Symbol("state", entry.name, self.path, parent.node.position)
            self._states[entry.name].append(symbol)
            self._add_occurrence(symbol, _create_source(entry.key), 0, is_definition=True)
        elif entry.key and parent.key and parent.has_role("step", "tools"):
            self._tools[entry.name] = Symbol("tool", entry.name, self.path)
            self._add_name("tool", entry.key, is_definition=True)
        elif entry.key and parent.key and parent.parent is self.root:
            kinds: dict[str, SymbolKind] = {"flows": "flow", "mcp": "server", "inputs": "input"}
            if parent.name in kinds:
                self._add_name(kinds[parent.name], entry.key, is_definition=True)
        if isinstance(entry.node, ScalarNode) and is_reference(entry):
            symbol_or_none = self._index_reference(_create_source(entry.node), 0, entry.text)
            if symbol_or_none:
                self._tools.setdefault(symbol_or_none.name, symbol_or_none)

    def _index_reference(self, source: TemplateSource, offset: int, reference: str) -> Symbol | None:
        """Index the tool `reference`, which is at `offset` in `source`."""
        module, colon, name = reference.rpartition(":")
        if reference.lower().endswith(MACHINE_SUFFIXES):
            return self._index_file(source, offset, reference)
        if reference.startswith("mcp/"):
            self._add_occurrence(Symbol("server", reference.split("/")[1], self.path), source, offset + len("mcp/"))
            return None
        if reference.startswith("std/"):
            name = reference.removeprefix("std/")
            symbol = Symbol("file", name, resolve_path(STANDARD_TOOLS_DIRECTORY / f"{name}.yaml"))
        elif colon and "\0" not in module:
            file = module if module.endswith(".py") else f"{module.replace('.', '/')}.py"
            symbol = Symbol("function", name, resolve_path(self.path.parent / file))
        else:
            return None
        self._add_reference(symbol, source, offset, reference, len(reference) - len(name))
        return symbol

    def _index_file(self, source: TemplateSource, offset: int, reference: str) -> Symbol | None:
        try:
            is_packaged = reference.startswith(PACKAGE_PREFIX)
            path = find_package_file(reference) if is_packaged else os.path.normpath(self.path.parent / reference)
            symbol = Symbol("file", Path(path).stem, resolve_path(path))
        except UnresolvedToolError, ValueError:
            return None
        self._add_reference(symbol, source, offset, reference, reference.rfind("/") + 1)
        return symbol

    def _add_reference(self, symbol: Symbol, source: TemplateSource, offset: int, text: str, name_offset: int) -> None:
        extent = source.get_position(offset), len(text)
        self.occurrences.append(Occurrence(symbol, source.get_position(offset + name_offset), extent=extent))

    def _index_key(self, entry: OutlineEntry) -> None:
        if not (entry.key and (parent := entry.parent) and parent.owner):
            return
        if is_test_key(parent, "assuming"):
            self._index_stub_name(entry.name, _create_source(entry.key))
        elif is_test_key(parent, "given") and parent.section == "verifies":
            self._add_name("input", entry.key)
        elif parent.has_role("step", "when"):
            subject = re.fullmatch(r"\W*steps\.(\w+)\.state\W*", parent.owner.get_child_text("match"))
            if subject:
                self._index_state(self._steps.get(subject[1]), entry.name, _create_source(entry.key), 0)
        elif is_test_key(parent, "expect") and (steps := self.root and self.root.find_child("steps")):
            last_step = steps if "step" in steps.definitions and steps.find_child("parallel") else None
            if entry.name in _list_branch_ids(last_step or next(reversed(steps.children), None)):
                self._add_name("step", entry.key)

    def _index_scalar(self, entry: OutlineEntry, source: TemplateSource) -> None:
        owner_name = entry.owner.name if entry.owner else ""
        if entry.has_role("step", "run"):
            self._add_name("flow", entry.node)
        elif entry.has_role("step", "handoffs") and not is_reference(entry):
            self._add_name("step", entry.node)
        elif state_step := find_states_step(entry):
            self._index_state(state_step, entry.text, source, 0)
        elif is_test_key(entry, "real") or (entry.name == "step" and owner_name == "expect_error"):
            self._index_stub_name(entry.text, source)
        elif entry.name == "tool" and owner_name == "$call":
            self._index_called_tool(source)
        elif (entry.name == "state" and entry.owner and is_test_key(entry.owner, "expect")) or (
            entry.section == "outputs" and entry.has_role("type", "enum") and owner_name == "state"
        ):
            self._index_final_state(entry.text, source, 0)
        elif entry.has_role("type", "$ref") and (file := entry.text.partition("#")[0]) and "://" not in file:
            self._index_file(source, 0, file)
        elif is_template(entry):
            self._index_template(entry, source, entry.is_bare_expression)

    def _index_state(self, step: OutlineEntry | None, name: str, source: TemplateSource, offset: int) -> None:
        if states := step and step.find_child("states"):
            self._add_occurrence(Symbol("state", name, self.path, states.node.position), source, offset)

    def _index_final_state(self, name: str, source: TemplateSource, offset: int) -> None:
        """Index a value of the result's `state` field, unless several steps have a state called `name`."""
        if len(states := self._states.get(name, [])) == 1:
            self._add_occurrence(states[0], source, offset)

    def _index_called_tool(self, source: TemplateSource) -> None:
        target = source.text.removeprefix(TRANSFER_TOOL_PREFIX)
        if source.text in self._tools:
            self._add_occurrence(self._tools[source.text], source, 0)
        elif target != source.text and (symbol := self._find_stub_target(target)):
            self._add_occurrence(symbol, source, len(TRANSFER_TOOL_PREFIX))

    def _find_stub_target(self, name: str) -> Symbol | None:
        return Symbol("step", name, self.path) if name in self._steps else self._tools.get(name)

    def _index_stub_name(self, name: str, source: TemplateSource, offset: int = 0) -> None:
        """Index a step id or a tool name, or `outer.inner` for one in the machine that `outer` calls."""
        outer, *inner_names = name.split(".")
        if (symbol := self._find_stub_target(outer)) is None:
            return
        self._add_occurrence(symbol, source, offset)
        reference = self._steps[outer].get_child_text("call") if outer in self._steps else ""
        if inner_names and (callee := self._tools.get(Path(reference).stem, symbol)).kind == "file":
            for kind in ("step", "tool"):  # which one is known only to the callee's index
                self._add_occurrence(Symbol(kind, inner_names[0], callee.path), source, offset + len(outer) + 1)

    def _index_template(self, entry: OutlineEntry, source: TemplateSource, is_bare: bool) -> None:
        tokens: list[Token] = []
        with suppress(TemplateSyntaxError):  # the tokens before the error are kept
            tokens.extend(iter_tokens(source, is_bare))
        for index, token in enumerate(tokens):
            previous_type = tokens[index - 1].type if index else None
            if previous_type == "block_begin" and token.test("name:include"):
                for path_token in tokens[index + 1 : index + 2]:
                    self._index_include(entry, source, path_token)
            elif token.type == "name" and previous_type != "dot":
                self._index_access(entry, source, token.value, tokens[index + 1 : index + 10])

    def _index_access(self, entry: OutlineEntry, source: TemplateSource, root: str, tokens: list[Token]) -> None:
        """Index the fields that `tokens` select from the variable `root`."""
        fields = list(_iter_field_tokens(tokens))
        if not fields:
            return
        name = fields[0].value
        if root == "input":
            self._add_occurrence(Symbol("input", name, self.path), source, _get_name_offset(fields[0]))
        elif root == "calls" and entry.section in _TEST_SECTIONS:
            self._index_stub_name(name, source, _get_name_offset(fields[0]))
        elif root == "steps":
            self._add_occurrence(Symbol("step", name, self.path), source, _get_name_offset(fields[0]))
            for field in fields[1:]:
                if field.value not in _list_branch_ids(self._steps.get(name)):
                    break
                name = field.value
                self._add_occurrence(Symbol("step", name, self.path), source, _get_name_offset(field))
        match tokens[2 * len(fields) :]:
            case [Token(type="eq" | "ne"), Token(type="string") as literal, *_]:
                path = [root, *(field.value for field in fields)]
                self._index_comparison(path, literal.value, source, _get_name_offset(literal))

    def _index_comparison(self, path: list[str], literal: str, source: TemplateSource, offset: int) -> None:
        """Index the string `literal`, if the access `path` that it is compared with holds a state or a step id."""
        match path:
            case ["steps", step_id, "state"]:
                self._index_state(self._steps.get(step_id), literal, source, offset)
            case ["output", "state"]:
                self._index_final_state(literal, source, offset)
            case [*_, "error", "step"]:
                self._index_stub_name(literal, source, offset)

    def _index_include(self, entry: OutlineEntry, source: TemplateSource, token: Token) -> None:
        symbol = self._index_file(source, _get_name_offset(token), token.value) if token.type == "string" else None
        if symbol and symbol.path not in self.including_entries:
            self.including_entries[symbol.path] = entry
            with suppress(UsageError):
                text = self._workspace.read_text(symbol.path)
                excerpt = SourceExcerpt(Position(str(symbol.path), 1, 1), text)
                self._index_template(entry, TemplateSource(text, excerpt), is_bare=False)


def is_test_key(entry: OutlineEntry, name: str) -> bool:
    """Return whether `entry` is under the key `name` of a test or an eval."""
    return any(entry.has_role(definition, name) for definition in _TEST_DEFINITIONS)


def is_reference(entry: OutlineEntry) -> bool:
    """Return whether the scalar `entry` names a tool, a machine or a Python object."""
    if entry.name == "handoffs" or (entry.name == "call" and entry.owner and entry.owner.name == "handoffs"):
        return entry.name == "call" or entry.text.lower().endswith(MACHINE_SUFFIXES)
    is_judge = entry.has_role("judge", "call")
    return is_judge or not entry.definitions.isdisjoint({"reference", "fields"}) or entry.has_role("case", "deps")


def is_template(entry: OutlineEntry) -> bool:
    """Return whether the scalar `entry` is evaluated, as an expression or a template."""
    is_literal = entry.section == "verifies" or (entry.name == "description" and bool(entry.schemas))
    return "expression" in entry.definitions or (not is_literal and "{" in entry.text)


def find_states_step(entry: OutlineEntry) -> OutlineEntry | None:
    """Return the `states` step, if the scalar `entry` names one of its states."""
    if entry.has_role("step", "start") or entry.has_role("state", "next") or entry.has_role("transition", "to"):
        return next(ancestor for ancestor in entry.iter_ancestors() if "step" in ancestor.definitions)
    return None


def _create_source(node: ScalarNode) -> TemplateSource:
    return ScalarSource(node.text, SourceExcerpt(node.position, node.raw))


def _list_branch_ids(step: OutlineEntry | None) -> list[str]:
    parallel = step and step.find_child("parallel")
    return [branch.get_child_text("id") for branch in parallel.children] if parallel else []


def _iter_field_tokens(tokens: list[Token]) -> Iterator[Token]:
    """Yield the name in each leading `.name` or `['name']` of `tokens`."""
    match tokens:
        case [Token(type="dot"), Token(type="name") as field, *rest] | [
            Token(type="lbracket"),
            Token(type="string") as field,
            Token(type="rbracket"),
            *rest,
        ]:
            yield field
            yield from _iter_field_tokens(rest)


def _get_name_offset(token: Token) -> int:
    assert isinstance(token.lineno, TokenLocation)
    return token.lineno.offset + (token.type == "string")
