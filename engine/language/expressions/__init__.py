"""Values and expressions: a subset of Jinja's syntax, evaluated over plain JSON."""

from engine.language.expressions.filters import FILTERS
from engine.language.expressions.methods import FUNCTIONS, METHODS
from engine.language.expressions.parser import parse_expression, parse_text
from engine.language.expressions.paths import LOOP_FIELDS, Variables
from engine.language.expressions.positions import SourceExcerpt
from engine.language.expressions.predicates import TESTS
from engine.language.expressions.templates import ArrayValue, Constant, Expression, ObjectValue, Template, Value

__all__ = [
    "FILTERS",
    "FUNCTIONS",
    "LOOP_FIELDS",
    "METHODS",
    "TESTS",
    "ArrayValue",
    "Constant",
    "Expression",
    "ObjectValue",
    "SourceExcerpt",
    "Template",
    "Value",
    "Variables",
    "parse_expression",
    "parse_text",
]
