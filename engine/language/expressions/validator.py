"""Rejects syntax that Jinja parses but machines do not support, and calls that are not in the builtin tables."""

from collections.abc import Iterator, Sequence

from jinja2 import nodes

from engine.language import limits
from engine.language.diagnostics import Position, find_closest_match, format_names, suggest_name
from engine.language.errors import BaseError
from engine.language.expressions.errors import EvaluationError, check_result
from engine.language.expressions.filters import FILTERS
from engine.language.expressions.methods import FUNCTIONS, METHODS
from engine.language.expressions.paths import MUTABLE_VARIABLES
from engine.language.expressions.positions import find_position
from engine.language.expressions.predicates import TESTS

_TABLES_BY_CATEGORY = frozendict(filter=FILTERS, test=TESTS, function=FUNCTIONS, method=METHODS)
# Filters that apply another builtin: the index of the argument that names it, and its category.
_HIGHER_ORDER_FILTERS = frozendict(
    map=(0, "filter"),
    select=(0, "test"),
    reject=(0, "test"),
    selectattr=(1, "test"),
    rejectattr=(1, "test"),
)
_UNSUPPORTED_NAME_HINTS = frozendict(
    random="time and randomness come from tools, so that every run can be replayed",
    append="values are immutable; build a new array, as in `items + [item]`",
    extend="values are immutable; build a new array, as in `items + more`",
    update="values are immutable; build a new object, as in `old | merge(new)`",
    namespace="values are immutable; use filters such as `sum`, `map` and `select`",
    len="use a filter: `value | length`",
    str="use a filter: `value | string`",
)
# The equivalent of each group of filters from other template languages.
_FILTER_EQUIVALENTS = frozendict(
    {
        "size": "value | length",
        "limit take head": "value[:10]",
        "pluck": "value | map(attribute='name')",
        "filter where": "value | selectattr('name', 'eq', 'x')",
        "distinct dedupe": "value | unique",
        "avg average mean": "(value | sum) / (value | length)",
        "contains includes": "item in value",
        "concat": "value + other",
        "combine": "value | merge(other)",
        "parse_json fromjson loads": "value | from_json",
        "json dump dumps to_nice_json stringify": "value | tojson",
        "downcase": "value | lower",
        "upcase": "value | upper",
        "ternary": "a if value else b",
        "ceil": "value | round(0, 'ceil')",
        "floor": "value | round(0, 'floor')",
    }
)


class InvalidTemplateError(BaseError):
    """An error that the parser reports as a diagnostic. If `position` is None, it applies to the whole template."""

    def __init__(self, position: Position | None, code: str, message: str, hint: str) -> None:
        self.position = position
        self.code = code
        self.message = message
        self.hint = hint


def create_nesting_error() -> InvalidTemplateError:
    """Return the error for a template that exceeds `limits.NESTING_DEPTH`."""
    message = f"the template is nested too deeply; the limit is {limits.NESTING_DEPTH} levels"
    return InvalidTemplateError(None, "nesting", message, "split it into `let` variables")


def iter_errors(node: nodes.Node, depth: int = 0) -> Iterator[InvalidTemplateError]:
    """Yield the errors in `node` and its descendants. Raise `InvalidTemplateError` if they are nested too deeply."""
    if depth > limits.NESTING_DEPTH:
        raise create_nesting_error()
    for child in node.iter_child_nodes():
        yield from iter_errors(child, depth + 1)
    try:
        _validate_node(node)
    except InvalidTemplateError as error:
        yield error


def _validate_node(node: nodes.Node) -> None:
    if isinstance(node, nodes.Filter | nodes.Test | nodes.Call):
        _validate_call(node)
    elif isinstance(node, nodes.Const):
        _validate_literal(node)
    elif message_and_hint := _describe_unsupported_syntax(node):
        raise InvalidTemplateError(find_position(node), "statement", *message_and_hint)


def _describe_unsupported_syntax(node: nodes.Node) -> tuple[str, str] | None:
    match node:
        case nodes.Name(name=name, ctx="store") if name in MUTABLE_VARIABLES:
            return f"`{name}` is reserved, and cannot be set", "choose another name"
        case nodes.NSRef():
            return "`set` cannot change a field", _UNSUPPORTED_NAME_HINTS["update"]
        case nodes.For(recursive=True):
            return "a `for` cannot be recursive", "print nested values with `tojson` or `to_yaml`"
        case nodes.AssignBlock(filter=nodes.Filter()):
            return "a `set` block takes no filter", "apply the filter where the variable is used"
        case nodes.Tuple(items=items) if any(isinstance(item, nodes.Slice) for item in items):
            return "a subscript takes one slice", "write `value[a:b][c]`"
    return None


def _validate_literal(node: nodes.Const) -> None:
    try:
        check_result(node.value)
        if isinstance(node.value, str):
            node.value.encode()
    except EvaluationError as error:
        raise InvalidTemplateError(find_position(node), "syntax", str(error), "use a smaller number") from None
    except UnicodeEncodeError:
        message = "the string contains a surrogate, which is not a valid character"
        hint = "write the character itself, or its full code point, as in `\\U0001F600`"
        raise InvalidTemplateError(find_position(node), "syntax", message, hint) from None


def _validate_call(node: nodes.Filter | nodes.Test | nodes.Call) -> None:
    if node.dyn_args or node.dyn_kwargs:
        message = "argument unpacking with `*` or `**` is not supported"
        raise InvalidTemplateError(find_position(node), "arguments", message, "pass each argument explicitly")
    keywords = [str(keyword.key) for keyword in node.kwargs]
    match node:
        case nodes.Filter(name=name):
            _validate_builtin(node, name, "filter", 1 + len(node.args), keywords)
            _validate_higher_order_filter(node, keywords)
        case nodes.Test(name=name):
            _validate_builtin(node, name, "test", 1 + len(node.args), keywords)
        case nodes.Call(node=nodes.Name(name=name)):
            _validate_builtin(node, name, "function", len(node.args), keywords)
        case nodes.Call(node=nodes.Getattr(node=nodes.Name(name="loop"), attr="cycle"), args=[_, *_], kwargs=[]):
            pass
        case nodes.Call(node=nodes.Getattr(attr=name) as callee):
            _validate_builtin(callee, name, "method", 1 + len(node.args), keywords)
        case _:
            message = "only a method or `range` can be called"
            raise InvalidTemplateError(find_position(node), "syntax", message, "remove the parentheses")


def _validate_higher_order_filter(node: nodes.Filter, keywords: list[str]) -> None:
    if node.name not in _HIGHER_ORDER_FILTERS:
        return
    name_index, category = _HIGHER_ORDER_FILTERS[node.name]
    match node.args[name_index:]:
        case [nodes.Const(value=str(name)) as literal, *arguments]:
            _validate_builtin(literal, name, category, 1 + len(arguments), keywords)
        case [] if node.name == "map" and set(keywords) - {"default"} != {"attribute"}:
            message = "`map` takes a filter's name, or `attribute`"
            hint = "write `map('upper')` or `map(attribute='name')`"
            raise InvalidTemplateError(find_position(node, "map"), "arguments", message, hint)


def _validate_builtin(
    node: nodes.Node, name: str, category: str, positional_count: int, keywords: Sequence[str]
) -> None:
    table = _TABLES_BY_CATEGORY[category]
    if name not in table:
        hint = _UNSUPPORTED_NAME_HINTS.get(name) or _suggest_category(name)
        hint = hint or (_suggest_filter(name) if category == "filter" else suggest_name(name, table, f"{category}s"))
        raise InvalidTemplateError(
            find_position(node, name), f"unknown-{category}", f"unknown {category} `{name}`", hint
        )
    if message := table[name].find_argument_error(positional_count, keywords):
        usage = table[name].format_usage(skip_count=0 if category == "function" else 1)
        raise InvalidTemplateError(find_position(node, name), "arguments", message, f"the {category} is `{usage}`")


def _suggest_filter(name: str) -> str:
    for names, equivalent in _FILTER_EQUIVALENTS.items():
        if name in names.split():
            return f"write `{equivalent}`"
    if closest := find_closest_match(name, FILTERS):
        return f"did you mean `{closest}`?"
    return f"the filters are {format_names(FILTERS, len(FILTERS))}; for anything else, `call` a Python function"


def _suggest_category(name: str) -> str | None:
    """Return a hint if `name` is a builtin that was called with the syntax of another category."""
    if name in FILTERS:
        return f"it is a filter: `value | {name}`"
    return f"it is a method: `value.{name}(...)`" if name in METHODS else None
