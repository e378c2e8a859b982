"""Validation of values against a JSON Schema, and helpers for nullable schemas."""

from functools import cached_property
from itertools import islice

lazy import jsonschema_rs

from engine.language.diagnostics import suggest_name
from engine.language.errors import BaseError
from engine.language.normalization import Normalizer, build_normalizer
from engine.language.text import ELLIPSIS
from engine.language.values import TOO_DEEP_MESSAGE, Json, format_preview, get_type_name, is_too_deep, iter_level_sizes

type Schema = dict[str, Json]

_MAX_REASONS = 10
# jsonschema_rs builds all errors before it yields one, so a value with more items reports only its first error.
_MAX_ITEMS_FOR_ALL_REASONS = 10_000


class ValidationError(BaseError):
    """A value does not match a schema. `reasons` are messages for a user or a model."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__("; ".join(reasons))
        self.reasons = reasons


class SchemaValidator:
    """A validator for a self-contained JSON Schema 2020-12.

    An optional field is a nullable property with `default: null`. `format` is enforced only with `validate_formats`,
    because a third-party schema may intend it as an annotation.
    """

    def __init__(self, schema: Schema, validate_formats: bool = False) -> None:
        self.schema = schema
        self._validate_formats = validate_formats
        self.properties: dict[str, Schema] = schema.get("properties", {})
        self.required: list[str] = schema.get("required", [])

    def is_valid(self, value: Json) -> bool:
        """Return whether `value` matches the schema."""
        return self._compiled.is_valid(value)

    def validate(self, value: Json) -> Json:
        """Return `value` with defaults applied. Raises `ValidationError`."""
        if not self._compiled.is_valid(value):
            raise ValidationError(self._list_reasons(value))
        try:
            return self._normalizer(value) if self._normalizer else value
        except RecursionError:
            raise ValidationError([f"with its defaults, the value is {TOO_DEEP_MESSAGE}"]) from None

    def validate_and_prune(self, value: Json) -> Json:
        """Remove undeclared top-level fields from `value`, then `validate` it."""
        if type(value) is dict and not value.keys() <= self.properties.keys():
            value = {name: value[name] for name in self.properties if name in value}
        return self.validate(value)

    @cached_property
    def _compiled(self) -> jsonschema_rs.Validator:
        return jsonschema_rs.Draft202012Validator(self.schema, offline=True, validate_formats=self._validate_formats)

    @cached_property
    def _normalizer(self) -> Normalizer | None:
        return build_normalizer(self.schema, self._validate_formats)

    def _list_reasons(self, value: Json) -> list[str]:
        if is_too_deep(value):  # jsonschema_rs cannot format such a value
            return [f"the value is {TOO_DEEP_MESSAGE}"]
        try:
            if sum(iter_level_sizes(value)) > _MAX_ITEMS_FOR_ALL_REASONS:
                self._compiled.validate(value)
        except jsonschema_rs.ValidationError as first_error:
            return [self._format_reason(first_error)]
        return [self._format_reason(error) for error in islice(self._compiled.iter_errors(value), _MAX_REASONS)]

    def _format_reason(self, error: jsonschema_rs.ValidationError) -> str:
        path = error.instance_path
        details = error.kind.as_dict()
        match error.kind.name:
            case "required":
                return f"{_format_path([*path, details['property']])} is required"
            case "additionalProperties" if not path:
                return "; ".join(
                    f"`{name}` is unknown: {suggest_name(name, self.properties, 'fields')}"
                    for name in details["unexpected"][:_MAX_REASONS]
                )
            case "type":
                value = error.instance
                actual = "null" if value is None else f"the {get_type_name(value)} {format_preview(value)}"
                return f"{_format_path(path)} must be {' or '.join(details['types'])}, not {actual}"
            case "enum":
                choices = format_preview(details["options"], 600)
                return f"{_format_path(path)} must be one of {choices}, not {format_preview(error.instance)}"
        message = error.message
        if len(message) >= 300:  # it starts with the value and ends with the violated constraint
            message = message[:100] + ELLIPSIS + message[-150:]
        return f"{_format_path(path)}: {message}"


def get_schema_types(schema: Schema) -> list[str]:
    """Return the `type` keyword of `schema` as a list, which is empty if the keyword is absent."""
    declared = schema.get("type", [])
    return [declared] if isinstance(declared, str) else list(declared)


def get_non_null_types(schema: Schema) -> list[str]:
    """Return the types of `schema` other than `null`."""
    return [type_name for type_name in get_schema_types(schema) if type_name != "null"]


def make_nullable(schema: Schema) -> Schema:
    """Return a copy of `schema` that also accepts null."""
    if schema.keys() & {"const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}:
        annotations: Schema = {key: schema[key] for key in ("description", "default") if key in schema}
        constraints = {key: schema[key] for key in schema if key not in annotations}
        return {"anyOf": [constraints, {"type": "null"}], **annotations}
    widened = dict(schema)
    if "type" in schema and "null" not in get_schema_types(schema):
        widened["type"] = [*get_schema_types(schema), "null"]
    if "enum" in schema and None not in schema["enum"]:
        widened["enum"] = [*schema["enum"], None]
    return widened


def unwrap_nullable(schema: Schema | bool) -> Schema:
    """Return `T` for `{anyOf: [T, {type: null}]}`, merged with the wrapper's other keywords, which take precedence.

    A boolean schema gives `{}`, and any other schema is returned unchanged.
    """
    if isinstance(schema, bool):
        return {}
    if not _is_nullable_wrapper(schema):
        return schema
    return unwrap_nullable(schema["anyOf"][0]) | {key: value for key, value in schema.items() if key != "anyOf"}


def _is_nullable_wrapper(schema: Schema) -> bool:
    return "anyOf" in schema and schema["anyOf"][1:] == [{"type": "null"}]


def _format_path(path: list[Json]) -> str:
    dotted = "".join(f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in path)
    return f"`{dotted.removeprefix('.')}`" if path else "the value"
