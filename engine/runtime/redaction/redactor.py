"""Replacing secrets with placeholders: irreversibly for output, and reversibly for stored inputs."""

import html
import json
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from itertools import count, islice, product
from traceback import format_exception
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from engine.language.errors import EngineError, UsageError
from engine.language.text import ELLIPSIS
from engine.language.values import Json, to_json
from engine.runtime.redaction.base64_lines import Base64LineForm, build_line_forms
from engine.runtime.redaction.encodings import build_encoded_forms

_encode_json = msgspec.json.Encoder().encode
_DECIMAL_NUMBER = re.compile(r"[+-]?[0-9]{1,4000}(\.[0-9]+)?")
_MIN_PREFIX_LENGTH = 4  # of a secret that a message has truncated; a shorter prefix could be any word
_CLOUD_SECRET_VARIABLES = frozenset(
    {"AWS_BEARER_TOKEN_BEDROCK", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_CLIENT_SECRET"}
)
_MIN_API_KEY_LENGTH = 12  # local servers accept dummy keys such as "none", which are ordinary words


class TokenizedValue(Struct, frozen=True, omit_defaults=True):
    """A value whose secrets are replaced by placeholders, with the information needed to restore them."""

    value: Json
    # Maps each placeholder to the name of its secret and the index of the escaped form.
    placeholders: dict[str, tuple[str, int]] = field(default_factory=dict, name="masks")

    @property
    def secret_names(self) -> list[str]:
        return [name for name, _ in self.placeholders.values()]


class Redactor:
    """Finds the values of `secrets`, a mapping from names to values, in verbatim, escaped and encoded forms.

    With `legacy_encodings`, it finds only the encoded forms that release 0.1.0 did. Without `match_numbers`, it
    ignores a secret that is a JSON number, as release 0.2.0 did.
    """

    def __init__(self, secrets: Mapping[str, str], legacy_encodings: bool = False, match_numbers: bool = True) -> None:
        self.secrets = secrets
        placeholders = {
            form: _format_placeholder(name) for name, secret in secrets.items() for form in _get_escaped_forms(secret)
        }
        # Longest first, so that a secret that contains another is redacted completely.
        self._replacements = sorted(placeholders.items(), key=lambda pair: -len(pair[0]))
        self._encoded_forms = [
            (form, _format_placeholder(name))
            for name, secret in secrets.items()
            for form in build_encoded_forms(secret, legacy_encodings)
        ]
        self._encoded_prefilter = {text for form, _ in self._encoded_forms for text in form.prefilter_substrings}
        self._json_prefilter = {_escape_json(text) for text in (*placeholders, *self._encoded_prefilter, ELLIPSIS)}
        self._number_placeholders = {
            number: _format_placeholder(name)
            for name, secret in secrets.items()
            if match_numbers and (number := _parse_number(secret)) is not None
        }

    @staticmethod
    def from_environment(
        secret_names: Collection[str], environment: Mapping[str, str], api_key_variables: Collection[str] = ()
    ) -> Redactor:
        """Return a redactor for the declared `secret_names` and for API keys, which a tool could expose.

        API keys are the variables in `api_key_variables` and those that end in `_API_KEY`. Raises `UsageError` if a
        declared secret is not set in `environment`.
        """
        if missing_names := [name for name in secret_names if not environment.get(name)]:
            names = ", ".join(missing_names)
            raise UsageError(f"secret not set: {names}; export it, or put it in a .env file beside the machine")
        key_names = [
            name
            for name in environment
            if (name.endswith("_API_KEY") or name in api_key_variables or name in _CLOUD_SECRET_VARIABLES)
            and len(environment[name]) >= _MIN_API_KEY_LENGTH
        ]
        return _get_cached_redactor(tuple((name, environment[name]) for name in (*key_names, *secret_names)))

    @classmethod
    def from_available_variables(
        cls, secret_names: Collection[str], environment: Mapping[str, str], api_key_variables: Collection[str]
    ) -> Redactor:
        """Like `from_environment`, but skip unset secrets: for a process that needs none and must not show any."""
        available_names = [name for name in secret_names if environment.get(name)]
        return cls.from_environment(available_names, environment, api_key_variables)

    def register_escaped_form(self, name: str, form: str) -> None:
        """Also redact the text `form` as the secret `name`. For subclasses: instances of this class are shared."""
        self._replacements.append((form, _format_placeholder(name)))
        self._json_prefilter.add(_escape_json(form))

    def redact[T](self, value: T) -> T:
        """Return `value` with every secret in it replaced by `[secret NAME]`."""
        redacted: T = self._redact_value(value) if self._replacements and self._may_contain_secret(value) else value
        return redacted

    def redact_tool_output(self, output: Json) -> Json:
        """Like `redact`, and also match single lines of wrapped Base64, which only a tool can produce."""
        output = self.redact(output)
        if not self._line_forms:
            return output
        text = output if type(output) is str else _encode_json(output).decode()
        for form, placeholder in self._line_forms:
            if any(map(text.__contains__, form.prefilter_substrings)):
                output = _map_strings(output, partial(form.replace_matches, placeholder=placeholder))
        return output

    def find_placeholder(self, value: Json) -> str | None:
        """Return the name of a secret whose placeholder is in `value`, verbatim or URL-encoded."""
        match = self._placeholder_pattern.search(to_json(value)) if self.secrets else None
        return match[1] if match else None

    def redact_error(self, error: EngineError) -> None:
        """Redact the message and the output of `error` in place, and drop a cause that shows a secret."""
        error.message = self.redact_tool_output(error.message)
        error.output = self.redact_tool_output(error.output)
        error.args = (error.kind, error.message)
        if self.secrets and error.__cause__:
            cause_text = "".join(format_exception(error.__cause__))
            if self.redact_tool_output(cause_text) != cause_text:  # the caller's traceback would print the secret
                error.__cause__ = error.__context__ = None

    def get_partial_secret_length(self, text: str) -> int:
        """Return the length of the longest suffix of `text` that is a prefix of a secret."""
        return max((_get_overlap_length(text, secret, 1) for secret in self.secrets.values()), default=0)

    def tokenize(self, value: Json) -> TokenizedValue:
        """Replace the secrets in `value` with placeholders that `detokenize` can reverse."""
        if not (self._replacements and self._may_contain_secret(value)):
            return TokenizedValue(value)
        text = to_json(value)
        placeholders = {}
        forms = [
            (form, name, form_index)
            for name, secret in self.secrets.items()
            for form_index, form in enumerate(_get_restorable_forms(secret))
        ]
        for form, name, form_index in sorted(forms, key=lambda entry: -len(entry[0])):
            if _escape_json(form) in text:
                placeholder = _find_unused_placeholder(name, text)
                placeholders[placeholder] = (name, form_index)
                value = _replace_in_strings(value, form, placeholder)
                text = to_json(value)
        return TokenizedValue(value, placeholders)

    def detokenize(self, tokenized: TokenizedValue) -> Json:
        """Return the value of `tokenized` with each placeholder replaced by the current value of its secret."""
        value = tokenized.value
        for placeholder, (name, form_index) in reversed(tokenized.placeholders.items()):
            value = _replace_in_strings(value, placeholder, self.get_escaped_form(name, form_index))
        return value

    def get_escaped_form(self, name: str, form_index: int) -> str:
        """Return the secret `name` in the escaped form `form_index`. Form 0 is the verbatim value."""
        return _get_restorable_forms(self.secrets[name])[form_index]

    def validate_tokenizable(self, inputs: Mapping[str, Json]) -> None:
        """Raise `UsageError` if one of `inputs` contains a secret that is encoded, partial or a JSON number.

        Such a form must not be stored, and cannot be reproduced exactly, especially after the secret is rotated.
        """
        for name, value in inputs.items() if self._number_placeholders else ():
            if placeholder := self._find_secret_number(value):
                raise UsageError(
                    f"the input `{name}` contains {placeholder} as a number, which cannot be stored; "
                    "pass it as a string, or read it from `secrets`"
                )
        if not (self._encoded_forms and self._may_contain_secret(inputs)):
            return
        for name, value in self.tokenize(inputs).value.items():
            text = to_json(value)
            for form, placeholder in self._encoded_forms:
                if form.replace_matches(text, "") != text:
                    raise UsageError(
                        f"the input `{name}` contains {placeholder} in encoded or partial form, which cannot be "
                        "stored; remove it, and let a tool encode it from `secrets`"
                    )

    def iter_previous_redactors(self) -> Iterator[Redactor]:
        """Yield the redactors that an earlier segment of a run may have used.

        They are this one, those without one of its secrets, and the equivalents in releases 0.1.0 and 0.2.0.
        """
        yield self
        variants = [(False, True), (True, False)]  # legacy_encodings, match_numbers
        if self._number_placeholders:
            variants.append((False, False))
        for unset_name, variant in islice(product([None, *self.secrets], variants), 1, None):
            yield Redactor({name: secret for name, secret in self.secrets.items() if name != unset_name}, *variant)

    @cached_property
    def _line_forms(self) -> list[tuple[Base64LineForm, str]]:
        return [
            (form, _format_placeholder(name))
            for name, secret in self.secrets.items()
            for form in build_line_forms(secret)
        ]

    @cached_property
    def _placeholder_pattern(self) -> re.Pattern[str]:
        names = "|".join(map(re.escape, self.secrets))
        return re.compile(rf"(?:\[|%5B)secret(?: |\+|%20)({names})(?:\]|%5D)", re.IGNORECASE)

    def _find_secret_number(self, value: Json) -> str | None:
        """Return the placeholder of a secret that `value` contains as a number."""
        if isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            return next(filter(None, map(self._find_secret_number, items)), None)
        return self._number_placeholders.get(value) if type(value) in (int, float) else None

    def _may_contain_secret(self, value: object) -> bool:
        """Search the JSON text of `value`, which is much faster than traversing a large value."""
        if type(value) is str or self._number_placeholders:  # a number has many spellings
            return True
        return any(map(_encode_json(value).decode().__contains__, self._json_prefilter))

    def _redact_value(self, value: Any) -> Any:
        match value:
            case str():
                return self._redact_text(value)
            case int() | float() if type(value) is not bool:
                return self._number_placeholders.get(value, value)
            case list() | tuple():
                return type(value)(map(self._redact_value, value))
            case dict():
                return {self._redact_value(key): self._redact_value(item) for key, item in value.items()}
            case Struct():
                # A numeric field, such as a token count, is the engine's own and must keep its type.
                field_values = {
                    name: self._redact_value(item)
                    for name, item in asdict(value).items()
                    if name == "output" or not isinstance(item, int | float)
                }
                return replace(value, **field_values)
        return value

    def _redact_text(self, text: str) -> str:
        for secret, placeholder in self._replacements:
            text = text.replace(secret, placeholder)
            if ELLIPSIS in text:
                text = _redact_truncated_prefix(text, secret, placeholder)
                # On reversed strings, the same function finds a suffix of the secret after an ellipsis.
                text = _redact_truncated_prefix(text[::-1], secret[::-1], placeholder[::-1])[::-1]
        if any(map(text.__contains__, self._encoded_prefilter)):
            for form, placeholder in self._encoded_forms:
                text = form.replace_matches(text, placeholder)
        return text


@lru_cache(maxsize=16)
def _get_cached_redactor(secrets: tuple[tuple[str, str], ...]) -> Redactor:
    """Share one redactor among runs with the same `secrets`: building it takes longer than a short run."""
    return Redactor(dict(secrets))


def _format_placeholder(label: str) -> str:
    return f"[secret {label}]"


def _find_unused_placeholder(name: str, text: str) -> str:
    """Return a placeholder that `text` does not contain, or its author could choose where the secret is restored."""
    candidates = (_format_placeholder(f"{name} {number}" if number else name) for number in count())
    return next(candidate for candidate in candidates if candidate not in text)


def _escape_json(text: str) -> str:
    return to_json(text)[1:-1]


def _parse_number(secret: str) -> int | float | None:
    if not (match := _DECIMAL_NUMBER.fullmatch(secret.strip())):
        return None
    return float(secret) if match[1] else int(secret)


def _replace_in_strings(value: Json, old: str, new: str) -> Json:
    return _map_strings(value, lambda text: text.replace(old, new))


def _map_strings(value: Json, transform: Callable[[str], str]) -> Json:
    if isinstance(value, dict):
        return {transform(key): _map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def _redact_truncated_prefix(text: str, secret: str, placeholder: str) -> str:
    """Redact a prefix of `secret` before an ellipsis: a message can truncate a quoted value inside a secret."""
    *segments, last_segment = text.split(ELLIPSIS)
    for index, segment in enumerate(segments):
        if length := _get_overlap_length(segment, secret, _MIN_PREFIX_LENGTH):
            segments[index] = segment[:-length] + placeholder
    return ELLIPSIS.join((*segments, last_segment))


def _get_overlap_length(text: str, secret: str, min_length: int) -> int:
    """Return the length of the longest prefix of `secret` that ends `text`, or 0 if it is under `min_length`."""
    start = text.find(secret[:min_length], -len(secret))
    while start >= 0 and not secret.startswith(text[start:]):
        start = text.find(secret[:min_length], start + 1)
    return len(text) - start if start >= 0 else 0


def _get_escaped_forms(secret: str) -> tuple[str, ...]:
    """Return `secret` as it appears in plain text, a URL, JSON, a Python literal and a shell command."""
    return (
        secret,
        secret.strip() or secret,
        quote(secret),
        quote(secret, safe=""),
        quote_plus(secret),
        _escape_json(secret),
        repr(secret)[1:-1],
        shlex.quote(secret) if "'" in secret else secret,
    )


def _get_restorable_forms(secret: str) -> tuple[str, ...]:
    """Return every form that `detokenize` can restore. Stored runs refer to them by index, so the order is fixed."""
    return (*_get_escaped_forms(secret), json.dumps(secret)[1:-1], html.escape(secret), quote(quote(secret, safe="")))
