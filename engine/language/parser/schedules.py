"""Parsing of the `schedule` key."""

from datetime import UTC, datetime
lazy from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

lazy from cronsim import CronSim, CronSimError

from engine.language.diagnostics import find_closest_match, format_names
from engine.language.document import MappingNode
from engine.language.fields import Fields
from engine.language.parser import settings
from engine.language.parser.entries import ParserTable, YamlEntry
from engine.language.schedule import Schedule
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import format_preview, to_json

_CRON_HINT = 'write the minute, hour, day of month, month and day of week in quotes, such as "0 9 * * MON-FRI"'
_CRON_MACROS = frozendict(
    {
        "@hourly": "0 * * * *",
        "@daily": "0 0 * * *",
        "@weekly": "0 0 * * 0",
        "@monthly": "0 0 1 * *",
        "@yearly": "0 0 1 1 *",
    }
)
_SEARCH_START = datetime(2000, 1, 1, tzinfo=UTC)  # constant, so that parsing does not depend on the clock


def parse_schedule(entry: YamlEntry) -> Schedule:
    """Parse `schedule`. Its inputs are validated later, by `validate_schedule_inputs`."""
    if not isinstance(entry.node, MappingNode):
        raise entry.report_mismatch("a mapping", 'write `schedule: {cron: "0 9 * * *"}`')
    return Schedule(**entry.parse_record(SCHEDULE_KEYS, required=["cron"]))


def validate_schedule_inputs(entry: YamlEntry, schedule: Schedule, declared: Fields) -> None:
    """Report each input of `schedule`, parsed from `entry`, that is missing or does not match `declared`."""
    inputs_entry = entry.get_entries().get("inputs")
    if inputs_entry and not (isinstance(inputs_entry.node, MappingNode) or inputs_entry.is_null):
        return  # already reported
    validator = SchemaValidator(declared.validator.schema | {"required": []})
    for name, input_entry in inputs_entry.get_entries().items() if inputs_entry else ():
        value = schedule.inputs[name]
        if any(delimiter in to_json(value) for delimiter in ("{{", "{%")):
            hint = "write a literal value, and compute anything else in a step"
            input_entry.report_value_error("bad-value", f"the scheduled input `{name}` cannot be a template", hint)
            continue
        try:
            validator.validate({name: value})
        except ValidationError as error:
            hint = "match the declaration under the machine's `inputs`"
            input_entry.report_key_error("bad-value", f"invalid scheduled input: {error}", hint)
    supplied_names = schedule.inputs.keys() | declared.env.keys()
    if missing_names := [name for name in declared.validator.required if name not in supplied_names]:
        message = f"the schedule omits required inputs: {format_names(missing_names)}"
        hint = "add them under `schedule.inputs`, or give them defaults"
        (inputs_entry or entry).report_key_error("missing-key", message, hint)


def _parse_cron(entry: YamlEntry) -> str:
    text = " ".join(entry.parse_literal().split())
    expression = _CRON_MACROS.get(text, text)
    try:
        if next(CronSim(expression, _SEARCH_START), None):
            return expression
        reason = "it matches no date"
    except (CronSimError, ValueError) as error:
        reason = str(error).lower()
    raise entry.report_value_error("bad-value", f"invalid cron expression {format_preview(text)}: {reason}", _CRON_HINT)


def _parse_timezone(entry: YamlEntry) -> str:
    name = entry.parse_literal()
    try:
        return ZoneInfo(name).key
    except ZoneInfoNotFoundError, ValueError, OSError:
        closest = find_closest_match(name, sorted(available_timezones()))
    hint = f"did you mean `{closest}`?" if closest else "write an IANA name, such as `Europe/Paris` or `UTC`"
    raise entry.report_value_error("bad-value", f"unknown time zone {format_preview(name)}", hint)


SCHEDULE_KEYS: ParserTable = {"cron": _parse_cron, "timezone": _parse_timezone, "inputs": settings.parse_json_object}
