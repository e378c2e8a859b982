"""What makes two commands the same batch. A batch has no stored record: its identity is in the ids of its runs.

A run id is `NAME-SOURCE.MACHINE.SETTINGS-ROW`. The last part is unique, and the prefixes let usage be summed.
"""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from pathlib import Path

from engine.execution.options import (
    RunOptions,
    build_run_config,
    create_model_resolver,
    get_data_directory,
    resolve_run_id,
)
from engine.execution.plan import read_environment
from engine.language.errors import EngineError, UsageError
from engine.language.nodes import ModelSpec
from engine.language.values import Json
from engine.ledger.leases import acquire_file_lock
from engine.ledger.records import compute_digest, encode_json
from engine.ledger.store import RunStore
from engine.runtime.model import Usage
from engine.runtime.program import LinkedProgram, Program

_MAX_NAME_LENGTH = 40


class BatchIdentity:
    """Derives a batch's run ids from its machine, data file and settings."""

    def __init__(self, linked_program: LinkedProgram, data_path: Path, options: RunOptions, local: bool = True) -> None:
        """The `run_id` option names the batch in place of `data_path`.

        A `local` batch's paths are relative to its store, so it stays the same batch when their directory moves.
        """
        config = build_run_config(linked_program.program, options)
        self.environment = read_environment(linked_program)
        self._data_directory = get_data_directory(options)
        explicit_name = resolve_run_id(options) if options.get("run_id") else None

        def make_relative(path: str | Path) -> str:
            return ascii(os.path.relpath(path, self._data_directory if local else self._data_directory.anchor))

        source_hash = _compute_hash([make_relative(config.file), explicit_name or make_relative(data_path)])
        texts = sorted((make_relative(path), text) for path, text in linked_program.source_texts.items())
        machine_hash = _compute_hash(texts)
        models = _resolve_models(linked_program.program, options)
        settings_hash = _compute_hash([models, make_relative(config.workspace), config.session, self.environment])
        name = explicit_name or re.sub(r"[\W_]+", "_", data_path.stem).strip("_") or "batch"
        self._source_prefix = f"{name[:_MAX_NAME_LENGTH]}-{source_hash[:6]}."
        self._machine_prefix = f"{self._source_prefix}{machine_hash[:6]}."
        self._run_id_prefix = f"{self._machine_prefix}{settings_hash[:6]}-"
        self._batch_hash = _compute_hash([source_hash, machine_hash, settings_hash])

    def hash_inputs(self, inputs: Mapping[str, Json]) -> str:
        """Return a hash of a row's inputs that ignores their order."""
        return _compute_hash(sorted(inputs.items()))

    def build_run_id(self, inputs_hash: str, occurrence: int) -> str:
        """Return a row's run id. It ignores the row's position, so rows can be added, removed and reordered."""
        return self._run_id_prefix + _compute_hash([self._batch_hash, inputs_hash, occurrence])[:16]

    def get_usage(self) -> Usage:
        """Return the usage of the batch's runs so far, including rows that are no longer in the file."""
        return self._store.sum_usage(self._run_id_prefix) or Usage()

    def get_run_usage(self, run_id: str) -> Usage:
        """Return the usage of one row's run so far."""
        return self._store.sum_usage(run_id) or Usage()

    def describe_change(self) -> str | None:
        """Return why an earlier command's runs on this data cannot be reused, or None if there is no such change."""
        store = self._store
        if store.sum_usage(self._run_id_prefix) is not None or store.sum_usage(self._source_prefix) is None:
            return None
        if store.sum_usage(self._machine_prefix) is None:
            return "the machine has been edited"
        return "the model, workspace, session or an `env` input has changed"

    def acquire_lock(self) -> AbstractContextManager[object]:
        """Lock the batch, as two processes would each spend the whole budget. Raises `UsageError` if it is locked."""
        with self._store.guard_access():
            try:
                return closing(acquire_file_lock(self._data_directory / "batches" / self._batch_hash))
            except BlockingIOError:
                raise UsageError("this batch is already running in another process; wait for it, or stop it") from None

    @property
    def _store(self) -> RunStore:
        return RunStore.open_cached(self._data_directory)


def _resolve_models(program: Program, options: RunOptions) -> list[ModelSpec]:
    """Return every model that `program` could call, however it was selected."""
    resolver = create_model_resolver(program, options)
    try:
        return [resolver.resolve_spec(spec) for spec in resolver.iter_model_specs(program)]
    except EngineError as error:
        raise UsageError(error.message) from None


def _compute_hash(value: object) -> str:
    return compute_digest(encode_json(value)).hex()
