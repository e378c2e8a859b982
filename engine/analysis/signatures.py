"""Typing rules for filters and methods.

The subject and return types come from each builtin's annotations. The rules here refine what those cannot express.
"""

from collections.abc import Callable, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, get_args, get_origin

from msgspec import Struct
from msgspec.structs import replace

from engine.analysis.operations import (
    TypeCheckError,
    excludes_field,
    find_equality_error,
    infer_field,
    infer_subsequence,
)
from engine.analysis.types import (
    ANY,
    ARRAY,
    BOOLEAN,
    INTEGER,
    NOTHING,
    NUMBER,
    OBJECT,
    STRING,
    Type,
    join_types,
    make_array_type,
    make_object_type,
    make_type,
    narrow_enums,
)
from engine.language.expressions import FILTERS, METHODS
from engine.language.expressions.builtins import AsArray, Builtin

_URL_ENCODED_STRING = Type(STRING.kinds, is_url_encoded=True)
_TYPES_BY_ANNOTATION: Mapping[object, Type] = frozendict(
    {str: STRING, int: INTEGER, float: make_type("integer", "number"), bool: BOOLEAN, list: ARRAY, dict: OBJECT}
)


class TypedCall(Struct, frozen=True):
    """A call of the filter or method `name` on `subject`, with the types of its arguments."""

    name: str
    subject: Type
    arguments: list[Type]
    keywords: Mapping[str, Type]

    def get_argument(self, index: int, name: str) -> Type | None:
        """Return the positional argument at `index`, or else the keyword argument `name`."""
        return self.arguments[index] if index < len(self.arguments) else self.keywords.get(name)


type _TypingRule = Callable[[TypedCall], Type]


def infer_filter_call(call: TypedCall) -> Type:
    """Return the result type of a filter. Raise `TypeCheckError` if the call always fails."""
    return _infer_builtin_call(FILTERS.get(call.name), _FILTER_RULES.get(call.name), call)


def infer_method_call(call: TypedCall) -> Type:
    """Return the result type of a method. Raise `TypeCheckError` if the call always fails."""
    return _infer_builtin_call(METHODS.get(call.name), _METHOD_RULES.get(call.name), call)


def _infer_builtin_call(builtin: Builtin | None, rule: _TypingRule | None, call: TypedCall) -> Type:
    subject_type, return_type = get_signature_types(builtin) if builtin else (ANY, ANY)
    if call.subject.cannot_be(*subject_type.kinds):
        hint = f"pass {subject_type}; it applies only to the value just before it, so a longer expression needs `( )`"
        raise TypeCheckError("wrong-type", f"`{call.name}` cannot take {call.subject}", hint, call.name)
    return rule(call) if rule else return_type


@cache
def get_signature_types(builtin: Builtin) -> tuple[Type, Type]:
    """Return the types of the first parameter and of the result."""
    subject = next(iter(builtin.signature.parameters.values()))
    return _convert_annotation(subject.annotation), _convert_annotation(builtin.signature.return_annotation)


def _convert_annotation(annotation: object) -> Type:
    if get_origin(annotation) is Annotated:  # the argument is coerced
        return make_type("array", "string", "object") if annotation == AsArray else ANY
    if isinstance(annotation, UnionType):
        return join_types(*map(_convert_annotation, get_args(annotation)))
    return _TYPES_BY_ANNOTATION.get(get_origin(annotation) or annotation, ANY)


def _make_constant_rule(result: Type) -> _TypingRule:
    return lambda call: result


def _make_attribute_rule(index: int, rule: _TypingRule) -> _TypingRule:
    """Return a rule that checks the `attribute` argument at `index`, then applies `rule`."""

    def infer_call(call: TypedCall) -> Type:
        _infer_attribute(call, index)
        return rule(call)

    return infer_call


def _get_string_literal(argument: Type | None) -> str | None:
    """Return the value of `argument` if it can be only one string."""
    if argument and argument.values and len(argument.values) == 1 and "string" in argument.kinds:
        literal: str = argument.values[0]
        return literal
    return None


def _infer_attribute(call: TypedCall, index: int) -> Type:
    """Return the type of the item attribute that the argument at `index` names, or else of the item itself."""
    result = call.subject.iteration_type
    argument = call.get_argument(index, "attribute")
    if argument is None:
        return result
    path = _get_string_literal(argument)
    if path is None or "," in path:
        return ANY
    for name in path.split("."):
        if name.isdecimal():
            return ANY
        if result.get_field(name) is None and _allows_missing_attribute(call) and not excludes_field(result, name):
            return ANY
        result = infer_field(result, name, "each item")
    return result


def _allows_missing_attribute(call: TypedCall) -> bool:
    test_name = _get_string_literal(call.arguments[1]) if len(call.arguments) > 1 else None
    return "default" in call.keywords or test_name in ("defined", "undefined")


def _get_max_length(call: TypedCall) -> int | None:
    return call.subject.upper_bound if call.subject.kinds == ARRAY.kinds else None


def _join_default(result: Type, default: Type | None) -> Type:
    return join_types(result, default) if default else result


def _infer_item(call: TypedCall) -> Type:
    return call.subject.iteration_type


def _infer_list(call: TypedCall) -> Type:
    return make_array_type(call.subject.iteration_type, _get_max_length(call))


def _infer_selectattr(call: TypedCall) -> Type:
    attribute = _infer_attribute(call, 0)
    test_name = _get_string_literal(call.arguments[1]) if len(call.arguments) == 3 else None
    tests_enum_equality = test_name in ("eq", "equalto", "==", "ne", "!=") and attribute.enum is not None
    if tests_enum_equality and (error := find_equality_error(attribute, call.arguments[2])):
        raise error
    return narrow_enums(_infer_list(call), [attribute.enum])


def _infer_select(call: TypedCall) -> Type:
    return narrow_enums(_infer_list(call), [call.subject.item_type.enum])


def _infer_map(call: TypedCall) -> Type:
    if not call.arguments:
        item = join_types(_infer_attribute(call, 0), call.keywords.get("default", NOTHING))
    elif filter_name := _get_string_literal(call.arguments[0]):
        item = infer_filter_call(TypedCall(filter_name, call.subject.iteration_type, call.arguments[1:], call.keywords))
    else:
        item = ANY
    return make_array_type(item, _get_max_length(call))


def _infer_join(call: TypedCall) -> Type:
    return _URL_ENCODED_STRING if _infer_attribute(call, 1).is_url_safe else STRING


def _infer_reverse(call: TypedCall) -> Type:
    keys = _infer_list(call) if "object" in call.subject.kinds else NOTHING
    return join_types(infer_subsequence(call.subject), keys)


def _infer_flatten(call: TypedCall) -> Type:
    levels = [call.subject.iteration_type]
    while levels[-1].items:
        levels.append(levels[-1].item_type)
    if "array" in levels[-1].kinds or call.arguments or call.keywords:
        return ARRAY
    leaves = (replace(level, kinds=level.kinds - {"array"}, items=None, upper_bound=None) for level in levels)
    return make_array_type(join_types(*leaves))


def _infer_merge(call: TypedCall) -> Type:
    operands = [call.subject, *call.arguments]
    all_closed_objects = all(operand.is_closed and operand.kinds == OBJECT.kinds for operand in operands)
    if call.keywords or len(operands) < 2 or not all_closed_objects:
        return OBJECT
    required = frozenset().union(*(operand.required for operand in operands))
    return make_object_type(join_types(*operands).fields, required=required)


def _infer_default(call: TypedCall) -> Type:
    return join_types(call.subject, call.get_argument(0, "default_value") or STRING)


def _infer_get(call: TypedCall) -> Type:
    key = _get_string_literal(call.get_argument(0, "key"))
    field_type = call.subject.any_field_type if key is None else call.subject.get_field(key)
    return _join_default(field_type or ANY, call.get_argument(1, "default"))


_FILTER_RULES: Mapping[str, _TypingRule] = frozendict(
    {
        **dict.fromkeys(("capitalize", "lower", "title", "upper"), _make_constant_rule(STRING)),
        **dict.fromkeys(("first", "last"), _infer_item),
        **dict.fromkeys(("min", "max"), _make_attribute_rule(1, _infer_item)),
        **dict.fromkeys(("select", "reject"), _infer_select),
        **dict.fromkeys(("selectattr", "rejectattr"), _infer_selectattr),
        **dict.fromkeys(("default", "d"), _infer_default),
        "int": lambda call: _join_default(INTEGER, call.get_argument(0, "default")),
        "float": lambda call: _join_default(NUMBER, call.get_argument(0, "default")),
        "list": _infer_list,
        "join": _infer_join,
        "urlencode": _make_constant_rule(_URL_ENCODED_STRING),
        "sort": _make_attribute_rule(2, _infer_list),
        "unique": _make_attribute_rule(1, _infer_list),
        "groupby": _make_attribute_rule(0, _make_constant_rule(make_array_type(ARRAY))),
        "sum": _make_attribute_rule(0, lambda call: ANY if call.get_argument(1, "start") else NUMBER),
        "reverse": _infer_reverse,
        "flatten": _infer_flatten,
        "map": _infer_map,
        "merge": _infer_merge,
    }
)

_METHOD_RULES: Mapping[str, _TypingRule] = frozendict(
    {
        **dict.fromkeys(("capitalize", "casefold", "lower", "title", "upper"), _make_constant_rule(STRING)),
        **dict.fromkeys(("strip", "lstrip", "rstrip", "removeprefix", "removesuffix"), _make_constant_rule(STRING)),
        **dict.fromkeys(
            ("split", "rsplit", "splitlines", "partition", "rpartition", "keys"),
            _make_constant_rule(make_array_type(STRING)),
        ),
        **dict.fromkeys(("startswith", "endswith"), _make_constant_rule(BOOLEAN)),
        **dict.fromkeys(("find", "rfind"), _make_constant_rule(INTEGER)),
        "get": _infer_get,
        "items": _make_constant_rule(make_array_type(ARRAY)),
        "values": lambda call: make_array_type(call.subject.any_field_type),
    }
)
