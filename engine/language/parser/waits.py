"""Parsing of the `wait` verb."""

from typing import Any

from engine.language import nodes, times
from engine.language.document import MappingNode
from engine.language.expressions import Value
from engine.language.fields import Fields
from engine.language.parser import templates
from engine.language.parser.entries import InvalidEntryError, ParserTable, YamlEntry

_DURATION_UNITS = frozendict(duration="s", seconds="s", minutes="m", hours="h", days="d")
_WAIT_HINT = "write `wait: 2h`, `wait: {until: TIME}` or `wait: {signal: NAME}`"


def parse_wait(entry: YamlEntry) -> dict[str, Any]:
    """Return the one field of `WaitStep` that `entry` sets: `duration`, `until` or `signal`."""
    if not isinstance(entry.node, MappingNode):
        if not entry.is_template and times.parse_duration(entry.scalar) is None:
            raise entry.report_mismatch("a duration", f"{_WAIT_HINT}; the units are ms, s, m, h and d")
        return {"duration": templates.parse_value(entry)}
    if len(entry.get_entries()) != 1:
        message = "`wait` takes exactly one of `until` and `signal`"
        raise entry.report_value_error("bad-value", message, f"{_WAIT_HINT}; align `timeout` and `returns` with `wait`")
    ((key, value),) = entry.get_entries().items()
    if unit := _DURATION_UNITS.get(key):
        duration = f"{value.scalar}{unit}" if type(value.scalar) in (int, float) else value.scalar
        hint = f"write `wait: {duration}`" if times.parse_duration(duration) is not None else _WAIT_HINT
        raise value.report_key_error("unknown-key", f"unknown key `{key}`", hint)
    if not (fields := entry.parse_record(WAIT_KEYS)):
        raise InvalidEntryError
    return fields


def build_wait_step(target: dict[str, Any], returns: Fields | None = None, **step_fields: Any) -> nodes.WaitStep:
    """Return the step for the result `target` of `parse_wait`."""
    return nodes.WaitStep(returns=returns, **target, **step_fields)


def _parse_until(entry: YamlEntry) -> Value:
    if not entry.is_template and times.parse_timestamp(entry.scalar) is None:
        raise entry.report_mismatch("a time with a UTC offset", times.TIMESTAMP_HINT)
    return templates.parse_value(entry)


def parse_signal_name(entry: YamlEntry) -> str:
    """Parse the literal name of a signal."""
    if not nodes.SIGNAL_NAME_PATTERN.fullmatch(name := entry.parse_literal()):
        raise entry.report_value_error("bad-name", f"`{name}` is not a valid signal name", nodes.SIGNAL_NAME_HINT)
    return name


WAIT_KEYS: ParserTable = {"until": _parse_until, "signal": parse_signal_name}
