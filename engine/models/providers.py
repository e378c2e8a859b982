"""Routing of each request to its provider, and then to the fallbacks."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace

from engine.language.errors import BaseError, EngineError, UsageError
from engine.language.nodes import ModelSpec
from engine.language.walk import flatten_fallbacks
from engine.models import prices
from engine.models.cloud_credentials import CredentialError
from engine.models.endpoints import ModelEndpoint, resolve_authenticated_endpoint, resolve_endpoint
from engine.models.errors import ProviderError, sanitize_server_message
from engine.models.local import server as local_server
from engine.models.proxies import validate_proxy_variables
from engine.models.rate_limiter import RateLimiter
from engine.models.retries import RetryingRequest, RetryPolicy
from engine.runtime.embeddings import EmbeddingResponse
from engine.runtime.events import Notice
from engine.runtime.model import Done, Error, ModelRequest, Usage
from engine.runtime.model_client import StreamListener

# These modules load an HTTP stack, which the `check` and `test` commands never need.
lazy from engine.models.embedding_client import EmbeddingClient
lazy from engine.models.request_adapter import RequestAdapter


class ProviderRouter:
    """The `ModelBackend` for the built-in providers. Concurrent runs in one event loop can share an instance."""

    def __init__(self, retry_policy: RetryPolicy | None = None) -> None:
        self._retry_policy = retry_policy or RetryPolicy()
        self._admission_lock = asyncio.Lock()
        self._admitted_tasks: WeakSet[asyncio.Task[object]] = WeakSet()
        self._adapters: dict[str, RequestAdapter] = {}
        self._embedding_clients: list[EmbeddingClient] = []  # at most one; a list, so that copies share it
        self._rate_limiters: defaultdict[tuple[str, str], RateLimiter] | None = None  # by URL and model
        self._sdk_clients: Mapping[str, Any] = {}
        self._client_headers: frozendict[str, str] = frozendict()

    def bind_sdk_clients(self, sdk_clients: Mapping[str, Any], *, keep_alive: bool) -> ProviderRouter:
        """Return a router that shares this one's state, and uses `sdk_clients`, keyed by provider or model name.

        Without `keep_alive` they pool no connections, which could not be reused after this event loop closes.
        """
        router = copy(self)
        router._sdk_clients = sdk_clients
        router._client_headers = frozendict() if keep_alive else frozendict(Connection="close")
        return router

    def enable_rate_limiting(self, max_wait: float = 600) -> None:
        """Make HTTP 429 throttle all requests to a model, until it has rejected them all for `max_wait` seconds."""
        self._rate_limiters = defaultdict(partial(RateLimiter, self._retry_policy.initial_delay, max_wait))

    def validate_model(self, spec: ModelSpec) -> None:
        """Raise `UsageError` if `spec` or one of its fallbacks cannot work in the current environment."""
        for model in flatten_fallbacks(spec):
            if local_server.is_local(model):
                local_server.validate_model(model)
            else:
                endpoint = self._resolve_endpoint(model)
                if not endpoint.sdk_client:
                    validate_proxy_variables(endpoint.url)

    async def verify_credentials(self, spec: ModelSpec) -> None:
        """Fetch the cloud tokens that `spec` and its fallbacks need. Raises `UsageError` if one is unavailable."""
        for model in flatten_fallbacks(spec):
            if local_server.is_local(model) or not (endpoint := self._resolve_endpoint(model)).credentials:
                continue
            try:
                await asyncio.to_thread(endpoint.credentials.fetch_token)
            except CredentialError as error:
                cause = sanitize_server_message(str(error), endpoint).rstrip(".")
                raise UsageError(f"`{model.name}` has no valid cloud credentials: {cause}. {error.hint}") from None

    def is_priced(self, spec: ModelSpec) -> bool:
        """Return whether the responses of `spec` and of all its fallbacks have a cost. Requires no API key."""
        return all(
            model.price
            or local_server.is_local(model)
            or prices.is_priced(resolve_endpoint(model, self._find_sdk_client(model)))
            for model in flatten_fallbacks(spec)
        )

    async def complete_request(self, request: ModelRequest, emit: StreamListener) -> Done | Error:
        """Send `request` to its model and, if that is unavailable, to each fallback. Stream events go to `emit`.

        The result's usage includes the attempts that failed.
        """
        if (task := asyncio.current_task()) and task not in self._admitted_tasks:
            await self._admit_task(task)
        model, *fallbacks = flatten_fallbacks(request.model)
        failed_usages: list[Usage] = []
        while True:
            try:
                result = await self._send_to_model(
                    replace(request, model=model), emit, failed_usages, has_fallback=bool(fallbacks)
                )
                break
            except _ModelUnavailableError as error:
                result = error.result
            if not fallbacks or result.too_long:
                break
            model = fallbacks.pop(0)
            emit(Notice(f"{result.message}. Falling back to `{model.name}`", restart=True))
        return replace(result, usage=sum(failed_usages, result.usage))

    async def request_embeddings(self, model: str, texts: Sequence[str]) -> EmbeddingResponse:
        """Implement `EmbeddingBackend`, with the credentials and the retries of any other request."""
        try:
            endpoint = self._resolve_endpoint(spec := ModelSpec(model))
            if not self._embedding_clients:
                self._embedding_clients.append(EmbeddingClient())
            client = self._embedding_clients[0]
            policy = self._retry_policy.apply_settings(spec, endpoint.profile.timeout_factor)
            request = RetryingRequest(endpoint, lambda _: None, policy)
            return await request.run_attempts(lambda _: client.send_request(endpoint, texts))
        except UsageError as error:
            raise EngineError("model", error.message) from None
        except ProviderError as error:
            raise EngineError("model", error.format_message(endpoint)) from None

    async def aclose(self) -> None:
        """Close all HTTP connections."""
        while self._embedding_clients:
            await self._embedding_clients.pop().aclose()
        while self._adapters:
            await self._adapters.popitem()[1].aclose()

    async def _admit_task(self, task: asyncio.Task[object]) -> None:
        """Admit one new task per event loop iteration, so that requests in progress have priority.

        An idle loop admits thousands per second. A busy loop would only open connections that it has no time to read.
        """
        async with self._admission_lock:
            await asyncio.sleep(0)
        self._admitted_tasks.add(task)

    async def _send_to_model(
        self, request: ModelRequest, emit: StreamListener, failed_usages: list[Usage], *, has_fallback: bool
    ) -> Done | Error:
        try:
            if local_server.is_local(request.model):
                local_server.reject_attachments(request)
                if notice := local_server.get_small_model_notice_once(request.model):
                    emit(notice)
                request = replace(request, model=local_server.apply_defaults(request.model))
                endpoint = await local_server.ensure_server(request.model)
            else:
                endpoint = self._resolve_endpoint(request.model)
        except UsageError as error:
            raise _ModelUnavailableError(Error(error.message)) from None
        if request.model.price:
            endpoint = replace(endpoint, price=request.model.price)
        rate_limiter = None
        if self._rate_limiters is not None and not has_fallback:
            rate_limiter = self._rate_limiters[endpoint.url, endpoint.model]
        send_attempt = partial(
            self._get_adapter(endpoint.api).send_request, endpoint, request, failed_usages=failed_usages
        )
        policy = self._retry_policy.apply_settings(request.model, endpoint.profile.timeout_factor)
        retrying_request = RetryingRequest(endpoint, emit, policy, rate_limiter)
        try:
            return await retrying_request.run_attempts(send_attempt)
        except ProviderError as error:
            partial_message = retrying_request.get_partial_message()
            result = Error(error.format_message(endpoint), partial_message, too_long=error.category == "too_long")
            raise _ModelUnavailableError(result) from None

    def _resolve_endpoint(self, spec: ModelSpec) -> ModelEndpoint:
        endpoint = resolve_authenticated_endpoint(spec, self._find_sdk_client(spec))
        return replace(endpoint, headers=self._client_headers | endpoint.headers) if endpoint.sdk_client else endpoint

    def _find_sdk_client(self, spec: ModelSpec) -> Any:
        """Return the client for the name of `spec`, or else for its provider unless it has its own server or key."""
        name = spec.name or ""
        if name in self._sdk_clients or spec.base_url or spec.api_key_env:
            return self._sdk_clients.get(name)
        return self._sdk_clients.get(name.partition(":")[0])

    def _get_adapter(self, api: str) -> RequestAdapter:
        if api not in self._adapters:
            self._adapters[api] = RequestAdapter(api)
        return self._adapters[api]


class _ModelUnavailableError(BaseError):
    """One model produced no response. `result` is returned unless a fallback applies."""

    def __init__(self, result: Error) -> None:
        self.result = result
