"""Skipping the concurrent iterations that a reply does not affect, so that a resume costs what is new."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from engine.ledger.history import RunHistory
from engine.runtime.address import FORK_SUFFIX, iter_enclosing_iterations
from engine.runtime.pauses import Request

# Only a reply can complete a request of these kinds, unless it has a deadline.
_REPLY_KINDS = ("approval", "question", "doubt")


class BlockedBranches:
    """The requests at which the branches of each `for_each` stopped when the run last paused."""

    def __init__(self, history: RunHistory) -> None:
        self._history = history
        self._requests: defaultdict[str, dict[int, list[Request]]] = defaultdict(dict)  # by loop address and index
        for request in history.paused_requests:
            for loop_address, index in iter_enclosing_iterations(request.address):
                self._requests[loop_address].setdefault(index, []).append(request)

    def find_skippable_branches(self, fork_address: str, branch_count: int) -> Mapping[int, Sequence[Request]]:
        """Return the pending requests of each branch that need not be replayed, by index.

        While one branch stays blocked the fork has no output, so the finished branches are skipped too.
        """
        requests_by_index = self._requests.get(fork_address.removesuffix(FORK_SUFFIX), {})
        changed_indexes = {
            index
            for index, requests in requests_by_index.items()
            for request in requests
            if not self._is_still_pending(request)
        }
        if len(changed_indexes) == len(requests_by_index):
            return {}
        return {
            index: requests_by_index.get(index, ()) for index in range(branch_count) if index not in changed_indexes
        }

    def _is_still_pending(self, request: Request) -> bool:
        record = self._history.current_records.get(request.address)
        return record is not None and not record.is_final and request.kind in _REPLY_KINDS and not request.deadline
