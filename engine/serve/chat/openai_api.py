"""The OpenAI-compatible endpoints: Chat Completions, and the list of models."""

import time
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.language.values import Json, format_preview
from engine.ledger.records import encode_json
from engine.runtime.memory_store import format_user_session, generate_unnamed_session
from engine.runtime.model import Message, Usage
from engine.serve.chat.errors import build_openai_error
from engine.serve.chat.service import ChatService, describe_failure
from engine.serve.chat.updates import MessageDiscarded, MessageEnded, TextAppended, TurnEnded, Update
from engine.serve.chat.users import UserResolver
from engine.serve.http import convert_request_data, create_data_stream, create_json_response, read_json_body
from engine.serve.schemas import RunDetail

_MESSAGE_SEPARATOR = "\n\n"
# By default the official clients retry an HTTP 500, which would start a second run and repeat its effects.
_NO_RETRY_HEADERS = frozendict({"x-should-retry": "false"})


class _ContentPart(Struct, frozen=True):
    type: str
    text: str = ""


class _ClientMessage(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_ContentPart] | None = None


class _StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class _CompletionRequest(Struct, frozen=True):
    """The fields that apply to a machine. It sets its own system prompt, tools and sampling parameters."""

    model: str
    messages: Annotated[list[_ClientMessage], Meta(min_length=1)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    user: Annotated[str, Meta(max_length=255)] | None = None


class OpenAiApi:
    """The routes under `/v1`, in which each machine of `service` is a model."""

    def __init__(self, service: ChatService, resolve_user: UserResolver) -> None:
        self._service = service
        self._resolve_user = resolve_user
        self._start_time = int(time.time())

    def get_routes(self) -> list[Route]:
        """Return every route of the API."""
        return [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name}", self._get_model),
            Route("/v1/chat/completions", self._create_completion, methods=["POST"]),
        ]

    async def _list_models(self, request: Request) -> Response:
        await self._resolve_user(request)
        return create_json_response({"object": "list", "data": list(map(self._describe_model, self._service.machines))})

    async def _get_model(self, request: Request) -> Response:
        await self._resolve_user(request)
        machine = self._service.get_machine(request.path_params["name"])
        return create_json_response(self._describe_model(machine.served.name))

    async def _create_completion(self, request: Request) -> Response:
        user = await self._resolve_user(request)
        body = convert_request_data(await read_json_body(request), _CompletionRequest, "request")
        machine = self._service.get_machine(body.model)
        session = generate_unnamed_session()  # the client holds the history, so each request has its own session
        if owner := user.id if user else body.user:
            session = format_user_session(owner, session)
        run_id = await self._service.start_turn(machine, user, session, _convert_messages(body.messages))
        envelope = {"id": f"chatcmpl-{run_id}", "created": int(time.time()), "model": body.model}
        if body.stream:
            include_usage = bool(body.stream_options and body.stream_options.include_usage)
            batches = self._service.follow_turn(machine, user, run_id)
            return create_data_stream(_encode_stream(batches, envelope, include_usage))
        end = await self._service.wait_for_turn(user, run_id)
        if end.text is None:
            return create_json_response(_build_run_error(end.run), HTTPStatus.INTERNAL_SERVER_ERROR, _NO_RETRY_HEADERS)
        choice = {"index": 0, "message": {"role": "assistant", "content": end.text}, "finish_reason": "stop"}
        details = {"choices": [choice], "usage": _convert_usage(end.run.usage), "engine": _summarize_run(end.run)}
        return create_json_response({**envelope, "object": "chat.completion", **details})

    def _describe_model(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._start_time, "owned_by": "engine"}


def _convert_messages(messages: list[_ClientMessage]) -> list[Message]:
    """Return only the text of user and assistant messages, so that a client cannot forge a tool call or result."""
    last_content = messages[-1].content
    for part in last_content if isinstance(last_content, list) else ():
        if part.type != "text":
            detail = f"the last message has a part of type {format_preview(part.type)}; only `text` is supported"
            raise HTTPException(HTTPStatus.BAD_REQUEST, detail)
    if messages[-1].role in ("tool", "function"):
        raise HTTPException(HTTPStatus.BAD_REQUEST, "`messages` must end with a user message, not with a tool result")
    return [
        Message(message.role, _get_text(message.content))
        for message in messages
        if message.role == "user" or message.role == "assistant"
    ]


def _get_text(content: str | list[_ContentPart] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in content if part.type == "text")
    return content or ""


async def _encode_stream(
    batches: AsyncIterator[list[Update]], envelope: dict[str, Json], include_usage: bool
) -> AsyncIterator[list[bytes]]:
    def encode_chunk(**fields: Json) -> bytes:
        return encode_json({**envelope, "object": "chat.completion.chunk", **fields})

    def encode_delta(delta: Json, finish_reason: str | None = None, **fields: Json) -> bytes:
        return encode_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}], **fields)

    yield [encode_delta({"role": "assistant", "content": ""})]
    separator = ""
    async for batch in batches:
        chunks = []
        for update in batch:
            match update:
                case TextAppended():
                    chunks.append(encode_delta({"content": separator + update.text}))
                    separator = ""
                case MessageEnded():
                    separator = _MESSAGE_SEPARATOR
                case MessageDiscarded():  # the protocol cannot delete content, so the response must not complete
                    message = "the model's response was restarted after part of it had been sent; discard that part"
                    error = build_openai_error(HTTPStatus.INTERNAL_SERVER_ERROR, message, "response_restarted")
                    yield [*chunks, encode_json(error)]
                    return
                case TurnEnded(text=None):
                    chunks.append(encode_json(_build_run_error(update.run)))
                case TurnEnded(text=str(text)):
                    if update.run.status == "paused":
                        chunks.append(encode_delta({"content": separator + text}))
                    chunks.append(encode_delta({}, "stop", engine=_summarize_run(update.run)))
                    if include_usage:
                        chunks.append(encode_chunk(choices=[], usage=_convert_usage(update.run.usage)))
                    chunks.append(b"[DONE]")
        yield chunks


def _build_run_error(run: RunDetail) -> Json:
    code, message = describe_failure(run)
    return build_openai_error(HTTPStatus.INTERNAL_SERVER_ERROR, message, code)


def _summarize_run(run: RunDetail) -> Json:
    return {"run_id": run.run_id, "status": run.status, "requests": run.requests}


def _convert_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens or 0,
        "completion_tokens": usage.output_tokens or 0,
        "total_tokens": usage.tokens or 0,
    }
