"""The state of a run, computed from its records."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from engine.language.version import VERSION
from engine.ledger.records import (
    Invalidation,
    LedgerRecord,
    RecordKind,
    RunConfig,
    RunEndRecord,
    create_record,
    get_call_fingerprint,
)
from engine.runtime.address import APPROVAL_SUFFIX, RETURNS_VALIDATION_SUFFIX
from engine.runtime.model import Usage
from engine.runtime.pauses import Request
from engine.runtime.redaction.redactor import TokenizedValue

_ONE_MODEL_CALL = Usage(model_calls=1)


class RunHistory:
    """A run's `records`, and the state that results from applying them in order.

    Records after the first `persisted_count` are staged: a `Journal` writes them when it claims the run. `clock`
    gives their timestamps.
    """

    def __init__(self, records: Iterable[LedgerRecord] = (), clock: Callable[[], float] | None = None) -> None:
        self.clock = clock or time.time
        self.records: list[LedgerRecord] = []
        self.current_records: dict[str, LedgerRecord] = {}  # by address
        self.aborted_calls: dict[str, list[LedgerRecord]] = {}  # the `abort` records, by address
        self.reused_addresses: set[str] = set()  # of the calls that have a `reuse` record and no other
        self.tokenized_inputs = TokenizedValue(None)  # the inputs, and the variables that `env:` inputs read
        self.configs: list[RunConfig] = []  # one for the start and one for each resume
        self.end_record: RunEndRecord | None = None
        self.paused_requests: Sequence[Request] = ()  # those of the latest end record, even after a resume
        self.usage = Usage()
        self.seconds = 0.0  # execution time, which excludes pauses and waiting for a user
        self._seconds_by_seq: list[float] = []
        # By fingerprint: the non-idempotent calls that were executed before an edit discarded their records.
        self._discarded_calls: defaultdict[bytes, list[LedgerRecord]] = defaultdict(list)
        # An approval's request hash covers the arguments before a user edited them; the hash of its call does not.
        self.call_approvals: dict[int, LedgerRecord] = {}  # by the seq of a non-idempotent call's record
        self._discarded_hashes: defaultdict[bytes, list[bytes]] = defaultdict(list)  # by the approval's request hash
        self.foreign_request_hashes: set[bytes] = set()  # of the requests that another release recorded
        self.approved_addresses: set[str] = set()  # of the in-doubt calls that a user chose to execute
        for record in records:
            self.apply_record(record)
        self.persisted_count = len(self.records)

    @property
    def has_discarded_calls(self) -> bool:
        return bool(self._discarded_calls)

    @property
    def lineage(self) -> tuple[str, ...]:
        """The ids of the runs that this one was copied from, oldest first, and its own. It is empty for an original."""
        return next((config.lineage for config in reversed(self.configs) if config.lineage), ())

    @property
    def has_scoped_memories(self) -> bool:
        """Whether the run has its own default scope for memories. One that release 0.2.0 started uses `shared`."""
        return not self.configs or self.configs[0].engine_version is not None

    def apply_record(self, record: LedgerRecord) -> None:
        """Append `record`, and update the state."""
        if self.configs and not self.end_record and record.kind not in ("setup", "void"):
            # Negative if the clock was set back, or if concurrent waits overlap.
            self.seconds += max(0, record.timestamp - self.records[-1].timestamp - get_user_wait_seconds(record))
        self.records.append(record)
        self._seconds_by_seq.append(self.seconds)
        match record.kind:
            case "start":
                self.tokenized_inputs = record.decode_inputs()
            case "setup":
                self.configs.append(record.decode_config())
                self.end_record = None
                if len(self.configs) > 1 and self.configs[-1].snapshot_hash != self.configs[-2].snapshot_hash:
                    self.reused_addresses.clear()  # an edited machine may execute those calls
            case "reuse":
                self.reused_addresses.add(record.address)
            case "end":
                self.end_record = record.decode_end().apply_delta(self.paused_requests)
                self.paused_requests = self.end_record.requests
            case "void":
                self._apply_invalidation(record.decode_invalidation())
            case "abort":
                self.aborted_calls.setdefault(record.address, []).append(record)
                self._add_usage(record)
            case _:
                self._apply_effect_record(record)

    def stage_record(self, kind: RecordKind, data: object, **fields: Any) -> None:
        """Create and apply a record without writing it. `fields` are keyword arguments of `create_record`."""
        previous = self.records[-1] if self.records else None
        self.apply_record(create_record(previous, kind, data, clock=self.clock, **fields))

    def stage_invalidation(self, invalidation: Invalidation) -> None:
        """Stage `invalidation`, unless it has no addresses."""
        if invalidation.addresses:
            self.stage_record("void", invalidation)

    def invalidate_failure(self) -> None:
        """Invalidate the results that caused the run to fail, so that a resume requests them again."""
        if not (end_record := self.end_record):
            return
        causes = [address for address in dict.fromkeys(end_record.cause_addresses) if self._can_retry(address)]
        validations = [address + RETURNS_VALIDATION_SUFFIX for address in causes]  # of the responses being replaced
        causes += [address for address in validations if address in self.current_records]
        self.stage_invalidation(Invalidation("retried", causes))
        suspects = [
            address for address in end_record.suspect_addresses if self.current_records[address].outcome == "answered"
        ]
        self.stage_invalidation(Invalidation("retracted", suspects))

    def get_supplied_result_addresses(self) -> tuple[str, ...]:
        """Return the addresses of the in-doubt calls whose results the staged replies supply."""
        return tuple(
            record.address
            for record in self.records[self.persisted_count :]
            if _is_successful_action(record) and self.current_records.get(record.address) is record
        )

    def get_blocked_addresses(self) -> set[str]:
        """Return the addresses at which a running run waits for a reply.

        A call that started after the last resume is in progress, not in doubt.
        """
        resume_seq = next(record.seq for record in reversed(self.records) if record.kind == "setup")
        return {
            address
            for address, record in self.current_records.items()
            if not record.is_final and (record.outcome == "waiting" or record.seq < resume_seq)
        }

    def get_time_span(self, record: LedgerRecord) -> tuple[float, float]:
        """Return when the effect of `record` started and ended, in seconds of execution time."""
        end = self._seconds_by_seq[record.seq]
        return max(0, end - record.seconds + get_user_wait_seconds(record)), end

    def list_call_usages(self) -> list[Usage]:
        """Return the usage of each model call, including those whose records were invalidated."""
        return [usage_record.usage for record in self.records if (usage_record := record.usage_record)]

    def sum_usage_by_budget(self) -> dict[str, Usage]:
        """Return the usage of the current records, by the address of each budget that it counts against."""
        totals: defaultdict[str, Usage] = defaultdict(Usage)
        for record in (*self.current_records.values(), *self._list_final_aborts()):
            if usage_record := record.usage_record:
                for address in usage_record.budget_addresses:
                    totals[address] += usage_record.usage + _ONE_MODEL_CALL
        return totals

    def list_discarded_calls(self) -> list[LedgerRecord]:
        """Return the records of the non-idempotent calls that an edit discarded and that were not requested again."""
        return [record for records in self._discarded_calls.values() for record in records]

    def is_discarded_call(self, request_hash: bytes) -> bool:
        """Return whether an edit discarded the record of a call with the fingerprint in `request_hash`."""
        return bool(self._discarded_calls.get(get_call_fingerprint(request_hash)))

    def find_discarded_hash(self, approval_hash: bytes) -> bytes | None:
        """Return the request hash of a discarded call whose approval had the request hash `approval_hash`."""
        return next(filter(self.is_discarded_call, self._discarded_hashes.get(approval_hash, ())), None)

    def pop_discarded_call(self, request_hash: bytes) -> LedgerRecord:
        """Remove and return the oldest discarded record with the fingerprint in `request_hash`."""
        return self._discarded_calls[get_call_fingerprint(request_hash)].pop(0)

    def _list_final_aborts(self) -> list[LedgerRecord]:
        """Return the `abort` records of the calls that a recorded race cancelled, which a resume does not repeat."""
        if not self.aborted_calls:
            return []
        races = [
            record.decode_race()
            for record in self.current_records.values()
            if record.kind in ("fork", "timer") and record.outcome == "failed"
        ]
        addresses = {address for race in races for address in race.cancellation_points}
        return [records[-1] for address, records in self.aborted_calls.items() if address in addresses]

    def _can_retry(self, address: str) -> bool:
        """A non-idempotent call that succeeded is never repeated, even if its output failed an `ensure`."""
        record = self.current_records.get(address)
        return record is not None and record.is_final and not _is_successful_action(record)

    def _add_usage(self, record: LedgerRecord) -> None:
        if usage_record := record.usage_record:
            self.usage += usage_record.usage + _ONE_MODEL_CALL

    def _apply_effect_record(self, record: LedgerRecord) -> None:
        self.current_records[record.address] = record
        self.reused_addresses.discard(record.address)
        if self.configs and self.configs[-1].engine_version != VERSION:
            self.foreign_request_hashes.add(record.request_hash)
        self._add_usage(record)
        if record.kind == "action" and (approval := self.current_records.get(record.address + APPROVAL_SUFFIX)):
            self.call_approvals[record.seq] = approval
        if (
            record.kind == "action"
            and record.outcome == "waiting"
            and not record.doubt_reason
            and self.is_discarded_call(record.request_hash)
        ):
            self.pop_discarded_call(record.request_hash)

    def _apply_invalidation(self, invalidation: Invalidation) -> None:
        reason = invalidation.reason
        for address in invalidation.addresses:
            record = self.current_records.pop(address)
            if record.kind != "action":
                continue
            if reason == "retracted" or (reason == "retried" and _may_have_taken_effect(record)):
                self.current_records[address] = replace(record, outcome="started")  # in doubt again
            elif reason == "approved":
                self.approved_addresses.add(address)
            elif reason == "edited":
                self.approved_addresses.discard(address)
                self._discarded_calls[get_call_fingerprint(record.request_hash)].append(record)
                if approval := self.call_approvals.get(record.seq):
                    self._discarded_hashes[approval.request_hash].append(record.request_hash)


def get_user_wait_seconds(record: LedgerRecord) -> float:
    """Return the part of the duration of `record` that is not execution time."""
    return record.seconds if record.kind in ("question", "approval", "deadline") else 0


def _is_successful_action(record: LedgerRecord) -> bool:
    return record.kind == "action" and record.outcome == "answered"


def _may_have_taken_effect(failed_record: LedgerRecord) -> bool:
    return failed_record.outcome == "denied" or failed_record.decode_error().invalid_result
