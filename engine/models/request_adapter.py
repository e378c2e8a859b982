"""Adaptation of requests to the features that each server accepts."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from engine.models import history
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import FailedGenerationError, ProviderError
from engine.models.failed_generation import convert_failed_generation
from engine.models.rejections import RejectionCache
from engine.models.response_parser import ResponseParser
from engine.models.retries import EventBatchListener
from engine.models.sampling import list_unsupported_parameters
from engine.models.transport import ModelTransport
from engine.models.wire_formats import WIRE_FORMATS
from engine.runtime.events import Notice
from engine.runtime.model import Done, Error, ModelRequest, Usage
from engine.runtime.model_attempts import ModelAttempt, report_attempt

_BYTES_PER_TOKEN = 4
_MIN_CONTEXT_TOKENS = 2048
_CONTEXT_LENGTH_HINT = "Increase the server's context length (OLLAMA_CONTEXT_LENGTH)"
_RESPONSES_REQUIRED_PATTERN = re.compile(r"(use|only supported in) /?v1/responses")


class RequestAdapter:
    """Sends requests in the wire format `api`, and remembers which features each model rejects."""

    def __init__(self, api: str) -> None:
        self._wire_format = WIRE_FORMATS[api]
        self._transport = ModelTransport(self._wire_format)
        self._rejections: defaultdict[tuple[str, str], RejectionCache] = defaultdict(RejectionCache)  # by URL and model
        self._responses_only_models: set[tuple[str, str]] = set()
        self._responses_adapter = RequestAdapter("responses") if api == "chat" else None

    async def send_request(
        self, endpoint: ModelEndpoint, request: ModelRequest, on_events: EventBatchListener, failed_usages: list[Usage]
    ) -> Done | Error:
        """Send `request`, and resend it without each optional feature that the server rejects.

        If the server requires the Responses API and the model sets no `api`, this and all later requests use it.
        Returns an `Error` if the model itself stopped early. Raises `ProviderError` for every other failure.
        The usage of a response that breaks off is appended to `failed_usages`.
        """
        if not self._responses_adapter or request.model.api:
            return await self._send_with_workarounds(endpoint, request, on_events, failed_usages)
        model_key = (endpoint.url, endpoint.model)
        if model_key not in self._responses_only_models:
            try:
                return await self._send_with_workarounds(endpoint, request, on_events, failed_usages)
            except ProviderError as error:
                if not _RESPONSES_REQUIRED_PATTERN.search(error.server_message):
                    raise
            if model_key not in self._responses_only_models:  # a concurrent request may have switched already
                self._responses_only_models.add(model_key)
                on_events([Notice(f"`{endpoint.name}` rejected Chat Completions: using the Responses API")])
        return await self._responses_adapter.send_request(
            replace(endpoint, api="responses"), request, on_events, failed_usages
        )

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._transport.aclose()
        if self._responses_adapter:
            await self._responses_adapter.aclose()

    async def _send_with_workarounds(
        self, endpoint: ModelEndpoint, request: ModelRequest, on_events: EventBatchListener, failed_usages: list[Usage]
    ) -> Done | Error:
        rejections = self._rejections[endpoint.url, endpoint.model]
        rejected_features = rejections.get_features(request.schema) | endpoint.profile.unsupported_features
        for parameter in filter(rejections.mark_reported, list_unsupported_parameters(request.model)):
            on_events([Notice(f"`{endpoint.name}` does not support `{parameter}`: omitting it")])
        while True:
            builder = self._wire_format.request_builder(endpoint, request, rejected_features)
            parser = self._wire_format.response_parser(endpoint, request)
            attempt = _create_attempt(endpoint, rejected_features)
            report_attempt(attempt)
            try:
                result = await self._post_body(endpoint, request, builder.build_body(), parser, on_events)
                break
            except asyncio.CancelledError:  # for example, by the idle timeout
                attempt.error = "it timed out or was cancelled"
                failed_usages.append(parser.estimate_usage())
                raise
            except FailedGenerationError as error:
                on_events([Notice(error.format_message(endpoint), restart=True)])
                return convert_failed_generation(endpoint, request, error)
            except ProviderError as error:
                attempt.error = error.format_message(endpoint, include_hint=False)
                failed_usages.append(parser.estimate_usage())
                if error.category != "rejected" or parser.has_started:
                    raise
                if _RESPONSES_REQUIRED_PATTERN.search(error.server_message):
                    raise  # the message mentions tools, but no workaround in this API applies
                if not (name := builder.find_rejected_feature(error.server_message)):
                    raise
                feature = builder.features[name]
                rejected_features.add(name)
                if feature.persistent:
                    rejections.add_feature(name, error.server_message, request.schema)
                if feature.workaround and rejections.mark_reported(name):
                    on_events([Notice(f"`{endpoint.name}` rejected `{name}`: {feature.workaround}")])
        if isinstance(result, Done) and "earlier reasoning" in rejected_features:
            return replace(result, message=history.mark_reasoning_reset(result.message))
        return result

    async def _post_body(
        self,
        endpoint: ModelEndpoint,
        request: ModelRequest,
        body: bytes,
        parser: ResponseParser,
        on_events: EventBatchListener,
    ) -> Done | Error:
        def consume_events(events: list[bytes]) -> bool:
            on_events(parser.parse_events(events))
            parser.raise_pending_error()
            return parser.is_closed

        try:
            await self._transport.post_request(endpoint, body, consume_events)
        except ProviderError:
            parser.raise_pending_error()
            if not parser.is_complete:  # once the message is complete, only the usage can be missing
                raise
        if warning := _detect_prompt_truncation(endpoint, body, parser.usage.input_tokens):
            if not request.model.context_limit:
                hint = f"{_CONTEXT_LENGTH_HINT}; if it is already sufficient, set `context_limit` to that length"
                raise ProviderError("too_long", warning, hint=hint)
            on_events([Notice(f"`{endpoint.name}` {warning}. {_CONTEXT_LENGTH_HINT}")])
        buffered_events, result = parser.finish()
        on_events(buffered_events)
        return result


def _create_attempt(endpoint: ModelEndpoint, omitted_features: Iterable[str]) -> ModelAttempt:
    return ModelAttempt(
        endpoint.name,
        endpoint.url,
        endpoint.api,
        endpoint.key_variable,
        tuple(sorted(omitted_features)),
        endpoint.profile.abbreviates_schemas,
    )


def _detect_prompt_truncation(endpoint: ModelEndpoint, body: bytes, input_tokens: int | None) -> str | None:
    """Return a warning if the server reported far fewer `input_tokens` than the size of `body` implies."""
    if not (endpoint.profile.truncates_prompts and input_tokens):
        return None
    if b";base64," in body:  # the size of an attachment does not predict its token count
        return None
    estimated_tokens = len(body) // _BYTES_PER_TOKEN
    if estimated_tokens <= max(2 * input_tokens, _MIN_CONTEXT_TOKENS):
        return None
    return f"probably truncated the prompt: it reported {input_tokens:,} input tokens of about {estimated_tokens:,}"
