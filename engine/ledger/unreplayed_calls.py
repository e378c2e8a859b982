"""Finding the calls of an earlier attempt that a resumed run did not replay.

After a resume, a failure or a timeout can end an attempt before a concurrent branch has replayed its records. The
interpreter then has no knowledge of that branch's calls, and only the ledger shows that they were made.
"""

from collections import defaultdict
from collections.abc import Container
from functools import cached_property

from engine.ledger.history import RunHistory
from engine.ledger.records import LedgerRecord
from engine.runtime.address import get_call_site_key, get_first_attempt_address


class UnreplayedCalls:
    """The non-idempotent calls in `history` that may have taken effect and are not in `used_addresses`."""

    def __init__(self, history: RunHistory, used_addresses: Container[str]) -> None:
        self._history = history
        self._used_addresses = used_addresses

    def find_earlier_call(self, address: str, request_hash: bytes) -> tuple[LedgerRecord, bool] | None:
        """Return a record that a new call at `address` could repeat, and whether its result can be reused."""
        first_attempt_address = get_first_attempt_address(address)
        if address == first_attempt_address or address in self._history.approved_addresses:
            return None
        records = self._records_by_site.get(get_call_site_key(address), ())
        records = [record for record in records if record.address not in self._used_addresses]
        for record in records:
            is_same_call = get_first_attempt_address(record.address) == first_attempt_address
            if is_same_call and record.request_hash == request_hash and record.outcome == "answered":
                return record, True
        return (records[-1], False) if records else None

    @cached_property
    def _records_by_site(self) -> dict[str, list[LedgerRecord]]:
        records_by_site = defaultdict(list)
        for address, record in self._history.current_records.items():
            if record.kind == "action" and (record.outcome != "failed" or record.decode_error().invalid_result):
                records_by_site[get_call_site_key(address)].append(record)
        return records_by_site
