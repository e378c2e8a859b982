"""Resolution of a model name and environment variables to an endpoint."""

import os
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from engine.language.diagnostics import suggest_name
from engine.language.errors import UsageError, format_install_hint
from engine.language.extras import find_missing_module
from engine.language.headers import SECRET_REFERENCE_PATTERN, is_header_value, list_header_secrets
from engine.language.nodes import ModelPrice, ModelSpec
from engine.models.cloud_credentials import CloudCredentials, get_cloud_credentials
from engine.models.cloud_locations import CloudLocation, resolve_bedrock_location, resolve_vertex_location
from engine.models.profiles import PROFILES, ProviderProfile, find_profile

ENTRA_VARIABLES = ("AZURE_TOKEN_CREDENTIALS", "AZURE_CLIENT_ID")  # either one enables Entra ID
KEY_HEADER_NAMES = ("authorization", "api-key", "x-api-key")
_SDK_NAMES = ("openai", "anthropic")
_LOCATION_RESOLVERS = frozendict(aws=resolve_bedrock_location, google=resolve_vertex_location)


class ModelEndpoint(Struct, frozen=True):
    """The server of one model, with the wire format and credentials for it."""

    name: str  # `provider:name`
    model: str  # the name that is sent to the server
    profile: ProviderProfile
    api: str  # a key of `WIRE_FORMATS`
    url: str
    key: str | None = None
    key_variable: str | None = None  # None if the provider's credentials must not be sent to this host
    headers: frozendict[str, str] = frozendict()  # the model's `headers`, with secrets substituted
    header_secrets: tuple[str, ...] = ()
    price: ModelPrice | None = None  # overrides every other source of a cost
    location: CloudLocation | None = None  # only for Bedrock and Vertex AI
    credentials: CloudCredentials | None = None  # replaces `key`
    sdk_client: Any = None  # the caller's client, which has its own URL and credentials

    def __repr__(self) -> str:
        return f"ModelEndpoint({self.name!r})"  # omits the API key

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def is_cloud_claude(self) -> bool:
        """Whether the Anthropic SDK's client for Bedrock or Vertex AI rewrites the requests to this endpoint."""
        return self.location is not None and self.api == "messages"


class _UrlOrigin(NamedTuple):
    scheme: str
    hostname: str | None
    port: int | None


def resolve_authenticated_endpoint(spec: ModelSpec, sdk_client: Any = None) -> ModelEndpoint:
    """Return the endpoint of `spec` with its headers and credentials, or with the caller's `sdk_client`.

    Raises `UsageError` if `resolve_endpoint` does, or if a required key or secret is missing or malformed.
    """
    endpoint = resolve_endpoint(spec, sdk_client)
    if spec.headers:
        endpoint = _add_headers(endpoint, spec)
    if sdk_client:
        return endpoint
    variable = endpoint.key_variable
    if variable and (key := _read_api_key(variable)):
        return replace(endpoint, key=key)
    if not spec.api_key_env and (credentials := _find_cloud_credentials(endpoint)):
        return replace(endpoint, credentials=credentials)
    default_url = endpoint.profile.url
    is_provider_host = default_url is None or _is_same_origin(endpoint.url, default_url)
    has_key_header = any(name.lower() in KEY_HEADER_NAMES for name in endpoint.headers)
    if variable and (spec.api_key_env or (is_provider_host and not has_key_header)):
        message = f"`{spec.name}` requires an API key: set {variable} in the environment or in a .env file"
        if endpoint.profile.cloud == "azure" and not spec.api_key_env:
            message += ", or set AZURE_OPENAI_ENDPOINT and AZURE_TOKEN_CREDENTIALS to use Entra ID"
        raise UsageError(message)
    return endpoint


def resolve_endpoint(spec: ModelSpec, sdk_client: Any = None) -> ModelEndpoint:
    """Return the endpoint of `spec`, or that of the caller's `sdk_client`, without reading any credential.

    Raises `UsageError` if the model name, base URL or cloud location is invalid, or if an SDK is not installed.
    """
    name = spec.name or ""
    profile, _ = _parse_model_name(name)
    if sdk_client:
        return _build_client_endpoint(spec, sdk_client)
    if profile.api == "messages":
        _require_extra(name, "bedrock" if profile.cloud == "aws" else "vertex" if profile.cloud else "anthropic")
    location = _LOCATION_RESOLVERS[profile.cloud](name) if profile.cloud in _LOCATION_RESOLVERS else None
    endpoint = _build_endpoint(name, spec.base_url, spec.api, spec.api_key_env, _read_url_variable(profile), location)
    if location and spec.api not in (None, profile.api):
        raise UsageError(f"`{name}` does not support `api: {spec.api}`: omit `api`")
    return endpoint


def find_sdk_name(sdk_client: object) -> str | None:
    """Return `openai` or `anthropic` if `sdk_client` is an asynchronous client of that SDK, and otherwise None."""
    base_modules = (base.__module__ for base in type(sdk_client).__mro__ if base.__name__ == "AsyncAPIClient")
    return next((name for module in base_modules if (name := module.partition(".")[0]) in _SDK_NAMES), None)


@lru_cache(maxsize=256)
def _build_endpoint(
    name: str,
    base_url: str | None,
    api: str | None,
    key_variable: str | None,
    environment_url: str | None,
    location: CloudLocation | None,
) -> ModelEndpoint:
    profile, model = _parse_model_name(name)
    provider_url = environment_url or (location.url if location else profile.url)
    url = _validate_url(base_url or provider_url, name, profile)
    is_provider_host = provider_url is None or _is_same_origin(url, provider_url)
    if not key_variable and location and not is_provider_host:
        raise UsageError(
            f"the `base_url` of `{name}` is on another host, which is not sent your cloud credentials:"
            f" set {profile.url_variable} instead, or name that host's key in `api_key_env`"
        )
    key_variable = key_variable or (profile.key_variable if is_provider_host else None)
    api = api or _get_default_api(profile, url)
    if api == "messages" and not location:
        url = url.removesuffix("/v1") + "/v1"  # base URLs for this API conventionally omit the suffix
    elif location and api != "messages":
        url += f"/projects/{location.project}/locations/{location.region}/endpoints/openapi"
    return ModelEndpoint(name, model, profile, api, url, key_variable=key_variable, location=location)


def _build_client_endpoint(spec: ModelSpec, sdk_client: Any) -> ModelEndpoint:
    name = spec.name or ""
    profile, model = _parse_model_name(name)
    url = str(sdk_client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")
    api = spec.api or _get_default_api(profile, url)
    expected_sdk = "anthropic" if api == "messages" else "openai"
    if find_sdk_name(sdk_client) != expected_sdk:
        raise UsageError(f"`{name}` requires a client of the `{expected_sdk}` SDK, not {type(sdk_client).__name__}")
    return ModelEndpoint(name, model, profile, api, url, sdk_client=sdk_client)


def _add_headers(endpoint: ModelEndpoint, spec: ModelSpec) -> ModelEndpoint:
    secrets = {name: os.environ.get(name, "").strip() for name in list_header_secrets(spec)}
    for name, secret in secrets.items():
        if not secret or not is_header_value(secret):
            raise UsageError(f"the `headers` of `{spec.name}` require the secret {name}, as printable ASCII text")
    headers = {
        name: SECRET_REFERENCE_PATTERN.sub(lambda match: secrets[match[1]], value)
        for name, value in (spec.headers or {}).items()
    }
    return replace(endpoint, headers=frozendict(headers), header_secrets=tuple(secrets.values()))


def _find_cloud_credentials(endpoint: ModelEndpoint) -> CloudCredentials | None:
    """Return the credential chain that may authenticate requests to `endpoint`, if there is one."""
    profile = endpoint.profile
    if profile.cloud == "azure":
        # Entra ID is opt-in, so that a forgotten API key is reported at once. Its token is valid for every resource
        # of the user, so it is sent only to the endpoint in the environment.
        is_enabled = any(map(os.environ.get, ENTRA_VARIABLES))
        if not (is_enabled and _is_same_origin(endpoint.url, _read_url_variable(profile) or "")):
            return None
    if not profile.cloud:
        return None
    _require_extra(endpoint.name, endpoint.name.partition(":")[0])
    return get_cloud_credentials(profile.cloud)


def _require_extra(model_name: str, extra: str) -> None:
    if find_missing_module(extra):
        raise UsageError(f"`{model_name}` requires the `{extra}` extra; {format_install_hint(extra)}")


def _get_default_api(profile: ProviderProfile, url: str) -> str:
    official_hostname = _parse_origin(profile.url or "").hostname
    is_official_host = f".{_parse_origin(url).hostname}".endswith(f".{official_hostname}")  # regions are subdomains
    return profile.official_api if is_official_host and profile.official_api else profile.api


def _parse_model_name(name: str) -> tuple[ProviderProfile, str]:
    provider, separator, model = name.partition(":")
    if (profile := find_profile(name)) and model:
        needs_publisher = provider == "vertex" and profile.api == "chat" and "/" not in model
        return profile, f"google/{model}" if needs_publisher else model
    providers = [*PROFILES, "local"]
    if separator and provider not in PROFILES:
        raise UsageError(f"unknown provider in model name `{name}`: {suggest_name(provider, providers, 'providers')}")
    raise UsageError(f"invalid model name `{name}`: expected `provider:name`, with one of {', '.join(providers)}")


def _read_url_variable(profile: ProviderProfile) -> str | None:
    """Return the value of `profile.url_variable`, with the scheme, port and path suffix that it may omit."""
    if not (profile.url_variable and (url := os.environ.get(profile.url_variable, "").strip().rstrip("/"))):
        return None
    if profile.default_port and "://" not in url:
        has_port = ":" in url.rpartition("]")[2]
        url = f"http://{url}" if has_port else f"http://{url}:{profile.default_port}"
    return url.removesuffix(profile.url_suffix) + profile.url_suffix


def _validate_url(url: str | None, model_name: str, profile: ProviderProfile) -> str:
    if url is None:
        raise UsageError(f"`{model_name}` requires a base URL: set {profile.url_variable} or the model's `base_url`")
    origin = _parse_origin(url)
    if origin.scheme not in ("http", "https") or not origin.hostname or not url.isprintable() or set(url) & set("@?# "):
        settings = " or ".join(filter(None, ["`base_url`", profile.url_variable]))
        # The message omits the value, which may contain a password.
        raise UsageError(
            f"invalid base URL for `{model_name}`: {settings} must be an HTTP or HTTPS URL"
            " without credentials or a query, such as http://localhost:8000/v1"
        )
    return url.rstrip("/")


def _is_same_origin(url: str, other_url: str) -> bool:
    return _parse_origin(url) == _parse_origin(other_url)


@lru_cache(maxsize=256)
def _parse_origin(url: str) -> _UrlOrigin:
    try:
        parts = urlsplit(url)
        return _UrlOrigin(parts.scheme, parts.hostname, parts.port)
    except ValueError:
        return _UrlOrigin("", None, None)


def _read_api_key(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not is_header_value(key):
        raise UsageError(f"the API key in {variable} contains characters other than printable ASCII: copy it again")
    return key or None
