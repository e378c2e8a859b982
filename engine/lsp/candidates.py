"""The names that can be written at the cursor. Completion lists them, and hover describes the one that is there."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from lsprotocol.types import CompletionItemKind
from msgspec import Struct

from engine.analysis import names
from engine.analysis.schemas import get_declared_type
from engine.analysis.signatures import get_signature_types
from engine.analysis.types import Type
from engine.language.expressions import FILTERS, FUNCTIONS, METHODS, TESTS
from engine.language.expressions.builtins import Builtin
from engine.language.parser.steps import COMMON_KEYS, VERBS
from engine.language.validation import SchemaValidator
from engine.language.values import Json, to_text
from engine.lsp.cursor import MARKER, Cursor
from engine.lsp.outline import OutlineEntry, expand_schemas
from engine.lsp.scopes import TypeQuery, format_type
from engine.lsp.symbols import SymbolIndex, SymbolKind, find_states_step, is_reference, is_template, is_test_key
from engine.lsp.workspace import Workspace
from engine.runtime.program import Program
from engine.tools.linker import list_standard_tools
from engine.tools.machine_files import is_machine_source

_OPEN_TAG = re.compile(r"\{[{%]((?:(?!\{[{%]|[%}]\}).)*)\Z", re.DOTALL)
_CLOSED_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_EXPRESSION_END = re.compile(r"""(?P<operator>\.|\|\s*|\bis\s+(?:not\s+)?|[=!]=\s*['"])?\w*\Z""")
_FUNCTION_DEFINITION = re.compile(r"^(?:async +)?def +([^\W_]\w*)", re.MULTILINE)


class Candidate(Struct, frozen=True):
    """A name, with its type or signature as `detail`."""

    name: str
    kind: CompletionItemKind
    detail: str = ""
    description: str = ""
    is_key: bool = False


class CandidateFinder:
    """Lists the candidates at `cursor`, in the machine at `path`."""

    def __init__(self, workspace: Workspace, path: Path, cursor: Cursor) -> None:
        self._workspace = workspace
        self._path = path
        self._cursor = cursor
        self._entry = cursor.entry

    @cached_property
    def _program(self) -> Program | None:
        return self._workspace.link_machine(self._path, self._cursor.text)

    @cached_property
    def _symbols(self) -> SymbolIndex:
        return SymbolIndex(self._workspace, self._path, self._cursor.root)

    @property
    def is_in_expression(self) -> bool:
        if self._cursor.is_in_key or not is_template(self._entry):
            return False
        return self._entry.is_bare_expression or bool(_OPEN_TAG.search(self._entry.text.partition(MARKER)[0]))

    def iter_candidates(self) -> Iterator[Candidate]:
        """Yield the keys, the values or the members of an expression that are valid at the cursor."""
        entry = self._entry
        if self.is_in_expression:
            yield from self.iter_expression_candidates(entry.text.partition(MARKER)[0], entry.is_bare_expression)
        elif self._cursor.is_in_key and entry.parent:
            yield from self._iter_keys(entry.parent)
        else:
            yield from self._iter_values(entry)
            if not entry.key or entry.key.position.line < entry.node.position.line:  # it may become a mapping
                yield from self._iter_keys(entry)

    def iter_expression_candidates(self, prefix: str, is_bare: bool) -> Iterator[Candidate]:
        """Yield what can follow the template or expression `prefix`, in the scope of the cursor."""
        tag = _OPEN_TAG.search(prefix)
        if not (self._program and (is_bare or tag)):
            return
        code = tag[1] if tag and not is_bare else prefix
        suffix_match = _EXPRESSION_END.search(code)
        assert suffix_match  # every part of the pattern is optional
        operator = suffix_match["operator"] or ""
        head = code[: suffix_match.start()].rstrip()
        if re.search("['\"]", _CLOSED_STRING.sub("", head)):  # the cursor is in a string
            return
        query = TypeQuery(self._program, [entry.node.position for entry in self._entry.iter_ancestors()])
        if self._entry.section in ("verifies", "evals"):
            query.bind_test_variables(self._symbols.list_stub_names(), self._entry.section == "evals")
        query.bind_template_variables(prefix)
        receiver = _find_receiver(head)
        if operator == ".":
            receiver_type = query.infer_expression(receiver)
            yield from _iter_fields(receiver_type.fields)
            if re.fullmatch(r"steps\.\w+", receiver):
                yield from _iter_fields({"error": names.ERROR_TYPE})
            elif receiver not in names.NAMESPACES and not receiver_type.fields:
                yield from _iter_builtins(METHODS, CompletionItemKind.Method, receiver_type)
        elif operator.startswith("|"):
            is_filter_result = head.removesuffix(receiver).rstrip().endswith("|")
            subject_type = None if is_filter_result else query.infer_expression(receiver)
            yield from _iter_builtins(FILTERS, CompletionItemKind.Function, subject_type)
        elif operator.startswith("is"):
            yield from _iter_builtins(TESTS, CompletionItemKind.Function, None)
        elif operator:
            yield from _iter_choices(query.infer_expression(receiver).values or ())
        else:
            for name, variable_type in query.get_variables().items():
                yield Candidate(name, CompletionItemKind.Variable, format_type(variable_type))
            for name, function in FUNCTIONS.items():
                yield Candidate(name, CompletionItemKind.Function, function.format_usage(0))

    def describe_step(self) -> Candidate | None:
        """Return the step whose `id` the cursor is on, with its output type."""
        if not (self._entry.has_role("step", "id") and self._program):
            return None
        output_type = TypeQuery(self._program, []).step_types.get(self._entry.text)
        name = self._entry.text.replace(MARKER, "")
        return Candidate(name, CompletionItemKind.Variable, format_type(output_type)) if output_type else None

    def _iter_keys(self, mapping: OutlineEntry) -> Iterator[Candidate]:
        used_keys = {child.name for child in mapping.children}
        if validator := self._find_validator(mapping):
            field_types = get_declared_type(validator).fields
            for name, schema in validator.properties.items():
                if name not in used_keys:
                    detail = format_type(field_types[name]) if name in field_types else "any"
                    detail += "" if name in validator.required else " (optional)"
                    description = schema.get("description", "") if isinstance(schema, dict) else ""
                    yield Candidate(name, CompletionItemKind.Field, detail, description, is_key=True)
        elif is_test_key(mapping, "assuming"):
            for name in self._symbols.list_stub_names():
                yield Candidate(name, CompletionItemKind.Reference, is_key=True)
        elif mapping.has_role("step", "when") and mapping.owner and self._program:
            query = TypeQuery(self._program, [mapping.owner.node.position])
            for choice in _iter_choices(query.infer_expression(mapping.owner.get_child_text("match")).values or ()):
                if choice.name not in used_keys:
                    yield Candidate(choice.name, choice.kind, is_key=True)
        allowed_keys = _list_step_keys(used_keys) if "step" in mapping.definitions else None
        for schema in mapping.schemas:
            for name, value_schema in schema.get("properties", {}).items():
                if name not in used_keys and (allowed_keys is None or name in allowed_keys):
                    descriptions = (part.get("description") for part in expand_schemas([value_schema]))
                    description = next(filter(None, descriptions), "")
                    yield Candidate(name, CompletionItemKind.Property, "", description, is_key=True)

    def _find_validator(self, mapping: OutlineEntry) -> SchemaValidator | None:
        """Return the declared fields that are the keys of `mapping`: arguments, inputs or outputs."""
        if mapping.name == "with" and mapping.owner and mapping.schemas and self._program:
            callee = self._workspace.resolve_tool(mapping.owner.get_child_text("call"), self._program)
            return callee.inputs if callee else None
        if is_test_key(mapping, "given") and self._program:
            return self._program.inputs
        if (is_test_key(mapping, "expect") or mapping.has_role("step", "return")) and self._program:
            return self._program.outputs
        return None

    def _iter_values(self, entry: OutlineEntry) -> Iterator[Candidate]:
        if entry.has_role("step", "run"):
            yield from self._iter_symbols("flow")
        elif entry.has_role("step", "handoffs"):
            yield from self._iter_symbols("step")
        elif (step := find_states_step(entry)) and (states := step.find_child("states")):
            yield from (Candidate(state.name, CompletionItemKind.Reference, "state") for state in states.children)
        elif is_test_key(entry, "real"):
            yield from (Candidate(name, CompletionItemKind.Reference) for name in self._symbols.list_stub_names())
        elif "reference" in entry.definitions or (entry.name == "call" and is_reference(entry)):
            yield from self._iter_tools(entry.text.replace(MARKER, ""))
        elif entry.owner and (validator := self._find_validator(entry.owner)):
            if field_type := get_declared_type(validator).fields.get(entry.name):
                yield from _iter_choices(
                    field_type.values or ((True, False) if field_type.kinds == {"boolean"} else ())
                )
        else:
            if "model" in entry.definitions and (aliases := self._cursor.root.find_child("models")):
                yield from _iter_choices([alias.name for alias in aliases.children])
            for schema in entry.schemas:
                yield from _iter_choices([*schema.get("enum", ()), *schema.get("examples", ())])
                yield from _iter_choices([schema["const"]] if "const" in schema else [])
                yield from _iter_choices(
                    [True, False] if schema.get("type") in ("boolean", ["boolean", "object"]) else []
                )

    def _iter_symbols(self, kind: SymbolKind) -> Iterator[Candidate]:
        for symbol in self._symbols.list_definitions(kind):
            yield Candidate(symbol.name, CompletionItemKind.Reference, kind)

    def _iter_tools(self, current_reference: str) -> Iterator[Candidate]:
        """Yield the tools. Of the local ones only `current_reference` is resolved, since that may import a module."""
        standard_references = [f"std/{name}" for name in list_standard_tools()]
        for reference in [*standard_references, current_reference]:
            if self._program and (tool := self._workspace.resolve_tool(reference, self._program)):
                inputs = get_declared_type(tool.inputs).fields
                parameters = (
                    f"{name}{'' if name in tool.inputs.required else '?'}: {format_type(field, 1)}"
                    for name, field in inputs.items()
                )
                signature = f"({', '.join(parameters)}) -> {format_type(get_declared_type(tool.outputs))}"
                yield Candidate(reference, CompletionItemKind.Function, signature, tool.description)
        for server in self._symbols.list_definitions("server"):
            yield Candidate(f"mcp/{server.name}", CompletionItemKind.Module, "MCP server")
        directory = self._path.parent
        if current_reference.startswith("std/"):
            return
        with suppress(ValueError):  # a NUL in the reference
            prefix = current_reference.rpartition("/")[0] or "."
            for path in sorted((directory / prefix).glob("*.y*ml")):
                if path != self._path and is_machine_source("\n".join(self._workspace.read_lines(path)).encode()):
                    yield Candidate(f"{prefix}/{path.name}", CompletionItemKind.File, "machine")
            for path in sorted((directory / prefix).glob("*.py")):
                for name in _FUNCTION_DEFINITION.findall("\n".join(self._workspace.read_lines(path))):
                    yield Candidate(f"{prefix}/{path.name}:{name}", CompletionItemKind.Function, "Python function")


def _list_step_keys(used_keys: set[str]) -> set[str]:
    """Return the keys of the verbs that accept all the known ones of `used_keys`. Without a verb, only the verbs."""
    verbs = used_keys.intersection(VERBS)
    matching_verbs = [verb for verb, spec in VERBS.items() if verbs <= {verb, *spec.keys}]
    verb_keys = (key for verb in verbs.intersection(matching_verbs) for key in VERBS[verb].keys)
    return {*COMMON_KEYS, *matching_verbs, *verb_keys}


def _find_receiver(code: str) -> str:
    """Return the operand that `code` ends in, such as `steps.find.paths[0]` or `(a | first)`."""
    masked = _CLOSED_STRING.sub(lambda match: "_" * len(match[0]), code)
    depth = 0
    for index, character in reversed(list(enumerate(masked))):
        depth += (character in ")]") - (character in "([")
        if depth < 0 or (depth == 0 and not (character.isalnum() or character in "_.([")):
            return code[index + 1 :]
    return code


def _iter_fields(fields: Mapping[str, Type]) -> Iterator[Candidate]:
    return (Candidate(name, CompletionItemKind.Field, format_type(field)) for name, field in fields.items())


def _iter_choices(values: tuple[Json, ...] | list[Json]) -> Iterator[Candidate]:
    return (Candidate(to_text(value), CompletionItemKind.EnumMember) for value in values if value is not None)


def _iter_builtins(table: Mapping[str, Builtin], kind: CompletionItemKind, subject: Type | None) -> Iterator[Candidate]:
    for name, builtin in table.items():
        subject_type, result_type = get_signature_types(builtin)
        if subject is None or not subject.cannot_be(*subject_type.kinds):
            yield Candidate(name, kind, f"{builtin.format_usage(1)} -> {format_type(result_type)}")
