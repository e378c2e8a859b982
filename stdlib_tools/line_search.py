"""Searches files line by line for an untrusted regular expression."""

import re
from collections.abc import Iterable, Iterator
from io import TextIOWrapper
from time import monotonic, thread_time
from typing import TextIO

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.expressions.errors import EvaluationError
from engine.language.expressions.regexes import compile_regex

from .encoding import BOM, detect_encoding
from .output_limits import check_output_size

type _LineSpan = tuple[int, int]  # complete lines of a block, excluding the last newline
_BLOCK_BYTES = 64 * limits.KIB
_PREFILTER_TIMEOUT_SECONDS = 0.05
_CLOCK_POLL_SECONDS = 0.001  # minimum interval between reads of the CPU clock
_SECONDS_PER_CHARACTER = 5e-6  # far more than a linear-time pattern needs
# With this syntax, a pattern can match a single line although a search of the whole block misses that line.
_CONTEXT_SENSITIVE_SYNTAX = re.compile(r"\\[AZzGK]|\(\?(<?!|>|\(|\w*[-ber])|[*+?}]\+|\(\*")


class LineSearch:
    """One search for `pattern`. Raises a `tool` error if it does not compile.

    The timeout grows with the text searched, so a large tree succeeds and catastrophic backtracking fails.
    """

    def __init__(self, pattern: str) -> None:
        try:
            with compile_regex(pattern, ignorecase=False, multiline=True) as compiled:
                self._regex = compiled
        except (EvaluationError, RecursionError, OverflowError, ValueError) as error:
            hint = "put a backslash before a character such as `(` or `*` to find it as it is"
            raise EngineError("tool", f"{error}; {hint}") from None
        self._use_prefilter = not _CONTEXT_SENSITIVE_SYNTAX.search(pattern)
        self._remaining_seconds = limits.REGEX_SECONDS

    def search_file(self, path: str, display_name: str) -> Iterator[tuple[int, str]]:
        """Yield the number and text of each matching line. Raises a `tool` error naming `display_name` on timeout.

        Raises `OSError` if the file is unreadable.
        """
        return self._search_blocks(_read_blocks(path, display_name), display_name)

    def search_text(self, text: str, display_name: str) -> Iterator[tuple[int, str]]:
        """Like `search_file`, for a text whose lines end in `\\n`."""
        return self._search_blocks([text.removesuffix("\n") + "\n"] if text else [], display_name)

    def _search_blocks(self, blocks: Iterable[str], display_name: str) -> Iterator[tuple[int, str]]:
        first_line_number = 1
        previous_block = ""
        for block in blocks:
            first_line_number += previous_block.count("\n")
            previous_block = block
            if candidates := self._find_candidate_spans(block):
                try:
                    yield from self._match_lines(block, first_line_number, candidates)
                except TimeoutError:
                    raise EngineError(
                        "tool", f"`pattern` takes too long on `{display_name}`; use a simpler one"
                    ) from None

    def _find_candidate_spans(self, block: str) -> list[_LineSpan]:
        """Return the line spans that may match. Searching a block is much faster than one search per line."""
        if self._use_prefilter:
            try:
                return self._prefilter_block(block)
            except TimeoutError:
                self._use_prefilter = False
        return [(0, len(block) - 1)]

    def _prefilter_block(self, block: str) -> list[_LineSpan]:
        spans = []
        start = 0
        deadline = _CpuDeadline(_PREFILTER_TIMEOUT_SECONDS)
        while match := self._regex.search(block, start, len(block) - 1, timeout=deadline.get_remaining()):
            end = block.index("\n", match.end())
            spans.append((block.rfind("\n", 0, match.start()) + 1, end))
            if (start := end + 1) == len(block):
                break
        return spans

    def _match_lines(self, block: str, line_number: int, candidates: list[_LineSpan]) -> list[tuple[int, str]]:
        matches = []
        counted_until = 0
        deadline = _CpuDeadline(self._remaining_seconds + len(block) * _SECONDS_PER_CHARACTER)
        for start, end in candidates:
            line_number += block.count("\n", counted_until, start)
            counted_until = start
            for offset, line in enumerate(block[start:end].split("\n")):
                if self._regex.search(line, timeout=deadline.get_remaining()):
                    matches.append((line_number + offset, line))
        self._remaining_seconds = min(deadline.get_remaining(), limits.REGEX_SECONDS)
        return matches


class _CpuDeadline:
    """A deadline in thread CPU time, so that system load fails no search. That clock is polled: it is a system call."""

    def __init__(self, seconds: float) -> None:
        self._end = thread_time() + seconds
        self._remaining = seconds
        self._polled_at = monotonic()

    def get_remaining(self) -> float:
        if monotonic() - self._polled_at > _CLOCK_POLL_SECONDS:
            self._remaining = self._end - thread_time()
            self._polled_at = monotonic()
        if self._remaining <= 0:
            raise TimeoutError
        return self._remaining


def _read_blocks(path: str, display_name: str) -> Iterator[str]:
    """Yield the text in blocks of complete, newline-terminated lines; nothing for a binary file."""
    with open(path, "rb", 0) as file:  # noqa: PTH123 (a Path costs more than the read)
        data = file.read(_BLOCK_BYTES)
        encoding = detect_encoding(data)
        if len(data) < _BLOCK_BYTES:  # the common case; a text stream would cost more than the search
            blocks: Iterable[str] = [(data + file.readall()).decode(encoding, "replace")]
        else:
            file.seek(0)
            blocks = _stream_blocks(TextIOWrapper(file, encoding, "replace"), display_name)
        for index, block in enumerate(blocks):
            block = block if index else block.removeprefix(BOM)
            if not block or "\0" in block:
                return
            if "\r" in block:
                block = block.replace("\r\n", "\n").replace("\r", "\n")
            yield block if block[-1] == "\n" else block + "\n"


def _stream_blocks(file: TextIO, display_name: str) -> Iterator[str]:
    with file:
        while (block := file.read(_BLOCK_BYTES)) and "\0" not in block:
            rest = file.readline(limits.TOOL_OUTPUT_BYTES + 1)
            check_output_size(len(rest), f"a line of `{display_name}`", "leave the file out with `glob`")
            yield block + rest
