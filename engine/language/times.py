"""Durations and timestamps, as machines write them."""

import re
from datetime import UTC, datetime

from engine.language.values import Json

DURATION_HINT = "write `30s`, `5m`, `2h` or a number of seconds"
TIMESTAMP_HINT = "write an ISO 8601 time with a UTC offset, such as `2027-03-01T09:00:00+01:00`"
MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()  # a later deadline could not be formatted

_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?(ms|s|m|h|d)")
_SECONDS_PER_UNIT = frozendict(ms=0.001, s=1, m=60, h=3600, d=86400)


def parse_duration(value: Json) -> float | None:
    """Return the seconds in a non-negative number or in a string such as `5m`, or None for any other `value`."""
    if isinstance(value, str) and (match := _DURATION.fullmatch(value)):
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    return float(value) if type(value) in (int, float) and 0 <= value < 1e12 else None


def parse_timestamp(value: Json) -> float | None:
    """Return the Unix time in a number or in an ISO 8601 string with a UTC offset, or None for any other `value`."""
    if not isinstance(value, str):
        return float(value) if type(value) in (int, float) and 0 <= value <= MAX_TIMESTAMP else None
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        return None
    return min(max(moment.timestamp(), 0), MAX_TIMESTAMP) if moment.tzinfo else None


def format_deadline(timestamp: float) -> str:
    """Return the Unix time `timestamp` in ISO 8601, in UTC."""
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_seconds(seconds: float) -> str:
    """Return `seconds` as a duration in the largest unit that divides it, such as `2d`."""
    unit = next((unit for unit in "dhm" if seconds and seconds % _SECONDS_PER_UNIT[unit] == 0), "s")
    return f"{seconds / _SECONDS_PER_UNIT[unit]:g}{unit}"
