"""Linking and checking a machine's `evals`: their data files, scores, judges and assumptions."""

from collections.abc import Collection

from jinja2 import nodes as jinja
from msgspec import Struct

from engine.analysis.findings import Findings
from engine.analysis.scores import ScoreChecker, get_column_name
from engine.evaluation.dataset import Dataset, EvalRow
from engine.evaluation.side_effects import iter_tool_uses
from engine.execution.loader import load_machine
from engine.language import nodes, walk
from engine.language.diagnostics import Diagnostic, DiagnosticReport, Position, format_names, suggest_name
from engine.language.errors import InvalidMachine, UsageError
from engine.language.expressions import Expression, ObjectValue, Template, Value
from engine.language.sources import SourceCache
from engine.language.validation import Schema, SchemaValidator, ValidationError
from engine.runtime.program import LinkedProgram, Program
from engine.runtime.tool import Tool
from engine.testing.stubs import iter_stub_names, list_mcp_references
from engine.tools.linker import Linker
from engine.tools.references import UnresolvedToolError

SCORE_VARIABLES = ("input", "output", "row", "calls")


class ExpressionScorer(Struct, frozen=True):
    """A score that is an expression. `operands` are the column and the other side of `ACTUAL == row.COLUMN`."""

    expression: Expression
    operands: tuple[Expression, Expression] | None = None
    is_categorical: bool = False
    untyped_column: str | None = None  # that column, if it is text only because the other side's type is unknown


class Judge(Struct, frozen=True):
    """A score that a machine or a Python function returns."""

    callee: LinkedProgram | Tool
    arguments: Value


class Suite(Struct, frozen=True):
    """One eval that has passed `check`. It can score any program with the same inputs and outputs."""

    spec: nodes.EvalSpec
    scorers: dict[str, ExpressionScorer | Judge]
    dataset: Dataset
    column_schemas: dict[str, Schema]

    @property
    def uses_calls(self) -> bool:
        """Whether a score reads `calls`, which takes a replay of each run."""
        values = [
            scorer.arguments if isinstance(scorer, Judge) else scorer.expression for scorer in self.scorers.values()
        ]
        trees = (node.tree for node in walk.iter_nodes(values) if isinstance(node, Template) and node.tree)
        names = (node for tree in trees for node in (tree, *tree.find_all(jinja.Name)) if isinstance(node, jinja.Name))
        return any(node.name == "calls" for node in names)

    @property
    def judge_programs(self) -> list[LinkedProgram]:
        callees = (scorer.callee for scorer in self.scorers.values() if isinstance(scorer, Judge))
        return [callee for callee in callees if isinstance(callee, LinkedProgram)]

    def read_rows(self, provided_inputs: Collection[str] = (), limit: int | None = None) -> list[EvalRow]:
        """Return the first `limit` rows of the data file. Raises `UsageError` for an error in more than one row."""
        return self.dataset.read_rows(self.column_schemas, provided_inputs, limit)


def load_suites(program: Program) -> list[Suite]:
    """Return the evals of `program`. Raises `InvalidMachine` if one has an error."""
    suites, diagnostics = _link_suites(program)
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise InvalidMachine(diagnostics)
    return suites


def check_suites(program: Program) -> list[Diagnostic]:
    """Return the diagnostics of the evals of `program`, and of their judges."""
    return _link_suites(program)[1]


def _link_suites(program: Program) -> tuple[list[Suite], list[Diagnostic]]:
    linkers = [_SuiteLinker(program, spec) for spec in program.machine.evals]
    suites = [linker.link_suite() for linker in linkers]
    return suites, sorted({diagnostic for linker in linkers for diagnostic in linker.list_diagnostics()})


class _SuiteLinker:
    def __init__(self, program: Program, spec: nodes.EvalSpec) -> None:
        self._program = program
        self._spec = spec
        self._findings = Findings()
        self._judge_diagnostics: list[Diagnostic] = []
        self._dataset = Dataset(spec, program)
        try:
            columns, has_text_cells = self._dataset.read_columns()
        except UsageError as error:
            hint = "`data` is relative to this file; `encoding` and `sheet` beside it say how to read it"
            self._findings.add_error(spec.data.position, "unreadable", error.message, hint)
            columns, has_text_cells = [], False
        self._has_text_cells = has_text_cells
        self._accepts_any_name = any(reference.tool is None for reference in list_mcp_references(program))
        call_names = None if self._accepts_any_name else set(iter_stub_names(program))
        self._checker = ScoreChecker(program, spec, columns or None, has_text_cells, call_names, self._findings)

    def link_suite(self) -> Suite:
        """Return the suite, without the scores that cannot be linked."""
        scorers: dict[str, ExpressionScorer | Judge] = {}
        for name, score in self._spec.scores.items():
            if isinstance(score, Expression):
                scorers[name] = self._link_expression(score)
            elif judge := self._link_judge(score):
                scorers[name] = judge
        suite = Suite(self._spec, scorers, self._dataset, self._checker.column_schemas)
        self._check_inputs()
        self._check_tool_names(suite.judge_programs)
        return suite

    def list_diagnostics(self) -> list[Diagnostic]:
        report = DiagnosticReport()
        self._findings.add_to_report(report, errors_only=False)
        return [*report.diagnostics, *self._judge_diagnostics]

    def _link_expression(self, expression: Expression) -> ExpressionScorer:
        self._checker.check_expression(expression)
        match expression.tree:
            case jinja.Compare(expr=left, ops=[jinja.Operand(op="eq", expr=right)]):
                for sides in ((left, right), (right, left)):
                    if column := get_column_name(sides[0]):
                        expected, actual = (Expression(expression.source, expression.position, side) for side in sides)
                        is_categorical = self._checker.is_categorical(actual)
                        is_untyped = self._has_text_cells and not self._checker.column_schemas.get(column)
                        return ExpressionScorer(
                            expression, (expected, actual), is_categorical, column if is_untyped else None
                        )
        return ExpressionScorer(expression)

    def _link_judge(self, use: nodes.ToolUse) -> Judge | None:
        position = use.reference.position
        try:
            callee = self._resolve_judge(use.reference.value)
        except UnresolvedToolError as error:
            self._findings.add_error(position, "unknown-tool", error.message, error.hint)
            return None
        if callee is None:
            return None
        signature = callee.program if isinstance(callee, LinkedProgram) else callee
        names = [name for name in SCORE_VARIABLES if name in signature.inputs.properties]
        arguments = use.arguments or ObjectValue(
            {name: Expression(name, position, jinja.Name(name, "load")) for name in names},
            dict.fromkeys(names, position),
            position,
        )
        environment_inputs = signature.machine.inputs.env if isinstance(signature, Program) else {}
        required = [name for name in signature.inputs.required if name not in environment_inputs]
        self._checker.check_arguments(use, arguments, SchemaValidator(signature.inputs.schema | {"required": required}))
        fields = signature.outputs.properties if signature.outputs else {}
        if fields and not fields.keys() & {"score", "result"}:
            message = f"`{use.reference.value}` returns {format_names(fields)}, but no `score`"
            self._findings.add_error(position, "wrong-type", message, "return `score`, and optionally `reason`")
        return Judge(callee, arguments)

    def _resolve_judge(self, reference: str) -> LinkedProgram | Tool | None:
        """Return None for a machine that has errors. Raises `UnresolvedToolError`."""
        if reference.startswith(("std/", "mcp/")):
            raise UnresolvedToolError(
                f"`{reference}` cannot be a judge", "write `./judge.yaml` or `./file.py:function`"
            )
        report = DiagnosticReport()
        callee = Linker(SourceCache(), report).resolve(reference, self._program.machine)
        if not isinstance(callee, Program):
            self._judge_diagnostics += report.diagnostics
            return callee if isinstance(callee, Tool) else None
        result = load_machine(callee.machine.path)
        self._judge_diagnostics += result.diagnostics
        return None if result.has_errors else result.linked_program

    def _check_inputs(self) -> None:
        try:
            SchemaValidator(self._program.inputs.schema | {"required": []}).validate(self._spec.inputs)
        except ValidationError as error:
            hint = "match the declaration under the machine's `inputs`"
            self._findings.add_error(self._spec.position, "bad-value", f"invalid `given`: {error}", hint)

    def _check_tool_names(self, judge_programs: list[LinkedProgram]) -> None:
        outputs_by_name = {
            name: callee.outputs for names, _, _, callee in iter_tool_uses(self._program) for name in names
        }
        tool_names = {
            *outputs_by_name,
            *(name for judge in judge_programs for names, *_ in iter_tool_uses(judge.program) for name in names),
        }
        for step in walk.iter_machine_steps(self._program.machine):
            if isinstance(step, nodes.AskPersonStep) and step.id:
                outputs_by_name[step.id] = step.returns.validator if step.returns else None
        assumptions = self._spec.assumptions or ObjectValue({}, {}, self._spec.position)
        for name, value in assumptions.entries.items():
            self._checker.check_assumption(name, value, outputs_by_name.get(name))
            self._check_name(name, assumptions.key_positions[name], outputs_by_name)
        for real_name in self._spec.real_names:
            self._check_name(real_name.value, real_name.position, tool_names)

    def _check_name(self, name: str, position: Position, valid_names: Collection[str]) -> None:
        if name not in valid_names and not self._accepts_any_name:
            hint = suggest_name(name, sorted(valid_names), "names")
            self._findings.add_error(position, "unknown-tool", f"`{name}` names no tool call or question", hint)
