"""Formatting of a model request as a `curl` command."""

import json
import re
from shlex import quote

import msgspec
from msgspec.structs import replace

from engine.language.errors import UsageError
from engine.language.headers import SECRET_REFERENCE_PATTERN
from engine.models.endpoints import resolve_endpoint
from engine.models.errors import ProviderError
from engine.models.profiles import find_profile
from engine.models.sent_requests import find_attempted_model
from engine.models.wire_formats import WIRE_FORMATS
from engine.runtime.model import ModelRequest
from engine.runtime.model_attempts import ModelAttempt


def build_curl_command(request: ModelRequest, attempt: ModelAttempt | None = None) -> str | None:
    """Return a POSIX shell command that repeats `attempt` at `request`, reading the API key from its variable.

    Without `attempt`, the command is for the first attempt that this process would make. Returns None for `local`,
    Bedrock, Vertex AI and the models of custom clients. Raises `UsageError` if the model's settings are invalid or the
    request cannot be encoded.
    """
    if attempt:
        request = replace(request, model=find_attempted_model(request.model, attempt))
    profile = find_profile(request.model.name or "")
    if profile is None or profile.cloud in ("aws", "google"):
        return None
    if attempt:
        endpoint = resolve_endpoint(replace(request.model, base_url=attempt.url))
        endpoint = replace(endpoint, url=attempt.url, api=attempt.api, key_variable=attempt.key_variable)
    else:
        endpoint = resolve_endpoint(request.model)
    omitted_features = frozenset(attempt.omitted_features) if attempt else endpoint.profile.unsupported_features
    wire_format = WIRE_FORMATS[endpoint.api]
    try:
        body = wire_format.request_builder(endpoint, request, omitted_features).build_body()
    except ProviderError as error:
        raise UsageError(error.format_message(endpoint)) from None
    headers = {"Content-Type": "application/json", **wire_format.headers, **endpoint.profile.headers}
    lines = [f"curl --silent --show-error --no-buffer --globoff {quote(endpoint.url + wire_format.path)}"]
    lines += [f"-H {quote(f'{name}: {value}')}" for name, value in headers.items()]
    custom_headers = request.model.headers or {}
    lines += [f"-H {_format_header_argument(name, value)}" for name, value in custom_headers.items()]
    if endpoint.key_variable and "authorization" not in map(str.lower, custom_headers):
        lines.append(f'-H "Authorization: Bearer {_format_variable_expansion(endpoint.key_variable)}"')
    # The body is a here-document, because arguments have a size limit. No line of JSON can equal the delimiter.
    lines.append(f"--data-binary @- <<'BODY'\n{_escape_nonprintable(msgspec.json.format(body).decode())}\nBODY")
    return " \\\n  ".join(lines)


def build_recorded_command(request: ModelRequest, attempt: ModelAttempt | None) -> str | None:
    """Return `build_curl_command` for a stored call, with a final comment if the ledger has no `attempt` for it."""
    command = build_curl_command(request, attempt)
    if command and not attempt:
        return f"{command}\n# The run did not record its server, so the URL is from this process's environment."
    return command


def _format_header_argument(name: str, value: str) -> str:
    """Return one shell word for the header, in which each secret reference expands its variable."""
    parts = SECRET_REFERENCE_PATTERN.split(f"{name}: {value}")  # secret names are at the odd indexes
    return "".join(f'"${part}"' if index % 2 else quote(part) for index, part in enumerate(parts) if part)


def _format_variable_expansion(name: str) -> str:
    return f"${name}" if name.isascii() and name.isidentifier() else f"$(printenv -- {quote(name)})"


def _escape_nonprintable(json_text: str) -> str:
    """Return equivalent JSON in which every character that a terminal would interpret or hide is escaped."""
    return re.sub(
        r"[^\n -~]", lambda match: match[0] if match[0].isprintable() else json.dumps(match[0])[1:-1], json_text
    )
