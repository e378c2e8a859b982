"""Checks for unescaped values interpolated into a shell command, a SQL query or a URL."""

from collections.abc import Iterable, Iterator

from jinja2 import nodes as jinja

from engine.analysis.findings import Findings
from engine.analysis.types import Type
from engine.language.diagnostics import Position
from engine.language.expressions import ObjectValue, Template
from engine.language.expressions.paths import get_literal_path
from engine.language.nodes import ToolUse


def get_interpolated_argument(use: ToolUse, tool: str, name: str) -> Template | None:
    """Return the argument `name` if `use` calls `tool` and the argument is a string with interpolations."""
    if use.reference.value != tool or not isinstance(use.arguments, ObjectValue):
        return None
    value = use.arguments.entries.get(name)
    return value if isinstance(value, Template) and isinstance(value.tree, jinja.Template) else None


def check_shell_quoting(use: ToolUse, findings: Findings) -> None:
    """Report each value that is interpolated into a `std/shell` command without `quote`."""
    if (command := get_interpolated_argument(use, "std/shell", "command")) and command.tree:
        for expression in _iter_unquoted_expressions(command.tree):
            findings.add_error(
                _locate_expression(command, expression),
                "unquoted-shell",
                "this value is interpolated into a shell command, where it could run as code",
                "end it with `| quote`, or pass `command` as a list of arguments",
            )


def check_sql_interpolation(query: Template, segments: Iterable[tuple[jinja.Node, Type]], findings: Findings) -> None:
    """Warn about free text among the `segments` of a `std/sql` query. Numbers and enum values are safe."""
    for node, segment_type in segments:
        is_constrained = segment_type.enum or segment_type.kinds <= {"integer", "number", "boolean"}
        if not isinstance(node, jinja.TemplateData) and not is_constrained:
            message = "this value is interpolated into a SQL query, where it could change the statement"
            hint = "write a placeholder, `?` for SQLite or `$1` for PostgreSQL, and pass the value in `parameters`"
            findings.add_warning(_locate_expression(query, node), "interpolated-sql", message, hint)


def check_url_encoding(url: Template, segments: Iterable[tuple[jinja.Node, Type]], findings: Findings) -> None:
    """Warn about unencoded `segments` in the path or query. Earlier ones form the origin, which encoding breaks."""
    in_path = False
    for node, segment_type in segments:
        if isinstance(node, jinja.TemplateData):
            in_path = in_path or not {"/", "?", "#"}.isdisjoint(node.data.replace("://", ""))
        elif in_path and not segment_type.is_url_safe and (get_literal_path(node) or [""])[0] != "secrets":
            message = "this value is interpolated into a URL, where `?`, `&` or `#` in it would change the request"
            hint = "end it with `| urlencode`, or pass it in `query`"
            findings.add_warning(_locate_expression(url, node), "unencoded-url", message, hint)


def _locate_expression(template: Template, expression: jinja.Node) -> Position:
    first_name = expression if isinstance(expression, jinja.Name) else expression.find(jinja.Name)
    return template.locate_node(first_name, first_name.name) if first_name else template.locate_node(expression)


def _iter_unquoted_expressions(tree: jinja.Node) -> Iterator[jinja.Expr]:
    return (node for output in tree.find_all(jinja.Output) for node in output.nodes if not _is_shell_safe(node))


def _is_shell_safe(node: jinja.Node | None) -> bool:
    match node:
        case None | jinja.TemplateData() | jinja.Const() | jinja.Filter(name="quote"):
            return True
        case jinja.CondExpr():
            return _is_shell_safe(node.expr1) and _is_shell_safe(node.expr2)
        case jinja.Filter(name="join", node=jinja.Filter(name="map", args=[jinja.Const(value="quote")])):
            return all(map(_is_shell_safe, node.args))
    return False
