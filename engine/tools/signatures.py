"""A Python function's signature as JSON Schemas, and the conversion of its arguments and results, through pydantic."""

import inspect
import math
import sys
import typing
from annotationlib import Format
from collections import abc
from functools import partial
from types import GenericAlias, SimpleNamespace
from typing import Annotated, Any, NotRequired, get_args, get_origin

import msgspec
from docstring_parser import parse as parse_docstring
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, with_config
from pydantic import ValidationError as PydanticValidationError
from pydantic.fields import FieldInfo

from engine.language.validation import Schema, SchemaValidator, ValidationError, get_schema_types
from engine.language.values import Json
from engine.runtime.tool import Arguments
from engine.tools.annotations import iter_annotation_parts
from engine.tools.context import Context, find_deps_type
from engine.tools.json_schemas import build_json_schema
from engine.tools.json_values import dump_with_pydantic, serialize_value
from engine.tools.msgspec_types import adapt_msgspec_annotation

# `constants` keeps infinity a float, which `serialize_value` rejects; the default would turn it into null.
_CONFIG = ConfigDict(val_json_bytes="base64", ser_json_bytes="base64", ser_json_inf_nan="constants")
_SCALAR_TYPES = (str, int, float, bool)
_ITERATOR_TYPES = (abc.Iterable, abc.Iterator, abc.Generator, abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator)
_KEY_QUALIFIERS = (typing.Required, NotRequired)
_MAX_REASONS = 10


class ToolSignature:
    """The description, input schema and output schema of `function`, from its annotations and docstring.

    Raises `TypeError` if `function` cannot be called with JSON arguments, or whatever an annotation raises.
    """

    def __init__(self, function: abc.Callable[..., object]) -> None:
        definition = _find_definition(function)
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        docstring = parse_docstring(inspect.getdoc(definition) or "")
        descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
        bound_names = function.keywords if isinstance(function, partial) else {}
        parameters = [
            parameter.replace(annotation=_resolve_annotation(parameter.annotation, definition))
            for name, parameter in signature.parameters.items()
            if name not in bound_names and parameter.kind is not parameter.VAR_POSITIONAL
        ]
        self.context_parameter, self.deps_type = _find_context_parameter(parameters)
        parameters = [parameter for parameter in parameters if parameter.name != self.context_parameter]
        self.description = (docstring.description or "").strip()
        self._scalar_types = {
            parameter.name: parameter.annotation for parameter in parameters if parameter.annotation in _SCALAR_TYPES
        }
        self._has_field_info = any(map(_list_field_infos, parameters))
        self._scalar_defaults = {
            parameter.name: parameter.default for parameter in parameters if _is_json_scalar(parameter.default)
        }
        self._arguments_adapter, schema = _build_arguments_adapter(parameters, descriptions)
        for name in self._scalar_defaults.keys() & schema["properties"].keys():
            schema["properties"][name]["default"] = self._scalar_defaults[name]
        self.inputs = SchemaValidator(schema)
        self._result_adapter, self.outputs = _build_result_adapter(signature.return_annotation, definition)
        # A value of exactly such an annotated type has no serializer to apply.
        self._plain_result_type = next(
            (plain for plain in (str, int, bool) if signature.return_annotation is plain), None
        )

    def convert_arguments(self, arguments: Arguments) -> dict[str, Any]:
        """Return copies of `arguments` as the annotated types. Raises `ValidationError`, or what a validator raises."""
        scalar_types = self._scalar_types
        if not self._has_field_info and all(type(value) is scalar_types.get(name) for name, value in arguments.items()):
            return arguments
        # As in pydantic, a default is not validated, so the ones that `inputs` filled in are left to the function.
        defaults = self._scalar_defaults
        explicit_arguments = {
            name: value
            for name, value in arguments.items()
            if not (name in defaults and type(value) is type(defaults[name]) and value == defaults[name])
        }
        try:
            converted: dict[str, Any] = self._arguments_adapter.validate_json(msgspec.json.encode(explicit_arguments))
        except PydanticValidationError as error:
            raise convert_validation_error(error) from None
        return converted

    def serialize_result(self, result: object) -> tuple[Json, int]:
        """Apply the return annotation's serializers and aliases to `result`, then `serialize_value`."""
        if self._result_adapter and type(result) is not self._plain_result_type:
            [result] = dump_with_pydantic(self._result_adapter.dump_python, (result,))
        return serialize_value(result)


def convert_validation_error(error: PydanticValidationError) -> ValidationError:
    """Return the `ValidationError` with the first reasons of `error`, each prefixed by the path of its field."""
    reasons = [(".".join(map(str, item["loc"])), item["msg"]) for item in error.errors()[:_MAX_REASONS]]
    return ValidationError([f"`{path}`: {message}" if path else message for path, message in reasons])


def _find_context_parameter(parameters: list[inspect.Parameter]) -> tuple[str | None, Any]:
    """Return the name and the `deps` type of the parameter that is annotated with `Context`, or two Nones."""
    matches = [parameter for parameter in parameters if find_deps_type(parameter.annotation)]
    if not matches:
        return None, None
    parameter, *others = matches
    if others:
        raise TypeError(f"both `{parameter.name}` and `{others[0].name}` are an `engine.Context`; keep one")
    if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_KEYWORD):
        raise TypeError(f"the `engine.Context` parameter `{parameter.name}` must accept a keyword argument")
    return parameter.name, find_deps_type(parameter.annotation)


def _find_definition(function: Any) -> Any:
    """Return the function or class that holds the docstring and the globals of the callable `function`."""
    if isinstance(function, partial):
        return _find_definition(function.func)
    if inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__"):
        return function
    return function.__call__ if function.__call__.__doc__ else type(function)


def _resolve_annotation(annotation: Any, definition: Any) -> Any:
    """Evaluate one annotation, so that an unresolvable one does not affect the others."""
    if annotation is inspect.Parameter.empty:
        return Any
    module = sys.modules.get(definition.__module__)
    namespace = getattr(inspect.unwrap(definition), "__globals__", vars(module) if module else {})
    type_parameters = {parameter.__name__: parameter for parameter in getattr(definition, "__type_params__", ())}
    holder = SimpleNamespace(__annotations__={"value": annotation})
    return typing.get_type_hints(holder, namespace, type_parameters, include_extras=True)["value"]


def _is_json_scalar(value: Any) -> bool:
    return type(value) in _SCALAR_TYPES and (type(value) is not float or math.isfinite(value))


def _split_annotated(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)


def _list_field_infos(parameter: inspect.Parameter) -> list[FieldInfo]:
    return [item for item in (*_split_annotated(parameter.annotation), parameter.default) if type(item) is FieldInfo]


def _adapt_annotation(annotation: Any, name: str, default: object = inspect.Parameter.empty) -> Any:
    """Return the annotation with which pydantic validates the parameter `name`. Raises `TypeError`."""
    if any(part is Context for part in iter_annotation_parts(annotation)):  # a model would supply its fields
        raise TypeError(f"`engine.Context` must be the top-level annotation of a parameter, not a part of `{name}`")
    adapted = adapt_msgspec_annotation(annotation, f"the parameter `{name}`")
    return adapted | None if adapted is not annotation and default is None else adapted


def _build_field(parameter: inspect.Parameter, description: str | None) -> Any:
    """Return the annotation of the `TypedDict` item for `parameter`."""
    description = next((item for item in _split_annotated(parameter.annotation) if type(item) is str), description)
    base_type, *metadata = _split_annotated(_adapt_annotation(parameter.annotation, parameter.name, parameter.default))
    if parameter.default is None and base_type is not Any:
        base_type = base_type | None
    if description:
        metadata.insert(0, Field(description=description))  # first, so that the parameter's own `Field` overrides it
    if isinstance(parameter.default, FieldInfo):
        return Annotated[base_type, *metadata, parameter.default]
    field = Annotated[base_type, *metadata] if metadata else base_type
    return field if parameter.default is parameter.empty else NotRequired[field]


def _build_arguments_adapter(
    parameters: list[inspect.Parameter], descriptions: dict[str, str | None]
) -> tuple[TypeAdapter[Any], Schema]:
    """Return the adapter of a `TypedDict` of `parameters`, and its schema."""
    fields = {}
    extra_type = None
    for parameter in parameters:
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"the parameter `{parameter.name}` is positional-only, but tools are called with keywords")
        if parameter.kind is not parameter.VAR_KEYWORD:
            fields[parameter.name] = _build_field(parameter, descriptions.get(parameter.name))
        elif get_origin(parameter.annotation) is typing.Unpack:
            [keywords] = get_args(parameter.annotation)
            for name, annotation in typing.get_type_hints(keywords, include_extras=True).items():
                value_type = get_args(annotation)[0] if get_origin(annotation) in _KEY_QUALIFIERS else annotation
                field = _adapt_annotation(value_type, name)
                fields[name] = field if name in keywords.__required_keys__ else NotRequired[field]
        else:
            extra_type = _adapt_annotation(parameter.annotation, parameter.name)
    try:
        adapter = _create_typed_dict_adapter(fields, extra_type or Any)
        schema = build_json_schema(adapter, "validation")
    except PydanticUserError as error:
        raise TypeError(_describe_unsupported_field(fields) or error.message) from None
    schema.setdefault("required", [])
    schema["additionalProperties"] = bool(extra_type) and (schema.get("additionalProperties") or True)
    return adapter, schema


def _create_typed_dict_adapter(fields: dict[str, Any], extra_type: Any) -> TypeAdapter[Any]:
    create_typed_dict: Any = typing.TypedDict
    return TypeAdapter(with_config(_CONFIG)(create_typed_dict("Arguments", fields, extra_items=extra_type)))


def _describe_unsupported_field(fields: dict[str, Any]) -> str | None:
    for name, annotation in fields.items():
        try:
            _create_typed_dict_adapter({name: annotation}, Any).json_schema()
        except PydanticUserError as error:
            if error.code in ("schema-for-unknown-type", "invalid-for-json-schema"):
                return f"the type of the parameter `{name}` is not JSON-serializable"
    return None


def _build_result_adapter(annotation: Any, definition: Any) -> tuple[TypeAdapter[Any] | None, SchemaValidator | None]:
    """Return the adapter of `tuple[annotation]` if it customizes serialization, and the validator of the output."""
    try:
        result_type = _resolve_annotation(annotation, definition)
        if get_origin(result_type) in _ITERATOR_TYPES:
            result_type = GenericAlias(list, get_args(result_type)[:1] or Any)
        result_type = adapt_msgspec_annotation(result_type, "the return type")
        # The tuple lets `_CONFIG` apply to any type: pydantic rejects a config for a bare dataclass.
        adapter: TypeAdapter[Any] = TypeAdapter(tuple[result_type], config=_CONFIG)  # type: ignore[valid-type]
        tuple_schema = build_json_schema(adapter, "serialization")
    except NameError, PydanticUserError:  # imported only for type checkers, or unknown to pydantic
        return None, None
    [schema] = tuple_schema["prefixItems"]
    definitions = {"$defs": tuple_schema["$defs"]} if "$defs" in tuple_schema else {}
    output_schema = _build_output_schema(schema)
    return (
        adapter if _has_custom_serialization(adapter.core_schema) else None,
        SchemaValidator(output_schema | definitions) if output_schema else None,
    )


def _build_output_schema(schema: Schema) -> Schema | None:
    """Return the schema of a step's output for the result `schema`, or None if that may or may not be a mapping."""
    if get_schema_types(schema) == ["object"]:
        return schema
    if _may_be_object(schema):
        return None
    return {"type": "object", "properties": {"result": schema}, "required": ["result"]}


def _may_be_object(schema: Schema) -> bool:
    if "anyOf" in schema:
        return any(map(_may_be_object, schema["anyOf"]))
    return "enum" not in schema and "object" in (get_schema_types(schema) or ["object"])


def _has_custom_serialization(node: Any) -> bool:
    """Return whether the core schema `node` has a serializer or an alias outside models, which apply their own."""
    if isinstance(node, list):
        return any(map(_has_custom_serialization, node))
    if not isinstance(node, dict) or node.get("type") == "model":
        return False
    return "serialization" in node or "serialization_alias" in node or _has_custom_serialization(list(node.values()))
