"""Conversion of JSON Schemas to static types."""

from msgspec.structs import replace

from engine.analysis.types import ANY, OBJECT, Type, join_types, make_array_type, make_enum_type, make_object_type
from engine.language.normalization import resolve_pointer
from engine.language.validation import Schema, SchemaValidator, get_schema_types

# Each of these may declare fields in addition to `properties`.
_EXTENSION_KEYWORDS = frozenset(
    {
        "patternProperties",
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
        "then",
        "else",
        "dependentSchemas",
        "unevaluatedProperties",
    }
)
_MAX_REFERENCE_DEPTH = 8


def get_declared_type(validator: SchemaValidator | None) -> Type:
    """Return the type that the schema of `validator` declares, or `ANY` if there is none."""
    return _SchemaConverter(validator.schema).convert_schema(validator.schema) if validator else ANY


def _get_upper_bound(schema: Schema, kinds: frozenset[str]) -> int | None:
    bound = schema.get("maxItems") if kinds == {"array"} else schema.get("maximum") if kinds == {"integer"} else None
    return int(bound) if isinstance(bound, int | float) else None


class _SchemaConverter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._types_by_reference: dict[str, Type] = {}
        self._reference_depth = 0

    def convert_schema(self, schema: Schema | bool) -> Type:
        if not isinstance(schema, dict):
            return ANY
        if "enum" in schema:
            return make_enum_type(schema["enum"], exhaustive=True)
        if "const" in schema:
            return make_enum_type([schema["const"]], exhaustive=True)
        if schema.keys() & {"type", "properties", "items"}:
            return self._convert_typed_schema(schema)
        if "$ref" in schema:
            return self._convert_reference(schema["$ref"])
        alternatives = schema.get("anyOf") or schema.get("oneOf")
        return join_types(*map(self.convert_schema, alternatives)) if alternatives else ANY

    def _convert_typed_schema(self, schema: Schema) -> Type:
        kinds = frozenset(get_schema_types(schema) or ANY.kinds) - {"null"}
        object_type = self._convert_properties(schema) if "properties" in schema else OBJECT
        result = replace(object_type, kinds=kinds, upper_bound=_get_upper_bound(schema, kinds))
        if "items" not in schema or "prefixItems" in schema:
            return result
        array_type = make_array_type(self.convert_schema(schema["items"]))
        return replace(result, items=array_type.items, size=result.size + array_type.size)

    def _convert_properties(self, schema: Schema) -> Type:
        required = schema.get("required", ())
        fields = {name: self.convert_schema(subschema) for name, subschema in schema["properties"].items()}
        fields |= {name: ANY for name in required if name not in fields}
        is_closed = schema.get("additionalProperties", False) is False and _EXTENSION_KEYWORDS.isdisjoint(schema)
        object_type = make_object_type(fields, required=required, is_closed=is_closed)
        return replace(object_type, is_declared=True, is_strict=is_closed and "additionalProperties" in schema)

    def _convert_reference(self, reference: str) -> Type:
        if reference not in self._types_by_reference and self._reference_depth < _MAX_REFERENCE_DEPTH:
            self._types_by_reference[reference] = ANY  # terminates a recursive schema
            self._reference_depth += 1
            self._types_by_reference[reference] = self.convert_schema(resolve_pointer(self._root, reference)[0])
            self._reference_depth -= 1
        return self._types_by_reference.get(reference, ANY)
