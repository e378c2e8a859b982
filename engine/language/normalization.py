"""Applying a JSON Schema's defaults to a valid value, and converting its integral floats to integers."""

from collections.abc import Callable, Sequence
from functools import cache
from urllib.parse import quote, unquote

lazy import jsonschema_rs

from engine.language.values import Json

type Normalizer = Callable[[Json], Json]
type _Pointer = tuple[str | int, ...]

_ALREADY_NORMAL_TYPES = frozenset((str, int, bool, type(None)))
_NULL_SCHEMA = frozendict(type="null")
_ROOT_URI = "urn:engine:schema"


def build_normalizer(schema: Json, validate_formats: bool) -> Normalizer | None:
    """Return a function that normalizes a value that is valid for `schema`, or None if no value would change.

    The function copies the containers that it changes.
    """
    return _NormalizerBuilder(schema, validate_formats).build_for_schema(schema, ())


class _NormalizerBuilder:
    """Each subschema comes with its `pointer` in the root, under which it can be validated with its references."""

    def __init__(self, root: Json, validate_formats: bool) -> None:
        self._root = root
        self._validate_formats = validate_formats
        self._by_reference: dict[str, Normalizer | None] = {}

    def build_for_schema(self, schema: Json, pointer: _Pointer) -> Normalizer | None:
        if not isinstance(schema, dict):
            return None
        # Conditions come first, so that they test the value that was validated, without its defaults.
        return _chain_normalizers(
            [
                self._build_for_condition(schema, pointer) if "if" in schema else None,
                *(self._build_for_union(schema[key], (*pointer, key)) for key in ("anyOf", "oneOf") if key in schema),
                self._build_for_object(schema, pointer) if "properties" in schema else None,
                self._build_for_map(schema, pointer) if "additionalProperties" in schema else None,
                self._build_for_array(schema, pointer) if "items" in schema or "prefixItems" in schema else None,
                self._build_for_reference(schema["$ref"]) if "$ref" in schema else None,
                *self._build_for_each(schema.get("allOf", ()), (*pointer, "allOf")),
                _convert_integral_float if _requires_integer(schema) else None,
            ]
        )

    def _build_for_each(self, schemas: Sequence[Json], pointer: _Pointer) -> list[Normalizer | None]:
        return [self.build_for_schema(schema, (*pointer, index)) for index, schema in enumerate(schemas)]

    def _build_for_object(self, schema: Json, pointer: _Pointer) -> Normalizer | None:
        properties = schema["properties"]
        defaults = {name: field["default"] for name, field in properties.items() if _has_default(field)}
        normalizers = [
            (name, normalize)
            for name, field in properties.items()
            if (normalize := self.build_for_schema(field, (*pointer, "properties", name)))
        ]

        def normalize_object(value: Json) -> Json:
            if type(value) is not dict:
                return value
            if not defaults and _ALREADY_NORMAL_TYPES.issuperset(map(type, value.values())):
                return value
            normalized = dict(value)
            for name, default in defaults.items():
                normalized.setdefault(name, default)
            for name, normalize in normalizers:
                if name in normalized:
                    normalized[name] = normalize(normalized[name])
            return normalized

        return normalize_object if defaults or normalizers else None

    def _build_for_map(self, schema: Json, pointer: _Pointer) -> Normalizer | None:
        normalize = self.build_for_schema(schema["additionalProperties"], (*pointer, "additionalProperties"))
        if normalize is None or "patternProperties" in schema:
            return None
        declared = schema.get("properties", {})

        def normalize_map(value: Json) -> Json:
            if type(value) is not dict:
                return value
            return {key: item if key in declared else normalize(item) for key, item in value.items()}

        return normalize_map

    def _build_for_array(self, schema: Json, pointer: _Pointer) -> Normalizer | None:
        prefix = self._build_for_each(schema.get("prefixItems", ()), (*pointer, "prefixItems"))
        normalize_rest = self.build_for_schema(schema.get("items"), (*pointer, "items"))

        def normalize_array(value: Json) -> Json:
            if type(value) is not list:
                return value
            head = [normalize(item) if normalize else item for normalize, item in zip(prefix, value, strict=False)]
            rest = value[len(prefix) :]
            return head + (list(map(normalize_rest, rest)) if normalize_rest else rest)

        return normalize_array if normalize_rest or any(prefix) else None

    def _build_for_union(self, alternatives: Sequence[Json], pointer: _Pointer) -> Normalizer | None:
        normalizers = self._build_for_each(alternatives, pointer)
        if not any(normalizers):
            return None
        if len(alternatives) == 2 and alternatives[1] == _NULL_SCHEMA:  # null is left alone by every normalizer
            return normalizers[0]
        predicates = [self._build_predicate((*pointer, index)) for index in range(len(alternatives))]
        field_names = [self._get_field_names(alternative) for alternative in alternatives]

        def normalize_union(value: Json) -> Json:
            matches = [index for index, is_valid in enumerate(predicates) if is_valid(value)]
            if not matches:
                return value
            # Objects are open, so several alternatives can match. The intended one declares the most of the fields.
            keys = value.keys() if type(value) is dict else set()
            normalize = normalizers[max(matches, key=lambda index: len(keys & field_names[index]))]
            return normalize(value) if normalize else value

        return normalize_union

    def _build_for_condition(self, schema: Json, pointer: _Pointer) -> Normalizer | None:
        if_true, if_false = (self.build_for_schema(schema.get(key), (*pointer, key)) for key in ("then", "else"))
        is_valid = self._build_predicate((*pointer, "if"))

        def normalize_branch(value: Json) -> Json:
            normalize = if_true if is_valid(value) else if_false
            return normalize(value) if normalize else value

        return normalize_branch if if_true or if_false else None

    def _build_for_reference(self, reference: str) -> Normalizer | None:
        def normalize_recursively(value: Json) -> Json:
            normalize = self._by_reference[reference]
            return normalize(value) if normalize else value

        if reference not in self._by_reference:
            self._by_reference[reference] = normalize_recursively  # for the references inside the target
            self._by_reference[reference] = self.build_for_schema(*resolve_pointer(self._root, reference))
        return self._by_reference[reference]

    def _get_field_names(self, schema: Json) -> set[str]:
        if isinstance(schema, dict) and "$ref" in schema:
            schema, _ = resolve_pointer(self._root, schema["$ref"])
        return set(schema.get("properties", ())) if isinstance(schema, dict) else set()

    def _build_predicate(self, pointer: _Pointer) -> Callable[[Json], bool]:
        @cache
        def compile_subschema() -> jsonschema_rs.Validator:
            segments = (quote(str(segment).replace("~", "~0").replace("/", "~1")) for segment in pointer)
            return jsonschema_rs.Draft202012Validator(
                {"$ref": f"{_ROOT_URI}#/{'/'.join(segments)}"},
                registry=jsonschema_rs.Registry([(_ROOT_URI, self._root)]),
                offline=True,
                validate_formats=self._validate_formats,
            )

        return lambda value: compile_subschema().is_valid(value)


def resolve_pointer(root: Json, reference: str) -> tuple[Json, _Pointer]:
    """Return the subschema of `root` that a `#/...` reference names, or None, and its path."""
    base, *segments = reference.split("/")
    pointer = tuple(unquote(segment).replace("~1", "/").replace("~0", "~") for segment in segments)
    target = root if base == "#" else None
    for segment in pointer:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(segment) if isinstance(target, dict) else None
    return target, pointer


def _chain_normalizers(candidates: Sequence[Normalizer | None]) -> Normalizer | None:
    normalizers = [normalize for normalize in candidates if normalize]
    if len(normalizers) <= 1:
        return normalizers[0] if normalizers else None

    def apply_normalizers(value: Json) -> Json:
        for normalize in normalizers:
            value = normalize(value)
        return value

    return apply_normalizers


def _has_default(schema: Json) -> bool:
    return type(schema) is dict and "default" in schema


def _requires_integer(schema: Json) -> bool:
    declared = schema.get("type", ())
    types = [declared] if isinstance(declared, str) else declared
    return "integer" in types and "number" not in types


def _convert_integral_float(value: Json) -> Json:
    """JSON Schema counts 2.0 as an integer; `range` and list indexes do not."""
    return int(value) if type(value) is float else value
