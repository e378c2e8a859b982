"""The regions, projects and URLs of Amazon Bedrock and Google Vertex AI."""

import os
import re
from typing import NamedTuple

from engine.language.errors import UsageError
from engine.language.values import format_preview
from engine.models.cloud_credentials import CredentialError, find_aws_profile_region

# These values become part of a host name or a path, and must not be able to redirect a credential.
_REGION_PATTERN = re.compile(r"[a-z0-9-]+")
_PROJECT_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]*")


class CloudLocation(NamedTuple):
    """Where a cloud serves a model. `url` is the default base URL of `region`."""

    url: str
    region: str
    project: str = ""


def resolve_bedrock_location(model_name: str) -> CloudLocation:
    """Return the location for the configured AWS region. Raises `UsageError` if it is missing or invalid."""
    variables = ("AWS_REGION", "AWS_DEFAULT_REGION")
    try:
        profile_region = None if any(map(os.environ.get, variables)) else find_aws_profile_region()
    except CredentialError as error:
        raise UsageError(f"cannot read the AWS region for `{model_name}`: {error}. {error.hint}") from None
    region = _read_setting(model_name, "region", variables, _REGION_PATTERN, profile_region)
    return CloudLocation(f"https://bedrock-runtime.{region}.amazonaws.com", region)


def resolve_vertex_location(model_name: str) -> CloudLocation:
    """Return the location for the configured Google Cloud project. Raises `UsageError` if it is missing or invalid."""
    project_variables = ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
    project = _read_setting(model_name, "project", project_variables, _PROJECT_PATTERN)
    region = _read_setting(model_name, "region", ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"), _REGION_PATTERN)
    match region:
        case "global":
            host = "aiplatform"
        case "us" | "eu":
            host = f"aiplatform.{region}.rep"
        case _:
            host = f"{region}-aiplatform"
    return CloudLocation(f"https://{host}.googleapis.com/v1", region, project)


def _read_setting(
    model_name: str, noun: str, variables: tuple[str, ...], pattern: re.Pattern[str], default: str | None = None
) -> str:
    variable = next(filter(os.environ.get, variables), variables[0])
    if not (value := os.environ.get(variable, "").strip() or default):
        raise UsageError(f"`{model_name}` requires a {noun}: set {variable} in the environment or in a .env file")
    if not pattern.fullmatch(value):
        raise UsageError(f"invalid {noun} {format_preview(value)} for `{model_name}`: check {variable}")
    return value
