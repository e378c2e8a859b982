"""Joining a UTF-16 surrogate pair that a stream splits across two deltas, as JavaScript and Java servers can."""

import re

# The leading backslashes are matched in pairs, so that an escaped backslash followed by `ud83d` stays text.
_TRAILING_HIGH_SURROGATE = re.compile(rb'(?<!\\)((?:\\\\)*+)(\\ud[89ab][0-9a-f]{2})(?=")', re.IGNORECASE)
_LEADING_LOW_SURROGATE = re.compile(rb'(?<=")(?=\\ud[c-f][0-9a-f]{2})', re.IGNORECASE)


class SurrogateJoiner:
    """Moves a high surrogate escape from the end of a JSON string to the event that has its low surrogate."""

    def __init__(self) -> None:
        self._high_surrogate = b""

    def repair_event(self, data: bytes) -> bytes:
        """Return the JSON payload `data` with no split surrogate pair."""
        if b"\\ud" not in data and b"\\uD" not in data:
            return data
        data = _LEADING_LOW_SURROGATE.sub(lambda _: self._high_surrogate, data)
        self._high_surrogate = b""
        return _TRAILING_HIGH_SURROGATE.sub(self._defer_high_surrogate, data)

    def _defer_high_surrogate(self, match: re.Match[bytes]) -> bytes:
        self._high_surrogate = match[2]
        return match[1]
