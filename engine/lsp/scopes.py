"""The types that the checker infers at a position in a machine."""

import re
from collections.abc import Sequence

from engine.analysis import names
from engine.analysis.checker import TypeChecker
from engine.analysis.findings import Findings
from engine.analysis.inference import TemplateAnalysis
from engine.analysis.leaf_types import LeafChecker
from engine.analysis.result_types import StepType
from engine.analysis.schemas import get_declared_type
from engine.analysis.scope import WILDCARD, Namespace, Symbol, TypeScope
from engine.analysis.step_index import StepIndex
from engine.analysis.types import (
    ANY,
    NOTHING,
    OBJECT,
    STRING,
    VALUE_KINDS,
    Type,
    join_types,
    make_array_type,
    make_object_type,
)
from engine.language import nodes
from engine.language.diagnostics import DiagnosticReport, Position
from engine.language.expressions import LOOP_FIELDS, SourceExcerpt, Template, parse_expression
from engine.language.values import to_json
from engine.runtime.program import Program

_NAMESPACES: tuple[Namespace, ...] = ("variable", "step", "loop", "finished_loop")
_CALL_TYPE = make_object_type({"prompt": STRING, "system": STRING, "model": STRING, "with": OBJECT, "output": ANY})
_BINDING_TAG = re.compile(r"\{%[-+]?\s*(?:(endfor)|(for|set)\s+([\w, ]+?)\s*(?:\bin\b|=)(.*?))\s*[-+]?%\}", re.DOTALL)
_MAX_FORMATTED_DEPTH = 2


class _ScopeRecorder(LeafChecker):
    """Copies the scope at each of `positions`. A loop or a flow is checked repeatedly, so the copies are joined."""

    def __init__(self, program: Program, step_index: StepIndex, findings: Findings, positions: set[Position]) -> None:
        super().__init__(program, step_index, findings)
        self.symbols: dict[Position, dict[Symbol, Type]] = {}
        self.secret_positions: set[Position] = set()
        self._positions = positions

    def record_scope(self, position: Position, scope: TypeScope) -> None:
        if position not in self._positions or self._findings.is_suppressed:
            return
        symbols = self.symbols.setdefault(position, {})
        for namespace in _NAMESPACES:
            for name in set(scope.get_names(namespace)) - {WILDCARD}:
                previous_type = symbols.get((namespace, name), NOTHING)
                symbols[namespace, name] = join_types(previous_type, scope.find_type(namespace, name) or ANY)

    def analyze_template(self, template: Template, scope: TypeScope, allow_secrets: bool = False) -> TemplateAnalysis:
        self.record_scope(template.position, scope)
        if allow_secrets:
            self.secret_positions.add(template.position)
        return super().analyze_template(template, scope, allow_secrets)


class TypeQuery(TypeChecker):
    """Checks `program`, and keeps the scope of the first of `positions` that has a template or a step."""

    def __init__(self, program: Program, positions: Sequence[Position]) -> None:
        super().__init__(program, StepIndex(program.machine), Findings())
        self._leaf_checker = self._recorder = _ScopeRecorder(program, self._step_index, self._findings, set(positions))
        self.step_types: dict[str, Type] = {}
        self.check_machine()
        self._scope = self._create_root_scope()
        self._allows_secrets = not self._recorder.secret_positions.isdisjoint(positions)
        self._in_for_block = False
        if position := next((position for position in positions if position in self._recorder.symbols), None):
            self._scope.bind_symbols(self._recorder.symbols[position])

    def _check_step(self, step: nodes.Step, outer_scope: TypeScope) -> StepType:
        self._recorder.record_scope(step.position, outer_scope)
        result = super()._check_step(step, outer_scope)
        if step.id:
            self.step_types[step.id] = result.type
        return result

    def bind_test_variables(self, stub_names: list[str], is_eval: bool) -> None:
        """Replace the scope by that of a test's `assert`, or of an eval's score."""
        self._scope = TypeScope()
        self._scope.bindings["variable"] = {
            "input": get_declared_type(self._program.inputs),
            "output": get_declared_type(self._program.outputs),
            "calls": make_object_type(dict.fromkeys(stub_names, make_array_type(_CALL_TYPE))),
            "row" if is_eval else "files": OBJECT,
        }

    def bind_template_variables(self, text: str) -> None:
        """Bind the variables of the `set` tags and the unclosed `for` tags in the template prefix `text`."""
        outer_scope = self._scope
        for is_end, keyword, targets, expression in _BINDING_TAG.findall(text):
            if is_end:
                self._scope = self._scope.parent or outer_scope
                continue
            value_type = self.infer_expression(expression)
            if keyword == "for":
                self._scope = TypeScope(self._scope)
                value_type = value_type.iteration_type
            for name in re.findall(r"\w+", targets):
                self._scope.bindings["variable"][name] = ANY if "," in targets else value_type
        self._in_for_block = self._scope is not outer_scope

    def infer_expression(self, text: str) -> Type:
        """Return the type of the expression `text`, or `ANY` if it is invalid."""
        if text in names.NAMESPACES:
            return self.get_variables().get(text, NOTHING)
        expression = parse_expression(text, SourceExcerpt(self._machine.position, text), DiagnosticReport())
        return TemplateAnalysis(expression, self._scope, self._step_index, Findings(), self._allows_secrets).type

    def get_variables(self) -> dict[str, Type]:
        """Return the type of each visible name. A namespace is an object, and is omitted if it is empty."""
        loop_fields = {name: names.get_jinja_loop_field_type(name) for name in LOOP_FIELDS if self._in_for_block}
        namespaces = {
            "steps": self._get_bindings("step"),
            "loop": self._get_bindings("finished_loop") | self._get_bindings("loop") | loop_fields,
            "secrets": dict.fromkeys(self._machine.secrets if self._allows_secrets else (), STRING),
        }
        objects = {name: make_object_type(fields) for name, fields in namespaces.items() if fields}
        return objects | self._get_bindings("variable")

    def _get_bindings(self, namespace: Namespace) -> dict[str, Type]:
        return {name: self._scope.find_type(namespace, name) or ANY for name in self._scope.get_names(namespace)}


def format_type(value_type: Type, depth: int = 0) -> str:
    """Return `value_type` in a notation like that of `returns`, such as `{paths: [string]}`."""
    if value_type.kinds == ANY.kinds:
        return "any"
    if value_type.values and value_type.enum is not None:
        return " | ".join(map(to_json, value_type.values))
    return (
        " | ".join(_format_kind(value_type, kind, depth) for kind in VALUE_KINDS if kind in value_type.kinds) or "null"
    )


def _format_kind(value_type: Type, kind: str, depth: int) -> str:
    if kind == "array" and value_type.items and value_type.items.kinds:
        return f"[{format_type(value_type.items, depth)}]"
    if kind == "object" and value_type.fields and depth < _MAX_FORMATTED_DEPTH:
        fields = (f"{name}: {format_type(field, depth + 1)}" for name, field in value_type.fields.items())
        return f"{{{', '.join(fields)}}}"
    return kind
