"""The adapter for a user-supplied model client."""

import codecs
from collections.abc import AsyncGenerator

import msgspec
from msgspec.structs import replace

from engine.language.errors import RunStoppedError
from engine.runtime.events import Notice, ReasoningDelta, TextDelta
from engine.runtime.model import Done, Error, Message, ModelRequest
from engine.runtime.model_client import ModelClient, StreamListener

_create_utf16_decoder = codecs.getincrementaldecoder("utf-16-le")


class CustomClientAdapter:
    """Implements `ModelBackend` on top of the `stream` method of `client`."""

    def __init__(self, client: ModelClient) -> None:
        self._client = client

    async def complete_request(self, request: ModelRequest, emit: StreamListener) -> Done | Error:
        """Pass the client's deltas and notices to `emit`, and return its first `Done` or `Error`."""
        events = self._client.stream(request)
        delta_decoder = _create_utf16_decoder()  # buffers a high surrogate until its pair arrives
        try:
            async for event in events:
                if isinstance(event, Done | Error):
                    return _round_trip_result(event)
                if isinstance(event, TextDelta | ReasoningDelta):
                    emit(replace(event, text=_join_surrogates(event.text, delta_decoder)))
                elif isinstance(event, Notice):
                    emit(event)
        except RunStoppedError as error:  # from a nested run that the client started; it must not stop this run
            return Error(error.message)
        finally:
            if isinstance(events, AsyncGenerator):
                await events.aclose()
        return Error("the model client ended its stream with neither `Done` nor `Error`")


def _join_surrogates(text: str, decoder: codecs.IncrementalDecoder, is_final: bool = False) -> str:
    return decoder.decode(text.encode("utf-16-le", "surrogatepass"), is_final)


def _round_trip_result(result: Done | Error) -> Done | Error:
    """Return `result` as the ledger would deserialize it, so that an unserializable value fails here."""
    if isinstance(result, Done) and isinstance(message := result.message, Message):
        text, reasoning = (
            _join_surrogates(part, _create_utf16_decoder(), is_final=True) for part in (message.text, message.reasoning)
        )
        result = replace(result, message=replace(message, text=text, reasoning=reasoning))
    return msgspec.json.decode(msgspec.json.encode(result), type=type(result))
