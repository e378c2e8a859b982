"""The execution time that a step used before a resume, derived from the records of its effects."""

from bisect import bisect, bisect_left
from collections.abc import Iterator
from functools import cached_property

from engine.ledger.history import RunHistory
from engine.ledger.records import LedgerRecord
from engine.runtime.address import RUN_TIME_BUDGET_ADDRESS, TIME_BUDGET_SUFFIX, TIMEOUT_SUFFIX, is_within


class ElapsedTimeIndex:
    """Finds how much of a timeout or a time budget the earlier segments in `history` have used."""

    def __init__(self, history: RunHistory) -> None:
        self._history = history

    def get_elapsed_seconds(self, timer_address: str) -> float:
        """Return the sum, over the segments, of the time from the start of the first effect to the end of the last.

        A `timeout` starts again when its step is resumed after a failure or a call in doubt. A time budget never does.
        """
        if timer_address == RUN_TIME_BUDGET_ADDRESS:
            return self._history.seconds
        step_address = timer_address.removesuffix(TIME_BUDGET_SUFFIX).removesuffix(TIMEOUT_SUFFIX)
        first_seq = self._find_restart_seq(step_address) if timer_address.endswith(TIMEOUT_SUFFIX) else 0
        spans: dict[int, tuple[float, float]] = {}  # by segment
        for record in self._iter_records(step_address):
            if record.seq > first_seq and record.kind not in ("question", "approval", "deadline"):
                segment_index = bisect(self._setup_seqs, record.seq)
                start, end = self._history.get_time_span(record)
                earliest_start, latest_end = spans.get(segment_index, (start, end))
                spans[segment_index] = (min(start, earliest_start), max(end, latest_end))
        return sum(end - start for start, end in spans.values())

    def _find_restart_seq(self, step_address: str) -> int:
        doubt_seqs = [record.seq for record in self._doubt_records if is_within(record.address, step_address)]
        return max([self._timer_seqs.get(step_address + TIMEOUT_SUFFIX, 0), *doubt_seqs])

    def _iter_records(self, step_address: str) -> Iterator[LedgerRecord]:
        """Yield the current records inside the step, or inside the called machine if `step_address` is a prefix."""
        addresses = self._sorted_addresses
        for index in range(bisect_left(addresses, step_address), len(addresses)):
            address = addresses[index]
            if not address.startswith(step_address):
                return
            if step_address.endswith("/") or is_within(address, step_address):
                yield self._history.current_records[address]

    @cached_property
    def _sorted_addresses(self) -> list[str]:
        return sorted(self._history.current_records)

    @cached_property
    def _setup_seqs(self) -> list[int]:
        return [record.seq for record in self._history.records if record.kind == "setup"]

    @cached_property
    def _doubt_records(self) -> list[LedgerRecord]:
        return [record for record in self._history.records if record.kind == "action" and record.outcome == "waiting"]

    @cached_property
    def _timer_seqs(self) -> dict[str, int]:
        """The latest record of each timer, including those that were invalidated."""
        return {record.address: record.seq for record in self._history.records if record.kind == "timer"}
