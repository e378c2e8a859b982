"""The requests, responses and errors of model calls."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from engine.language.errors import EngineError
from engine.language.nodes import ModelSpec
from engine.language.validation import Schema
from engine.language.values import Json, to_json

type BudgetKey = Literal["model_calls", "tokens", "cost"]

CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 5_000  # providers scale an image down, so its file size does not predict its token count


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Tokens and US dollars. None is unknown, which is not zero."""

    input_tokens: int | None = None  # including cached tokens
    output_tokens: int | None = None  # including reasoning tokens
    cached_tokens: int | None = None
    cost: float | None = None
    model_calls: int = 0  # counted by the run; a client omits it
    # The calls among `model_calls` that the response cache answered, and what they originally took.
    cache_hits: int = 0
    saved_tokens: int | None = None
    saved_cost: float | None = None
    saved_seconds: float | None = None

    @property
    def tokens(self) -> int | None:
        if self.input_tokens is None and self.output_tokens is None:
            return None
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    def get_amount(self, key: BudgetKey, with_cache_hits: bool) -> float:
        """Return what counts against the limit `key`: only what was spent, or also what the response cache saved."""
        if key == "model_calls":
            return self.model_calls - (0 if with_cache_hits else self.cache_hits)
        spent, saved = (self.tokens, self.saved_tokens) if key == "tokens" else (self.cost, self.saved_cost)
        return (spent or 0) + (saved if saved and with_cache_hits else 0)

    def __add__(self, other: Usage) -> Usage:
        """Add field by field. A field of the sum is None only if it is None in both operands."""
        return Usage(
            *[a if b is None else b if a is None else a + b for a, b in zip(astuple(self), astuple(other), strict=True)]
        )


class ToolCall(Struct, frozen=True, omit_defaults=True, gc=False):
    """A model's request to call a tool."""

    id: str
    name: str
    arguments: dict[str, Json]
    malformed: str | None = None  # the raw arguments, if they were not a JSON object; such a call never runs
    provider_error: str | None = None  # why the provider rejected the call, which is then also `malformed`


class Attachment(Struct, frozen=True, omit_defaults=True):
    """A file that is sent with a message."""

    name: str
    media_type: str  # image/png, image/jpeg, image/gif, image/webp or application/pdf
    data: str  # Base64
    from_tool: bool = False  # a tool's image is omitted for a model that rejects it; any other attachment is required


class Citation(Struct, frozen=True):
    """A source that the provider cites for a response."""

    url: str | None = None
    title: str | None = None
    text: str | None = None  # the cited passage


class Message(Struct, frozen=True, omit_defaults=True, gc=False):
    """One message of a history, in a provider-independent format."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # for a `tool` message, the id of its call
    failed: bool = False  # whether that call failed
    attachments: tuple[Attachment, ...] = ()
    reasoning: str = ""
    origin: str | None = None  # the `provider:name` of the model that generated it
    provider_data: Json = None  # data to send back to that provider with this message, such as signatures
    citations: tuple[Citation, ...] = ()
    unfinished: bool = False  # the provider paused or discarded the turn, and the next request continues it
    agent: str | None = None  # with hand-offs, the id of the agent that has the conversation after this message


class ToolSpec(Struct, frozen=True):
    """A tool as it is described to a model."""

    name: str
    description: str
    parameters: Schema


class ModelRequest(Struct, frozen=True):
    """The complete input of one model call."""

    model: ModelSpec  # aliases resolved: `name` is `provider:name`
    system: str | None
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    schema: Schema | None = None  # the JSON Schema that the answer must match; a client passes it to its model

    def estimate_tokens(self, characters_per_token: int = CHARACTERS_PER_TOKEN) -> int:
        """Return the approximate number of input tokens."""
        messages = [replace(message, attachments=()) for message in self.messages]
        length = len(to_json([self.system, messages, self.tools, self.schema]))
        attachment_tokens = sum(
            _TOKENS_PER_IMAGE if file.media_type.startswith("image/") else len(file.data) // CHARACTERS_PER_TOKEN
            for message in self.messages
            for file in message.attachments
        )
        return length // characters_per_token + attachment_tokens


class ResponseMetadata(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a server reported about one response. It is traced, and not recorded in the ledger."""

    server_url: str | None = None
    response_id: str | None = None
    model: str | None = None  # often a dated version of the requested name
    finish_reason: str | None = None  # in the provider's own vocabulary
    reasoning_tokens: int | None = None
    cache_write_tokens: int | None = None


class Done(Struct, frozen=True, omit_defaults=True):
    """The final event of a successful model call."""

    message: Message
    usage: Usage = Usage()
    metadata: ResponseMetadata | None = None


class Error(Struct, frozen=True):
    """The final event of a failed model call. `partial` is the message that was received before the failure."""

    message: str
    partial: Message | None = None
    usage: Usage = Usage()
    too_long: bool = False  # the prompt exceeds the model's context
    metadata: ResponseMetadata | None = None


class ModelCallError(EngineError):
    """A model call failed after it was sent, so its `usage` counts against the budgets."""

    def __init__(self, message: str, usage: Usage, metadata: ResponseMetadata | None = None) -> None:
        super().__init__("model", message)
        self.usage = usage
        self.metadata = metadata


class PromptTooLongError(ModelCallError):
    """The prompt exceeds the model's context. The agent loop handles this by compacting its history."""
