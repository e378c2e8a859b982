"""Exposes Python functions to expressions as filters, tests, methods and functions.

A builtin's name comes from its table. Its parameter names are the keywords that machine authors write, so they are
public. Its signature defines the arity, and its annotations validate or convert the arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from inspect import Parameter, Signature, signature
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

from engine.language import limits
from engine.language.diagnostics import suggest_name
from engine.language.expressions.errors import EvaluationError, check_result, describe_value
from engine.language.values import Json, to_json, to_text

type _Converter = Callable[[Json], Json]

_TYPE_DESCRIPTIONS: Mapping[object, str] = frozendict(
    {
        str: "a string",
        int: "an integer",
        float: "a number",
        list: "an array",
        dict: "an object",
        NoneType: "null",
    }
)


def to_array(value: Json) -> list[Json]:
    """Return the items of an array, the keys of an object or the characters of a string.

    Raise `EvaluationError` for any other type, or if the conversion exceeds `limits.LIST_LENGTH`.
    """
    if isinstance(value, list):
        return value
    if isinstance(value, dict | str):
        if len(value) > limits.LIST_LENGTH:
            raise EvaluationError(
                f"received a length of {len(value):,}, which exceeds the limit of {limits.LIST_LENGTH:,} items"
            )
        return list(value)
    hint = "; replace null with `| default([])`" if value is None else ""
    raise EvaluationError(f"expected an array, not {describe_value(value)}{hint}")


# A parameter with one of these annotations converts its argument; any other annotation is a type check.
# They are not `type` statements, which would hide them from `get_origin`.
AsString = Annotated[str, to_text]
AsArray = Annotated[list[Json], to_array]
AsBoolean = Annotated[bool, bool]


class Builtin:
    """A filter, test, method or function that expressions call as `name`."""

    def __init__(self, name: str, function: Callable[..., Json]) -> None:
        self.name = name
        self.function = function

    @cached_property
    def signature(self) -> Signature:
        return signature(self.function)

    def find_argument_error(self, positional_count: int, keywords: Sequence[str]) -> str | None:
        """Return an error message if the signature rejects `positional_count` arguments and `keywords`."""
        try:
            self.signature.bind(*range(positional_count), **dict.fromkeys(keywords))
        except TypeError as error:
            return f"wrong arguments for `{self.name}`: {error}"
        return None

    def format_usage(self, skip_count: int) -> str:
        """Return the signature in expression syntax, without its first `skip_count` parameters."""
        parameters = list(self.signature.parameters.values())[skip_count:]
        return f"{self.name}({', '.join(map(_format_parameter, parameters))})" if parameters else self.name

    def compile_call(self, positional_count: int, keywords: Sequence[str] = ()) -> Callable[..., Json]:
        """Return a function that takes `positional_count` arguments, followed by the values of `keywords`.

        Raise `EvaluationError` if the signature rejects such a call.
        """
        if message := self.find_argument_error(positional_count, keywords):
            raise EvaluationError(message)
        converters = self._create_converters(positional_count, keywords)
        function = self.function
        name = self.name

        def call_builtin(*values: Json) -> Json:
            try:
                arguments = list(values)
                for index, convert in converters:
                    arguments[index] = convert(arguments[index])
            except EvaluationError as error:
                raise EvaluationError(f"`{name}` {error}") from None
            if keywords:
                keyword_arguments = dict(zip(keywords, arguments[positional_count:], strict=True))
                return check_result(function(*arguments[:positional_count], **keyword_arguments))
            return check_result(function(*arguments))

        return call_builtin

    def _create_converters(self, positional_count: int, keywords: Sequence[str]) -> list[tuple[int, _Converter]]:
        """Return the index and the converter of each argument whose parameter is not annotated `Json`."""
        keyword_indexes = {keyword: index for index, keyword in enumerate(keywords, positional_count)}
        return [
            (index, _create_converter(parameter.annotation, "" if index == 0 else f" for `{name}`"))
            for name, index in self.signature.bind(*range(positional_count), **keyword_indexes).arguments.items()
            if (parameter := self.signature.parameters[name]).annotation is not Json
        ]


def build_table(functions: Mapping[str, Callable[..., Json]]) -> Mapping[str, Builtin]:
    """Return builtins sorted by name. A key of `functions` may list several aliases, separated by spaces."""
    by_name = {name: function for aliases, function in functions.items() for name in aliases.split()}
    return frozendict({name: Builtin(name, by_name[name]) for name in sorted(by_name)})


def get_builtin(table: Mapping[str, Builtin], name: str, category: str) -> Builtin:
    """Return `table[name]`, or raise an `EvaluationError` that names the `category`, such as "filter"."""
    if name not in table:
        raise EvaluationError(f"unknown {category} `{name}`; {suggest_name(name, table, f'{category}s')}")
    return table[name]


def _create_converter(annotation: Any, parameter_label: str) -> _Converter:
    if get_origin(annotation) is Annotated:
        converter: _Converter = get_args(annotation)[1]
        return converter
    members = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    declared_types = [get_origin(member) or member for member in members]
    accepted_types = {*declared_types, int} if float in declared_types else set(declared_types)

    def check_type(value: Json) -> Json:
        if type(value) not in accepted_types:
            expected = " or ".join(_TYPE_DESCRIPTIONS[declared] for declared in declared_types)
            raise EvaluationError(f"expected {expected}{parameter_label}, not {describe_value(value)}")
        return value

    return check_type


def _format_parameter(parameter: Parameter) -> str:
    if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        return f"{parameter.name}..."
    if parameter.default is Parameter.empty:
        return parameter.name
    return f"{parameter.name}?" if parameter.default is ... else f"{parameter.name}={to_json(parameter.default)}"
