"""Wraps Jinja's lexer, attaching an exact source location to each token."""

import re
from collections.abc import Iterator

from jinja2 import Environment, TemplateSyntaxError
from jinja2.lexer import Token

from engine.language import limits
from engine.language.expressions.positions import TagSpan, TemplateSource, TokenLocation

# `{#` also occurs in shell (`${#list[@]}`) and in Markdown (`{#anchor}`), so it starts a comment only if no `$`
# precedes it and `#}` closes it. Such a `#` is replaced for Jinja by a lone surrogate, which valid text never contains.
_COMMENT = re.compile(r"(?<!\$)\{#((?:(?!(?<!\$)\{#).)*?#\})", re.DOTALL)
_COMMENT_START = "{\ud800"
ENVIRONMENT = Environment(
    comment_start_string=_COMMENT_START, keep_trailing_newline=True, trim_blocks=True, lstrip_blocks=True
)

_ESCAPE = re.compile(r"""\\(?:([nrt\\'"])|(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}))""")
_TRIMMED_LINE_END = re.compile(r"(?<![-+])[%#]\}\n\Z")
_CONTROL_CHARACTERS = frozendict(n="\n", r="\r", t="\t")


def strip_comments(text: str) -> str:
    """Return `text` without its `{# #}` comments."""
    return _COMMENT.sub("", text) if "{#" in text else text


def iter_tokens(source: TemplateSource, is_bare: bool) -> Iterator[Token]:
    """Yield the tokens of `source`, or raise `TemplateSyntaxError`. If `is_bare`, lex it as the inside of `{{ }}`."""
    wrap_tokens = ENVIRONMENT.lexer.wrap  # `lexer` is a slow property
    line_has_text = False
    for location, token_type, text in _iter_raw_tokens(source, is_bare):
        if token_type == "data":
            line_has_text = not text.endswith("\n")
            yield Token(location, token_type, text)
        elif token_type == "string":
            yield Token(location, token_type, _ESCAPE.sub(_decode_escape, text[1:-1]))
        elif token_type == "integer" and len(text) > limits.INTEGER_DIGITS:
            message = f"an integer of length {len(text):,} exceeds the limit of {limits.INTEGER_DIGITS:,} digits"
            raise TemplateSyntaxError(message, location)
        else:
            line_has_text |= token_type == "variable_begin"
            yield from wrap_tokens([(location, token_type, text)])
        # `trim_blocks` is for lines that contain only tags. After text, it would join two lines of a prompt.
        if token_type in ("block_end", "raw_end", "comment_end") and _TRIMMED_LINE_END.search(text):
            if line_has_text:
                yield Token(location, "data", "\n")
            line_has_text = False


def _iter_raw_tokens(source: TemplateSource, is_bare: bool) -> Iterator[tuple[TokenLocation, str, str]]:
    """Yield the location, type and source text of each token other than whitespace."""
    lexer_input = source.text.replace("\r", "\v")  # Jinja would convert a carriage return to a line feed
    if "{#" in lexer_input:
        lexer_input = _COMMENT.sub(rf"{_COMMENT_START}\1", lexer_input)
    initial_state = "variable" if is_bare else None
    tag = TagSpan(source, 0, len(lexer_input))
    offset = 0
    try:
        for line, token_type, text in ENVIRONMENT.lexer.tokeniter(lexer_input, None, state=initial_state):
            start = lexer_input.find(text, offset)  # the lexer skips only whitespace
            offset = start + len(text)
            if token_type in ("variable_begin", "block_begin", "raw_begin", "comment_begin", "data"):
                tag = TagSpan(source, start, len(lexer_input))
            if token_type in ("variable_end", "block_end", "data"):
                tag.end = offset
            if token_type != "whitespace":
                yield TokenLocation.from_offset(line, tag, start), token_type, source.text[start:offset]
    except TemplateSyntaxError as error:
        message = re.sub(r"char (.*) at \d+$", r"character \1", str(error.message))
        # Jinja detects an unclosed `raw` only after its opening tag.
        error_offset = tag.start if "raw directive" in message else offset
        raise TemplateSyntaxError(message, TokenLocation.from_offset(error.lineno, tag, error_offset)) from None


def _decode_escape(match: re.Match[str]) -> str:
    """Decode a supported escape. Unlike in Python, `\\b` and `\\1` are not, so they reach a regex unchanged."""
    return _CONTROL_CHARACTERS.get(match[1], match[1]) if match[1] else chr(int(match[2][1:], 16))
