"""The parsed form of a value in a machine: literal JSON with templates at any of its leaves."""

from jinja2 import nodes
from msgspec import Struct

from engine.language.diagnostics import Position
from engine.language.errors import EngineError
from engine.language.expressions.evaluator import ExpressionCompiler, to_engine_error
from engine.language.expressions.paths import CompiledExpression, Variables
from engine.language.expressions.positions import find_position
from engine.language.expressions.renderer import compile_template
from engine.language.values import Json


class Constant(Struct, frozen=True):
    """A literal value that contains no template."""

    value: Json
    position: Position

    def evaluate(self, variables: Variables) -> Json:
        return self.value


class ArrayValue(Struct, frozen=True):
    """An array whose items may contain templates."""

    items: tuple[Value, ...]
    position: Position

    def evaluate(self, variables: Variables) -> Json:
        return [item.evaluate(variables) for item in self.items]


class ObjectValue(Struct, frozen=True):
    """An object whose values may contain templates."""

    entries: dict[str, Value]
    key_positions: dict[str, Position]
    position: Position

    def evaluate(self, variables: Variables) -> Json:
        return {key: value.evaluate(variables) for key, value in self.entries.items()}


class Template:
    """A string that contains `{{ }}` or `{% %}`.

    `tree` is an expression node for a single `{{ }}`, a `jinja2.nodes.Template` for text, or None if parsing failed.
    """

    __slots__ = ("_compiled", "position", "source", "tree")

    def __init__(self, source: str, position: Position, tree: nodes.Node | None) -> None:
        self.source = source
        self.position = position
        self.tree = tree
        self._compiled: CompiledExpression = self._compile_and_evaluate

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.source!r})"

    def evaluate(self, variables: Variables) -> Json:
        """Return the template's value for `variables`, or raise an `EngineError` of kind `expression`."""
        try:
            return self._compiled(variables)
        except EngineError:
            raise
        except Exception as error:
            assert self.tree
            raise to_engine_error(error, self.tree) from None

    def locate_node(self, node: nodes.Node, word: str | None = None) -> Position:
        """Return the source position of `node`, a descendant of `tree`, or of `word` within it."""
        return find_position(node, word) or self.position

    def _compile_and_evaluate(self, variables: Variables) -> Json:
        """Compile on first use, because `check` evaluates no template and a run seldom evaluates all of them."""
        if self.tree is None:
            raise EngineError("expression", f"`{self.source}` is not a valid expression", position=self.position)
        if isinstance(self.tree, nodes.Template):
            self._compiled = compile_template(self.tree)
        else:
            self._compiled = ExpressionCompiler().compile_node(self.tree)
        return self._compiled(variables)


class Expression(Template):
    """A single expression whose `{{ }}` is optional, as in `if` and `while`."""

    __slots__ = ()


Value = Constant | ArrayValue | ObjectValue | Template  # not a `type` statement, which `isinstance` rejects
