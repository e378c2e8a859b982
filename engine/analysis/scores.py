"""Type checking of an eval's scores, against the machine's outputs and the columns of its data."""

from collections.abc import Collection, Iterator, Mapping

from jinja2 import nodes as jinja
from msgspec.structs import replace

from engine.analysis.assignability import AssignabilityChecker
from engine.analysis.checker import TypeChecker
from engine.analysis.findings import Findings
from engine.analysis.leaf_types import LeafChecker
from engine.analysis.scope import TypeScope
from engine.analysis.step_index import StepIndex
from engine.analysis.types import ANY, NUMERIC_KINDS, STRING, Type, make_array_type, make_object_type, make_type
from engine.language import nodes, walk
from engine.language.expressions import Expression, Template, Value
from engine.language.validation import Schema, SchemaValidator
from engine.runtime.program import Program

_CALL_TYPE = make_object_type({"prompt": STRING, "system": STRING, "model": STRING, "with": ANY, "output": ANY})


class ScoreChecker:
    """Checks the expressions of `spec`, and adds their diagnostics to `findings`.

    `columns` is None if the data is unreadable, and `call_names` if any name is possible. With `has_text_cells`, a
    column gets the type of what a score compares it with, which `column_schemas` records.
    """

    def __init__(
        self,
        program: Program,
        spec: nodes.EvalSpec,
        columns: Collection[str] | None,
        has_text_cells: bool,
        call_names: Collection[str] | None,
        findings: Findings,
    ) -> None:
        self._spec = spec
        self._findings = findings
        step_index = StepIndex(program.machine)
        self._leaf_checker = LeafChecker(program, step_index, findings)
        input_type = self._leaf_checker.get_declared_type(program.inputs)
        if program.outputs:
            output_type = self._leaf_checker.get_declared_type(program.outputs)
        else:
            output_type = TypeChecker(program, step_index, Findings()).check_machine()
        self._scope = TypeScope()
        variables = self._scope.bindings["variable"]
        calls_type = ANY if call_names is None else _make_record(dict.fromkeys(call_names, make_array_type(_CALL_TYPE)))
        variables |= {"input": input_type, "output": output_type, "calls": calls_type, "row": ANY}
        self.column_schemas: dict[str, Schema] = {name: {} for name in columns or ()}
        column_types = dict.fromkeys(self.column_schemas, STRING if has_text_cells else ANY)
        for name, schema in self._infer_column_schemas() if has_text_cells else ():
            if name in column_types:
                self.column_schemas[name] = schema
                column_types[name] = make_type(schema["type"])
        if columns is not None:
            variables["row"] = _make_record({name: input_type.fields.get(name, column_types[name]) for name in columns})

    def check_expression(self, expression: Expression) -> None:
        """Check a score that is an expression."""
        actual = self._leaf_checker.infer_value(expression, self._scope)
        if actual.cannot_be(*NUMERIC_KINDS):
            message = f"a score must be a boolean or a number, not {actual}"
            self._findings.add_error(expression.position, "wrong-type", message, "compare it with `==` or `in`")

    def check_arguments(self, use: nodes.ToolUse, arguments: Value, inputs: SchemaValidator) -> None:
        """Check the `arguments` of a judge against its `inputs`."""
        expected = self._leaf_checker.get_declared_type(inputs)
        checker = AssignabilityChecker(f"`{use.reference.value}`", "argument", expected, self._findings)
        checker.check_value(self._leaf_checker.infer_typed_value(arguments, self._scope))

    def check_assumption(self, name: str, value: Value, outputs: SchemaValidator | None) -> None:
        """Check an entry of `assuming`, which sees only `row`, against the `outputs` of its tool."""
        scope = TypeScope()
        scope.bindings["variable"]["row"] = self._scope.bindings["variable"]["row"]
        expected = self._leaf_checker.get_declared_type(outputs)
        checker = AssignabilityChecker(f"`{name}`", "output", expected, self._findings)
        checker.check_value(self._leaf_checker.infer_typed_value(value, scope))

    def is_categorical(self, expression: Expression) -> bool:
        """Return whether `expression` has one of a few values, as an enum or a boolean does."""
        value_type = self._infer_silently(expression)
        return value_type.values is not None or value_type.kinds == {"boolean"}

    def _infer_silently(self, expression: Expression) -> Type:
        with self._findings.suppress_diagnostics():
            return self._leaf_checker.infer_value(expression, self._scope)

    def _infer_column_schemas(self) -> Iterator[tuple[str, Schema]]:
        for template in walk.iter_nodes(self._spec.scores):
            if not (isinstance(template, Template) and template.tree):
                continue
            for column_node, other_node in _iter_operand_pairs(template.tree):
                if name := get_column_name(column_node):
                    other_type = self._infer_silently(Expression(template.source, template.position, other_node))
                    if schema := _derive_schema(other_type):
                        yield name, schema


def list_referenced_columns(spec: nodes.EvalSpec) -> set[str]:
    """Return the columns that the scores and assumptions of `spec` read by name."""
    values = walk.iter_nodes([spec.scores, spec.assumptions])
    trees = [value.tree for value in values if isinstance(value, Template) and value.tree]
    accesses = (node for tree in trees for node in (tree, *tree.find_all((jinja.Getattr, jinja.Getitem))))
    return set(filter(None, map(get_column_name, accesses)))


def get_column_name(node: jinja.Node) -> str | None:
    """Return NAME if `node` is `row.NAME` or `row['NAME']`."""
    match node:
        case jinja.Getattr(node=jinja.Name(name="row"), attr=name):
            return name
        case jinja.Getitem(node=jinja.Name(name="row"), arg=jinja.Const(value=str() as name)):
            return name
    return None


def _iter_operand_pairs(tree: jinja.Node) -> Iterator[tuple[jinja.Node, jinja.Node]]:
    """Yield, in both orders, the operands of each comparison and arithmetic operation, whose types must agree."""
    for node in (tree, *tree.find_all((jinja.Compare, jinja.BinExpr))):
        match node:
            case jinja.Compare(expr=left, ops=[jinja.Operand(op=operator, expr=right), *_]):
                if operator not in ("in", "notin"):
                    yield from ((left, right), (right, left))
            case jinja.Add() | jinja.Sub() | jinja.Mul() | jinja.Div():
                yield from ((node.left, node.right), (node.right, node.left))


def _derive_schema(value_type: Type) -> Schema | None:
    if value_type.kinds and value_type.kinds <= {"integer", "number"}:
        return {"type": "number"}
    if value_type.kinds in ({"boolean"}, {"array"}, {"object"}):
        return {"type": min(value_type.kinds)}
    if value_type.kinds == {"string"} and value_type.enum:
        return {"type": "string", "enum": list(value_type.enum)}
    return None


def _make_record(fields: Mapping[str, Type]) -> Type:
    return replace(make_object_type(fields), is_declared=True)
