"""The queries and commands of a server's clients."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from msgspec.structs import asdict, replace
from starlette.exceptions import HTTPException

from engine.execution.cancellation import cancel_stored_run
from engine.execution.options import RunOptions, generate_run_id
from engine.execution.result import Result
from engine.execution.runner import Inputs
from engine.execution.signals import prepare_payload
from engine.execution.stored_run import StoredRun, get_open_requests
from engine.language.errors import EngineError, UsageError
from engine.language.values import Json, format_preview
from engine.ledger.pending_requests import AcceptedReply, stage_replies
from engine.ledger.records import compute_digest, encode_json
from engine.ledger.status import request_cancellation
from engine.ledger.store import RunMetadata
from engine.ledger.waits import insert_signal, is_run_due
from engine.runtime.model import Usage
from engine.runtime.pauses import Reply, Request
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor
from engine.serve.active_run import ActiveRun
from engine.serve.catalog import ServedMachine
from engine.serve.executor import RunExecutor, SegmentExecutor
from engine.serve.http import create_conflict_error, usage_error_as
from engine.serve.recovery import RecoveryRecord
from engine.serve.schemas import RunDetail, RunSummary


class RunSupervisor(RunExecutor):
    """A `RunExecutor` whose runs clients describe, start, reply to, signal, resume and cancel.

    A client error is raised as an `HTTPException`, and a server error as a `UsageError`.
    """

    # Queries

    def summarize_run(self, metadata: RunMetadata, usage: Usage) -> RunSummary:
        """Return the run's entry in a listing."""
        return RunSummary(
            run_id=metadata.run_id,
            machine=metadata.machine,
            status=self.get_status(metadata),
            started=metadata.started,
            seconds=metadata.seconds,
            usage=usage,
            session=metadata.session,
        )

    async def describe_run(self, run: StoredRun) -> RunDetail:
        """Return the run with its inputs, its output or error, and its unanswered requests."""
        summary = self.summarize_run(run.summary, run.history.usage)
        end_record = None if summary.status == "running" else run.history.end_record
        return RunDetail(
            **asdict(summary),
            inputs=run.inputs,
            output=end_record.output if end_record else None,
            error=end_record.error if end_record else None,
            requests=await self.get_unanswered_requests(run),
        )

    async def get_unanswered_requests(self, run: StoredRun) -> list[Request]:
        """Return the run's pending requests for which no reply has been accepted."""
        requests = await get_open_requests(run)
        if not (active_run := self.active_runs.get(run.run_id)):
            return list(requests)
        if active_run.is_cancelled:
            return []
        answered_ids = {reply.request for reply in active_run.recovery_record.replies}
        return [request for request in requests if request.id not in answered_ids]

    async def get_preflight_error(self, served: ServedMachine) -> str | None:
        """Return the message of an error that would prevent every run of `served` from starting in this process."""
        try:
            self.validate_machine_file(served.program.machine.path)
        except UsageError as error:
            return error.message
        return await served.get_preflight_error()

    # Commands

    async def start_run(
        self,
        served: ServedMachine,
        inputs: Inputs,
        session: str | None,
        idempotency_key: str | None,
        prepare_session: Callable[[str], None] | None = None,
    ) -> str:
        """Start a run, and return its id once it is in the ledger.

        An `idempotency_key` determines the run id, so the store itself prevents a duplicate run in any process.
        Without one, `prepare_session` is called with the id of a valid run before it starts.
        """
        if preflight_error := await self.get_preflight_error(served):
            raise UsageError(preflight_error)
        if idempotency_key:
            run_id = f"key-{compute_digest(encode_json([served.name, idempotency_key])).hex()}"
            await self._start_run_once(run_id, served, inputs, session)
            return run_id
        run_id = generate_run_id()
        options = served.build_run_options(run_id, session)
        if prepare_session:
            self._validate_request(served, inputs, options)
            self._reject_if_at_capacity()
            prepare_session(run_id)
        try:
            await self._start_new_run(run_id, served, inputs, options)
        except UsageError, HTTPException:
            # The runner validates the inputs, which can be large, so they are validated here only to select the status.
            self._validate_request(served, inputs, options)
            raise
        return run_id

    async def submit_replies(self, run: StoredRun, replies: Sequence[Reply], deps: object = None) -> None:
        """Save all of `replies` or none. If other branches are executing, they apply when those finish or pause."""
        self._reject_if_running_elsewhere(run)
        requests = await self.get_unanswered_requests(run)
        for request_id in {reply.request for reply in replies} - {request.id for request in requests}:
            status = self.get_status(run.summary)
            raise create_conflict_error(
                f"run {run.run_id} is {status}, and request {format_preview(request_id)} is not pending"
            )
        with usage_error_as(HTTPStatus.UNPROCESSABLE_ENTITY):  # only validates: this copy of the history is discarded
            stage_replies(run.history, requests, replies, Redactor({}))
        accepted_replies = [AcceptedReply(**asdict(reply)) for reply in replies]
        if active_run := await self._find_executing_run(run.run_id):
            record = active_run.recovery_record
            self._recovery_store.save_record(replace(record, replies=[*record.replies, *accepted_replies]))
            record.replies.extend(accepted_replies)
        else:
            active_run = self._reactivate_run(run, accepted_replies, self._resume_segment, deps)
        await active_run.wait_until_started()

    async def send_signal(self, run: StoredRun, name: str, payload: Json, signal_id: str | None) -> None:
        """Store a signal unless the run has one with `signal_id`, and resume the run if it is paused for it."""
        run_id = run.run_id
        try:
            if not run.has_signal(signal_id):
                with usage_error_as(HTTPStatus.UNPROCESSABLE_ENTITY):
                    payload = prepare_payload(run, name, payload, signal_id)
                insert_signal(self.store, run_id, name, payload, signal_id)
        except UsageError as error:
            if self.find_status(run_id) in ("done", "cancelled", None):
                raise create_conflict_error(error.message) from None
            raise
        if not await self._find_executing_run(run_id) and self.free_slot_count and is_run_due(self.store, run_id):
            with suppress(EngineError):  # the signal is stored, and the run stays due for the scheduler
                await self.wake_run(run_id).wait_until_started()

    async def resume_run(self, run: StoredRun, deps: object = None, edited: LinkedProgram | None = None) -> None:
        """Resume a failed, interrupted or cancelled run, on `edited` if it is given. Raises HTTP 409 for any other."""
        status = self.get_status(run.summary)
        if status not in ("failed", "interrupted", "cancelled"):
            raise create_conflict_error(
                f"run {run.run_id} is {status}; only a failed, interrupted or cancelled run can be resumed"
            )
        resume = partial(self._resume_loaded_run, run, edited=edited)
        await self._reactivate_run(run, [], resume, deps).wait_until_started()

    async def fork_run(self, source: StoredRun, step: str, edited: LinkedProgram | None) -> str:
        """Start a run that has the results of `source` from before `step`, and return its id."""
        self.validate_machine_file(Path(source.config.file))
        self._reject_if_at_capacity()
        run_id = generate_run_id()

        async def start_segment(active_run: ActiveRun) -> Result:
            options = await self._build_resume_options(source, active_run)
            return await self._runner.fork_stored_run(source, step, edited, {**options, "run_id": run_id})

        await self._activate_run(RecoveryRecord(run_id, source.config.file), start_segment).wait_until_started()
        return run_id

    async def cancel_run(self, run: StoredRun) -> None:
        """Cancel a run, whichever process executes it. Raises HTTP 409 if it is done."""
        if active_run := self.active_runs.get(run.run_id):
            # First, so that no server continues the run, even if this one is killed now.
            request_cancellation(self.store, run.run_id)
            active_run.cancel_task()
            await active_run.wait_until_stopped()
        if self.find_status(run.run_id) == "done":
            raise create_conflict_error(f"run {run.run_id} is done, so it cannot be cancelled")
        await cancel_stored_run(self.store, run.run_id)
        self._recovery_store.delete_record(RecoveryRecord(run.run_id, run.config.file))

    async def _start_run_once(self, run_id: str, served: ServedMachine, inputs: Inputs, session: str | None) -> None:
        """Start the run `run_id` unless it exists. Raises HTTP 409 if it has other inputs or another session."""
        options = served.build_run_options(run_id, session)
        self._validate_request(served, inputs, options)  # first, so that an invalid request never occupies `run_id`
        if active_run := self.active_runs.get(run_id):
            await active_run.wait_until_started()
        elif not self.store.get_run(run_id):
            try:
                await self._start_new_run(run_id, served, inputs, options)
                return
            except UsageError:
                if not self.store.get_run(run_id):  # otherwise another server started it first
                    raise
        if not self._runner.is_same_request(self.load_run(run_id), served.machine.linked_program, inputs, options):
            raise create_conflict_error(
                f"this Idempotency-Key started run {run_id} with other inputs or another session; use a new key"
            )

    async def _start_new_run(self, run_id: str, served: ServedMachine, inputs: Inputs, options: RunOptions) -> None:
        self._reject_if_at_capacity()
        record = RecoveryRecord(run_id, str(served.program.machine.path))
        start_segment = partial(self._start_segment, served, inputs, options)
        await self._activate_run(record, start_segment, deps=options.get("deps")).wait_until_started()

    def _reactivate_run(
        self, run: StoredRun, replies: list[AcceptedReply], resume: SegmentExecutor, deps: object
    ) -> ActiveRun:
        self.validate_machine_file(Path(run.config.file))
        self._reject_if_at_capacity()
        return self._activate_run(RecoveryRecord(run.run_id, run.config.file, replies), resume, deps=deps)

    async def _find_executing_run(self, run_id: str) -> ActiveRun | None:
        """Return the active run, unless its task is done: that reads no more replies or signals."""
        while (active_run := self.active_runs.get(run_id)) and active_run.task.done():
            await active_run.wait_until_stopped()
        return active_run

    def _validate_request(self, served: ServedMachine, inputs: Inputs, options: RunOptions) -> None:
        with usage_error_as(HTTPStatus.UNPROCESSABLE_ENTITY):
            self._runner.validate_request(served.machine.linked_program, inputs, options)

    def _reject_if_running_elsewhere(self, run: StoredRun) -> None:
        if run.summary.status == "running" and run.run_id not in self.active_runs:
            raise create_conflict_error(f"run {run.run_id} is running in another process")

    def _reject_if_at_capacity(self) -> None:
        if self._is_shutting_down:
            raise UsageError("the server is shutting down")
        if len(self.active_runs) >= self._max_concurrency:
            detail = (
                f"concurrency limit reached: {len(self.active_runs)} active runs, --concurrency={self._max_concurrency}"
            )
            raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, detail, {"Retry-After": "1"})
