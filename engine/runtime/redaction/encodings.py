"""Matching a secret that a server or a program has escaped, encoded or split into lines."""

import html
import json
import re
from base64 import b64encode
from functools import cached_property, lru_cache
from urllib.parse import quote, quote_plus

MIN_FRAGMENT_LENGTH = 12  # a shorter fragment could occur in any text by chance
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.-]+")
_LINE_WRAP_PATTERN = r"(?:\s|\\+[rn]|%0[ADad]|&#1[03];)*"  # a line break and an indent, escaped or not
MIN_BASE64_LINE_LENGTH = 60  # 64 and 76 are the usual lengths


class EncodedForm:
    """Matches `text` with any subset of its characters escaped and, with `allow_line_wraps`, wrapped over lines.

    Each encoder escapes different characters, so a fixed list of escaped forms is not enough.
    """

    def __init__(self, text: str, allow_line_wraps: bool = False) -> None:
        self._text = text
        self._separator_pattern = _LINE_WRAP_PATTERN if allow_line_wraps else ""
        self.prefilter_substrings = _get_prefilter_substrings(text, allow_line_wraps)

    def replace_matches(self, text: str, placeholder: str) -> str:
        """Return `text` with every match replaced by `placeholder`."""
        if not any(map(text.__contains__, self.prefilter_substrings)):
            return text
        return self._pattern.sub(lambda _: placeholder, text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(self._separator_pattern.join(map(_build_character_pattern, self._text)))


@lru_cache(maxsize=256)
def build_encoded_forms(secret: str, legacy_encodings: bool = False) -> tuple[EncodedForm, ...]:
    """Return matchers for `secret` when it is escaped, in Base64 or in UTF-16, and for each of its lines.

    `legacy_encodings` selects the smaller set of release 0.1.0, whose stored runs hold hashes of redacted requests.
    """
    stripped = secret.strip()
    base64_fragments = get_base64_fragments(secret)
    fragments = [*base64_fragments, *_get_content_lines(secret)]
    if not legacy_encodings and len(stripped) >= MIN_FRAGMENT_LENGTH:
        fragments.append("\0".join(stripped))  # UTF-16 that was decoded as UTF-8
    texts = [stripped] if stripped and not _NEVER_ESCAPED.fullmatch(stripped) else []
    texts += [fragment for fragment in fragments if len(fragment) >= MIN_FRAGMENT_LENGTH]
    return tuple(
        EncodedForm(text, allow_line_wraps=text in base64_fragments and not legacy_encodings)
        for text in dict.fromkeys(texts)
    )


def _get_prefilter_substrings(text: str, allow_line_wraps: bool) -> tuple[str, ...]:
    """Return substrings of which every match of `text` contains at least one, for a fast negative test."""
    if "\0" in text:  # its unescaped runs are single characters, which any text contains
        return "\0", "\\u0000"
    longest_run: str = max(_NEVER_ESCAPED.findall(text), key=len, default="")
    if not allow_line_wraps:
        return (longest_run,)
    half_length = min(len(longest_run), MIN_BASE64_LINE_LENGTH) // 2
    return longest_run[:half_length], longest_run[half_length : 2 * half_length]


def get_base64_fragments(secret: str) -> list[str]:
    """Return the Base64 characters that depend only on `secret`, at each of its three possible byte alignments.

    A secret can be encoded after other bytes, as in a `Basic` authorization header.
    """
    data = secret.strip().encode(errors="replace")
    return [
        b64encode(bytes(offset) + data).decode()[start : (offset + len(data)) * 4 // 3]
        for offset, start in enumerate((0, 2, 3))
    ]


def _get_content_lines(secret: str) -> list[str]:
    """Return the lines of `secret`, without the boundary lines that all PEM files share."""
    return [line.strip() for line in secret.strip().splitlines() if not line.startswith("-----")]


def _build_character_pattern(character: str) -> str:
    """Return a regular expression that matches `character` and its escaped forms."""
    if _NEVER_ESCAPED.match(character):
        return re.escape(character)
    data = character.encode(errors="replace")
    percent_encoded = f"%{data.hex('%')}"
    forms = {character, f"\\{character}", f"\\u{ord(character):04x}", f"&#{ord(character)};", html.escape(character)}
    forms |= {json.dumps(character)[1:-1], repr(data)[2:-1], quote_plus(data), percent_encoded, quote(percent_encoded)}
    if character == "\n":
        forms.add("\r\n")
    forms |= {json.dumps(form, ensure_ascii=False)[1:-1] for form in forms}  # escaped again by a message that quotes it
    return f"(?i:{'|'.join(map(re.escape, sorted(forms, key=len, reverse=True)))})"
