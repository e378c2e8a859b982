"""Compiles the statements of a template to a closure that takes the variables and returns the text."""

from collections.abc import Callable, Sequence

from jinja2 import nodes

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.expressions.builtins import to_array
from engine.language.expressions.errors import EvaluationError, check_text_length, describe_value
from engine.language.expressions.evaluator import ExpressionCompiler, to_engine_error
from engine.language.expressions.paths import FOR_STATE_KEY, CompiledExpression, Variables
from engine.language.values import Json, to_text


class _RenderBuffer:
    """The output of one rendering, with the counters that enforce its length and iteration limits."""

    __slots__ = ("_iteration_count", "_length", "parts")

    def __init__(self) -> None:
        self.parts: list[str] = []
        self._length = 0
        self._iteration_count = 0

    def write_text(self, text: str) -> None:
        self._length += len(text)
        if self._length > limits.TEXT_LENGTH:  # tested inline to save a call per write
            check_text_length(self._length)
        self.parts.append(text)

    def count_iterations(self, count: int) -> None:
        self._iteration_count += count
        if self._iteration_count > limits.LIST_LENGTH:
            raise EvaluationError(
                f"the template's loops need {self._iteration_count:,} iterations, "
                f"which exceeds the limit of {limits.LIST_LENGTH:,}"
            )


type _CompiledStatement = Callable[[Variables, _RenderBuffer], None]
type _CompiledTarget = Callable[[Variables, Json], None]


def compile_template(template: nodes.Template) -> CompiledExpression:
    """Return a closure that renders a validated `template`, or raises `EngineError` at the tag that fails."""
    body = _compile_block(template.body, ExpressionCompiler())

    def render_template(variables: Variables) -> str:
        buffer = _RenderBuffer()
        body(dict(variables), buffer)  # copied, because `set` assigns to it
        return "".join(buffer.parts)

    return render_template


def _compile_block(statements: Sequence[nodes.Node], compiler: ExpressionCompiler) -> _CompiledStatement:
    children = [child for node in statements for child in (node.nodes if isinstance(node, nodes.Output) else [node])]
    compiled_children = [(child, _compile_statement(child, compiler)) for child in children]

    def render_block(variables: Variables, buffer: _RenderBuffer) -> None:
        for node, statement in compiled_children:
            try:
                statement(variables, buffer)
            except EngineError:
                raise
            except Exception as error:
                raise to_engine_error(error, node) from None

    return render_block


def _compile_statement(node: nodes.Node, compiler: ExpressionCompiler) -> _CompiledStatement:
    match node:
        case nodes.TemplateData(data=text):
            return lambda variables, buffer: buffer.write_text(text)
        case nodes.If():
            return _compile_if(node, compiler)
        case nodes.For():
            return _compile_for(node, compiler)
        case nodes.Assign():
            assign = _compile_target(node.target)
            expression = compiler.compile_node(node.node)
            return lambda variables, buffer: assign(variables, expression(variables))
        case nodes.AssignBlock():
            return _compile_set_block(node, compiler)
    expression = compiler.compile_node(node)
    return lambda variables, buffer: buffer.write_text(to_text(expression(variables)))


def _compile_if(node: nodes.If, compiler: ExpressionCompiler) -> _CompiledStatement:
    branches = [
        (branch.test, compiler.compile_node(branch.test), _compile_block(branch.body, compiler))
        for branch in (node, *node.elif_)
    ]
    else_body = _compile_block(node.else_, compiler)

    def render_if(variables: Variables, buffer: _RenderBuffer) -> None:
        for condition_node, condition, body in branches:
            try:
                is_true = condition(variables)
            except Exception as error:
                raise to_engine_error(error, condition_node) from None
            if is_true:
                return body(variables, buffer)
        return else_body(variables, buffer)

    return render_if


def _compile_for(node: nodes.For, compiler: ExpressionCompiler) -> _CompiledStatement:
    assign = _compile_target(node.target)
    iterable = compiler.compile_node(node.iter)
    condition = compiler.compile_node(node.test) if node.test else None
    body = _compile_block(node.body, ExpressionCompiler(in_for_loop=True))
    else_body = _compile_block(node.else_, compiler)

    def create_scope(variables: Variables, item: Json) -> Variables:
        scope = dict(variables)
        assign(scope, item)
        return scope

    def render_for(variables: Variables, buffer: _RenderBuffer) -> None:
        items = to_array(iterable(variables))
        buffer.count_iterations(len(items))
        if condition:
            items = [item for item in items if condition(create_scope(variables, item))]
        for index, item in enumerate(items):
            scope = create_scope(variables, item)
            scope[FOR_STATE_KEY] = (items, index)
            body(scope, buffer)
        if not items:
            else_body(dict(variables), buffer)

    return render_for


def _compile_set_block(node: nodes.AssignBlock, compiler: ExpressionCompiler) -> _CompiledStatement:
    assign = _compile_target(node.target)
    body = _compile_block(node.body, compiler)

    def capture_block(variables: Variables, buffer: _RenderBuffer) -> None:
        start = len(buffer.parts)
        body(dict(variables), buffer)
        assign(variables, "".join(buffer.parts[start:]))
        del buffer.parts[start:]

    return capture_block


def _compile_target(target: nodes.Node) -> _CompiledTarget:
    """Return a function that assigns a value to `target`, which is a name or a tuple of targets."""
    if isinstance(target, nodes.Name):
        name = target.name
        return lambda variables, value: variables.__setitem__(name, value)
    assert isinstance(target, nodes.Tuple)
    targets = [_compile_target(item) for item in target.items]

    def unpack_array(variables: Variables, value: Json) -> None:
        if not isinstance(value, list) or len(value) != len(targets):
            actual = f"an array of length {len(value)}" if isinstance(value, list) else describe_value(value)
            raise EvaluationError(f"cannot unpack {actual} into {len(targets)} names")
        for assign, item in zip(targets, value, strict=True):
            assign(variables, item)

    return unpack_array
