"""Reading a data file, one row at a time."""

import io
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, count, repeat
from pathlib import Path

import msgspec
from msgspec import Struct, field

from engine.batch.csv_reader import CsvReader
from engine.batch.rows import ColumnMatcher, DataRow, InvalidRowError
from engine.batch.workbook_reader import WORKBOOK_SUFFIXES, WorkbookReader
from engine.language import limits
from engine.language.errors import UsageError
from engine.language.validation import SchemaValidator
from engine.language.values import get_type_name

STANDARD_STREAM = Path("-")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_INVALID_CHARACTER = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that `surrogateescape` could not decode
_JSON_ARRAY_START = re.compile(r"\s*\[\s*(\{|\]\s*$|$)")
_JSON_OBJECT_START = re.compile(r"\s*\{\s*$")
_MAX_IGNORED_COLUMNS = 100


class DataReader(Struct):
    """Reads a CSV file, a workbook, a JSON array or JSON Lines as a machine's inputs."""

    path: Path
    encoding: str | None = None  # if None, UTF-8, or the UTF-16 or UTF-32 that a byte order mark declares
    decimal_mark: str | None = None  # if None, a number that is ambiguous is its row's error
    sheet_name: str | None = None
    keep_columns: bool = False  # fill `DataRow.columns`
    delimiter: str | None = None  # once a table is being read; a workbook's cells are parsed as those of a CSV file
    ignored_columns: list[str] = field(default_factory=list)  # the columns or keys read so far that name no input

    def __str__(self) -> str:
        """The file's name for messages, which must be valid Unicode because they are written as JSON."""
        return "standard input" if self.path == STANDARD_STREAM else os.fsencode(self.path).decode(errors="replace")

    def read_rows(self, inputs: SchemaValidator, required_columns: Collection[str]) -> Iterator[DataRow]:
        """Yield each row, valid or not. Raises `UsageError` for an error that is not confined to one row."""
        if self.path.suffix.lower() in WORKBOOK_SUFFIXES:
            sheet = WorkbookReader(
                self.path, self.sheet_name, inputs, required_columns, self.decimal_mark, self.keep_columns
            )
            self.delimiter = ","
            self.ignored_columns = sheet.ignored_columns
            yield from sheet
            return
        if self.path.suffix.lower() == ".numbers":
            raise UsageError(f"{self} is a Numbers document; export it as Excel or CSV")
        if self.sheet_name is not None:
            raise UsageError(f"--sheet applies to a workbook, and {self} is not one")
        remaining_lines = self._read_lines()
        first = next(((index, line) for index, line in enumerate(remaining_lines) if line.strip()), None)
        if first is None:
            raise UsageError(f"{self} is empty")
        blank_count, first_line = first
        lines = chain(repeat("\n", blank_count), [first_line], remaining_lines)
        if _JSON_OBJECT_START.match(first_line):
            raise UsageError(f"{self} is one JSON object; write an array of objects, or one object per line")
        if _JSON_ARRAY_START.match(first_line):
            yield from self._parse_objects(self._split_array(lines), inputs)
        elif self.path.suffix.lower() in _JSON_SUFFIXES or first_line.lstrip().startswith("{"):
            yield from self._parse_objects(enumerate(lines, 1), inputs)
        else:
            reader = CsvReader(str(self), lines, inputs, required_columns, self.decimal_mark, self.keep_columns)
            self.delimiter = reader.delimiter
            self.ignored_columns = reader.ignored_columns
            yield from reader

    def _read_lines(self) -> Iterator[str]:
        is_stdin = self.path == STANDARD_STREAM
        source = 0 if is_stdin else self.path
        try:
            with open(source, "rb", closefd=not is_stdin) as binary_file:
                encoding = self.encoding or json.detect_encoding(binary_file.peek(4)[:4])
                file = io.TextIOWrapper(binary_file, encoding, errors="surrogateescape", newline="")
                for line_number in count(1):
                    if not (line := file.readline(limits.INPUT_BYTES + 1)):
                        return
                    self._validate_line(line, line_number)
                    yield line.removeprefix("\ufeff") if line_number == 1 else line
        except (OSError, LookupError, UnicodeError) as error:
            raise UsageError(f"cannot read {self}: {getattr(error, 'strerror', None) or error}") from None

    def _validate_line(self, line: str, line_number: int) -> None:
        if len(line) > limits.INPUT_BYTES:
            limit = f"{limits.INPUT_BYTES // limits.MIB} MiB"
            raise UsageError(f"{self}:{line_number}: the line is longer than the limit of {limit}")
        if match := _INVALID_CHARACTER.search(line):
            hint = "save the file as UTF-8, or specify its encoding, such as --encoding cp1252"
            reason = "contains a NUL character" if match[0] == "\0" else f"is not {self.encoding or 'utf-8'} text"
            raise UsageError(f"{self}:{line_number}: the line {reason}; {hint}")

    def _split_array(self, lines: Iterator[str]) -> Iterator[tuple[int, str]]:
        """Yield the line number and the text of each item of the JSON array in `lines`."""
        document = bytearray()
        for line in lines:
            document += line.encode()
            if len(document) > limits.INPUT_BYTES:
                limit = f"{limits.INPUT_BYTES // limits.MIB} MiB"
                raise UsageError(f"{self} is a JSON array over the limit of {limit}; write one object per line")
        try:
            items = msgspec.json.decode(document, type=list[msgspec.Raw])
        except (msgspec.DecodeError, RecursionError) as error:
            offset = re.search(r"\(byte (\d+)\)", str(error))
            line_number = document.count(b"\n", 0, int(offset[1]) if offset else None) + 1
            raise UsageError(f"{self}:{line_number}: cannot parse the file as a JSON array: {error}") from None
        line_number = 1
        end = 0
        for item in map(bytes, items):
            start = document.index(item, end)
            line_number += document.count(b"\n", end, start)
            yield line_number, item.decode()
            line_number += item.count(b"\n")
            end = start + len(item)

    def _parse_objects(self, texts: Iterable[tuple[int, str]], inputs: SchemaValidator) -> Iterator[DataRow]:
        matcher = ColumnMatcher(inputs.properties)
        for line_number, text in texts:
            try:
                if text.strip():
                    yield self._parse_object(line_number, text, matcher)
            except InvalidRowError as error:
                yield DataRow(line_number, error=str(error))

    def _parse_object(self, line_number: int, text: str, matcher: ColumnMatcher) -> DataRow:
        try:
            value = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRowError(f"cannot parse the row as JSON: {error}") from None
        if not isinstance(value, dict):
            raise InvalidRowError(f"a row must be an object of inputs, not {get_type_name(value)}")
        keys = list(value)
        indexes = matcher.locate_inputs(keys)
        if len(indexes) < len(keys) and len(self.ignored_columns) < _MAX_IGNORED_COLUMNS:
            self.ignored_columns += [
                key for key in keys if key not in self.ignored_columns and not matcher.find_input(key)
            ]
        inputs = {name: value[keys[index]] for name, index in indexes.items()}
        return DataRow(line_number, inputs, columns=value if self.keep_columns else {})
