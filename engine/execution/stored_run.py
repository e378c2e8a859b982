"""A recorded run: reading it, replaying it, and planning its resumption."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine.execution.options import RunOptions, build_run_config, get_data_directory
from engine.execution.plan import RunPlan, read_environment
from engine.execution.resume import ReplayResult, find_pending_requests, prepare_resume
from engine.execution.snapshot import create_snapshot, load_snapshot
from engine.language.errors import InvalidMachine, UsageError
from engine.language.sources import read_text
from engine.language.values import Json
from engine.ledger.history import RunHistory
from engine.ledger.history_cache import take_history
from engine.ledger.records import RunConfig
from engine.ledger.replay import ReplayHandler
from engine.ledger.sessions import StoredSession
from engine.ledger.store import RunMetadata, RunStore
from engine.ledger.waits import has_signal
from engine.runtime.conversations import SessionStore
from engine.runtime.effects import EffectHandler
from engine.runtime.events import EventListener
from engine.runtime.observer import RunObserver
from engine.runtime.pauses import Reply, Request
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor, TokenizedValue
from engine.tools.deps import iter_context_tools, require_deps


class RecordedRun(ABC):
    """A run's summary, history and latest configuration, as of the time of construction."""

    def __init__(self, summary: RunMetadata, history: RunHistory, loaded_program: LinkedProgram | None = None) -> None:
        """If `loaded_program` equals the run's snapshot, it is used in place of linking the snapshot again."""
        self.summary = summary
        self.run_id = summary.run_id
        self.history = history
        self.config = history.configs[-1]
        self._loaded_program = loaded_program
        self._replay_redactor = Redactor({})

    @abstractmethod
    def read_snapshot(self, snapshot_hash: str) -> bytes:
        """Return a snapshot's content. Raises `LedgerIntegrityError` if it is missing or does not match its hash."""

    @abstractmethod
    def verify_snapshots(self) -> None:
        """Raise `LedgerIntegrityError` if one of the run's snapshots does not match its hash."""

    @abstractmethod
    def has_signal(self, signal_id: str | None) -> bool:
        """Return whether the run has been sent a signal with `signal_id`, even one that it has consumed."""

    @abstractmethod
    def open_session(self, session: str) -> SessionStore:
        """Return the session that the run reads its conversations from."""

    @property
    def inputs(self) -> Json:
        """The run's inputs, with secrets redacted."""
        return self.history.tokenized_inputs.value["inputs"]

    @property
    def is_cancelled(self) -> bool:
        """Whether the run is cancelled. The history is read after the summary, so it may be the more recent."""
        end_record = self.history.end_record
        return "cancelled" in (self.summary.status, end_record and end_record.status)

    @cached_property
    def snapshot_program(self) -> LinkedProgram:
        """The program as the run recorded it, without tool code, for inspection and replay."""
        return self._load_program(live=False)

    def redact_value(self, value: Json) -> Json:
        """Return `value`, which was observed during a replay, with that replay's secrets redacted."""
        return self._replay_redactor.redact(value)

    def redact_secrets(self, value: Json) -> Json:
        """Return `value`, which is about to be stored with the run, with the run's secrets redacted."""
        return self._restore_plan(self.snapshot_program, self.config, live=False).redactor.redact(value)

    def require_deps(self, options: RunOptions) -> None:
        """Raise `UsageError` if the run's tools require `deps` and `options` has none."""
        if options.get("deps") is None and any(iter_context_tools(self.snapshot_program.program)):
            require_deps(self._load_program(live=True).program, None)

    def has_been_edited(self) -> bool:
        """Return whether any of the machine's files differs from the snapshot."""
        try:
            return any(read_text(path) != text for path, text in self.snapshot_program.source_texts.items())
        except UsageError:
            return True

    async def replay(
        self,
        edited: LinkedProgram | None = None,
        listener: EventListener | None = None,
        wrap_handler: Callable[[ReplayHandler], EffectHandler] | None = None,
        observer: RunObserver | None = None,
        run_id: str | None = None,
    ) -> ReplayResult:
        """Replay the run, calling and writing nothing. The three callbacks see values that are not redacted.

        `run_id` overrides the value of `run.id`.
        """
        return await self._replay_with_config(self.config, edited, listener, wrap_handler, observer, run_id)

    async def get_pending_requests(self) -> Sequence[Request]:
        """Return the requests that a stopped run needs replies to."""
        return await find_pending_requests(self.history, self._replay_with_config)

    async def plan_resume(
        self, replies: Sequence[Reply], edited: LinkedProgram | None, options: RunOptions, new_run_id: str | None = None
    ) -> RunPlan:
        """Return the plan of the next segment, and stage its first records in `history`.

        With `new_run_id`, the plan is for a copy of the run, whose requests can differ because they use `run.id`.
        """
        linked_program = edited or self._load_program(live=True)
        config = build_run_config(linked_program.program, options, self.config)
        plan = replace(self._restore_plan(linked_program, config, live=True), run_id=new_run_id or self.run_id)
        replay = partial(self._replay_with_config, run_id=plan.run_id)
        await prepare_resume(self.history, plan, replies, edited is not None, replay)
        return plan

    async def _replay_with_config(
        self,
        config: RunConfig,
        edited: LinkedProgram | None,
        listener: EventListener | None = None,
        wrap_handler: Callable[[ReplayHandler], EffectHandler] | None = None,
        observer: RunObserver | None = None,
        run_id: str | None = None,
    ) -> ReplayResult:
        plan = self._restore_plan(edited or self.snapshot_program, config, live=False)
        plan = replace(plan, run_id=run_id or self.run_id)
        self._replay_redactor = Redactor({**self._replay_redactor.secrets, **plan.redactor.secrets})
        session = self.open_session(config.session) if config.session else None
        handler = ReplayHandler(self.history, plan.redactor, session, edited is not None)
        return await ReplayResult.from_replay(
            plan, handler, wrap_handler(handler) if wrap_handler else None, listener, observer
        )

    def _load_program(self, live: bool) -> LinkedProgram:
        if loaded_program := self._loaded_program:
            redactor = _create_redactor(loaded_program.secret_names, live, loaded_program.api_key_variables)
            if create_snapshot(loaded_program, redactor).content_hash == self.config.snapshot_hash:
                return loaded_program
        tokenized = msgspec.json.decode(self.read_snapshot(self.config.snapshot_hash), type=TokenizedValue)
        snapshot = _create_redactor(tokenized.secret_names, live).detokenize(tokenized)
        try:
            return load_snapshot(self.config.file, snapshot, with_code=live)
        except InvalidMachine:
            path = Path(self.config.file)
            if path.parent.exists():
                raise
            hint = f"if it has moved, resume with --edited {path.name} --workspace DIRECTORY"
            raise UsageError(f"the run's Python tools were in {path.parent}, which no longer exists; {hint}") from None

    def _restore_plan(self, linked_program: LinkedProgram, config: RunConfig, live: bool) -> RunPlan:
        tokenized_inputs = self.history.tokenized_inputs
        secret_names = [*linked_program.secret_names, *tokenized_inputs.secret_names]
        redactor = _create_redactor(secret_names, live, linked_program.api_key_variables)
        plan = RunPlan.restore(self.run_id, linked_program, config, tokenized_inputs, redactor)
        # An edited machine may read variables that the run did not record.
        return replace(plan, environment={**read_environment(linked_program), **plan.environment})


class StoredRun(RecordedRun):
    """A run in the local store."""

    def __init__(
        self, name: str, options: RunOptions | None = None, loaded_program: LinkedProgram | None = None
    ) -> None:
        """Open the run whose id is, starts with or ends with `name`.

        Raises `UsageError` if there is no such run, or its ledger is corrupt.
        """
        if not isinstance(name, str):
            raise TypeError(f"expected the run's id, such as `result.run_id`, not a {type(name).__name__}")
        directory = get_data_directory(options or {})
        if not (store := RunStore.open_existing(directory)):
            raise UsageError(
                f"there is no run `{name}`: {directory} holds no runs; check ENGINE_HOME and the current directory"
            )
        self.store = store
        summary = store.find_run(name)
        super().__init__(summary, take_history(store, summary.run_id), loaded_program)

    def read_snapshot(self, snapshot_hash: str) -> bytes:
        return self.store.read_snapshot(snapshot_hash)

    def verify_snapshots(self) -> None:
        for config in self.history.configs:
            self.read_snapshot(config.snapshot_hash)

    def has_signal(self, signal_id: str | None) -> bool:
        return has_signal(self.store, self.run_id, signal_id)

    def open_session(self, session: str) -> SessionStore:
        return StoredSession(self.store, session, self.run_id)


def _create_redactor(secret_names: Sequence[str], live: bool, api_key_variables: Collection[str] = ()) -> Redactor:
    """A replay needs no real secret, because requests are compared in redacted form."""
    placeholders = {} if live else {name: f"stand-in-for-{name}" for name in secret_names if not os.environ.get(name)}
    return Redactor.from_environment(secret_names, {**os.environ, **placeholders}, api_key_variables)


async def get_open_requests(run: StoredRun) -> Sequence[Request]:
    """Return the requests that can be answered now. In an active run, one branch can wait while others execute."""
    if run.summary.status != "running":
        return await run.get_pending_requests() if run.summary.status == "paused" else ()
    addresses = run.history.get_blocked_addresses()
    if not addresses:
        return ()
    return [request for request in await run.get_pending_requests() if request.address in addresses]
