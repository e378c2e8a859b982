"""Sessions on a cluster. Each is a workflow that holds the turns of its conversations, so any worker can read it."""

from collections.abc import Iterable

from msgspec import Struct
from temporalio import workflow
from temporalio.client import Client

from engine.cluster.connection import suppress_not_found
from engine.cluster.messages import SavedTurn
from engine.cluster.payloads import MAX_INLINE_RESULT_BYTES, Offloadable, PayloadLocation
from engine.runtime.conversations import InMemorySession
from engine.runtime.session_turn import RunKey

SESSION_WORKFLOW_TYPE = "engine-session"
_APPEND_SIGNAL = "append"
_TURNS_QUERY = "turns"


class _SessionState(Struct, frozen=True):
    location: PayloadLocation
    turns: list[SavedTurn]


@workflow.defn(name=SESSION_WORKFLOW_TYPE, sandboxed=False)
class SessionWorkflow:
    """An append-only log of turns. It stays open, so that the namespace's retention period does not delete it."""

    @workflow.init
    def __init__(self, state: _SessionState) -> None:
        self._state = state

    @workflow.run
    async def hold_turns(self, _: _SessionState) -> None:
        """Continue in a new execution whenever the history grows long."""
        await workflow.wait_condition(workflow.info().is_continue_as_new_suggested)
        workflow.continue_as_new(Offloadable(self._state, self._state.location))

    @workflow.signal(name=_APPEND_SIGNAL)
    def append_turn(self, turn: SavedTurn) -> None:
        """Append `turn`, unless a repeated activity has already done so."""
        key = turn.run_id, turn.conversation
        saved_turns = (saved for saved in reversed(self._state.turns) if (saved.run_id, saved.conversation) == key)
        if turn != next(saved_turns, None):
            self._state.turns.append(turn)

    @workflow.query(name=_TURNS_QUERY)
    def get_turns(self) -> Offloadable:
        """Return every turn, oldest first."""
        return Offloadable(self._state.turns, self._state.location)


def get_session_location(data_directory: str, session: str) -> PayloadLocation:
    """Return where the large payloads of `session` are stored."""
    return PayloadLocation(data_directory, _get_workflow_id(session))


async def fetch_turns(client: Client, session: str) -> list[SavedTurn]:
    """Return the turns of `session`, oldest first. A new session has none."""
    with suppress_not_found():
        handle = client.get_workflow_handle(_get_workflow_id(session))
        turns: list[SavedTurn] = await handle.query(_TURNS_QUERY, result_type=list[SavedTurn])
        return turns
    return []


async def send_turn(client: Client, task_queue: str, location: PayloadLocation, turn: SavedTurn) -> None:
    """Append `turn` to the session that owns `location`, creating the session if necessary."""
    await client.start_workflow(
        SESSION_WORKFLOW_TYPE,
        _SessionState(location, []),
        id=location.owner,
        task_queue=task_queue,
        start_signal=_APPEND_SIGNAL,
        start_signal_args=[Offloadable(turn, location, MAX_INLINE_RESULT_BYTES)],
    )


def restore_session(turns: Iterable[SavedTurn], run_key: RunKey | None = None) -> InMemorySession:
    """Return a session that holds `turns`, for the run `run_key`."""
    session = InMemorySession(run_key)
    for saved in turns:
        session.append_delta(saved.conversation, saved.turn, saved.run_key)
    return session


def _get_workflow_id(session: str) -> str:
    return f"session/{session}"  # a run id cannot contain a slash
