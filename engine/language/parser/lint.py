"""Warnings about valid YAML that probably differs from what the author intended. An ambiguous case gets none."""

import re
from collections.abc import Container

from engine.language.diagnostics import DiagnosticReport
from engine.language.document import ScalarNode, advance_position

# `#{{ x }}`, `#PR-{{ x }}` and `#1 for {{ x }}` were meant as text; `# was {{ x }}` is a real comment.
_TEMPLATE_IN_COMMENT = re.compile(r"#(?:[\w-]*|\d.*?)\{\{.*\}\}")
_NAME = r"(?:input|steps|loop|secrets)\.\w++"
_POSTFIX = r"(?:\.\w+(?:\([^()]*\))?|\[[^\[\]]+\]| *\| *[a-z_]+(?:\([^()]*\))?)*+"
_OPERAND = rf"""(?:{_NAME}|\d+(?:\.\d+)?|'[^']*'|"[^"]*"|\[[^\[\]]*\]|true|false|null)"""
_OPERATOR = r"(?: *(?:[-+*/%~]|[<>]=?|[=!]=) *| (?:and|or|in|not in|if|else) (?:not )?)"
_EXPRESSION = re.compile(rf"(?:not )?({_NAME}){_POSTFIX}(?:{_OPERATOR}{_OPERAND}{_POSTFIX})*+")
_REGEX_WITH_BACKSPACE = re.compile(r"""regex_(?:search|replace|findall)\s*\(\s*(?:'[^']*\x08|"[^"]*\x08)""")


def check_template_in_comment(scalar: ScalarNode, report: DiagnosticReport) -> None:
    """Warn if ` #` in a plain scalar starts a comment that contains a template."""
    if not scalar.comment or (scalar.text and type(scalar.value) is not str):
        return
    if _TEMPLATE_IN_COMMENT.match(scalar.comment[:200]):
        position = advance_position(scalar.position, scalar.raw)
        message = "` #` starts a comment, so the template after it is ignored"
        report.add_warning(position, "lost-template", message, "put the whole value in quotes")
    elif "{#" in scalar.text and "#}" in scalar.comment[:200]:
        position = advance_position(scalar.position, scalar.raw)
        message = "` #` starts a YAML comment, so the `{#` before it is never closed and its text would be sent"
        report.add_warning(position, "lost-template", message, "put the whole value in quotes")


def check_literal_expression(scalar: ScalarNode, declared_names: Container[str], report: DiagnosticReport) -> None:
    """Warn about an expression without `{{ }}`. `declared_names` distinguishes `input.name` from a file `input.txt`."""
    if not scalar.style and (match := _EXPRESSION.fullmatch(scalar.text)) and match[1] in declared_names:
        message = f"`{scalar.text}` is literal text here, not an expression"
        hint = f'write "{{{{ {scalar.text} }}}}" to evaluate it, or put it in quotes if it is text'
        report.add_warning(scalar.position, "literal-expression", message, hint)


def check_backspace_escape(scalar: ScalarNode, report: DiagnosticReport, *, is_pattern: bool) -> None:
    """Warn about a regular expression's word boundary in double quotes, which YAML parses as a backspace."""
    if "\b" in scalar.text and "\\b" in scalar.raw and (is_pattern or _REGEX_WITH_BACKSPACE.search(scalar.text)):
        message = r"inside double quotes `\b` is a backspace, not a word boundary"
        report.add_warning(scalar.position, "backspace", message, "double the backslash, or use single quotes or `|`")


def check_trailing_newline(scalar: ScalarNode, report: DiagnosticReport) -> None:
    """Warn about an escaped newline after a single `{{ }}`, which evaluation discards."""
    if scalar.style == '"' and re.fullmatch(r'"\{\{(?:(?!\}\}).)*\}\}(?:\\[rn])+"', scalar.raw):
        message = "a string that is a single `{{ }}` evaluates to the bare value, so this newline is discarded"
        hint = "concatenate it inside the braces: `{{ value ~ '\\n' }}`"
        report.add_warning(scalar.position, "lost-line-end", message, hint)
