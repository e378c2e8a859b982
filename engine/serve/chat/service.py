"""Starting, resuming and following chat turns, independently of the wire protocol."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from msgspec import Struct
from msgspec.structs import replace
from starlette.exceptions import HTTPException

from engine.execution.chat_text import find_text_input, format_reply
from engine.execution.stored_run import StoredRun
from engine.language.diagnostics import suggest_name
from engine.language.errors import UsageError
from engine.language.values import format_preview
from engine.ledger.sessions import StoredSession
from engine.runtime.memory_store import get_session_owner
from engine.runtime.model import Message
from engine.runtime.pauses import Reply
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.session_turn import SessionTurn
from engine.serve.active_run import ActiveRun
from engine.serve.catalog import ServedMachine
from engine.serve.chat.answer_steps import AnswerSteps
from engine.serve.chat.updates import TurnEnded, Update, UpdateFilter
from engine.serve.chat.users import User, can_answer_request
from engine.serve.executor import logger
from engine.serve.http import usage_error_as
from engine.serve.schemas import RunDetail
from engine.serve.supervisor import RunSupervisor


class ChatMachine(Struct, frozen=True):
    """A served machine that has a string input."""

    served: ServedMachine
    answer_steps: AnswerSteps


class ChatService:
    """Executes chat turns as runs of `supervisor`. A client error is raised as an `HTTPException`."""

    def __init__(self, catalog: Mapping[str, ServedMachine], supervisor: RunSupervisor) -> None:
        self.supervisor = supervisor
        self.machines: dict[str, ChatMachine] = {}
        for name, served in catalog.items():
            with suppress(UsageError):
                find_text_input(served.program.inputs)
                self.machines[name] = ChatMachine(served, AnswerSteps(served.program))
        self._machine_names = {machine.served.machine.name for machine in self.machines.values()}

    def get_machine(self, name: str) -> ChatMachine:
        """Return the machine `name`. Raises HTTP 404 if there is none."""
        if machine := self.machines.get(name):
            return machine
        hint = suggest_name(name, self.machines, "machines")
        raise HTTPException(
            HTTPStatus.NOT_FOUND, f"there is no machine {format_preview(name)} with a string input: {hint}"
        )

    def load_run(self, run_id: str, user: User | None, session: str | None = None) -> StoredRun:
        """Return a run of `user`, in `session` if given. Any other run raises HTTP 404, as a missing one does."""
        metadata = self.supervisor.store.get_run(run_id)
        if (
            metadata is None
            or metadata.machine not in self._machine_names
            or (user and get_session_owner(metadata.session) != user.id)
            or session not in (None, metadata.session)
        ):
            raise HTTPException(HTTPStatus.NOT_FOUND, f"there is no run {format_preview(run_id)}")
        return self.supervisor.load_run(run_id)

    async def start_turn(
        self, machine: ChatMachine, user: User | None, session: str, messages: Sequence[Message]
    ) -> str:
        """Start a run for the last of `messages`, and return its id. The others seed a conversation that is empty."""
        if not messages or messages[-1].role != "user" or not messages[-1].text.strip():
            raise HTTPException(
                HTTPStatus.UNPROCESSABLE_ENTITY, "`messages` must end with a user message that has text"
            )
        served = machine.served.bind_deps(user.deps) if user else machine.served
        declared_inputs = served.program.inputs
        inputs = (
            {name: value for name, value in user.inputs.items() if name in declared_inputs.properties} if user else {}
        )
        with usage_error_as(HTTPStatus.UNPROCESSABLE_ENTITY):
            text_input = find_text_input(declared_inputs, {*inputs, *served.program.machine.inputs.env})
        inputs[text_input] = messages[-1].text
        seed_conversation = partial(self._seed_conversation, machine, session, messages[:-1])
        return await self.supervisor.start_run(
            served, inputs, session, None, seed_conversation if messages[1:] else None
        )

    async def submit_replies(self, run: StoredRun, user: User | None, replies: Sequence[Reply]) -> None:
        """Apply all of `replies` or none. Raises HTTP 403 if `user` may not answer one of their requests."""
        request_ids = {reply.request for reply in replies}
        for request in await self.supervisor.get_unanswered_requests(run):
            if request.id in request_ids and not can_answer_request(user, request.kind):
                detail = f"this user cannot reply to request {request.id}, whose kind is `{request.kind}`"
                raise HTTPException(HTTPStatus.FORBIDDEN, detail)
        await self.supervisor.submit_replies(run, replies, user.deps if user else None)

    def follow_turn(self, machine: ChatMachine, user: User | None, run_id: str) -> AsyncIterator[list[Update]]:
        """Return the run's updates in batches. The last update is a `TurnEnded`."""
        # Looked up before the first iteration, by which time a short run has left `active_runs`.
        return self._iter_updates(machine, user, run_id, self.supervisor.active_runs.get(run_id))

    async def wait_for_turn(self, user: User | None, run_id: str) -> TurnEnded:
        """Return the run's outcome once it has stopped."""
        await self.supervisor.wait_until_stopped(run_id)
        run = await self.describe_run(user, run_id)
        text = None
        if run.status == "done":
            text = format_reply(run.output)
        elif run.status == "paused":
            text = "\n".join(
                request.prompt if request.kind == "question" else f"Paused: {request.prompt}."
                for request in run.requests
            )
        return TurnEnded(run, text, [request for request in run.requests if can_answer_request(user, request.kind)])

    async def describe_run(self, user: User | None, run_id: str) -> RunDetail:
        """Return the run. For a `user`, its inputs and its error's message, which can reveal internals, are omitted."""
        run = await self.supervisor.describe_run(self.supervisor.load_run(run_id))
        if user is None:
            return run
        if run.status == "failed":
            logger.warning("run %s failed: %r", run_id, run.error["message"])
        return replace(run, inputs=None, error=run.error and {"kind": run.error["kind"]})

    async def _iter_updates(
        self, machine: ChatMachine, user: User | None, run_id: str, active_run: ActiveRun | None
    ) -> AsyncIterator[list[Update]]:
        update_filter = UpdateFilter(machine.answer_steps)
        if active_run:
            async for batch in active_run.broadcaster.subscribe():
                if updates := [update for _, event in batch for update in update_filter.convert_event(event)]:
                    yield updates
        end = await self.wait_for_turn(user, run_id)
        if end.run.status == "done":
            yield list(update_filter.complete_message(end.text or ""))
        yield [end]

    def _seed_conversation(self, machine: ChatMachine, session: str, history: Sequence[Message], run_id: str) -> None:
        name = machine.answer_steps.conversation
        stored_session = StoredSession(self.supervisor.store, session, run_id)
        if name is None or stored_session.get_latest_version(name):
            return
        # Providers reject an empty message, and some a history that starts with the assistant's greeting.
        messages = [message for message in history if message.text.strip()]
        first_index = next((index for index, message in enumerate(messages) if message.role == "user"), len(messages))
        if messages := messages[first_index:]:
            program = machine.served.machine.linked_program
            redactor = Redactor.from_environment(program.secret_names, os.environ, program.api_key_variables)
            stored_session.save_turn(name, SessionTurn(0, redactor.redact(messages)))


def describe_failure(run: RunDetail) -> tuple[str, str]:
    """Return the error code and message for a run that is neither done nor paused."""
    message = f"run {run.run_id} has the status `{run.status}`"
    if run.status == "failed" and "message" in run.error:
        message += f": {run.error['message']}"
    return f"run_{run.status}", message
