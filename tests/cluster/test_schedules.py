"""A machine's `schedule` on a cluster."""

import os
import time
from datetime import datetime
from itertools import islice
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from engine.cluster.schedules import list_calendars
from engine.language.schedule import Schedule
from support.commands import run_cli
from support.machines import write_test_file
from support.polling import wait_until


@pytest.mark.parametrize("cron", ["30 2 * * *", "0 9 1 * MON", "0 0 L * *", "0 8 * * 7#2", "*/20 15 */6 * * 1-5"])
def test_calendars_match_every_tick(cron):
    schedule = Schedule(cron, "Europe/Berlin")
    calendars = list_calendars(schedule)
    for tick in islice(schedule.iter_ticks(time.time()), 400):
        local = datetime.fromtimestamp(tick, ZoneInfo(schedule.timezone))
        fields = {name: getattr(local, name) for name in ("second", "minute", "hour", "month", "year")}
        fields |= {"day_of_month": local.day, "day_of_week": local.isoweekday() % 7}
        assert any(
            all(
                not getattr(calendar, name) or value in [item.start for item in getattr(calendar, name)]
                for name, value in fields.items()
            )
            for calendar in calendars
        ), local


@pytest.mark.cluster
def test_two_workers_start_one_run_per_tick_and_none_while_one_is_paused(cluster):
    name = f"m{cluster.run_id}"
    write_test_file(f"""
        machine: {name}
        schedule: {{cron: "*/2 * * * * *", inputs: {{path: ticks}}}}
        inputs: {{path: string}}
        permissions: {{write: allow}}
        steps:
          - call: std/write_file
            with: {{path: "{{{{ input.path }}}}", content: "{{{{ run.id }}}},", append: true}}
          - {{id: read, call: std/read_file, with: {{path: ticks}}}}
          - {{if: steps.read.content.split("Z") | length == 4, wait: {{signal: go}}}}
    """)

    def list_runs():
        return run_cli("runs", "--machine", name, "--format=json", "--temporal", cluster.address).json

    def describe_schedule(handle):
        return handle._client.get_schedule_handle(
            f"{os.environ['ENGINE_QUEUE']}:{Path('case.yaml').resolve()}"
        ).describe()

    cluster.start_worker()
    cluster.start_worker()
    wait_until(lambda: [run["status"] for run in list_runs()] == ["paused", "done", "done"])
    skipped_count = cluster.call_with_handle(describe_schedule).info.num_actions_skipped_overlap
    wait_until(lambda: cluster.call_with_handle(describe_schedule).info.num_actions_skipped_overlap > skipped_count)
    assert Path("ticks").read_text().split(",")[:-1] == [run["run_id"] for run in reversed(list_runs())]
    assert len(list_runs()) == 3
