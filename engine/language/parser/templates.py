"""Parsing of values that may contain templates, and of keys that take a bare expression."""

from collections.abc import Callable

from jinja2 import nodes as jinja

from engine.language.diagnostics import DiagnosticReport
from engine.language.document import MappingNode, ScalarNode, SequenceNode
from engine.language.expressions import (
    ArrayValue,
    Constant,
    Expression,
    ObjectValue,
    SourceExcerpt,
    Template,
    Value,
    parse_expression,
    parse_text,
)
from engine.language.parser import lint
from engine.language.parser.entries import FileContext, InvalidEntryError, YamlEntry
from engine.language.values import to_json


def parse_value(entry: YamlEntry) -> Value:
    """Parse a YAML value in which any string may be a template."""
    node = entry.node
    if isinstance(node, MappingNode):
        return parse_mapping(entry)
    if isinstance(node, SequenceNode):
        return ArrayValue(tuple(map(parse_value, entry.get_items())), node.position)
    if not isinstance(node, ScalarNode):
        return _build_placeholder_value(entry)
    _lint_scalar(entry, node)
    return _parse_template(entry.file, node) if type(node.value) is str else Constant(node.value, node.position)


def parse_mapping(entry: YamlEntry, value_parser: Callable[[YamlEntry], Value] = parse_value) -> ObjectValue:
    """Parse a mapping, applying `value_parser` to each value. Raises `InvalidEntryError` for any other node."""
    entries = entry.get_entries()
    values = dict(zip(entries, map(value_parser, entries.values()), strict=True))
    return ObjectValue(values, {name: child.position for name, child in entries.items()}, entry.node.position)


def parse_text_template(entry: YamlEntry) -> Value:
    """Parse a non-null scalar, such as a prompt or a message, as a template."""
    node = entry.node
    if isinstance(node, ScalarNode):
        _lint_scalar(entry, node)
        if node.value is not None:
            return _parse_template(entry.file, node)
    entry.report_mismatch("text", "put the text in quotes, or write it on the next lines after `|`")
    return _build_placeholder_value(entry)


def parse_bare_expression(entry: YamlEntry) -> Expression:
    """Parse an expression that has no `{{ }}`. A YAML boolean, number or list evaluates to itself."""
    node = entry.node
    report = entry.file.report
    if isinstance(node, ScalarNode) and type(node.value) is str:
        lint.check_backspace_escape(node, report, is_pattern=False)
        return parse_expression(node.text, SourceExcerpt(node.position, node.raw), report)
    if isinstance(node, MappingNode) or entry.is_null:
        hint = "write one such as `input.count > 0`, in quotes if it contains `: ` or ` #`"
        entry.report_mismatch("an expression", hint)
        return Expression("", node.position, None)
    tree = entry.try_parse(lambda _: _to_expression_tree(parse_value(entry), report))
    return Expression(to_json(entry.parse_json()), node.position, tree)


def _to_expression_tree(value: Value, report: DiagnosticReport) -> jinja.Node:
    """Return a Jinja expression that evaluates to the same result as `value`."""
    match value:
        case Constant():
            return jinja.Const(value.value)
        case ArrayValue():
            return jinja.List([_to_expression_tree(item, report) for item in value.items])
        case ObjectValue():
            return jinja.Dict(
                [jinja.Pair(jinja.Const(key), _to_expression_tree(item, report)) for key, item in value.entries.items()]
            )
        case Template(tree=jinja.Expr() as tree):
            return tree
        case Template(tree=jinja.Template(body=[jinja.Output(nodes=parts)])):
            return jinja.Concat(
                [jinja.Const(part.data) if isinstance(part, jinja.TemplateData) else part for part in parts]
            )
    if value.tree is not None:
        hint = "build the list in a `compute` step, and refer to that step here"
        report.add_error(value.position, "bad-value", "`{% %}` is not allowed in an expression", hint)
    raise InvalidEntryError


def _parse_template(file: FileContext, node: ScalarNode) -> Constant | Template:
    def load_include(relative_path: str) -> tuple[str, str]:
        path = file.resolve_path(relative_path)
        return str(path), file.sources.read_source(path)

    return parse_text(node.text, SourceExcerpt(node.position, node.raw), file.report, load_include)


def _lint_scalar(entry: YamlEntry, node: ScalarNode) -> None:
    report = entry.file.report
    lint.check_template_in_comment(node, report)
    lint.check_trailing_newline(node, report)
    lint.check_literal_expression(node, entry.file.declared_names, report)
    lint.check_backspace_escape(node, report, is_pattern=entry.name in ("pattern", "regex"))


def _build_placeholder_value(entry: YamlEntry) -> Value:
    """Return a placeholder for an invalid template. The checker infers nothing about its type."""
    return Template("", entry.node.position, None)
