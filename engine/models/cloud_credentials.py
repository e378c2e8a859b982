"""Short-lived credentials from the default credential chains of AWS, Google Cloud and Azure."""

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, ClassVar

from msgspec import Struct
lazy import boto3
lazy import google.auth
lazy from azure.identity import DefaultAzureCredential
lazy from google.auth.transport.requests import Request as GoogleRequest

from engine.language.errors import BaseError
from engine.models.profiles import Cloud

_AZURE_SCOPE = "https://ai.azure.com/.default"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_REFRESH_MARGIN_SECONDS = 300


class CredentialError(BaseError):
    """A credential chain produced no token. The message is the library's, and `hint` names the settings to check."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


class CloudToken(Struct, frozen=True):
    """The credentials for one request: HTTP headers, or the AWS access key, secret key and session token."""

    headers: frozendict[str, str] = frozendict()
    aws_keys: tuple[str | None, str | None, str | None] = (None, None, None)

    def __repr__(self) -> str:
        return "CloudToken()"


class CloudCredentials(ABC):
    """One cloud's credential chain, which caches its token and refreshes it before it expires."""

    variable_prefixes: ClassVar[tuple[str, ...]]
    hint: ClassVar[str]

    def __init__(self) -> None:
        self._lock = threading.Lock()  # concurrent requests share one refresh
        self._source: Any = None

    def fetch_token(self) -> CloudToken:
        """Return a valid token, blocking on the network if necessary. Raises `CredentialError`."""
        try:
            with self._lock:
                self._source = self._source or self._load_source()
                return self._read_token()
        except Exception as error:  # each library has its own exception types, and passes on those of `requests`
            raise CredentialError(str(error), self.hint) from None

    @abstractmethod
    def _load_source(self) -> Any: ...

    @abstractmethod
    def _read_token(self) -> CloudToken: ...


class _AwsCredentials(CloudCredentials):
    variable_prefixes = ("AWS_",)
    hint = "Set AWS_BEARER_TOKEN_BEDROCK, AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"

    def _load_source(self) -> Any:
        if credentials := boto3.Session().get_credentials():
            return credentials
        raise LookupError("the AWS credential chain found no credentials")

    def _read_token(self) -> CloudToken:
        keys = self._source.get_frozen_credentials()
        return CloudToken(aws_keys=(keys.access_key, keys.secret_key, keys.token))


class _GoogleCredentials(CloudCredentials):
    variable_prefixes = ("GOOGLE_", "CLOUDSDK_")
    hint = "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"

    def _load_source(self) -> Any:
        return google.auth.default(scopes=[_GOOGLE_SCOPE])[0]

    def _read_token(self) -> CloudToken:
        if not self._source.valid:  # also shortly before the token expires
            self._source.refresh(GoogleRequest())
        headers = {"Authorization": f"Bearer {self._source.token}"}
        if quota_project := self._source.quota_project_id:
            headers["x-goog-user-project"] = quota_project
        return CloudToken(frozendict(headers))


class _AzureCredentials(CloudCredentials):
    variable_prefixes = ("AZURE_",)
    hint = "Check AZURE_TOKEN_CREDENTIALS, AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, or run `az login`"

    _access_token: Any = None  # cached here, because the Azure CLI's credential starts a process for every call

    def _load_source(self) -> Any:
        logging.getLogger("azure.identity").addHandler(logging.NullHandler())  # it also logs each error that it raises
        return DefaultAzureCredential()

    def _read_token(self) -> CloudToken:
        if not self._access_token or self._access_token.expires_on - time.time() < _REFRESH_MARGIN_SECONDS:
            self._access_token = self._source.get_token(_AZURE_SCOPE)
        return CloudToken(frozendict(Authorization=f"Bearer {self._access_token.token}"))


_CREDENTIAL_CLASSES: frozendict[str, type[CloudCredentials]] = frozendict(
    aws=_AwsCredentials, google=_GoogleCredentials, azure=_AzureCredentials
)


def get_cloud_credentials(cloud: Cloud) -> CloudCredentials:
    """Return the shared credential chain of `cloud` for the current environment, without querying it."""
    return _create_credentials(cloud, _read_variables(_CREDENTIAL_CLASSES[cloud].variable_prefixes))


def find_aws_profile_region() -> str | None:
    """Return the region in the AWS configuration file. Raises `CredentialError` if the file or profile is invalid."""
    return _read_aws_profile_region(_read_variables(_AwsCredentials.variable_prefixes))


def _read_variables(prefixes: tuple[str, ...]) -> frozenset[tuple[str, str]]:
    """Return the variables that configure a chain. They are a cache key, because each machine may have a `.env`."""
    return frozenset((name, os.environ[name]) for name in os.environ if name.startswith(prefixes))


@lru_cache(maxsize=16)
def _create_credentials(cloud: Cloud, _variables: object) -> CloudCredentials:
    return _CREDENTIAL_CLASSES[cloud]()


@lru_cache(maxsize=16)
def _read_aws_profile_region(_variables: object) -> str | None:
    try:
        region: str | None = boto3.Session().region_name
    except Exception as error:
        raise CredentialError(str(error), "Check AWS_PROFILE and the AWS configuration file") from None
    return region
