"""The effect handler of a stored run: it replays recorded results, and executes and records all other effects."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from engine.language.errors import EngineError
from engine.language.values import Json
from engine.ledger import codec
from engine.ledger.blocked_branches import BlockedBranches
from engine.ledger.database import StoreError
from engine.ledger.elapsed_time import ElapsedTimeIndex
from engine.ledger.history import RunHistory
from engine.ledger.history_copy import iter_call_variants
from engine.ledger.journal import RecordWriter
from engine.ledger.pending_requests import build_pending_request
from engine.ledger.records import (
    DIGEST_LENGTH,
    ErrorRecord,
    LedgerRecord,
    RaceResult,
    RecordOutcome,
    UsageRecord,
    encode_json,
    get_call_fingerprint,
)
from engine.ledger.replay import ReplayHandler, RunSuspended
from engine.ledger.unreplayed_calls import UnreplayedCalls
from engine.runtime.address import APPROVAL_SUFFIX
from engine.runtime.conversations import SessionStore
from engine.runtime.effects import (
    AsyncOperation,
    BranchRunner,
    CallModel,
    CallTool,
    CheckRepeat,
    Effect,
    EffectHandler,
    EffectLocation,
    InDoubtError,
)
from engine.runtime.model import ModelCallError, Usage
from engine.runtime.model_attempts import ModelAttempt, collect_attempts
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.tool import OutcomeUnknownError
from engine.runtime.user_handler import InputRequiredError


class RecordingHandler(ReplayHandler):
    """Replays `history`, passes each effect that has no final record to `live_handler`, and writes to `journal`.

    Each effect that adds a record runs inside `effect_guard`, which can reject it by raising. Forks skip the
    branches that `blocked_branches` selects.
    """

    def __init__(
        self,
        live_handler: EffectHandler,
        history: RunHistory,
        journal: RecordWriter,
        redactor: Redactor,
        session: SessionStore | None = None,
        effect_guard: AbstractContextManager[object] | None = None,
        blocked_branches: BlockedBranches | None = None,
    ) -> None:
        super().__init__(history, redactor, session)
        self._live_handler = live_handler
        self._journal = journal
        self._effect_guard = effect_guard
        self._blocked_branches = blocked_branches
        self._unreplayed_calls = UnreplayedCalls(history, self.used_addresses)
        self._elapsed_times = ElapsedTimeIndex(history)
        self._unrestored_usage = history.sum_usage_by_budget()
        # The undecided races that enclose the current task, outermost first.
        self._open_races: ContextVar[tuple[RaceResult, ...]] = ContextVar("open_races", default=())

    async def _handle_unrecorded(self, effect: Effect[Any], request_hash: bytes, record: LedgerRecord | None) -> Any:
        try:
            if not request_hash:
                if type(effect) is CheckRepeat and effect.has_reusable_result:
                    return await self._check_and_record_reuse(effect)
                return await self._live_handler.handle_effect(effect)
            if self._effect_guard is None:
                return await self._execute_and_record(effect, request_hash, record)
            with self._effect_guard:
                return await self._execute_and_record(effect, request_hash, record)
        except asyncio.CancelledError:
            self._add_cancellation_point(effect.location)
            raise
        except InDoubtError as doubt:
            raise self._record_doubt(doubt) from None

    async def _check_and_record_reuse(self, check: CheckRepeat) -> bool:
        is_repeated = await self._live_handler.handle_effect(check)
        if not is_repeated and check.address not in self.history.reused_addresses:
            self._journal.write_record("reuse", None, address=check.address)
        return is_repeated

    async def _execute_and_record(self, effect: Effect[Any], request_hash: bytes, record: LedgerRecord | None) -> Any:
        kind = codec.get_record_kind(effect)
        start_time = time.monotonic()

        def write_outcome(
            outcome: RecordOutcome, data: object = None, usage_record: UsageRecord | None = None
        ) -> LedgerRecord:
            return self._journal.write_record(
                kind,
                data,
                synced=outcome == "started",
                outcome=outcome,
                address=effect.location.address,
                request_hash=request_hash,
                usage_record=usage_record,
                seconds=time.monotonic() - start_time,
            )

        if kind == "action":
            if not record and (previous_hash := self._find_discarded_hash(effect)):
                request_hash = request_hash[:DIGEST_LENGTH] + get_call_fingerprint(previous_hash)
                discarded = self.history.pop_discarded_call(previous_hash)
                record = write_outcome("waiting", discarded.decode_json() if discarded.outcome == "answered" else None)
            if record:  # the call is in doubt
                raise RunSuspended([build_pending_request(effect, record, self.redactor)])
            if earlier_call := self._unreplayed_calls.find_earlier_call(effect.location.address, request_hash):
                earlier_record, is_reusable = earlier_call
                if is_reusable:
                    return codec.decode_result(write_outcome("answered", earlier_record.raw_data), effect)
                record = write_outcome("waiting", "an earlier attempt may have made this call")
                raise RunSuspended([build_pending_request(effect, record, self.redactor)])
            write_outcome("started")
        elif self._unrestored_usage:
            self._restore_budgets(effect.location)
        try:
            with collect_attempts() as attempts:
                result = await self._live_handler.handle_effect(effect)
        except asyncio.CancelledError:
            usage = effect.location.budget_tracker.aborted_usages.pop(effect.location.address, None)
            if usage is not None and isinstance(effect, CallModel):
                self._record_abort(effect, usage, attempts, time.monotonic() - start_time)
            raise
        except InputRequiredError:
            record = record or write_outcome("waiting")
            raise RunSuspended([build_pending_request(effect, record, self.redactor)]) from None
        except StoreError:
            raise
        except EngineError as error:
            if type(effect) is CallTool and not effect.idempotent and isinstance(error, OutcomeUnknownError):
                raise InDoubtError("tool", [effect], error.message) from None
            usage_record = codec.pop_embedding_usage(effect)
            if isinstance(effect, CallModel) and isinstance(error, ModelCallError):
                usage_record = codec.to_usage_record(effect, error.usage, self.redactor.redact(attempts))
            write_outcome("failed", codec.to_error_record(error), usage_record)
            raise
        if isinstance(effect, CallModel):
            usage_record = codec.to_usage_record(effect, result.usage, self.redactor.redact(attempts))
            write_outcome("answered", result.message, usage_record)
        else:
            write_outcome("answered", result, codec.pop_embedding_usage(effect))
        return result

    def _record_abort(self, effect: CallModel, usage: Usage, attempts: list[ModelAttempt], seconds: float) -> None:
        """Record that a model call was cancelled. `usage` is the estimate that its budgets were charged, if any."""
        error = ErrorRecord("model", "the call timed out or was cancelled before its response was complete")
        usage_record = codec.to_usage_record(effect, usage, self.redactor.redact(attempts))
        with suppress(StoreError):  # the cancellation must propagate
            self._journal.write_record(
                "abort", error, address=effect.location.address, usage_record=usage_record, seconds=seconds
            )

    def _record_doubt(self, doubt: InDoubtError) -> RunSuspended:
        """Record that the calls of `doubt` wait for a user's decision, and return the run's suspension."""
        requests = []
        for call in doubt.calls:
            record = self._journal.write_record(
                "action",
                doubt.reason,
                outcome="waiting",
                address=call.location.address,
                request_hash=codec.compute_request_hash(call, self.redactor),
            )
            requests.append(build_pending_request(call, record, self.redactor))
        return RunSuspended(requests)

    def _find_discarded_hash(self, effect: Effect[Any]) -> bytes | None:
        """Return the request hash of an equivalent call whose record was discarded by an edit, if there is one."""
        if not self.history.has_discarded_calls or effect.location.address in self.history.approved_addresses:
            return None
        assert isinstance(effect, CallTool)
        variants = iter_call_variants(effect, self.history.lineage)
        hashes = [value for variant in variants for value in codec.iter_previous_hashes(variant, self.redactor)]
        if request_hash := next(filter(self.history.is_discarded_call, hashes), None):
            return request_hash
        # A user may have edited the arguments at the discarded call's approval, at this call's approval, or at both.
        approval_hashes = [value[:DIGEST_LENGTH] for value in hashes]
        if approval := self.history.current_records.get(effect.location.address + APPROVAL_SUFFIX):
            approval_hashes.append(approval.request_hash)
        return next(filter(None, map(self.history.find_discarded_hash, approval_hashes)), None)

    def _restore_budgets(self, location: EffectLocation) -> None:
        """Add the usage from before the resume to each step or machine budget that encloses `location`, once."""
        for tracker in location.budget_tracker.chain[1:]:
            if usage := self._unrestored_usage.pop(tracker.address, None):
                tracker.restore_usage(usage)

    async def _run_unrecorded_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        suspensions: dict[int, RunSuspended] = {}
        blocked = self._blocked_branches
        skipped_requests = blocked.find_skippable_branches(location.address, branch_count) if blocked else {}

        async def run_tracked_branch(index: int) -> Json:
            race.started_count = index + 1
            if index in skipped_requests:
                suspensions[index] = RunSuspended(skipped_requests[index])
                return None
            try:
                return await run_branch(index)
            except RunSuspended as suspension:  # the other branches continue, so that all requests are pending at once
                suspensions[index] = suspension
            except EngineError as error:
                if race.failed_index is None:
                    race.failed_index = index
                race.cause_addresses += error.cause_addresses
                raise

        try:
            with self._open_race() as race:
                outputs = await self._live_handler.run_branches(location, run_tracked_branch, branch_count, concurrency)
        except asyncio.CancelledError:
            self._add_cancellation_point(location, race.started_count)
            if enclosing_races := self._open_races.get():
                enclosing_races[-1].cause_addresses += race.cause_addresses
            raise
        except StoreError:
            raise
        except EngineError as error:
            self._journal.write_record("fork", race, outcome="failed", address=location.address)
            error.cause_addresses += [location.address, *race.cause_addresses]
            raise
        if suspensions:
            raise RunSuspended.from_branches([suspensions[index] for index in sorted(suspensions)])
        return outputs

    async def _run_unrecorded_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        """A timeout that did not expire is recorded too, because it could otherwise expire in a slow replay."""
        address = location.address
        remaining_seconds = seconds - self._elapsed_times.get_elapsed_seconds(address)
        failure = None
        try:
            with self._open_race() as race:
                output = await self._live_handler.run_with_timeout(
                    location, remaining_seconds, timeout_error, operation
                )
        except StoreError:
            raise
        except InDoubtError as doubt:  # the expiry is not recorded, so that a resume continues inside the timeout
            raise self._record_doubt(doubt) from None
        except EngineError as error:
            failure = error
        if failure is timeout_error:
            self._journal.write_record(
                "timer", race, outcome="failed", address=address, request_hash=encode_json(seconds)
            )
            timeout_error.cause_addresses += race.cause_addresses
        else:
            self._journal.write_record("timer", None, outcome="answered", address=address)
        if failure:
            raise failure
        return output

    @contextmanager
    def _open_race(self) -> Iterator[RaceResult]:
        race = RaceResult()
        with self._open_races.set((*self._open_races.get(), race)):
            yield race

    def _add_cancellation_point(self, location: EffectLocation, started_count: int = 0) -> None:
        for race in self._open_races.get():
            race.cancellation_points[location.address] = started_count
