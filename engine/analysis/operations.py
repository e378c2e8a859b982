"""Typing rules for operators, field access and indexing.

A `label` parameter is the name of the operand in an error message.
"""

from engine.analysis.assignability import suggest_value
from engine.analysis.types import (
    ANY,
    INTEGER,
    NOTHING,
    NUMBER,
    NUMERIC_KINDS,
    STRING,
    Type,
    join_types,
    make_array_type,
)
from engine.language.diagnostics import find_closest_match, suggest_name
from engine.language.errors import BaseError
from engine.language.values import format_preview


class TypeCheckError(BaseError):
    """An operation that fails for every value of its operand types. `token` is the source text to point at."""

    def __init__(self, code: str, message: str, hint: str, token: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.token = token


def infer_field(owner: Type, name: str, label: str) -> Type:
    """Return the type of `owner.name`. Raise `TypeCheckError` if the field cannot exist."""
    field_type = owner.get_field(name) if owner.kinds else NOTHING
    if field_type:
        return field_type
    if "object" in owner.kinds:
        hint = suggest_name(name, owner.fields, "fields")
        raise TypeCheckError("unknown-field", f"{label} has no field `{name}`", hint, name)
    if name in ("length", "size", "count"):
        hint = "count with `| length`"
    elif "array" in owner.kinds:
        hint = f"read one item, as in `[0].{name}`, or all with `| map(attribute='{name}')`"
    else:
        hint = "only objects have fields" + ("; parse JSON text with `| from_json`" if "string" in owner.kinds else "")
    raise TypeCheckError("unknown-field", f"{label} is {owner}, so it has no field `{name}`", hint, name)


def excludes_field(owner: Type, name: str) -> bool:
    """Return whether the missing field `name` is an error even under `default`.

    It is not for a computed object with no similar key, which may simply omit an optional field.
    """
    return owner.is_declared or "object" not in owner.kinds or find_closest_match(name, owner.fields) is not None


def infer_subscript(owner: Type, label: str) -> Type:
    """Return the type of `owner[key]` for a computed or numeric key. Raise `TypeCheckError` for a scalar `owner`."""
    if owner.cannot_be("array", "string", "object"):
        message = f"{label} is {owner}, which cannot be indexed"
        raise TypeCheckError("wrong-type", message, "index an array, a string or an object")
    return join_types(owner.item_type, owner.any_field_type, STRING if "string" in owner.kinds else NOTHING)


def infer_subsequence(owner: Type) -> Type:
    """Return the type of a selection of the items of an array or the characters of a string."""
    array_type = make_array_type(owner.item_type) if "array" in owner.kinds else NOTHING
    return join_types(array_type, STRING if "string" in owner.kinds else NOTHING)


def infer_iteration(iterable: Type, label: str) -> Type:
    """Return the type that iterating over `iterable` yields. Raise `TypeCheckError` if it is not iterable."""
    if iterable.cannot_be("array", "string", "object"):
        message = f"{label} is {iterable}, which is not iterable"
        raise TypeCheckError("wrong-type", message, "count up to a number with `range(n)`")
    return ANY if iterable == ANY else iterable.iteration_type


def infer_range(arguments: list[Type]) -> Type:
    """Return the type of `range(*arguments)`, with a maximum length where the arguments imply one."""
    match arguments:
        case [Type(upper_bound=int(stop))]:
            return make_array_type(INTEGER, max(stop, 0))
        case [Type(values=(int(start),)), Type(upper_bound=int(stop))]:
            return make_array_type(INTEGER, max(stop - start, 0))
    return make_array_type(INTEGER)


def infer_binary_operation(operator: str, left: Type, right: Type) -> Type:
    """Return the type of `left operator right`. Raise `TypeCheckError` if the operands are unsupported."""
    if not left.kinds or not right.kinds:
        return NOTHING
    result = join_types(_infer_numeric_result(operator, left, right), _infer_sequence_result(operator, left, right))
    if not result.kinds:
        hint = _suggest_operator_fix(operator, left, right)
        raise TypeCheckError("wrong-type", f"`{operator}` cannot take {left} and {right}", hint, operator)
    return result


def infer_unary_operation(operator: str, operand: Type) -> Type:
    """Return the type of `-operand` or `+operand`. Raise `TypeCheckError` if `operand` is not numeric."""
    if operand.cannot_be(*NUMERIC_KINDS):
        hint = _suggest_operator_fix("-", operand, operand)
        raise TypeCheckError("wrong-type", f"`{operator}` cannot take {operand}", hint, operator)
    return _infer_numeric_result(operator, operand, INTEGER)


def _infer_numeric_result(operator: str, left: Type, right: Type) -> Type:
    if not (left.kinds & NUMERIC_KINDS and right.kinds & NUMERIC_KINDS):
        return NOTHING
    return NUMBER if operator in ("/", "**") or "number" in left.kinds | right.kinds else INTEGER


def _infer_sequence_result(operator: str, left: Type, right: Type) -> Type:
    common_kinds = left.kinds & right.kinds
    if operator == "+":
        concatenated = NOTHING
        if "array" in common_kinds:
            concatenated = make_array_type(join_types(left.item_type, right.item_type))
        return join_types(concatenated, STRING if "string" in common_kinds else NOTHING)
    if operator == "*":
        orders = ((left, right), (right, left))
        return join_types(*(infer_subsequence(operand) for operand, count in orders if count.kinds & NUMERIC_KINDS))
    return STRING if operator == "%" and "string" in left.kinds else NOTHING


def _suggest_operator_fix(operator: str, left: Type, right: Type) -> str:
    kinds = left.kinds | right.kinds
    if operator == "+" and "object" in left.kinds & right.kinds:
        return "combine objects with `| merge(other)`"
    if operator == "+" and "array" in kinds:
        return "to append one item, wrap it in a list: `items + [item]`"
    if "string" in kinds:
        return ("concatenate strings with `~`, or " if operator == "+" else "") + "parse a number with `| int`"
    return "arithmetic takes numbers; count an array with `| length`"


def check_ordering(left: Type, right: Type) -> None:
    """Raise `TypeCheckError` if `left` and `right` can never be compared with `<`."""
    ordered_kinds = (_get_comparable_kinds(left) & _get_comparable_kinds(right)) - {"object"}
    if left.kinds and right.kinds and not ordered_kinds:
        hint = "compare values of the same type: `| int` parses a number, and `| length` counts an array"
        raise TypeCheckError("wrong-type", f"{left} cannot be ordered against {right}", hint)


def find_equality_error(left: Type, right: Type) -> TypeCheckError | None:
    """Return an error if no value of type `left` equals one of type `right`."""
    if left.kinds and right.kinds and not _get_comparable_kinds(left) & _get_comparable_kinds(right):
        hint = "compare values of the same type: `1` is not `'1'`, nor `true` `'true'`"
        return TypeCheckError("impossible-comparison", f"{left} never equals {right}", hint)
    for enum, other in ((left, right), (right, left)):
        if enum.enum is not None and enum.values and other.values and not set(enum.values) & set(other.values):
            value = other.values[0]
            token = value if isinstance(value, str) else None
            message = f"this is never {format_preview(value)}, so the operands are never equal"
            return TypeCheckError("impossible-comparison", message, suggest_value(value, enum.values), token)
    return None


def _get_comparable_kinds(operand: Type) -> frozenset[str]:
    return operand.kinds | {"number"} if operand.kinds & NUMERIC_KINDS else operand.kinds
