"""The declared fields of `inputs`, `outputs` and `returns`."""

from msgspec import Struct, field

from engine.language.diagnostics import Position
from engine.language.errors import EngineError
from engine.language.expressions import Value, Variables
from engine.language.validation import Schema, SchemaValidator
from engine.language.values import Json, format_preview, get_type_name, to_hashable

type SchemaPath = tuple[str | int, ...]


class TemplatedEnum(Struct, frozen=True):
    """An `enum` in `returns` whose choices are evaluated when the step runs."""

    path: SchemaPath  # of the subschema that receives the `enum` keyword
    value: Value
    name: str  # of the field that contains it
    position: Position
    optional: bool = False
    is_item_schema: bool = False  # of an array that may be empty, as it must be if there are no choices

    def apply_to_schema(self, schema: Schema, variables: Variables) -> Schema:
        """Return a copy of `schema` with the evaluated choices. Raises `EngineError` if they are invalid."""
        choices = self._evaluate_choices(variables)
        if choices:
            return _add_keywords(schema, self.path, {"enum": choices})
        if self.is_item_schema:
            return _add_keywords(schema, self.path[:-1], {"maxItems": 0})
        raise self._create_error("is an empty list, so there is nothing to choose; guard the step with `if`")

    def _evaluate_choices(self, variables: Variables) -> list[Json]:
        choices = self.value.evaluate(variables)
        if type(choices) is not list:
            raise self._create_error(f"must be a list, not the {get_type_name(choices)} {format_preview(choices)}")
        if self.optional:
            choices = [*choices, None]
        return list({to_hashable(choice): choice for choice in choices}.values())

    def _create_error(self, reason: str) -> EngineError:
        return EngineError("expression", f"the `enum` of `{self.name}` {reason}", position=self.position)


class Fields(Struct, frozen=True):
    """An `inputs`, `outputs` or `returns` block."""

    validator: SchemaValidator  # without the templated enums
    position: Position
    positions: dict[str, Position] = field(default_factory=dict)  # of each top-level field
    env: dict[str, str] = field(default_factory=dict)  # maps an input name to its environment variable
    enums: tuple[TemplatedEnum, ...] = ()
    class_reference: str | None = None  # of the Python class that declares the fields

    def resolve_validator(self, variables: Variables) -> SchemaValidator:
        """Return the validator with its templated enums evaluated over `variables`. Raises `EngineError`."""
        if not self.enums:
            return self.validator
        schema = self.validator.schema
        for enum in self.enums:
            schema = enum.apply_to_schema(schema, variables)
        return SchemaValidator(schema, validate_formats=True)


def _add_keywords(schema: Json, path: SchemaPath, keywords: Schema) -> Schema:
    """Return `schema` with `keywords` added at `path`, copying only the containers along that path."""
    copy = schema.copy()
    if path:
        copy[path[0]] = _add_keywords(schema[path[0]], path[1:], keywords)
    else:
        copy.update(keywords)
    result: Schema = copy
    return result
