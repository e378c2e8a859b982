"""Requests to the OpenAI-compatible `/embeddings` API."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.models import prices
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import ProviderError
from engine.models.transport import ModelTransport
from engine.models.wire_formats import WIRE_FORMATS
from engine.runtime.embeddings import EmbeddingResponse
from engine.runtime.model import Usage


class _Embedding(Struct):
    embedding: list[float]
    index: int = 0  # Gemini omits a zero


class _ReportedUsage(Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None
    cost: float | None = None


class _ResponseBody(Struct):
    data: list[_Embedding]
    usage: _ReportedUsage | None = None


class EmbeddingClient:
    """Sends embedding requests over pooled connections."""

    def __init__(self) -> None:
        self._transport = ModelTransport(replace(WIRE_FORMATS["chat"], path="/embeddings"))

    async def send_request(self, endpoint: ModelEndpoint, texts: Sequence[str]) -> EmbeddingResponse:
        """Make one attempt to embed `texts`. Raises `ProviderError` on failure."""
        if endpoint.api == "messages":
            raise ProviderError("fatal", "has no embeddings API")
        payloads: list[bytes] = []

        def collect_payloads(events: list[bytes]) -> bool:
            payloads.extend(events)
            return False

        request_body = msgspec.json.encode({"model": endpoint.model, "input": texts})
        await self._transport.post_request(endpoint, request_body, collect_payloads)
        try:
            body = msgspec.json.decode(b"".join(payloads), type=_ResponseBody)
        except msgspec.DecodeError as error:
            raise ProviderError("fatal", f"returned invalid embeddings: {error}") from None
        vectors = [item.embedding for item in sorted(body.data, key=lambda item: item.index)]
        if len(vectors) != len(texts) or len(set(map(len, vectors))) != 1 or not vectors[0]:
            raise ProviderError("fatal", f"did not return {len(texts)} embeddings of one size")
        reported = body.usage or _ReportedUsage()
        token_count = reported.prompt_tokens or reported.total_tokens or None
        usage = Usage(token_count, 0 if token_count else None, cost=reported.cost)
        return EmbeddingResponse(vectors, prices.add_cost(endpoint, usage, {}))

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._transport.aclose()
