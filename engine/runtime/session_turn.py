"""What each run adds to a conversation in a session, and the history that these turns form."""

from collections.abc import Iterable, Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from engine.runtime.agent import prompts
from engine.runtime.model import Message

# Identifies a run within a session. The keys of runs are in the order in which they started.
type RunKey = tuple[float, str]
type _SortKey = tuple[int, RunKey | tuple[()]]

_STOPPED_TEXTS = frozendict({prompts.PAUSED_RESULT: prompts.STOPPED_RESULT, prompts.PAUSED_TURN: prompts.STOPPED_TURN})


class SessionTurn(Struct, frozen=True):
    """The `messages` that a run added to the conversation that it read at `base_version`."""

    base_version: int
    messages: Sequence[Message]
    compacted_history: Sequence[Message] | None = None  # replaces the history up to `base_version`
    offset: int = 0  # in a delta, how many messages of the run's earlier turn precede `messages`

    @classmethod
    def from_histories(cls, base_version: int, stored: Sequence[Message], current: Sequence[Message]) -> Self:
        """Return the turn that changed the history from `stored` to `current`."""
        if list(current[: len(stored)]) == list(stored):
            return cls(base_version, current[len(stored) :])
        # Compaction retains a suffix of the history, and a stored history ends in a reply, which it never rewrites.
        # Without that reply, the summary may cover the run's own messages, so it belongs to the turn.
        end = next((index + 1 for index, message in enumerate(current) if message is stored[-1]), 0)
        return cls(base_version, current[end:], current[:end])

    def to_delta(self, saved: SessionTurn | None) -> SessionTurn:
        """Return what to store after the run's `saved` turn, so that a run that pauses often takes linear space.

        A delta starts at a user message, so it is a valid history even if what precedes it has been compacted.
        """
        if saved is None:
            return self
        if list(self.messages) == list(saved.messages):
            return replace(self, messages=(), offset=len(self.messages))
        offset = 0
        for index, (message, saved_message) in enumerate(zip(self.messages, [*saved.messages, None], strict=False)):
            if message.role == "user":
                offset = index
            if message != saved_message:
                break
        return replace(self, messages=self.messages[offset:], offset=offset)

    def apply_to(self, earlier: SessionTurn | None) -> SessionTurn:
        """Return the `earlier` turn of the same run, updated by this delta."""
        if earlier is None or self.offset <= earlier.offset:
            return self
        messages = [*earlier.messages[: self.offset - earlier.offset], *self.messages]
        return replace(self, messages=messages, offset=earlier.offset)

    def mark_paused(self) -> SessionTurn:
        """Return the turn with a note in place of each missing result and of the answer, which providers require."""
        messages = list(self.messages)
        answered_ids: set[str | None] = set()
        for message in reversed(self.messages):
            if message.role != "tool":
                open_calls = (call for call in message.tool_calls if call.id not in answered_ids)
                messages += [Message("tool", prompts.PAUSED_RESULT, call_id=call.id) for call in open_calls]
                break
            answered_ids.add(message.call_id)
        if messages and messages[-1].role != "assistant":
            messages.append(Message("assistant", prompts.PAUSED_TURN))
        return SessionTurn(self.base_version, messages)

    def mark_stopped(self) -> SessionTurn:
        """Return a paused turn with notes that say that it will not continue."""
        messages = [replace(message, text=_STOPPED_TEXTS.get(message.text, message.text)) for message in self.messages]
        return SessionTurn(self.base_version, messages)


class LogEntry(Struct, frozen=True):
    """An entry of a conversation's append-only log."""

    version: int
    run_key: RunKey | None  # None for a turn that is never updated
    turn: SessionTurn  # a delta


class ConversationLog:
    """The history that the entries of a log form. A run's entry updates its earlier one, in the same position."""

    def __init__(self) -> None:
        self._compacted_version = -1
        self._compacted_history: Sequence[Message] = ()
        self._entries: list[LogEntry] = []  # after `_compacted_version`

    def apply_entries(self, entries: Iterable[LogEntry]) -> None:
        """Apply `entries`, which follow those that were applied before."""
        for entry in entries:
            turn = entry.turn
            if turn.compacted_history is not None and turn.base_version > self._compacted_version:
                self._compacted_version = turn.base_version
                self._compacted_history = turn.compacted_history
                self._entries = [other for other in self._entries if other.version > turn.base_version]
            self._entries.append(entry)

    def list_messages(self) -> list[Message]:
        """Return the history. A turn follows those that it has read, and those of runs that started earlier."""
        turns: dict[_SortKey, SessionTurn] = {}
        for entry in self._entries:
            key = (entry.turn.base_version, entry.run_key) if entry.run_key else (entry.version - 1, ())
            turns[key] = entry.turn.apply_to(turns.get(key))
        return [*self._compacted_history, *(message for key in sorted(turns) for message in turns[key].messages)]


def should_save_turn(turn: SessionTurn, saved: SessionTurn | None, only_if_saved: bool) -> bool:
    """Return whether to save `turn` for a run whose previously saved turn is `saved`."""
    if saved is None:
        return bool(turn.messages) and not only_if_saved
    return turn.compacted_history is not None or list(turn.messages) != list(saved.messages)
