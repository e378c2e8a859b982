"""The Python API: loading, checking, running and resuming machines."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Coroutine
from functools import partial
from typing import Any, Unpack, get_args

from engine.execution.loader import load_machine
from engine.execution.local_runner import LocalRunner
from engine.execution.options import RunOptions, add_event_listener, get_data_directory
from engine.execution.result import Result
from engine.execution.run_details import RunDetails, read_run_details
from engine.execution.runner import Inputs
from engine.execution.stored_run import StoredRun
from engine.execution.sync import run_sync, run_sync_with_shared_loop
from engine.language.diagnostics import Diagnostic, suggest_name
from engine.language.errors import UsageError
from engine.language.values import Json
from engine.ledger.records import RunStatus
from engine.ledger.store import RunMetadata, RunStore
from engine.runtime.events import Event, RunFinished
from engine.runtime.pauses import Reply
from engine.runtime.program import LinkedProgram


class Machine[DepsT = Any]:
    """A machine that has passed `check`. It is stateless, so it can run concurrently.

    Annotate it as `Machine[T]` for a type checker to verify that the `deps` option is a `T`.
    """

    def __init__(self, linked_program: LinkedProgram, warnings: list[Diagnostic]) -> None:
        self.linked_program = linked_program
        self.warnings = warnings
        self.name = linked_program.program.machine.name
        self.description = linked_program.program.description

    def run(self, inputs: Inputs = None, **options: Unpack[RunOptions[DepsT]]) -> Result:
        """Execute the machine until it finishes or pauses.

        Raises `EngineError` if the run fails, and its subclass `UsageError` for invalid `inputs` or `options`.
        """
        return run_sync_with_shared_loop(self.arun(inputs, **options))

    async def arun(self, inputs: Inputs = None, **options: Unpack[RunOptions[DepsT]]) -> Result:
        """The asynchronous form of `run`."""
        return await LocalRunner().start(self.linked_program, inputs, options)

    def stream(self, inputs: Inputs = None, **options: Unpack[RunOptions[DepsT]]) -> AsyncGenerator[Event]:
        """Yield the run's events up to `RunFinished`, then raise if it failed. Closing the stream cancels the run."""
        return _stream_events(partial(self.arun, inputs), options)


type EditedMachine = Machine | str | os.PathLike[str] | None


def load(path: str | os.PathLike[str]) -> Machine:
    """Read and check the machine at `path` and all that it calls. Raises `InvalidMachine` with every error."""
    result = load_machine(path)
    return Machine(result.require_program(), result.diagnostics)


def check(path: str | os.PathLike[str]) -> list[Diagnostic]:
    """Return every error and warning in the machine at `path` and all that it calls."""
    return load_machine(path).diagnostics


def resume(run_id: str, /, *replies: Reply, edited: EditedMachine = None, **options: Unpack[RunOptions]) -> Result:
    """Continue a paused, failed or killed run, with `replies` to its requests.

    With `edited`, the run continues on that machine from the first request that differs. Raises as `Machine.run` does.
    """
    return run_sync_with_shared_loop(aresume(run_id, *replies, edited=edited, **options))


async def aresume(
    run_id: str, /, *replies: Reply, edited: EditedMachine = None, **options: Unpack[RunOptions]
) -> Result:
    """The asynchronous form of `resume`."""
    _require_run(run_id, options)
    return await LocalRunner().resume(run_id, replies, _load_edited_program(edited), options)


def stream_resume(
    run_id: str, /, *replies: Reply, edited: EditedMachine = None, **options: Unpack[RunOptions]
) -> AsyncGenerator[Event]:
    """Like `resume`, but yield the run's events as `Machine.stream` does."""
    return _stream_events(partial(aresume, run_id, *replies, edited=edited), options)


def fork_run(
    source_run_id: str, step: str, /, *, edited: EditedMachine = None, **options: Unpack[RunOptions]
) -> Result:
    """Execute a new run that has the results of `source_run_id` from before `step`, a step's id or address.

    Raises `UsageError` if that run is running or did not reach `step`, and otherwise as `Machine.run` does.
    """
    return run_sync_with_shared_loop(afork_run(source_run_id, step, edited=edited, **options))


async def afork_run(
    source_run_id: str, step: str, /, *, edited: EditedMachine = None, **options: Unpack[RunOptions]
) -> Result:
    """The asynchronous form of `fork_run`."""
    _require_run(source_run_id, options)
    source = StoredRun(source_run_id, options)
    return await LocalRunner().fork_stored_run(source, step, _load_edited_program(edited), options)


def send_signal(
    run_id: str, name: str, value: Json = None, /, *, id: str | None = None, **options: Unpack[RunOptions]
) -> Result | None:
    """Send the signal `name` with the payload `value` to a run. A second signal with the same `id` has no effect.

    Returns the run's result if it was paused for the signal, and None if the signal was only buffered. Raises
    `UsageError` for an invalid payload or a run that is done or cancelled, and otherwise as `Machine.run` does.
    """
    return run_sync_with_shared_loop(asend_signal(run_id, name, value, id=id, **options))


async def asend_signal(
    run_id: str, name: str, value: Json = None, /, *, id: str | None = None, **options: Unpack[RunOptions]
) -> Result | None:
    """The asynchronous form of `send_signal`."""
    _require_run(run_id, options)
    return await LocalRunner().send_signal(run_id, name, value, id, options)


def cancel_run(run_id: str, /, *, store: str | os.PathLike[str] = "") -> None:
    """Cancel a run until it is resumed with `resume`. Raises `UsageError` if it does not exist or is done."""
    _require_run(run_id, {"store": store})
    run_sync(LocalRunner().cancel(run_id, {"store": store}))


async def acancel_run(run_id: str, /, *, store: str | os.PathLike[str] = "") -> None:
    """The asynchronous form of `cancel_run`, which can stop a run on the caller's own event loop."""
    _require_run(run_id, {"store": store})
    await LocalRunner().cancel(run_id, {"store": store})


def get_run(run_id: str, /, *, store: str | os.PathLike[str] = "") -> RunDetails:
    """Return the state of a stored run, with its pending requests. Raises `UsageError` if it does not exist."""
    _require_run(run_id, {"store": store})
    return run_sync(read_run_details(StoredRun(run_id, {"store": store})))


def list_runs(
    *,
    status: RunStatus | None = None,
    machine: str | None = None,
    session: str | None = None,
    limit: int | None = None,
    offset: int = 0,
    store: str | os.PathLike[str] = "",
) -> list[RunMetadata]:
    """Return the stored runs that match every given filter, newest first. Raises `UsageError` for an invalid filter."""
    if status is not None and status not in get_args(RunStatus):
        raise UsageError(f"unknown status `{status}`: {suggest_name(status, get_args(RunStatus), 'statuses')}")
    for name, value in (("limit", limit or 0), ("offset", offset)):
        if value < 0:
            raise UsageError(f"`{name}` must be 0 or more, not {value}")
    if not (run_store := RunStore.open_existing(get_data_directory({"store": store}))):
        return []
    machines = None if machine is None else [machine]
    return run_store.list_runs(status, machines, -1 if limit is None else limit, offset, session)


def _load_edited_program(edited: EditedMachine) -> LinkedProgram | None:
    machine = load(edited) if isinstance(edited, str | os.PathLike) else edited
    return machine.linked_program if machine else None


def _require_run(run_id: str, options: RunOptions) -> None:
    """Reject a partial id, which commands accept: in an application, `order-1` must never select `order-12`."""
    store = RunStore.open_existing(get_data_directory(options))
    if store and isinstance(run_id, str) and not store.get_run(run_id):
        raise UsageError(f"there is no run `{run_id}` in {store.data_directory}; `engine.list_runs()` lists them")


async def _stream_events(
    execute_run: Callable[..., Coroutine[Any, Any, Result]], options: RunOptions
) -> AsyncGenerator[Event]:
    events: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(execute_run(**add_event_listener(options, events.put_nowait)))
    task.add_done_callback(lambda _: events.put_nowait(None))
    last_event = None
    try:
        while event := await events.get():
            last_event = event
            yield event
        result = task.result()
        if last_event is None:  # the resumed run was already done, so nothing was executed
            yield RunFinished(result.run_id, result.status, result.output, None, result.usage, 0)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
