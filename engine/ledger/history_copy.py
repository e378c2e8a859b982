"""Copying the results of a run into the ledger of a new run, which leaves the original unchanged."""

from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from engine.ledger.history import RunHistory, get_user_wait_seconds
from engine.ledger.records import Invalidation, LedgerRecord, encode_json
from engine.runtime.effects import CallTool


class CopiedHistory(RunHistory):
    """The staged history of a new run that is a copy of the run `source_run_id`."""

    def __init__(self, source_run_id: str, clock: Callable[[], float]) -> None:
        super().__init__(clock=clock)
        self.source_run_id = source_run_id
        # By the seq of a signal's record in the source: the seq of its copy, or None if the signal is buffered again.
        self.signal_seqs: dict[int, int | None] = {}


def list_discarded_signal_seqs(history: RunHistory) -> list[int]:
    """Return the seqs of the signal records that an edit staged in `history` discards."""
    staged_records = history.records[history.persisted_count :]
    invalidations = (record.decode_invalidation() for record in staged_records if record.kind == "void")
    addresses = {address for item in invalidations if item.reason == "edited" for address in item.addresses}
    if not addresses:
        return []
    latest_records = {record.address: record for record in history.records if record.address in addresses}
    return [record.seq for record in latest_records.values() if record.kind == "signal"]


def copy_history(source: RunHistory, source_run_id: str, run_id: str) -> RunHistory:
    """Return the history of the new run `run_id`, with the inputs, options and current results of `source` staged.

    To copy only a prefix, first stage an `edited` invalidation of the rest in `source`. The copy remembers the
    non-idempotent calls that were invalidated, so it pauses before it repeats one, and receives the invalidated signals
    again.
    """
    start_time = source.clock() - source.seconds
    timestamp = start_time
    history = CopiedHistory(source_run_id, lambda: timestamp)

    def copy_discarded_call(record: LedgerRecord) -> None:
        addresses = [record.address]
        approval = source.call_approvals.get(record.seq)
        if approval and approval.address not in history.current_records:
            copy_record(approval)
            addresses.append(approval.address)
        copy_record(replace(record, outcome="started") if record.outcome == "waiting" else record)
        history.stage_invalidation(Invalidation("edited", addresses))

    def copy_record(record: LedgerRecord) -> None:
        is_repeat = record.kind == "action" and record.outcome == "waiting" and not record.doubt_reason
        if is_repeat and history.is_discarded_call(record.request_hash):
            copy_discarded_call(record)  # applying `record` removes one discarded call, as it already has in `source`
        history.stage_record(
            record.kind,
            record.raw_data,
            outcome=record.outcome,
            address=record.address,
            request_hash=record.request_hash,
            usage_record=record.usage_record,
            seconds=record.seconds - get_user_wait_seconds(record),
        )

    copy_record(source.records[0])
    for record in source.list_discarded_calls():
        copy_discarded_call(record)
    history.signal_seqs = dict.fromkeys(list_discarded_signal_seqs(source))
    for record in source.records:
        current_record = source.current_records.get(record.address)
        timestamp = start_time + source.get_time_span(record)[1]  # preserves the execution time, without the pauses
        if record.kind == "setup":
            copy_record(record)
        elif current_record and current_record.seq == record.seq:
            copy_record(current_record)
            if record.kind == "signal":
                history.signal_seqs[record.seq] = history.records[-1].seq
    history.clock = source.clock
    history.stage_record("setup", replace(source.configs[-1], lineage=(*(source.lineage or [source_run_id]), run_id)))
    return history


def iter_call_variants(call: CallTool, lineage: Sequence[str]) -> Iterator[CallTool]:
    """Yield `call`, and then `call` as each earlier run in `lineage` made it if its arguments contain `run.id`."""
    yield call
    for earlier_run_id in lineage[:-1]:
        encoded = encode_json(call.invocation.arguments).replace(lineage[-1].encode(), earlier_run_id.encode())
        yield replace(call, invocation=replace(call.invocation, arguments=msgspec.json.decode(encoded)))
