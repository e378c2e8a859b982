"""Placeholders for secrets. The workflow holds only a placeholder, and a worker substitutes the secret in each call.

A placeholder is `NONCE name NONCE [form index] probe NONCE`. The nonce is random for each run, so input data cannot
forge a placeholder and have a secret inserted where its author chooses.
"""

import re
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import product
from urllib.parse import quote, quote_plus

import msgspec

from engine.language.errors import EngineError
from engine.language.values import to_json
from engine.runtime.redaction.redactor import Redactor

type _EscapeFunction = Callable[[str], str]

ALLOWED_OPERATIONS_HINT = (
    "on a cluster, a secret can only be concatenated with text and passed to `quote`, `tojson` and `urlencode`"
)

# Each escape function changes the probe differently, so a placeholder records which ones to apply to its secret.
_PROBE = "' /\""
_ESCAPE_FUNCTIONS: tuple[_EscapeFunction, ...] = (
    lambda text: text.replace("'", "'\"'\"'"),  # inside a shell's single quotes
    lambda text: to_json(text)[1:-1],
    quote,
    quote_plus,
)


def _apply_escapes(text: str, escapes: Iterable[_EscapeFunction]) -> str:
    return reduce(lambda escaped, escape: escape(escaped), escapes, text)


# Longest chains first, so that the shortest chain for each escaped probe is the one that remains.
_ESCAPES_BY_PROBE = frozendict(
    (_apply_escapes(_PROBE, chain), chain)
    for length in (3, 2, 1, 0)
    for chain in product(_ESCAPE_FUNCTIONS, repeat=length)
)


class PlaceholderRedactor(Redactor):
    """A `Redactor` whose secrets are the placeholders for `secret_names`."""

    def __init__(self, secret_names: Iterable[str], nonce: str) -> None:
        super().__init__({name: _format_placeholder(name, nonce, 0, _PROBE) for name in secret_names})
        self._nonce = nonce
        for name in self.secrets:
            self._register_placeholder(name, 0)

    def get_escaped_form(self, name: str, form_index: int) -> str:
        """Return a placeholder that contains `form_index`, because a worker could not recognize an encoded one."""
        if form_index:
            self._register_placeholder(name, form_index)
        return _format_placeholder(name, self._nonce, form_index, _PROBE)

    def _register_placeholder(self, name: str, form_index: int) -> None:
        for probe in _ESCAPES_BY_PROBE:
            self.register_escaped_form(name, _format_placeholder(name, self._nonce, form_index, probe))


def substitute_secrets[T](value: T, nonce: str, redactor: Redactor) -> T:
    """Return `value` with each placeholder replaced by the secret from `redactor`, escaped as the placeholder was.

    Raises an `expression` error if a placeholder was modified in any other way.
    """

    def replace_placeholder(match: re.Match[str]) -> str:
        name, form_index, probe = match.groups()
        escapes = _ESCAPES_BY_PROBE.get(msgspec.json.decode(f'"{probe}"'))
        if escapes is None or name not in redactor.secrets:
            return match[0]
        secret = redactor.get_escaped_form(name, int(form_index or 0))
        return to_json(_apply_escapes(secret, escapes))[1:-1]

    text = to_json(value)
    if nonce not in text.lower():
        return value
    text = re.sub(rf"{nonce}(\w+?){nonce}(\d*)(.+?){nonce}", replace_placeholder, text)
    if nonce in text.lower():
        raise EngineError("expression", f"a secret was modified before this call; {ALLOWED_OPERATIONS_HINT}")
    return msgspec.json.decode(text, type=type(value))


def _format_placeholder(name: str, nonce: str, form_index: int, probe: str) -> str:
    return f"{nonce}{name}{nonce}{form_index or ''}{probe}{nonce}"
