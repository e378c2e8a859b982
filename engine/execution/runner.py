"""The interface through which the API, the commands, batches and servers execute runs."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

lazy from pydantic import BaseModel

from engine.execution.options import RunOptions
from engine.execution.result import Result
from engine.language.errors import UsageError
from engine.language.values import Json
from engine.ledger.records import RunStatus
from engine.runtime.pauses import Reply
from engine.runtime.program import LinkedProgram


class _DataclassInstance(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


type Inputs = Mapping[str, Json] | BaseModel | _DataclassInstance | None


class RunnerUnavailableError(UsageError):
    """The runner cannot execute any run, for example because no worker is reachable. A batch stops on it."""


class Runner(Protocol):
    """Executes runs, in this process or on a cluster.

    `start`, `resume` and `start_or_resume` return when the run finishes or pauses. They raise `EngineError` if it
    fails, and its subclass `UsageError` if nothing was executed.
    """

    async def start(self, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions) -> Result:
        """Execute a new run."""
        ...

    async def resume(
        self, run_id: str, replies: Sequence[Reply], edited: LinkedProgram | None, options: RunOptions
    ) -> Result:
        """Continue a paused, failed or interrupted run; with `edited`, on that program in place of the snapshot."""
        ...

    async def start_or_resume(
        self, run_id: str, linked_program: LinkedProgram, inputs: Inputs, options: RunOptions
    ) -> Result:
        """Resume the run `run_id` if it exists, and otherwise start it. A cancelled run raises `EngineError`."""
        ...

    async def send_signal(
        self, run_id: str, name: str, payload: Json, signal_id: str | None, options: RunOptions
    ) -> Result | None:
        """Buffer a signal, unless the run has one with `signal_id`, and continue the run if it is paused for it.

        Returns None if this call did not continue the run. Raises `UsageError` for an invalid `payload`, or if the run
        is done or cancelled.
        """
        ...

    async def cancel(self, run_id: str, options: RunOptions) -> None:
        """Stop the run, and give it the status `cancelled`, which only `resume` lifts. Raises `UsageError` if done."""
        ...

    async def get_status(self, run_id: str, options: RunOptions) -> RunStatus | None:
        """Return the status of the run `run_id`, or None if it does not exist."""
        ...

    async def preflight(self, linked_program: LinkedProgram, options: RunOptions) -> None:
        """Raise `UsageError` for a condition that would fail every run, such as a missing API key."""
        ...
