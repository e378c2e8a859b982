"""Generation of values that match a schema. The first option of each choice is the simplest, which shrinking favors."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from math import ceil, floor
from typing import Literal

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from engine.language.errors import BaseError
from engine.language.validation import Schema, SchemaValidator, get_schema_types
from engine.language.values import Json, to_hashable
from engine.testing.fuzz.seeds import SeedValues

_MAX_ATTEMPTS = 8
_MAX_OPTIONAL_DEPTH = 5  # deeper values are as small as their schema allows
_MAX_DEPTH = 30  # only a schema that requires itself reaches this
_MAX_OPTIONAL_ITEMS = 3  # in addition to those that the schema requires
_MAX_SIZE = 10_000  # no value is generated for a larger `minItems` or `minLength`
_TYPES = ("null", "string", "integer", "boolean", "array", "object", "number")
# A schema with only these keywords does not constrain its items or properties.
_UNSTRUCTURED_KEYWORDS = frozenset(("type", "title", "description", "default", "examples"))
_EDGE_CASE_STRINGS = (
    *("", "a", " ", "1", "-1.5", "two words", "a/b.c", "one\ntwo"),
    *('it\'s "é" 世界', "{{ 7 * 7 }}", "(", "[]", "{}"),
)
_EDGE_CASE_NUMBERS = (0, 1, -1, 2, 3, 10, 101, 1000)
_RANDOM_STRINGS = st.text("abcXYZ019 _-.,:/\n", max_size=12)
_PATTERN_ALPHABET = "".join(map(chr, range(32, 127))) + "é\n"
_FORMAT_EXAMPLES: frozendict[str, tuple[str, ...]] = frozendict(
    {
        "date": ("2000-01-01", "2024-02-29"),
        "date-time": ("2000-01-01T00:00:00Z", "2024-02-29T23:59:59+05:30"),
        "duration": ("PT1S", "P1DT2H"),
        "email": ("a@example.com", "first.last+tag@mail.example.org"),
        "hostname": ("example.com",),
        "idn-email": ("a@example.com",),
        "idn-hostname": ("example.com",),
        "ipv4": ("192.0.2.1",),
        "ipv6": ("2001:db8::1",),
        "iri": ("https://example.com/é",),
        "json-pointer": ("", "/a/0"),
        "relative-json-pointer": ("0", "1/a"),
        "time": ("00:00:00Z", "23:59:59+05:30"),
        "uri": ("https://example.com", "https://example.com/a/b?c=d#e"),
        "uuid": ("00000000-0000-4000-8000-000000000000",),
    }
)


class NoMatchingValueError(BaseError):
    """No value that matches the schema could be generated within the attempt, depth and size limits."""


class ValueGenerator:
    """Draws the values of one Hypothesis example from `data`, mixing in `seeds`."""

    def __init__(self, data: st.DataObject, seeds: SeedValues) -> None:
        self._data = data
        self._seeds = seeds
        self._root_schema: Schema = {}
        self._pending_draw: Callable[[], Json] = lambda: None
        self._value_strategy = st.none().map(lambda _: self._pending_draw())
        self.draw_count = 0

    def draw_choice[T](self, options: Sequence[T]) -> T:
        """Return one of `options`, shrinking towards the first."""
        return options[self._draw_integer(0, len(options) - 1)]

    def draw_one_in(self, denominator: int) -> bool:
        """Return True with a probability of about 1/`denominator`, shrinking towards False."""
        return self._draw_integer(1, denominator) == denominator

    def generate_value(self, validator: SchemaValidator) -> Json:
        """Return a value that `validator` accepts. Raises `NoMatchingValueError`.

        Keywords such as `not` and `if` are satisfied by rejection sampling.
        """
        self._root_schema = validator.schema
        for _ in range(_MAX_ATTEMPTS):
            if validator.is_valid(value := self._draw_value(validator.schema, None, 0)):
                return value
        raise NoMatchingValueError

    def _draw_value(self, schema: Schema | bool, field_name: str | None, depth: int) -> Json:
        """Draw through a separate strategy, so the shrinker can simplify the value without misaligning later draws."""
        self._pending_draw = partial(self._draw_for_schema, schema, field_name, depth)
        return self._data.draw(self._value_strategy)

    def _draw_for_schema(self, schema: Schema | bool, field_name: str | None, depth: int) -> Json:
        if depth > _MAX_DEPTH:
            raise NoMatchingValueError
        schema = self._flatten_schema(schema, depth)
        if "const" in schema:
            return schema["const"]
        if schema.get("enum"):
            return self.draw_choice(schema["enum"])
        candidates = [*schema.get("examples", ()), *self._seeds.field_values.get(field_name or "", ())]
        if candidates and self.draw_one_in(3):
            value = self.draw_choice(candidates)
            if SchemaValidator(schema | {"$defs": self._root_schema.get("$defs", {})}).is_valid(value):
                return value
        schema = self._apply_inferred_schema(schema, field_name, depth)
        match self._draw_type(schema, depth):
            case "object":
                return self._draw_object(schema, depth + 1)
            case "array":
                return self._draw_array(schema, depth + 1)
            case "string":
                return self._draw_string(schema)
            case "integer" | "number" as type_name:
                return self._draw_number(schema, is_integer=type_name == "integer")
            case "boolean":
                return self.draw_one_in(2)
        return None

    def _apply_inferred_schema(self, schema: Schema, field_name: str | None, depth: int) -> Schema:
        """Usually replace an unstructured schema with the inferred one, or runs would fail at the first field read."""
        inferred = self._seeds.inferred_schemas.get(field_name)
        if not inferred or not 0 < depth <= _MAX_OPTIONAL_DEPTH or not schema.keys() <= _UNSTRUCTURED_KEYWORDS:
            return schema
        if inferred["type"] not in (get_schema_types(schema) or _TYPES) or not (variant := self._draw_integer(0, 7)):
            return schema
        return inferred | {"required": []} if variant > 4 else inferred

    def _flatten_schema(self, schema: Schema | bool, depth: int) -> Schema:
        """Merge the top-level `$ref`, `allOf` and one drawn alternative of `anyOf` and `oneOf` into `schema`."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return {}
        subschemas = list(schema.get("allOf", ()))
        subschemas += [self.draw_choice(schema[keyword]) for keyword in ("anyOf", "oneOf") if schema.get(keyword)]
        if "$ref" in schema:
            subschemas.append(_resolve_pointer(self._root_schema, schema["$ref"]))
        for subschema in subschemas:
            schema = _merge_schemas(schema, self._flatten_schema(subschema, depth + 1))
        return schema

    def _draw_type(self, schema: Schema, depth: int) -> str:
        implied_types = ["object"] if "properties" in schema else ["array"] if "items" in schema else _TYPES
        types = sorted(get_schema_types(schema) or implied_types, key=_TYPES.index)
        return types[0] if depth > _MAX_OPTIONAL_DEPTH else self.draw_choice(types)

    def _draw_object(self, schema: Schema, depth: int) -> Json:
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        additional = schema.get("additionalProperties", not properties)
        names = [name for name in properties if name in required or self._should_include_optional(depth)]
        names += [name for name in required if name not in properties]
        if additional is not False and not properties:
            size = self._draw_size(schema, "Properties", depth)
            names += [self._draw_string(schema.get("propertyNames", {})) for _ in range(size)]
        return {name: self._draw_value(properties.get(name, additional), name, depth) for name in names}

    def _should_include_optional(self, depth: int) -> bool:
        return depth <= _MAX_OPTIONAL_DEPTH and self._draw_integer(0, 2) > 0

    def _draw_array(self, schema: Schema, depth: int) -> Json:
        item_schemas = list(schema.get("prefixItems", ()))
        if "contains" in schema:
            item_schemas.append(schema["contains"])
        if (item_schema := schema.get("items", True)) is not False:
            item_schemas += [item_schema] * (self._draw_size(schema, "Items", depth) - len(item_schemas))
        if schema.get("uniqueItems"):
            return self._draw_unique_items(item_schemas, depth)
        return [self._draw_value(subschema, None, depth) for subschema in item_schemas]

    def _draw_unique_items(self, item_schemas: list[Schema | bool], depth: int) -> Json:
        items: dict[object, Json] = {}
        for schema in item_schemas:
            choices = schema.get("enum", ()) if isinstance(schema, dict) else ()
            if unused_choices := [choice for choice in choices if to_hashable(choice) not in items]:
                schema = {"enum": unused_choices}
            for _ in range(_MAX_ATTEMPTS):
                item = self._draw_value(schema, None, depth)
                if (key := to_hashable(item)) not in items:
                    items[key] = item
                    break
        return list(items.values())

    def _draw_size(self, schema: Schema, keyword_suffix: Literal["Items", "Properties"], depth: int) -> int:
        if (min_size := int(schema.get(f"min{keyword_suffix}", 0))) > _MAX_SIZE:
            raise NoMatchingValueError
        optional_count = _MAX_OPTIONAL_ITEMS if depth <= _MAX_OPTIONAL_DEPTH else 0
        max_size = min(int(schema.get(f"max{keyword_suffix}", _MAX_SIZE)), min_size + optional_count)
        return self._draw_integer(min_size, max(min_size, max_size))

    def _draw_string(self, schema: Schema) -> str:
        if (min_length := int(schema.get("minLength", 0))) > _MAX_SIZE:
            raise NoMatchingValueError
        if "pattern" in schema:
            with suppress(re.error, InvalidArgument):  # `re` supports most JSON Schema patterns, but not all
                return self._draw_from(st.from_regex(schema["pattern"], fullmatch=True, alphabet=_PATTERN_ALPHABET))
        if examples := _FORMAT_EXAMPLES.get(schema.get("format", "")):
            return self.draw_choice(examples)
        pool = self.draw_choice([_EDGE_CASE_STRINGS, self._seeds.strings, ()])
        text = self.draw_choice(pool) if pool else self._draw_from(_RANDOM_STRINGS)
        return text.ljust(min_length, "a")[: int(schema.get("maxLength", _MAX_SIZE))]

    def _draw_number(self, schema: Schema, is_integer: bool) -> float:
        """Draw an integer multiple of a unit, so that the bounds and `multipleOf` are satisfied exactly."""
        unit = Fraction(str(schema.get("multipleOf", 1 if is_integer else _compute_fractional_unit(schema))))
        if is_integer:
            unit = Fraction(unit.numerator)
        minimum, maximum = _compute_multiplier_bounds(schema, unit)
        if pool := self.draw_choice([_EDGE_CASE_NUMBERS, self._seeds.numbers, None]):
            multiplier = round(Fraction(self.draw_choice(pool)) / unit)
        else:
            bounds = [bound for bound in (minimum, maximum) if bound is not None]
            multiplier = self.draw_choice([*bounds, self._draw_integer(-50, 50)])
        if minimum is not None:
            multiplier = max(multiplier, minimum)
        if maximum is not None:
            multiplier = min(multiplier, maximum)
        number = unit * multiplier
        return int(number) if number.denominator == 1 else float(number)

    def _draw_integer(self, minimum: int, maximum: int) -> int:
        return minimum if minimum == maximum else self._draw_from(st.integers(minimum, maximum))

    def _draw_from[T](self, strategy: st.SearchStrategy[T]) -> T:
        self.draw_count += 1
        return self._data.draw(strategy)


def _resolve_pointer(root: Json, reference: str) -> Json:
    target = root
    for segment in reference.split("/")[1:]:
        if isinstance(target, list):
            target = target[int(segment)]
        else:
            target = target.get(segment.replace("~1", "/").replace("~0", "~"), {})
    return target


def _merge_schemas(schema: Schema, subschema: Schema) -> Schema:
    base = {keyword: value for keyword, value in schema.items() if keyword not in ("$ref", "allOf", "anyOf", "oneOf")}
    merged = base | subschema
    if "properties" in base and "properties" in subschema:
        merged["properties"] = base["properties"] | subschema["properties"]
    return merged | {"required": [*base.get("required", ()), *subschema.get("required", ())]}


def _get_bounds(schema: Schema, *keywords: str) -> list[Fraction]:
    return [Fraction(str(schema[keyword])) for keyword in keywords if keyword in schema]


def _compute_fractional_unit(schema: Schema) -> Fraction:
    """Return 1/4, or a smaller unit if the bounds are fractional and so may be close together."""
    bounds = _get_bounds(schema, "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
    return Fraction(1, 4 * max((bound.denominator for bound in bounds), default=1))


def _compute_multiplier_bounds(schema: Schema, unit: Fraction) -> tuple[int | None, int | None]:
    """Return the inclusive bounds of the integers whose product with `unit` is within the bounds of `schema`."""
    lower_bounds = [ceil(bound / unit) for bound in _get_bounds(schema, "minimum")]
    lower_bounds += [floor(bound / unit) + 1 for bound in _get_bounds(schema, "exclusiveMinimum")]
    upper_bounds = [floor(bound / unit) for bound in _get_bounds(schema, "maximum")]
    upper_bounds += [ceil(bound / unit) - 1 for bound in _get_bounds(schema, "exclusiveMaximum")]
    return max(lower_bounds, default=None), min(upper_bounds, default=None)
