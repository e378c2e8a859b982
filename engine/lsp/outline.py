"""A machine's YAML, annotated from the editor schema. Unlike the syntax tree, it keeps the parts of an invalid step."""

import json
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from importlib.resources import files

from engine.language.diagnostics import DiagnosticReport
from engine.language.document import MappingNode, ScalarNode, SequenceNode, YamlNode, parse_document
from engine.language.validation import Schema


@cache
def _load_machine_schema() -> Schema:
    schema: Schema = json.loads(files("engine.schemas").joinpath("machine.schema.json").read_bytes())
    return schema


def expand_schemas(schemas: Iterable[Schema | bool]) -> Iterator[Schema]:
    """Yield `schemas`, parts of the editor schema, each followed by its alternatives and the target of its `$ref`."""
    for schema in schemas:
        if isinstance(schema, dict):
            yield schema
            yield from expand_schemas([*schema.get("anyOf", ()), *schema.get("allOf", ())])
            if "$ref" in schema:
                yield from expand_schemas([_load_machine_schema()["$defs"][_get_definition_name(schema)]])


def _get_definition_name(schema: Schema) -> str:
    return str(schema["$ref"]).rpartition("/")[2]


class OutlineEntry:
    """A YAML value. A list item has no `key`, and has the `name` and the `owner` mapping of its list."""

    def __init__(
        self,
        node: YamlNode,
        schemas: Iterable[Schema | bool],
        parent: OutlineEntry | None = None,
        key: ScalarNode | None = None,
    ) -> None:
        self.node = node
        self.parent = parent
        self.key = key
        self.schemas = list(expand_schemas(schemas))
        self.definitions = {_get_definition_name(schema) for schema in self.schemas if "$ref" in schema}
        self.name: str = key.text if key else parent.name if parent else ""
        self.owner: OutlineEntry | None = parent.owner if parent and not key else parent

    @cached_property
    def children(self) -> list[OutlineEntry]:
        """The items of a list, or the values of a mapping."""
        if isinstance(self.node, SequenceNode):
            schemas = [schema["items"] for schema in self.schemas if "items" in schema]
            return [OutlineEntry(item, schemas, self) for item in self.node.items]
        pairs = self.node.pairs if isinstance(self.node, MappingNode) else []
        return [OutlineEntry(value, self._get_value_schemas(key.text), self, key) for key, value in pairs]

    def _get_value_schemas(self, name: str) -> list[Schema | bool]:
        return [schema.get("properties", {}).get(name, schema.get("additionalProperties")) for schema in self.schemas]

    @property
    def text(self) -> str:
        """The text of a scalar, or an empty string."""
        return self.node.text if isinstance(self.node, ScalarNode) else ""

    @property
    def is_bare_expression(self) -> bool:
        return "expression" in self.definitions and not self.text.lstrip().startswith("{{")

    @property
    def section(self) -> str:
        """The top-level key that contains this value."""
        return self.parent.section if self.parent and self.parent.parent else self.name

    def has_role(self, definition: str, *names: str) -> bool:
        """Return whether this is under one of the keys `names`, in a mapping that the schema calls `definition`."""
        return self.name in names and self.owner is not None and definition in self.owner.definitions

    def find_child(self, name: str) -> OutlineEntry | None:
        """Return the value of the key `name`, or None."""
        return next((child for child in self.children if child.key and child.name == name), None)

    def get_child_text(self, name: str) -> str:
        """Return the text of the key `name`, or an empty string."""
        return child.text if (child := self.find_child(name)) else ""

    def iter_descendants(self) -> Iterator[OutlineEntry]:
        """Yield this entry and all below it, in source order."""
        yield self
        for child in self.children:
            yield from child.iter_descendants()

    def iter_ancestors(self) -> Iterator[OutlineEntry]:
        """Yield this entry, then those that contain it."""
        yield self
        if self.parent:
            yield from self.parent.iter_ancestors()


def parse_outline(text: str, file: str, report: DiagnosticReport | None = None) -> OutlineEntry | None:
    """Return the root of the machine `text`, or None after an unrecoverable syntax error."""
    root = parse_document(text, file, report or DiagnosticReport())
    return None if root is None else OutlineEntry(root, [_load_machine_schema()])
