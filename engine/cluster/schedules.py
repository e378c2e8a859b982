"""A machine's `schedule` as a Temporal schedule.

Temporal's calendars lack parts of cron, and treat daylight saving time differently. So the calendars here match at
least every tick, and a worker rejects a run whose start time is not one.
"""

import re
import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec.structs import replace
from temporalio import client as temporal

from engine.cluster.commands import create_start_command
from engine.cluster.connection import get_task_queue_name, suppress_not_found
from engine.cluster.messages import METADATA_MEMO, WORKFLOW_TASK_TIMEOUT_SECONDS, WORKFLOW_TYPE
from engine.language.schedule import Schedule
from engine.ledger.records import compute_digest
from engine.ledger.store import RunMetadata
from engine.runtime.model import Usage
from engine.runtime.program import LinkedProgram

_SECONDS_PER_DAY = 86400
_DST_HORIZON_DAYS = 3650  # each start of a worker renews it
_ALL_DAYS = range(1, 32)
_ALL_WEEKDAYS = range(7)


async def synchronize_schedule(client: temporal.Client, linked_program: LinkedProgram) -> None:
    """Create, update or delete the Temporal schedule of a machine. Any number of workers can do so concurrently."""
    machine = linked_program.program.machine
    handle = client.get_schedule_handle(f"{get_task_queue_name()}:{machine.path}")
    if machine.schedule is None:
        with suppress_not_found():
            await handle.delete()
        return
    command = create_start_command(linked_program, machine.schedule.inputs, {})
    # Temporal appends the tick to this prefix.
    id_prefix = (
        f"{re.sub(r'[^\w-]', '_', machine.name, flags=re.ASCII)[:100]}-{compute_digest(handle.id.encode()).hex()[:8]}"
    )
    action = temporal.ScheduleActionStartWorkflow(
        WORKFLOW_TYPE,
        replace(command, is_scheduled=True, trace_context={}),
        id=id_prefix,
        task_queue=get_task_queue_name(),
        task_timeout=timedelta(seconds=WORKFLOW_TASK_TIMEOUT_SECONDS),
        memo={METADATA_MEMO: RunMetadata("", machine.name, "running", 0, 0, 0, Usage(), None)},
    )
    spec = temporal.ScheduleSpec(calendars=list_calendars(machine.schedule), time_zone_name=machine.schedule.timezone)
    # After downtime the first missed tick starts a run, and the others overlap with it.
    policy = temporal.SchedulePolicy(temporal.ScheduleOverlapPolicy.SKIP, catchup_window=timedelta(days=3650))
    try:
        await client.create_schedule(handle.id, temporal.Schedule(action, spec, policy))
    except temporal.ScheduleAlreadyRunningError:  # its state is kept, because a user may have paused it
        await handle.update(
            lambda current: temporal.ScheduleUpdate(
                temporal.Schedule(action, spec, policy, current.description.schedule.state)
            )
        )


def list_calendars(schedule: Schedule) -> list[temporal.ScheduleCalendarSpec]:
    """Return calendars that together match every tick of `schedule`, and few other times."""
    cron = CronSim(schedule.cron, datetime.now())
    days = cron.days if min(cron.days) > 0 else _ALL_DAYS  # negative for `L` and `LW`
    weekdays = {(item if isinstance(item, int) else item[0]) % 7 for item in cron.weekdays}
    day_pairs = [(days, weekdays)] if cron.day_and else [(days, _ALL_WEEKDAYS), (_ALL_DAYS, weekdays)]
    calendars = [
        _create_calendar(cron.seconds, cron.minutes, cron.hours, days, cron.months, weekdays)
        for days, weekdays in day_pairs
    ]
    if cron.parts[1].startswith("*") or cron.parts[2].startswith("*"):  # cron moves only a tick at a fixed time
        return calendars
    for tick in _iter_ticks_near_clock_changes(schedule):
        if tick.hour not in cron.hours or tick.minute not in cron.minutes:  # moved out of a skipped hour
            fields = ([tick.second], [tick.minute], [tick.hour], [tick.day], [tick.month])
            calendars.append(_create_calendar(*fields, _ALL_WEEKDAYS, [tick.year]))
    return calendars


def _iter_ticks_near_clock_changes(schedule: Schedule) -> Iterator[datetime]:
    """Yield the local time of each tick on a day on which the clock is set forward."""
    zone = ZoneInfo(schedule.timezone)
    now = int(time.time())
    for start in range(now, now + _DST_HORIZON_DAYS * _SECONDS_PER_DAY, _SECONDS_PER_DAY):
        end = start + _SECONDS_PER_DAY
        if _get_utc_offset(end, zone) > _get_utc_offset(start, zone):
            for tick in takewhile(float(end).__ge__, schedule.iter_ticks(start)):
                yield datetime.fromtimestamp(tick, zone)


def _get_utc_offset(timestamp: float, zone: ZoneInfo) -> timedelta:
    return datetime.fromtimestamp(timestamp, zone).utcoffset() or timedelta()


def _create_calendar(*fields: Iterable[int]) -> temporal.ScheduleCalendarSpec:
    """`fields` are the seconds, minutes, hours, days, months, weekdays and, optionally, years."""
    names = ("second", "minute", "hour", "day_of_month", "month", "day_of_week", "year")
    ranges = {
        name: [temporal.ScheduleRange(value) for value in sorted(values)]
        for name, values in zip(names, fields, strict=False)
    }
    return temporal.ScheduleCalendarSpec(**ranges, comment=None)
