"""The id of an evaluation, which is kept until it finishes, so that repeating its command resumes it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import Struct

from engine.evaluation.dataset import hash_value
from engine.language.errors import UsageError
from engine.ledger.leases import acquire_file_lock
from engine.ledger.records import compute_digest
from engine.runtime.data_directory import ensure_data_directory


class Checkpoint(Struct, frozen=True):
    """The id of a new or resumed evaluation."""

    evaluation_id: str
    is_resumed: bool
    path: Path

    def mark_finished(self) -> None:
        """Make the next command start a new evaluation, whose tools and uncached model calls run again."""
        self.path.unlink(missing_ok=True)


def generate_evaluation_id() -> str:
    """Return a unique id, for `Evaluator` and `get_report_path`."""
    return f"eval-{os.urandom(5).hex()}"


@contextmanager
def open_checkpoint(data_directory: Path, source_files: Iterable[Path], settings: object) -> Iterator[Checkpoint]:
    """Lock the evaluation of these files and JSON `settings`. Raises `UsageError` if another process is running it."""
    directory = ensure_data_directory(data_directory) / "evals"
    path = directory / hash_value([list(map(_hash_file, sorted(source_files))), settings])
    try:
        lock = acquire_file_lock(path.with_suffix(".lock"))
    except BlockingIOError:
        raise UsageError("this evaluation is already running in another process; wait for it, or stop it") from None
    with closing(lock):
        stored_id = path.read_text(encoding="utf-8") if path.exists() else ""
        evaluation_id = stored_id or generate_evaluation_id()
        if not stored_id:
            path.write_text(evaluation_id, encoding="utf-8")
        yield Checkpoint(evaluation_id, bool(stored_id), path)


def _hash_file(path: Path) -> str | None:
    return compute_digest(path.read_bytes()).hex() if path.is_file() else None
