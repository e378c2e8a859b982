"""Filters for text. A filter that can greatly expand its input checks the length limit before it allocates."""

import re
from collections.abc import Callable, Iterator
from urllib import parse
lazy import html
lazy import shlex

from jinja2 import filters as jinja

from engine.language import limits
from engine.language.expressions.builtins import AsBoolean, AsString
from engine.language.expressions.errors import (
    EvaluationError,
    check_input_size,
    check_text_length,
    describe_value,
    join_within_limit,
)
from engine.language.expressions.formats import format_percent
from engine.language.expressions.lexer import ENVIRONMENT
from engine.language.values import Json, to_text

_LONG_WORD_LENGTH = 10_000
_URL_CHUNK_LENGTH = 64 * limits.KIB


def create_text_filter(transform: Callable[[str], str]) -> Callable[[str], str]:
    """Return a filter that converts its input to text and applies `transform`."""

    def transform_text(value: AsString) -> str:
        return str(transform(value))  # a plain `str`, not Jinja's `Markup`

    return transform_text


def to_title_case(value: AsString) -> str:
    """Capitalize the first letter of each word."""
    check_input_size("title", len(value), limits.WORD_FILTER_LENGTH)
    return jinja.do_title(value)


def trim_text(value: AsString, chars: str | None = None) -> str:
    """Strip `chars`, or whitespace, from both ends."""
    if chars:
        check_input_size("trim", len(chars), limits.STRIP_CHARACTERS, "characters to remove")
    return value.strip(chars)


def center_text(value: AsString, width: int = 80) -> str:
    """Center `value` in a field of `width` characters."""
    check_text_length(width)
    return value.center(width)


def indent_text(value: AsString, width: int | str = 4, first: AsBoolean = False, blank: AsBoolean = False) -> str:
    """Indent lines by `width`, including the `first` and `blank` ones if set."""
    check_input_size("indent", len(value), limits.LINE_FILTER_LENGTH)
    indent_length = len(width) if isinstance(width, str) else width
    check_text_length(len(value) + indent_length * (len(value.splitlines()) + 1))
    return jinja.do_indent(value, width, first, blank)


def replace_text(value: AsString, old: AsString, new: AsString, count: int | None = None) -> str:
    """Replace the first `count` occurrences of `old`, or all of them if `count` is None or negative."""
    occurrence_count = value.count(old)
    count = occurrence_count if count is None or count < 0 else min(count, occurrence_count)
    check_text_length(len(value) + count * (len(new) - len(old)))
    return value.replace(old, new, count)


def truncate_text(
    value: AsString, length: int = 255, killwords: AsBoolean = False, end: AsString = "...", leeway: int = 5
) -> str:
    """Shorten `value` to at most `length` characters, as Jinja's `truncate` does."""
    if length < len(end):
        raise EvaluationError(
            f"`truncate` expected a `length` of at least {len(end)}, to fit `end`, not {describe_value(length)}"
        )
    if leeway < 0:
        raise EvaluationError(f"`truncate` expected a `leeway` of at least 0, not {describe_value(leeway)}")
    return jinja.do_truncate(ENVIRONMENT, value, length, killwords, end, leeway)


def wrap_text(
    value: AsString,
    width: int = 79,
    break_long_words: AsBoolean = True,
    wrapstring: AsString = "\n",
    break_on_hyphens: AsBoolean = True,
) -> str:
    """Wrap `value` into lines of at most `width` characters."""
    check_input_size("wordwrap", len(value), limits.WORD_FILTER_LENGTH)
    if break_long_words and width > 0:
        # Split long words first: `textwrap` copies the rest of a word for each line, which takes quadratic time.
        chunk_length = width * max(_LONG_WORD_LENGTH // width, 1)
        long_word = rf"(?<!\S)\S{{{_LONG_WORD_LENGTH},}}"
        value = re.sub(long_word, lambda match: "\n".join(_iter_chunks(match[0], chunk_length)), value)
    wrapped = jinja.do_wordwrap(ENVIRONMENT, value, width, break_long_words, "\n", break_on_hyphens)
    return replace_text(wrapped, "\n", wrapstring)


def _iter_chunks(text: str, chunk_length: int) -> Iterator[str]:
    return (text[start : start + chunk_length] for start in range(0, len(text), chunk_length))


def strip_tags(value: AsString) -> str:
    """Remove HTML tags and comments. Jinja's version copies the text for each tag, taking minutes on a large page."""
    check_input_size("striptags", len(value), limits.LINE_FILTER_LENGTH)
    return html.unescape(" ".join(re.sub(r"(?s)<!--.*?(?:-->|\Z)|<[^<>]*>", "", value).split()))


def count_words(value: AsString) -> int:
    """Return the number of words in `value`."""
    check_input_size("wordcount", len(value), limits.LINE_FILTER_LENGTH)
    return re.subn(r"\w+", "", value)[1]  # Jinja's version builds a list of all the words


def format_text(value: AsString, /, *values: Json, **named: Json) -> str:
    """Apply `%` formatting with either positional or keyword arguments."""
    if values and named:
        raise EvaluationError("`format` takes positional or keyword arguments, not both")
    return format_percent(value, [named] if named else list(values))


def encode_for_url(value: Json) -> str:
    """Percent-encode a scalar, or build a query string from an object or an array of pairs."""
    if not isinstance(value, list | dict):
        return _encode_component(value, parse.quote)
    pairs = [list(pair) for pair in value.items()] if isinstance(value, dict) else value
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise EvaluationError("`urlencode` expected a string, an object or an array of pairs")
    fields = (
        f"{_encode_component(key, parse.quote_plus)}={_encode_component(item, parse.quote_plus)}" for key, item in pairs
    )
    return join_within_limit(fields, "&")


def _encode_component(value: Json, quote: Callable[[str], str]) -> str:
    """Encode in chunks, because one character can expand to twelve and `quote` allocates a list entry per byte."""
    text = to_text(value)
    if len(text) <= _URL_CHUNK_LENGTH:
        return quote(text)
    return join_within_limit(map(quote, _iter_chunks(text, _URL_CHUNK_LENGTH)))


def quote_for_shell(value: Json) -> str:
    """Quote `value` as one POSIX shell word, or each item of an array as a separate word."""
    words = value if isinstance(value, list) else [value]
    return join_within_limit((shlex.quote(to_text(word)) for word in words), " ")
