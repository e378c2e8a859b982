"""The `calculate` tool: evaluates arithmetic expressions."""

import ast
import math
import operator
import re
from collections.abc import Callable

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.expressions.errors import INTEGER_BOUND
from engine.language.values import Json
from engine.runtime.tool import ToolContext, ToolMetadata, define_standard_tool

type _Number = int | float
_ALLOWED_CHARACTERS = re.compile(r"[-+*/%().0-9eE_ ]+")


@define_standard_tool(ToolMetadata(read_only=True, hermetic=True))
def calculate(context: ToolContext, expression: str) -> Json:
    if len(expression) > limits.ARITHMETIC_LENGTH:
        raise EngineError("tool", f"the expression is past the limit of {limits.ARITHMETIC_LENGTH} characters")
    try:
        return {"result": _evaluate_node(_parse_expression(" ".join(expression.split())))}
    except SyntaxError:
        raise EngineError("tool", "this is not arithmetic; use only numbers, + - * / // % ** and ( )") from None
    except ZeroDivisionError:
        raise EngineError("tool", "division by zero") from None
    except OverflowError:
        limit = f"{limits.INTEGER_DIGITS} digits for an integer, and about 1e308 otherwise"
        raise EngineError("tool", f"the result is too large: the limit is {limit}") from None
    except RecursionError, MemoryError:
        raise EngineError("tool", "the expression has too many parts; work it out in steps") from None


def _parse_expression(expression: str) -> ast.expr:
    if not _ALLOWED_CHARACTERS.fullmatch(expression):
        raise SyntaxError
    return ast.parse(expression, mode="eval").body


def _evaluate_node(node: ast.expr) -> _Number:
    match node:
        case ast.Constant(value=int() | float() as number):
            return _check_magnitude(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_node(operand)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _evaluate_node(operand)
        case ast.BinOp():
            return _evaluate_binary_chain(node)
    raise SyntaxError


def _evaluate_binary_chain(node: ast.expr) -> _Number:
    """Evaluate left-nested binary operations iteratively, because a long sum would exceed the recursion limit."""
    operations = []
    while isinstance(node, ast.BinOp):
        operations.append(node)
        node = node.left
    result = _evaluate_node(node)
    for operation in reversed(operations):
        result = _check_magnitude(_BINARY_OPERATORS[type(operation.op)](result, _evaluate_node(operation.right)))
    return result


def _check_magnitude(number: _Number) -> _Number:
    if abs(number) >= INTEGER_BOUND:
        raise OverflowError
    return number


def _compute_quotient(left: _Number, right: _Number) -> _Number:
    is_exact = isinstance(left, int) and isinstance(right, int) and left % right == 0
    return left // right if is_exact else left / right


def _compute_power(base: _Number, exponent: _Number) -> _Number:
    if abs(base) > 1 and exponent * math.log10(abs(base)) > limits.INTEGER_DIGITS:
        raise OverflowError
    result = base**exponent
    if not isinstance(result, int | float):
        raise EngineError("tool", "the result is not a real number")
    return result


_BINARY_OPERATORS: frozendict[type[ast.operator], Callable[[_Number, _Number], _Number]] = frozendict(
    {
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.Div: _compute_quotient,
        ast.FloorDiv: operator.floordiv,
        ast.Mod: operator.mod,
        ast.Pow: _compute_power,
    }
)
