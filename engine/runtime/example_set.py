"""The validated rows of an `ask` step's `examples`."""

import re
from collections.abc import Collection, Iterable, Mapping

from jinja2 import nodes as jinja
from msgspec import Struct

from engine.language import nodes
from engine.language.expressions import Template
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import TOO_DEEP_MESSAGE, Json, is_too_deep, to_text
from engine.runtime.inputs import parse_typed_text
from engine.runtime.tool import Tool


class Example(Struct, frozen=True):
    """One row. `inputs` are the machine inputs with which the step's prompt is rendered for it."""

    text: str  # of the `input` column
    normalized_text: str
    inputs: dict[str, Json]
    answer: Json  # a `returns` object, or text


class ExampleSet(Struct, frozen=True):
    """The examples of one step. `ranking_tool` is set for `select: nearest`, and is the callee `reference`."""

    examples: list[Example]
    renders_prompt: bool  # if false, an example's `text` is its whole user message
    reference: str
    ranking_tool: Tool | None

    def list_own_indexes(self, query: str, inputs: Iterable[Json]) -> list[int]:
        """Return the indexes of the examples that are the current row, which would reveal its answer."""
        query = normalize_text(query)
        if self.renders_prompt:
            return [index for index, example in enumerate(self.examples) if example.normalized_text == query]
        input_texts = {normalize_text(value) for value in inputs if isinstance(value, str)}
        return [
            index
            for index, example in enumerate(self.examples)
            if (text := example.normalized_text) in input_texts
            or (text in query and re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", query))
        ]


def normalize_text(text: str) -> str:
    """Return `text` without differences in case and whitespace."""
    return " ".join(text.casefold().split())


def list_prompt_inputs(step: nodes.AskStep) -> list[str]:
    """Return the inputs that the prompt of `step` reads, or an empty list if it also reads any other variable."""
    if not (isinstance(step.prompt, Template) and (tree := step.prompt.tree)):
        return []
    all_nodes = [tree, *tree.find_all(jinja.Node)]
    variables = [node for node in all_nodes if isinstance(node, jinja.Name)]
    local_names = {variable.name for variable in variables if variable.ctx != "load"}
    names = []
    for node in all_nodes:
        match node:
            case jinja.Getattr(node=jinja.Name(name="input"), attr=name):
                names.append(name)
            case jinja.Getitem(node=jinja.Name(name="input"), arg=jinja.Const(value=str() as name)):
                names.append(name)
    reads_only_inputs = sum(variable.name not in local_names for variable in variables) == len(names)
    return list(dict.fromkeys(names)) if reads_only_inputs else []


def parse_columns(row: Mapping[str, Json], validator: SchemaValidator, names: Collection[str]) -> dict[str, Json]:
    """Return the columns of `row` that are in `names`, with text parsed as the types that `validator` declares."""
    return {
        name: parse_typed_text(row[name], schema) if isinstance(row[name], str) else row[name]
        for name, schema in validator.properties.items()
        if name in row and name in names
    }


def parse_answer(row: Mapping[str, Json], returns: SchemaValidator | None, output_column: str | None) -> Json:
    """Return the answer in `row`: in `output_column`, or else in the columns that name the fields of `returns`.

    Raises `ValidationError` if it is missing or invalid.
    """
    if is_too_deep(row):
        raise ValidationError([f"the row is {TOO_DEEP_MESSAGE}"])
    if output_column and output_column not in row:
        raise ValidationError([f"`{output_column}` is empty"])
    answer = row[output_column] if output_column else row
    if returns is None:
        return to_text(answer)
    if output_column and len(returns.properties) == 1:
        answer = dict.fromkeys(returns.properties, answer)
    elif isinstance(answer, str):
        answer = parse_typed_text(answer, returns.schema)
    if isinstance(answer, dict) and returns.properties:
        answer = parse_columns(answer, returns, returns.properties)
    return returns.validate(answer)
