"""Translation of libyaml's syntax errors into messages that name the likely cause."""

import re
from typing import Any

import yaml
from msgspec import Struct

from engine.language.diagnostics import Position
from engine.language.values import TOO_DEEP_MESSAGE

# (message, hint) pairs
UNQUOTED_TEMPLATE = ("a template at the start of a value needs quotes", 'quote the whole value: "{{ ... }}"')
TOO_DEEP = (f"this is {TOO_DEEP_MESSAGE}", "flatten it")
_INVALID_ESCAPE = ("inside double quotes, a backslash starts an escape", "use single quotes, or double the backslash")

_QUOTE_HINT = "put the whole value in quotes, or write it on the next lines after `|`"
_BLOCK_VALUE_PREFIX = re.compile(r" *(?:- +)*(?:[\w?$./-]+: +)?")
_QUOTED_SCALAR = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+'""")


class SyntaxDiagnosis(Struct, frozen=True):
    """The likely cause of a YAML syntax error."""

    position: Position
    message: str
    hint: str
    is_specific: bool = True  # false if the error may be a consequence of an earlier one
    recovered_text: str | None = (
        None  # the source with the invalid value replaced by null, so that parsing can continue
    )


def diagnose_error(error: yaml.YAMLError, text: str, file: str) -> SyntaxDiagnosis:
    """Return the diagnosis of `error`, which libyaml raised while parsing `text`, the content of `file`."""
    if isinstance(error, yaml.reader.ReaderError):
        return _diagnose_control_character(error, text, file)
    assert isinstance(error, yaml.MarkedYAMLError)
    lines = text.split("\n")
    return _diagnose_quoting(error, lines, file) or _diagnose_structure(error, lines, file)


def _diagnose_control_character(error: Any, text: str, file: str) -> SyntaxDiagnosis:
    lines = text.encode(errors="surrogatepass")[: error.position].decode(errors="ignore").split("\n")
    position = Position(file, len(lines), len(lines[-1]) + 1)
    hint = r'remove it, or write it as an escape inside double quotes, such as "\e"'
    return SyntaxDiagnosis(position, "YAML does not allow this control character", hint)


def _diagnose_quoting(error: Any, lines: list[str], file: str) -> SyntaxDiagnosis | None:
    """Diagnose a value on the failing line whose quotes are missing or of the wrong kind."""
    mark = error.problem_mark
    line = _get_line(lines, mark)
    prefix = _BLOCK_VALUE_PREFIX.match(line)
    start = prefix.end() if prefix else 0
    message_and_hint = _classify_quoting_error(line[start:], error.problem) if mark.column >= start else None
    if message_and_hint is None:
        return None
    recovered_text = "\n".join([*lines[: mark.line], line[:start] + "~", *lines[mark.line + 1 :]])
    return SyntaxDiagnosis(Position(file, mark.line + 1, start + 1), *message_and_hint, recovered_text=recovered_text)


def _classify_quoting_error(value: str, libyaml_message: str) -> tuple[str, str] | None:
    if value.startswith(("{{", "{%")):
        return UNQUOTED_TEMPLATE
    if value.startswith('"') and _is_escape_error(libyaml_message):
        return _INVALID_ESCAPE
    quoted = _QUOTED_SCALAR.match(value)
    if quoted and value[quoted.end() :].strip()[:1] not in ("", "#", ":", ",", "]", "}"):
        return "the value continues after its closing quote", "wrap it all in the other kind of quotes, or use `|`"
    if value.startswith(("*", "@", "`", "%")):
        return f"a value that starts with {value[0]} needs quotes", _QUOTE_HINT
    if value.startswith("[") and "expected key" in libyaml_message and not value.rstrip().endswith("]"):
        return "a value that starts with [ is parsed as a list", _QUOTE_HINT
    if libyaml_message.startswith("mapping values") and re.match(r"[^\"'\t].*:( |$)", value):
        return "`: ` inside an unquoted value is parsed as the end of a key", _QUOTE_HINT
    return None


def _diagnose_structure(error: Any, lines: list[str], file: str) -> SyntaxDiagnosis:
    mark = error.problem_mark
    context = error.context or ""
    if "tab character" in error.problem or _get_line(lines, mark)[mark.column : mark.column + 1] == "\t":
        return SyntaxDiagnosis(_get_position(mark, lines, file), "YAML does not allow a tab here", "indent with spaces")
    if "simple key" in context:
        mark = error.context_mark
        message = "this line is not `key: value`"
        hint = "write `key: value`, with a space after the colon; indent text that continues from the line above"
    elif "quoted scalar" in context and "unexpected" in error.problem:
        mark = error.context_mark
        message = "this quote is never closed"
        hint = "add the closing quote"
    elif "nesting depth" in error.problem:  # libyaml's own limit, which it may reach during lookahead
        message, hint = TOO_DEEP
    elif _is_escape_error(error.problem):
        message, hint = _INVALID_ESCAPE
    elif "alias" in context:
        message = "a value that starts with * needs quotes"
        hint = "put the whole value in quotes"
    elif "flow" in context:
        message = f"the brackets opened on line {error.context_mark.line + 1} cannot be parsed: {error.problem}"
        hint = "close every bracket, and inside them quote any value that contains `{{ }}`, brackets, `,` or `: `"
    else:
        message = f"this is not valid YAML: {error.problem}"
        hint = "align the keys of a mapping and the dashes of a list, close every quote, and quote text with `: `"
    return SyntaxDiagnosis(_get_position(mark, lines, file), message, hint, is_specific=False)


def _is_escape_error(libyaml_message: str) -> bool:
    return "escape" in libyaml_message or "hexdecimal" in libyaml_message  # libyaml's spelling


def _get_line(lines: list[str], mark: Any) -> str:
    return "".join(lines[mark.line : mark.line + 1])


def _get_position(mark: Any, lines: list[str], file: str) -> Position:
    return Position(file, min(mark.line + 1, len(lines)), mark.column + 1)
