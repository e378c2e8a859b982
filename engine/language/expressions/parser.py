"""Parses text into templates with Jinja's parser, inlining includes and reporting each error at its position."""

import re
from collections.abc import Callable

from jinja2 import TemplateSyntaxError, nodes
from jinja2.lexer import TokenStream
from jinja2.parser import Parser

from engine.language import limits
from engine.language.diagnostics import DiagnosticReport, Position, suggest_name
from engine.language.errors import UsageError
from engine.language.expressions.lexer import ENVIRONMENT, iter_tokens, strip_comments
from engine.language.expressions.positions import ScalarSource, SourceExcerpt, TemplateSource, TokenLocation
from engine.language.expressions.templates import Constant, Expression, Template
from engine.language.expressions.tree_cache import ACTIVE_TREE_CACHE
from engine.language.expressions.validator import InvalidTemplateError, create_nesting_error, iter_errors

type IncludeReader = Callable[[str], tuple[str, str]]

_STATEMENTS = ("if", "for", "set", "raw", "include")
_CLOSING_DELIMITERS = frozendict({"{{": "}}", "{%": "%}"})
_SYNTAX_HINT = "correct the expression; for literal braces, put the text between `{% raw %}` and `{% endraw %}`"
_BARE_HINT = "write one expression with no `{{ }}` inside it, such as `input.count > 3`"


def parse_text(
    text: str, excerpt: SourceExcerpt, report: DiagnosticReport, read_include: IncludeReader
) -> Constant | Template:
    """Parse the string value `text`, whose source is `excerpt`, and add any errors to `report`.

    `read_include` takes a path and returns the file's name and text, or raises `UsageError`.
    """
    if "{{" not in text and "{%" not in text and strip_comments(text) == text:
        return Constant(text, excerpt.position)
    return Template(text, excerpt.position, _get_tree(ScalarSource(text, excerpt), read_include, report))


def parse_expression(text: str, excerpt: SourceExcerpt, report: DiagnosticReport) -> Expression:
    """Parse `text` as one expression, with or without `{{ }}` around it, and add any errors to `report`."""
    return Expression(text, excerpt.position, _get_tree(ScalarSource(text, excerpt), None, report))


def _get_tree(source: ScalarSource, read_include: IncludeReader | None, report: DiagnosticReport) -> nodes.Node | None:
    """Return the tree of a template, or of an expression if `read_include` is None."""
    cache = ACTIVE_TREE_CACHE.get()
    if cache and (tree := cache.take_tree(source, read_include is None)):
        return tree
    if read_include:
        parse = _TemplateParser(source, _IncludeLoader(read_include)).parse_value
    else:
        parse = _TemplateParser(source, None, is_bare=not source.text.lstrip().startswith("{{")).parse_single_expression
    tree = _parse_and_validate(parse, source.excerpt.position, report)
    if cache and tree:
        cache.add_tree(source, read_include is None, tree)
    return tree


def _parse_and_validate(
    parse: Callable[[], nodes.Node], default_position: Position, report: DiagnosticReport
) -> nodes.Node | None:
    """Return the tree from `parse`, or add its errors to `report` and return None."""
    try:
        tree = parse()
        errors = list(iter_errors(tree))
    except InvalidTemplateError as parse_error:
        errors = [parse_error]
    except RecursionError:
        errors = [create_nesting_error()]
    for error in errors:
        report.add_error(error.position or default_position, error.code, error.message, error.hint)
    return None if errors else tree


class _IncludeLoader:
    """Loads the files that one template includes, rejecting cycles and enforcing the include limits."""

    def __init__(self, read_include: IncludeReader) -> None:
        self._read_include = read_include
        self._stack: list[str] = []
        self._file_count = 0
        self._total_length = 0

    def load_statements(self, path: str, position: Position) -> list[nodes.Node]:
        """Return the parsed body of the file at `path`, or raise `InvalidTemplateError`."""
        try:
            name, text = self._read_include(path)
        except UsageError as error:
            hint = "paths are relative to the machine's file"
            raise InvalidTemplateError(position, "include", error.message, hint) from None
        self._check_cycle(name, position)
        self._count_file(text, position)
        source = TemplateSource(text, SourceExcerpt(Position(name, 1, 1), text))
        self._stack.append(name)
        body = _TemplateParser(source, self).parse_template().body
        self._stack.pop()
        return body

    def _check_cycle(self, name: str, position: Position) -> None:
        if name in self._stack:
            cycle = " -> ".join([*self._stack[self._stack.index(name) :], name])
            raise InvalidTemplateError(position, "include", f"the includes form a cycle: {cycle}", "remove one of them")

    def _count_file(self, text: str, position: Position) -> None:
        self._file_count += 1
        self._total_length += len(text)
        if self._file_count > limits.INCLUDES or self._total_length > limits.FILE_BYTES:
            message = (
                f"{self._file_count:,} includes with {self._total_length:,} characters in total exceed "
                f"the limit of {limits.INCLUDES:,} files or {limits.FILE_BYTES // limits.MIB} MiB"
            )
            raise InvalidTemplateError(position, "include", message, "include fewer or smaller files")


class _TemplateParser(Parser):
    """Jinja's parser, restricted to `_STATEMENTS`. It raises `InvalidTemplateError` for a syntax error."""

    def __init__(self, source: TemplateSource, include_loader: _IncludeLoader | None, is_bare: bool = False) -> None:
        super().__init__(ENVIRONMENT, "")
        self._source = source
        self._include_loader = include_loader
        self._is_bare = is_bare

    def parse_template(self) -> nodes.Template:
        return nodes.Template(self._parse_to_end(self.subparse), lineno=1)

    def parse_value(self) -> nodes.Node:
        """Return the expression if the text is exactly one `{{ }}`, and otherwise the template."""
        template = self.parse_template()
        text = strip_comments(self._source.text).strip()
        match template.body:
            case [nodes.Output(nodes=parts)] if text.startswith("{{") and text.endswith("}}"):
                parts = [part for part in parts if not (isinstance(part, nodes.TemplateData) and part.data.isspace())]
                if len(parts) == 1:
                    return parts[0]
        return template

    def parse_single_expression(self) -> nodes.Node:
        if not self._source.text.strip():
            raise InvalidTemplateError(None, "syntax", "the expression is empty", _BARE_HINT)
        tree = self._parse_to_end(self.parse_expression) if self._is_bare else self.parse_value()
        if isinstance(tree, nodes.Template):
            message = "this must be one expression, but there is text outside `{{ }}`"
            raise InvalidTemplateError(None, "syntax", message, _BARE_HINT)
        return tree

    def _parse_to_end[T](self, parse: Callable[[], T]) -> T:
        try:
            self.stream = TokenStream(iter_tokens(self._source, self._is_bare), None, None)
            tree = parse()
            if not self.stream.eos:
                self.fail(f"unexpected {self.stream.current.value!r}")
        except TemplateSyntaxError as error:
            raise self._convert_syntax_error(error) from None
        return tree

    def _convert_syntax_error(self, error: TemplateSyntaxError) -> InvalidTemplateError:
        location = error.lineno if isinstance(error.lineno, TokenLocation) else None
        if location and not self._is_bare and (delimiter := _find_missing_delimiter(location.tag.text)):
            message = f"`{location.tag.text[:2]}` is never closed with `{delimiter}`"
            return InvalidTemplateError(self._source.get_position(location.tag.start), "syntax", message, _SYNTAX_HINT)
        message = str(error.message).replace("end of print statement", "}}").replace("end of statement block", "%}")
        message = message.replace("end of template", "end of text").rstrip(".")
        position = location.position if location else None
        hint = _BARE_HINT if self._is_bare else _SYNTAX_HINT
        return InvalidTemplateError(position, "syntax", f"invalid expression: {message}", hint)

    def parse_statement(self) -> nodes.Node | list[nodes.Node]:
        token = self.stream.current
        location = token.lineno
        assert isinstance(location, TokenLocation)
        if token.type == "name" and token.value not in _STATEMENTS:
            raise self._create_statement_error(token.value, location.position)
        try:
            statement = super().parse_statement()
        except TemplateSyntaxError:
            if self.stream.current.type != "eof" or _find_missing_delimiter(location.tag.text):
                raise
            message = f"`{{% {token.value} %}}` is never closed"
            raise InvalidTemplateError(
                location.position, "syntax", message, f"add `{{% end{token.value} %}}`"
            ) from None
        if isinstance(statement, nodes.Include):
            return self._inline_include(statement, location.position)
        return statement

    def _create_statement_error(self, name: str, position: Position) -> InvalidTemplateError:
        expected = [token.removeprefix("name:") for tokens in self._end_token_stack[-1:] for token in tokens]
        hint = suggest_name(name, [*expected, *_STATEMENTS], "statements here")
        if name.startswith("end") and not expected:
            hint = "remove it, or open the block that it closes"
        return InvalidTemplateError(position, "statement", f"`{{% {name} %}}` is not allowed here", hint)

    def _inline_include(self, node: nodes.Include, position: Position) -> list[nodes.Node]:
        match node:
            case nodes.Include(template=nodes.Const(value=str(path)), ignore_missing=False, with_context=True):
                return self._include_loader.load_statements(path, position) if self._include_loader else []
        hint = 'write `{% include "prompts/x.md" %}`, and choose between files with `{% if %}`'
        raise InvalidTemplateError(position, "include", "`include` takes only a literal path", hint)

    def parse_primary(self, with_namespace: bool = False) -> nodes.Expr:
        node = super().parse_primary(with_namespace)
        return nodes.Const(None, lineno=node.lineno) if isinstance(node, nodes.Name) and node.name == "null" else node


def _find_missing_delimiter(text: str) -> str | None:
    """Return the closing delimiter of the tag that starts `text`, if the next tag or the end of `text` precedes it."""
    delimiter = _CLOSING_DELIMITERS.get(text[:2])
    return delimiter if delimiter and delimiter not in re.split(r"\{[{%]", text[2:], maxsplit=1)[0] else None
