"""Flattening of a tool's input schema to the plain object schema that providers require at the root."""

from engine.language.validation import Schema
from engine.language.values import Json, to_json

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_REJECTED_ROOT_KEYWORDS = (*_COMBINATORS, "$ref", "not", "enum", "const", "if", "then", "else")


def flatten_root_schema(schema: Schema) -> Schema:
    """Return an object schema with the properties of all root branches of `schema`.

    The result accepts every object that `schema` accepts, and describes the constraints that it does not enforce.
    """
    removed = {keyword: schema[keyword] for keyword in _REJECTED_ROOT_KEYWORDS if keyword in schema}
    if not removed:
        return schema if "type" in schema else {"type": "object"} | schema
    collector = _PropertyCollector(schema)
    required = collector.collect_branch(schema)
    properties = {
        name: variants[0] if len(variants := list(schemas.values())) == 1 else {"anyOf": variants}
        for name, schemas in collector.variants.items()
    }
    note = f"The arguments must also match this JSON Schema: {to_json(removed)}"
    return {keyword: value for keyword, value in schema.items() if keyword not in removed} | {
        "type": "object",
        "description": "\n\n".join(filter(None, [schema.get("description"), note])),
        "properties": properties | schema.get("properties", {}),
        "required": required,
    }


class _PropertyCollector:
    """Collects the properties that the branches of the schema `root` declare."""

    def __init__(self, root: Schema) -> None:
        self.variants: dict[str, dict[str, Json]] = {}  # property name -> JSON text of a schema -> that schema
        self._root = root
        self._required_by_reference: dict[str, list[str]] = {}

    def collect_branch(self, branch: Json) -> list[str]:
        """Add the properties of `branch` to `variants`, and return the names that every matching object has."""
        if not isinstance(branch, dict):
            return []
        for name, schema in branch.get("properties", {}).items():
            self.variants.setdefault(name, {})[to_json(schema)] = schema
        required = [*branch.get("required", []), *self._collect_reference(branch.get("$ref", ""))]
        for keyword in _COMBINATORS:
            name_lists = [self.collect_branch(option) for option in branch.get(keyword, [])]
            if keyword == "allOf":
                required += [name for names in name_lists for name in names]
            elif name_lists:
                common_names = set(name_lists[0]).intersection(*name_lists[1:])
                required += [name for name in name_lists[0] if name in common_names]
        for keyword in ("then", "else"):
            self.collect_branch(branch.get(keyword))
        return list(dict.fromkeys(required))

    def _collect_reference(self, reference: str) -> list[str]:
        if reference.startswith("#/") and reference not in self._required_by_reference:
            self._required_by_reference[reference] = []  # terminates a reference cycle
            target: Json = self._root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            self._required_by_reference[reference] = self.collect_branch(target)
        return self._required_by_reference.get(reference, [])
