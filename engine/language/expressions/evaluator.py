"""Compiles the syntax tree of an expression to a closure that takes the variables and returns the value."""

from collections.abc import Sequence

from jinja2 import nodes

from engine.language.errors import EngineError
from engine.language.expressions.builtins import Builtin
from engine.language.expressions.errors import EvaluationError, UndefinedError, check_result, join_within_limit
from engine.language.expressions.filters import FILTERS
from engine.language.expressions.formats import format_percent
from engine.language.expressions.methods import FUNCTIONS, METHODS
from engine.language.expressions.operators import ARITHMETIC, COMPARISONS, BinaryOperator, apply_sign, to_key
from engine.language.expressions.paths import (
    FOR_STATE_KEY,
    LOOP_FIELDS,
    MUTABLE_VARIABLES,
    CompiledExpression,
    Variables,
    capture_for_loop,
    compile_fast_path,
    compile_variable,
    create_subscript_reader,
    get_literal_key,
    get_literal_path,
)
from engine.language.expressions.positions import find_start_location
from engine.language.expressions.predicates import TESTS, UNDEFINED_RESULTS
from engine.language.text import truncate
from engine.language.values import Json, to_text

_MAX_QUOTED_TAG_LENGTH = 200


def to_engine_error(error: Exception, node: nodes.Node) -> EngineError:
    """Return the user-facing form of `error`, with the position and the source text of the failed `node`."""
    location = find_start_location(node)
    assert location  # every expression was parsed from tokens
    tag_text = truncate(" ".join(location.tag.text.split()), _MAX_QUOTED_TAG_LENGTH)
    return EngineError("expression", f"{_describe_error(error)}, in `{tag_text}`", position=location.position)


def _describe_error(error: Exception) -> str:
    match error:
        case RecursionError():
            return "a value is nested too deeply"
        case OverflowError():
            return "a number is too large"
        case MemoryError():
            return "the result does not fit in memory"
        case UnicodeError():
            return "the text contains a lone surrogate, which is not a valid character"
    return str(error)


class ExpressionCompiler:
    """Compiles expression nodes to closures.

    If `in_for_loop` is true, the `LOOP_FIELDS` of `loop` refer to the template's innermost `{% for %}`.
    """

    def __init__(self, in_for_loop: bool = False) -> None:
        self._in_for_loop = in_for_loop

    def compile_node(self, node: nodes.Node | None) -> CompiledExpression:
        """Compile a validated `node`. None, as for an omitted slice bound, evaluates to null."""
        match node:
            case None:
                return lambda variables: None
            case nodes.Const(value=value):
                return lambda variables: value
            case nodes.Name(name="loop") if self._in_for_loop:
                return capture_for_loop
            case nodes.Name(name=name):
                variable = compile_variable(name)
                return (lambda variables: dict(variable(variables))) if name in MUTABLE_VARIABLES else variable
            case nodes.Getattr() | nodes.Getitem():
                return self._compile_path(node)
            case nodes.Slice():
                start, stop, step = self._compile_nodes([node.start, node.stop, node.step])
                return lambda variables: slice(start(variables), stop(variables), step(variables))
            case nodes.List(items=[item_node]):  # fast path for `loop.history + [item]`
                item = self.compile_node(item_node)
                return lambda variables: [item(variables)]
            case nodes.List() | nodes.Tuple():
                items = self._compile_nodes(node.items)
                return lambda variables: [item(variables) for item in items]
            case nodes.Dict():
                pairs = [(self.compile_node(pair.key), self.compile_node(pair.value)) for pair in node.items]
                return lambda variables: {to_key(key(variables)): item(variables) for key, item in pairs}
            case nodes.Filter():
                return self._compile_filter(node)
            case nodes.Test():
                return self._compile_test(node)
            case nodes.Call():
                return self._compile_call(node)
        return self._compile_operation(node)

    def _compile_nodes(self, children: Sequence[nodes.Node | None]) -> list[CompiledExpression]:
        return [self.compile_node(child) for child in children]

    def _compile_operation(self, node: nodes.Node) -> CompiledExpression:
        match node:
            case nodes.And():
                left, right = self._compile_nodes([node.left, node.right])
                return lambda variables: left(variables) and right(variables)
            case nodes.Or():
                left, right = self._compile_nodes([node.left, node.right])
                return lambda variables: left(variables) or right(variables)
            case nodes.Not():
                operand = self.compile_node(node.node)
                return lambda variables: not operand(variables)
            case nodes.UnaryExpr(operator=symbol):
                operand = self.compile_node(node.node)
                return lambda variables: apply_sign(symbol, operand(variables))
            case nodes.CondExpr():
                condition, if_true, if_false = self._compile_nodes([node.test, node.expr1, node.expr2])
                return lambda variables: if_true(variables) if condition(variables) else if_false(variables)
            case nodes.Concat(nodes=[first, second]):
                return self._compile_binary(_concatenate_pair, first, second)
            case nodes.Concat():
                parts = self._compile_nodes(node.nodes)
                return lambda variables: join_within_limit(to_text(part(variables)) for part in parts)
            case nodes.Mod(right=nodes.Tuple()):
                return self._compile_binary(_format_with_tuple, node.left, node.right)
            case nodes.BinExpr():
                return self._compile_binary(ARITHMETIC[node.operator], node.left, node.right)
        assert isinstance(node, nodes.Compare)
        return self._compile_comparison(node)

    def _compile_binary(
        self, operator: BinaryOperator, left_node: nodes.Node, right_node: nodes.Node
    ) -> CompiledExpression:
        left = self.compile_node(left_node)
        if isinstance(right_node, nodes.Const):
            constant = right_node.value
            return lambda variables: operator(left(variables), constant)
        right = self.compile_node(right_node)
        return lambda variables: operator(left(variables), right(variables))

    def _compile_comparison(self, node: nodes.Compare) -> CompiledExpression:
        if len(node.ops) == 1:
            return self._compile_binary(COMPARISONS[node.ops[0].op], node.expr, node.ops[0].expr)
        first = self.compile_node(node.expr)
        comparisons = [(COMPARISONS[operand.op], self.compile_node(operand.expr)) for operand in node.ops]

        def evaluate_chain(variables: Variables) -> bool:
            left = first(variables)
            for compare, operand in comparisons:
                right = operand(variables)
                if not compare(left, right):
                    return False
                left = right
            return True

        return evaluate_chain

    def _compile_path(self, node: nodes.Getattr | nodes.Getitem) -> CompiledExpression:
        subscript = self._compile_subscript(node)
        path = get_literal_path(node)
        return compile_fast_path(path, subscript) if path and not self._is_loop_field(path) else subscript

    def _is_loop_field(self, path: list[str | int]) -> bool:
        return self._in_for_loop and path[0] == "loop" and path[1] in LOOP_FIELDS

    def _compile_subscript(self, node: nodes.Getattr | nodes.Getitem) -> CompiledExpression:
        path = get_literal_path(node)
        if path and len(path) == 2 and self._is_loop_field(path):
            get_field = LOOP_FIELDS[str(path[1])]
            return lambda variables: get_field(*variables[FOR_STATE_KEY])
        read_subscript = create_subscript_reader(node.node)
        if isinstance(node.node, nodes.Name):
            container = compile_variable(node.node.name)  # not `compile_node`, which copies a mutable variable
        else:
            container = self.compile_node(node.node)
        if isinstance(node, nodes.Getitem):
            key = self.compile_node(node.arg)
            return lambda variables: read_subscript(container(variables), key(variables))
        attribute = get_literal_key(node)
        return lambda variables: read_subscript(container(variables), attribute)

    def _compile_filter(self, node: nodes.Filter) -> CompiledExpression:
        operand = self.compile_node(node.node)
        if node.name in ("default", "d"):
            operand = _catch_undefined(operand, None)
        return self._compile_builtin(FILTERS[node.name], [operand], node)

    def _compile_test(self, node: nodes.Test) -> CompiledExpression:
        test = self._compile_builtin(TESTS[node.name], [self.compile_node(node.node)], node)
        return _catch_undefined(test, UNDEFINED_RESULTS[node.name]) if node.name in UNDEFINED_RESULTS else test

    def _compile_call(self, node: nodes.Call) -> CompiledExpression:
        if isinstance(node.node, nodes.Name):
            return self._compile_builtin(FUNCTIONS[node.node.name], [], node)
        assert isinstance(node.node, nodes.Getattr)
        if node.node.attr == "cycle":
            return _compile_cycle(self._compile_nodes(node.args))
        return self._compile_builtin(METHODS[node.node.attr], [self.compile_node(node.node.node)], node)

    def _compile_builtin(
        self,
        builtin: Builtin,
        leading_arguments: list[CompiledExpression],
        node: nodes.Filter | nodes.Test | nodes.Call,
    ) -> CompiledExpression:
        keywords = [str(keyword.key) for keyword in node.kwargs]
        call = builtin.compile_call(len(leading_arguments) + len(node.args), keywords)
        arguments = leading_arguments + self._compile_nodes([*node.args, *(keyword.value for keyword in node.kwargs)])
        match arguments:
            case [first]:
                return lambda variables: call(first(variables))
            case [first, second]:
                return lambda variables: call(first(variables), second(variables))
        return lambda variables: call(*[argument(variables) for argument in arguments])


def _catch_undefined(expression: CompiledExpression, fallback: Json) -> CompiledExpression:
    def evaluate_or_fall_back(variables: Variables) -> Json:
        try:
            return expression(variables)
        except UndefinedError:
            return fallback

    return evaluate_or_fall_back


def _concatenate_pair(left: Json, right: Json) -> Json:
    return check_result(to_text(left) + to_text(right))


def _format_with_tuple(left: Json, values: list[Json]) -> Json:
    """Evaluate `left % (a, b)`. Only a tuple literal is unpacked: an array after `%` is a single value."""
    return format_percent(left, values) if isinstance(left, str) else ARITHMETIC["%"](left, values)


def _compile_cycle(choices: list[CompiledExpression]) -> CompiledExpression:
    def evaluate_cycle(variables: Variables) -> Json:
        if FOR_STATE_KEY not in variables:
            raise EvaluationError("`loop.cycle` works only inside `{% for %}`")
        _, index = variables[FOR_STATE_KEY]
        return choices[index % len(choices)](variables)

    return evaluate_cycle
