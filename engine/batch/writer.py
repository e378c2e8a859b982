"""Writing a batch's results file, which is replaced atomically once every row has a result."""

import csv
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import msgspec

from engine.batch.reader import STANDARD_STREAM
from engine.batch.row_store import RowResult
from engine.language.errors import UsageError
from engine.language.expressions.tables import format_csv_cell

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_BUILTIN_COLUMNS = ("row", "run_id", "status", "error", "waits_for")
_MAX_OUTPUT_COLUMNS = 200


class ResultWriter:
    """Writes results as JSON Lines, or as a table if the path ends in `.csv` or `.tsv`."""

    def __init__(self, path: Path, sources: Iterable[Path], data_directory: Path) -> None:
        """Raises `UsageError`, before any row runs, if `path` is not writable or is one of `sources` or the store."""
        self.path = path
        self._target = Path(os.path.realpath(path))
        if path == STANDARD_STREAM:
            return
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise UsageError(f"--out {path} names a workbook; results are written as .jsonl, .csv or .tsv")
        validate_output_path("--out", path, sources, data_directory)

    def write_results(self, results: Iterable[RowResult], output_names: Iterable[str]) -> None:
        """Write `results`, which is iterated twice. `output_names` holds the names of the machine's outputs."""
        with self._open_output() as file:
            if delimiter := _DELIMITERS.get(self.path.suffix.lower()):
                _write_table(file, delimiter, results, _collect_output_fields(results, output_names))
            else:
                file.writelines(f"{_format_json_line(result)}\n" for result in results)

    @contextmanager
    def _open_output(self) -> Iterator[TextIO]:
        if self.path == STANDARD_STREAM:
            yield sys.stdout
            return
        with self._translate_errors(), self._open_device() if self._is_device() else self._open_replacement() as file:
            yield file

    def _is_device(self) -> bool:
        """Return whether the path is a device or a pipe, which is written to and never replaced."""
        return self.path.exists() and not self.path.is_file()

    def _open_device(self) -> TextIO:
        return self.path.open("w", encoding="utf-8", newline="")

    @contextmanager
    def _open_replacement(self) -> Iterator[TextIO]:
        temporary_path = self._target.with_name(f".engine-{os.urandom(6).hex()}.part")
        try:
            with temporary_path.open("x", encoding="utf-8", newline="") as file:
                with suppress(OSError):
                    shutil.copymode(self._target, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self._target)
        finally:
            temporary_path.unlink(missing_ok=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from None


def validate_output_path(option: str, path: Path, sources: Iterable[Path], data_directory: Path) -> None:
    """Raise `UsageError` if `path`, the value of `option`, is not writable or is one of `sources` or the store."""
    target = Path(os.path.realpath(path))
    for source in (Path("/dev/stdin") if source == STANDARD_STREAM else source for source in sources):
        if path.is_file() and source.is_file() and path.samefile(source):
            raise UsageError(f"{option} {path} would overwrite {source}, which this command reads; name another file")
    if target.parent == data_directory and target.name.startswith("runs.db"):
        raise UsageError(f"{option} {path} would overwrite the run store; name another file")
    if path.is_dir():
        raise UsageError(f"{option} {path} is a directory; name a file, such as {path / 'results.jsonl'}")
    if path.is_file() or not path.exists():
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _format_json_line(result: RowResult) -> str:
    """Escape the characters that JSON allows but that many readers treat as line ends, and terminals as commands."""
    line = msgspec.json.encode(result).decode()
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line)


def _collect_output_fields(results: Iterable[RowResult], output_names: Iterable[str]) -> list[str] | None:
    """Return the fields that get a column each, or None if an output is not an object or there are too many."""
    fields = dict.fromkeys(output_names)
    for output in (result.output for result in results if result.status == "done"):
        if not isinstance(output, dict):
            return None
        fields |= dict.fromkeys(output)
        if len(fields) > _MAX_OUTPUT_COLUMNS:
            return None
    return list(fields)


def _write_table(file: TextIO, delimiter: str, results: Iterable[RowResult], fields: Sequence[str] | None) -> None:
    file.write("\ufeff")  # without it, Excel reads the file in the system's encoding
    writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    titles = (
        ["output"] if fields is None else [f"output.{name}" if name in _BUILTIN_COLUMNS else name for name in fields]
    )
    writer.writerow(map(format_csv_cell, [*_BUILTIN_COLUMNS[:3], *titles, *_BUILTIN_COLUMNS[3:]]))
    for result in results:
        output = result.output if result.status == "done" else None
        values = [output] if fields is None else [(output or {}).get(name) for name in fields]
        error = f"{result.error['kind']}: {result.error['message']}" if result.error else None
        prompts = "\n".join(request.prompt for request in result.requests or ())
        writer.writerow(map(format_csv_cell, [result.row, result.run_id, result.status, *values, error, prompts]))
