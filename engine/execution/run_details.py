"""A stored run's state, as `engine.get_run` returns it."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from engine.execution.stored_run import StoredRun, get_open_requests
from engine.language.values import Json
from engine.ledger.status import get_current_usage
from engine.ledger.store import RunMetadata
from engine.runtime.pauses import Request


class RunDetails(RunMetadata, frozen=True):
    """A run's metadata with its inputs, its output or error, and its pending requests. Secrets are redacted."""

    inputs: Json
    output: Json  # None unless the run is done
    error: Json  # None unless the run has failed
    requests: Sequence[Request]


async def read_run_details(run: StoredRun) -> RunDetails:
    """Return the current state of `run`, without importing its tools."""
    metadata = replace(run.summary, usage=get_current_usage(run.store, run.summary))
    end_record = run.history.end_record
    return RunDetails(
        **asdict(metadata),
        inputs=run.inputs,
        output=end_record.output if end_record else None,
        error=end_record.error if end_record else None,
        requests=[replace(request, run_id=run.run_id) for request in await get_open_requests(run)],
    )
