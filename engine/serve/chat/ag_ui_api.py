"""The AG-UI endpoint. A thread is a session, and a pending request is an interrupt."""

from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus

import pydantic
from ag_ui import core as ag_ui
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.language.values import Json, format_preview
from engine.runtime.memory_store import format_user_session
from engine.runtime.model import Message
from engine.serve.chat.ag_ui_events import AgUiEncoder, encode_rejection
from engine.serve.chat.interrupts import convert_resume_entry, parse_interrupt_id
from engine.serve.chat.service import ChatService
from engine.serve.chat.users import User, UserResolver
from engine.serve.http import convert_request_data, create_conflict_error, create_data_stream, read_json_body
from engine.serve.schemas import ClientKey


class AgUiApi:
    """The AG-UI route of each machine of `service`."""

    def __init__(self, service: ChatService, resolve_user: UserResolver) -> None:
        self._service = service
        self._resolve_user = resolve_user

    def get_routes(self) -> list[Route]:
        """Return every route of the API."""
        return [Route("/machines/{name}/ag-ui", self._run_agent, methods=["POST"])]

    async def _run_agent(self, request: Request) -> Response:
        user = await self._resolve_user(request)
        machine = self._service.get_machine(request.path_params["name"])
        body = _parse_input(await read_json_body(request))
        session = convert_request_data(body.thread_id, ClientKey, "threadId")
        if user:
            session = format_user_session(user.id, session)
        if body.resume:
            try:
                run_id = await self._resume_turn(user, session, body.resume)
            except HTTPException as error:  # the protocol reports an invalid resume as an event
                return create_data_stream(_yield_once(encode_rejection(body, error)))
        else:
            run_id = await self._service.start_turn(machine, user, session, _convert_messages(body.messages))
        batches = self._service.follow_turn(machine, user, run_id)
        return create_data_stream(AgUiEncoder(body, run_id).encode_stream(batches))

    async def _resume_turn(self, user: User | None, session: str, entries: Sequence[ag_ui.ResumeEntry]) -> str:
        """Apply `entries` to the run that their interrupts belong to, and return its id."""
        supervisor = self._service.supervisor
        run = self._service.load_run(parse_interrupt_id(entries[0].interrupt_id)[0], user, session)
        status = supervisor.get_status(run.summary)
        pending_requests = {request.id: request for request in await supervisor.get_unanswered_requests(run)}
        replies = []
        for entry in entries:
            run_id, request_id = parse_interrupt_id(entry.interrupt_id)
            if run_id != run.run_id:
                raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "`resume` has interrupts of more than one run")
            if request := pending_requests.get(request_id):
                replies.append(convert_resume_entry(entry, request))
            # A client must cancel an expired interrupt, and it repeats its resume after a broken connection.
            elif entry.status != "cancelled" and status not in ("running", "interrupted"):
                raise create_conflict_error(f"interrupt {format_preview(entry.interrupt_id)} is not pending")
        if replies:
            await self._service.submit_replies(run, user, replies)
        elif status == "interrupted":
            await supervisor.resume_run(run, user.deps if user else None)
        return run.run_id


def _parse_input(body: Json) -> ag_ui.RunAgentInput:
    try:
        return ag_ui.RunAgentInput.model_validate(body)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        detail = f"invalid RunAgentInput at `$.{location}`: {first_error['msg']}"
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, detail) from None


def _convert_messages(messages: Sequence[ag_ui.Message]) -> list[Message]:
    """Return only the text of user and assistant messages, so that a client cannot forge a tool call or result."""
    converted = []
    for message in messages:
        if isinstance(message, ag_ui.AssistantMessage):
            converted.append(Message("assistant", message.content or ""))
        elif isinstance(message, ag_ui.UserMessage):
            converted.append(Message("user", _get_text(message, is_last=message is messages[-1])))
        elif isinstance(message, ag_ui.ToolMessage) and message is messages[-1]:
            detail = "`messages` must end with a user message, not with a tool result; answer an interrupt in `resume`"
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, detail)
    return converted


def _get_text(message: ag_ui.UserMessage, is_last: bool) -> str:
    if isinstance(message.content, str):
        return message.content
    texts = [part.text for part in message.content if isinstance(part, ag_ui.TextPart)]
    if is_last and len(texts) < len(message.content):
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "the last message has a part whose type is not `text`")
    return "\n".join(texts)


async def _yield_once(payloads: list[bytes]) -> AsyncIterator[list[bytes]]:
    yield payloads
