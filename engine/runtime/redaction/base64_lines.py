"""Matching the part of a secret that one line of wrapped Base64 holds, as `grep` or `tail` returns it."""

import re
from functools import lru_cache

from engine.runtime.redaction.encodings import MIN_BASE64_LINE_LENGTH, MIN_FRAGMENT_LENGTH, get_base64_fragments

_MIN_OVERLAP_LENGTH = 6  # 36 bits, which a word does not match by chance
_BASE64_RUN = re.compile(rf"[A-Za-z0-9+/]{{{_MIN_OVERLAP_LENGTH},}}")


class Base64LineForm:
    """Matches a line of Base64 that starts or ends inside `fragment`, the encoding of a secret."""

    def __init__(self, fragment: str) -> None:
        self._fragment = fragment
        self._head = fragment[:_MIN_OVERLAP_LENGTH]
        self._tail = fragment[-_MIN_OVERLAP_LENGTH:]
        block_length = MIN_BASE64_LINE_LENGTH // 2  # any complete line inside the fragment contains a block
        block_starts = range(0, len(fragment) - block_length + 1, block_length)
        blocks = [fragment[start : start + block_length] for start in block_starts]
        self.prefilter_substrings = (self._head, self._tail, *blocks)

    def replace_matches(self, text: str, placeholder: str) -> str:
        """Return `text` with every matching line replaced by `placeholder`."""
        if not any(map(text.__contains__, self.prefilter_substrings)):
            return text
        return _BASE64_RUN.sub(lambda match: placeholder if self._overlaps_fragment(match[0]) else match[0], text)

    def _overlaps_fragment(self, line: str) -> bool:
        fragment = self._fragment
        if len(line) >= MIN_BASE64_LINE_LENGTH and line in fragment:
            return True
        if (start := line.rfind(self._head)) >= 0 and fragment.startswith(line[start:]):
            return True
        return (end := line.find(self._tail)) >= 0 and fragment.endswith(line[: end + _MIN_OVERLAP_LENGTH])


@lru_cache(maxsize=256)
def build_line_forms(secret: str) -> tuple[Base64LineForm, ...]:
    """Return a matcher for each byte alignment of `secret`."""
    fragments = get_base64_fragments(secret)
    return tuple(Base64LineForm(fragment) for fragment in fragments if len(fragment) >= MIN_FRAGMENT_LENGTH)
