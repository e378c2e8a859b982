"""Filters that take a regular expression, with limits on its size and its matching time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from time import monotonic
from typing import Any

lazy import regex

from engine.language import limits
from engine.language.expressions.builtins import AsBoolean, AsString
from engine.language.expressions.errors import (
    EvaluationError,
    check_array_length,
    check_text_length,
    describe_value,
    join_within_limit,
)
from engine.language.values import Json

_PATTERN_TOKEN = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(\d+)(?:,\d*)?\}|.")
# Comments, verbose mode and nested sets change the meaning of brackets, so `_PATTERN_TOKEN` cannot tokenize them.
_AMBIGUOUS_SYNTAX = re.compile(r"\(\?(#|[\w-]*[xV])|\[:")
_POSSIBLE_REPETITION = re.compile(r"([)\n]?)(?:\+|\{([\d\n#]+))")


def find_first_match(
    value: AsString, pattern: str, group: int | str = 0, *, ignorecase: AsBoolean = False, multiline: AsBoolean = False
) -> Json:
    """Return `group` of the first match, or null."""
    with compile_regex(pattern, ignorecase, multiline) as compiled:
        match = compiled.search(value, timeout=limits.REGEX_SECONDS)
        return match[group] if match else None


def find_all_matches(
    value: AsString, pattern: str, *, ignorecase: AsBoolean = False, multiline: AsBoolean = False
) -> list[Json]:
    """Return, for each match, its text, its only group, or an array of its groups."""
    with compile_regex(pattern, ignorecase, multiline) as compiled:
        results: list[Json] = []
        total_length = 0
        for match in _iter_matches(compiled, value):
            groups = list(match.groups("")) or [match[0]]
            results.append(groups if len(groups) > 1 else groups[0])
            total_length += sum(map(len, groups))  # groups in a lookahead can overlap
            check_text_length(total_length)
            check_array_length(len(results))
        return results


def replace_matches(
    value: AsString,
    pattern: str,
    replacement: AsString = "",
    count: int = 0,
    *,
    ignorecase: AsBoolean = False,
    multiline: AsBoolean = False,
) -> str:
    """Replace the first `count` matches, or all of them if `count` is 0."""

    def iter_parts(compiled: Any) -> Iterator[str]:
        backslash_count = replacement.count("\\")  # an upper bound on the number of group references
        offset = 0
        for match_count, match in enumerate(_iter_matches(compiled, value), 1):
            check_text_length(backslash_count * len(match[0]))
            yield value[offset : match.start()] + (match.expand(replacement) if backslash_count else replacement)
            offset = match.end()
            if match_count == count:
                break
        yield value[offset:]

    with compile_regex(pattern, ignorecase, multiline) as compiled:
        result = join_within_limit(iter_parts(compiled))
    result.encode()  # raises if an escape in `replacement` produced a lone surrogate
    return result


def _iter_matches(compiled: Any, value: str) -> Iterator[Any]:
    deadline = monotonic() + limits.REGEX_SECONDS
    for match in compiled.finditer(value, timeout=limits.REGEX_SECONDS):
        if monotonic() > deadline:
            raise TimeoutError
        yield match


@lru_cache(maxsize=64)
def _compile_cached(pattern: str, ignorecase: bool, multiline: bool) -> Any:
    _check_pattern_size(pattern)
    flags = (regex.IGNORECASE if ignorecase else 0) | (regex.MULTILINE if multiline else 0)
    return regex.compile(pattern, flags)


@contextmanager
def compile_regex(pattern: str, ignorecase: bool, multiline: bool) -> Iterator[Any]:
    """Yield the compiled `pattern`. Convert errors from compiling it or matching with it to `EvaluationError`."""
    try:
        yield _compile_cached(pattern, ignorecase, multiline)
    except regex.error as error:
        raise EvaluationError(f"{describe_value(pattern)} fails as a regular expression: {error}") from None
    except IndexError:
        raise EvaluationError("the regular expression has no such group") from None
    except TimeoutError:
        message = f"the regular expression took longer than the limit of {limits.REGEX_SECONDS:g} s"
        raise EvaluationError(message) from None


def _check_pattern_size(pattern: str) -> None:
    """Reject an oversized pattern: `regex` unrolls `+` and `{n}` during compilation, where no timeout applies."""
    estimate_size = _estimate_worst_case_size if _AMBIGUOUS_SYNTAX.search(pattern) else _estimate_unrolled_size
    if len(pattern) > limits.REGEX_PARTS or estimate_size(pattern) > limits.REGEX_PARTS:
        raise EvaluationError(
            f"the regular expression, with its repetitions unrolled, exceeds the limit of {limits.REGEX_PARTS:,} parts"
        )


def _estimate_unrolled_size(pattern: str) -> int:
    """Return the number of parts in `pattern` after unrolling, in which nested repetitions multiply."""
    open_group_sizes = [0]
    operand_size = 1
    for token in _PATTERN_TOKEN.finditer(pattern):
        if token[0] == "(":
            open_group_sizes.append(0)
        elif token[1] or token[0] == "+":
            open_group_sizes[-1] += operand_size * _count_copies(token[1])
        else:
            operand_size = open_group_sizes.pop() if token[0] == ")" and len(open_group_sizes) > 1 else 1
            open_group_sizes[-1] += operand_size
        if open_group_sizes[-1] > limits.REGEX_PARTS:
            break
    return sum(open_group_sizes)


def _estimate_worst_case_size(pattern: str) -> int:
    """Return the unrolled size as if each repetition that may apply to a group enclosed all the others."""
    size = len(pattern)
    multiplier = 1
    for follows_group, count_text in _POSSIBLE_REPETITION.findall(re.sub(r"[^\S\n]", "", pattern)):
        if follows_group:
            multiplier = min(multiplier * (_count_copies(count_text) + 1), limits.REGEX_PARTS)
        else:
            size += _count_copies(count_text)
    return size * multiplier


def _count_copies(count_text: str | None) -> int:
    """Return how many copies a repetition adds. `+` has no count, and a count with a comment in it may be any size."""
    digits = (count_text or "1").replace("\n", "")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else limits.REGEX_PARTS
