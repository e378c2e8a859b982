"""The scheduler in this process, polled explicitly under a manual clock."""

import asyncio
import time
from datetime import datetime
from pathlib import Path

import pytest

import engine
from engine.ledger.ticks import TickClaim, read_claim, replace_claim
from engine.serve import scheduler
from engine.serve.catalog import build_catalog
from engine.serve.scheduler import RunScheduler
from engine.serve.supervisor import RunSupervisor
from support.clocks import ManualClock
from support.machines import write_test_file
from support.polling import wait_until
from support.serving import ServerProcess, write_gate_tool

HOUR = 3600
HOURLY = "schedule: {cron: '@hourly', inputs: {n: 2}}\ninputs: {n: integer}\nsteps: [{compute: '{{ input.n }}'}]"
TIMER = "steps: [{wait: 2h}, {compute: woke}]"


class Server:
    """A supervisor and its scheduler, without HTTP."""

    def __init__(self, source, name="job"):
        machine = engine.load(write_test_file(f"machine: {name}\n{source}", f"{name}.yaml"))
        self.served = build_catalog([machine], {})[name]
        self.supervisor = RunSupervisor("serve", {}, 100, lambda path: None, None)
        self.scheduler = RunScheduler(self.supervisor, lambda: [self.served])
        self.store = self.supervisor.store

    def start_run(self):
        return self.served.machine.run().run_id

    def list_statuses(self):
        return {run.run_id: run.status for run in self.store.list_runs()}


def poll_servers(*servers):
    async def poll_and_wait():
        for server in servers:
            server.scheduler.poll_store()
        for server in servers:
            for active_run in list(server.supervisor.active_runs.values()):
                await active_run.wait_until_stopped()

    asyncio.run(poll_and_wait())


@pytest.fixture
def clock(monkeypatch):
    clock = ManualClock(monkeypatch)
    clock.now = datetime.fromisoformat("2027-10-30T08:30Z").timestamp()
    return clock


def test_only_due_runs_of_served_machines_are_woken(clock):
    server = Server(TIMER)
    due, cancelled, foreign = server.start_run(), server.start_run(), Server(TIMER, "other").start_run()
    engine.cancel_run(cancelled)
    clock.advance(HOUR)
    pending = server.start_run()
    clock.advance(HOUR)
    poll_servers(server)
    assert server.list_statuses() == {due: "done", cancelled: "cancelled", foreign: "paused", pending: "paused"}


def test_clock_jumps_lose_no_timer(clock):
    server = Server(TIMER)
    run_id = server.start_run()
    clock.advance(-1000 * HOUR)
    poll_servers(server)
    assert server.list_statuses() == {run_id: "paused"}
    clock.advance(100_000 * HOUR)
    poll_servers(server)
    assert server.list_statuses() == {run_id: "done"}


def test_run_that_cannot_resume_is_retried_later_and_blocks_no_other(clock, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "_BATCH_SIZE", 1)
    monkeypatch.setattr(scheduler.logger, "propagate", True)
    monkeypatch.setenv("API_TOKEN", "a-secret-value")
    blocked = Server(f"secrets: [API_TOKEN]\n{TIMER}").start_run()
    monkeypatch.delenv("API_TOKEN")
    server = Server(TIMER)
    other = server.start_run()
    clock.advance(2 * HOUR)
    for _ in range(3):
        poll_servers(server)
    assert server.list_statuses() == {blocked: "paused", other: "done"}
    assert caplog.text.count(f"cannot execute run {blocked}") == 1
    monkeypatch.setenv("API_TOKEN", "a-secret-value")
    get_monotonic_time = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: get_monotonic_time() + scheduler.RETRY_DELAY_SECONDS)
    poll_servers(server)
    assert server.list_statuses()[blocked] == "done"


def test_reply_accepted_before_its_deadline_applies_after_it(clock):
    write_gate_tool()
    server = Server(
        "steps: [{parallel: [{id: who, ask_person: 'Who?', timeout: 1h}, "
        "{id: hold, call: './gate.py:hold', with: {name: open}}]}]"
    )
    supervisor = server.supervisor

    async def reply_while_running():
        run_id = await supervisor.start_run(server.served, {}, None, None)
        while not (requests := await supervisor.get_unanswered_requests(supervisor.load_run(run_id))):
            await asyncio.sleep(0)
        await supervisor.submit_replies(supervisor.load_run(run_id), [requests[0].answer("Ada")])
        clock.advance(2 * HOUR)
        Path("open").touch()
        await supervisor.wait_until_stopped(run_id)
        return await supervisor.describe_run(supervisor.load_run(run_id))

    assert asyncio.run(reply_while_running()).output["who"] == {"text": "Ada"}


def test_two_servers_start_one_run_per_tick_and_one_after_downtime(clock):
    servers = [Server(HOURLY), Server(HOURLY)]
    for seconds in (0, 60, HOUR, 1, 10 * HOUR, 1):
        clock.advance(seconds)
        poll_servers(*servers)
    assert servers[0].list_statuses() == {"tick-job-20271030T090000Z": "done", "tick-job-20271030T190000Z": "done"}
    assert servers[0].supervisor.load_run("tick-job-20271030T090000Z").history.end_record.output == 2


def test_ticks_wait_for_the_previous_run(clock):
    server = Server("schedule: {cron: '@hourly'}\nsteps: [{wait: {signal: go}}]")
    for _ in range(5):
        poll_servers(server)
        clock.advance(HOUR)
    assert server.list_statuses() == {"tick-job-20271030T090000Z": "paused"}
    engine.cancel_run("tick-job-20271030T090000Z")
    poll_servers(server)
    assert server.list_statuses() == {"tick-job-20271030T090000Z": "cancelled", "tick-job-20271030T130000Z": "paused"}


def test_repeated_hour_has_one_tick(clock):
    server = Server("schedule: {cron: '30 2 * * *', timezone: Europe/Paris}\nsteps: [{compute: 1}]")
    for _ in range(24 * 6):
        poll_servers(server)
        clock.advance(600)
    assert list(server.list_statuses()) == ["tick-job-20271031T003000Z"]


def test_clock_setback_repeats_no_tick_and_a_correction_does_not_stall_the_schedule(clock):
    server = Server(HOURLY)
    for seconds in (0, HOUR, -HOUR, HOUR, 8784 * HOUR, -8784 * HOUR, HOUR):
        clock.advance(seconds)
        poll_servers(server)
    expected = ["tick-job-20271030T100000Z", "tick-job-20281030T090000Z", "tick-job-20271030T090000Z"]
    assert list(server.list_statuses()) == expected


def test_claimed_tick_is_started_after_a_crash_but_not_after_its_run_is_deleted(clock):
    server = Server(HOURLY)
    assert replace_claim(server.store, "job", None, TickClaim(clock.now, "tick-claimed"))
    assert not replace_claim(server.store, "job", None, TickClaim(clock.now, "tick-other"))
    poll_servers(server)
    assert server.list_statuses() == {"tick-claimed": "done"}
    server.store.delete_runs(["tick-claimed"])
    poll_servers(server)
    assert (server.list_statuses(), read_claim(server.store, "job")) == ({}, TickClaim(clock.now, None))


@pytest.mark.parametrize("command", ["serve", "ui"])
def test_command_starts_scheduled_runs_and_expires_their_deadlines(command):
    write_test_file("schedule: {cron: '* * * * * *'}\nsteps: [{ask_person: 'Who?', timeout: 100ms}]")
    with ServerProcess(command, ".") as server:
        run, *_ = wait_until(lambda: server.http.get("/runs?status=failed").json())
        assert server.get_run(run["run_id"])["error"]["kind"] == "timeout"
