"""The values of a model's `headers`: literal text with `{{ secrets.NAME }}` references.

A reference stays in the `ModelSpec` until a request is sent, so no event, hash or record contains the secret.
"""

import re

from engine.language.nodes import ModelSpec

SECRET_REFERENCE_PATTERN = re.compile(r"\{\{\s*secrets\.([A-Za-z_][A-Za-z0-9_]*)\s*\}\}")


def list_header_secrets(spec: ModelSpec) -> list[str]:
    """Return the names of the secrets that the `headers` of `spec` reference."""
    return [name for value in (spec.headers or {}).values() for name in SECRET_REFERENCE_PATTERN.findall(value)]


def is_header_value(text: str) -> bool:
    """Return whether `text` is printable ASCII, which excludes the line breaks that would start another header."""
    return text.isascii() and text.isprintable()
