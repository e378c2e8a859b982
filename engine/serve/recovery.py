"""Records of the runs that a server has accepted and that have not stopped yet, so that a restart can resume them."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct, field

from engine.language.errors import UsageError
from engine.ledger.pending_requests import AcceptedReply
from engine.ledger.records import compute_digest, encode_json


class RecoveryRecord(Struct):
    """What a server needs to resume one run. The serialized field names are a stored format."""

    run_id: str
    machine_file: str = field(name="file")
    replies: list[AcceptedReply] = field(default_factory=list)  # possibly not yet in the ledger


class RecoveryStore:
    """Stores each record in its own file, so that any number of servers can share `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_records(self) -> list[RecoveryRecord]:
        """Return every readable record."""
        return [record for path in self._directory.glob("*.json") if (record := _read_record(path))]

    def find_record(self, run_id: str) -> RecoveryRecord | None:
        """Return the record of the run, if it has a readable one."""
        return _read_record(self._get_path(run_id))

    def save_record(self, record: RecoveryRecord) -> None:
        """Write `record` atomically. Raises `UsageError` if the directory is not writable."""
        path = self._get_path(record.run_id)
        temporary_path = path.with_suffix(f".{os.getpid()}.new")  # two servers can save the same record at once
        try:
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            temporary_path.write_bytes(encode_json(record))
            temporary_path.replace(path)
        except OSError as error:
            raise UsageError(f"cannot write to {self._directory}: {error.strerror}") from None

    def delete_record(self, record: RecoveryRecord) -> None:
        """Delete `record`, if it exists."""
        self._get_path(record.run_id).unlink(missing_ok=True)

    def _get_path(self, run_id: str) -> Path:
        return self._directory / f"{compute_digest(run_id.encode()).hex()}.json"


def _read_record(path: Path) -> RecoveryRecord | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=RecoveryRecord)
    except OSError, msgspec.DecodeError:  # another server may have deleted it, or a power failure truncated it
        return None
