"""The registry of wire formats."""

from typing import Literal

from msgspec import Struct

from engine.models.chat_parser import ChatResponseParser
from engine.models.chat_request import ChatRequestBuilder
from engine.models.messages_parser import MessagesResponseParser
from engine.models.messages_request import MessagesRequestBuilder
from engine.models.request_builder import RequestBuilder
from engine.models.response_parser import ResponseParser
from engine.models.responses_parser import ResponsesResponseParser
from engine.models.responses_request import ResponsesRequestBuilder


class WireFormat(Struct, frozen=True):
    """One HTTP API for models: its URL path, its codec, and the SDK and headers that requests are sent with."""

    path: str
    request_builder: type[RequestBuilder]
    response_parser: type[ResponseParser]
    sdk: Literal["openai", "anthropic"] = "openai"
    headers: dict[str, str] = {}


WIRE_FORMATS = frozendict(
    chat=WireFormat("/chat/completions", ChatRequestBuilder, ChatResponseParser),
    responses=WireFormat("/responses", ResponsesRequestBuilder, ResponsesResponseParser),
    messages=WireFormat(
        "/messages",
        MessagesRequestBuilder,
        MessagesResponseParser,
        sdk="anthropic",
        # The API version is pinned, so that a newer SDK cannot change the events that the parser receives.
        headers={"anthropic-version": "2026-10-21"},
    ),
)
