"""The effect handler of a replay: every result, and the outcome of every race, comes from the ledger."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Self

from msgspec import Struct

from engine.language.errors import ControlFlowSignal, EngineError
from engine.language.values import Json
from engine.ledger import codec
from engine.ledger.history import RunHistory
from engine.ledger.pending_requests import build_pending_request
from engine.ledger.records import LedgerRecord, RaceResult, encode_json
from engine.runtime.address import build_permission_addresses
from engine.runtime.conversations import SessionStore
from engine.runtime.effects import (
    AsyncOperation,
    BranchRunner,
    CallModel,
    CallTool,
    CheckRepeat,
    Effect,
    EffectLocation,
    ReadClock,
    ReadConversation,
    ToolInvocation,
)
from engine.runtime.pauses import Request
from engine.runtime.redaction.redactor import Redactor


class ReplayMismatch(Struct, frozen=True):
    """A location at which the machine's execution differs from the ledger."""

    location: EffectLocation
    effect: Effect[Any] | None  # None if the recorded outcome of a race cannot be reproduced
    has_record: bool


class RunSuspended(ControlFlowSignal):
    """The run cannot continue, because of pending `requests` or `mismatches`.

    It is not an `EngineError`, so that `on_error` and `retry` do not catch it.
    """

    def __init__(self, requests: Sequence[Request] = (), mismatches: Sequence[ReplayMismatch] = ()) -> None:
        self.requests = requests
        self.mismatches = mismatches

    @classmethod
    def from_branches(cls, suspensions: Sequence[RunSuspended]) -> Self:
        """Merge the suspensions of concurrent branches."""
        requests = [request for suspension in suspensions for request in suspension.requests]
        mismatches = [mismatch for suspension in suspensions for mismatch in suspension.mismatches]
        return cls(requests, mismatches)


class _ReplayedCancellation(ControlFlowSignal):
    """Raised at a recorded cancellation point, in place of the original `CancelledError`."""


class ReplayHandler:
    """Returns the results in `history`, and raises `RunSuspended` where one is missing or its request differs.

    `edited` means that the machine is not the run's snapshot, so model requests are compared too.
    """

    def __init__(
        self, history: RunHistory, redactor: Redactor, session: SessionStore | None, edited: bool = False
    ) -> None:
        self.history = history
        self.redactor = redactor
        self.used_addresses: set[str] = set()  # of the records that have been replayed
        self._session = session
        self._edited = edited
        # If a resume changed the models, the ledger does not determine which model a step would have called.
        selections = [(config.default_model, config.model, config.models) for config in history.configs]
        self._ignore_model = any(selection != selections[0] for selection in selections)
        # The cancellation points of the enclosing decided races, or None outside any.
        self._cancellation_points: ContextVar[dict[str, int] | None] = ContextVar("cancellation_points", default=None)

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        address = effect.location.address
        record = self.history.current_records.get(address)
        if type(effect) is CheckRepeat and self._is_repeat_recorded(effect.address):
            return True
        if record and record.kind == "model" and type(effect) is CallModel and not self._edited:
            # The machine is unchanged, and a later release may have reworded the engine's own prompts.
            request_hash = record.request_hash
        else:
            request_hash = codec.compute_request_hash(effect, self.redactor)
        if record:
            if not self._matches_record(effect, request_hash, record):
                raise RunSuspended(mismatches=[ReplayMismatch(effect.location, effect, has_record=True)])
            self.used_addresses.add(address)
        cancellation_points = self._cancellation_points.get()
        if cancellation_points and address in cancellation_points:
            raise _ReplayedCancellation
        try:
            if record and record.is_final:
                return codec.decode_result(record, effect)
            if cancellation_points is None:
                return await self._handle_unrecorded(effect, request_hash, record)
            return self._handle_offline(effect, request_hash, record)
        except EngineError as error:
            error.cause_addresses.append(address)
            if type(effect) is CallTool and not (record and record.outcome == "denied"):
                # An approval covers one call, so a retry needs a new one.
                error.cause_addresses += build_permission_addresses(address)
            raise

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        if record := self.history.current_records.get(location.address):
            raise await self._replay_failed_fork(location, run_branch, branch_count, record.decode_race())
        cancellation_points = self._cancellation_points.get()
        if cancellation_points is None:
            return await self._run_unrecorded_branches(location, run_branch, branch_count, concurrency)
        if location.address in cancellation_points:
            await _collect_outcomes(run_branch, range(min(branch_count, cancellation_points[location.address])))
            raise _ReplayedCancellation
        return await _run_sequentially(run_branch, branch_count)

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        record = self.history.current_records.get(location.address)
        try:
            if record is None:
                if self._cancellation_points.get() is None:
                    return await self._run_unrecorded_timeout(location, seconds, timeout_error, operation)
                return await operation()
            if record.outcome == "failed":
                timeout_error.cause_addresses += await self._replay_expiry(location, seconds, operation, record)
                raise timeout_error
            self.used_addresses.add(location.address)
            return await operation()
        except RunSuspended:
            self.used_addresses.discard(location.address)
            raise
        except EngineError as error:
            error.cause_addresses.append(location.address)
            raise

    async def call_machine(
        self, location: EffectLocation, invocation: ToolInvocation, operation: AsyncOperation
    ) -> Json:
        return await operation()

    def _is_repeat_recorded(self, address: str) -> bool:
        return address in self.history.current_records or address in self.history.approved_addresses

    def _matches_record(self, effect: Effect[Any], request_hash: bytes, record: LedgerRecord) -> bool:
        if record.request_hash in self.history.foreign_request_hashes and not self._edited:
            # The machine is unchanged, but a request can quote an error message that this release words differently.
            return True
        return codec.matches_request(record, request_hash, self._ignore_model) or any(
            codec.matches_request(record, previous_hash, self._ignore_model)
            for previous_hash in codec.iter_previous_hashes(effect, self.redactor)
        )

    def _handle_offline(self, effect: Effect[Any], request_hash: bytes, record: LedgerRecord | None) -> Any:
        """Handle an effect that has no final record, without executing it."""
        if isinstance(effect, ReadConversation) and self._session:
            return self._session.read_messages(effect.name, effect.version)
        if isinstance(effect, ReadClock):  # format 1 has no clock readings; the effect that follows must still match
            return self.history.records[-1].timestamp
        if not request_hash:
            return None
        if record:
            raise RunSuspended([build_pending_request(effect, record, self.redactor)])
        raise RunSuspended(mismatches=[ReplayMismatch(effect.location, effect, has_record=False)])

    # Hooks for work that has no final record. `RecordingHandler` overrides them to execute it.

    async def _handle_unrecorded(self, effect: Effect[Any], request_hash: bytes, record: LedgerRecord | None) -> Any:
        return self._handle_offline(effect, request_hash, record)

    async def _run_unrecorded_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        return await _run_sequentially(run_branch, branch_count)

    async def _run_unrecorded_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        return await operation()

    # Decided races. Cancelled work is replayed up to its cancellation point, because later steps can observe its state.

    async def _replay_failed_fork(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, race: RaceResult
    ) -> EngineError | RunSuspended:
        """Return the error of the branch that failed first, or a suspension if that branch no longer fails."""
        # The failed branch runs last, because it may have failed on a step budget that the branches share.
        indexes = sorted(range(min(branch_count, race.started_count)), key=lambda index: index == race.failed_index)
        with self._enter_decided_race(race):
            outcomes = await _collect_outcomes(run_branch, indexes)
        if not indexes or indexes[-1] != race.failed_index or not isinstance(error := outcomes[-1], EngineError):
            return RunSuspended(mismatches=[ReplayMismatch(location, None, has_record=True)])
        self.used_addresses.add(location.address)
        error.cause_addresses += [location.address, *race.cause_addresses]
        return error

    async def _replay_expiry(
        self, location: EffectLocation, seconds: float, operation: AsyncOperation, record: LedgerRecord
    ) -> list[str]:
        """Replay `operation` up to the recorded expiry of its timeout, and return the race's cause addresses."""
        race = record.decode_race()
        with self._enter_decided_race(race):
            (outcome,) = await _collect_outcomes(lambda _: operation(), [0])
        if not isinstance(outcome, _ReplayedCancellation) or record.request_hash != encode_json(seconds):
            raise RunSuspended(mismatches=[ReplayMismatch(location, None, has_record=True)])
        self.used_addresses.add(location.address)
        return race.cause_addresses

    def _enter_decided_race(self, race: RaceResult) -> AbstractContextManager[object]:
        return self._cancellation_points.set((self._cancellation_points.get() or {}) | race.cancellation_points)


async def _collect_outcomes(run_branch: BranchRunner, indexes: Iterable[int]) -> list[Any]:
    """Return each branch's output or exception. Only mismatches are raised, after all branches have run."""
    outcomes: list[Any] = []
    for index in indexes:
        try:
            outcomes.append(await run_branch(index))
        except (EngineError, RunSuspended, _ReplayedCancellation) as exception:
            outcomes.append(exception)
    suspension = RunSuspended.from_branches([outcome for outcome in outcomes if isinstance(outcome, RunSuspended)])
    if suspension.mismatches:
        raise suspension
    return outcomes


async def _run_sequentially(run_branch: BranchRunner, branch_count: int) -> list[Json]:
    outcomes = await _collect_outcomes(run_branch, range(branch_count))
    for outcome in outcomes:
        if isinstance(outcome, (EngineError, _ReplayedCancellation)):
            raise outcome
    if suspensions := [outcome for outcome in outcomes if isinstance(outcome, RunSuspended)]:
        raise RunSuspended.from_branches(suspensions)
    return outcomes
