"""Parsing a spreadsheet cell as its input's declared type."""

import math
import re

from engine.batch.rows import InvalidRowError
from engine.language.validation import Schema, get_schema_types
from engine.language.values import Json, format_preview
from engine.runtime.inputs import parse_typed_text

_BOOLEANS = frozendict({"1": True, "y": True, "0": False, "n": False})  # in addition to those of `--input`
_GROUP_SEPARATORS = " \u00a0\u202f\u2009'\u2019"  # valid with either decimal mark
_MAX_NUMBER_LENGTH = 100
# By decimal mark. A group has three digits, or two if it is not the last, as in Indian notation.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"(?P<sign>[+-]?)(?P<integer>\d*|[1-9]\d{{0,2}}"
        rf"(?P<separator>[{other_mark}{_GROUP_SEPARATORS}])(?:\d{{2,3}}(?P=separator))*\d{{3}})"
        rf"(?P<fraction>[{mark}]\d+)?(?<=\d)(?P<exponent>[eE][+-]?\d+)?",
    )
    for mark, other_mark in (".,", ",.")
}


class CellParser:
    """Parses the cells of a file with this `delimiter`. With no `decimal_mark`, both marks are tried."""

    def __init__(self, delimiter: str, decimal_mark: str | None) -> None:
        self._decimal_marks = decimal_mark or ".,"
        # Spreadsheets delimit with semicolons where the comma is the decimal mark, and there 1.234 may mean 1234.
        self._is_point_decimal = delimiter != ";"

    def parse_cell(self, name: str, text: str, schema: Schema) -> Json:
        """Return `text` as the type of `schema`, or unchanged for validation to report.

        Raises `InvalidRowError` for an ambiguous number.
        """
        types = get_schema_types(schema)
        stripped = text.strip()
        if choices := [choice for choice in schema.get("enum", ()) if isinstance(choice, str)]:
            matches = [choice for choice in choices if choice.casefold() == stripped.casefold()]
            if len(matches) == 1:
                return matches[0]
        if "string" in types:
            return text
        is_numeric = "number" in types or "integer" in types
        if is_numeric and (number := self._resolve_number(name, stripped, "number" not in types)) is not None:
            return number
        if "boolean" in types and stripped.casefold() in _BOOLEANS:
            return _BOOLEANS[stripped.casefold()]
        return text if is_numeric and "boolean" not in types else parse_typed_text(text, schema)

    def _resolve_number(self, name: str, text: str, is_integer: bool) -> int | float | None:
        candidates = [number for mark in self._decimal_marks if (number := _parse_number(text, mark)) is not None]
        if len({*candidates}) > 1 and not (self._is_point_decimal and "." in text and not is_integer):
            alternatives = " or ".join(f"{number:.12g}" for number in candidates)
            raise InvalidRowError(
                f"`{name}` is {format_preview(text)}, which could be {alternatives}; pass --decimal point or comma"
            )
        if candidates and is_integer and "e" in text.lower():
            raise InvalidRowError(
                f"`{name}` is {format_preview(text)}, which a spreadsheet may have rounded; write all its digits"
            )
        return candidates[0] if candidates else None


def _parse_number(text: str, decimal_mark: str) -> int | float | None:
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    if not (parts := _NUMBER_PATTERNS[decimal_mark].fullmatch(text.replace("\u2212", "-"))):
        return None
    integer_part = parts["sign"] + "".join(filter(str.isdigit, parts["integer"]))
    if not (parts["fraction"] or parts["exponent"]):
        return int(integer_part)
    number = float(f"{integer_part}.{(parts['fraction'] or '.0')[1:]}{parts['exponent'] or ''}")
    return number if math.isfinite(number) else None
