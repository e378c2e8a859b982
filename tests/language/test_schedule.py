from datetime import datetime
from itertools import islice

import pytest

from engine.language.schedule import Schedule
from support.loading import format_message_and_hint, get_only_diagnostic, parse_valid_machine

HEADER = "inputs: {count: integer, key: {type: string, env: KEY}}\nsteps: [{compute: '{{ input }}'}]\n"


def parse_time(text):
    return datetime.fromisoformat(text).timestamp()


def test_schedule_is_parsed_with_defaults_and_macros_expanded():
    machine = parse_valid_machine(f"{HEADER}schedule: {{cron: '@daily', inputs: {{count: 2}}}}")
    assert machine.schedule == Schedule("0 0 * * *", "UTC", {"count": 2})


@pytest.mark.parametrize(
    ("schedule", "location", "expected"),
    [
        ("'0 9 * * *'", "'0", "must be a mapping"),
        ("{inputs: {count: 1}}", "schedule", "needs `cron`"),
        ("{cron: '0 9 * *'}", "'0", "wrong number of fields"),
        ("{cron: '61 9 * * *'}", "'61", "bad minute"),
        ("{cron: '0 9 30 2 *'}", "'0", "bad day-of-month"),
        ("{cron: '0 9 */20 * 1#2'}", "'0", "matches no date"),
        ("{cron: '@daily', inputs: {count: 1}, timezone: Europe/Pariss}", "Europe", "did you mean `Europe/Paris`"),
        ("{cron: '@daily', inputs: {count: 1}, timezone: Europe}", "Europe", "unknown time zone"),
        ("{cron: '@daily', inputs: {count: 1}, timezone: ../x}", "../x", "unknown time zone"),
        ("{cron: '@daily'}", "schedule", "omits required inputs: `count`"),
        ("{cron: '@daily', inputs: [1]}", "[1]", "must be a mapping"),
        ("{cron: '@daily', inputs: {count: x}}", "count", "`count` must be integer"),
        ("{cron: '@daily', inputs: {count: 1, kye: x}}", "kye", "did you mean `key`"),
        ("{cron: '@daily', inputs: {count: 1, key: '{{ a }}'}}", "'{{", "cannot be a template"),
    ],
)
def test_invalid_schedule_is_reported_at_its_position(schedule, location, expected):
    line = f"schedule: {schedule}"
    diagnostic = get_only_diagnostic(HEADER + line)
    assert expected in format_message_and_hint(diagnostic)
    assert (diagnostic.position.line, diagnostic.position.column) == (3, line.index(location) + 1)


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2027-10-31T00:00+02:00", ["2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"]),
        ("30 2 * * *", "2027-10-31T02:10+01:00", ["2027-11-01T02:30+01:00"]),
        ("5 30 2 * * *", "2027-10-31T00:00+02:00", ["2027-10-31T02:30:05+02:00", "2027-11-01T02:30:05+01:00"]),
        ("0 * * * *", "2027-10-31T01:30+02:00", ["2027-10-31T02:00+02:00", "2027-10-31T02:00+01:00"]),
        ("15,30 2 * * *", "2027-03-28T00:00+01:00", ["2027-03-28T03:00+02:00", "2027-03-29T02:15+02:00"]),
        ("*/20 * * * * *", "2027-01-01T00:00:20Z", ["2027-01-01T00:00:40Z", "2027-01-01T00:01:00Z"]),
    ],
)
def test_ticks_across_daylight_saving_transitions(cron, after, expected):
    ticks = Schedule(cron, "Europe/Paris").iter_ticks(parse_time(after))
    assert list(islice(ticks, len(expected))) == list(map(parse_time, expected))


def test_latest_tick_is_found_after_a_long_downtime():
    now = parse_time("2027-10-31T02:10+01:00")
    assert Schedule("* * * * * *").find_latest_tick(0, now + 0.5) == now
    schedule = Schedule("30 2 * * *", "Europe/Paris")
    tick = schedule.find_latest_tick(0, now)
    assert tick == parse_time("2027-10-31T02:30+02:00")
    assert schedule.find_latest_tick(tick, now + 3600) is None
    assert schedule.find_latest_tick(now, now - 3600) is None
