"""A pydantic model or a dataclass as the fields of `inputs`, `outputs` or `returns`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pydantic

from engine.language.errors import EngineError
from engine.language.validation import Schema, SchemaValidator, ValidationError, unwrap_nullable
from engine.language.values import Json, json_equals
from engine.runtime.program import VALIDATOR_PREFIX, Program
from engine.runtime.tool import Arguments, Tool, ToolContext, ToolMetadata
from engine.tools.annotations import iter_annotation_parts
from engine.tools.json_schemas import build_fields_schema, build_json_schema
from engine.tools.json_values import serialize_value
from engine.tools.msgspec_types import is_msgspec_part
from engine.tools.references import UnresolvedToolError, describe_error, import_object
from engine.tools.signatures import convert_validation_error
from engine.tools.thread_pool import run_in_thread

_SECRET_TYPES = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)


def load_field_class(reference: str, directory: Path, code_files: set[Path]) -> Tool:
    """Return a tool that has the schema of the class at `reference` as its inputs, and runs the class's validators.

    Raises `UnresolvedToolError` if the class cannot be imported, or does not describe a JSON object.
    """
    field_class = import_object(reference, directory, code_files, "class")
    name = reference.rpartition(":")[2].rpartition(".")[2]
    try:
        validator = ClassValidator(name, field_class)
    except Exception as error:  # building a schema executes the user's code
        reason = str(error) if type(error) is TypeError else describe_error(error).partition("\n")[0]
        hint = "use a pydantic model or a dataclass whose fields have JSON forms"
        raise UnresolvedToolError(f"`{name}` cannot be used as fields: {reason}", hint) from None
    return Tool(name, "", validator.fields, None, validator, ToolMetadata(read_only=True, cancellable=False))


def precheck_inputs(program: Program, inputs: Arguments) -> None:
    """Raise an `input` error if the class of the program's `inputs` rejects `inputs`, so that no run is started."""
    tool = program.callees[f"{VALIDATOR_PREFIX}{program.machine.inputs.class_reference}"]
    if isinstance(tool, Tool) and isinstance(tool.call, ClassValidator):  # it is not, in a snapshot without code
        try:
            tool.call.compute_changes(inputs)
        except ValidationError as error:
            raise EngineError("input", f"bad input for `{program.name}`: {error}") from None


class ClassValidator:
    """Validates and converts JSON objects with `field_class`. Raises `TypeError` if that would lose data."""

    def __init__(self, name: str, field_class: type) -> None:
        _reject_unsupported_parts(field_class)
        self._name = name
        self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(field_class)
        schema = build_fields_schema(self._adapter)
        if "properties" not in schema:
            raise TypeError("it does not describe an object with named fields")
        serialized_names = set(_iter_field_names(build_json_schema(self._adapter, "serialization")))
        for field_name in _iter_field_names(schema):
            if field_name not in serialized_names:
                raise TypeError(f"the field `{field_name}` is excluded from serialization, or has another alias there")
        self.fields = SchemaValidator({"required": []} | schema)

    async def __call__(self, _context: ToolContext, value: Arguments) -> Json:
        try:
            return {"changes": await run_in_thread(self.compute_changes, value)}
        except ValidationError as error:
            return {"reasons": error.reasons}

    def compute_changes(self, value: Arguments) -> Arguments:
        """Return the fields of `value` that validation changes or adds. The others need not be recorded again.

        Raises `ValidationError` if the class rejects `value`, and a `tool` error if a validator is faulty.
        """
        schema = self.fields.schema
        try:
            instance = self._adapter.validate_json(msgspec.json.encode(_remove_defaults(value, schema)))
            dumped = self._adapter.dump_python(instance, mode="json", by_alias=True, round_trip=True, warnings=False)
            converted, _ = serialize_value(dumped)
        except pydantic.ValidationError as error:
            raise convert_validation_error(error) from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise EngineError("tool", f"a validator of `{self._name}` raised {describe_error(error)}") from error
        try:
            self.fields.validate(_remove_defaults(converted, schema))
        except ValidationError as error:
            raise EngineError("tool", f"`{self._name}` serializes to a value outside its own schema: {error}") from None
        return {
            name: item for name, item in converted.items() if not (name in value and json_equals(item, value[name]))
        }


def _reject_unsupported_parts(field_class: type) -> None:
    for part in iter_annotation_parts(field_class):
        if is_msgspec_part(part):
            raise TypeError("it uses msgspec or attrs, whose constraints pydantic would ignore")
        if isinstance(part, type) and issubclass(part, _SECRET_TYPES):
            raise TypeError(f"a `{part.__name__}` is serialized as asterisks; declare the value under `secrets`")


def _iter_field_names(node: Json) -> Iterator[str]:
    """Yield the keys of every `properties` keyword in the schema `node`."""
    if type(node) is list:
        for item in node:
            yield from _iter_field_names(item)
    elif type(node) is dict:
        for keyword, child in node.items():
            if keyword == "properties":
                yield from child
                yield from _iter_field_names(list(child.values()))
            elif keyword not in ("default", "enum", "examples"):
                yield from _iter_field_names(child)


def _remove_defaults(value: Json, schema: Schema | bool) -> Json:
    """Return `value` without the defaults that its schema filled in, because pydantic does not validate a default."""
    schema = unwrap_nullable(schema)
    if type(value) is list and "items" in schema:
        return [_remove_defaults(item, schema["items"]) for item in value]
    if type(value) is not dict or "properties" not in schema:
        return value
    subschemas = {name: schema["properties"].get(name, {}) for name in value}
    return {
        name: _remove_defaults(value[name], subschema)
        for name, subschema in subschemas.items()
        if not ("default" in subschema and json_equals(value[name], subschema["default"]))
    }
