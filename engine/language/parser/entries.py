"""`YamlEntry`, which parses one value of a machine file as the type that its key requires."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from engine.language import document, times
from engine.language.diagnostics import DiagnosticReport, Position, find_closest_match, format_names, suggest_name
from engine.language.document import InvalidNode, MappingNode, ScalarNode, SequenceNode, YamlNode
from engine.language.errors import BaseError
from engine.language.nodes import Located
from engine.language.sources import SourceCache
from engine.language.validation import Schema
from engine.language.values import Json, format_preview, get_type_name

type EntryParser = Callable[[YamlEntry], Any]
# Returns the schema of the Python class at a reference, or reports an error and returns None.
type ClassSchemaLoader = Callable[[Located[str]], Schema | None]
type ParserTable = Mapping[str, EntryParser]  # the allowed keys of a mapping, and the parser of each

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

# Maps keys of other workflow languages to ours. A synonym is suggested only where our key is allowed.
_SYNONYMS = frozendict(
    {
        "args": ("with",),
        "arguments": ("with",),
        "attachments": ("attach",),
        "body": ("do",),
        "cases": ("when",),
        "condition": ("if", "that"),
        "default": ("otherwise",),
        "else": ("otherwise",),
        "flow": ("run",),
        "for": ("for_each",),
        "images": ("attach",),
        "input": ("inputs", "with", "given"),
        "inputs": ("with", "given"),
        "max_iterations": ("max_turns",),
        "max_steps": ("max_turns",),
        "seconds": ("time", "delay"),
        "mcpServers": ("mcp",),
        "mcp_servers": ("mcp",),
        "message": ("else",),
        "name": ("machine", "id", "test"),
        "output": ("outputs", "returns", "expect"),
        "outputs": ("returns", "expect"),
        "params": ("with",),
        "prompt": ("ask",),
        "retries": ("retry",),
        "steps": ("do",),
        "switch": ("match",),
        "tests": ("verifies",),
        "then": ("do",),
        "tool": ("call", "tools"),
        "when": ("if",),
    }
)


class InvalidEntryError(BaseError):
    """An entry cannot be parsed. Its diagnostic has been reported."""


class FileContext(Struct):
    """The file being parsed, and the names declared in it so far."""

    path: Path
    sources: SourceCache
    report: DiagnosticReport
    flow_names: Collection[str] | None = ()  # None if `flows` is invalid
    id_entries: list[YamlEntry] = field(default_factory=list)
    declared_names: dict[str, Position] = field(default_factory=dict)  # such as `input.question` and `steps.reason`
    load_class_schema: ClassSchemaLoader | None = None

    def declare_names(self, namespace: str, positions: dict[str, Position]) -> None:
        """Add each key of `positions` to `declared_names`, qualified by `namespace`."""
        self.declared_names.update({f"{namespace}.{name}": position for name, position in positions.items()})

    def resolve_path(self, relative_path: str) -> Path:
        """Resolve `relative_path` against this file's directory, without following symlinks."""
        return Path(os.path.normpath(self.path.parent / relative_path))


class YamlEntry(Struct, frozen=True):
    """A YAML value and the name of its key. A list item has the name of the list's key.

    For an invalid value, a `parse_*` or `get_*` method reports a diagnostic and raises `InvalidEntryError`.
    A `report_*` method returns that exception, for the caller to raise if parsing cannot continue.
    """

    file: FileContext
    name: str
    position: Position  # of the key, or of the list item
    node: YamlNode
    path: str = ""  # from the nearest flow or step with an id; it determines `Step.key` for nested steps

    def report_value_error(self, code: str, message: str, hint: str) -> InvalidEntryError:
        """Report an error at the value, unless the value already has a syntax error."""
        if not isinstance(self.node, InvalidNode):
            self.file.report.add_error(self.node.position, code, message, hint)
        return InvalidEntryError()

    def report_key_error(self, code: str, message: str, hint: str) -> InvalidEntryError:
        """Report an error at the key."""
        self.file.report.add_error(self.position, code, message, hint)
        return InvalidEntryError()

    def report_mismatch(self, expected: str, hint: str) -> InvalidEntryError:
        """Report that the value is not `expected`, a phrase such as "a list"."""
        message = f"`{self.name}` must be {expected}, not {describe_node(self.node)}"
        return self.report_value_error("bad-value", message, hint)

    def try_parse[T](self, parser: Callable[[YamlEntry], T]) -> T | None:
        """Return `parser(self)`, or None if it raises `InvalidEntryError`."""
        try:
            return parser(self)
        except InvalidEntryError:
            return None

    def with_node(self, node: YamlNode) -> YamlEntry:
        return YamlEntry(self.file, self.name, node.position, node, self.path)

    def with_path(self, path: str) -> YamlEntry:
        return YamlEntry(self.file, self.name, self.position, self.node, path)

    def attach_position[T](self, value: T) -> Located[T]:
        """Pair `value` with the position of this entry's node."""
        return Located(value, self.node.position)

    @property
    def scalar(self) -> Json:
        """The value of a scalar node, or None for any other node."""
        return self.node.value if isinstance(self.node, ScalarNode) else None

    @property
    def is_null(self) -> bool:
        return isinstance(self.node, ScalarNode) and self.node.value is None

    @property
    def is_template(self) -> bool:
        return "{{" in str(self.scalar) or "{%" in str(self.scalar)

    def parse_json(self) -> Json:
        return document.node_to_json(self.node, self.file.report)

    def parse_text(self) -> str:
        """Return the text of any scalar, which may be empty."""
        if not isinstance(self.node, ScalarNode):
            raise self.report_mismatch("text", "put it in quotes, or write it on the next lines after `|`")
        return self.node.text

    def parse_string(self) -> str:
        """Return text that is neither null nor blank."""
        if self.is_null or not self.parse_text().strip():
            raise self.report_value_error("bad-value", f"`{self.name}` is empty", "give it a value, or omit the key")
        return self.parse_text()

    def parse_literal(self) -> str:
        """Return a string that contains no template syntax."""
        text = self.parse_string()
        if "{{" in text or "{%" in text:
            hint = "write a literal value; to choose at run time, use `match` with one arm for each choice"
            raise self.report_value_error("bad-value", f"`{self.name}` cannot be a template", hint)
        return text

    def parse_variable_name(self) -> str:
        """Return the name of an environment variable."""
        if not _VARIABLE_NAME.fullmatch(name := self.parse_string()):
            hint = "give only the variable's name, such as API_TOKEN, and set its value in the environment"
            raise self.report_value_error("bad-name", f"`{self.name}` must name an environment variable", hint)
        return name

    def parse_choice(self, choices: Collection[str]) -> str:
        if not isinstance(value := self.scalar, str) or value not in choices:
            raise self.report_mismatch(f"one of {format_names(choices)}", suggest_name(str(value), choices, "choices"))
        return value

    def parse_boolean(self) -> bool:
        if not isinstance(value := self.scalar, bool):
            hint = "write `true` or `false`, unquoted; `yes`, `no` and `on` are text"
            raise self.report_mismatch("true or false", hint)
        return value

    def parse_integer(self, minimum: int = 1) -> int:
        if type(value := self.scalar) is not int or value < minimum:
            hint = "write plain digits, with no quotes or template"
            raise self.report_mismatch(f"an integer of at least {minimum}", hint)
        return value

    def parse_count(self) -> int:
        """Return a non-negative integer."""
        return self.parse_integer(minimum=0)

    def parse_number(self, minimum: float = 0) -> float:
        value: float = self.scalar
        if type(value) not in (int, float) or not minimum <= value < 1e308:
            expected = "a number" if minimum < 0 else f"a number of at least {minimum}"
            raise self.report_mismatch(expected, "write a plain number, with no quotes, unit or template")
        return value

    def parse_duration(self) -> float:
        """Return the seconds in a plain number, or in a number with a unit such as `5m`."""
        if (seconds := times.parse_duration(self.scalar)) is None:
            raise self.report_mismatch("a duration", times.DURATION_HINT)
        return seconds

    def get_items(self) -> list[YamlEntry]:
        """Return the items of a list. Null is an empty list."""
        if isinstance(self.node, SequenceNode):
            return [self.with_node(item) for item in self.node.items]
        if self.is_null:
            return []
        raise self.report_mismatch("a list", "start each item with `- `, or write `[a, b]`")

    def parse_items[T](self, parser: Callable[[YamlEntry], T]) -> tuple[T, ...]:
        """Parse each item of a list, omitting invalid items. Any other non-null value is a list of one item."""
        items = self.get_items() if isinstance(self.node, SequenceNode) or self.is_null else [self]
        return tuple(value for item in items if (value := item.try_parse(parser)) is not None)

    def get_entries(self) -> dict[str, YamlEntry]:
        """Return the entries of a mapping by key. Null is an empty mapping."""
        if isinstance(self.node, MappingNode):
            pairs = document.get_unique_pairs(self.node, self.file.report)
            return {key.text: YamlEntry(self.file, key.text, key.position, value, self.path) for key, value in pairs}
        if self.is_null:
            return {}
        raise self.report_mismatch("a mapping", "write `key: value` pairs, with a space after each colon and no `- `")

    def parse_values[T](self, parser: Callable[[YamlEntry], T]) -> dict[str, T]:
        """Parse each value of a mapping with arbitrary keys, omitting invalid values."""
        entries = self.get_entries()
        return {name: value for name, entry in entries.items() if (value := entry.try_parse(parser)) is not None}

    def get_allowed_entries(
        self, allowed_keys: Collection[str], suggested_keys: Collection[str] = ()
    ) -> dict[str, YamlEntry]:
        """Return the entries under `allowed_keys`, and report the others.

        A misspelling of one of `suggested_keys` (by default `allowed_keys`) is returned under the corrected key, so
        that it causes no further errors.
        """
        suggested_keys = suggested_keys or allowed_keys
        entries = self.get_entries()
        accepted = {}
        for name, entry in entries.items():
            if name in allowed_keys:
                accepted[name] = entry
                continue
            unused_keys = [key for key in suggested_keys if key not in entries and key not in accepted]
            corrected = _guess_intended_key(name, unused_keys)
            hint = f"did you mean `{corrected}`?" if corrected else self._get_unknown_key_hint(entry, suggested_keys)
            entry.report_key_error("unknown-key", f"unknown key `{name}`", hint)
            if corrected:
                accepted[corrected] = YamlEntry(self.file, corrected, entry.position, entry.node, self.path)
        return accepted

    def parse_record(self, parsers: ParserTable, required: Iterable[str] = ()) -> dict[str, Any]:
        """Parse a mapping with fixed keys, omitting invalid values. Raises if a `required` key has no valid value."""
        entries = self.get_allowed_entries(parsers)
        values = parse_entries(entries, parsers)
        for key in required:
            if key not in entries:
                self.report_key_error("missing-key", f"`{self.name}` needs `{key}` here", f"add `{key}: ...`")
        if not values.keys() >= set(required):
            raise InvalidEntryError
        return values

    def _get_unknown_key_hint(self, entry: YamlEntry, suggested_keys: Iterable[str]) -> str:
        if entry.is_null and isinstance(self.node, MappingNode) and self.node.flow_style:
            return (
                "inside `{ }` a comma ends the value, so quote text that contains one; a colon needs a space after it"
            )
        return suggest_name(entry.name, suggested_keys, "keys here")


def parse_entries(entries: dict[str, YamlEntry], parsers: ParserTable) -> dict[str, Any]:
    """Parse each entry with the parser for its key, omitting those that are invalid or have no parser."""
    values = {}
    for name, entry in entries.items():
        if name in parsers:
            try:
                values[name] = parsers[name](entry)
            except InvalidEntryError:
                continue
    return values


def describe_node(node: YamlNode) -> str:
    """Return a phrase for `node` in an error message, such as "a list" or "the integer 3"."""
    if isinstance(node, ScalarNode):
        return "empty" if node.value is None else f"the {get_type_name(node.value)} {format_preview(node.value, 40)}"
    return "a list" if isinstance(node, SequenceNode) else "a mapping"


def _guess_intended_key(name: str, unused_keys: list[str]) -> str | None:
    synonym = next((key for key in _SYNONYMS.get(name, ()) if key in unused_keys), None)
    return synonym or find_closest_match(name, unused_keys)
