"""Message histories that `ask` steps share, within a run and across the runs of a session."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from msgspec import Struct

from engine.language.errors import ControlFlowSignal, EngineError, RunStoppedError
from engine.runtime.address import (
    CONVERSATION_VERSION_SUFFIX,
    READ_CONVERSATION_SUFFIX,
    format_save_conversation_suffix,
    format_unfinished_turn_suffix,
)
from engine.runtime.effects import (
    EffectHandler,
    EffectLocation,
    GetConversationVersion,
    ReadConversation,
    SaveConversation,
    SaveUnfinishedTurn,
)
from engine.runtime.model import Message
from engine.runtime.session_turn import ConversationLog, LogEntry, RunKey, SessionTurn, should_save_turn


class SessionStore(Protocol):
    """Stores the conversations of one session. Each is an append-only log, so a version's content never changes."""

    def get_latest_version(self, name: str) -> int:
        """Return the latest version of the conversation `name`, or 0 if it has none."""
        ...

    def read_messages(self, name: str, version: int) -> list[Message]:
        """Return the messages of the conversation `name` as of `version`."""
        ...

    def save_turn(self, name: str, turn: SessionTurn, only_if_saved: bool = False) -> None:
        """Add a version in which `turn` replaces this run's earlier one, if `should_save_turn` is true."""
        ...


class InMemorySession:
    """A `SessionStore` without persistence, for the run `run_key`. Without one, each saved turn is of a new run."""

    def __init__(self, run_key: RunKey | None = None) -> None:
        self.saved_turns: dict[str, SessionTurn] = {}  # the latest of the run `run_key`, by conversation
        self._run_key = run_key
        self._logs: dict[str, list[LogEntry]] = {}

    def get_latest_version(self, name: str) -> int:
        return len(self._logs.get(name, ()))

    def read_messages(self, name: str, version: int) -> list[Message]:
        log = ConversationLog()
        log.apply_entries(self._logs[name][:version])
        return log.list_messages()

    def save_turn(self, name: str, turn: SessionTurn, only_if_saved: bool = False) -> None:
        if should_save_turn(turn, saved := self.saved_turns.get(name), only_if_saved):
            self.append_delta(name, turn.to_delta(saved), self._run_key)

    def append_delta(self, name: str, delta: SessionTurn, run_key: RunKey | None) -> None:
        """Add a version that applies `delta` to the turn of the run `run_key`."""
        entries = self._logs.setdefault(name, [])
        entries.append(LogEntry(len(entries) + 1, run_key, delta))
        if run_key and run_key == self._run_key:
            self.saved_turns[name] = delta.apply_to(self.saved_turns.get(name))


class SessionHandler:
    """Handles conversation effects with `session`. Without one, conversations start empty and are not saved."""

    def __init__(self, session: SessionStore | None) -> None:
        self._session = session

    async def get_version(self, effect: GetConversationVersion) -> int:
        return self._session.get_latest_version(effect.name) if self._session else 0

    async def read_conversation(self, effect: ReadConversation) -> list[Message]:
        assert self._session
        return self._session.read_messages(effect.name, effect.version)

    async def save_conversation(self, effect: SaveConversation) -> None:
        if self._session:
            self._session.save_turn(effect.name, effect.turn)

    async def save_unfinished_turn(self, effect: SaveUnfinishedTurn) -> None:
        if self._session:
            self._session.save_turn(effect.name, effect.turn, effect.only_if_saved)


class Conversation(Struct):
    """The state of one conversation during a run."""

    name: str | None = None  # None for the history of an `ask` that has no `conversation`
    stored_version: int = 0
    stored_messages: Sequence[Message] = ()  # as read from the session
    messages: Sequence[Message] = ()
    system: str | None = None  # the latest system prompt that an `ask` of this run set
    unfinished_history: Sequence[Message] | None = None  # of the latest `ask`, unless that succeeded
    keep_cancelled: bool = False  # whether an `ask` of this run set that key

    def build_turn(self, history: Sequence[Message]) -> SessionTurn:
        """Return the turn that changes the stored history to `history`."""
        return SessionTurn.from_histories(self.stored_version, self.stored_messages, history)


class ConversationRegistry:
    """A run's conversations. They are saved when the run stops."""

    def __init__(self) -> None:
        self._conversations: dict[str, Conversation] = {}
        self._holders: dict[str, EffectLocation] = {}

    @asynccontextmanager
    async def acquire_conversation(
        self, name: str, handler: EffectHandler, location: EffectLocation
    ) -> AsyncIterator[Conversation]:
        """Give the `ask` at `location` exclusive use of the conversation `name`, loading it on first use.

        Raises a `failed` error if another `ask` holds it, because the later to finish would overwrite the other's turn.
        """
        if (holder := self._holders.setdefault(name, location)) is not location:
            holder_name = f"step `{holder.step}`" if holder.step else f"the `ask` at {holder.position}"
            raise EngineError(
                "failed",
                f"{holder_name} is still using the conversation `{name}`; "
                "give this `ask` its own conversation, or none",
            )
        try:
            if name not in self._conversations:
                self._conversations[name] = await _load_conversation(name, handler, location)
            yield self._conversations[name]
        finally:
            del self._holders[name]

    @asynccontextmanager
    async def save_on_exit(self, handler: EffectHandler, location: EffectLocation) -> AsyncIterator[None]:
        """Save the conversations when the run in the block is done or pauses.

        If it fails or is cancelled, only a turn that was saved at a pause, or that has `keep_cancelled`, is kept.
        """
        try:
            yield
        except ControlFlowSignal:
            await self._save_unfinished_turns(handler, location, None)
            raise
        except (EngineError, asyncio.CancelledError) as error:
            with suppress(EngineError):  # `error` is the better report
                await self._save_unfinished_turns(handler, location, error)
            raise
        for name, conversation in sorted(self._conversations.items()):
            turn = conversation.build_turn(conversation.messages)
            if turn.messages:
                save_location = location.with_suffix(format_save_conversation_suffix(name))
                await handler.handle_effect(SaveConversation(save_location, name, turn))
            else:  # the `ask` has failed, possibly after a pause
                save_location = location.with_suffix(format_unfinished_turn_suffix(name))
                await handler.handle_effect(SaveUnfinishedTurn(save_location, name, turn, only_if_saved=True))

    async def _save_unfinished_turns(
        self, handler: EffectHandler, location: EffectLocation, error: BaseException | None
    ) -> None:
        """Save the turns of a run that `error` has ended or, without one, that has paused."""
        is_cancelled = isinstance(error, asyncio.CancelledError | RunStoppedError)
        for name, conversation in sorted(self._conversations.items()):
            turn = conversation.build_turn(conversation.unfinished_history or conversation.messages).mark_paused()
            is_retained = error is None or (is_cancelled and conversation.keep_cancelled)
            save_location = location.with_suffix(format_unfinished_turn_suffix(name))
            await handler.handle_effect(
                SaveUnfinishedTurn(save_location, name, turn.mark_stopped() if error else turn, not is_retained)
            )


async def _load_conversation(name: str, handler: EffectHandler, location: EffectLocation) -> Conversation:
    # Only the version is recorded in the ledger: a copy of the history in every run would grow quadratically.
    version_location = location.with_suffix(CONVERSATION_VERSION_SUFFIX)
    version = await handler.handle_effect(GetConversationVersion(version_location, name))
    read_location = location.with_suffix(READ_CONVERSATION_SUFFIX)
    messages = await handler.handle_effect(ReadConversation(read_location, name, version)) if version else []
    return Conversation(name, version, messages, messages)
